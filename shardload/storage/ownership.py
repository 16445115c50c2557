"""Which files of a folder belong to the checkpoint in it, and so may go when it is overwritten."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from shardload.errors import CheckpointError, LayoutError, listing
from shardload.storage.directories import SNAPSHOT_MANIFEST, LocalDirectory
from shardload.storage.files import LocalFile
from shardload.storage.folder import (
    ADAPTER_CONFIG,
    CONFIG,
    CONSOLIDATED,
    GPTQ_AWQ_CONFIGS,
    MODELOPT_CONFIG,
    SHARD_FILE,
    SINGLE_FILE,
    model_files,
    read_index,
)
from shardload.storage.jsonfile import read_json_object, read_json_text
from shardload.storage.trees import obstacle


def superseded(folder: Path, new: Collection[str]) -> set[str]:
    """Return the files of `folder` that `new` replaces or makes obsolete. Raise if one of the user's is in the way."""
    for name in new:
        if path := obstacle(folder, name):
            raise LayoutError(
                f"{path} is in the way of the new {name}. An overwrite replaces no folder and follows no link to one. "
                "Move it, or choose another destination."
            )
    owned = snapshot_files(folder)
    weights = {name for name in new if name.endswith(".safetensors")}
    if SNAPSHOT_MANIFEST in new:
        refuse_model_in(folder)
        reserved = weights if owned else set()
    else:
        singles = [SINGLE_FILE]
        if any(name.startswith(CONSOLIDATED) for name in weights):
            singles.append(f"{CONSOLIDATED}.safetensors")
        tensors = {name for single in singles for name in _tensor_files(folder, single)}
        indexes = {f"{single}.index.json" for single in singles}
        owned |= indexes | tensors | _quantization_configs(folder)
        if tensors:
            owned.add(CONFIG)
        # Loaders would take these for part of the new checkpoint, even if it has no such file.
        reserved = {SINGLE_FILE, MODELOPT_CONFIG, ADAPTER_CONFIG} | (weights if tensors else set())
    if users_files := _existing(folder, reserved - owned):
        raise LayoutError(
            f"{folder} holds {listing(sorted(users_files), 3)}, which is no part of a checkpoint there, and would be "
            "replaced by the new one or loaded with it. Move it, or choose another destination."
        )
    return _existing(folder, {*owned, *new, SNAPSHOT_MANIFEST})


def refuse_model_in(folder: Path) -> None:
    """Refuse to put a snapshot beside a checkpoint. Loaders would mix their files, or each read another model."""
    if names := model_files(LocalDirectory(folder).entries()):
        raise LayoutError(
            f"{folder} holds a checkpoint ({listing(names, 3)}), which a snapshot neither replaces nor shares a folder "
            "with. Choose another folder."
        )


def _tensor_files(folder: Path, single: str) -> set[str]:
    index = f"{single}.index.json"
    try:
        _, files = read_index(index, read_json_text(LocalFile(folder / index)))
        named = set(map(os.path.normpath, files))
    except CheckpointError:
        named = set()
    present = _existing(folder, {name for name in named if name.endswith(".safetensors") and name[0] != "."})
    # transformers leaves the index of an earlier save beside a single file.
    return present if named and present == named else present | _existing(folder, [single])


def _quantization_configs(folder: Path) -> set[str]:
    if not os.path.lexists(folder / CONFIG):
        return set()
    match document_at(folder / CONFIG):
        case {"quantization_config": {"quant_method": "gptq" | "awq" | "auto-round"}}:
            return {MODELOPT_CONFIG, *GPTQ_AWQ_CONFIGS}
        case _:
            return {MODELOPT_CONFIG}


def snapshot_files(folder: Path) -> set[str]:
    ranks = document_at(folder / SNAPSHOT_MANIFEST).get("ranks")
    entries = [entry for entry in ranks if isinstance(entry, dict)] if isinstance(ranks, list) else []
    return set(filter(SHARD_FILE.fullmatch, (str(entry.get(key)) for entry in entries for key in ("file", "record"))))


def document_at(path: Path) -> dict[str, Any]:
    """Return a JSON file's content, or nothing if it is missing or damaged."""
    try:
        return read_json_object(LocalFile(path))
    except CheckpointError:
        return {}


def _existing(folder: Path, names: Collection[str]) -> set[str]:
    return {name for name in names if os.path.lexists(folder / name) and not obstacle(folder, name)}
