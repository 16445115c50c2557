"""The kinds of destination. Each works out the copies that a load would make into it, and requests their boxes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn

from shardload.boxes import Region, Shape
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.equal_weights import is_visible, same_values
from shardload.checkpoint.weight import Weight
from shardload.core.compile import Copy
from shardload.core.destinations import check_sources, writable
from shardload.core.lazy import lazy, pad
from shardload.core.quantized import QuantizedTensor
from shardload.errors import CheckpointError, LayoutError
from shardload.families.family import OUT_IN
from shardload.families.names import role_of
from shardload.megatron.sharded import is_megatron
from shardload.models.accounting import Claims
from shardload.models.building import is_transformers_model
from shardload.models.entries import PackedModule, entries_of
from shardload.models.filling import Filling, check_dtype
from shardload.models.targets import Target, Targets
from shardload.ranks.dtensors import unwrapped
from shardload.ranks.process import default_device
from shardload.sharding.match import is_stack
from shardload.sharding.plan import contents_of
from shardload.sharding.shard import Shard, origin_of
from shardload.sync.borrowing import Loan
from shardload.sync.destinations import HeldWeight, LoadedDestination, SyncDestination
from shardload.sync.requester import Requester
from shardload.sync.same_model import check_same_model
from shardload.sync.scale_feeders import Feeder, feeders_in_checkpoint, feeders_in_shard
from shardload.sync.state_owners import StateOwners


def destination_for(destination: Any, device: torch.device | None = None) -> SyncDestination:
    """Wrap what a caller has passed. Meta tensors get their memory on `device`, by default this rank's own."""
    if destination is None:
        return SyncDestination()
    if isinstance(destination, SyncDestination):
        return destination
    if is_megatron(destination):
        raise LayoutError("A Megatron model can be a sync's source, but not its destination. Fill it with load_into.")
    if isinstance(destination, Shard):
        return _ShardDestination(destination)
    if isinstance(destination, nn.Module):
        model = unwrapped(destination)
        for module in model.modules():
            if isinstance(module, PackedModule):
                return _PackedModel(model, module, device)
        return _TensorDestination(model, device)
    if isinstance(destination, Iterable) and not isinstance(destination, Mapping | Target):
        destination = list(destination)  # a generator of Targets could be read only once
    return _TensorDestination(destination, device)


@contextmanager
def loan_of(destination: SyncDestination) -> Iterator[Loan]:
    """Yield a loan of a destination's tensors, of which the block makes all of its aliases."""
    if destination.module is not None:
        yield Loan("destination", destination.tensors)
        return
    owners = StateOwners("destination", destination, type(destination).tensors)
    yield (loan := Loan("destination", owners.current))
    owners.names = loan.names


class _TensorDestination(SyncDestination):
    """A module, a state dict or `Target`s. It is matched with the source just as `load_into` would match it."""

    def __init__(self, destination: Any, device: torch.device | None) -> None:
        self._destination, self._device = destination, device
        self.module = destination if isinstance(destination, nn.Module) else None

    def match(self, source: Checkpoint) -> Claims:
        self._source = source
        self._filling = _filling_for(self._destination, source, None)
        if is_transformers_model(self._destination):
            check_same_model(source.config, self._destination.config.to_dict())
        return self._filling.claims

    def add_requests(self, requests: Requester) -> None:
        copies = self._filling.prepare(self._device or default_device())
        del self._filling  # it may have views of the tensors, which must be free to go
        check_sources(self._source.files.values(), ((copy.tensors, copy.src) for copy in copies))
        requests.quantize_as(self._source.config, self._source.modelopt_config)
        for copy in copies:
            if isinstance(copy.dst, QuantizedTensor):
                requests.add_quantized(copy.dst, copy.src.pieces[0], lazy(copy.src.sources[0]))
            else:
                requests.add_dense(copy.dst, copy.src)

    def tensors(self) -> Mapping[str, Any]:
        if isinstance(self._destination, nn.Module | Mapping):
            return _tensors_of(self._destination)
        targets = [self._destination] if isinstance(self._destination, Target) else self._destination
        tensors = {}
        for target_index, target in enumerate(targets):
            parts = target.into.values() if isinstance(target.into, Mapping) else [target.into]
            for part_index, tensor in enumerate(parts):
                tensors[f"{target.name} (Target {target_index}.{part_index})"] = tensor
        return tensors


