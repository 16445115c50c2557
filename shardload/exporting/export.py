"""`export_checkpoint`: planning an export, and writing it from all ranks at once."""

import json
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from shardload.allow import Allow, allowing
from shardload.checkpoint.checkpoint import Checkpoint, adapter_directory_of
from shardload.checkpoint.completeness import check_complete
from shardload.checkpoint.open import Source, open_among
from shardload.checkpoint.sizes import check_sizes
from shardload.checkpoint.tensors import LiveCheckpoint
from shardload.core.calls import logged, phase, waiting
from shardload.core.loader import Loader
from shardload.core.memory import collector_paused
from shardload.core.progress import Progress
from shardload.errors import CheckpointError, LayoutError, as_count, as_flag, listing, masked_source, warn
from shardload.exporting.plan import INCOMPLETE, ExportPlan, files_by_rank
from shardload.exporting.presets import NAMES, plan_preset, preset_named
from shardload.exporting.reference import plan_like
from shardload.exporting.side_files import files_to_copy, usual_files
from shardload.exporting.ties import with_true_ties
from shardload.exporting.write import write_files
from shardload.families.cuts import Column
from shardload.models.merging import open_merged
from shardload.quantize.output import Output
from shardload.ranks.communicator import Communicator, Group, Timeout
from shardload.ranks.folders import shared_folder
from shardload.sharding.layout import Layout
from shardload.storage.directories import copy_file
from shardload.storage.files import local_paths
from shardload.storage.folder import CONFIG
from shardload.storage.publishing import AtomicWrite
from shardload.storage.writer import writing

FILE_BYTES = 5_000_000_000


class ExportOptions(NamedTuple):
    group_size: int | None
    symmetric: bool
    include: Sequence[str]
    ignore: Sequence[str]
    rules: Mapping[str, str] | None
    max_file_bytes: int
    search_scales: bool = False

    def checked(self) -> "ExportOptions":
        """Return the same options as plain Python values. Raise for one of the wrong type."""
        if self.symmetric is None:
            raise LayoutError("`symmetric` must be True or False, not None.")
        return ExportOptions(
            None if self.group_size is None else as_count("group_size", self.group_size, least=-1),
            as_flag("symmetric", self.symmetric),
            _globs("include", self.include),
            _globs("ignore", self.ignore),
            None if isinstance(self.rules, Sequence) and not self.rules else Layout(rules=self.rules).rules,
            as_count("max_file_bytes", self.max_file_bytes),
            as_flag("search_scales", self.search_scales),
        )


@dataclass(frozen=True)
class ExportReport:
    """What an export wrote. Every rank gets the same report."""

    source_bytes: int
    bytes_written: int
    files: tuple[str, ...] = field(repr=False)
    seconds: float
    errors: Mapping[str, float] = field(repr=False)
    """For each quantized weight, the norm of its change over its own norm. The worst come first."""


def export_checkpoint(
    source: Source,
    destination: str | os.PathLike[str],
    format: Source,
    *,
    group: Group = None,
    group_size: int | None = 128,
    symmetric: bool = True,
    include: Sequence[str] = (),
    ignore: Sequence[str] = (),
    rules: Mapping[str, str] | None = None,
    max_file_bytes: int = FILE_BYTES,
    overwrite: bool = False,
    timeout: Timeout = None,
    search_scales: bool = False,
    progress: Progress = False,
    allow: Allow = (),
) -> ExportReport:
    """Write a checkpoint in another format, in bounded memory. The export appears only when it is complete.

    Args:
        source: Anything that `open_checkpoint` takes or returns, `from_tensors(...)`, or a peft adapter's folder.
        destination: A folder on a file system that all ranks share.
        format: "bf16", "fp8_pc_pt", "fp8_dynamic", "fp8_block", "nvfp4", "mxfp4", "mxfp8", "w2a16" to "w8a16", or a
            checkpoint to be like.
        group: If given, all of its ranks must call this, and each writes a share.
        group_size: For the integer formats; -1 gives each row one scale.
        symmetric: For the integer formats; False adds zero points.
        include: Globs of further modules to quantize, such as "lm_head".
        ignore: Globs of modules to leave unquantized. They beat `include`.
        rules: As a `Layout`'s, to declare how an unfamiliar family stacks its experts.
        max_file_bytes: The most tensor bytes in one file, unless a single weight has more.
        overwrite: Replace the checkpoint in a destination that is not empty. Its other files stay.
        timeout: How long, in seconds, a slow rank is waited for.
        search_scales: Try many scales for each group, and keep the one with the least error. It needs no data.
        progress: As for `load_shard`. It counts values, not bytes.
        allow: The names of refusals to lift. Each such refusal gives its own.
    """
    with logged("export_checkpoint", source) as call, call.together(group, timeout) as comm, allowing(allow):
        options = ExportOptions(group_size, symmetric, include, ignore, rules, max_file_bytes, search_scales)
        report = export_among(comm, source, destination, format, options, overwrite, progress)
        call.outcome = f"the ranks wrote {report.bytes_written:,} bytes to {destination}"
        return report


