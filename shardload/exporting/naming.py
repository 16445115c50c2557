"""A checkpoint's weights under the names, and with the experts in the form, that an export wants."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from shardload.catalog.catalog import Catalog
from shardload.families.experts import Experts, experts_of
from shardload.integrations.assembly import Assembly
from shardload.integrations.expert_stacks import STACK_NAMES, arrange_stacks, separate_stacks


class Arrangement(NamedTuple):
    stacking: str | None = None
    """None for a module for each expert."""


def arranged(
    catalog: Catalog, arrangement_of: Callable[[str], Arrangement | None], rules: Mapping[str, str] | None
) -> dict[str, Assembly]:
    """`arrangement_of` an `<experts>` module is None to leave it as it is."""
    found = {name: Assembly.of(weight) for name, weight in catalog.weights.items()}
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


def _rearranged(experts: Experts, stacking: str | None) -> Iterator[tuple[str, Assembly]]:
    separate = separate_stacks(experts)
    if stacking is None:
        for name, stack in separate.items():
            module, leaf = (name.removesuffix("_bias"), "bias") if name.endswith("_bias") else (name, "weight")
            yield from ((f"{experts.name}.{each}.{module}.{leaf}", stack.select(each)) for each in range(experts.count))
        return
    unfused = ("gate_proj", "up_proj") if "gate_proj" in separate else ()
    wanted = [name for name in STACK_NAMES if not name.startswith(unfused)]
    for name, stack in arrange_stacks(separate, wanted, stacking).items():
        yield f"{experts.name}.{name}", stack
