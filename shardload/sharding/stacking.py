"""The one stacker: a layer's experts as lazy stacks, however they are stored and however they are wanted."""

from collections.abc import Iterable, Mapping, Sequence

from shardload.boxes import Region, Shape, joined, narrowed, runs_of, whole
from shardload.checkpoint.weight import Weight
from shardload.core.lazy import LazyTensor, cat, interleave, lazy, stack, stack_weights
from shardload.core.sources import Sources
from shardload.errors import LayoutError
from shardload.families.family import FLAT, INTERLEAVED, OUT_IN, OUTPUTS_FIRST
from shardload.sharding.blocks import is_projection
from shardload.sharding.experts import Experts

STACK_NAMES = tuple(f"{module}_proj{end}" for module in ("gate_up", "gate", "up", "down") for end in ("", "_bias"))


def stack_as_stored(weights: Sources[Weight], slots: Sequence[int] | None = None) -> LazyTensor:
    """Return one of the experts' `projections` with an expert in each slot. By default it has all experts."""
    first = weights[0]
    if first.role.expert is None:
        return lazy(first, None if slots is None else (runs_of(slots), *whole(first.shape[1:])))
    chosen = weights if slots is None else weights.take(slots)
    return stack_weights(chosen) if chosen else LazyTensor((0, *first.shape), [])


def separate_stacks(experts: Experts, slots: Sequence[int] | None = None) -> dict[str, LazyTensor]:
    """Return gate, up and down as (slots, out, in), and their biases, under the names of STACK_NAMES."""
    stacks: dict[str, LazyTensor] = {}
    for weights in experts.projections:
        role = weights[0].role
        mlp = experts.mlps[role.expert]
        end = "_bias" if role.leaf == "bias" else ""
        if mlp.stacking == FLAT:
            values = _unflattened(weights[0], mlp.width, range(experts.count) if slots is None else slots)
            is_transposed = role.module == "down"
        else:
            values = stack_as_stored(weights, slots)
            is_transposed = not end and mlp.stacking not in OUTPUTS_FIRST
        if is_transposed:
            values = values.transpose(1, 2)
        if role.module == "gate_up":
            gate_rows, up_rows = mlp.halves(range(mlp.width))
            stacks[f"gate_proj{end}"] = values.take(1, gate_rows)
            stacks[f"up_proj{end}"] = values.take(1, up_rows)
        else:
            stacks[f"{role.module}_proj{end}"] = values
    return stacks


def _unflattened(weight: Weight, width: int, slots: Sequence[int]) -> LazyTensor:
    matrices = [lazy(weight).take(0, range(slot * width, (slot + 1) * width)) for slot in slots]
    return stack(matrices) if matrices else LazyTensor((0, width, weight.shape[1]), [])


def arrange_stacks(separate: Mapping[str, LazyTensor], wanted: Iterable[str], stacking: str) -> dict[str, LazyTensor]:
    """Return those of the `wanted` stacks that exist, fused and with their axes ordered as `stacking` says."""
    join = interleave if stacking in INTERLEAVED else cat
    stacks = {}
    for name in wanted:
        sources = [name.replace("gate_up", module) for module in ("gate", "up")] if "gate_up" in name else [name]
        if all(source in separate for source in sources):
            fused = join([separate[source] for source in sources], 1)
            stacks[name] = fused if stacking in OUTPUTS_FIRST or name.endswith("bias") else fused.transpose(1, 2)
    return stacks


def fused_names(separate: Mapping[str, LazyTensor]) -> list[str]:
    """Return the names of the stacks, in their order, once gate and up are one."""
    if "gate_proj" not in separate:
        return list(separate)
    fused = [name if "down" in name else f"gate_up_{name.partition('_')[2]}" for name in separate]
    return list(dict.fromkeys(fused))


def shard_stacks(experts: Experts, slots: Sequence[int], cut: range) -> dict[str, tuple[LazyTensor, Region]]:
    """Return what `stack_experts` delivers for these slots and this cut of the width, each with its region."""
    separate = separate_stacks(experts, slots)
    (width,) = experts.widths
    for name, values in separate.items():
        if name != "down_proj_bias":
            separate[name] = values.take(2 if name == "down_proj" else 1, cut)
    return {
        f"{experts.name}.{name}": (values, stack_region(name, values.shape, slots, width, cut))
        for name, values in arrange_stacks(separate, fused_names(separate), OUT_IN).items()
    }


def stack_region(
    name: str,
    shape: Shape,
    slots: Sequence[int],
    width: int,
    cut: range,
    transposed: bool = False,
    interleaved: bool = False,
) -> Region:
    """Return the region of one of STACK_NAMES that has these slots, and `cut` of each expert's `width`."""
    region = narrowed(whole(shape), 0, runs_of(slots))
    down = name.startswith("down")
    runs = [cut]
    if name.startswith("gate_up"):
        up = range(width + cut.start, width + cut.stop)
        runs = [range(2 * cut.start, 2 * cut.stop)] if interleaved else [cut, up]
    if name.endswith("bias"):
        return region if down else narrowed(region, 1, joined(runs))
    outputs, inputs = (2, 1) if transposed else (1, 2)
    return narrowed(region, inputs if down else outputs, joined(runs))


def check_stackable(experts: Experts) -> None:
    """Refuse experts that would leave any element of a stack unfilled, or fill it twice."""
    mlps = experts.mlps
    if len(mlps) != (1 if None in mlps else experts.count):
        raise _unstackable(experts, "they are not all made of gate, up and down projections, stored one way")
    if len(experts.widths) > 1:
        raise _unstackable(experts, f"their widths differ: {sorted(experts.widths)}")
    sizes = set()
    for mlp in experts.distinct_mlps:
        members = list(filter(is_projection, mlp.weights))
        gated = any(weight.role.module in ("gate", "gate_up") for weight in members)
        for leaf in ("weight", "bias"):
            modules = sorted(weight.role.module for weight in members if weight.role.leaf == leaf)
            inner = [module for module in modules if module != "down"]
            complete_sets = [["gate", "up"], ["gate_up"]] if gated else [["up"]]
            if modules.count("down") > 1 or (inner and inner not in complete_sets):
                raise _unstackable(experts, f"{mlp.name} has a {leaf} for {' and '.join(inner or modules)} alone")
        for weight in members:
            axis = mlp.width_axis(weight)
            if axis is None or weight.role.leaf == "weight":
                sizes.add(weight.shape[-2 if axis == -1 and len(weight.shape) > 1 else -1])
    if len(sizes) != 1:
        raise _unstackable(experts, f"their hidden sizes differ: {sorted(sizes)}")


def _unstackable(experts: Experts, reason: str) -> LayoutError:
    return LayoutError(f"The experts of {experts.name} cannot be stacked: {reason}. Leave out stack_experts.")
