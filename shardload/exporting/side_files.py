"""Which of the files beside a model go into its export. An export is often published, so a stranger's must not."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.errors import CheckpointError, listing
from shardload.storage.directories import SIDE_FOLDERS, SNAPSHOT_MANIFEST, Directory, LocalDirectory
from shardload.storage.files import File
from shardload.storage.folder import ADAPTER_CONFIG, CONFIG, GPTQ_AWQ_CONFIGS, MODELOPT_CONFIG, SHARD_FILE
from shardload.storage.jsonfile import read_json_object, read_json_text

# These describe the source's own files, and would mislead beside the export's.
_NOT_COPIED = (CONFIG, MODELOPT_CONFIG, *GPTQ_AWQ_CONFIGS, ADAPTER_CONFIG, "recipe.yaml", SNAPSHOT_MANIFEST)
_TOKENIZERS = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken|chat_template)\.json"
    r"|(vocab|merges)\.txt|chat_template\.jinja"
    r"|(tokenizer|tiktoken|spiece|sentencepiece(\.bpe)?)\.model(\.v\w+)?|[\w-]+\.(tiktoken|spm)"
    rf"|({'|'.join(SIDE_FOLDERS)})/[^/]+\.jinja"
)
_NEEDED = re.compile(rf"{_TOKENIZERS.pattern}|(generation|\w*processor)_config\.json")
"""The files that decide how a model reads and writes text."""
_USUAL = re.compile(rf"{_NEEDED.pattern}|(LICEN[CS]E|NOTICE)[\w.-]*")
_CREDENTIALS = re.compile(
    r"(?i)credential|secret|passw(or)?d|service[-_]?account|(api|access|private)[-_]?key|netrc"
    r"|(^|[-_.])token(\.|$)|^stored_tokens$|^id_(rsa|dsa|ecdsa|ed25519)|\.(pem|key|p12|pfx|env)$"
)
_TRAINER_STATE = "trainer_state.json"
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(\w*)\s+import\s+(\([^)]*|.*)", re.MULTILINE)


def files_to_copy(directory: Directory, config: Mapping[str, Any], check: Callable[[], None]) -> list[File]:
    """Return all of a folder that was given as the model's, without credentials. Any other may be a project's own."""
    if directory.is_models_own:
        return list(_candidates(directory, check).values())
    return usual_files(directory, config, check)


def usual_files(directory: Directory, config: Mapping[str, Any], check: Callable[[], None]) -> list[File]:
    """Return only the files that models usually have, and the code that those or `config` name."""
    files = _candidates(directory, check)
    usual = [file for name, file in files.items() if _USUAL.fullmatch(name)]
    documents = [config]
    for file in usual:
        if file.name.endswith("_config.json"):
            documents.append(read_json_object(file, check))
    return usual + _code(files, [module for document in documents for module in _named_modules(document)], check)


def trainers_tokenizer(checkpoint: Checkpoint, check: Callable[[], None]) -> list[File]:
    """Return the tokenizer that was saved with a local checkpoint, if that takes its other files from elsewhere.

    A DCP folder does. transformers' Trainer makes it a subfolder of its checkpoint, which has the tokenizer.
    """
    folder = checkpoint.source
    if not (os.path.isabs(folder) and os.path.isdir(folder)):
        return []
    if checkpoint.directory and checkpoint.directory.location == folder:
        return []
    directories = [LocalDirectory(folder)]
    parent = os.path.dirname(os.path.normpath(folder))
    if os.path.exists(os.path.join(parent, _TRAINER_STATE)):
        directories.append(LocalDirectory(parent))
    for directory in directories:
        if files := list(filter(is_tokenizer_file, directory.side_files(check))):
            return files
    return []


def is_tokenizer_file(file: File) -> bool:
    """Return whether a file belongs to a tokenizer or its chat templates."""
    return _TOKENIZERS.fullmatch(file.name) is not None


def _candidates(directory: Directory, check: Callable[[], None]) -> dict[str, File]:
    files = {file.name: file for file in directory.side_files(check) if not _is_left_out(file.name)}
    needed = [name for name in directory.listed_names() if _NEEDED.fullmatch(name) and not _is_left_out(name)]
    if absent := [name for name in needed if name not in files]:
        raise CheckpointError(
            f"The Hub lists {listing(absent)} for {directory.location}, but that is not in the cache, and cannot be "
            "fetched now. Export when the Hub can be reached. To go without, give the path of the cached folder."
        )
    return files


def _is_left_out(name: str) -> bool:
    return name in _NOT_COPIED or bool(SHARD_FILE.fullmatch(name) or _CREDENTIALS.search(name))


def _named_modules(document: Mapping[str, Any]) -> Iterator[str]:
    """Yield the modules of each `auto_map`, whose entries are "module.Class", or lists of those."""
    for key, value in document.items():
        if key == "auto_map":
            yield from re.findall(r"([\w-]+)\.\w+", str(value))
        elif isinstance(value, Mapping):
            yield from _named_modules(value)


def _code(files: Mapping[str, File], modules: list[str], check: Callable[[], None]) -> list[File]:
    """Return the modules' files, and those that they import from beside them."""
    found: dict[str, File] = {}
    while modules:
        name = f"{modules.pop()}.py"
        if name in files and name not in found:
            found[name] = file = files[name]
            text = read_json_text(file, check)
            for module, members in _RELATIVE_IMPORT.findall(text.decode(errors="replace")):
                if module:
                    modules.append(module)
                else:
                    modules += re.findall(r"\w+", members)
    return list(found.values())
