"""Grouping stored tensors into weights, and checking them against each weight's encoding."""

import re
from collections.abc import Mapping
from typing import TypeVar

import torch
from msgspec.structs import replace

from shardload.boxes import Shape
from shardload.errors import CheckpointError
from shardload.formats.encoding import RARE_FP8_DTYPES, Encoding, Field, Parts, Role, stored_shapes, unquantized
from shardload.formats.method import QuantizationMethod
from shardload.formats.mxfp4 import ORIGINAL_NAMES
from shardload.formats.ngram_tables import share_table_scales, table_encoding
from shardload.formats.rare_dtypes import with_fp4_as_bytes
from shardload.formats.registry import METHODS
from shardload.storage.header import TensorInfo, dtype_name

Info = TypeVar("Info", bound=TensorInfo)
OTHER_LAYOUT = "It is stored in a layout that shardload does not read, or the config is another checkpoint's."
_WORD_DTYPES = (torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32, torch.int32)
_WEIGHT_NAME = re.compile(r"(weight|_proj|packed|blocks|codes|\b[wv]\d)[^.]*$|(weight|_proj|\b[wv]\d)\.[^.]*$")
_TABLE_NAME = re.compile(r"(tid2eid|ids?|index|indices|idx|mask|bias|table|map|mapping|order|ordering|_extra_state)$")


def gather_parts(tensors: Mapping[str, Info]) -> dict[str, dict[str, Info]]:
    """Return each weight's stored tensors, by part name. A tensor on its own is the part "weight".

    All methods' part names count, so that a tensor which the config does not explain is an error, not a weight.
    """
    codes = dict.fromkeys(part for method in METHODS for part in method.code_parts)
    # These are found by their last word, since a part's name may have dots.
    always = {part.rpartition(".")[2]: part for method in METHODS for part in (*method.code_parts, *method.other_parts)}
    ambiguous = {part for method in METHODS for part in method.ambiguous_parts}
    # Stacked experts are bare parameters, so their parts join on with an underscore.
    stacked = "|".join(part for method in METHODS for part in method.stacked_parts)
    joined_part = re.compile(rf"(.+_proj)_(?:(weight_\w+|{stacked})|(packed|scale|zero_point|shape|global_scale))")

    def beside_codes(prefix: str, leaf: str) -> bool:
        stored = next((tensors[prefix + part] for part in codes if prefix + part in tensors), None)
        return stored is not None and (leaf not in ambiguous or _looks_quantized(stored, any_integer=True))

    def is_quantized_stack(name: str) -> bool:
        return f"{name}_packed" in tensors or (name in tensors and _looks_quantized(tensors[name], any_integer=True))

    weights: dict[str, dict[str, Info]] = {}
    for stored_name, tensor in tensors.items():
        module, dot, leaf = stored_name.rpartition(".")
        if (part := always.get(leaf)) and (part == leaf or stored_name.endswith(f".{part}")):
            name = f"{stored_name[: -len(part)]}weight"
        elif leaf in ("blocks", "scales") and module.endswith(ORIGINAL_NAMES):
            name, part = module, leaf
        elif (leaf in ambiguous or leaf.startswith("weight_")) and beside_codes(module + dot, leaf):
            name, part = f"{module}{dot}weight", leaf
        elif (joined := joined_part.fullmatch(leaf)) and (joined[2] or is_quantized_stack(module + dot + joined[1])):
            name, part = module + dot + joined[1], joined[2] or f"weight_{joined[3]}"
        else:
            name, part = stored_name, "weight"
        own = weights.setdefault(name, {})
        if own.setdefault(part, tensor) is not tensor:
            raise CheckpointError(f"{own[part].name} and {stored_name} are both the {part} of {name}. Remove one.")
    share_table_scales(weights)
    return weights


