"""compressed-tensors' config: which scheme each module has."""

import re
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from shardload.errors import CheckpointError
from shardload.families.names import EMBEDDING_NAMES
from shardload.formats.encoding import WHOLE, Grids
from shardload.formats.method import Positive, keys_of, read_settings, unsupported
from shardload.formats.patterns import Patterns, names_an_expert
from shardload.formats.settings import AT_INFERENCE
from shardload.versions import require

_FORMATS = {"dense", "mixed-precision"} | {
    f"{stem}-quantized" for stem in ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack", "mxfp6-pack", "mxfp8")
}
_FOLDED_TRANSFORMS = {"weight_input", "weight_output"}


class Scheme(msgspec.Struct, frozen=True, cache_hash=True):
    num_bits: Annotated[int, msgspec.Meta(ge=1, le=8)] = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Positive, Positive] | str | None = None
    actorder: str | bool = False
    format: str = ""

    @property
    def shuffled(self) -> bool:
        return str(self.actorder).lower() in ("group", "dynamic", "true")

    @property
    def fixed_grid(self) -> bool:
        """Whether the format prescribes its group size, as NVFP4 and the MX formats do."""
        return self.type.lower() != "int" and (self.num_bits < 8 or self.cell == (1, 32))

    @property
    def cell(self) -> tuple[int, int]:
        size = self.group_size
        implied = "tensor"
        if size is not None:
            implied = "group" if size > 0 else "channel"
        strategy = (self.strategy or implied).lower()
        block = self.block_structure
        if isinstance(block, str):
            block = read_settings(block.split("x"), tuple[Positive, Positive], "block_structure")
        group = (1, size) if size is not None and 0 < size < WHOLE else None
        cells = {"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE), "block": block}
        cells |= {"group": group, "tensor_group": group}
        if strategy not in cells:
            raise unsupported(f"compressed-tensors' weight strategy {strategy!r}")
        if (cell := cells[strategy]) is None:
            raise CheckpointError(
                f"The config's strategy {strategy!r} needs a size, but group_size is {size} and "
                f"block_structure is {block}. Restore the original config.json."
            )
        return cell


class _ConfigGroup(msgspec.Struct):
    targets: list[str]
    weights: Scheme | None = None
    format: str = ""


class _Application(msgspec.Struct):
    location: str


class _Transform(msgspec.Struct):
    apply: list[_Application] = []


class _Transforms(msgspec.Struct):
    config_groups: dict[str, _Transform] = {}


class _Sparsity(msgspec.Struct):
    format: str = "dense"


class _CompressedTensorsConfig(msgspec.Struct):
    config_groups: dict[str, _ConfigGroup | list[str]] = {}
    format: str = ""
    ignore: list[str] = []
    quantization_status: str = "compressed"
    version: str = ""
    sparsity_config: _Sparsity = msgspec.field(default_factory=_Sparsity)
    transform_config: _Transforms = msgspec.field(default_factory=_Transforms)
    moe_sparsity_config: Any = None


_PRESETS = {
    r"W8A8|INT8": Scheme(strategy="channel"),
    r"W(?P<bits>[2-8])A(4|8|16|FP8)": Scheme(group_size=128),
    r"W4A16_ASYM": Scheme(4, symmetric=False, group_size=128),
    r"FP8": Scheme(type="float"),
    r"FP8_DYNAMIC": Scheme(type="float", strategy="channel"),
    r"FP8_BLOCK": Scheme(type="float", strategy="block", block_structure=(128, 128)),
    r"NVFP4(A16)?": Scheme(4, "float", strategy="tensor_group", group_size=16),
    r"MXFP(?P<bits>[468])(A8|A16|XFP8)?": Scheme(type="float", group_size=32),
    r"UNQUANTIZED": None,
}


class Schemes:
    def __init__(self, raw: dict[str, Any]) -> None:
        config = read_settings(raw, _CompressedTensorsConfig)
        _refuse_what_changes_the_model(config)
        self.version = config.version
        self.compressed = config.quantization_status.lower() == "compressed"
        self._ignored = set(config.ignore)
        self._ignored_patterns = Patterns(target[3:] for target in config.ignore if target.startswith("re:"))
        self._by_target: dict[str, Scheme | None] = {}
        for name, entry in config.config_groups.items():
            group = entry if isinstance(entry, _ConfigGroup) else _ConfigGroup(entry, _preset(name))
            stated = (group.format or config.format).lower()
            if stated and stated not in _FORMATS:
                raise unsupported(f"compressed-tensors' format {stated!r}")
            scheme = group.weights and replace(group.weights, type=group.weights.type.lower(), format=stated)
            self._by_target.update(dict.fromkeys(group.targets, scheme))
        # If several patterns match, compressed-tensors takes the first in alphabetical order.
        self._targets = sorted(target for target in self._by_target if target.startswith("re:"))
        self._patterns = Patterns(target[3:] for target in self._targets)
        have_digits = self._ignored_patterns.tells_digits or self._patterns.tells_digits
        self.tell_experts_apart = have_digits or names_an_expert([*self._ignored, *self._by_target])

    @property
    def has_spare_bits(self) -> bool:
        """Whether any scheme's values could straddle words."""
        return any(scheme and scheme.type == "int" and 32 % scheme.num_bits for scheme in self._by_target.values())

    def of(self, module: str) -> Scheme | None:
        if module in self._ignored or self._ignored_patterns.first_match(module) is not None:
            return None
        if module in self._by_target:
            return self._by_target[module]
        if (number := self._patterns.first_match(module)) is not None:
            return self._by_target[self._targets[number]]
        # Files do not record a module's class, and only these two classes get quantized.
        return self._by_target.get("Embedding" if module.endswith(EMBEDDING_NAMES) else "Linear")


def sections_of_settings(settings: dict[str, Any]) -> Iterator[tuple[str, object, str]]:
    yield "", settings, keys_of(_CompressedTensorsConfig, "global_compression_ratio")
    for name, group in (settings.get("config_groups") or {}).items():
        yield f"config_groups.{name}.", group, keys_of(_ConfigGroup)
        weights = group.get("weights") if isinstance(group, dict) else None
        yield f"config_groups.{name}.weights.", weights, keys_of(Scheme, "observer(_kwargs)?|dynamic|zp_dtype")


def regrid_schemes(settings: dict[str, Any], grids: Grids) -> None:
    if not grids:
        return
    for name, entry in read_settings(settings, _CompressedTensorsConfig).config_groups.items():
        scheme = entry.weights if isinstance(entry, _ConfigGroup) else _preset(name)
        if scheme is None or scheme.fixed_grid or scheme.shuffled or scheme.cell not in grids:
            continue
        if not isinstance(entry, _ConfigGroup):
            # The library takes seconds to import, and only it knows a preset's activations.
            require("compressed-tensors", f"Writing out the config's preset {name} on a finer grid")
            from compressed_tensors.quantization import preset_name_to_scheme

            settings["config_groups"][name] = preset_name_to_scheme(name, entry).model_dump(mode="json")
        finer = grids[scheme.cell]
        is_block = (scheme.strategy or "").lower() == "block"
        change = {"block_structure": list(finer)} if is_block else {"group_size": finer[1]}
        settings["config_groups"][name]["weights"].update(change)


def _refuse_what_changes_the_model(config: _CompressedTensorsConfig) -> None:
    if config.sparsity_config.format.lower() != "dense":
        raise unsupported(f"the sparse format {config.sparsity_config.format!r}")
    if config.moe_sparsity_config:
        raise unsupported("pruned experts (moe_sparsity_config)")
    for name, transform in config.transform_config.config_groups.items():
        for application in transform.apply:
            if application.location.lower() not in _FOLDED_TRANSFORMS:
                raise unsupported(
                    f"the run-time transform {name!r} at {application.location!r} (transform_config)",
                    AT_INFERENCE,
                )


def _preset(name: str) -> Scheme | None:
    for pattern, scheme in _PRESETS.items():
        if match := re.fullmatch(pattern, name.upper()):
            return scheme and replace(scheme, num_bits=int(match.groupdict().get("bits", scheme.num_bits)))
    raise unsupported(f"compressed-tensors' preset {name!r}")
