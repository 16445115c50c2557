"""A checkpoint with a saved adapter merged into it. Only the rows that are read are computed.

An adapter is saved under the names that the model has in memory. The lazy tensor that would load a parameter says
where each stored weight lies in it, so turned round it takes the tuned parameter back to the stored names.
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from shardload.boxes import Box, Shape, as_region, as_slices, whole
from shardload.checkpoint.adapters import check_plain_lora, without_adapters
from shardload.checkpoint.checkpoint import Checkpoint, resolve_dtype
from shardload.checkpoint.computed import ComputedWeight, MergedFile
from shardload.checkpoint.open import Source
from shardload.checkpoint.tied_heads import untied
from shardload.checkpoint.weight import Weight
from shardload.core.compile import Copy
from shardload.core.lazy import LazyTensor, Piece, lazy
from shardload.core.loader import run_copies
from shardload.core.rearranging import turned_round
from shardload.errors import CheckpointError
from shardload.families.names import Kind, WeightRole, role_of
from shardload.formats.encoding import unquantized
from shardload.models.building import build_on_meta
from shardload.models.entries import entries_of
from shardload.models.matching import Matching
from shardload.models.saved_adapter import BY_HAND, PLAIN_INITIALISATIONS, SavedAdapter, open_adapted
from shardload.ranks.communicator import Communicator
from shardload.storage.directories import Access
from shardload.storage.header import StoredTensor
from shardload.storage.memory import ComputedFile


def open_merged(comm: Communicator, source: Source, access: Access | None = None) -> Checkpoint:
    """Open a source, with its adapter merged if it has one. Every rank must call this."""
    base, adapter = open_adapted(comm, source, access)
    return base if adapter is None else _merged(base, adapter, comm)


def _merged(base: Checkpoint, adapter: SavedAdapter, comm: Communicator) -> Checkpoint:
    location, initialisation = adapter.directory.location, adapter.settings.get("init_lora_weights", True)
    if initialisation not in PLAIN_INITIALISATIONS or adapter.settings.get("layer_replication"):
        raise CheckpointError(f"The adapter in {location} changes its model's own weights or layers. {BY_HAND}")
    model = build_on_meta(base, resolve_dtype(base, None), check=comm.check)
    entries = entries_of(model)
    matching = Matching(base, entries, model, None)
    dtypes = {name: entry.tensor.dtype for name, entry in entries.items()}
    model.register_load_state_dict_pre_hook(_give_memory)
    adapter.attach(model)
    saved, layers = _saved_tensors(model, matching.ties), without_adapters(model).layers

    def parameter(name: str, is_rounded: bool) -> Weight:
        value = matching.values.get(name)
        if not isinstance(value, LazyTensor):
            raise CheckpointError(f"The adapter in {location} tunes {name}, which is not stored as it is. {BY_HAND}")
        tuned = _tuned(name, value, dtypes[name], saved.get(name), layers.get(name, []))
        dtype = tuned.dtype if is_rounded else torch.promote_types(tuned.dtype, torch.float32)
        file = ComputedFile(name, tuned.shape, dtype, partial(tuned.values, dtype=dtype))
        return _weight(file, tuned.shape, dtype, role_of(name))

    weights, config, tuned_names = dict(base.weights), base.config, saved.keys() | layers.keys()
    for head, embedding in matching.ties.items():
        if head in tuned_names or embedding in tuned_names:
            if role_of(head, base.model_config.family).kind is not Kind.HEAD:
                raise CheckpointError(f"The adapter in {location} tunes one of the tied {head} and {embedding}.")
            weights[head], config = parameter(head, is_rounded=True), untied(config)
    pieces: defaultdict[str, list[Piece]] = defaultdict(list)
    for name in sorted(tuned_names - matching.ties.keys()):
        tuned = parameter(name, is_rounded=False)
        for stored, own in turned_round(matching.values[name], lazy(tuned)):  # type: ignore[arg-type]
            pieces[stored.name] += own
    for name, tuned_pieces in pieces.items():
        weights[name] = _overlaid(base.weights[name], tuned_pieces, dtypes[tuned_pieces[0].sources[0].name])

    files = {part.file.name: part.file for weight in weights.values() for part in weight.parts.values()}
    files |= base.files | {adapter.file.name: adapter.file}
    return Checkpoint(
        location,
        base.directory,
        config,
        base.modelopt_config,
        files,
        dict(sorted(weights.items())),
        adapter_directory=adapter.directory,
    )


def _give_memory(model: Any, loaded: Mapping[str, torch.Tensor], *_: object) -> None:
    """Take the tensors that are about to be loaded off the meta device, where their values would be lost."""
    for name in loaded.keys() & model.state_dict().keys():
        path, _dot, key = name.rpartition(".")
        module = model.get_submodule(path)
        holder = module._parameters if key in module._parameters else module._buffers
        empty = torch.empty(holder[key].shape, dtype=loaded[name].dtype, device="cpu")
        holder[key] = torch.nn.Parameter(empty, requires_grad=False)


def _saved_tensors(model: Any, ties: Mapping[str, str]) -> dict[str, torch.Tensor]:
    """Return the base model's tensors that the adapter brought along, which are all that are not on the meta device."""
    base = without_adapters(model)
    saved, copied = {}, set()
    for path, tensor in model.state_dict(keep_vars=True).items():
        name = base.name_of(path)
        if name is not None and not tensor.is_meta:
            saved[name] = tensor.detach()
            if ".modules_to_save." in path:
                copied.add(name)
    # Values that are loaded into a tied weight itself, and not into a copy, are its twin's too.
    for pair in ties.items():
        for name, twin in (pair, reversed(pair)):
            if name in saved and name not in copied:
                saved.setdefault(twin, saved[name])
    return saved


