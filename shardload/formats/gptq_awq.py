"""GPTQ and AWQ, which store (in, out) under the same names and differ in how they pack it."""

import copy
from collections.abc import Iterator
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
from shardload.formats.hybrids import BLOCK_SETTING, hybrid_fp8, regrid_hybrid
from shardload.formats.method import (
    STATED_LAYOUT,
    ConfigSection,
    Limits,
    QuantizationMethod,
    keys_of,
    read_settings,
    unsupported,
)
from shardload.formats.patterns import Overrides

_IN_BLOCK = "modules_in_block_to_quantize"
_GROUP_INDEX = Field(Role.GROUP_INDEX, "g_idx", (torch.int32,), "r", (1, WHOLE))


class _Grouping(msgspec.Struct, frozen=True):
    bits: int
    group_size: int


class _GPTQConfig(_Grouping, frozen=True, cache_hash=True):
    desc_act: bool = False
    sym: bool = True
    checkpoint_format: str = ""
    format: str = ""
    pack_dtype: str = "int32"
    is_marlin_format: bool = False

    @property
    def layout(self) -> str:
        return "marlin" if self.is_marlin_format else (self.checkpoint_format or self.format or "gptq").lower()

    def check(self) -> None:
        if self.layout not in ("gptq", "gptq_v2"):
            raise unsupported(f"GPTQ's {self.layout!r} layout")
        if self.pack_dtype.removeprefix("torch.") != "int32":
            raise unsupported(f"GPTQ with pack_dtype {self.pack_dtype!r}")


class _AWQConfig(_Grouping, frozen=True):
    version: str = ""
    format: str = ""
    backend: str = ""
    zero_point: Any = True


class GPTQ(QuantizationMethod):
    names = ("gptq",)
    code_parts = ("qweight",)
    other_parts = ("qzeros", "g_idx")
    ambiguous_parts = ("scales",)
    known_settings = keys_of(_GPTQConfig, "dynamic|data_type", BLOCK_SETTING, STATED_LAYOUT)
    can_regrid = True
    names_dense_modules = False

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self._overrides = Overrides(config, lambda settings: read_settings(settings, _GPTQConfig))
        self.tells_experts_apart = self._overrides.tells_digits
        self._overrides.default.check()

    def encoding(self, name: str, parts: Parts) -> Encoding:
        if fp8 := hybrid_fp8(self.settings, parts):
            return fp8
        (settings := self.scheme_for(name)).check()
        if settings.bits not in (2, 3, 4, 8):
            raise unsupported(f"{settings.bits}-bit GPTQ ({name})", "its quantizers pack in different ways")
        indexed = settings.desc_act or "g_idx" in parts
        return grouped_encoding(settings.layout, settings.bits, settings.group_size, indexed, settings.desc_act)

    def limits(self, name: str) -> Limits:
        return Limits(symmetric=bool(self.scheme_for(name).sym))

    def scheme_for(self, name: str) -> _GPTQConfig:
        return self._overrides.of(name)

    def sections(self) -> Iterator[tuple[str, object, str]]:
        yield from super().sections()
        for where, section in self._overrides.sections():
            yield where, section, self.known_settings

    def relabelled(self, less_one: bool) -> ConfigSection:
        label = dict.fromkeys(("checkpoint_format", "format"), "gptq" if less_one else "gptq_v2")
        return self.settings | label | {STATED_LAYOUT: self._overrides.default.layout}

    def asymmetric(self) -> ConfigSection:
        settings = copy.deepcopy(self.settings)
        for section, _ in self._overrides.within(settings):
            section["sym"] = False
        return settings

    def quantizes(self, name: str) -> bool:
        listed = read_settings(self.settings.get(_IN_BLOCK) or [], list[list[str] | str], _IN_BLOCK)
        modules: list[str] = []
        for step in listed:
            modules += [step] if isinstance(step, str) else step
        return not modules or any(module in name for module in modules)

    def dense_modules(self) -> list[str]:
        return [*super().dense_modules(), *self._overrides.skipped]

    def update_shard_settings(self, settings: dict[str, Any], grids: Grids) -> None:
        regrid_hybrid(settings, grids)
        if not grids:
            return
        for section, own in self._overrides.within(settings):
            section["group_size"] = own.group_size if own.desc_act else group_on(grids, own.group_size)


class AWQ(QuantizationMethod):
    names = ("awq",)
    code_parts = ("qweight",)
    other_parts = ("qzeros",)
    ambiguous_parts = ("scales",)
    known_settings = keys_of(
        _AWQConfig, "sym|data_type|checkpoint_format|pack_dtype|w_bit|q_group_size", BLOCK_SETTING, STATED_LAYOUT
    )
    can_regrid = True
    names_dense_modules = False
    tells_experts_apart = False

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self._config = settings = read_settings(config, _AWQConfig)
        layout = (settings.version or settings.format or "gemm").lower()
        if layout != "gemm" or settings.backend.lower() == "llm-awq":
            raise unsupported(f"AWQ's {'llm-awq' if layout == 'gemm' else layout!r} layout")
        if settings.bits != 4:
            raise unsupported(f"{settings.bits}-bit AWQ")

    def encoding(self, name: str, parts: Parts) -> Encoding:
        return hybrid_fp8(self.settings, parts) or grouped_encoding("awq", 4, self._config.group_size)

    def asymmetric(self) -> ConfigSection:
        return self.settings | {"zero_point": True} | ({"sym": False} if "sym" in self.settings else {})

    def limits(self, name: str) -> Limits:
        return Limits(symmetric=not self._config.zero_point)

    def scheme_for(self, name: str) -> None:
        """All weights have the same settings."""

    def update_shard_settings(self, settings: dict[str, Any], grids: Grids) -> None:
        regrid_hybrid(settings, grids)
        settings["group_size"] = group_on(grids, self._config.group_size)


@cache
def grouped_encoding(
    layout: str, bits: int, group_size: int, indexed: bool = False, shuffled: bool = False
) -> Encoding:
    awq = layout == "awq"
    cell = (group_size if 0 < group_size < WHOLE else WHOLE, 1)
    words = Field(Role.CODES, "qweight", (torch.int32,), code="uint", packed_bits=bits, interleaved=awq)
    fields = [
        replace(words, packed_axis=COLUMNS if awq else ROWS),
        Field(Role.SCALE, "scales", SCALE_DTYPES, cell=cell),
        replace(words, role=Role.ZERO, part="qzeros", cell=cell, packed_axis=COLUMNS, less_one=layout == "gptq"),
    ]
    if indexed:
        fields.append(_GROUP_INDEX)
    return Encoding(f"{layout}/int{bits}-{grid_label(cell)}", tuple(fields), transposed=True, shuffled=shuffled)
