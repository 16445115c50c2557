"""compressed-tensors, as llm-compressor writes it."""

import re
from collections.abc import Iterator
from functools import cache, partial
from typing import Any, Self

import torch
from msgspec.structs import replace

from shardload.errors import CheckpointError
from shardload.formats.encoding import (
    COLUMNS,
    EXPONENT_DTYPES,
    FP8_CODES,
    ROWS,
    SCALE_DTYPES,
    WHOLE,
    Encoding,
    Field,
    Grids,
    Parts,
    Role,
    axes_of,
    grid_label,
    unquantized,
)
from shardload.formats.method import Configs, Limits, QuantizationMethod, unsupported
from shardload.formats.schemes import Scheme, Schemes, regrid_schemes, sections_of_settings
from shardload.formats.stacks import stackable

_FAKE_QUANT_PARTS = ("weight_scale", "weight_zero_point", "weight_g_idx", "weight_global_scale")
_STACKS = tuple(f".experts.{projection}_proj" for projection in ("gate_up", "gate", "up", "down"))
_LAST_ALIGNED = (0, 17, 1)
_FIRST_DENSE = (0, 18, 0)


class CompressedTensors(QuantizationMethod):
    names = ("compressed-tensors", "sparseml")
    code_parts = ("weight", "weight_packed")
    other_parts = (*_FAKE_QUANT_PARTS, "weight_shape")
    can_regrid = True

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self._schemes = Schemes(config)
        self.tells_experts_apart = self._schemes.tell_experts_apart
        self.writes_aligned_words = _writes_aligned_words(self._schemes.version)

    @classmethod
    def from_config(cls, name: str, configs: Configs) -> Self | None:
        settings = configs.settings
        return cls(settings) if name in cls.names or (not name and "config_groups" in settings) else None

    def scheme_for(self, name: str) -> Scheme | None:
        module = name.removesuffix(".weight")
        scheme = self._schemes.of(module)
        if scheme is None and module.endswith(_STACKS):  # the config may name the modules that were stacked
            experts, _, projection = module.rpartition(".")
            return self._schemes.of(f"{experts}.0.{projection.replace('gate_up', 'gate')}")
        return scheme

    def sections(self) -> Iterator[tuple[str, object, str]]:
        return sections_of_settings(self.settings)

    def quantizes(self, name: str) -> bool:
        return self.scheme_for(name) is not None

    def limits(self, name: str) -> Limits:
        scheme = self.scheme_for(name)
        return Limits(scheme.symmetric, scheme.num_bits) if scheme else Limits()

    def update_shard_settings(self, settings: dict[str, Any], grids: Grids) -> None:
        regrid_schemes(settings, grids)
        if self.writes_aligned_words is not False and self._schemes.has_spare_bits:
            settings["version"] = ".".join(map(str, _FIRST_DENSE))

    def encoding(self, name: str, parts: Parts) -> Encoding:
        scheme = self.scheme_for(name)
        if scheme is None:
            raise CheckpointError(
                f"{name} is stored quantized ({', '.join(parts)}), but the config ignores it or gives it no "
                "scheme. Restore the original config.json, or add the module to a group's `targets`."
            )
        weight = parts.get("weight")
        never_compressed = scheme.format == "dense" or not self._schemes.compressed
        if weight is not None and weight.dtype in SCALE_DTYPES and never_compressed:
            return unquantized(weight.dtype, _FAKE_QUANT_PARTS)
        return stackable(partial(_matrix_encoding, scheme), name, parts)


def nvfp4_packed(parts: Parts) -> Encoding:
    """Return the encoding of an NVFP4 matrix, as other methods' releases have it for their experts."""
    return _matrix_encoding(Scheme(4, "float", strategy="tensor_group", group_size=16), parts)


def _matrix_encoding(scheme: Scheme, parts: Parts) -> Encoding:
    scale, zero = map(parts.get, ("weight_scale", "weight_zero_point"))
    grids = {(WHOLE, WHOLE): ("1", "", "11"), (1, WHOLE): ("r1", "r")}.get(scheme.cell, ("rc",))
    return _encoding(
        scheme,
        packed="weight" not in parts,
        scale_axes=axes_of(parts, "weight_scale", *grids),
        global_axes=axes_of(parts, "weight_global_scale", "1", ""),
        exponent_scales=scale is not None and scale.dtype in EXPONENT_DTYPES,
        zero_dtype=zero and zero.dtype,
        has_group_index="weight_g_idx" in parts,
    )


