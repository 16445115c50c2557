"""Which weights a preset quantizes, and in groups of which size."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from shardload.core.lazy import LazyTensor
from shardload.errors import LayoutError
from shardload.families.config import ModelConfig
from shardload.families.fusing import split_groups
from shardload.families.names import TOWER_WORDS, Kind, role_of
from shardload.formats.encoding import WHOLE
from shardload.quantize.output import Output
from shardload.sharding.rules import coverage

USUAL_GROUP_SIZES = (128, 64, 32, 16)
"""The largest is the default."""
_IN_LAYER = re.compile(r".*\.\d+\.(.+)\.weight")
_NO_PROJECTION = re.compile(rf"{TOWER_WORDS}|embed|bias|router|norm|conv|\.gate\.weight$")


def weights_to_quantize(
    model: ModelConfig, sources: Mapping[str, LazyTensor], include: Sequence[str], ignore: Sequence[str], stacks: bool
) -> set[str]:
    """Return the names that the family quantizes by default, with `include` and without `ignore`.

    By default, a weight stays unquantized if engines fuse it with one that does.
    """
    roles = {name: role_of(name, model.family) for name in sources}
    possible = []
    for name, source in sources.items():
        is_matrix = len(source.shape) == 2 and name.endswith(".weight")
        is_stack = stacks and len(source.shape) == 3 and roles[name].module
        if not (is_matrix or is_stack) or not all(source.shape):
            continue
        if all(weight.encoding.quantized or weight.codes.dtype.is_floating_point for weight in source.sources):
            possible.append(name)
    usual = {name for name in possible if model.quantizes_by_default(name, roles[name])}
    if model.family.engines_need_stacks and not stacks:
        usual = {name for name in usual if roles[name].kind is not Kind.EXPERTS}
    included = _matching(include, possible)
    wanted = usual.difference(*split_groups(usual | included, possible, model.family)) | included
    ignored = _matching(ignore, sources)
    if not wanted and (globs := _projection_globs(name for name in possible if name not in ignored)):
        flags = " ".join(f"--include '{glob}'" for glob in globs)
        raise LayoutError(
            f"No weight is left to quantize, since the projections of the family {model.type} are unknown. To quantize "
            f"the matrices in its layers, pass include={globs}, or to the command: {flags}"
        )
    if not wanted - ignored:
        raise LayoutError("No weight is left to quantize. Name the modules with `include` (--include), or export bf16.")
    return wanted - ignored


def fitting_group_size(widths: Collection[int]) -> int:
    """Return the largest usual group size that divides all widths. If none does, `check_groups` refuses the result."""
    for size in USUAL_GROUP_SIZES:
        if not any(width % size for width in widths):
            return size
    return USUAL_GROUP_SIZES[-1]


def check_groups(output: Output) -> None:
    rows, size = output.encoding.cell
    if rows == 1 and 1 < size < WHOLE and (width := output.source.shape[-1]) % size:
        fitting = next(size for size in (128, 64, 32, 16, 8, 4, 2, 1) if width % size == 0)
        advice = f"Use a group_size that does, such as {fitting}"
        if output.encoding.fixed_grid:
            advice = f"This format has no other group size. Export w4a16 or w8a16 in groups of {fitting}"
        raise LayoutError(
            f"{output.name} is {width} wide, which groups of {size} do not divide, and engines take no short group. "
            f"{advice}, or leave it unquantized with `ignore` (--ignore)."
        )


def _projection_globs(matrices: Iterable[str]) -> list[str]:
    """Return a glob for each kind of matrix that lies in a numbered layer, and may be a projection."""
    matches = (_IN_LAYER.fullmatch(name) for name in matrices if not _NO_PROJECTION.search(name))
    return sorted({f"*.{match[1]}" for match in matches if match})


def _matching(patterns: Sequence[str], names: Iterable[str]) -> set[str]:
    matched: set[str] = set()
    for pattern in patterns:
        if not (found := list(filter(coverage(pattern), names))):
            raise LayoutError(
                f"The pattern {pattern!r} matches no matrix of the export. Patterns are globs over whole module "
                "names, such as '*.self_attn' or 'lm_head'."
            )
        matched.update(found)
    return matched
