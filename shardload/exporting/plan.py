"""What an export will write: each weight under its new name, with the experts in the form that is wanted."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.core.lazy import LazyTensor, lazy
from shardload.families.experts import Experts, experts_of
from shardload.formats.encoding import Encoding, stored_shapes
from shardload.sharding.stacking import arrange_stacks, fused_names, separate_stacks
from shardload.storage.directories import Directory
from shardload.storage.header import TensorInfo


class Output(NamedTuple):
    name: str
    source: LazyTensor
    encoding: Encoding
    powers_of_two: bool = False
    """Its scales must be."""

    @property
    def elements(self) -> int:
        return math.prod(self.source.shape)

    def stored_name(self, part: str) -> str:
        if part == "weight":
            return self.name
        return self.name.removesuffix("weight") + part if self.name.endswith(".weight") else f"{self.name}_{part}"

    def tensors(self) -> list[TensorInfo]:
        encoding, shape = self.encoding, self.source.shape
        shapes = stored_shapes(encoding, shape) if encoding.quantized else {"weight": shape}
        tensors = [TensorInfo(self.stored_name(each.part), each.dtype, shapes[each.part]) for each in encoding.fields]
        if encoding.padded:
            tensors.append(TensorInfo(self.stored_name("weight_shape"), torch.int64, (len(shape),)))
        return tensors


class ExportPlan(NamedTuple):
    outputs: list[Output]
    documents: Mapping[str, Any]
    """The JSON files, by name."""
    side_files: Directory | None
    notes: list[str]
    """For warnings."""


def with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """The config, with `dtype` wherever it states one, and at the top."""
    changed = {key: with_dtype(each, dtype) if _is_sub_config(each) else each for key, each in config.items()}
    return changed | dict.fromkeys([key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"], dtype)


def _is_sub_config(value: object) -> bool:
    return isinstance(value, dict) and "model_type" in value and bool(value.keys() & {"dtype", "torch_dtype"})


class Arrangement(NamedTuple):
    stacking: str | None = None
    """None for a module for each expert."""


def arranged(
    checkpoint: Checkpoint, arrangement_of: Callable[[str], Arrangement | None], rules: Mapping[str, str] | None
) -> dict[str, LazyTensor]:
    """`arrangement_of` an `<experts>` module is None to leave it as it is."""
    found = {name: lazy(weight) for name, weight in checkpoint.weights.items()}
    for experts in experts_of(checkpoint, rules):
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
