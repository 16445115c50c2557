"""A model's stacked expert parameters, assembled from experts that are stored any way."""

from collections.abc import Iterable, Mapping

from shardload.boxes import Shape
from shardload.errors import LayoutError
from shardload.families.blocks import is_projection
from shardload.families.experts import Experts
from shardload.families.table import IN_OUT, IN_OUT_INTERLEAVED, OUT_IN
from shardload.integrations.assembly import Assembly, cat, interleave, stack

STACK_NAMES = tuple(f"{module}_proj{end}" for module in ("gate_up", "gate", "up", "down") for end in ("", "_bias"))


def assemble_stacks(experts: Experts, wanted: Mapping[str, Shape], stacking: str | None) -> dict[str, Assembly]:
    """The parameters `wanted`, by their names in the module. With no `stacking`, their shapes must show it."""
    separate = separate_stacks(experts)
    if stacking is not None:
        return arrange_stacks(separate, wanted, stacking)
    in_out = IN_OUT_INTERLEAVED if experts.model.family.stacking == IN_OUT_INTERLEAVED else IN_OUT
    plain, transposed = (arrange_stacks(separate, wanted, each) for each in (OUT_IN, in_out))
    fit_plain, fit_transposed = (
        all(each.shape == wanted[name] for name, each in stacks.items()) for stacks in (plain, transposed)
    )
    if fit_plain and fit_transposed and any(len(each.shape) == 3 for each in plain.values()):
        raise LayoutError(
            f"The stacks for {experts.name} are square, {dict(wanted)}, so their shapes do not show whether they "
            "are (experts, out, in). Set `is_transposed` on their module, or pass Targets."
        )
    return transposed if fit_transposed else plain


def separate_stacks(experts: Experts) -> dict[str, Assembly]:
    """Gate, up and down as (experts, out, in), and their biases."""
    found: dict[str, list[Assembly]] = {}
    for expert in [None] if None in experts.mlps else sorted(each for each in experts.mlps if each is not None):
        mlp = experts.mlps[expert]
        for weight in filter(is_projection, mlp.weights):
            whole = Assembly.of(weight) if expert is None else stack([Assembly.of(weight)])
            bias = weight.role.leaf == "bias"
            whole = whole if bias or mlp.stacking == OUT_IN else whole.transpose(1, 2)
            parts = {weight.role.module: whole}
            if weight.role.module == "gate_up":
                parts = dict(
                    zip(("gate", "up"), (whole.take(1, each) for each in mlp.halves(range(mlp.width))), strict=True)
                )
            for module, part in parts.items():
                found.setdefault(f"{module}_proj{'_bias' if bias else ''}", []).append(part)
    return {name: cat(parts) for name, parts in found.items()}


def arrange_stacks(separate: dict[str, Assembly], wanted: Iterable[str], stacking: str) -> dict[str, Assembly]:
    join = interleave if stacking == IN_OUT_INTERLEAVED else cat
    stacks = {}
    for name in wanted:
        sources = [name.replace("gate_up", module) for module in ("gate", "up")] if "gate_up" in name else [name]
        if all(source in separate for source in sources):
            joined = join([separate[source] for source in sources], 1)
            stacks[name] = joined if stacking == OUT_IN or name.endswith("bias") else joined.transpose(1, 2)
    return stacks
