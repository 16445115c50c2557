"""GPTQ and AWQ, which store (in, out) under the same names and differ in how they pack it."""

from functools import cache
from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from shardload.formats.encoding import (
    COLUMNS,
    ROWS,
    SCALE_DTYPES,
    WHOLE,
    Encoding,
    Field,
    Grids,
    Parts,
    Role,
    grid_label,
    group_on,
)
from shardload.formats.method import Limits, QuantizationMethod, read_settings, unsupported
from shardload.formats.patterns import Patterns

_GROUP_INDEX = Field(Role.GROUP_INDEX, "g_idx", (torch.int32,), "r", (1, WHOLE))


class _Grouping(msgspec.Struct):
    bits: int
    group_size: int


class _GPTQConfig(_Grouping):
    desc_act: bool = False
    sym: Any = True
    checkpoint_format: str = ""
    format: str = ""
    pack_dtype: str = "int32"
    is_marlin_format: bool = False
    dynamic: dict[str, dict[str, Any]] = {}


class _AWQConfig(_Grouping):
    version: str = ""
    format: str = ""
    backend: str = ""
    zero_point: Any = True


class GPTQ(QuantizationMethod):
    names = ("gptq",)
    code_parts, other_parts, ambiguous_parts = ("qweight",), ("qzeros", "g_idx"), ("scales",)
    can_regrid = True

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self._config = settings = read_settings(config, _GPTQConfig)
        stated = (settings.checkpoint_format or settings.format or "gptq").lower()
        self._format = "marlin" if settings.is_marlin_format else stated
        if self._format not in ("gptq", "gptq_v2"):
            raise unsupported(f"GPTQ's {self._format!r} layout")
        if settings.pack_dtype.removeprefix("torch.") != "int32":
            raise unsupported(f"GPTQ with pack_dtype {settings.pack_dtype!r}")
        # A "-:" pattern names unquantized modules, which the stored tensors show anyway.
        self._overrides = [pattern for pattern in settings.dynamic if not pattern.startswith("-:")]
        self._patterns = Patterns(pattern.removeprefix("+:") for pattern in self._overrides)

    def encoding(self, name: str, parts: Parts) -> Encoding:
        settings = self._settings_for(name)
        if settings.bits not in (2, 3, 4, 8):
            raise unsupported(f"{settings.bits}-bit GPTQ ({name})", "its quantizers pack in different ways")
        indexed = settings.desc_act or "g_idx" in parts
        return _encoding(self._format, settings.bits, settings.group_size, indexed, settings.desc_act)

    def limits(self, name: str) -> Limits:
        return Limits(symmetric=bool(self._settings_for(name).sym))

    def _settings_for(self, name: str) -> _GPTQConfig:
        if (number := self.scheme_for(name)) is None:
            return self._config
        changes = self._config.dynamic[self._overrides[number]]
        return read_settings(msgspec.structs.asdict(self._config) | changes, _GPTQConfig)

    def scheme_for(self, name: str) -> int | None:
        return self._patterns.first_match(name.removesuffix(".weight"))

    def update_shard_settings(self, settings: dict[str, Any], grids: Grids) -> None:
        overrides = [settings["dynamic"][pattern] for pattern in self._overrides]
        for section in (*overrides, settings) if grids else ():
            own = read_settings(settings | section, _GPTQConfig)
            section["group_size"] = own.group_size if own.desc_act else group_on(grids, own.group_size)


class AWQ(QuantizationMethod):
    names = ("awq",)
    code_parts, other_parts, ambiguous_parts = ("qweight",), ("qzeros",), ("scales",)
    can_regrid = True

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self._config = settings = read_settings(config, _AWQConfig)
        layout = (settings.version or settings.format or "gemm").lower()
        if layout != "gemm" or settings.backend.lower() == "llm-awq":
            raise unsupported(f"AWQ's {'llm-awq' if layout == 'gemm' else layout!r} layout")
        if settings.bits != 4:
            raise unsupported(f"{settings.bits}-bit AWQ")

    def encoding(self, name: str, parts: Parts) -> Encoding:
        return _encoding("awq", 4, self._config.group_size, False, False)

    def limits(self, name: str) -> Limits:
        return Limits(symmetric=not self._config.zero_point)

    def scheme_for(self, name: str) -> None:
        """All weights have the same settings."""

    def update_shard_settings(self, settings: dict[str, Any], grids: Grids) -> None:
        settings["group_size"] = group_on(grids, self._config.group_size)


@cache
def _encoding(layout: str, bits: int, group_size: int, indexed: bool, shuffled: bool) -> Encoding:
    awq = layout == "awq"
    cell = (group_size if 0 < group_size < WHOLE else WHOLE, 1)
    words = Field(Role.CODES, "qweight", (torch.int32,), code="uint", packed_bits=bits, interleaved=awq)
    fields = (
        replace(words, packed_axis=COLUMNS if awq else ROWS),
        Field(Role.SCALE, "scales", SCALE_DTYPES, cell=cell),
        replace(words, role=Role.ZERO, part="qzeros", cell=cell, packed_axis=COLUMNS, less_one=layout == "gptq"),
        *([_GROUP_INDEX] if indexed else []),
    )
    return Encoding(f"{layout}/int{bits}-{grid_label(cell)}", fields, transposed=True, shuffled=shuffled)
