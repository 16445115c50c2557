"""Each format's formula, on whole tensors. It unpacks bit by bit, which is slow but easy to check."""

import json
import math
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch

ReadParts = dict[str, torch.Tensor]
Settings = dict[str, Any]

_FP4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
_FP6 = [step / 8 for step in range(16)] + [2 + step / 4 for step in range(8)] + [4 + step / 2 for step in range(8)]


def _fields(stored: torch.Tensor, bits: int, axis: int = -1, aligned: bool = False) -> torch.Tensor:
    """Return all the unsigned `bits`-bit fields along an axis, lowest bits first."""
    stored = stored.view(torch.uint8) if stored.dtype == torch.float4_e2m1fn_x2 else stored
    raw = stored.movedim(axis, -1).contiguous().numpy().view(np.uint8)
    stream = np.unpackbits(raw, axis=-1, bitorder="little")
    lead = stream.shape[:-1]
    if aligned:
        stream = stream.reshape(*lead, -1, 32)[..., : 32 // bits * bits].reshape(*lead, -1)
    digits = stream[..., : stream.shape[-1] // bits * bits].reshape(*lead, -1, bits)
    return torch.from_numpy(np.packbits(digits, axis=-1, bitorder="little")[..., 0]).movedim(-1, axis).long()


def _small_floats(stored: torch.Tensor, bits: int, axis: int = -1) -> torch.Tensor:
    sizes = torch.tensor(_FP4 if bits == 4 else _FP6, dtype=torch.float32)
    return torch.cat([sizes, -sizes])[_fields(stored, bits, axis)]


def _scales(stored: torch.Tensor) -> torch.Tensor:
    return torch.exp2(stored.double() - 127).float() if stored.dtype == torch.uint8 else stored.float()


def _spread(grid: torch.Tensor, block: Sequence[int], shape: Sequence[int]) -> torch.Tensor:
    rows, columns = (torch.arange(size) // step for size, step in zip(shape[-2:], block, strict=True))
    return grid[..., rows, :][..., columns]


def compressed_tensors(parts: ReadParts, args: Any, shape: list[int], aligned: bool) -> torch.Tensor:
    bits, (rows, columns) = args.num_bits, shape[-2:]
    scale, zero = _scales(parts["weight_scale"]), parts.get("weight_zero_point")
    if "weight" in parts:
        values = parts["weight"].float()
    elif args.type == "float":
        values = _small_floats(parts["weight_packed"], bits)
    else:
        values = _fields(parts["weight_packed"], bits, -1, aligned)[..., :columns].float() - 2 ** (bits - 1)
    if zero is not None and zero.dtype == torch.int32:
        zero = _fields(zero, bits, -2, aligned)[..., :rows, :] - 2 ** (bits - 1)
    if "weight_global_scale" in parts:
        scale = scale / parts["weight_global_scale"].float()

    def spread(grid: torch.Tensor) -> torch.Tensor:
        if "weight_g_idx" in parts and -1 not in parts["weight_g_idx"]:
            return grid[..., parts["weight_g_idx"].long()]
        if args.strategy in ("tensor", "channel"):
            return grid.reshape(-1, 1) if grid.ndim < 2 else grid
        return _spread(grid, args.block_structure or (1, args.group_size), shape)

    return (values if zero is None else values - spread(zero.float())) * spread(scale)


def _modelopt(name: str, parts: ReadParts, settings: Settings) -> torch.Tensor:
    layers = settings.get("quantized_layers") or {}
    own = max((key for key in layers if f"{name}.".startswith(f"{key}.")), key=len, default=None)
    algorithm = layers.get(own, settings)["quant_algo"].upper()
    codes = parts["weight"]
    scale = _scales(parts["weight_scale" if "weight_scale" in parts else "weight_scale_inv"])
    bmm, size = codes.ndim == 3, layers.get(own, settings).get("group_size") or 128
    if "NVFP4" in algorithm:
        axis = -2 if bmm else -1
        values, second = _small_floats(codes, 4, axis), parts["weight_scale_2"].float()
        scale = scale * (second.reshape(-1, 1, 1) if bmm else second)
        scale = scale.repeat_interleave(values.shape[axis] // scale.shape[axis], dim=axis)
    elif "MXFP" in algorithm:
        values = _small_floats(codes, 4) if "MXFP4" in algorithm else codes.float()
        scale = _spread(scale, (1, 32), values.shape)
    elif "AWQ" in algorithm:
        values = ((_fields(codes, 4, 0)[: len(scale)] + 8) % 16 - 8).float()
        scale = _spread(scale, (1, size), values.shape)
    elif algorithm == "FP8_PB_WO":
        values, scale = codes.float(), _spread(scale.reshape(len(scale), -1), (size, size), codes.shape)
    elif bmm and scale.ndim == 2:
        values = codes.float()
        scale = scale.unsqueeze(1 if scale.shape[1] == codes.shape[2] else 2)
    else:
        values = codes.float()
        if scale.ndim != 3:
            scale = scale.reshape(-1, *[1] * (codes.ndim - 1))
    return values * scale * parts.get("pre_quant_scale", torch.ones(())).float()


def _overridden(name: str, settings: Settings) -> Settings:
    for pattern, changes in (settings.get("dynamic") or {}).items():
        if not pattern.startswith("-:") and re.match(pattern.removeprefix("+:"), name.removesuffix(".weight")):
            return {**settings, **changes}
    return settings


def _fp8(name: str, parts: ReadParts, settings: Settings) -> torch.Tensor:
    if "weight_scale_2" in parts:
        return _modelopt(name, parts, {"quant_algo": "NVFP4"})
    if "weight_global_scale" in parts:
        values = _small_floats(parts["weight_packed"], 4)
        scale = parts["weight_scale"].float() / parts["weight_global_scale"].float()
        return values * _spread(scale, (1, 16), values.shape)
    settings, codes = _overridden(name, settings), parts["weight"]
    (scale,) = (_scales(tensor) for part, tensor in parts.items() if part != "weight")
    if not codes.is_floating_point() or codes.dtype == torch.float4_e2m1fn_x2:
        values = _small_floats(codes, 4)
        return values * _spread(scale, (1, settings.get("mxfp4_block_size") or 32), values.shape)
    method, model = settings.get("weight_scale_method"), settings["model"]
    block = settings.get("weight_block_size") or settings.get("block_size")
    if settings.get("qscheme_weight") == "BLOCK":
        block = settings.get("block_size_out", 128), settings.get("block_size_in", 128)
    block = block or ((1, 32) if settings.get("quant_method") == "mxfp8" else None)
    if block and scale.ndim == 2 and method in (None, "block"):
        is_mimo = model.get("attention_projection_layout") == "fused_qkv" or "mimo_v" in str(model.get("model_type"))
        count = model["num_key_value_heads"] if is_mimo and name.endswith(".qkv_proj.weight") else 1
        count = count if len(scale) == count * math.ceil(len(codes) / count / block[0]) else 1
        chunks = zip(scale.chunk(count), codes.chunk(count), strict=True)
        scale = torch.cat([_spread(grid, block, chunk.shape) for grid, chunk in chunks])
    else:
        scale = scale.reshape(-1, 1)
    divides = (settings.get("weight_scale_semantics") or ("inverse" if method == "row" else None)) == "inverse"
    return codes.float() / scale if divides else codes.float() * scale


def _w4afp8(name: str, parts: ReadParts, settings: Settings) -> torch.Tensor:
    if parts["weight"].is_floating_point():
        return _fp8(name, parts, settings | {"weight_block_size": settings.get("weight_block_size") or (128, 128)})
    values = ((_fields(parts["weight"], 4) + 8) % 16 - 8).float()
    return values * _spread(parts["weight_scale_inv"].float(), (1, settings.get("group_size") or 128), values.shape)


def hybrid_fp8(name: str, parts: ReadParts, settings: Settings) -> torch.Tensor:
    """FP8 under another format's config, with one scale or with square blocks."""
    shape, grid = parts["weight"].shape, parts.get("weight_scale_inv", torch.ones(())).shape
    fitting = ((side, side) for side in (128, 16, 32, 64, 256) if grid == tuple(-(-size // side) for size in shape))
    block = settings.get("weight_block_size") or next(fitting, None)
    return _fp8(name, parts, {"weight_block_size": block, "model": {}})


def _mxfp4(name: str, parts: ReadParts, settings: Settings) -> torch.Tensor:
    values = (_small_floats(parts["blocks"], 4) * _scales(parts["scales"])[..., None]).flatten(-2)
    return values if name.endswith("_weight") else values.mT


def _gptq(name: str, parts: ReadParts, settings: Settings) -> torch.Tensor:
    settings = _overridden(name, settings)
    bits, words, middle = settings["bits"], parts["qzeros"], 2 ** (settings["bits"] - 1)
    if (settings.get("checkpoint_format") or settings.get("format") or "gptq").lower() == "gptq_v2":
        zeros = _fields(words, bits)
    elif bits == 3:
        zeros = (_fields(words, bits) + 1) % 8
    else:
        zeros = _fields(words + sum(1 << shift for shift in range(0, 32, bits)), bits)
    if settings.get("sym", True) and zeros.unique().tolist() in ([middle - 1], [middle + 1]):
        zeros = torch.full_like(zeros, middle)
    return _grouped(_fields(parts["qweight"], bits, 0), zeros, parts, settings)


def _nibbles(words: torch.Tensor, reordered: bool = True) -> torch.Tensor:
    order = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7]).argsort() if reordered else torch.arange(8)
    return torch.unflatten(_fields(words, 4), -1, (-1, 8))[..., order].flatten(-2)


def _awq(name: str, parts: ReadParts, settings: Settings) -> torch.Tensor:
    size = {"group_size": settings.get("group_size") or settings["q_group_size"]}
    return _grouped(_nibbles(parts["qweight"]), _nibbles(parts["qzeros"]), parts, size)


def _auto_round(name: str, parts: ReadParts, settings: Settings) -> torch.Tensor:
    module, extra = name.removesuffix(".weight"), settings.get("extra_config") or {}
    matching = (key for key in extra if set(key) & set("*+?^$()[]{}|\\") and re.search(key, module))
    own = extra.get(module if module in extra else next(matching, None), {})
    settings = settings | {key: value for key, value in own.items() if value is not None}
    packing = settings.get("packing_format") or ("awq" if "awq" in str(settings.get("backend")) else "gptq")
    label = {"checkpoint_format": "gptq" if packing.endswith("gptq") else "gptq_v2"}
    return (_awq if packing.endswith("awq") else _gptq)(name, parts, settings | label)


def _grouped(codes: torch.Tensor, zeros: torch.Tensor, parts: ReadParts, settings: Settings) -> torch.Tensor:
    size = settings["group_size"] if settings["group_size"] > 0 else len(codes)
    groups = parts.get("g_idx", (torch.arange(len(codes)) // size).clamp(max=len(zeros) - 1)).long()
    outputs = parts["scales"].shape[1]  # a last word may be only partly filled
    steps: torch.Tensor = codes[: len(groups), :outputs] - zeros[groups, :outputs]
    return (steps.float() * parts["scales"].float()[groups]).T


def _quark(name: str, parts: ReadParts, settings: Settings) -> torch.Tensor:
    layers = (settings.get("layer_quant_config") or {}).items()
    default = (settings.get("layer_type_quant_config") or {}).get("Linear") or settings["global_quant_config"]
    overrides = (override for glob, override in layers if fnmatchcase(name.removesuffix(".weight"), glob))
    scheme = next(overrides, default)["weight"]
    if "int" not in scheme["dtype"]:
        return _fp8(name, parts, {"model": {}, "mxfp4_block_size": scheme.get("group_size")} | scheme)
    reordered = (settings.get("export") or {}).get("pack_method") != "order"
    sign = 8 if scheme["dtype"] == "int4" else 0

    def integers(words: torch.Tensor) -> torch.Tensor:
        return (_nibbles(words, reordered) ^ sign) - sign

    codes, scales = integers(parts["weight"]), parts["weight_scale"]
    zeros = integers(parts["weight_zero_point"]) if "weight_zero_point" in parts else torch.zeros(scales.shape)
    if scheme["qscheme"] == "per_channel":
        return torch.mul((codes - zeros[: len(codes), None]).float(), scales.float()[:, None])
    return _grouped(codes, zeros, {"scales": scales}, scheme)


def _bitsandbytes(name: str, parts: ReadParts, settings: Settings) -> torch.Tensor:
    if "SCB" in parts:
        return parts["weight"].float() * parts["SCB"][:, None] * (1 / 127)
    (state,) = (json.loads(bytes(tensor.tolist())) for part, tensor in parts.items() if "quant_state" in part)
    scales, count = parts["weight.absmax"], math.prod(state["shape"])
    if "weight.nested_absmax" in parts:
        nested = parts["weight.nested_absmax"].repeat_interleave(state["nested_blocksize"])[: len(scales)]
        scales = parts["weight.nested_quant_map"][scales.long()] * nested + state["nested_offset"]
    codes = _fields(parts["weight"].flatten().view(torch.uint8), 4).view(-1, 2).flip(1).flatten()[:count]
    values: torch.Tensor = parts["weight.quant_map"][codes] * scales.repeat_interleave(state["blocksize"])[:count]
    return values.view(*state["shape"])


PARTS = (
    *("weight", "weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx"),
    *("weight_global_scale", "weight_scale_2", "weight_scale_inv", "scale_inv", "scale", "pre_quant_scale"),
    *("qweight", "qzeros", "scales", "g_idx", "blocks", "qscale_weight", "SCB"),
    *(f"weight.{nested}{part}" for nested in ("", "nested_") for part in ("absmax", "quant_map")),
    *(f"weight.quant_state.bitsandbytes__{number}" for number in ("nf4", "fp4")),
)
BY_METHOD: dict[str, Callable[[str, ReadParts, Settings], torch.Tensor]] = {
    "modelopt": _modelopt,
    "fp8": _fp8,
    "mxfp8": _fp8,
    "w4afp8": _w4afp8,
    "mxfp4": _mxfp4,
    "gptq": _gptq,
    "awq": _awq,
    "auto-round": _auto_round,
    "quark": _quark,
    "bitsandbytes": _bitsandbytes,
}
