"""FP8 as DeepSeek, Qwen, Kimi and GLM publish it."""

from typing import Any

import msgspec
import torch

from shardload.formats.encoding import (
    EXPONENT_DTYPES,
    SCALE_DTYPES,
    WHOLE,
    Encoding,
    Field,
    Grids,
    Parts,
    Role,
    axes_of,
    grid_label,
)
from shardload.formats.method import Positive, QuantizationMethod, read_settings, unsupported

# Every one multiplies the codes, even those that are named "inv".
_SCALE_PARTS = ("weight_scale_inv", "scale_inv", "weight_scale", "scale")


class _Config(msgspec.Struct):
    weight_block_size: tuple[Positive, Positive] = (WHOLE, WHOLE)
    fmt: str = "e4m3"


class BlockFP8(QuantizationMethod):
    names = ("fp8",)
    other_parts, ambiguous_parts, stacked_parts = ("weight_scale_inv", "weight_scale"), ("scale",), ("scale_inv",)
    can_regrid = True

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        settings = read_settings(config, _Config)
        if settings.fmt.lower() != "e4m3":
            raise unsupported(f"FP8 weights of format {settings.fmt!r}")
        self._cell = settings.weight_block_size

    def scheme_for(self, name: str) -> None:
        """All weights have the same settings."""

    def update_shard_settings(self, settings: dict[str, Any], grids: Grids) -> None:
        if finer := grids.get(self._cell):
            settings["weight_block_size"] = list(finer)

    def encoding(self, name: str, parts: Parts) -> Encoding:
        part = next((part for part in _SCALE_PARTS if part in parts), _SCALE_PARTS[0])
        axes = axes_of(parts, "weight", "rc", "erc")
        grid = axes_of(parts, part, "", "1", "11") if self._cell == (WHOLE, WHOLE) else axes
        exponents = part in parts and parts[part].dtype in EXPONENT_DTYPES
        dtypes, code = (EXPONENT_DTYPES, "e8m0") if exponents else (SCALE_DTYPES, None)
        fields = (
            Field(Role.CODES, "weight", (torch.float8_e4m3fn,), axes),
            Field(Role.SCALE, part, dtypes, grid, self._cell, code),
        )
        return Encoding(f"fp8/fp8-{grid_label(self._cell)}{'-e8m0' if exponents else ''}", fields)
