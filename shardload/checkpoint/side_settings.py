"""The file beside config.json in which GPTQ's and AWQ's quantizers state their settings, some of them only there."""

from collections.abc import Iterable
from typing import Any

from shardload.checkpoint.discovery import FileDiscovery
from shardload.checkpoint.finding import read_documents
from shardload.errors import CheckpointError
from shardload.formats.registry import quantization_config
from shardload.formats.settings import refuse_rotations
from shardload.storage.folder import GPTQ_AWQ_CONFIGS
from shardload.storage.jsonfile import parse_json_object


def with_side_settings(discovery: FileDiscovery, config: dict[str, Any], tensors: Iterable[str]) -> dict[str, Any]:
    """Return the config with that file's settings, if it has none of its own. Every rank must call this."""
    own = quantization_config(config)
    if discovery.access.config is not None or own.get("quant_method", "gptq") != "gptq":
        return config
    if not any(name.endswith(".qweight") for name in tensors):
        return config  # a model that was decoded may still have the file
    discovery.look_up(GPTQ_AWQ_CONFIGS)
    files = dict(list(discovery.find(GPTQ_AWQ_CONFIGS).items())[:1])
    for name, text in read_documents(discovery, files).items():
        side = parse_json_object(files[name].path, text)
        refuse_rotations(side)
        if not own:
            return config | {"quantization_config": _usual(name, side)}
        if not own.get("sym", True) and _label(own) != _label(own | side):
            raise CheckpointError(
                f"config.json makes the weights {_label(own)}, and {files[name].path} says {_label(own | side)}. The "
                "two differ by one in every zero point. Give both the checkpoint_format that the quantizer wrote."
            )
    return config


def _usual(name: str, side: dict[str, Any]) -> dict[str, Any]:
    usual: dict[str, Any] = {"quant_method": "awq" if name == "quant_config.json" or "zero_point" in side else "gptq"}
    return usual | ({"bits": side["w_bit"], "group_size": side.get("q_group_size")} if "w_bit" in side else {}) | side


def _label(settings: dict[str, Any]) -> str:
    return str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
