"""Finding a packed weight's true shape: check its stored `weight_shape`, or derive the only shape that fits."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from shardload.boxes import Shape
from shardload.errors import CheckpointError, listing
from shardload.families.config import ModelConfig, axis_names
from shardload.families.names import Kind, WeightRole
from shardload.formats.encoding import Encoding, word_aligned
from shardload.formats.parts import misfit


class Extent(NamedTuple):
    """The shape of one part of a weight. Unless `exact`, the tensor may be a slice, and this is a lower bound."""

    part: str
    shape: Shape
    exact: bool = True


Extents = tuple[Extent, ...]


class Siblings:
    """The sizes of named axes, such as "hidden", in each block, taken from the weights whose shapes are known."""

    def __init__(self, known: Iterable[tuple[WeightRole, tuple[int | None, ...]]]) -> None:
        self._sizes: dict[tuple[str, int | None, str], set[int]] = {}
        for role, shape in known:
            if role.kind is Kind.FINAL_NORM and len(shape) == 1 and role.leaf == "weight":
                self._add(role, "hidden", shape[0])
            elif len(shape) == 2 and (names := axis_names(role)):
                self._add(role, names[0], shape[0])
                self._add(role, names[1], shape[1])

    def sizes(self, role: WeightRole, axis: int) -> set[int]:
        names = axis_names(role)
        if names is None:
            return set()
        in_block = self._sizes.get((role.block, role.expert, names[axis]))
        return in_block or self._sizes.get(("", None, names[axis]), set())

    def _add(self, role: WeightRole, axis_name: str, size: int | None) -> None:
        if size is None:
            return
        self._sizes.setdefault((role.block, role.expert, axis_name), set()).add(size)
        if axis_name == "hidden":
            self._sizes.setdefault(("", None, axis_name), set()).add(size)
        elif axis_name == "fused_width":
            self._add(role, "width", size // 2)


@lru_cache(maxsize=4096)
def fitting_packings(encoding: Encoding, shape: Shape, extents: Extents) -> tuple[Encoding, ...]:
    """Return the packings (dense, word-aligned) that match the stored shapes."""
    return tuple(each for each in _packings(encoding) if not _misfits(each, shape, extents))


def check_shape(
    name: str, role: WeightRole, shape: Shape, encoding: Encoding, extents: Extents, model: ModelConfig
) -> None:
    """Raise unless a stored shape agrees with the packed width, the scales and the config."""
    if min(shape) < 1 or not fitting_packings(encoding, shape, extents):
        reason = "sizes are positive" if min(shape) < 1 else _closest_misfit(encoding, shape, extents)
        raise CheckpointError(
            f"The weight_shape of {name} is {shape}, which does not fit its tensors: {reason}. "
            "The checkpoint is damaged, or its config is another checkpoint's."
        )
    check_against_config(f"The weight_shape of {name}", role, shape, model)


def check_against_config(what: str, role: WeightRole, shape: Shape, model: ModelConfig) -> None:
    if model.known and len(shape) == 2:
        rows, columns = model.expected_shape(role)
        if (expected := (rows or shape[0], columns or shape[1])) != shape:
            raise CheckpointError(
                f"{what} is {shape}, but the config makes it {expected}. "
                "Use the config.json that was saved with these weights."
            )


def derive_shape(
    name: str, role: WeightRole, encoding: Encoding, extents: Extents, model: ModelConfig, siblings: Siblings
) -> Shape:
    """Return the only shape that fits the config, the sibling weights and the parts. Raise if none or several do."""
    codes = next((each.shape for each in extents if each.part == encoding.codes.part and each.exact), None)
    stated = model.expected_shape(role)
    heights, widths = (set(filter(None, [stated[axis]])) | siblings.sizes(role, axis) for axis in (0, 1))
    leads = {codes[:-1]} if codes else {(height,) for height in heights}
    proposed = [(*lead, width) for lead in sorted(leads) for width in sorted(widths or _widths_of(encoding, codes))]
    fitting = [shape for shape in proposed if fitting_packings(encoding, shape, extents)]
    if len(fitting) == 1:
        check_shape(name, role, fitting[0], encoding, extents, model)
        return fitting[0]

    if not proposed:
        reason = "its tensors may be slices, and neither the config nor a sibling gives both of its sizes"
    elif not fitting:
        reason = f"{proposed[0]} does not fit: {_closest_misfit(encoding, proposed[0], extents)}"
    elif widths:
        reason = f"the config and its siblings disagree, giving {listing(fitting)}"
    else:
        spans = {
            each: [shape[-1] for shape in fitting if each in fitting_packings(encoding, shape, extents)]
            for each in _packings(encoding)
        }
        held = " or ".join(f"{span[0]} to {span[-1]} values as {each.label}" for each, span in spans.items() if span)
        reason = f"its rows hold {held}, and neither the config nor a sibling says how many"
    raise CheckpointError(
        f"No rank has a complete weight_shape for {name}, and it cannot be derived: {reason}. "
        "Restore its weight_shape, or give the model's full config."
    )


def _packings(encoding: Encoding) -> tuple[Encoding, ...]:
    return tuple(dict.fromkeys((encoding, word_aligned(encoding))))


def _widths_of(encoding: Encoding, codes: Shape | None) -> range:
    """Return every width that packs into this many words a row."""
    if codes is None:
        return range(0)
    least = word_aligned(encoding).codes.capacity(codes[-1] - 1) + 1
    return range(least, encoding.codes.capacity(codes[-1]) + 1)


def _misfits(encoding: Encoding, shape: Shape, extents: Extents) -> list[str]:
    return list(filter(None, (misfit(encoding, shape, *extent) for extent in extents)))


def _closest_misfit(encoding: Encoding, shape: Shape, extents: Extents) -> str:
    return "; ".join(min((_misfits(each, shape, extents) for each in _packings(encoding)), key=len)[:2])
