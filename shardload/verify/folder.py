"""Finding a checkpoint's tensors and its quantization settings, without any of shardload's own code."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from safetensors import safe_open

from shardload.verify import plain


def settings_in(folder: Path, is_native: bool) -> plain.Settings:
    """Return the quantization settings. Those of the language model are under the key "model"."""
    params = _json(folder / "params.json") if is_native or not (folder / "config.json").exists() else {}
    sections = [params or _json(folder / "config.json")]
    for section in sections:
        sections += filter(None, map(section.get, ("thinker_config", "text_config", "llm_config", "language_config")))
    keys = ("quantization_config", "compression_config", "quantization")
    stated = (section.get(key) for section in sections for key in keys)
    side = _json(folder / "hf_quant_config.json").get("quantization", {})
    candidates = (found for found in chain(stated, _beside(folder)) if found and isinstance(found, dict))
    settings: plain.Settings = side | next(candidates, {})
    if settings.get("quant_method") in ("gptq", "awq", "auto-round"):
        settings = _filled_in(settings, folder)
    return settings | {"model": {key: value for section in sections for key, value in section.items()}}


def files_by_tensor(path: Path) -> Mapping[str, Any]:
    """Return each tensor's open file. The path is a folder, an index or one safetensors file."""
    folder, entries = path.parent, [path]
    if path.is_dir():
        folder = path
        entries = [child for child in sorted(path.iterdir()) if child.name[0] != "." and child.exists()]
    own = [file for file in entries if file.name.startswith("consolidated")]
    usual = [
        file for file in entries if file.name.startswith(("model", "pytorch_model")) and "safetensors" in file.name
    ]
    if own and usual:
        entries = usual if (folder / "config.json").exists() or not (folder / "params.json").exists() else own
    named = _json(folder / "config.json").get("transformers_weights")
    entries = [entry for entry in entries if entry.name == named] or entries
    indexes = [file for file in entries if file.name.endswith(".safetensors.index.json")]
    if not indexes:
        files = [entry for entry in entries if entry == path or _is_model_file(entry.name)]
        return _tensors_in(sorted(files, key=lambda file: (file in usual, file.name.count(".") == 1)))
    index = _json(min(indexes, key=lambda file: file.name != "model.safetensors.index.json"))["weight_map"]
    indexed = {folder / file for file in index.values()}
    single = folder / "model.safetensors"
    if single in entries and single not in indexed:  # transformers takes the index for stale
        return _tensors_in([single])
    # Every tensor of an indexed file counts. The index only settles repeated names.
    by_file = {file: _tensors_in([file]) for file in indexed}
    found = {name: opened for tensors in by_file.values() for name, opened in tensors.items()}
    return found | {name: by_file[folder / file][name] for name, file in index.items()}


def _json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def _beside(folder: Path) -> Iterator[dict[str, Any]]:
    return (_json(folder / f"{name}_config.json") for name in ("quantize", "quantization", "quant"))


def _filled_in(settings: plain.Settings, folder: Path) -> plain.Settings:
    """Add what only the quantizer's own file states."""
    side = next((settings for settings in _beside(folder) if settings), {})
    if side.get("quant_method", settings["quant_method"]) != settings["quant_method"]:
        return settings
    if settings.get("format"):
        side.pop("checkpoint_format", None)
    return side | {key: value for key, value in settings.items() if value is not None}


def _is_model_file(name: str) -> bool:
    return name.endswith(".safetensors") and not re.match(r"shard-pp\d|optimizer|scheduler|scaler|rng_state", name)


def _tensors_in(files: Sequence[Path]) -> dict[str, Any]:
    """Return each tensor's open file. Of two with one name, the later file's counts."""
    opened = [safe_open(file, "pt") for file in files]
    return {name: file for file in opened for name in file.keys()}  # noqa: SIM118 - it is no dict
