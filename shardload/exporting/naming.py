"""A checkpoint's weights under the names, and with the experts in the form, that an export wants."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from shardload.catalog.catalog import Catalog
from shardload.core.lazy import LazyTensor, lazy
from shardload.families.experts import Experts, experts_of
from shardload.planning.stacking import arrange_stacks, fused_names, separate_stacks


class Arrangement(NamedTuple):
    stacking: str | None = None
    """None for a module for each expert."""


def arranged(
    catalog: Catalog, arrangement_of: Callable[[str], Arrangement | None], rules: Mapping[str, str] | None
) -> dict[str, LazyTensor]:
    """`arrangement_of` an `<experts>` module is None to leave it as it is."""
    found = {name: lazy(weight) for name, weight in catalog.weights.items()}
    for experts in experts_of(catalog, rules):
        wanted = arrangement_of(experts.name)
        if wanted is None or not experts.mlps or wanted == arrangement_in(experts):
            continue
        for name in experts.projection_names:
            del found[name]
        found.update(_rearranged(experts, wanted.stacking))
    return found


def arrangement_in(experts: Experts) -> Arrangement:
    return Arrangement(experts.mlps[None].stacking if None in experts.mlps else None)


def _rearranged(experts: Experts, stacking: str | None) -> Iterator[tuple[str, LazyTensor]]:
    separate = separate_stacks(experts)
    if stacking is None:
        for name, stack in separate.items():
            module, leaf = (name.removesuffix("_bias"), "bias") if name.endswith("_bias") else (name, "weight")
            yield from (
                (f"{experts.name}.{expert}.{module}.{leaf}", each) for expert, each in enumerate(stack.unbind())
            )
        return
    for name, stack in arrange_stacks(separate, fused_names(separate), stacking).items():
        yield f"{experts.name}.{name}", stack
