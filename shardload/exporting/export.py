"""`export_checkpoint`: writing an export into a folder, from all ranks at once."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import nn

from shardload.allow import Allow, allowing
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.open import Source
from shardload.choices import Rounding
from shardload.core.calls import logged, phase
from shardload.core.progress import Meter, Progress
from shardload.errors import warn
from shardload.exporting.options import AUTO, FILE_BYTES, ExportOptions, GroupSize
from shardload.exporting.plan import ExportPlan
from shardload.exporting.prepared import bytes_in, prepare_export
from shardload.ranks.communicator import Communicator, Group, Timeout
from shardload.ranks.folders import shared_folder
from shardload.storage.publishing import AtomicWrite
from shardload.storage.writer import TensorWriter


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
        progress: As for `load_shard`. A function is told values, not bytes.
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
    export = prepare_export(comm, source, format, options.checked())
    checkpoint, plan, writer = export.checkpoint, export.plan, export.writer
    meter = Meter.among(comm, progress)
    atomic_write = AtomicWrite(destination, overwrite, export.inputs)
    with phase("writing the configs and publishing"), shared_folder(comm, atomic_write) as folder:
        if comm.rank == 0:
            export.write_documents(atomic_write)
        with phase("reading, quantizing and writing"):
            errors, kept = export.write_weights(
                lambda name, tensors: TensorWriter(folder / name, tensors), meter, "Exporting"
            )
        if comm.rank == 0:
            _warn_of_second_rounding(checkpoint, plan, errors)
    return ExportReport(
        source_bytes=sum(weight.stored_bytes for weight in checkpoint.weights.values()),
        bytes_written=bytes_in(plan.outputs),
        files=tuple(writer.files),
        seconds=time.perf_counter() - started,
        errors=dict(sorted(errors.items(), key=lambda item: -item[1])),
        kept=kept,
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
