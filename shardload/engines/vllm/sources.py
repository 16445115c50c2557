"""Finding the checkpoints that a vLLM model loads from."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.weight_utils import download_weights_from_hf

from shardload.engines.locating import holds_checkpoint
from shardload.storage.folder import CONFIG


def usual_loader(load_config: Any) -> Any:
    """Return vLLM's own loader. It downloads Hub ids as it always does, and reads what is not safetensors."""
    return DefaultModelLoader(dataclasses.replace(load_config, load_format="auto", model_loader_extra_config={}))


def folder_of(source: Any, load_config: Any) -> str | None:
    """Return the local folder of one of vLLM's sources, or None unless that is a safetensors checkpoint."""
    if source.allow_patterns_overrides:
        return None
    name = source.model_or_path
    folder = Path(name, source.subfolder or "")
    if not os.path.isdir(name):
        options = (source.subfolder, source.revision, source.fall_back_to_pt, None)
        folder = Path(usual_loader(load_config)._prepare_weights(name, *options)[0])
        if not (folder / CONFIG).exists():  # the engine has put it in another cache
            download_weights_from_hf(name, load_config.download_dir, ["*.json"], source.revision, source.subfolder)
    return str(folder) if holds_checkpoint(folder) else None
