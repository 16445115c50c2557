"""`from_tensors`: reading a state dict, which may be spread over ranks, as a checkpoint."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import msgspec
import torch
from torch import nn

from shardload.allow import Allow, allowing
from shardload.boxes import Region, Shape, region_shape
from shardload.checkpoint.adapters import base_name, check_plain_lora, without_adapters
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.computed import ComputedWeight
from shardload.checkpoint.find_weights import find_weights
from shardload.checkpoint.state_dicts import by_name_and_rank, config_as_dict, tensors_in
from shardload.checkpoint.weight import Weight
from shardload.checkpoint.weight_table import WeightTable
from shardload.core.torn import check_whole
from shardload.errors import CheckpointError, LayoutError
from shardload.families.config import ModelConfig
from shardload.families.names import Kind, role_of
from shardload.formats.registry import method_of
from shardload.ranks.communicator import Communicator, Group, Timeout, together
from shardload.ranks.dtensors import is_partial, local_region, local_tensor, unwrapped, unwrapped_name
from shardload.storage.files import File
from shardload.storage.header import StoredTensor, dtype_name
from shardload.storage.memory import ScatteredFile, TensorFile
from shardload.storage.writer import bytes_of

_SAMPLED_ELEMENTS = 4096


class _HeldTensor(msgspec.Struct, array_like=True):
    """What one rank holds under one name."""

    dtype: str
    shape: Shape
    sample: int | None
    """A checksum of some of its values, if the rank has all of them."""


State = Mapping[str, Any] | nn.Module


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
        computed: dict[str, ComputedWeight],
        places: object,
    ) -> None:
        super().__init__("the state dict", None, config, {}, files, weights)
        self.state, self.ranks, self.computed = state, ranks, computed
        self.places = places
        """Where the state's tensors were when it was made."""

    def current(self) -> dict[str, torch.Tensor]:
        """Return the tensors that this rank's state has now."""
        return tensors_of(self.state)

    def renewed(self, comm: Communicator) -> "LiveCheckpoint":
        """Return a checkpoint of the state as it is now, even if its tensors have moved. All ranks must call this."""
        comm = comm if self.ranks > 1 else Communicator()
        has_moved = _places_of(self.state, self.current()) != self.places
        if any(comm.gather(has_moved, bool)):
            with allowing(self._allowed):
                return tensors_among(comm, self.state, self.config)
        self.gather_adapters()
        return self

    def stamps(self) -> dict[str, str]:
        """Return a text for each of this rank's tensors, which changes when its values do."""
        return {name: TensorFile(name, local_tensor(tensor), tensor).stamp() for name, tensor in self.current().items()}

    def gather_adapters(self) -> None:
        """Take the adapters' current values. All ranks must call this."""
        for weight in self.computed.values():
            weight.gather_adapters()


def from_tensors(
    state_dict: State, config: Any, *, group: Group = None, timeout: Timeout = None, allow: Allow = ()
) -> Checkpoint:
    """Make tensors in memory a source for `export_checkpoint`, a `WeightSync` or any load. Nothing is copied.

    Args:
        state_dict: Whole tensors or DTensors, under global names. They are read when the checkpoint is. Or a module,
            whose packed experts are then decoded, and whose LoRA adapters are merged, as they are read.
        config: config.json as a dict, or a transformers config. With None, a rank takes that of the others.
        group: If given, all of its ranks must call this, and their names may differ. Pass it to the reads too.
        timeout: How long, in seconds, a slow rank is waited for.
        allow: The names of refusals to lift. Each such refusal gives its own.
    """
    with together(group, timeout) as comm, allowing(allow):
        return tensors_among(comm, state_dict, config)


def tensors_among(comm: Communicator, state: State, config: Any) -> LiveCheckpoint:
    """Do the work of `from_tensors` on ranks that are already connected."""
    model_name = str(getattr(config, "name_or_path", None) or "")
    config = _shared_config(comm, config)
    tensors = tensors_of(state)
    check_whole(tensors)
    files = {name: _file_of(name, tensor) for name, tensor in tensors.items()}
    own = {name: _describe(tensor, files[name].visible) for name, tensor in tensors.items()}
    computed = _computed_weights(state, tensors)
    for name, weight in computed.items():
        files[name] = _placed(name, weight.shape, weight.dtype, weight.region, weight.file(name))
        if not files[name].visible:
            sample = None
        elif name in tensors and not _is_irregular(tensors[name]):
            sample = own[name].sample
        else:
            sample = 0  # no tensor has these values, so the ranks cannot compare them
        own[name] = _HeldTensor(dtype_name(weight.dtype), weight.shape, sample)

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
    places = _places_of(state, tensors)
    checkpoint = LiveCheckpoint(config, files, weights, state=state, ranks=comm.size, computed=computed, places=places)
    checkpoint.model_name = model_name
    checkpoint.gather_adapters()
    return checkpoint