def export_among(
    comm: Communicator,
    source: Source,
    destination: str | os.PathLike[str],
    format: Source,
    options: ExportOptions,
    overwrite: bool,
    progress: Progress,
) -> ExportReport:
    """Do the work of `export_checkpoint` on ranks that are already connected."""
    started = time.perf_counter()
    options = options.checked()
    if not isinstance(format, str | os.PathLike | Checkpoint):
        raise LayoutError(f"`format` must be one of {NAMES}, or a checkpoint to be like, not {format!r}.")
    checkpoint = with_true_ties(comm, open_merged(comm, source))
    stamps = checkpoint.stamps() if isinstance(checkpoint, LiveCheckpoint) else {}
    with phase("planning"), collector_paused():
        plan, like = _plan_export(comm, checkpoint, format, options)
        shares = files_by_rank(plan.outputs, comm.size, options.max_file_bytes, plan.stem)
    own = shares[comm.rank]
    files = {name: outputs for share in shares for name, outputs in share.items()}
    inputs = local_paths([*checkpoint.files.values(), *(like.files.values() if like else ())])
    comm.agree({"the format or its options": [plan.documents, options]}, LayoutError)
    like_files = {f"like {name}": file for name, file in like.files.items()} if like and like is not checkpoint else {}
    loader = Loader(comm, checkpoint.files | like_files, progress=progress)
    atomic_write = AtomicWrite(destination, overwrite, inputs)
    with phase("writing the configs and publishing"), shared_folder(comm, atomic_write) as folder:
        nbytes = sum(tensor.nbytes for output in plan.outputs for tensor in output.tensors())
        if comm.rank == 0:
            _warn(checkpoint, plan)
            _copy_side_files(comm, atomic_write.folder, checkpoint, plan)
            _write_documents(atomic_write, plan, files, nbytes)
        elements = sum(output.elements for outputs in own.values() for output in outputs)
        counting = loader.meter.counting(elements, "Exporting", in_bytes=False)
        with phase("reading, quantizing and writing"), counting as advance, torch.inference_mode():
            errors = write_files(loader, folder, own, options.search_scales, advance)
        if isinstance(checkpoint, LiveCheckpoint):
            _check_unchanged(stamps, checkpoint.stamps())
        with waiting(comm):
            errors = {
                name: error for of_rank in comm.gather(errors, dict[str, float]) for name, error in of_rank.items()
            }
    worst_first = dict(sorted(errors.items(), key=lambda item: -item[1]))
    source_bytes = sum(weight.stored_bytes for weight in checkpoint.weights.values())
    return ExportReport(source_bytes, nbytes, tuple(files), time.perf_counter() - started, worst_first)


