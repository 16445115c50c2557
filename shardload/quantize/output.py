"""One weight as an export or a sync will write it: its name, its values and its encoding."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

from shardload.core.lazy import LazyTensor
from shardload.core.quantized import QuantizedTensor
from shardload.formats.encoding import Encoding, stored_shapes
from shardload.formats.method import Limits
from shardload.storage.header import TensorInfo


class Output(NamedTuple):
    name: str
    source: LazyTensor
    encoding: Encoding
    powers_of_two: bool = False
    """Round each scale up to a power of two."""
    reference: QuantizedTensor | None = None
    """The quantized weight of the same shape to be like. `fitting.py` says where its scales are kept."""
    limits: Limits = Limits()
    is_carried: bool = False
    """The encoding holds the source's codes and scales, which a `Carry` copies."""

    @property
    def elements(self) -> int:
        return math.prod(self.source.shape)

    @property
    def source_dtype(self) -> torch.dtype:
        """The 16-bit dtype in which all of its values are stored, or else float32."""
        first, *others = {weight.encoding for piece in self.source.pieces for weight in piece.sources[:1]}
        is_narrow = not others and not first.quantized and first.codes.dtype in (torch.bfloat16, torch.float16)
        return first.codes.dtype if is_narrow else torch.float32

    @property
    def states_shape(self) -> bool:
        reference = self.reference
        if reference is None:
            return self.encoding.padded
        return "weight_shape" in reference.parts or (self.encoding.padded and len(reference.shape) == 2)

    def stored_name(self, part: str) -> str:
        if self.reference is not None and part in self.reference.parts:
            return str(self.reference.parts[part].name)
        if part == "weight":
            return self.name
        return self.name.removesuffix("weight") + part if self.name.endswith(".weight") else f"{self.name}_{part}"

    def tensors(self) -> list[TensorInfo]:
        encoding, shape = self.encoding, self.source.shape
        shapes = stored_shapes(encoding, shape) if encoding.quantized else {"weight": shape}
        tensors = [
            TensorInfo(self.stored_name(field.part), field.dtype, shapes[field.part]) for field in encoding.fields
        ]
        if self.states_shape:
            tensors.append(TensorInfo(self.stored_name("weight_shape"), torch.int64, (len(shape),)))
        return tensors


def written_tensors(outputs: Iterable[Output]) -> list[TensorInfo]:
    return [tensor for output in outputs for tensor in output.tensors()]
