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
from shardload.formats.settings import Positive, read_settings, unsupported

# All of them multiply, the first despite its name.
_SCALE_PARTS = ("weight_scale_inv", "scale_inv", "weight_scale", "scale")


class _Config(msgspec.Struct):
    weight_block_size: tuple[Positive, Positive] = (WHOLE, WHOLE)
    fmt: str = "e4m3"


class BlockFP8:
    def __init__(self, config: dict[str, Any]) -> None:
        settings = read_settings(config, _Config)
        if settings.fmt.lower() != "e4m3":
            raise unsupported(f"FP8 weights of format {settings.fmt!r}")
        self._cell = settings.weight_block_size

    def rule_for(self, name: str) -> None:
        """One serves all weights."""

    def describe_shard(self, settings: dict[str, Any], grids: Grids) -> None:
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
