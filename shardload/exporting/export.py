"""`export_checkpoint`: planning an export, and writing it from all ranks at once."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import nn

from shardload.allow import Allow, allowing
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.completeness import check_complete
from shardload.checkpoint.open import Source, open_among
from shardload.checkpoint.sizes import check_sizes
from shardload.checkpoint.tensors import LiveCheckpoint, tensors_among
from shardload.collector import collector_paused
from shardload.core.calls import logged, phase
from shardload.core.progress import Meter, Progress
from shardload.errors import CheckpointError, LayoutError, listing, masked_source, warn
from shardload.exporting.documents import write_all_but_weights
from shardload.exporting.lineage import lineage_of
from shardload.exporting.options import AUTO, ExportOptions, GroupSize
from shardload.exporting.plan import INCOMPLETE, ExportPlan
from shardload.exporting.prediction_layers import with_prediction_layers
from shardload.exporting.preset_names import NAMES, preset_name, suggestion
from shardload.exporting.presets import check_options, plan_preset
from shardload.exporting.reference import plan_like
from shardload.exporting.ties import with_true_ties
from shardload.exporting.write import ExportWriter
from shardload.families.cuts import Column
from shardload.models.merging import open_merged
from shardload.models.translation import translate
from shardload.quantize.encoder import Rounding
from shardload.ranks.communicator import Communicator, Group, Timeout
from shardload.ranks.dtensors import unwrapped
from shardload.ranks.folders import shared_folder
from shardload.sharding.match import Matcher
from shardload.storage.files import local_paths
from shardload.storage.publishing import AtomicWrite
from shardload.sync.scale_feeders import feeders_in_checkpoint
from shardload.sync.stale_scales import StaleScales

FILE_BYTES = 5_000_000_000


@dataclass(frozen=True)
class ExportReport:
    """What an export wrote. Every rank gets the same report."""

    source_bytes: int
    bytes_written: int
    files: tuple[str, ...] = field(repr=False)
    seconds: float
    errors: Mapping[str, float] = field(repr=False)
    """For each quantized weight, the norm of its change over its own norm. The worst come first."""
    kept: float | None = None
    """The share of the source's change from the reference that the export has. It is None if there is no change."""


def export_checkpoint(
    source: Source | nn.Module,
    destination: str | os.PathLike[str],
    format: Source,
    *,
    group: Group = None,
    group_size: GroupSize = AUTO,
    symmetric: bool = True,
    include: Sequence[str] = (),
    ignore: Sequence[str] = (),
    rules: Mapping[str, str] | None = None,
    max_file_bytes: int = FILE_BYTES,
    overwrite: bool = False,
    timeout: Timeout = None,
    search_scales: bool | None = None,
    rounding: Rounding = "dithered",
    progress: Progress = False,
    allow: Allow = (),
) -> ExportReport:
    """Write a checkpoint in another format, in bounded memory. The export appears only when it is complete.

    Args:
        source: Anything that `open_checkpoint` takes or returns, a transformers or peft model, `from_tensors(...)`,
            or a peft adapter's folder.
        destination: A folder that all ranks share. Their paths to it may differ.
        format: "bf16", "fp8_pc_pt", "fp8_dynamic", "fp8_block", "nvfp4", "mxfp4", "mxfp8", "w2a16" to "w8a16", or a
            checkpoint to be like.
        group: If given, all of its ranks must call this, and each writes a share.
        group_size: For the integer formats; -1 gives each row one scale. By default 128, or the largest of 64, 32
            and 16 that fits if that does not.
        symmetric: For the integer formats; False adds zero points.
        include: Globs of further modules to quantize, such as "lm_head".
        ignore: Globs of modules to leave unquantized. They beat `include`.
        rules: As a `Layout`'s, to declare how an unfamiliar family stacks its experts.
        max_file_bytes: The most tensor bytes in one file, unless a single weight has more.
        overwrite: Replace the checkpoint in a destination that is not empty. Its other files stay.
        timeout: How long, in seconds, a slow rank is waited for.
        search_scales: Try many scales for each group, and keep the one with the least error. It needs no data. By
            default "w2a16" to "w4a16" do.
        rounding: Like a checkpoint, "dithered" keeps a tuning that "nearest" would round away.
        progress: As for `load_shard`. It counts values, not bytes.
        allow: The names of refusals to lift. Each such refusal gives its own.
    """
    with logged("export_checkpoint", source) as call, call.together(group, timeout) as comm, allowing(allow):
        options = ExportOptions(group_size, symmetric, include, ignore, rules, max_file_bytes, search_scales, rounding)
        report = export_among(comm, source, destination, format, options, overwrite, progress)
        call.outcome = f"the ranks wrote {report.bytes_written:,} bytes to {destination}"
        return report


