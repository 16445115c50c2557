"""Opening whatever is passed as a sync's source as one checkpoint that all ranks know."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from msgspec.structs import replace
from torch import nn

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.computed import ComputedWeight
from shardload.checkpoint.live_state import tensors_of
from shardload.checkpoint.open import Source, open_among
from shardload.checkpoint.tensors import LiveCheckpoint, is_any_in_from_tensors, source_among, tensors_among
from shardload.errors import CheckpointError, LayoutError
from shardload.megatron.sharded import is_megatron
from shardload.ranks.communicator import Communicator, Group, Timeout, together
from shardload.ranks.dtensors import local_tensor, unwrapped, with_local_tensor
from shardload.ranks.local_slices import SlicedState
from shardload.sharding.shard import Shard
from shardload.storage.files import File
from shardload.storage.memory import ScatteredFile, TensorFile
from shardload.sync.borrowing import Loan
from shardload.sync.state_owners import StateOwners

AnySource = Source | nn.Module | Mapping[str, Any] | None


def open_source(comm: Communicator, source: AnySource) -> Checkpoint:
    """Return the same checkpoint on every rank, even if only the trainer's ranks have made it."""
    if is_megatron(source):
        raise LayoutError("A Megatron model needs a Hugging Face config. Pass from_tensors(it, config) as the source.")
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


def connect_for_sync(stack: ExitStack, group: Group, timeout: Timeout, source: AnySource) -> Communicator:
    """Connect a sync's ranks. If some first call `from_tensors` with the group, the others join in that."""
    comm = stack.enter_context(together(group, timeout))
    while is_any_in_from_tensors(comm, is_this_rank=False):
        source_among(comm, *_state_and_config(source))
        stack.close()
        comm = stack.enter_context(together(group, timeout))
    return comm


def borrowed(source: Checkpoint) -> tuple[Checkpoint, Loan]:
    """Return a checkpoint that reads the same values through a loan, and so keeps no tensor's memory alive."""
    if not isinstance(source, LiveCheckpoint):
        return source, Loan("source", dict)
    loan = Loan("source", follow(source))
    aliases = {}
    for name, tensor in source.current().items():
        aliases[name] = with_local_tensor(tensor, loan.alias_of(local_tensor(tensor)))
    computed, files, slices = {}, dict(source.files), source.slices
    for name, weight in source.computed.items():
        base = ComputedWeight.of_slices(slices[name], aliases).base if name in slices else weight.base
        computed[name] = dataclasses.replace(weight, base=base)
    for name, file in source.files.items():
        if name in computed:
            files[name] = _in_place_of(file, computed[name].file(name))
        elif name in slices:
            (local_slice,) = slices[name]
            files[name] = _in_place_of(file, TensorFile(name, local_slice.values(aliases[local_slice.holder])))
    weights = {}
    for name, stored in source.weights.items():
        parts = {key: replace(part, file=files.get(part.file.name, part.file)) for key, part in stored.parts.items()}
        weights[name] = replace(stored, parts=parts)
    held = LiveCheckpoint(
        source.config, files, weights, state=aliases, ranks=source.ranks, slices=slices, computed=computed, places=None
    )
    return held, loan


def follow(source: LiveCheckpoint) -> Callable[[], Mapping[str, Any]]:
    """Return a function that gives the source's tensors as they are then, even if their model has moved."""
    if isinstance(source.state, nn.Module) or (isinstance(source.state, SlicedState) and source.state.follows_model):
        return partial(tensors_of, source.state)
    return StateOwners("source", source.state, tensors_of, may_go=True).current


def _in_place_of(file: File, local: File) -> File:
    if not isinstance(file, ScatteredFile):
        return local
    scattered = copy.copy(file)
    scattered.local = local
    return scattered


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
    return tensors_among(comm, *_state_and_config(source))


def _state_and_config(source: AnySource) -> tuple[Any, Any]:
    if isinstance(source, LiveCheckpoint):
        return source.state, source.config
    if isinstance(source, nn.Module):
        return source, getattr(unwrapped(source), "config", None)
    return source or {}, None