def _tuned(
    name: str, stored: LazyTensor, dtype: torch.dtype, saved: torch.Tensor | None, layers: list[Any]
) -> ComputedWeight:
    """Return one of the model's parameters with its tuning."""

    def untuned(box: Box) -> torch.Tensor:
        return _read(stored, dtype, box) if saved is None else saved[as_slices(box)].to(dtype, copy=True)

    for layer in layers:
        check_plain_lora(name, layer, BY_HAND)
    computed = ComputedWeight(stored.shape, dtype, whole(stored.shape), untuned, layers)
    computed.gather_adapters()
    return computed


def _overlaid(stored: Weight, pieces: list[Piece], dtype: torch.dtype) -> Weight:
    """Return a stored weight, decoded to `dtype`, with some boxes of tuned parameters in place of its own."""
    tuned = LazyTensor(stored.shape, pieces)

    def unrounded(box: Box) -> torch.Tensor:
        result = _read(lazy(stored), dtype, box).to(pieces[0].sources[0].codes.dtype)
        run_copies([Copy(result, tuned.region(as_region(box)))], threads=1)
        return result

    merged = ComputedWeight(stored.shape, dtype, whole(stored.shape), unrounded, is_base_merged=True)
    return _weight(MergedFile(stored.name, merged), stored.shape, dtype, stored.role, stored.signature)


def _read(source: LazyTensor, dtype: torch.dtype, box: Box) -> torch.Tensor:
    part = source.region(as_region(box))
    values = torch.empty(part.shape, dtype=dtype, device="cpu")
    run_copies([Copy(values, part)], threads=1)
    return values


def _weight(file: ComputedFile, shape: Shape, dtype: torch.dtype, role: WeightRole, kind: int = -1) -> Weight:
    """`kind` is the signature of the stored weight. A computed one must not share it."""
    part = StoredTensor(file.name, dtype, shape, file, 0, file.size)
    return Weight(file.name, shape, unquantized(dtype), {"weight": part}, role, signature=-2 - kind)