def _writes_aligned_words(version: str) -> bool | None:
    match = re.fullmatch(r"v?(\d+)\.(\d+)\.(\d+)(.*)", version)
    if match is None:
        return None
    release = tuple(map(int, match.groups()[:3]))
    development = bool(match[4])
    # A development build may be named after the release before it or the one after it.
    if _LAST_ALIGNED <= release <= _FIRST_DENSE and (development or _LAST_ALIGNED < release < _FIRST_DENSE):
        return None
    return release <= _LAST_ALIGNED


@cache
def _encoding(
    scheme: Scheme,
    *,
    packed: bool,
    scale_axes: str,
    global_axes: str,
    exponent_scales: bool,
    zero_dtype: torch.dtype | None,
    has_group_index: bool,
) -> Encoding:
    bits = scheme.num_bits
    cell = scheme.cell
    integer = scheme.type == "int"
    codes = _codes(scheme, packed)
    scale = Field(Role.SCALE, "weight_scale", SCALE_DTYPES, scale_axes, cell)
    number = f"int{bits}" if integer else f"fp{bits}"
    others = []
    if not integer and exponent_scales and cell == (1, 32):
        scale, number = replace(scale, dtypes=EXPONENT_DTYPES, code="e8m0"), f"mxfp{bits}"
    elif not integer and bits == 4:
        scale, number = replace(scale, dtypes=(torch.float8_e4m3fn, *SCALE_DTYPES)), "nvfp4"
        others.append(Field(Role.GLOBAL_SCALE, "weight_global_scale", SCALE_DTYPES, global_axes, (WHOLE, WHOLE)))
    traits = [grid_label(cell)]
    if zero_dtype is not None or not scheme.symmetric:
        others.append(_zero_point(scheme, codes, scale, zero_dtype))
        traits += [] if scheme.symmetric else ["asym"]
    if has_group_index or scheme.shuffled:
        others.append(Field(Role.GROUP_INDEX, "weight_g_idx", (torch.int32,), "c", (WHOLE, 1)))
        traits.append("g_idx")
    padded = packed and integer
    label = "-".join([f"compressed-tensors/{'pack-' if padded else ''}{number}", *traits])
    fields = (codes, scale, *others)
    return Encoding(
        label,
        fields,
        global_divides=True,
        padded=padded,
        unused=("weight_shape",),
        fixed_grid=scheme.fixed_grid,
        shuffled=scheme.shuffled,
    )


def _codes(scheme: Scheme, packed: bool) -> Field:
    bits = scheme.num_bits
    stream = Field(Role.CODES, "weight_packed", (torch.uint8,), packed_bits=bits, packed_axis=COLUMNS)
    match scheme.type, bits, packed:
        case "int", _, True:
            return replace(stream, dtypes=(torch.int32,), code="uint", offset=1 << (bits - 1))
        case "int", _, False:
            return Field(Role.CODES, "weight", (torch.int8,))
        case "float", 8, _:
            return FP8_CODES
        case "float", 4 | 6, _:
            return replace(stream, code="e2m1" if bits == 4 else "e2m3")
    raise unsupported(f"compressed-tensors weights of type {scheme.type!r} with {bits} bits")


def _zero_point(scheme: Scheme, codes: Field, scale: Field, stored: torch.dtype | None) -> Field:
    """Return the zero points' field. They are packed along the rows' axis, unless old, per tensor or per block."""
    zero = Field(Role.ZERO, "weight_zero_point", (torch.int8,), scale.axes, scale.cell)
    if scheme.type != "int":
        return replace(zero, dtypes=(torch.float8_e4m3fn, *SCALE_DTYPES))
    if stored == torch.int8 or codes.packed_axis is None or scale.cell[ROWS] != 1 or scheme.symmetric:
        return zero
    return replace(codes, role=Role.ZERO, part=zero.part, cell=scale.cell, packed_axis=ROWS)