class _ShardDestination(LoadedDestination):
    def __init__(self, shard: Shard) -> None:
        origin = origin_of(shard)
        super().__init__(origin.config, origin.modelopt_config, origin.checkpoint.value, origin.layout.rules)
        self._shard = shard
        self._plan = origin.plan

    def held_weights(self) -> Iterator[HeldWeight]:
        contents = contents_of(self._plan)
        if contents.options.packed:
            for name, packed in contents.packed.items():
                yield HeldWeight(name, packed.source.shape)
            return
        for name in self._plan.regions:
            is_restacked = contents.options.stack_experts and is_stack(role_of(name, self._model_config.family))
            stacking = OUT_IN if is_restacked else None
            stored = self._origin_names.find(name, stacking) if self._origin_names else None
            yield HeldWeight(name, stored.shape if stored else None, stacking)

    def add_requests(self, requests: Requester) -> None:
        view = cache(self._checked_view)
        if contents_of(self._plan).options.packed:
            self.request_copies(requests, self._packed_copies(view))
            return
        for name, values in self._source_values.items():
            region = self._plan.regions[name]
            if not _is_within(region, values.shape):
                raise CheckpointError(f"The destination's {name} is no part of the source's, which is {values.shape}.")
            check_dtype(name, values.sources[0], view(name).dtype)
            requests.add_dense(view(name), values.region(region))
        check_sources(self._source.files.values(), requests.dense_copies)

    def feeders(self) -> list[Feeder]:
        return feeders_in_shard(self._shard, self._source_names)

    def tensors(self) -> Mapping[str, Any]:
        return self._shard.tensors

    def _packed_copies(self, view: Callable[[str], torch.Tensor]) -> Iterator[Copy]:
        """Yield the copies that loaded a packed shard."""
        for name, packed in contents_of(self._plan).packed.items():
            slots: list[Any] = [...]  # the whole tensor
            if packed.slot is not None:  # an expert may be in several slots of a stack
                experts = self._plan.experts[role_of(name, self._model_config.family).block]
                slots = [slot for slot, expert in enumerate(experts) if expert == experts[packed.slot]]
            for slot in slots:
                parts = {part: view(tensor_name)[slot] for part, tensor_name in packed.names.items()}
                dst = replace(packed.like, parts=parts) if packed.like.encoding.quantized else parts["weight"]
                yield Copy(dst, pad(lazy(packed.source, packed.region), packed.like.shape))

    def _checked_view(self, name: str) -> torch.Tensor:
        view = writable(name, self._shard.tensors.get(name))
        planned = self._plan.tensors[name]
        if view.shape != planned.shape or view.dtype != planned.dtype:
            raise LayoutError(
                f"{name} is {tuple(view.shape)} {view.dtype}, but it was loaded as {planned.shape} {planned.dtype}. "
                "Pass a shard whose tensors are as they were loaded."
            )
        return view


class _PackedModel(LoadedDestination):
    def __init__(self, model: nn.Module, packed: PackedModule, device: torch.device | None) -> None:
        if packed.origin.value is None:
            raise LayoutError("A packed model that was pickled has lost its format. Load it with from_pretrained.")
        origin, rules = packed.origin.value
        super().__init__(origin.config, origin.modelopt_config, origin, rules)
        self.module = self._model = model
        self._device = device
        self._filling = _filling_for(model, origin, rules)

    def held_weights(self) -> Iterator[HeldWeight]:
        for name in sorted(self._filling.claims.read):
            yield HeldWeight(name, self.origin_weights[name].shape)

    def has_own_head(self) -> bool:
        duplicates = self._filling.claims.duplicates
        return super().has_own_head() and not self._names_a_head([*duplicates, *duplicates.values()])

    def add_requests(self, requests: Requester) -> None:
        self.request_copies(requests, self._filling.prepare(self._device or default_device()))

    def feeders(self) -> list[Feeder]:
        assert self._origin is not None
        return feeders_in_checkpoint(self._origin, self._source_names, self.rules)

    def tensors(self) -> Mapping[str, Any]:
        return _tensors_of(self._model)


def _filling_for(destination: Any, checkpoint: Checkpoint, rules: Mapping[str, str] | None) -> Filling | Targets:
    if not isinstance(destination, nn.Module | Mapping):
        return Targets(destination, checkpoint)
    filling = Filling(destination, checkpoint, rules, compare=lambda pairs: _may_be_equal)
    if filling.computed:
        name = next(iter(filling.computed))
        raise LayoutError(
            f"The model computes {name} from whole stored weights, which a sync never gathers. Use load_into."
        )
    return filling


def _may_be_equal(first: Weight, second: Weight) -> bool:
    """Copies of a tied weight that this rank cannot read are compared later, by all ranks."""
    return not (is_visible(first) and is_visible(second)) or same_values(first, second)


def _tensors_of(destination: nn.Module | Mapping[str, Any]) -> dict[str, Any]:
    tensors = {}
    for name, entry in entries_of(destination).items():
        # Packed bytes are given as `data`, since their module takes a new version for the work of FSDP or DDP.
        tensors[name] = getattr(entry.packed_in, entry.key).data if entry.packed_in else entry.tensor
    return tensors


def _is_within(region: Region, shape: Shape) -> bool:
    return len(region) == len(shape) and all(runs[-1].stop <= size for runs, size in zip(region, shape, strict=True))
