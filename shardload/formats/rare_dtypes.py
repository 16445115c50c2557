"""Tensors of the dtypes that safetensors can store and few formats use. Each spoils only its own weight."""

import torch

from shardload.boxes import Shape
from shardload.formats.encoding import RARE_FP8_DTYPES, Encoding, Field, Parts, Role
from shardload.storage.header import DTYPE_CODES, OpaqueTensor, TensorInfo

_FP4 = torch.float4_e2m1fn_x2


def is_rare(tensor: TensorInfo) -> bool:
    return isinstance(tensor, OpaqueTensor) or tensor.dtype in (_FP4, *RARE_FP8_DTYPES)


def with_fp4_as_bytes(parts: Parts) -> Parts:
    """A pair of F4 values is the byte that NVFP4 and MXFP4 usually store as uint8."""
    return {
        part: TensorInfo(tensor.name, torch.uint8, tensor.shape) if tensor.dtype == _FP4 else tensor
        for part, tensor in parts.items()
    }


def holds_fp4_as(encoding: Encoding, parts: Parts) -> bool:
    """Return whether an encoding takes every F4 part for what it is."""
    return all(field.code == "e2m1" for field in encoding.fields if parts[field.part].dtype == _FP4)


def undecodable(parts: Parts) -> tuple[Encoding, Shape]:
    """Return the encoding and the shape of a weight that has a rare part, and that no format explains."""
    largest = max(parts, key=lambda part: parts[part].nbytes)
    label, shape = _as_stated(parts[largest])
    stored = ", ".join(f"{part} ({_as_stated(tensor)[0]})" for part, tensor in parts.items())
    fault = (
        f"is stored as {stored}, and neither the config nor a format that shardload reads says how to decode that. "
        "Read the other weights by name, or use another release of the model."
    )
    codes = Field(Role.CODES, largest, (parts[largest].dtype,))
    return Encoding(label, (codes,), fault=fault), shape


def _as_stated(tensor: TensorInfo) -> tuple[str, Shape]:
    """Return the dtype and the shape that the header gives a tensor."""
    if isinstance(tensor, OpaqueTensor):
        return tensor.code, tensor.stated_shape
    if tensor.dtype == _FP4 and tensor.shape:
        return DTYPE_CODES[_FP4], (*tensor.shape[:-1], 2 * tensor.shape[-1])
    return DTYPE_CODES.get(tensor.dtype, str(tensor.dtype)), tensor.shape
