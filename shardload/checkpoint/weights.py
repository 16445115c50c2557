"""Gathering a checkpoint's stored tensors into weights, each with its encoding and its true shape."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec.structs import replace

from shardload.boxes import Shape
from shardload.checkpoint.authority import is_complete_copy, publish_shapes
from shardload.checkpoint.packing import choose_packings
from shardload.checkpoint.shapes import Extent, Extents, Siblings, check_shape, derive_shape, fitting_packings
from shardload.core.quantized import QuantizedTensor
from shardload.errors import CheckpointError, Problems
from shardload.families.config import ModelConfig
from shardload.families.names import WeightRole, role_of
from shardload.formats.encoding import WHOLE, Encoding, header_shape
from shardload.formats.method import QuantizationMethod
from shardload.formats.parts import encoding_of, first_misfit, gather_parts
from shardload.ranks.communicator import Communicator
from shardload.storage.header import StoredTensor

ShapeSource = Literal["header", "stored", "derived"]


class Weight(QuantizedTensor, frozen=True, gc=False):
    """One weight of the model, however many tensors it is stored as."""

    role: WeightRole
    shape_source: ShapeSource = "header"
    authority: int | None = None
    """The rank that read the stored `weight_shape`, if a group opened the checkpoint."""

    @property
    def format(self) -> str:
        return self.encoding.label

    @property
    def stored_bytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    def group_size(self, axis: int) -> int:
        """Return how many elements along an axis share a scale. It is 1 unless there are groups or blocks."""
        size = self.encoding.cell[axis % len(self.shape) - len(self.shape)] if self.encoding.quantized else WHOLE
        return 1 if size == WHOLE else size

    def __repr__(self) -> str:
        return f"Weight({self.name!r}, shape={self.shape}, format={self.format!r})"


def find_weights(
    tensors: Mapping[str, StoredTensor],
    config: dict[str, Any],
    method: QuantizationMethod,
    owners: Mapping[str, Sequence[int]],
    comm: Communicator,
    problems: Problems | None = None,
) -> dict[str, Weight]:
    """Those with a problem are left out, if `problems` collects them."""
    problems, parts, finder = problems or Problems(), gather_parts(tensors), _Finder(method, ModelConfig(config))
    found = (problems.attempt(finder.from_header, name, parts[name]) for name in sorted(parts))
    weights = {each.name: each for each in found if each}
    padded = [weight for weight in weights.values() if weight.encoding.padded]
    settled = _settle_shapes(weights, padded, finder, owners, comm, problems)
    candidates = [(each, finder.packings(each)) for each in settled]
    settled = problems.attempt(choose_packings, candidates, method.writes_aligned_words, comm) or []
    weights.update((each.name, each) for each in settled)
    if len(settled) < len(padded):
        return {
            name: each for name, each in weights.items() if not each.encoding.padded or each.shape_source != "header"
        }
    return weights


@dataclass(eq=False)
class _Signature:
    """What weights share whose parts have the same dtypes and shapes."""

    encoding: Encoding
    shape: Shape
    extents: Extents
    packings: dict[Shape, tuple[Encoding, ...]] = field(default_factory=dict)
    sound: set[Hashable] = field(default_factory=set)


class _Finder:
    """A model has tens of thousands of weights but only a few kinds, so each kind is described and checked once."""

    def __init__(self, method: QuantizationMethod, model: ModelConfig) -> None:
        self._method, self.model = method, model
        self._kinds: dict[Hashable, _Signature] = {}
        self._kind_of: dict[str, _Signature] = {}

    def from_header(self, name: str, parts: dict[str, StoredTensor]) -> Weight:
        rule = self._method.scheme_for(name) if len(parts) > 1 else name
        key = (rule, name.endswith(".weight"), *[(part, each.dtype, each.shape) for part, each in parts.items()])
        if (kind := self._kinds.get(key)) is None:
            kind = self._kinds[key] = self._describe(name, parts)
        self._kind_of[name] = kind
        return Weight(name, kind.shape, kind.encoding, parts, role_of(name, self.model.family))

    def vouched(self, weight: Weight, shape: Shape, authority: int | None) -> Weight:
        kind, role = self._kind_of[weight.name], weight.role
        if (key := (shape, role.kind, role.module, role.leaf)) not in kind.sound:
            check_shape(weight.name, role, shape, kind.encoding, kind.extents, self.model)
            kind.sound.add(key)
        return Weight(weight.name, shape, kind.encoding, weight.parts, role, "stored", authority)

    def derived(self, weight: Weight, siblings: Siblings) -> Weight:
        kind = self._kind_of[weight.name]
        shape = derive_shape(weight.name, weight.role, kind.encoding, kind.extents, self.model, siblings)
        return replace(weight, shape=shape, shape_source="derived")

    def packings(self, weight: Weight) -> tuple[Encoding, ...]:
        kind = self._kind_of[weight.name]
        if weight.shape not in kind.packings:
            kind.packings[weight.shape] = fitting_packings(kind.encoding, weight.shape, kind.extents)
        return kind.packings[weight.shape]

    def _describe(self, name: str, parts: dict[str, StoredTensor]) -> _Signature:
        encoding = encoding_of(name, parts, self._method)
        shape = parts[encoding.codes.part].shape
        if encoding.quantized:
            shape = header_shape(encoding, shape)
            if not encoding.padded and (reason := first_misfit(encoding, shape, parts)):
                raise CheckpointError(
                    f"{name} is {shape}, and {reason}. The checkpoint is damaged, or its config is another's."
                )
        return _Signature(encoding, shape, tuple(Extent(each.part, parts[each.part].shape) for each in encoding.fields))


def _settle_shapes(
    weights: dict[str, Weight],
    padded: list[Weight],
    finder: _Finder,
    owners: Mapping[str, Sequence[int]],
    comm: Communicator,
    problems: Problems,
) -> list[Weight]:
    """Those whose headers leave the width open, with their true shapes."""
    copies = [
        (copy, weight)
        for weight in padded
        if (copy := weight.parts.get("weight_shape")) and is_complete_copy(copy.dtype, copy.shape, len(weight.shape))
    ]
    published, settled = publish_shapes([copy for copy, _ in copies], owners, comm), {}
    for copy, weight in copies:
        if copy.name in published:
            shape, rank = published[copy.name]
            settled[weight.name] = problems.attempt(finder.vouched, weight, shape, None if comm.group is None else rank)
    if unsettled := [weight for weight in padded if weight.name not in settled]:
        known = ((settled.get(name), each) for name, each in weights.items())
        siblings = Siblings(
            (each.role, (*each.shape[:-1], None) if each.encoding.padded and not sure else (sure or each).shape)
            for sure, each in known
        )
        settled |= {weight.name: problems.attempt(finder.derived, weight, siblings) for weight in unsettled}
    return list(filter(None, settled.values()))
