"""Which files make up a checkpoint, and which file each tensor comes from."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from shardload.errors import CheckpointError, listing
from shardload.storage.directories import FOREIGN_SUFFIXES, Directory, is_inside
from shardload.storage.header import MAX_TENSORS
from shardload.storage.jsonfile import parse_json_object
from shardload.storage.table import TensorTable

CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
PARAMS = "params.json"
"""Mistral's own config."""
CONSOLIDATED = "consolidated"
"""How the names of Mistral's own weight files begin."""
# The loaders of GPTQ and AWQ believe these files, whatever config.json says.
GPTQ_AWQ_CONFIGS = ("quantize_config.json", "quantization_config.json", "quant_config.json")
ALL_CONFIGS = (CONFIG, PARAMS, MODELOPT_CONFIG)
SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
INDEX_SUFFIX = ".safetensors.index.json"
NAMED_WEIGHTS = "transformers_weights"
"""The key under which a config may name its weights' file or index."""
ADAPTER_CONFIG, ADAPTER_FILE = "adapter_config.json", "adapter_model.safetensors"
SHARD_FILE = re.compile(r"shard-pp\d+-tp\d+-ep\d+-etp\d+\.(safetensors|json)")
"""The files of a snapshot."""
_TRAINING_FILE = re.compile(r"(optimizer|scheduler|scaler|rng_state|random_states)([-_.].*)?\.safetensors")
_NUMBERED = re.compile(r"(.+-)(\d+)-of-(\d{1,6})\.safetensors")

_USUAL = re.compile(r"(pytorch_)?model[.-].*(?<=\.)safetensors(\.index\.json)?")
_RANK = re.compile(r"(?i)(tp|mp|ep|rank|consolidated)[-_.]?\d+(?!\d*-of-)")
_DCP_SHARD = re.compile(r"shard-\d+-model-\d+-of-")


@dataclass(frozen=True)
class Folder:
    source: str
    directory: Directory
    config: dict[str, Any]
    modelopt_config: dict[str, Any]
    """hf_quant_config.json, or empty."""
    names: list[str]
    """The sorted names of the files that hold tensors."""
    index: dict[str, str] | None
    versions: Mapping[str, str | None] = field(default_factory=dict)
    """The version of each config and index that was read, or None for one that this rank did not find."""
    config_problem: str | None = None
    """Why the configs could not be read. Only an opening that collects problems gets this far without them."""
    has_file_list: bool = True
    """False if such an opening could not tell which files count. `names` then has all safetensors files."""

    def tensors(self, headers: Mapping[str, TensorTable]) -> TensorTable:
        """Return all tensors by name, from each file's parsed header. Raise if the configs have changed meanwhile."""
        for name, version in self.versions.items():
            if (self.directory.file(name).version if self.directory.has(name) else None) != version:
                raise CheckpointError(
                    f"{self.directory.path_of(name)} changed while the checkpoint was being opened. Wait until it is "
                    "fully written, then open it again."
                )
        if self.index is None:
            return _unique(list(headers.values()))
        return self._indexed(self.index, headers)

    def _indexed(self, index: dict[str, str], headers: Mapping[str, TensorTable]) -> TensorTable:
        """The index only settles which copy of a repeated name counts, as in transformers."""
        homes = {file: list(map(index.get, header.names)) for file, header in headers.items()}
        listed = sum(own.count(file) for file, own in homes.items())
        if listed < len(index):
            absent = {name: file for name, file in index.items() if name not in headers[file]}
            raise CheckpointError(
                f"The index puts {listing(absent, 3)} in {listing(dict.fromkeys(absent.values()), 3)} of "
                f"{self.source}, which lacks it. The index and the files are probably from different revisions; "
                "download the checkpoint again."
            )
        if listed == sum(map(len, headers.values())):
            return TensorTable.joined(list(headers.values()))
        tables = []
        for file, header in headers.items():
            tables.append(header.take([row for row, home in enumerate(homes[file]) if home in (file, None)]))
        return _unique(tables)


def is_usual_file(name: str) -> bool:
    """Return whether transformers gives a model's files such names."""
    return _USUAL.fullmatch(name) is not None


def _possible_model_files(entries: list[str]) -> list[str]:
    """Return the safetensors files that are no adapter's, no snapshot's and no optimizer's."""
    names = [name for name in one_copy(entries) if name.endswith(".safetensors") and name != ADAPTER_FILE]
    return [name for name in names if not (SHARD_FILE.fullmatch(name) or _TRAINING_FILE.fullmatch(name))]


def model_files(entries: list[str]) -> list[str]:
    """Return the files of the model that a folder holds beside a snapshot or an adapter. There may be none."""
    names = _possible_model_files(entries)
    is_described = CONFIG in entries or PARAMS in entries
    return names if is_described else list(filter(is_usual_file, names))


def holds_model(entries: list[str]) -> bool:
    return bool(model_files(entries)) or INDEX in entries


