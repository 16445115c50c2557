"""FP8 as DeepSeek, Qwen, Kimi, GLM, MiniMax and MiMo publish it, with the FP4 experts that some put beside it."""

from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar, Literal, Self

import msgspec
import torch
from msgspec.structs import replace

from shardload.errors import CheckpointError
from shardload.formats.compressed_tensors import nvfp4_packed
from shardload.formats.encoding import (
    EXPONENT_DTYPES,
    FP8_CODES,
    FP8_DTYPES,
    ROWS,
    WHOLE,
    Encoding,
    Field,
    Grids,
    Parts,
    Role,
    grid_label,
    scale_field,
    stored_shape,
)
from shardload.formats.method import (
    Configs,
    ConfigSection,
    Positive,
    QuantizationMethod,
    keys_of,
    read_settings,
    unsupported,
)
from shardload.formats.modelopt import nvfp4_linear
from shardload.formats.mxfp4 import FP4_CODES
from shardload.formats.patterns import Overrides
from shardload.formats.stacks import stackable

# Even those that are named "inv" multiply the codes, unless weight_scale_semantics says otherwise.
_SCALE_PARTS = ("weight_scale_inv", "scale_inv", "weight_scale", "scale", "qscale_weight")
_E4M3 = ("e4m3", "e4m3fn", "fp8", "fp8_e4m3", "fp8_e4m3fn", "float8_e4m3", "float8_e4m3fn")
_RARE_FORMATS = {
    f"{prefix}{number}": (getattr(torch, f"float8_{number}"),)
    for prefix in ("", "fp8_", "float8_")
    for number in ("e4m3fnuz", "e5m2", "e5m2fnuz")
}


class _BlockFp8Config(msgspec.Struct, frozen=True):
    weight_block_size: tuple[Positive, Positive] | None = None
    fmt: str = "e4m3"
    format: str = "e4m3"
    checkpoint_format: str = "e4m3"
    weight_scale_method: Literal["tensor", "row", "block"] | None = None
    weight_scale_semantics: Literal["inverse", "multiplier"] | None = None
    expert_dtype: str = ""
    store_dtype: str = ""
    mxfp4_block_size: Positive = 32
    moe_quant_algo: str = ""

    @property
    def formats(self) -> dict[str, str]:
        stated = {"fmt": self.fmt, "format": self.format, "checkpoint_format": self.checkpoint_format}
        return {key: value.lower().removeprefix("torch.") for key, value in stated.items()}

    @property
    def codes(self) -> Field:
        """The tensors say which FP8 they hold, unless the config names a rare one."""
        rare = (_RARE_FORMATS[name] for name in self.formats.values() if name in _RARE_FORMATS)
        return replace(FP8_CODES, dtypes=next(rare, FP8_DTYPES))

    @property
    def block(self) -> tuple[int, int] | None:
        return self.weight_block_size if self.weight_scale_method in (None, "block") else None


class BlockFP8(QuantizationMethod):
    names: ClassVar[tuple[str, ...]] = ("fp8",)
    other_parts = ("weight_scale_inv", "weight_scale")
    stacked_parts = ("scale_inv",)
    ambiguous_parts = ("scale", "qscale_weight")
    # AutoRound and GPTQModel write their integer formats' settings here too, and Model Optimizer those of its experts.
    known_settings = keys_of(
        _BlockFp8Config,
        "dynamic|scale_fmt|bits|group_size|sym|desc_act|data_type|pack_dtype|extra_config",
        "moe_quant_format|quant_algo|quantized_layers|config_groups",
    )
    can_regrid = True
    _qkv_chunks = 1

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self._overrides = Overrides(config, lambda settings: _checked(read_settings(settings, _BlockFp8Config)))
        self.tells_experts_apart = self._overrides.tells_digits

    @classmethod
    def from_config(cls, name: str, configs: Configs) -> Self | None:
        if name not in cls.names:
            return None
        method = cls(configs.settings)
        model = configs.model
        if model.get("attention_projection_layout") == "fused_qkv" or str(model.get("model_type")).startswith("mimo_v"):
            method._qkv_chunks = read_settings(model.get("num_key_value_heads") or 1, Positive, "num_key_value_heads")
        return method

    def scheme_for(self, name: str) -> tuple[_BlockFp8Config, int]:
        return self._overrides.of(name), self._qkv_chunks if name.endswith(".qkv_proj.weight") else 1

    def dense_modules(self) -> list[str]:
        return [*super().dense_modules(), *self._overrides.skipped]

    def sections(self) -> Iterator[tuple[str, object, str]]:
        yield from super().sections()
        for where, section in self._overrides.sections():
            yield where, section, self.known_settings

    def update_shard_settings(self, settings: ConfigSection, grids: Grids) -> None:
        for section, own in self._overrides.within(settings):
            if own.block and own.block in grids:
                section["weight_block_size"] = list(grids[own.block])

    def encoding(self, name: str, parts: Parts) -> Encoding:
        encoding = stackable(partial(_encoding, self._overrides.of(name)), name, parts)
        codes, scale = (parts.get(field.part) for field in encoding.fields[:2])
        if codes is None or scale is None or len(codes.shape) != 2 or encoding.field(Role.GLOBAL_SCALE):
            return encoding
        chunked = self.in_chunks(name, encoding, codes.shape[ROWS])
        # Other quantizers than the publisher's use one grid, which mostly has fewer rows.
        return chunked if stored_shape(chunked, chunked.fields[1], codes.shape) == scale.shape else encoding

    def in_chunks(self, name: str, encoding: Encoding, rows: int) -> Encoding:
        """MiMo quantizes its fused QKV in a chunk for each KV head."""
        chunks = self.scheme_for(name)[1]
        size, rest = divmod(rows, chunks)
        height = encoding.cell[ROWS]
        if chunks == 1 or rest or height == WHOLE or size % height == 0:
            return encoding
        return replace(encoding, label=f"{encoding.label}-chunked", chunk_rows=size)