def _plan_export(
    comm: Communicator, checkpoint: Checkpoint, format: Source, options: ExportOptions
) -> tuple[ExportPlan, Checkpoint | None]:
    preset = preset_named(format, options.group_size, options.symmetric)
    comm.agree({"the format": preset is None}, LayoutError)
    if (options.include or options.ignore) and not (preset and preset.parts):
        raise LayoutError(
            f"{masked_source(str(format))} settles which modules are quantized. Leave out `include` and `ignore`."
        )
    weights, model = checkpoint.weights.values(), checkpoint.model_config
    check_complete(weights, model, advice=INCOMPLETE)
    check_sizes(weights, model)
    _refuse_turned_conv1d(checkpoint)
    if preset is not None:
        return plan_preset(checkpoint, preset, options.include, options.ignore, options.rules), None
    if isinstance(format, str) and "/" not in format and not any(comm.gather(os.path.lexists(format), bool)):
        # A mistyped format must not become some model on the Hub.
        raise CheckpointError(f"The format is none of {NAMES}, nor a checkpoint to be like: {format} does not exist.")
    try:
        like = open_among(comm, format)
    except CheckpointError as error:
        raise type(error)(f"The format is none of {NAMES}, nor a checkpoint to be like: {error}") from None
    return plan_like(checkpoint, like, options.rules), like


def _refuse_turned_conv1d(checkpoint: Checkpoint) -> None:
    """Quantizers make Linear layers of GPT-2's Conv1D modules, and an export would not turn their weights back."""
    for weight in checkpoint.weights.values():
        cut, shape = weight.role.cut, weight.shape
        is_conv1d = isinstance(cut, Column) and cut.axis == 1 and len(cut.sections) > 1 and len(shape) == 2
        if is_conv1d and weight.encoding.quantized and shape[0] > shape[1]:
            raise CheckpointError(
                f"{weight.name} is {shape}, as its quantizer turned it, but the model holds it as {shape[::-1]}. "
                "Export from the unquantized model."
            )


def _check_unchanged(before: Mapping[str, str], after: Mapping[str, str]) -> None:
    if changed := [name for name in before if before[name] != after.get(name)]:
        raise LayoutError(
            f"{listing(changed, 3)} changed during the export, which would hold a mix of two steps. Nothing is "
            "exported. Pause the training until the export returns, or export a copy of the tensors."
        )


def _warn(checkpoint: Checkpoint, plan: ExportPlan) -> None:
    quantized = (output for output in plan.outputs if output.encoding.quantized and output.reference is None)
    again = sum(any(weight.encoding.quantized for weight in output.source.sources) for output in quantized)
    if again:
        warn(
            f"{again} weights of {checkpoint.source} are already quantized, and requantizing adds a second error to "
            "the first. Export from the unquantized model if you have it.",
            stacklevel=4,
        )
    for note in plan.notes:
        warn(note, stacklevel=4)


def _copy_side_files(comm: Communicator, folder: Path, checkpoint: Checkpoint, plan: ExportPlan) -> None:
    """An adapter's own tokenizer and chat template replace those of its model."""
    config, adapter = plan.documents.get(CONFIG, {}), adapter_directory_of(checkpoint)
    files = files_to_copy(plan.side_files, config, comm.check) if plan.side_files else []
    if adapter is not None:
        files += usual_files(adapter, config, comm.check)
    for file in files:
        copy_file(file, folder, comm.check)


def _write_documents(
    atomic_write: AtomicWrite, plan: ExportPlan, files: Mapping[str, list[Output]], nbytes: int
) -> None:
    """Write the configs and any index."""

    def write_json(name: str, document: object) -> None:
        with writing(path := atomic_write.folder / name):
            path.write_text(json.dumps(document, indent=2, default=str) + "\n")

    for name, document in plan.documents.items():
        write_json(name, document)
    # Without an index, a safetensors file of the user's would be taken for part of the export.
    staying = {path.name for path in atomic_write.destination.glob("*.safetensors*")} - atomic_write.check(files)
    if len(files) > 1 or staying:
        index = {
            tensor.name: name for name, outputs in files.items() for output in outputs for tensor in output.tensors()
        }
        write_json(f"{plan.stem}.safetensors.index.json", {"metadata": {"total_size": nbytes}, "weight_map": index})


def _globs(name: str, given: object) -> list[str]:
    if given is None:
        return []
    patterns = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise LayoutError(f"`{name}` takes globs of module names, such as '*.q_proj', not {pattern!r}.")
    return sorted(map(str, patterns))
