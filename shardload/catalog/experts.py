"""How many experts each `<experts>` module has, and that none of them is absent."""

from collections.abc import Iterable

from shardload.catalog.problems import Problems
from shardload.catalog.weights import Weight
from shardload.errors import CheckpointError, listing
from shardload.families.config import ModelConfig
from shardload.families.names import Kind


def is_stacked(weight: Weight) -> bool:
    """Whether the first axis of this weight of an `<experts>` module counts experts."""
    return weight.role.expert is None and len(weight.shape) == {"weight": 3, "bias": 2}.get(weight.role.leaf)


def count_experts(weights: Iterable[Weight], model: ModelConfig, problems: Problems | None = None) -> dict[str, int]:
    modules: dict[str, list[Weight]] = {}
    routed: dict[str, int] = {}
    for weight in weights:
        role = weight.role
        if role.kind is Kind.EXPERTS and (role.expert is not None or is_stacked(weight)):
            modules.setdefault(role.block, []).append(weight)
        elif role.kind is Kind.ROUTER and len(weight.shape) == 2:
            routed[f"{role.block}.experts"] = weight.shape[0]
    attempt = (problems or Problems()).attempt
    return {name: attempt(_count, name, members, routed.get(name), model) or 0 for name, members in modules.items()}


def _count(module: str, members: list[Weight], routed: int | None, model: ModelConfig) -> int:
    stacks = {weight.name: weight.shape[0] for weight in members if weight.role.expert is None}
    holders: dict[str, set[int]] = {}
    for weight in members:
        if (expert := weight.role.expert) is not None and weight.role.leaf in ("weight", "bias"):
            holders.setdefault(weight.name[len(f"{module}.{expert}.") :], set()).add(expert)
    stored = max([*stacks.values(), *(max(experts) + 1 for experts in holders.values())], default=0)
    # A layer may have a count of its own, if its router agrees.
    stated = (routed or model.experts) if model.known else model.experts
    count = stored if stored == routed else max(stored, stated or 0)
    for name, size in stacks.items():
        if size != count:
            raise CheckpointError(
                f"{name} stacks {size} experts, but {module} has {count} by its other weights or the config. "
                "Export or download the checkpoint again."
            )
    absent = sorted(
        (expert, suffix)
        for suffix, experts in holders.items()
        for expert in range(min(count, len(experts) + 64) if len(experts) < count else 0)
        if expert not in experts
    )
    if absent:
        raise CheckpointError(
            f"{module} has {count} experts, but the checkpoint lacks "
            f"{listing(f'{module}.{expert}.{suffix}' for expert, suffix in absent)}. Download it again, whole."
        )
    return count