def export_among(
    comm: Communicator,
    source: Source | nn.Module,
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
    preset = preset_name(format)
    comm.agree({"the format": preset is None}, LayoutError)
    check_options(preset, masked_source(str(format)), options)
    checkpoint = _open_source(comm, source)
    stamps = checkpoint.stamps() if isinstance(checkpoint, LiveCheckpoint) else {}
    with phase("planning"), collector_paused():
        lineage = lineage_of(comm, checkpoint)
        checkpoint = with_true_ties(comm, lineage.applied_to(checkpoint))
        _check_source(checkpoint)
        like = None if preset else _open_reference(comm, format)
        # The folder that a model was loaded from is no input, since the export may replace it.
        inputs = local_paths([*checkpoint.files.values(), *(like.files.values() if like else ())])
        checkpoint = with_prediction_layers(comm, checkpoint, like, lineage)
        if like is None:
            assert preset is not None
            plan = plan_preset(checkpoint, preset, options)
        else:
            translation = translate(checkpoint, like, options.rules)
            plan = plan_like(checkpoint, like, options.rules, translation)
        comm.agree({"the format or its options": [plan.documents, options]}, LayoutError)
        writer = ExportWriter(comm, checkpoint, plan, (like or checkpoint).model_config.family, options)
    if like is not None:
        with phase("checking the static scales"):
            feeders = feeders_in_checkpoint(like, Matcher(checkpoint, options.rules, translation), options.rules)
            if refusal := StaleScales(comm, checkpoint, feeders, checkpoint.weights).refusal():
                raise refusal
    meter = Meter(comm, progress, first_draws=comm.gather(progress is True, bool)[0])
    atomic_write = AtomicWrite(destination, overwrite, inputs)
    with phase("writing the configs and publishing"), shared_folder(comm, atomic_write) as folder:
        if comm.rank == 0:
            for note in plan.notes:
                warn(note, stacklevel=3)
            write_all_but_weights(atomic_write, checkpoint, plan, lineage, writer.files, comm.check)
        with phase("reading, quantizing and writing"):
            errors, kept = writer.write(folder, meter)
        if isinstance(checkpoint, LiveCheckpoint):
            _check_unchanged(stamps, checkpoint.stamps())
        if comm.rank == 0:
            _warn_of_second_rounding(checkpoint, plan, errors)
    worst_first = dict(sorted(errors.items(), key=lambda item: -item[1]))
    nbytes = sum(tensor.nbytes for output in plan.outputs for tensor in output.tensors())
    source_bytes = sum(weight.stored_bytes for weight in checkpoint.weights.values())
    return ExportReport(source_bytes, nbytes, tuple(writer.files), time.perf_counter() - started, worst_first, kept)


def _open_source(comm: Communicator, source: Source | nn.Module) -> Checkpoint:
    comm.agree({"whether the source is a model": isinstance(source, nn.Module)}, LayoutError)
    if isinstance(source, nn.Module) and hasattr(unwrapped(source), "config"):
        return tensors_among(comm, source, unwrapped(source).config)
    if isinstance(source, nn.Module | Mapping):
        raise CheckpointError(f"A {type(source).__name__} has no config. Pass from_tensors(it, config) as the source.")
    return open_merged(comm, source)


def _open_reference(comm: Communicator, format: Source) -> Checkpoint:
    refusal = f"The format is none of {NAMES}, nor a checkpoint to be like:"
    if isinstance(format, str) and "/" not in format and not any(comm.gather(os.path.lexists(format), bool)):
        # A mistyped format must not become some model on the Hub.
        raise CheckpointError(f"{refusal} {format} does not exist.{suggestion(format)}")
    try:
        return open_among(comm, format)
    except CheckpointError as error:
        raise type(error)(f"{refusal} {error}") from None


def _check_source(checkpoint: Checkpoint) -> None:
    weights, model = checkpoint.weights.values(), checkpoint.model_config
    check_complete(weights, model, advice=INCOMPLETE)
    check_sizes(weights, model)
    _refuse_turned_conv1d(checkpoint)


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


def _warn_of_second_rounding(checkpoint: Checkpoint, plan: ExportPlan, errors: Mapping[str, float]) -> None:
    changed = (output for output in plan.outputs if errors.get(output.name) and output.reference is None)
    again = sum(any(weight.encoding.quantized for weight in output.source.sources) for output in changed)
    if again:
        warn(
            f"{again} weights of {checkpoint.source} are already quantized, and requantizing adds a second error to "
            "the first. Export from the unquantized model if you have it, or to a format that holds their codes: one "
            "with as many bits, no larger `group_size`, and zero points if they have them.",
            stacklevel=4,
        )
