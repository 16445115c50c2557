"""The file beside config.json in which GPTQ's and AWQ's quantizers state their settings, some of them only there."""

import os
from collections.abc import Iterable
from typing import Any

from shardload.checkpoint.discovery import FileDiscovery
from shardload.checkpoint.folder import read_documents
from shardload.errors import CheckpointError
from shardload.formats.method import STATED_LAYOUT
from shardload.formats.registry import method_of, quantization_config, with_quantization
from shardload.formats.settings import is_unknown, refuse_rotations, suspicion_of
from shardload.storage.directories import LocalDirectory
from shardload.storage.fetching import read_ranges
from shardload.storage.files import File
from shardload.storage.folder import GPTQ_AWQ_CONFIGS
from shardload.storage.jsonfile import json_range, parse_json_object

_METHODS = ("gptq", "awq", "auto-round")
_LABELS, _AWQ_LABEL = ("checkpoint_format", "format"), "gemm"
# What a config means by leaving out each setting that bears on the values.
_DEFAULTS = {
    "sym": True,
    "zero_point": True,
    "desc_act": False,
    "is_marlin_format": False,
    "checkpoint_format": "gptq",
    "format": "gptq",
    "packing_format": "auto_round:auto_gptq",
    "pack_dtype": "int32",
    "dynamic": {},
    "extra_config": {},
}


def with_side_settings(discovery: FileDiscovery, config: dict[str, Any], tensors: Iterable[str]) -> dict[str, Any]:
    """Return the config with that file's settings, where it has none of its own. Every rank must call this."""
    own = quantization_config(config)
    if own.get("quant_method", "gptq") not in _METHODS:
        return config
    if not any(name.endswith(".qweight") for name in tensors):
        return config  # a model that was decoded may still have the file
    found = _beside_given_config(discovery) or _beside_weights(discovery)
    if found is None:
        return config
    file, side = found
    refuse_rotations(side)
    if not own:
        return config | {"quantization_config": _as_quantization_config(file.name, side)}
    if side.get("quant_method", own.get("quant_method")) != own.get("quant_method"):
        return config  # it is left from before a conversion
    is_symmetric = own.get("sym", True) and side.get("sym", True)
    are_labelled = any(map(own.get, _LABELS)) and any(map(side.get, _LABELS))
    is_given = discovery.access.config is not None  # the caller's own label counts
    if not is_symmetric and are_labelled and not is_given and _label(own) != _label(side):
        raise CheckpointError(
            f"config.json makes the weights {_label(own)}, and {file.path} says {_label(side)}. The "
            "two differ by one in every zero point. Give both the checkpoint_format that the quantizer wrote."
        )
    if missing := _missing(own, side, method_of(config, {}).known_settings):
        return with_quantization(config, own | missing | {STATED_LAYOUT: f"without {', '.join(missing)}"})
    return config


def _beside_given_config(discovery: FileDiscovery) -> tuple[File, dict[str, Any]] | None:
    given, found = discovery.access.config, None
    if isinstance(given, str | os.PathLike):
        directory = LocalDirectory(given)
        if names := list(filter(directory.has, GPTQ_AWQ_CONFIGS)):
            file = directory.file(names[0])
            found = file, parse_json_object(file.path, *read_ranges([json_range(file)]))
    if given is not None:
        discovery.comm.agree({"the settings beside `config`": found and found[1]}, CheckpointError)
    return found


def _beside_weights(discovery: FileDiscovery) -> tuple[File, dict[str, Any]] | None:
    discovery.look_up(GPTQ_AWQ_CONFIGS)
    files = list(discovery.find(GPTQ_AWQ_CONFIGS).values())
    if not files:
        return None
    (text,) = read_documents(discovery, {files[0].name: files[0]}).values()
    return files[0], parse_json_object(files[0].path, text)


def _missing(own: dict[str, Any], side: dict[str, Any], known: str) -> dict[str, Any]:
    """Return the settings that bear on the values, and that only the side file states."""
    missing = {}
    for key, value in side.items():
        spellings = _LABELS if key in _LABELS else [key]
        is_stated = any(own.get(spelling) is not None for spelling in spellings)
        if is_stated or value is None:
            continue
        if key in _DEFAULTS:
            matters = str(value).lower() not in (str(_DEFAULTS[key]).lower(), _AWQ_LABEL)
        else:
            matters = bool(value and is_unknown(key, known) and suspicion_of(key, known))
        if matters:
            missing[key] = value
    return missing


def _as_quantization_config(file_name: str, side: dict[str, Any]) -> dict[str, Any]:
    """Return a side file's settings under the names that config.json would give them."""
    is_awq = file_name == "quant_config.json" or "zero_point" in side
    settings: dict[str, Any] = {"quant_method": "awq" if is_awq else "gptq"}
    if "w_bit" in side:
        settings |= {"bits": side["w_bit"], "group_size": side.get("q_group_size")}
    return settings | side


def _label(settings: dict[str, Any]) -> str:
    return str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
