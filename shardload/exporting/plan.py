"""What an export will write: each weight's name, values and encoding, and the file that it goes in."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.core.lazy import LazyTensor, lazy
from shardload.families.config import is_mistral_native
from shardload.quantize.output import Output
from shardload.sharding.experts import Experts, experts_of
from shardload.sharding.stacking import arrange_stacks, fused_names, separate_stacks
from shardload.storage.directories import Directory
from shardload.storage.folder import CONFIG, CONSOLIDATED, NAMED_WEIGHTS, PARAMS

UNSTACKED = "unstacked"
"""In place of a stacking: each expert is a module of its own."""
INCOMPLETE = (
    "Nothing is exported. Give the whole model: pass `group` if it is divided into stages. If its experts are packed, "
    "pass from_tensors the model itself, since they are not in its state dict."
)


class ExportPlan(NamedTuple):
    outputs: list[Output]
    documents: Mapping[str, Any]
    """The JSON files, by name."""
    side_files: Directory | None
    notes: list[str]
    """What to warn the caller of."""

    @property
    def stem(self) -> str:
        """How the names of its weight files begin."""
        return CONSOLIDATED if PARAMS in self.documents else "model"


def config_name(checkpoint: Checkpoint) -> str:
    """Weights under Mistral's own names keep its own kind of config, since only that describes them."""
    return PARAMS if is_mistral_native(checkpoint.config) else CONFIG


def with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Return the config with `dtype` at the top, and in each sub-config that states one."""
    changed = {key: with_dtype(each, dtype) if _is_sub_config(each) else each for key, each in config.items()}
    changed.pop(NAMED_WEIGHTS, None)  # it names the source's file
    return changed | dict.fromkeys([key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"], dtype)


def _is_sub_config(value: object) -> bool:
    return isinstance(value, dict) and "model_type" in value and bool(value.keys() & {"dtype", "torch_dtype"})


def arranged(
    checkpoint: Checkpoint, stacking_for: Callable[[str], str | None], rules: Mapping[str, str] | None
) -> dict[str, LazyTensor]:
    """Return every weight by name, with each `<experts>` module stacked as `stacking_for` its name says.

    That may also be UNSTACKED, or None to leave the module as it is.
    """
    found = {name: lazy(weight) for name, weight in checkpoint.weights.items()}
    for experts in experts_of(checkpoint, rules):
        wanted = stacking_for(experts.name)
        if wanted is None or not experts.mlps or wanted == stacking_in(experts):
            continue
        for name in experts.projection_names:
            del found[name]
        found.update((f"{experts.name}.{name}", each) for name, each in _restacked(experts, wanted).items())
    return found


def stacking_in(experts: Experts) -> str:
    return experts.mlps[None].stacking if None in experts.mlps else UNSTACKED


def _restacked(experts: Experts, stacking: str) -> dict[str, LazyTensor]:
    separate = separate_stacks(experts)
    if stacking != UNSTACKED:
        return arrange_stacks(separate, fused_names(separate), stacking)
    return {
        f"{expert}.{name.removesuffix('_bias')}.{'bias' if name.endswith('_bias') else 'weight'}": each
        for name, stack in separate.items()
        for expert, each in enumerate(stack.unbind())
    }


def files_by_rank(outputs: list[Output], ranks: int, file_bytes: int, stem: str) -> list[dict[str, list[Output]]]:
    """Give each rank consecutive outputs with about as many elements, and divide those into named files.

    A file exceeds `file_bytes` only if a single weight does.
    """
    total, done = sum(each.elements for each in outputs) + 1, 0
    files: list[tuple[int, list[Output]]] = []
    filled = 0
    for output in outputs:
        rank, nbytes = (done + output.elements // 2) * ranks // total, sum(each.nbytes for each in output.tensors())
        if not files or files[-1][0] != rank or filled + nbytes > file_bytes:
            files.append((rank, []))
            filled = 0
        files[-1][1].append(output)
        done, filled = done + output.elements, filled + nbytes
    shares: list[dict[str, list[Output]]] = [{} for _ in range(ranks)]
    for number, (rank, members) in enumerate(files, start=1):
        name = f"{stem}-{number:05}-of-{len(files):05}.safetensors" if len(files) > 1 else f"{stem}.safetensors"
        shares[rank][name] = members
    return shares
