"""Finding the checkpoints that an SGLang model loads from."""

import os
from pathlib import Path
from typing import Any

from sglang.srt.model_loader.weight_utils import download_weights_from_hf, maybe_add_mtp_safetensors
from sglang.srt.runtime_context import get_model

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.engines.locating import holds_checkpoint
from shardload.storage.folder import CONFIG

_INDEX = "model.safetensors.index.json"


def is_whole_folder(source: Any) -> bool:
    """Return False if the model picks some files of a folder by rules of its own."""
    return not source.allow_patterns_overrides and source.safetensors_index_file == _INDEX


def folder_of(source: Any, loader: Any) -> str | None:
    """Return the local folder of one of SGLang's sources, or None unless that is a safetensors checkpoint."""
    folder = name = source.model_or_path
    is_local = os.path.isdir(name)
    if not is_local or get_model().model_checksum is not None:  # SGLang downloads and verifies in one step
        folder = loader._prepare_weights(name, source.revision, source.fall_back_to_pt)[0]
    if not is_local and not Path(folder, CONFIG).exists():  # the engine has put it in another cache
        download_weights_from_hf(name, loader.load_config.download_dir, ["*.json"], source.revision)
    return str(folder) if holds_checkpoint(Path(folder)) else None


def unindexed_draft_file(checkpoint: Checkpoint, folder: str, source: Any) -> str | None:
    """Some GLM checkpoints leave their draft layer's file out of the index, and SGLang reads it all the same."""
    if source.model_config is None or not os.path.isdir(folder):
        return None
    indexed = [os.path.join(folder, name) for name in checkpoint.files]
    files = maybe_add_mtp_safetensors(list(indexed), folder, _INDEX, source.model_config.hf_config)
    return next((file for file in files if file not in indexed), None)
