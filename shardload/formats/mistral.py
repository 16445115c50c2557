"""Mistral's own FP8, as params.json describes it."""

from typing import Any, Self

import msgspec

from shardload.formats.block_fp8 import BlockFP8
from shardload.formats.encoding import Grids
from shardload.formats.method import Configs, ConfigSection, Positive, keys_of, read_settings, unsupported


class _MistralConfig(msgspec.Struct):
    qformat_weight: str
    qscheme_weight: str = "TENSOR"
    block_size_out: Positive = 128
    block_size_in: Positive = 128


class MistralFP8(BlockFP8):
    names = ()
    names_dense_modules = False
    known_settings = keys_of(_MistralConfig, r"q[a-z]+_(act|kv)|use_ue8m0_for_qscales|quantize_\w+")

    @classmethod
    def from_config(cls, name: str, configs: Configs) -> Self | None:
        return cls(configs.settings) if "qformat_weight" in configs.settings else None

    def __init__(self, config: dict[str, Any]) -> None:
        stated = read_settings(config, _MistralConfig, "quantization")
        if stated.qformat_weight != "fp8_e4m3" or stated.qscheme_weight not in ("TENSOR", "BLOCK"):
            raise unsupported(f"qformat_weight {stated.qformat_weight!r} with qscheme_weight {stated.qscheme_weight!r}")
        self._block = stated.block_size_out, stated.block_size_in
        super().__init__({"weight_block_size": self._block} if stated.qscheme_weight == "BLOCK" else {})
        self.settings = config

    def update_shard_settings(self, settings: ConfigSection, grids: Grids) -> None:
        if self._block in grids:
            settings["block_size_out"], settings["block_size_in"] = grids[self._block]
