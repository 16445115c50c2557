"""Planning an export. Its files then go into a folder, or become a version of a store."""

import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple

from torch import nn

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.completeness import check_complete
from shardload.checkpoint.open import Source, open_among
from shardload.checkpoint.sizes import check_sizes
from shardload.checkpoint.tensors import LiveCheckpoint, tensors_among
from shardload.collector import collector_paused
from shardload.core.calls import phase
from shardload.core.progress import Advance, Meter
from shardload.errors import CheckpointError, LayoutError, listing, masked_source, warn
from shardload.exporting.documents import write_all_but_weights
from shardload.exporting.files import FileOpener
from shardload.exporting.lineage import Lineage, lineage_of
from shardload.exporting.options import ExportOptions
from shardload.exporting.plan import INCOMPLETE, ExportPlan
from shardload.exporting.prediction_layers import with_prediction_layers
from shardload.exporting.preset_names import NAMES, preset_name, suggestion
from shardload.exporting.presets import check_options, plan_preset
from shardload.exporting.reference import plan_like
from shardload.exporting.ties import with_true_ties
from shardload.exporting.write import ExportWriter, Losses
from shardload.families.cuts import Column
from shardload.megatron.sharded import is_megatron
from shardload.models.merging import open_merged
from shardload.models.translation import translate
from shardload.quantize.output import Output
from shardload.ranks.communicator import Communicator
from shardload.ranks.dtensors import unwrapped
from shardload.sharding.match import Matcher
from shardload.storage.files import local_paths
from shardload.storage.header import TensorInfo
from shardload.storage.publishing import AtomicWrite
from shardload.sync.scale_feeders import feeders_in_checkpoint
from shardload.sync.stale_scales import StaleScales


class PreparedExport(NamedTuple):
    comm: Communicator
    checkpoint: Checkpoint
    plan: ExportPlan
    lineage: Lineage
    writer: ExportWriter
    inputs: tuple[str, ...]
    """The local files and folders that it reads."""
    stamps: Mapping[str, str]
    """Those of a live source's tensors, before anything was read."""

    def own_tensors(self) -> dict[str, list[TensorInfo]]:
        """Return the tensors of each file that this rank writes."""
        files = self.writer.own_files.items()
        return {name: [tensor for output in outputs for tensor in output.tensors()] for name, outputs in files}

    def write_documents(self, atomic_write: AtomicWrite) -> None:
        """One rank calls this."""
        for note in self.plan.notes:
            warn(note, stacklevel=4)
        write_all_but_weights(
            atomic_write, self.checkpoint, self.plan, self.lineage, self.writer.files, self.comm.check
        )

    def counting(self, meter: Meter, label: str) -> AbstractContextManager[Advance]:
        """Count the values of this rank's files, and show them as the bytes that those will have."""
        outputs = [output for in_file in self.writer.own_files.values() for output in in_file]
        values = sum(output.elements for output in outputs)
        return meter.counting(values, label, bytes_in(outputs) / max(values, 1))

    def write_weights(self, open_file: FileOpener, meter: Meter, label: str) -> Losses:
        """Every rank must call this."""
        with self.counting(meter, label) as advance:
            losses = self.writer.write(open_file, advance)
        if isinstance(self.checkpoint, LiveCheckpoint):
            _check_unchanged(self.stamps, self.checkpoint.stamps())
        return losses


def prepare_export(
    comm: Communicator, source: Source | nn.Module, format: Source, options: ExportOptions
) -> PreparedExport:
    """Every rank must call this, with options that are checked."""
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
        inputs = local_paths(checkpoint.files.values())
        if like is not None:
            inputs += local_paths(like.files.values())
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
    return PreparedExport(comm, checkpoint, plan, lineage, writer, inputs, stamps)


def bytes_in(outputs: Iterable[Output]) -> int:
    return sum(tensor.nbytes for output in outputs for tensor in output.tensors())


def _open_source(comm: Communicator, source: Source | nn.Module) -> Checkpoint:
    comm.agree({"whether the source is a model": isinstance(source, nn.Module)}, LayoutError)
    if isinstance(source, nn.Module) and hasattr(unwrapped(source), "config"):
        return tensors_among(comm, source, unwrapped(source).config)
    if isinstance(source, nn.Module | Mapping) or is_megatron(source):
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