class MXFP8(BlockFP8):
    names = ("mxfp8",)
    can_regrid = False

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config | {"weight_block_size": config.get("weight_block_size") or [1, 32]})

    def encoding(self, name: str, parts: Parts) -> Encoding:
        encoding = super().encoding(name, parts)
        return replace(encoding, label=encoding.label.replace("fp8/fp8", "mxfp8/mxfp8").removesuffix("-e8m0"))


def _checked(settings: _BlockFp8Config) -> _BlockFp8Config:
    for key, stated in settings.formats.items():
        if stated not in (*_E4M3, *_RARE_FORMATS):
            raise unsupported(f"FP8 weights of {key} {stated!r}")
    if settings.moe_quant_algo.lower() not in ("", "fp8", "mxfp8", "nvfp4"):
        raise unsupported(f"experts of moe_quant_algo {settings.moe_quant_algo!r}")
    if settings.store_dtype.lower() not in ("", "mxfp4", *_E4M3):
        raise unsupported(f"experts of store_dtype {settings.store_dtype!r}")
    if settings.weight_scale_semantics or not settings.weight_scale_method:
        return settings
    if settings.weight_scale_method == "row":  # only GPTQModel writes this, and its scales then divide
        return replace(settings, weight_scale_semantics="inverse")
    raise CheckpointError(
        "The config has GPTQModel's weight_scale_method, but does not say whether the scales multiply or divide. Set "
        'weight_scale_semantics to "multiplier" or "inverse".'
    )


def _encoding(settings: _BlockFp8Config, parts: Parts) -> Encoding:
    has_fp8_scales = "weight_scale" in parts and parts["weight_scale"].dtype == torch.float8_e4m3fn
    if settings.moe_quant_algo.lower() == "nvfp4" and (has_fp8_scales or "weight_scale_2" in parts):
        describe = nvfp4_packed if "weight_packed" in parts else nvfp4_linear
        return replace(describe(parts), label="fp8/nvfp4-g16")
    part = next((part for part in _SCALE_PARTS if part in parts), _SCALE_PARTS[0])
    has_fp4 = settings.expert_dtype.lower() in ("fp4", "mxfp4") or settings.store_dtype.lower() == "mxfp4"
    is_fp4 = has_fp4 and "weight" in parts and parts["weight"].dtype in FP4_CODES.dtypes
    scale = scale_field(parts, part, (1, settings.mxfp4_block_size) if is_fp4 else settings.block)
    exponents = is_fp4 if part not in parts else parts[part].dtype in EXPONENT_DTYPES
    scale = replace(scale, dtypes=EXPONENT_DTYPES, code="e8m0") if exponents else scale
    if is_fp4:
        return Encoding(f"fp8/mxfp4-{grid_label(scale.cell)}", (FP4_CODES, scale), fixed_grid=True)
    divides = settings.weight_scale_semantics == "inverse"
    label = f"fp8/fp8-{grid_label(scale.cell)}{'-e8m0' if exponents else ''}{'-inverse' if divides else ''}"
    return Encoding(label, (settings.codes, scale), divides=divides)
