"""Choosing, for each weight, a compressed-tensors scheme that holds its values exactly and that the ranks can cut."""

import math
import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.weight import Weight
from shardload.families.config import ModelConfig, is_mistral_native
from shardload.families.mixers import DEEPSEEK_V4
from shardload.families.names import Kind, role_of
from shardload.formats.encoding import COLUMNS, ROWS, SCALE_DTYPES, WHOLE, Encoding, Field, Role, grid_label
from shardload.formats.registry import quantizes_activations

_LARGEST_GROUP, _SMALLEST_GROUP = 128, 8
_PACKABLE = (Kind.ATTENTION, Kind.MIXER, Kind.MLP, Kind.SHARED_EXPERT, Kind.EXPERTS, Kind.UNKNOWN)


class EngineCuts(NamedTuple):
    """Into how many equal parts an engine cuts the dense layers, and each routed expert."""

    tp: int = 1
    expert_tp: int = 1

    def of(self, weight: Weight) -> tuple[int, int]:
        """Return the rows and columns of a rank's part. A matrix with no known role may be cut either way."""
        role = weight.role
        parts = self.expert_tp if role.kind is Kind.EXPERTS else self.tp
        # Attention is cut between heads, which may be repeated.
        cuts_rows = not role.is_output and role.kind is not Kind.ATTENTION
        cuts_columns = role.is_output or not role.module
        rows, columns = weight.shape[-2:]
        if cuts_rows and rows % parts == 0:
            rows //= parts
        if cuts_columns and columns % parts == 0:
            columns //= parts
        return rows, columns


class EngineScheme(NamedTuple):
    type: str
    bits: int
    cell: tuple[int, int]
    symmetric: bool = True

    @property
    def label(self) -> str:
        number = f"int{self.bits}" if self.type == "int" else "fp8"
        return f"{number}-{grid_label(self.cell)}{'' if self.symmetric else '-asym'}"

    @cache  # noqa: B019 - there are few schemes
    def encoding_for(self, stored: Encoding) -> Encoding:
        """Return this scheme's encoding with the orientation and part names of `stored`, as the core wants it."""
        rows, columns = stored.oriented(self.cell)
        outputs, inputs = stored.oriented((ROWS, COLUMNS))
        scale = replace(stored.fields[1], axes="rc", cell=(rows, columns))
        if self.type == "float":
            return Encoding(self.label, (stored.codes, scale))
        codes = Field(Role.CODES, stored.codes.part, (torch.int32,), code="uint", packed_bits=self.bits)
        codes = replace(codes, packed_axis=inputs, offset=1 << self.bits - 1)
        zero_part = (stored.field(Role.ZERO) or replace(codes, part="zero")).part
        zero = replace(codes, role=Role.ZERO, part=zero_part, cell=scale.cell, packed_axis=outputs)
        return Encoding(self.label, (codes, scale, *([] if self.symmetric else [zero])), stored.transposed)

    def config_group(self, targets: list[str]) -> dict[str, Any]:
        rows, columns = self.cell
        number = {"num_bits": self.bits, "type": self.type, "symmetric": self.symmetric}
        groups: dict[str, Any] = {"strategy": "group", "group_size": columns}
        grid, inputs = groups, groups
        if columns == WHOLE:
            grid, inputs = {"strategy": "channel"}, {"strategy": "token"}
        elif rows > 1:
            grid = {"strategy": "block", "block_structure": [rows, columns]}
        return {
            "targets": targets,
            "format": "pack-quantized" if self.type == "int" else "float-quantized",
            "weights": number | grid | {"dynamic": False},
            "input_activations": None if self.type == "int" else number | inputs | {"dynamic": True},
        }


def exact_schemes(checkpoint: Checkpoint, cuts: EngineCuts, widen: bool) -> dict[str, EngineScheme]:
    """Return the schemes of the weights that can stay quantized. Those that an engine fuses get one, or none.

    With `widen`, integers get 4 or 8 bits and groups of a power of two, for which there are the most kernels.
    """
    if is_mistral_native(checkpoint.config):  # engines rename and reorder those weights, and know only their own parts
        return {}
    fp8, reordered = quantizes_activations(checkpoint.config), checkpoint.model_config.family.reordered
    fused: dict[object, list[Weight]] = {}
    for weight in checkpoint.weights.values():
        role = weight.role
        if role.kind in _PACKABLE and role.leaf != "bias" and len(weight.shape) > 1:
            fused.setdefault(_fusion_key(weight), []).append(weight)
    schemes: dict[str, EngineScheme] = {}
    for weights in fused.values():
        kinds = one_of_each_kind(weights)
        scheme = _joined([_own_scheme(weight, cuts, widen, fp8) for weight in kinds])
        is_reordered = reordered and any(re.search(reordered, weight.name) for weight in weights)
        if scheme and not is_reordered and all(_fits(scheme, *cuts.of(weight)) for weight in kinds):
            schemes |= dict.fromkeys((weight.name for weight in weights), scheme)
    return schemes


