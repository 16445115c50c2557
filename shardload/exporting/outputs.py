"""What an export will write."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from shardload.core.lazy import LazyTensor
from shardload.formats.encoding import Encoding, stored_shapes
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


class Blueprint(NamedTuple):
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