def unread_state(state: State, config: dict[str, Any]) -> LiveCheckpoint:
    """Return a checkpoint with no weights yet, which holds none of the state's memory."""
    return LiveCheckpoint(config, {}, {}, state=state, ranks=0, computed={}, places=None)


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


def tensors_of(state: State) -> dict[str, torch.Tensor]:
    """Return the tensors, under the names that they have without peft and without training wrappers."""
    if isinstance(state, nn.Module):
        base = without_adapters(unwrapped(state))
        state_dict = {}
        for name, tensor in base.model.state_dict(keep_vars=True).items():
            plain_name = base.name_of(name)
            if plain_name is not None:
                state_dict[plain_name] = tensor
        state = state_dict
    return {unwrapped_name(name): tensor for name, tensor in tensors_in(state).items()}


def _is_irregular(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is a stack whose slots repeat experts or are out of order."""
    return bool(getattr(tensor, "irregular", None))


def _places_of(state: State, tensors: Mapping[str, torch.Tensor]) -> object:
    """Return what changes when a tensor is replaced or moved, or an adapter comes or goes."""
    layers = without_adapters(unwrapped(state)).layers if isinstance(state, nn.Module) else {}
    return {name: (local_tensor(tensor).data_ptr(), tensor.shape) for name, tensor in tensors.items()}, layers


def _computed_weights(state: State, tensors: Mapping[str, torch.Tensor]) -> dict[str, ComputedWeight]:
    found = {name: ComputedWeight.of(name, tensor) for name, tensor in tensors.items() if _is_irregular(tensor)}
    if not isinstance(state, nn.Module):
        return found
    base = without_adapters(unwrapped(state))
    for path, module in base.model.named_modules():
        if hasattr(type(module), "decoded_stacks"):
            for key, stack in module.decoded_stacks().items():
                found[base_name(unwrapped_name(f"{path}.{key}"))] = stack
    for name, layers in base.layers.items():
        for layer in layers:
            check_plain_lora(name, layer)
        found[name] = found.get(name) or ComputedWeight.of(name, tensors[name])
        found[name].layers = layers
    return found


def _file_of(name: str, tensor: torch.Tensor) -> File:
    local, region = local_tensor(tensor), local_region(name, tensor)
    if local.is_meta or is_partial(tensor) or type(local) is not torch.Tensor or local.layout != torch.strided:
        raise LayoutError(f"{name} holds no plain values: it is meta, Partial, sparse or a subclass. Materialise it.")
    file = TensorFile(name, local, tensor)
    return _placed(name, tuple(tensor.shape), tensor.dtype, region, file)


def _placed(name: str, shape: Shape, dtype: torch.dtype, region: Region, local: File) -> File:
    is_whole = region_shape(region) == shape or 0 in shape
    return local if is_whole else ScatteredFile(name, shape, dtype, region, local)


def _describe(tensor: torch.Tensor, whole: bool) -> _HeldTensor:
    sample = None
    if whole:
        local = local_tensor(tensor)
        step = 1 + local.numel() // _SAMPLED_ELEMENTS
        picks = torch.arange(0, local.numel(), step, device=local.device)
        sample = zlib.crc32(bytes_of(local[torch.unravel_index(picks, local.shape)] if step > 1 else local))
    return _HeldTensor(dtype_name(tensor.dtype), tuple(tensor.shape), sample)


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
                f"({other.dtype} {other.shape}). A plain tensor counts as a whole weight: pass slices as DTensors."
            )
    dtype = getattr(torch, expected.dtype)
    if own is None:
        nothing = tuple((range(0),) for _ in expected.shape)
        empty = TensorFile(name, torch.empty(0, dtype=dtype, device="cpu"))
        own = ScatteredFile(name, expected.shape, dtype, nothing, empty)
    return StoredTensor(name, dtype, expected.shape, own, 0, own.size)