def one_of_each_kind(weights: Iterable[Weight]) -> list[Weight]:
    return list({weight.signature: weight for weight in weights}.values())


def _fusion_key(weight: Weight) -> tuple[str, bool, bool]:
    """Return what is equal for the weights that an engine may fuse. Of an unusual module, only its parent is known."""
    role = weight.role
    if not (role.is_usual or role.module in DEEPSEEK_V4):
        return weight.name.rsplit(".", 2)[0], False, False
    return role.block, True, role.is_output and role.kind is not Kind.EXPERTS


def _own_scheme(weight: Weight, cuts: EngineCuts, widen: bool, fp8: bool) -> EngineScheme | None:
    encoding, (rows, columns) = weight.encoding, cuts.of(weight)
    if not encoding.quantized or len(weight.shape) != 2 or not weight.name.endswith(".weight") or encoding.shuffled:
        return None
    roles = {field.role for field in encoding.fields[2:]} - {Role.GROUP_INDEX}
    height, width = encoding.cell
    if encoding.fields[1].dtype not in SCALE_DTYPES or not encoding.is_plain:
        return None
    if encoding.codes.kind == "e4m3" and fp8 and not roles:
        # Engines run FP8 weights only with FP8 activations, so the checkpoint must have been made for those.
        if width == WHOLE:
            return EngineScheme("float", 8, (1, WHOLE))
        if height in (1, WHOLE):
            return None
        side = math.gcd(height, width, rows, columns)
        return EngineScheme("float", 8, (side, side))
    if encoding.codes.kind not in ("int", "uint") or roles - {Role.ZERO}:
        return None
    bits = encoding.codes.bits
    group_size = WHOLE if width == WHOLE else math.gcd(width, columns)
    if widen:
        bits = 4 if bits <= 4 else 8
        group_size = math.gcd(width, columns, _LARGEST_GROUP)
    return EngineScheme("int", bits, (1, group_size), symmetric=not roles)


def _joined(found: list[EngineScheme | None]) -> EngineScheme | None:
    """Return one scheme that holds the values of all of these, if there is any."""
    schemes = [scheme for scheme in found if scheme]
    if len(schemes) < len(found) or len({(scheme.type, scheme.cell[ROWS] == 1) for scheme in schemes}) > 1:
        return None
    rows = math.gcd(*(scheme.cell[0] for scheme in schemes))
    columns = math.gcd(*(scheme.cell[1] for scheme in schemes))
    bits = max(scheme.bits for scheme in schemes)
    symmetric = all(scheme.symmetric for scheme in schemes)
    return EngineScheme(schemes[0].type, bits, (rows, columns), symmetric)


def _fits(scheme: EngineScheme, rows: int, columns: int) -> bool:
    """Engines cut words and not values, so each rank's codes and zero points must fill whole ones."""
    period = 32 // math.gcd(32, scheme.bits) if scheme.type == "int" else 1
    whole_groups = scheme.cell[COLUMNS] == WHOLE or columns % scheme.cell[COLUMNS] == 0
    whole_words = columns % period == 0 and (scheme.symmetric or rows % period == 0)
    return scheme.cell[COLUMNS] >= _SMALLEST_GROUP and whole_groups and whole_words


def compressed_tensors_config(
    schemes: Mapping[str, EngineScheme], kept: Iterable[str], model: ModelConfig
) -> dict[str, Any]:
    """Return the quantization_config for these weights' schemes, with the weights in `kept` unquantized."""

    def modules(names: Iterable[str]) -> list[str]:
        """Engines look up only the first expert of a layer, in lists that they search for every module."""
        found = []
        for name in names:
            role = role_of(name, model.family)
            if role.kind is Kind.EXPERTS and role.expert is None:
                found += [role.block, *(f"{role.block}.0.{module}_proj" for module in ("gate", "up", "down"))]
            elif not role.expert:
                found.append(name.removesuffix(".weight"))
        return list(dict.fromkeys(found))

    targets: dict[EngineScheme, list[str]] = {}
    for name, scheme in schemes.items():
        targets.setdefault(scheme, []).append(name)
    groups = []
    for scheme, names in targets.items():
        groups.append(scheme.config_group(modules(names) if len(targets) > 1 else ["Linear"]))
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": modules([*kept, "lm_head"]),
    }
