"""`from_tensors`: reading a state dict, which may be spread over ranks, as a checkpoint."""

import json
import os
import zlib
from collections.abc import Mapping
from typing import Any

import msgspec
import torch

from shardload.allow import Allow, allowing
from shardload.boxes import Region, Shape, region_shape
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.computed import ComputedWeight
from shardload.checkpoint.find_weights import find_weights
from shardload.checkpoint.given_config import config_among
from shardload.checkpoint.live_state import (
    SlicesByName,
    State,
    computed_weights,
    is_plain,
    places_of,
    slices_of,
    tensors_of,
)
from shardload.checkpoint.sizes import check_sizes
from shardload.checkpoint.state_dicts import by_name_and_rank, config_as_dict
from shardload.checkpoint.weight import Weight
from shardload.checkpoint.weight_table import WeightTable
from shardload.core.torn import check_whole
from shardload.errors import CheckpointError, LayoutError
from shardload.families.config import ModelConfig
from shardload.families.names import Kind, role_of
from shardload.formats.registry import method_of, with_quantization
from shardload.megatron.keys import first_megatron_name
from shardload.megatron.live import MegatronModel
from shardload.megatron.sharded import is_megatron
from shardload.ranks.communicator import Communicator, Group, Timeout, together
from shardload.ranks.dtensors import is_partial, local_tensor
from shardload.ranks.local_slices import LocalSlice, SlicedState
from shardload.storage.directories import Access
from shardload.storage.files import File
from shardload.storage.header import StoredTensor, dtype_name
from shardload.storage.memory import ScatteredFile, TensorFile
from shardload.storage.writer import bytes_of

_SAMPLED_ELEMENTS = 4096
_PASS_MEGATRON = "Pass from_tensors(megatron_model, huggingface_config, group=group)"


class _HeldTensor(msgspec.Struct, array_like=True):
    """What one rank holds under one name."""

    dtype: str
    shape: Shape
    sample: int | None
    """A checksum of some of its values, if the rank has all of them."""


class LiveCheckpoint(Checkpoint):
    """A checkpoint of tensors in memory, which `ranks` ranks made together."""

    model_name = ""
    """Where the model was loaded from, if its config is one of transformers' that says so."""

    def __init__(
        self,
        config: dict[str, Any],
        files: dict[str, File],
        weights: WeightTable | dict[str, Weight],
        *,
        state: State,
        ranks: int,
        slices: SlicesByName,
        computed: dict[str, ComputedWeight],
        places: object,
    ) -> None:
        super().__init__("the state dict", None, config, {}, files, weights)
        self.state, self.ranks, self.slices, self.computed = state, ranks, slices, computed
        self.places = places
        """Where the state's tensors were when it was made."""

    def current(self) -> dict[str, torch.Tensor]:
        """Return the tensors that this rank's state has now."""
        return tensors_of(self.state)

    def renewed(self, comm: Communicator) -> "LiveCheckpoint":
        """Return a checkpoint of the state as it is now, even if its tensors have moved. All ranks must call this."""
        comm = comm if self.ranks > 1 else Communicator()
        has_moved = places_of(self.state, self.current()) != self.places
        if any(comm.gather(has_moved, bool)):
            with allowing(self._allowed):
                return tensors_among(comm, self.state, self.config, self.model_name)
        self.gather_adapters()
        return self

    def stamps(self) -> dict[str, str]:
        """Return a text for each of this rank's tensors, which changes when its values do."""
        return {name: TensorFile(name, tensor, local_tensor).stamp() for name, tensor in self.current().items()}

    def gather_adapters(self) -> None:
        """Take the adapters' current values. All ranks must call this."""
        for weight in self.computed.values():
            weight.gather_adapters()


def from_tensors(
    state_dict: Any, config: Any, *, group: Group = None, timeout: Timeout = None, allow: Allow = ()
) -> Checkpoint:
    """Make tensors in memory a source for `export_checkpoint`, a `WeightSync` or any load. Nothing is copied.

    Args:
        state_dict: Whole tensors or DTensors, under global names. They are read when the checkpoint is. Or a module,
            whose packed experts are then decoded, and whose LoRA adapters are merged, as they are read. Or a Megatron
            model, a list of its chunks, or its `sharded_state_dict()`.
        config: config.json as a dict, a transformers config, or a model's folder or Hub id. With None, a rank takes
            that of the others.
        group: If given, all of its ranks must call this, and their names may differ. Pass it to the reads too.
        timeout: How long, in seconds, a slow rank is waited for.
        allow: The names of refusals to lift. Each such refusal gives its own.
    """
    with together(group, timeout) as comm, allowing(allow):
        is_any_in_from_tensors(comm, is_this_rank=True)
        return source_among(comm, state_dict, config)


