"""A caller's own rules, which take precedence over the family's row."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping

from shardload.boxes import Region, narrowed, share, whole
from shardload.checkpoint.weight import Weight
from shardload.errors import LayoutError
from shardload.families.family import STACKINGS
from shardload.families.names import Kind
from shardload.sharding.blocks import Block
from shardload.sharding.layout import COLWISE, ROWWISE, Layout, Position


class Declared(Block):
    """One module that a rule covers: "colwise" cuts its outputs and its bias, and "rowwise" its inputs."""

    def __init__(self, name: str, weights: list[Weight], style: str) -> None:
        super().__init__(name, weights)
        self.style = style

    def _settings(self) -> tuple[object, ...]:
        return (self.style,)

    def region(self, weight: Weight, layout: Layout, position: Position) -> Region:
        region = whole(weight.shape)
        axis = {COLWISE: 0, ROWWISE: 1}.get(self.style)
        if axis is None or axis >= len(weight.shape) or weight.shape == (1,):
            return region
        unit = max(member.group_size(axis) for member in self.weights) if layout.align == "group" else layout.align
        return narrowed(region, axis, (share(weight.shape[axis], layout.tp, position.tp, unit),))


def coverage(pattern: str) -> Callable[[str], object]:
    """Return a test of whether a glob matches a weight's name, or the name of a module above it."""
    return re.compile(f"{fnmatch.translate(pattern)}|{fnmatch.translate(pattern + '.*')}").match


def apply_rules(rules: Mapping[str, str], weights: Iterable[Weight]) -> tuple[dict[str, str], dict[str, str]]:
    """Return the cut of each weight and the stacking of each `<experts>` module, by the first rule that matches."""
    cuts: dict[str, str] = {}
    stackings: dict[str, str] = {}
    for pattern, style in rules.items():
        covers = coverage(pattern)
        if style in STACKINGS:
            experts = (weight for weight in weights if weight.role.kind is Kind.EXPERTS)
            matched = [weight.role.block for weight in experts if covers(weight.name) or covers(weight.role.block)]
            stackings = dict.fromkeys(matched, style) | stackings
        else:
            matched = [_cuttable(pattern, weight).name for weight in weights if covers(weight.name)]
            cuts = dict.fromkeys(matched, style) | cuts
        if not matched:
            raise LayoutError(
                f"The rule {pattern!r} matches no {'experts' if style in STACKINGS else 'weight'}. "
                "Patterns are globs over whole module names, such as '*.linear_attn.out_proj'."
            )
    return cuts, stackings


def _cuttable(pattern: str, weight: Weight) -> Weight:
    role = weight.role
    if role.kind is Kind.EXPERTS and (role.expert is not None or role.leaf in ("weight", "bias")):
        raise LayoutError(
            f"The rule {pattern!r} covers {weight.name}, but routed experts are shared out by ep, etp and "
            "expert_map alone. Narrow the pattern."
        )
    return weight
