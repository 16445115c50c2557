"""Which files make up a checkpoint, and which file each tensor comes from."""

import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from shardload.errors import CheckpointError, listing
from shardload.storage.files import File
from shardload.storage.header import StoredTensor
from shardload.storage.jsonfile import read_json_object

_INDEX_SUFFIX = ".safetensors.index.json"
_FOREIGN_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".gguf")
_NUMBERED = re.compile(r"(.+-)(\d+)-of-(\d{1,6})\.safetensors")


@dataclass(frozen=True)
class Folder:
    path: Path
    config: dict[str, Any]
    modelopt_config: dict[str, Any]
    """hf_quant_config.json, or empty."""
    files: dict[str, File]
    """By their names in the folder, sorted."""
    index: dict[str, str] | None

    def tensors(self, headers: Mapping[str, dict[str, StoredTensor]]) -> dict[str, StoredTensor]:
        """The checkpoint-wide name table, from each file's parsed header."""
        return _unique(headers) if self.index is None else self._indexed(self.index, headers)

    def _indexed(
        self, index: dict[str, str], headers: Mapping[str, dict[str, StoredTensor]]
    ) -> dict[str, StoredTensor]:
        for name, file in index.items():
            if name not in headers[file]:
                raise CheckpointError(
                    f"The index puts {name} in {self.files[file].path}, which lacks it. The index and the "
                    "files are probably from different revisions; download the checkpoint again."
                )
        if unlisted := [name for header in headers.values() for name in header if name not in index]:
            warnings.warn(f"{self.path}: not in the index, so left out: {listing(unlisted)}.", stacklevel=2)
        return {name: headers[file][name] for name, file in index.items()}


def find_folder(source: str | os.PathLike[str], needs_config: bool = True) -> Folder:
    """`source` is a folder, an index file, or one safetensors file with or without a config beside it."""
    if not isinstance(source, str | os.PathLike):
        raise CheckpointError(f"A source is a path or an open Checkpoint, not a {type(source).__name__}.")
    path = Path(os.path.expanduser(source)).absolute()
    if not os.path.lexists(path):
        raise CheckpointError(
            f"{source} does not exist. Give a local folder or a .safetensors file; "
            "to fetch a model from the Hub, run `hf download MODEL`, which prints its folder."
        )
    is_folder = path.is_dir()
    root = path if is_folder else path.parent
    entries = _entries(root) if is_folder else [path.name]
    index_name = _index_name(root, entries)
    index = _read_index(root / index_name) if index_name else None
    if index is not None:
        names = sorted(set(index.values()))
        if "model.safetensors" in entries and "model.safetensors" not in names:
            warnings.warn(f"{root}: model.safetensors is not in the index, so it is left out.", stacklevel=2)
    elif is_folder or path.suffix in _FOREIGN_SUFFIXES:
        names = _unindexed(path, entries)
    else:
        names = entries

    def optional(name: str) -> dict[str, Any]:
        return read_json_object(root / name) if os.path.lexists(root / name) else {}

    files = {name: File.at(root / name) for name in names}
    config = read_json_object(root / "config.json") if is_folder and needs_config else optional("config.json")
    return Folder(path, config, optional("hf_quant_config.json"), files, index)


def _entries(root: Path) -> list[str]:
    try:
        # Hidden files are never weights; macOS leaves `._model.safetensors` on foreign disks.
        return sorted(name for name in os.listdir(root) if not name.startswith("."))
    except OSError as error:
        raise CheckpointError(f"{root} cannot be listed: {error.strerror}.") from None


def _index_name(root: Path, entries: list[str]) -> str | None:
    if "model" + _INDEX_SUFFIX in entries:
        return "model" + _INDEX_SUFFIX
    indexes = [name for name in entries if name.endswith(_INDEX_SUFFIX)]
    if len(indexes) > 1:
        raise CheckpointError(f"{root} has several indexes: {listing(indexes)}. Give the path of one.")
    return indexes[0] if indexes else None


def _read_index(path: Path) -> dict[str, str]:
    index = read_json_object(path).get("weight_map")
    if not index or not isinstance(index, dict) or not all(isinstance(file, str) for file in index.values()):
        raise CheckpointError(f"{path} needs a `weight_map` from tensor names to file names.")
    for file in set(index.values()):
        # Judged by the name alone, since the files of a Hub cache are links that lead outside.
        if file.startswith("/") or ".." in PurePosixPath(file).parts or "\0" in file:
            raise CheckpointError(f"{path} names {file!r}, which is outside the checkpoint's folder.")
    return index


def _unindexed(path: Path, entries: list[str]) -> list[str]:
    names = [name for name in entries if name.endswith(".safetensors")]
    if not names:
        foreign = [name for name in entries if name.endswith(_FOREIGN_SUFFIXES)]
        advice = f", only {listing(foreign)}. shardload unpickles nothing and reads no GGUF: convert them"
        raise CheckpointError(f"{path} has no safetensors files{advice if foreign else ''}.")
    series: dict[tuple[str, str], set[int]] = {}
    for match in filter(None, map(_NUMBERED.fullmatch, names)):
        series.setdefault((match[1], match[3]), set()).add(int(match[2]))
    for (stem, total), numbers in series.items():
        first = 0 if 0 in numbers else 1
        if absent := sorted(set(range(first, first + int(total))) - numbers):
            files = listing(f"{stem}{number:0{len(total)}}-of-{total}.safetensors" for number in absent)
            raise CheckpointError(f"{path} is missing {files}. Download or copy the checkpoint again.")
    return names


def _unique(headers: Mapping[str, dict[str, StoredTensor]]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for header in headers.values():
        if repeated := header.keys() & tensors.keys():
            name = min(repeated)
            raise CheckpointError(
                f"{name} is in both {tensors[name].file.path} and {header[name].file.path}, and no index "
                "says which counts. Remove the stale file, or add model.safetensors.index.json."
            )
        tensors.update(header)
    return tensors