def one_copy(entries: list[str]) -> list[str]:
    """Mistral's folders hold the model twice. Leave out its own copy, unless only that one has its config."""
    if not any(map(_USUAL.fullmatch, entries)) or not any(name.startswith(CONSOLIDATED) for name in entries):
        return entries
    if PARAMS in entries and CONFIG not in entries:
        return [name for name in entries if not _USUAL.fullmatch(name)]
    return [name for name in entries if not name.startswith(CONSOLIDATED)]


def left_out(entries: list[str], names: list[str]) -> list[str]:
    """Return the files that may hold weights of the model, and are not among `names`."""
    read = set(names)
    return [name for name in _possible_model_files(entries) if name not in read]


def index_among(source: str, entries: list[str]) -> str | None:
    entries = one_copy(entries)
    if INDEX in entries:
        return INDEX
    indexes = [name for name in entries if name.endswith(INDEX_SUFFIX)]
    if len(indexes) > 1:
        raise CheckpointError(f"{source} has several indexes: {listing(indexes)}. Give the path of one.")
    return indexes[0] if indexes else None


class _PlainIndex(msgspec.Struct, forbid_unknown_fields=True):
    """An index as transformers writes it."""

    weight_map: dict[str, str]
    metadata: dict[str, int] | None = None


def read_index(path: str, text: bytes) -> tuple[dict[str, str], list[str]]:
    """Return the file of each tensor, and the sorted names of those files."""
    index = _plain_weight_map(text)
    if not index:
        index = parse_json_object(path, text).get("weight_map")
        if not index or not isinstance(index, dict) or set(map(type, index.values())) != {str}:
            raise CheckpointError(f"{path} needs a `weight_map` from tensor names to file names.")
    files = sorted(set(index.values()))
    for file in files:
        if not is_inside(file):
            raise CheckpointError(f"{path} names {file!r}, which is outside the checkpoint's folder.")
    return index, files


def _plain_weight_map(text: bytes) -> dict[str, str] | None:
    """Read a plain index. A large one would take longer in `parse_json` than all of its headers do."""
    keys = text.count(b":")
    with suppress(msgspec.DecodeError, UnicodeError):
        if keys <= MAX_TENSORS:
            index = msgspec.json.decode(text, type=_PlainIndex)
            other_keys = 1 if index.metadata is None else 2 + len(index.metadata)
            if keys == other_keys + len(index.weight_map):  # no key is given twice
                return index.weight_map
    return None


def indexed_files(names: list[str], entries: list[str]) -> list[str]:
    """Return the files to read in a folder with an index. As in transformers, model.safetensors beats a stale one."""
    is_stale = SINGLE_FILE in one_copy(entries) and SINGLE_FILE not in map(os.path.normpath, names)
    return [SINGLE_FILE] if is_stale else names


def unindexed_files(path: str, entries: list[str]) -> list[str]:
    names = _possible_model_files(entries) or [name for name in entries if name.endswith(".safetensors")]
    if not names:
        foreign = [name for name in entries if name.endswith(FOREIGN_SUFFIXES)]
        advice = f", only {listing(foreign)}. shardload unpickles nothing and reads no GGUF: convert them"
        raise CheckpointError(f"{path} has no safetensors files{advice if foreign else ''}.")
    _check_numbering(path, names)
    return names


def _check_numbering(path: str, names: list[str]) -> None:
    """Refuse files such as model-00001-of-00003.safetensors if one of their series is missing."""
    series: dict[tuple[str, str], set[int]] = {}
    for match in filter(None, map(_NUMBERED.fullmatch, names)):
        series.setdefault((match[1], match[3]), set()).add(int(match[2]))
    for (stem, total), numbers in series.items():
        first = 0 if 0 in numbers else 1
        if absent := sorted(set(range(first, first + int(total))) - numbers):
            files = listing(f"{stem}{number:0{len(total)}}-of-{total}.safetensors" for number in absent)
            raise CheckpointError(f"{path} is missing {files}. Download or copy the checkpoint again.")


def _unique(headers: Sequence[TensorTable]) -> TensorTable:
    """Join the headers, and refuse a name that two of them have."""
    tensors = TensorTable.joined(headers)
    if len(headers) < 2 or len(set(tensors.names)) == len(tensors):
        return tensors
    name = min(name for name, count in Counter(tensors.names).items() if count > 1)
    first, second, *_ = (header[name].file for header in headers if name in header)
    advice = "and no index says which counts. Move one of the two away, or add model.safetensors.index.json"
    if _DCP_SHARD.match(first.name) and _DCP_SHARD.match(second.name):
        advice = (
            "as HuggingFaceStorageWriter leaves it with `save_distributed=True`. Join the files with torch's "
            "consolidate_safetensors_files, or save with `enable_consolidation=True`"
        )
    elif _RANK.search(first.name) and _RANK.search(second.name):
        advice = (
            "so these files are split per rank, and do not say along which axes. Join them with their "
            "publisher's script, or use a release of whole tensors"
        )
    raise CheckpointError(f"{name} is in both {first.path} and {second.path}, {advice}.")
