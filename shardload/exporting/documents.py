"""Writing all of an export that is no weight: its configs, its index and its side files. One rank does so."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from shardload.checkpoint.checkpoint import Checkpoint, adapter_directory_of
from shardload.errors import CheckpointError, warn
from shardload.exporting.lineage import Lineage, config_in, home_of
from shardload.exporting.plan import ExportPlan
from shardload.exporting.side_files import files_to_copy, is_tokenizer_file, trainers_tokenizer, usual_files
from shardload.exporting.stale_tokenizer import TOKENIZER_CONFIG, TrainedTokens, stopping_config
from shardload.quantize.output import Output, written_tensors
from shardload.storage.directories import copy_file
from shardload.storage.files import File
from shardload.storage.folder import CONFIG
from shardload.storage.publishing import AtomicWrite
from shardload.storage.writer import writing

_GENERATION_CONFIG = "generation_config.json"
_SAVE_TOKENIZER = "Save the model's tokenizer into the export with `tokenizer.save_pretrained(destination)`."


class _SideFiles(NamedTuple):
    files: dict[str, File]
    size_before: int | None
    """The `vocab_size` of the model that their tokenizer came with."""
    loss: CheckpointError | None
    """Why the files of the folder that the model was loaded from cannot be had."""


def write_all_but_weights(
    atomic_write: AtomicWrite,
    checkpoint: Checkpoint,
    plan: ExportPlan,
    lineage: Lineage,
    weight_files: Mapping[str, list[Output]],
    check: Callable[[], None],
) -> None:
    side_files, size_before, loss = _side_files(checkpoint, plan, lineage, check)
    for file in side_files.values():
        copy_file(file, atomic_write.folder, check)
    if lineage.generation_config and not (lineage.generates_by_default and _GENERATION_CONFIG in side_files):
        _write_json(atomic_write, _GENERATION_CONFIG, lineage.generation_config)
    for name, document in plan.documents.items():
        _write_json(atomic_write, name, document)
    tokenizer_files = list(filter(is_tokenizer_file, side_files.values()))
    size = checkpoint.model_config.size("vocab_size")
    if size and (tokenizer_files or loss):
        tokens = TrainedTokens(size, size_before or size, lineage.loaded_from)
        if tokenizer_files:
            _check_tokenizer(atomic_write, tokenizer_files, tokens)
        else:
            cause = f"The export has no tokenizer, since the model's own files cannot be had. {loss}"
            _stop_tokenizers(atomic_write, tokens, cause, stacklevel=5)
    _write_index(atomic_write, plan, weight_files)


def _side_files(checkpoint: Checkpoint, plan: ExportPlan, lineage: Lineage, check: Callable[[], None]) -> _SideFiles:
    """A model's own files replace those of a checkpoint to be like, and an adapter's replace those of its model."""
    config, adapter = plan.documents.get(CONFIG, {}), adapter_directory_of(checkpoint)
    files, size_before, loss = [], None, None
    if plan.side_files:
        files = files_to_copy(plan.side_files, config, check)
        with suppress(CheckpointError):  # The caller may have given a config, since the folder has no sound one.
            size_before = config_in(plan.side_files, check).size("vocab_size")
    own, own_size = trainers_tokenizer(checkpoint, check), None
    if lineage.loaded_from:
        try:
            directories, stored = home_of(lineage, checkpoint.model_config, check)
            own = [file for directory in directories for file in usual_files(directory, checkpoint.config, check)]
            own_size = stored.size("vocab_size")
        except CheckpointError as error:
            loss = error
    if any(map(is_tokenizer_file, own)):  # The files of two tokenizers must not mix.
        files, size_before = [file for file in files if not is_tokenizer_file(file)], own_size
    files += own
    if adapter is not None:
        files += usual_files(adapter, config, check)
    return _SideFiles({file.name: file for file in files}, size_before, loss)


def _check_tokenizer(atomic_write: AtomicWrite, files: list[File], tokens: TrainedTokens) -> None:
    """Take the copied tokenizer out again if the model may have outgrown it."""
    change = (
        f"The model's vocabulary has {tokens.size} rows, and had {tokens.size_before} when its tokenizer was saved."
    )
    if not tokens.may_have_outgrown(atomic_write.folder):
        if tokens.is_resized:
            note = f"{change} The tokenizer still fits, so it is copied. If you have changed it: {_SAVE_TOKENIZER}"
            warn(note, stacklevel=5)
        return
    with writing(atomic_write.folder):
        for file in files:
            (atomic_write.folder / file.name).unlink()
    cause = change if tokens.is_resized else "Tokens have been added to the model's tokenizer since it was saved."
    _stop_tokenizers(atomic_write, tokens, f"{cause} So it is not copied.", stacklevel=6)


def _stop_tokenizers(atomic_write: AtomicWrite, tokens: TrainedTokens, cause: str, stacklevel: int) -> None:
    """Keep loaders from making up a tokenizer, unless the destination has the right one already."""
    if not tokens.is_that_of(atomic_write.destination):
        _write_json(atomic_write, TOKENIZER_CONFIG, stopping_config(atomic_write.destination))
        warn(f"{cause} No tokenizer loads from the export yet. {_SAVE_TOKENIZER}", stacklevel)


def _write_index(atomic_write: AtomicWrite, plan: ExportPlan, files: Mapping[str, list[Output]]) -> None:
    # Without an index, a safetensors file of the user's would be taken for part of the export.
    staying = {path.name for path in atomic_write.destination.glob("*.safetensors*")} - atomic_write.check(files)
    if len(files) > 1 or staying:
        weight_map, total_size = {}, 0
        for name, outputs in files.items():
            for tensor in written_tensors(outputs):
                weight_map[tensor.name] = name
                total_size += tensor.nbytes
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        _write_json(atomic_write, f"{plan.stem}.safetensors.index.json", index)


def _write_json(atomic_write: AtomicWrite, name: str, document: object) -> None:
    with writing(path := atomic_write.folder / name):
        path.write_text(json.dumps(document, indent=2, default=str) + "\n")
