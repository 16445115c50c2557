"""Loading boxes of weights into tensors that the caller names."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from shardload.boxes import Box, as_box, as_region, shape_of
from shardload.checkpoint.checkpoint import Checkpoint, weight_named
from shardload.checkpoint.equal_weights import same_values
from shardload.checkpoint.weight import Weight
from shardload.core.compile import Copy
from shardload.core.destinations import Write, check_apart, writable
from shardload.core.lazy import lazy
from shardload.core.quantized import QuantizedTensor
from shardload.errors import LayoutError
from shardload.models.accounting import Claims
from shardload.models.filling import check_dtype
from shardload.sharding.packed import packed_like
from shardload.sharding.spec import cuts_inside_cells, split_cell


class Target(NamedTuple):
    """This box of this weight goes into this tensor or view, or, still packed, into a view for each of its parts.

    A box of None is the whole weight.
    """

    name: str
    box: Sequence[slice] | None
    into: torch.Tensor | Mapping[str, torch.Tensor]


class Targets:
    """Checks a list of `Target`s and turns them into copies. It has the interface of `Filling`."""

    def __init__(self, targets: Iterable[Target], checkpoint: Checkpoint) -> None:
        self._copies: list[Copy] = []
        self._writes: list[Write] = []
        names = set()
        if isinstance(targets, Target) or not isinstance(targets, Iterable):
            targets = [targets]
        for target in targets:
            if not isinstance(target, Target):
                raise LayoutError(f"A destination is a module, a state dict or Targets, not a {type(target).__name__}.")
            weight = weight_named(checkpoint, target.name)
            box, into = as_box(target.name, weight.shape, target.box), target.into
            if isinstance(into, Mapping) and (weight.encoding.quantized or set(into) != {"weight"}):
                self._add_packed(weight, box, into)
            else:
                self._add_dense(weight, box, into["weight"] if isinstance(into, Mapping) else into)
            if all(box):
                names.add(weight.name)
        self.claims = Claims(read=names, placed=names)
        check_apart(self._writes, same_values)

    def prepare(self, device: torch.device) -> list[Copy]:
        return self._copies

    def finish(self) -> int:
        return 0

    def _add_dense(self, weight: Weight, box: Box, tensor: torch.Tensor) -> None:
        into = writable(weight.name, tensor)
        if shape_of(box) != into.shape:
            raise LayoutError(
                f"The box {tuple(slice(span.start, span.stop) for span in box)} of {weight.name} {weight.shape} is "
                f"{shape_of(box)}, but the tensor for it is {tuple(into.shape)}. Pass a view of that shape; "
                "`.T` and `.view` copy nothing."
            )
        check_dtype(f"The tensor for {weight.name}", weight, into.dtype)
        self._copies.append(Copy(into, lazy(weight, as_region(box))))
        self._writes.append(Write(weight.name, into, weight, box))

    def _add_packed(self, weight: Weight, box: Box, views: Mapping[str, torch.Tensor]) -> None:
        if not weight.encoding.quantized or any(span.step > 1 for span in box):
            reason = "its box has a step" if weight.encoding.quantized else f"it is stored as {weight.format}"
            raise LayoutError(f"{weight.name} cannot be delivered packed: {reason}. Pass one tensor for it.")
        region = as_region(box)
        split = next(iter(cuts_inside_cells(weight, region)), None)
        if split is not None:
            raise split_cell(
                weight, split, ['a box of whole groups, as align="group" gives', "load_shard's regrid=True"]
            )
        packed = packed_like(weight, region)
        needed = [field.part for field in weight.encoding.fields]
        if not set(needed) <= views.keys() <= packed.parts.keys():
            raise LayoutError(
                f"{weight.name} is {weight.format}, which needs views for {', '.join(needed)} and for no other part, "
                f"but its Target has {', '.join(map(str, views)) or 'none'}."
            )
        parts = {}
        for part, tensor in views.items():
            cut = packed.parts[part]
            into = writable(cut.name, tensor)
            # Engines and quantizers disagree on axes of length one, and those change no element's place.
            if (into.squeeze().shape, into.dtype) != (tuple(size for size in cut.shape if size != 1), cut.dtype):
                raise LayoutError(
                    f"This box of {cut.name} is {cut.shape} {cut.dtype}, but the tensor for it is {tuple(into.shape)} "
                    f"{into.dtype}. Parts are never converted: pass a view of that shape and dtype."
                )
            parts[part] = into.view(cut.shape)
            self._writes.append(Write(cut.name, into, weight, (part, _extent_of(weight, part, box))))
        self._copies.append(
            Copy(QuantizedTensor(weight.name, packed.shape, packed.encoding, parts), lazy(weight, region))
        )


def _extent_of(weight: Weight, part: str, box: Box) -> object:
    """Return what is equal for two boxes of a weight that have the same values of a part."""
    field = next((field for field in weight.encoding.fields if field.part == part), None)
    if field is None:
        return shape_of(box) if part == "weight_shape" else None
    *stack, rows, columns = weight.encoding.oriented(box)
    sizes = zip((rows, columns), field.cell, strict=True)
    return stack[: "e" in field.axes], [(span.start // size, (span.stop - 1) // size) for span, size in sizes]
