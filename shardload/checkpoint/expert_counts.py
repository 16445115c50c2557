"""How many routed experts each layer has, and whether all of them are stored."""

import operator
from collections import defaultdict
from collections.abc import Mapping

from shardload.checkpoint.weight import Weight
from shardload.checkpoint.weight_table import WeightTable
from shardload.errors import CheckpointError, Problems, listing
from shardload.families.config import ModelConfig
from shardload.families.cuts import Stack
from shardload.families.family import FLAT
from shardload.families.names import Kind


def is_stacked(weight: Weight) -> bool:
    """Return whether a weight of an `<experts>` module holds all experts, along its first axis."""
    role, axes = weight.role, len(weight.shape)
    if isinstance(role.cut, Stack) and (role.cut.stacking == FLAT or not role.module):
        return role.leaf == "weight" and axes == 2
    return role.expert is None and axes == {"weight": 3, "bias": 2}.get(role.leaf)


def own_stacking(weight: Weight) -> str | None:
    """Return how experts are stacked under this weight's name, if the name alone says so."""
    cut = weight.role.cut
    return cut.stacking if isinstance(cut, Stack) else None


def count_experts(weights: WeightTable, model: ModelConfig, problems: Problems | None = None) -> dict[str, int]:
    """Return the number of experts in each `<experts>` module, and check that none is missing."""
    modules: dict[str, list[Weight]] = {}
    routed: dict[str, int] = {}
    for weight in weights.samples.values():
        role = weight.role
        if role.kind is Kind.EXPERTS and (role.expert is not None or is_stacked(weight)):
            modules.setdefault(role.block, []).append(weight)
        elif role.kind is Kind.ROUTER and role.leaf == "weight" and len(weight.shape) == 2:
            routed[role.block.rstrip(".")] = weight.shape[0]
    attempt = problems.attempt if problems else operator.call
    counts = {}
    for module, members in modules.items():
        router_rows = routed.get(module.rpartition(".")[0])
        counts[module] = attempt(_count, weights, module, members, router_rows, model) or 0
    return counts


def _count(weights: WeightTable, module: str, members: list[Weight], routed: int | None, model: ModelConfig) -> int:
    """Return one module's number of experts. `routed` is the number that its router has, if it has one."""
    model = model.of_layer(members[0].role)
    stacks = {weight.name: weight.shape[0] for weight in members if weight.role.expert is None}
    if own_stacking(members[0]) == FLAT:
        count = routed or model.experts
        if not count or any(rows % count for rows in stacks.values()):
            raise CheckpointError(
                f"{members[0].name} is {members[0].shape}, but neither a router nor the config gives a number of "
                "experts that divides its rows. Use the config.json that was saved with these weights."
            )
        return count
    experts_by_suffix: defaultdict[str, set[int]] = defaultdict(set)
    for weight in members:
        role = weight.role
        if role.expert is not None and role.leaf in ("weight", "bias"):
            suffix = weight.name[len(module) + 1 :].partition(".")[2]  # such as "up_proj.weight"
            experts_by_suffix[suffix].update(weights.experts_like(weight))
    numbered = [max(experts) + 1 for experts in experts_by_suffix.values()]
    stored = max([*stacks.values(), *numbered], default=0)
    # A layer may have another count than the config's, if its router agrees.
    stated = (routed or model.experts) if model.known else model.experts
    count = stored if stored == routed else max(stored, stated or 0)
    for name, size in stacks.items():
        if size != count:
            raise CheckpointError(
                f"{name} stacks {size} experts, but {module} has {count} by its other weights or the config. "
                "Export or download the checkpoint again."
            )
    if absent := _absent_names(module, experts_by_suffix, count):
        raise CheckpointError(
            f"{module} has {count} experts, but the checkpoint lacks {listing(absent)}. Download it again, whole."
        )
    return count


def _absent_names(module: str, experts_by_suffix: Mapping[str, set[int]], count: int) -> list[str]:
    absent = []
    for suffix, experts in experts_by_suffix.items():
        if len(experts) < count:
            searched = min(count, len(experts) + 64)  # a damaged config may give any count
            absent += [(expert, suffix) for expert in range(searched) if expert not in experts]
    return [f"{module}.{expert}.{suffix}" for expert, suffix in sorted(absent)]
