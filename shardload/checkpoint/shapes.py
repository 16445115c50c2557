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
    return tuple(packing for packing in _packings(encoding) if not _misfits(packing, shape, extents))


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
        expected = (rows or shape[0], columns or shape[1])
        if expected != shape:
            raise CheckpointError(
                f"{what} is {shape}, but the config makes it {expected}. "
                "Use the config.json that was saved with these weights."
            )


def derive_shape(
    name: str, role: WeightRole, encoding: Encoding, extents: Extents, model: ModelConfig, siblings: Siblings
) -> Shape:
    """Return the only shape that fits the config, the sibling weights and the parts. Raise if none or several do."""
    codes = whole_codes_shape(encoding, extents)
    stated_height, stated_width = model.expected_shape(role)
    heights = siblings.sizes(role, 0) | ({stated_height} if stated_height else set())
    widths = siblings.sizes(role, 1) | ({stated_width} if stated_width else set())
    leading_axes = [codes[:-1]] if codes else [(height,) for height in sorted(heights)]
    tried_widths = sorted(widths or _widths_of(encoding, codes))
    proposed = [(*leading, width) for leading in leading_axes for width in tried_widths]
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
        held = _possible_widths(encoding, fitting, extents)
        reason = f"its rows hold {held}, and neither the config nor a sibling says how many"
    raise CheckpointError(
        f"No rank has a complete weight_shape for {name}, and it cannot be derived: {reason}. "
        "Restore its weight_shape, or give the model's full config."
    )


def whole_codes_shape(encoding: Encoding, extents: Extents) -> Shape | None:
    """Return the stored shape of a weight's codes, unless only slices of them are known."""
    for extent in extents:
        if extent.part == encoding.codes.part and extent.exact:
            return extent.shape
    return None


def _possible_widths(encoding: Encoding, shapes: list[Shape], extents: Extents) -> str:
    """Say which widths each packing allows, for an error."""
    clauses = []
    for packing in _packings(encoding):
        widths = [shape[-1] for shape in shapes if packing in fitting_packings(encoding, shape, extents)]
        if widths:
            clauses.append(f"{widths[0]} to {widths[-1]} values as {packing.label}")
    return " or ".join(clauses)


def _packings(encoding: Encoding) -> tuple[Encoding, ...]:
    return tuple(dict.fromkeys((encoding, word_aligned(encoding))))


def _widths_of(encoding: Encoding, codes: Shape | None) -> range:
    """Return every width that packs into this many words a row."""
    if codes is None:
        return range(0)
    least = word_aligned(encoding).codes.capacity(codes[-1] - 1) + 1
    return range(least, encoding.codes.capacity(codes[-1]) + 1)


def _misfits(encoding: Encoding, shape: Shape, extents: Extents) -> list[str]:
    reasons = [misfit(encoding, shape, *extent) for extent in extents]
    return [reason for reason in reasons if reason]


def _closest_misfit(encoding: Encoding, shape: Shape, extents: Extents) -> str:
    """Return why a shape does not fit the packing that it comes closest to."""
    reasons_by_packing = [_misfits(packing, shape, extents) for packing in _packings(encoding)]
    fewest = min(reasons_by_packing, key=len)
    return "; ".join(fewest[:2])
