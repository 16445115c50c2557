"""W4AFP8: experts of signed 4-bit integers, two to an int8 with the first in the low bits, and block FP8 elsewhere."""

from typing import Any, Self

import msgspec
import torch

from shardload.errors import CheckpointError
from shardload.formats.block_fp8 import BlockFP8
from shardload.formats.encoding import COLUMNS, SCALE_DTYPES, Encoding, Field, Grids, Parts, Role, grid_label, group_on
from shardload.formats.method import Configs, ConfigSection, Positive, read_settings
from shardload.formats.stacks import stackable

_CODES = Field(Role.CODES, "weight", (torch.int8,), code="int", packed_bits=4, packed_axis=COLUMNS)
_SCALE = "weight_scale_inv"  # it multiplies, despite its name


class _Sizes(msgspec.Struct):
    group_size: Positive = 128
    weight_block_size: tuple[Positive, Positive] = (128, 128)


class W4AFP8(BlockFP8):
    names = ("w4afp8",)
    known_settings = rf"{BlockFP8.known_settings}|(linear|moe)_activation_scheme|is_checkpoint_\w+_serialized"

    @classmethod
    def from_config(cls, name: str, configs: Configs) -> Self | None:
        """The first releases state only Model Optimizer's MIXED_PRECISION, and list no layers."""
        side = read_settings(configs.modelopt.get("quantization", {}), ConfigSection, "hf_quant_config.json")
        stated = side | configs.settings
        has_layers = side.get("quantized_layers") or configs.settings.get("quantized_layers")
        is_bare = str(stated.get("quant_algo")).upper() == "MIXED_PRECISION" and not has_layers
        may_be_bare = name in ("", "fp8") or name.startswith("modelopt")
        if name in cls.names or (is_bare and may_be_bare and not stated.get("moe_quant_algo")):
            return cls(stated)
        return None

    def __init__(self, config: dict[str, Any]) -> None:
        self._sizes = read_settings(config, _Sizes)
        super().__init__(config | {"weight_block_size": self._sizes.weight_block_size})
        self.settings = config

    def encoding(self, name: str, parts: Parts) -> Encoding:
        if "weight_scale" in parts:
            raise CheckpointError(
                f"{name} has a weight_scale, but the config makes it W4AFP8, whose scales are {_SCALE}. If it is Model "
                "Optimizer's own MIXED_PRECISION, the config gives it no quant_algo: add its `quantized_layers`."
            )
        if "weight" in parts and parts["weight"].dtype.is_floating_point:
            return super().encoding(name, parts)
        scale = Field(Role.SCALE, _SCALE, SCALE_DTYPES, cell=(1, self._sizes.group_size))
        return stackable(lambda _: Encoding(f"w4afp8/int4-{grid_label(scale.cell)}", (_CODES, scale)), name, parts)

    def update_shard_settings(self, settings: ConfigSection, grids: Grids) -> None:
        """Also state what hf_quant_config.json and the defaults do, because a shard has only one config."""
        block = self._sizes.weight_block_size
        settings |= self.settings | {"quant_method": self.names[0]}
        settings["group_size"] = group_on(grids, self._sizes.group_size)
        settings["weight_block_size"] = list(grids.get(block, block))
        settings.pop("quant_algo", None)
