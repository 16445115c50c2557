"""A caller's own cut rules."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping

from shardload.catalog.weights import Weight
from shardload.errors import LayoutError
from shardload.families.names import Kind
from shardload.families.table import IN_OUT, IN_OUT_INTERLEAVED, OUT_IN

COLWISE, ROWWISE, REPLICATE = CUTS = ("colwise", "rowwise", "replicate")
STACKINGS = (OUT_IN, IN_OUT, IN_OUT_INTERLEAVED)
STYLES = (*CUTS, *STACKINGS)


def coverage(pattern: str) -> Callable[[str], object]:
    """A glob covers a weight if it matches its name or a module above it."""
    return re.compile(f"{fnmatch.translate(pattern)}|{fnmatch.translate(pattern + '.*')}").match


def apply_rules(rules: Mapping[str, str], weights: Iterable[Weight]) -> tuple[dict[str, str], dict[str, str]]:
    """The declared cut of each weight, and the declared stacking of each `<experts>` module. The first rule wins."""
    cuts: dict[str, str] = {}
    stackings: dict[str, str] = {}
    for pattern, style in rules.items():
        covers = coverage(pattern)
        if style in STACKINGS:
            experts = (each for each in weights if each.role.kind is Kind.EXPERTS)
            matched = [each.role.block for each in experts if covers(each.name) or covers(each.role.block)]
            stackings = dict.fromkeys(matched, style) | stackings
        else:
            matched = [_cuttable(pattern, each).name for each in weights if covers(each.name)]
            cuts = dict.fromkeys(matched, style) | cuts
        if not matched:
            raise LayoutError(
                f"The rule {pattern!r} matches no {'experts' if style in STACKINGS else 'weight'}. "
                "Patterns are globs over whole module names, such as '*.linear_attn.out_proj'."
            )
    return cuts, stackings


def _cuttable(pattern: str, weight: Weight) -> Weight:
    if weight.role.kind is Kind.EXPERTS:
        raise LayoutError(
            f"The rule {pattern!r} covers {weight.name}, but routed experts are shared out by ep, etp and "
            "expert_map alone. Narrow the pattern."
        )
    return weight
