"""Intel's AutoRound, which stores GPTQ's or AWQ's tensors, and may give each module its own width."""

import copy
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from shardload.errors import CheckpointError
from shardload.formats.encoding import Encoding, Grids, Parts, group_on
from shardload.formats.gptq_awq import grouped_encoding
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
from shardload.formats.patterns import Patterns, names_an_expert

_LAYOUTS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}
_REGEX_SIGNS = re.compile(r"[*+?^$()\[\]{}|\\]")  # a dot is not one, since every name has some


class _AutoRoundScheme(msgspec.Struct, frozen=True, cache_hash=True):
    bits: int
    group_size: int
    sym: bool = True
    data_type: str = "int"
    packing_format: str = "auto_round:auto_gptq"

    def check(self, where: str = "") -> None:
        if self.data_type != "int":
            raise unsupported(f"AutoRound's data_type {self.data_type!r}{where}")
        if self.packing_format not in _LAYOUTS:
            raise unsupported(f"AutoRound's packing_format {self.packing_format!r}{where}")


def _packing_format(config: ConfigSection) -> object:
    """Old releases state only a `backend`. Theirs may have stored the plain zero, which today's take for one less."""
    if stated := config.get("packing_format"):
        return stated
    backend = str(config.get("backend"))
    if backend.startswith("auto_round") and not re.search("gptq|awq", backend) and not config.get("sym", True):
        raise CheckpointError(
            f"The config has AutoRound's backend {backend!r} and no packing_format, so it does not say how zero points "
            'are stored. Add packing_format: "auto_round" if as they are, or "auto_round:auto_gptq" if less one.'
        )
    return "auto_round:awq" if "awq" in backend else None


class AutoRound(QuantizationMethod):
    names = ("auto-round", "intel/auto-round")
    code_parts = ("qweight",)
    other_parts = ("qzeros",)
    ambiguous_parts = ("scales",)
    known_settings = keys_of(_AutoRoundScheme, "extra_config|regex_config", BLOCK_SETTING, STATED_LAYOUT)
    can_regrid = True
    names_dense_modules = False

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self._default = read_settings(config | {"packing_format": _packing_format(config)}, _AutoRoundScheme)
        self._default.check()
        self._extra = read_settings(config.get("extra_config") or {}, dict[str, ConfigSection], "extra_config")
        default = msgspec.structs.asdict(self._default)
        self._own = {
            key: read_settings(default | own, _AutoRoundScheme, "extra_config") for key, own in self._extra.items()
        }
        self._regexes = [key for key in self._extra if _REGEX_SIGNS.search(key)]
        self._patterns = Patterns(f".*?(?:{regex})" for regex in self._regexes)
        self.tells_experts_apart = self._patterns.tells_digits or names_an_expert(self._own)

    def scheme_for(self, name: str) -> _AutoRoundScheme:
        module = name.removesuffix(".weight")
        if module in self._own:
            return self._own[module]
        number = self._patterns.first_match(module)
        return self._default if number is None else self._own[self._regexes[number]]

    def encoding(self, name: str, parts: Parts) -> Encoding:
        if fp8 := hybrid_fp8(self.settings, parts):
            return fp8
        (scheme := self.scheme_for(name)).check(f" ({name})")
        layout = _LAYOUTS[scheme.packing_format]
        if scheme.bits not in ((4,) if layout == "awq" else (2, 3, 4, 8)):
            raise unsupported(f"{scheme.bits} bits in AutoRound's {scheme.packing_format!r} ({name})")
        encoding = grouped_encoding(layout, scheme.bits, scheme.group_size, "g_idx" in parts)
        return replace(encoding, label=f"auto-round/{encoding.label.replace('/', '-')}")

    def limits(self, name: str) -> Limits:
        return Limits(symmetric=self.scheme_for(name).sym)

    def sections(self) -> Iterator[tuple[str, object, str]]:
        yield from super().sections()
        for key, section in self._extra.items():
            yield f"extra_config.{key}.", section, self.known_settings

    def relabelled(self, less_one: bool) -> ConfigSection | None:
        stated = self._default.packing_format
        label = {"packing_format": "auto_round:auto_gptq" if less_one else "auto_round", STATED_LAYOUT: stated}
        return None if _LAYOUTS[stated] == "awq" else self.settings | label

    def asymmetric(self) -> ConfigSection:
        settings = copy.deepcopy(self.settings)
        for section in (settings, *(settings["extra_config"][key] for key in self._own)):
            section["sym"] = False
        return settings

    def quantizes(self, name: str) -> bool:
        return self.scheme_for(name).bits < 16

    def dense_modules(self) -> list[str]:
        return [*super().dense_modules(), *(key for key, scheme in self._own.items() if scheme.bits >= 16)]

    def update_shard_settings(self, settings: ConfigSection, grids: Grids) -> None:
        regrid_hybrid(settings, grids)
        if not grids:
            return
        sections = [(settings["extra_config"][key], own) for key, own in self._own.items()]
        for section, own in (*sections, (settings, self._default)):
            section["group_size"] = group_on(grids, own.group_size)
