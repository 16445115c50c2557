"""Gathering stored tensors into weights, and holding them against the weight's encoding."""

import re
from collections.abc import Mapping
from typing import TypeVar

from shardload.boxes import Shape
from shardload.errors import CheckpointError
from shardload.formats.encoding import Encoding, Parts, Producer, stored_shapes, unquantized
from shardload.storage.header import TensorInfo, dtype_name

Info = TypeVar("Info", bound=TensorInfo)

_ALWAYS_PARTS = frozenset(
    {"weight", "weight_packed", "weight_scale", "weight_scale_inv", "weight_scale_2", "weight_shape"}
    | {"weight_zero_point", "weight_g_idx", "weight_global_scale", "pre_quant_scale"}
    | {"qweight", "qzeros", "g_idx"}
)
_CODE_PARTS = ("weight", "weight_packed", "qweight")
# Stacked experts are bare parameters, so their parts join on with an underscore.
_JOINED_PART = re.compile(r"(.+_proj)_(weight_\w+|blocks|scales|scale_inv|pre_quant_scale)")


def gather_parts(tensors: Mapping[str, Info]) -> dict[str, dict[str, Info]]:
    """Each weight's name, with its stored tensors by suffix. A lone tensor has the suffix "weight"."""
    weights: dict[str, dict[str, Info]] = {}
    for stored_name, tensor in tensors.items():
        module, dot, leaf = stored_name.rpartition(".")
        if leaf in _ALWAYS_PARTS or _is_part_beside_codes(module + dot, leaf, tensors):
            name, part = f"{module}{dot}weight", leaf
        elif joined := _JOINED_PART.fullmatch(leaf):
            name, part = module + dot + joined[1], joined[2]
        else:
            name, part = stored_name, "weight"
        weights.setdefault(name, {})[part] = tensor
    return weights


def _is_part_beside_codes(prefix: str, leaf: str, tensors: Mapping[str, TensorInfo]) -> bool:
    """For names that ordinary parameters have too, such as `weight_g` and `scale`."""
    if not leaf.startswith("weight_") and leaf not in ("scale", "scales"):
        return False
    codes = next((tensors[prefix + part] for part in _CODE_PARTS if prefix + part in tensors), None)
    return codes is not None and (leaf.startswith("weight_") or _looks_quantized(codes, any_integer=True))


def _looks_quantized(tensor: TensorInfo, any_integer: bool) -> bool:
    if tensor.dtype.is_floating_point:
        return tensor.dtype.itemsize == 1
    return any_integer and len(tensor.shape) > 1


def encoding_of(name: str, parts: Parts, producer: Producer) -> Encoding:
    """What is stored decides whether a weight is quantized. No part may be missing, and none left over."""
    lone = parts.get("weight") if len(parts) == 1 else None
    if lone is not None and not _looks_quantized(lone, name.endswith((".weight", "_proj"))):
        return unquantized(lone.dtype)
    encoding = producer.encoding(name, parts)
    for field in encoding.fields:
        tensor = parts.get(field.part)
        if tensor is None:
            raise CheckpointError(
                f"{name} lacks its {field.part}, which {encoding.label} needs; it has only "
                f"{', '.join(parts)}. Export or download the checkpoint again."
            )
        if tensor.dtype not in field.dtypes:
            raise CheckpointError(
                f"{tensor.name} is {dtype_name(tensor.dtype)} beside {', '.join(parts)}, but {encoding.label} "
                f"stores {' or '.join(map(dtype_name, field.dtypes))}. The config does not match the weights."
            )
    if len(parts) > len(encoding.fields):
        for part in parts.keys() - {field.part for field in encoding.fields} - set(encoding.unused):
            raise CheckpointError(
                f"{parts[part].name} is no part of {encoding.label}, and {name} may be wrong without it. "
                "The config does not match the weights, or they are in a format that shardload does not read."
            )
    codes = parts[encoding.codes.part]
    axes = len(encoding.codes.axes) + encoding.codes.axes.count("b")
    if encoding.quantized and (len(codes.shape) != axes or 0 in codes.shape):
        raise CheckpointError(f"{codes.name} is {codes.shape}, but {encoding.label} has {axes} non-empty axes.")
    return encoding.as_stored(parts)


def misfit(encoding: Encoding, shape: Shape, part: str, stored: Shape, exact: bool = True) -> str | None:
    """Why a part cannot belong to a weight of `shape`, if so. An inexact one may be a slice of the part."""
    expected = stored_shapes(encoding, shape).get(part)
    if expected is None or stored == expected:
        return None
    if not exact and (0 in stored or (len(stored) == len(expected) and all(map(int.__le__, stored, expected)))):
        return None
    return f"as {encoding.label} its {part} would be {expected}, but it is {stored}"


def first_misfit(encoding: Encoding, shape: Shape, parts: Parts) -> str | None:
    for part, expected in stored_shapes(encoding, shape).items():
        if parts[part].shape != expected:
            return misfit(encoding, shape, part, parts[part].shape)
    return None