def is_any_in_from_tensors(comm: Communicator, is_this_rank: bool) -> bool:
    """`from_tensors` and `WeightSync` both begin with this, so that the ranks of a sync can join in the former."""
    return any(comm.gather(is_this_rank, bool, "the start of from_tensors or WeightSync"))


def source_among(comm: Communicator, state: Any, config: Any) -> LiveCheckpoint:
    """Do the work of `from_tensors` on ranks that are already connected."""
    model_name = str(getattr(config, "name_or_path", None) or "")
    if isinstance(config, str | os.PathLike):
        model_name = os.fsdecode(config)
    config, _ = config_among(comm, config, Access())
    if not any(comm.gather(is_megatron(state), bool)):
        return tensors_among(comm, state, config, model_name)
    # The config is often that of the quantized release that training began with.
    config = with_quantization(_shared_config(comm, config), {})
    if is_megatron(state):
        state = MegatronModel(state, ModelConfig(config)).as_source()
    checkpoint = tensors_among(comm, state, config, model_name)
    check_sizes(checkpoint.weights.values(), checkpoint.model_config)
    return checkpoint


def tensors_among(comm: Communicator, state: State, config: Any, model_name: str = "") -> LiveCheckpoint:
    """Return a checkpoint of the states that the ranks hold between them."""
    if is_megatron(state):
        raise CheckpointError(f"A Megatron model has no Hugging Face config. {_PASS_MEGATRON} as the source.")
    model_name = model_name or str(getattr(config, "name_or_path", None) or "")
    config = _shared_config(comm, config)
    tensors = tensors_of(state)
    check_whole(tensors)
    if not isinstance(state, SlicedState):
        _check_plain_state(tensors)
    slices = slices_of(state, tensors)
    computed = computed_weights(state, slices, tensors)
    files, own = {}, {}
    for name in {**slices, **computed}:
        files[name], own[name] = _held(name, slices.get(name), computed.get(name), tensors)

    reports = comm.gather((own, _tied_heads(tensors, config)), tuple[dict[str, _HeldTensor], list[str]])
    seen = by_name_and_rank([held for held, _ in reports])
    tied = {name for _, heads in reports for name in heads}
    stored, owners = {}, {}
    for name in sorted(seen.keys() - tied):
        stored[name] = _stored(name, seen[name], files.get(name))
        owners[name] = [rank for rank, held in seen[name].items() if held.sample is not None]
    if not stored:
        raise CheckpointError("The state dict has no tensors on any rank.")
    family = ModelConfig(config).family
    if tied and any(role_of(name, family).kind in (Kind.HEAD, Kind.EMBEDDING) for name in computed):
        raise LayoutError("The head is tied to the embedding, so an adapter cannot be merged into either. Untie them.")

    weights = find_weights(stored, config, method_of(config, {}), owners, comm)
    files = {name: tensor.file for name, tensor in stored.items()}
    places = places_of(state, tensors)
    checkpoint = LiveCheckpoint(
        config, files, weights, state=state, ranks=comm.size, slices=slices, computed=computed, places=places
    )
    checkpoint.model_name = model_name
    checkpoint.gather_adapters()
    return checkpoint


def unread_state(state: State, config: dict[str, Any]) -> LiveCheckpoint:
    """Return a checkpoint with no weights yet, which holds none of the state's memory."""
    return LiveCheckpoint(config, {}, {}, state=state, ranks=0, slices={}, computed={}, places=None)


def _shared_config(comm: Communicator, given: Any) -> dict[str, Any]:
    """Return the config that all ranks agree on. A rank that was given none takes that of the first that was."""
    has_one = comm.gather(given is not None, bool)
    borrows = given is None and any(has_one)
    config = {} if borrows else config_as_dict(given)
    if not all(has_one):
        first = has_one.index(True)
        texts = comm.gather(json.dumps(config, default=str) if comm.rank == first else "", str)
        if borrows:
            config = json.loads(texts[first])
    comm.agree({"the config": json.loads(json.dumps(config, default=str))}, CheckpointError)
    return config