def _looks_quantized(tensor: TensorInfo, any_integer: bool) -> bool:
    if tensor.dtype in RARE_FP8_DTYPES:
        return len(tensor.shape) > 1
    if tensor.dtype.is_floating_point:
        return tensor.dtype.itemsize == 1
    return any_integer and len(tensor.shape) > 1


def is_weights_place(name: str, tensor: TensorInfo) -> bool:
    """Return whether a matrix of integers under this name can only be codes."""
    return name.endswith((".weight", "_proj")) or (is_doubtful(name, tensor) and _WEIGHT_NAME.search(name) is not None)


def is_doubtful(name: str, tensor: TensorInfo) -> bool:
    """Return whether a tensor that passes as it is may hold the codes of a format that shardload does not know."""
    could_be_codes = tensor.dtype in _WORD_DTYPES and (len(tensor.shape) > 1 or _WEIGHT_NAME.search(name) is not None)
    return could_be_codes and bool(tensor.shape) and not _TABLE_NAME.search(name)


def encoding_of(name: str, parts: Parts, method: QuantizationMethod) -> Encoding:
    """Return a weight's encoding, and refuse a missing or unknown part. The tensors decide if it is quantized."""
    lone = parts.get("weight") if len(parts) == 1 else None
    if lone is not None and not _looks_quantized(lone, is_weights_place(name, lone)):
        return unquantized(lone.dtype)
    parts = method.as_read(with_fp4_as_bytes(parts))
    encoding = table_encoding(name, parts) or method.encoding(name, parts)
    for field in encoding.fields:
        tensor = parts.get(field.part)
        if tensor is None:
            present = ", ".join(stored.name for stored in parts.values())
            raise CheckpointError(
                f"{name} lacks its {field.part}, which {encoding.label} needs; it has only "
                f"{present}. A tensor is missing, or it is in another format."
            )
        if tensor.dtype not in field.dtypes:
            raise CheckpointError(
                f"{tensor.name} is {dtype_name(tensor.dtype)} beside {', '.join(parts)}, but {encoding.label} "
                f"stores {' or '.join(map(dtype_name, field.dtypes))}. The config does not match the weights."
            )
    if len(parts) > len(encoding.fields):
        _refuse_unknown_parts(name, parts, encoding)
    codes = parts[encoding.codes.part]
    axes = len(encoding.codes.axes) + encoding.codes.axes.count("b")
    if encoding.quantized and (len(codes.shape) != axes or 0 in codes.shape):
        raise CheckpointError(
            f"{codes.name} is {codes.shape}, but {encoding.label} has {axes} non-empty axes. {OTHER_LAYOUT}"
        )
    if not method.can_regrid:
        encoding = replace(encoding, fixed_grid=True)
    encoding = encoding.as_stored(parts)
    if encoding.quantized:
        _refuse_unreadable_fields(parts, encoding)
    return encoding


def _refuse_unknown_parts(name: str, parts: Parts, encoding: Encoding) -> None:
    known = {field.part for field in encoding.fields}.union(encoding.unused)
    for part, tensor in parts.items():
        if part not in known:
            raise CheckpointError(
                f"{tensor.name} is no part of {encoding.label}, and {name} may be wrong without it. "
                "The config does not match the weights, or they are in a format that shardload does not read."
            )


def _refuse_unreadable_fields(parts: Parts, encoding: Encoding) -> None:
    for field in encoding.fields:
        if _is_unreadable(field):
            raise CheckpointError(
                f"{parts[field.part].name} is {dtype_name(field.dtype)}, which the kernels cannot read as "
                f"{encoding.label} describes it. Integers have at most 8 bits, packed words have 8 or 32, and a packed "
                "field needs a `code`."
            )


def _is_unreadable(field: Field) -> bool:
    if field.role is Role.GROUP_INDEX:
        return field.dtype != torch.int32
    if field.kind in ("bf16", "f16", "f32"):
        return field.packed_bits is not None
    if field.role is Role.CODES and field.dtype in RARE_FP8_DTYPES:
        return False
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
