"""Opening whatever is passed as a sync's source as one checkpoint that all ranks know."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.open import Source, open_among
from shardload.checkpoint.tensors import LiveCheckpoint, tensors_among
from shardload.errors import CheckpointError, LayoutError
from shardload.ranks.communicator import Communicator
from shardload.sharding.shard import Shard

AnySource = Source | nn.Module | Mapping[str, Any] | None


def open_source(comm: Communicator, source: AnySource) -> Checkpoint:
    """Return the same checkpoint on every rank, even if only the trainer's ranks have made it."""
    if isinstance(source, Mapping) and source:
        raise LayoutError("A state dict needs its config. Pass from_tensors(state_dict, config) as the source.")
    if isinstance(source, Shard):
        raise LayoutError("A Shard can only be a sync's destination, which comes first: WeightSync(shard, trainer).")
    checkpoint = _open(comm, source)
    if any(".lora_" in name or ".base_layer." in name for name in checkpoint.weights):
        raise CheckpointError(
            "The source has peft's names, but a state dict lacks the adapters' scaling. Pass the peft model itself."
        )
    shapes = [(name, weight.shape, weight.format) for name, weight in checkpoint.weights.items()]
    comm.agree({"the source's config": checkpoint.config, "the source's weights": shapes}, CheckpointError)
    return checkpoint


def _open(comm: Communicator, source: AnySource) -> Checkpoint:
    is_stored = source is not None and not isinstance(source, nn.Module | Mapping | LiveCheckpoint)
    spans_group = isinstance(source, LiveCheckpoint) and source.ranks == comm.size
    answers = comm.gather((is_stored, spans_group), tuple[bool, bool])
    stored_by_rank, spans_group_by_rank = zip(*answers, strict=True)
    if any(stored_by_rank) and not all(stored_by_rank):
        raise LayoutError("Some ranks' source is a stored checkpoint, and others' is not. Pass its path on every rank.")
    if all(stored_by_rank) or all(spans_group_by_rank):
        return open_among(comm, source)  # type: ignore[arg-type]
    # Some ranks do not know the tensors yet, so all describe what they hold once more.
    state: Any = {}
    if isinstance(source, LiveCheckpoint):
        state = source.state
    elif source is not None:
        state = source
    return tensors_among(comm, state, getattr(source, "config", None))
