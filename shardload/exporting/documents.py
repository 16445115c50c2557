"""Writing all of an export that is no weight: its configs, its index and its side files. One rank does so."""

import json
from collections.abc import Callable, Mapping

from shardload.checkpoint.checkpoint import Checkpoint, adapter_directory_of
from shardload.errors import CheckpointError, warn
from shardload.exporting.lineage import Lineage, home_of
from shardload.exporting.plan import ExportPlan
from shardload.exporting.side_files import files_to_copy, is_tokenizers, usual_files
from shardload.quantize.output import Output
from shardload.storage.directories import copy_file
from shardload.storage.files import File
from shardload.storage.folder import CONFIG
from shardload.storage.publishing import AtomicWrite
from shardload.storage.writer import writing

_GENERATION_CONFIG = "generation_config.json"
_SAVE_TOKENIZER = "Save the model's tokenizer into the export with its `save_pretrained`."


def write_side_files(
    atomic_write: AtomicWrite, checkpoint: Checkpoint, plan: ExportPlan, lineage: Lineage, check: Callable[[], None]
) -> None:
    """A model's own files replace those of a checkpoint to be like, and an adapter's replace those of its model."""
    config, adapter = plan.documents.get(CONFIG, {}), adapter_directory_of(checkpoint)
    files = files_to_copy(plan.side_files, config, check) if plan.side_files else []
    if lineage.loaded_from:
        files = _with_files_from_home(files, checkpoint, lineage, check)
    if adapter is not None:
        files += usual_files(adapter, config, check)
    by_name = {file.name: file for file in files}
    for file in by_name.values():
        copy_file(file, atomic_write.folder, check)
    if lineage.generation_config and not (lineage.generates_by_default and _GENERATION_CONFIG in by_name):
        _write_json(atomic_write, _GENERATION_CONFIG, lineage.generation_config)


def write_documents(
    atomic_write: AtomicWrite, plan: ExportPlan, files: Mapping[str, list[Output]], nbytes: int
) -> None:
    """Write the configs and any index."""
    for name, document in plan.documents.items():
        _write_json(atomic_write, name, document)
    # Without an index, a safetensors file of the user's would be taken for part of the export.
    staying = {path.name for path in atomic_write.destination.glob("*.safetensors*")} - atomic_write.check(files)
    if len(files) > 1 or staying:
        weight_map = {
            tensor.name: name for name, outputs in files.items() for output in outputs for tensor in output.tensors()
        }
        index = {"metadata": {"total_size": nbytes}, "weight_map": weight_map}
        _write_json(atomic_write, f"{plan.stem}.safetensors.index.json", index)


def _with_files_from_home(
    files: list[File], checkpoint: Checkpoint, lineage: Lineage, check: Callable[[], None]
) -> list[File]:
    """Nobody gave the model's folder to the export, so only a model's usual files are taken from it."""
    try:
        directories, stored = home_of(lineage, checkpoint.model_config, check)
        own = [file for directory in directories for file in usual_files(directory, checkpoint.config, check)]
    except CheckpointError as error:
        if not any(map(is_tokenizers, files)):
            warn(
                f"The export has no tokenizer, since the model's own files cannot be had. {error} {_SAVE_TOKENIZER}", 4
            )
        return files
    if not any(map(is_tokenizers, own)):
        return files + own
    now, before = checkpoint.model_config.size("vocab_size"), stored.size("vocab_size")
    if now != before:
        warn(f"The model has {now} tokens, but its tokenizer is from when it had {before}. {_SAVE_TOKENIZER}", 4)
    return [file for file in files if not is_tokenizers(file)] + own  # the files of two tokenizers must not mix


def _write_json(atomic_write: AtomicWrite, name: str, document: object) -> None:
    with writing(path := atomic_write.folder / name):
        path.write_text(json.dumps(document, indent=2, default=str) + "\n")
