"""Grouping stored tensors into weights, and checking them against each weight's encoding."""

import re
from collections.abc import Mapping
from typing import TypeVar

import torch
from msgspec.structs import replace

from shardload.boxes import Shape
from shardload.errors import CheckpointError
from shardload.formats.encoding import Encoding, Field, Parts, Role, stored_shapes, unquantized
from shardload.formats.method import QuantizationMethod
from shardload.formats.registry import METHODS
from shardload.storage.header import TensorInfo, dtype_name

Info = TypeVar("Info", bound=TensorInfo)


def gather_parts(tensors: Mapping[str, Info]) -> dict[str, dict[str, Info]]:
    """Return each weight's stored tensors, by part name. A tensor on its own is the part "weight".

    All methods' part names count, so that a tensor which the config does not explain is an error, not a weight.
    """
    codes = dict.fromkeys(part for each in METHODS for part in each.code_parts)
    always = {*codes, *(part for each in METHODS for part in each.other_parts)}
    ambiguous = {part for each in METHODS for part in each.ambiguous_parts}
    # Stacked experts are bare parameters, so their parts join on with an underscore.
    stacked = "|".join(part for each in METHODS for part in each.stacked_parts)
    joined_part = re.compile(rf"(.+_proj)_(weight_\w+|{stacked})")

    def beside_codes(prefix: str, leaf: str) -> bool:
        stored = next((tensors[prefix + part] for part in codes if prefix + part in tensors), None)
        return stored is not None and (leaf not in ambiguous or _looks_quantized(stored, any_integer=True))

    weights: dict[str, dict[str, Info]] = {}
    for stored_name, tensor in tensors.items():
        module, dot, leaf = stored_name.rpartition(".")
        if leaf in always or ((leaf in ambiguous or leaf.startswith("weight_")) and beside_codes(module + dot, leaf)):
            name, part = f"{module}{dot}weight", leaf
        elif joined := joined_part.fullmatch(leaf):
            name, part = module + dot + joined[1], joined[2]
        else:
            name, part = stored_name, "weight"
        weights.setdefault(name, {})[part] = tensor
    return weights


def _looks_quantized(tensor: TensorInfo, any_integer: bool) -> bool:
    if tensor.dtype.is_floating_point:
        return tensor.dtype.itemsize == 1
    return any_integer and len(tensor.shape) > 1


def encoding_of(name: str, parts: Parts, method: QuantizationMethod) -> Encoding:
    """Return a weight's encoding, and refuse a missing or unknown part. The tensors decide if it is quantized."""
    lone = parts.get("weight") if len(parts) == 1 else None
    if lone is not None and not _looks_quantized(lone, name.endswith((".weight", "_proj"))):
        return unquantized(lone.dtype)
    encoding = method.encoding(name, parts)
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
    encoding = (encoding if method.can_regrid else replace(encoding, fixed_grid=True)).as_stored(parts)
    for field in filter(_is_unreadable, encoding.fields if encoding.quantized else ()):
        raise CheckpointError(
            f"{parts[field.part].name} is {dtype_name(field.dtype)}, which the kernels cannot read as {encoding.label} "
            "describes it. Integers have at most 8 bits, packed words have 8 or 32, and a packed field needs a `code`."
        )
    return encoding


def _is_unreadable(field: Field) -> bool:
    if field.role is Role.GROUP_INDEX:
        return field.dtype != torch.int32
    if field.kind in ("bf16", "f16", "f32"):
        return field.packed_bits is not None
    return field.kind is None or field.bits > 8 or field.word_bits not in (8, 32)


def misfit(encoding: Encoding, shape: Shape, part: str, stored: Shape, exact: bool = True) -> str | None:
    """Return why a part does not fit a weight of `shape`, or None. Unless `exact`, it may be a slice."""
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