def _check_plain_state(tensors: Mapping[str, torch.Tensor]) -> None:
    if name := first_megatron_name(tensors):
        raise CheckpointError(f"{name} is Megatron's, whose layers and experts have local numbers. {_PASS_MEGATRON}.")
    for name, tensor in tensors.items():
        local = local_tensor(tensor)
        if local.is_meta or is_partial(tensor) or type(local) is not torch.Tensor or local.layout != torch.strided:
            raise LayoutError(
                f"{name} holds no plain values: it is meta, Partial, sparse or a subclass. Materialise it."
            )


def _held(
    name: str, slices: list[LocalSlice] | None, computed: ComputedWeight | None, tensors: Mapping[str, torch.Tensor]
) -> tuple[File, _HeldTensor]:
    """Return the file of one weight on this rank, and what the other ranks are told of it."""
    plain = None
    if slices and is_plain(slices, tensors):
        plain = TensorFile(name, tensors[slices[0].holder], slices[0].values)
    if computed is not None:
        shape, dtype = computed.shape, computed.dtype
        file = _placed(name, shape, dtype, computed.region, computed.file(name))
    else:
        assert slices
        assert plain is not None
        shape, dtype = slices[0].shape, plain.tensor.dtype
        file = _placed(name, shape, dtype, slices[0].region, plain)
    sample = None
    if file.visible:
        sample = _sample_of(plain.tensor) if plain else 0  # without a tensor, the ranks cannot compare the values
    return file, _HeldTensor(dtype_name(dtype), shape, sample)


def _placed(name: str, shape: Shape, dtype: torch.dtype, region: Region, local: File) -> File:
    is_whole = region_shape(region) == shape or 0 in shape
    return local if is_whole else ScatteredFile(name, shape, dtype, region, local)


def _sample_of(values: torch.Tensor) -> int:
    step = 1 + values.numel() // _SAMPLED_ELEMENTS
    picks = torch.arange(0, values.numel(), step, device=values.device)
    return zlib.crc32(bytes_of(values[torch.unravel_index(picks, values.shape)] if step > 1 else values))


def _tied_heads(tensors: Mapping[str, torch.Tensor], config: dict[str, Any]) -> list[str]:
    """Return the heads to leave out. A tied model's state dict names its embedding twice, and a checkpoint once."""
    model = ModelConfig(config)
    if not model.ties_head:
        return []
    kinds = {name: role_of(name, model.family).kind for name in tensors}
    ends = [name for name, kind in kinds.items() if kind in (Kind.EMBEDDING, Kind.HEAD)]
    memory = {name: _memory_of(tensors[name]) for name in ends}
    embeddings = [memory[name] for name in ends if kinds[name] is Kind.EMBEDDING]
    return [name for name in ends if kinds[name] is Kind.HEAD and memory[name] in embeddings]


def _memory_of(tensor: torch.Tensor) -> object:
    """Return what is equal for tied tensors. A storage is not enough, since one buffer may hold all parameters."""
    local = local_tensor(tensor)
    return local.untyped_storage()._cdata, local.storage_offset(), local.shape, local.stride()


def _stored(name: str, copies: dict[int, _HeldTensor], own: File | None) -> StoredTensor:
    whole = {rank: held for rank, held in copies.items() if held.sample is not None}
    first = min(whole or copies)
    expected = copies[first]
    for rank, other in copies.items():
        if (other.dtype, other.shape) != (expected.dtype, expected.shape) or other.sample not in (
            None,
            expected.sample,
        ):
            raise CheckpointError(
                f"{name} differs between rank {first} ({expected.dtype} {expected.shape}) and rank {rank} "
                f"({other.dtype} {other.shape}). A plain tensor counts as a whole weight: pass slices as DTensors. "
                "Data-parallel copies must be equal."
            )
    dtype = getattr(torch, expected.dtype)
    if own is None:
        nothing = tuple((range(0),) for _ in expected.shape)
        empty = TensorFile(name, torch.empty(0, dtype=dtype, device="cpu"))
        own = ScatteredFile(name, expected.shape, dtype, nothing, empty)
    return StoredTensor(name, dtype, expected.shape, own, 0, own.size)
