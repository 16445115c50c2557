"""The kinds of destination. Each works out the copies that a load would make into it, and requests their boxes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import nn

from shardload.boxes import Region, Shape
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.equal_weights import is_visible, same_values
from shardload.checkpoint.tied_heads import first_weight, head_tie
from shardload.checkpoint.weight import Weight
from shardload.core.compile import Copy
from shardload.core.destinations import check_sources, writable
from shardload.core.lazy import LazyTensor, lazy, pad
from shardload.core.quantized import QuantizedTensor
from shardload.errors import CheckpointError, LayoutError
from shardload.families.config import ModelConfig
from shardload.families.family import OUT_IN
from shardload.families.names import Kind, is_activation_scale, role_of, roles_of
from shardload.models.accounting import Claims
from shardload.models.building import is_transformers_model
from shardload.models.entries import PackedModule, entries_of
from shardload.models.filling import Filling, check_dtype
from shardload.models.targets import Target, Targets
from shardload.models.translation import translate
from shardload.quantize.output_weight import single_pieces
from shardload.ranks.dtensors import unwrapped
from shardload.ranks.process import default_device
from shardload.sharding.match import Matcher, Translation, is_stack
from shardload.sharding.plan import contents_of
from shardload.sharding.shard import Shard, origin_of
from shardload.sync.requests import Requests
from shardload.sync.same_model import check_same_model
from shardload.sync.scale_feeders import Feeder, feeders_in_checkpoint, feeders_in_shard


class SyncDestination:
    """What a sync needs of a destination. This base class has no tensors, and serves a rank that only sends.

    Building a sync calls `match` and then `add_requests`. Each run calls `tensors` and then `open_for_writing`.
    """

    is_module = False
    """Its tensors are a module's own, and not detached ones that could stay behind when that moves."""

    def match(self, source: Checkpoint) -> Claims:
        """Return which of the source's weights it takes. Nothing in the destination changes."""
        return Claims()

    def add_requests(self, requests: Requests) -> None:
        """Request the boxes that it holds. Tensors on the meta device get their memory."""

    def feeders(self) -> list[Feeder]:
        """Return the source's weights that feed the static scales of its checkpoint."""
        return []

    def tensors(self) -> Mapping[str, Any]:
        """Return its tensors as they are now."""
        return {}

    def open_for_writing(self) -> None:
        """Get ready for a run's first write. Every check has passed."""


def destination_for(destination: Any, device: torch.device | None = None) -> SyncDestination:
    """Wrap what a caller has passed. Meta tensors get their memory on `device`, by default this rank's own."""
    if destination is None:
        return SyncDestination()
    if isinstance(destination, SyncDestination):
        return destination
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


class _TensorDestination(SyncDestination):
    """A module, a state dict or `Target`s. It is matched with the source just as `load_into` would match it."""

    def __init__(self, destination: Any, device: torch.device | None) -> None:
        self._destination, self.is_module = destination, isinstance(destination, nn.Module)
        self._device = device

    def match(self, source: Checkpoint) -> Claims:
        self._source = source
        self._filling = _filling_for(self._destination, source, None)
        if is_transformers_model(self._destination):
            check_same_model(source.config, self._destination.config.to_dict())
        return self._filling.claims

    def add_requests(self, requests: Requests) -> None:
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


class HeldWeight(NamedTuple):
    """A weight of which a destination holds some part."""

    name: str
    shape: Shape | None
    """The whole weight's, if it is known."""
    stacking: str | None = None
    """How it stacks experts, if that is not as its checkpoint stores them."""


class LoadedDestination(SyncDestination):
    """A destination that was loaded from a checkpoint of its own, `origin`, whose names and formats it keeps.

    `origin` is None if only a snapshot is left of it.
    """

    def __init__(self, config: dict[str, Any], modelopt_config: dict[str, Any], origin: Checkpoint | None, rules: Any):
        self.config = config
        self._modelopt_config = modelopt_config
        self._model_config = ModelConfig(config)
        self.rules = rules
        self._origin = origin
        self.origin_weights = {} if origin is None else origin.weights
        self._origin_names = None if origin is None else Matcher(origin, rules)
        self._source_values: dict[str, LazyTensor] = {}

    def held_weights(self) -> Iterable[HeldWeight]:
        return ()

    def match(self, source: Checkpoint) -> Claims:
        check_same_model(source.config, self.config)
        self._source = source
        return self.match_by(translate(source, self._origin, self.rules))

    def match_by(self, translation: Translation) -> Claims:
        """Do the work of `match`, or do it again with a translation that another rank has made."""
        source = self._source
        self._source_names = Matcher(source, self.rules, translation)
        self._source_values = {}
        claims = Claims(duplicates=dict(translation.copies), advice=translation.advice)
        for held in self.held_weights():
            values = self._find_in_source(held)
            if values is not None:
                self._source_values[held.name] = values
                claims.read.update([weight.name for weight in values.sources])
            elif not is_activation_scale(held.name) and not held.name.endswith(self._model_config.family.computed):
                claims.missing.append(held.name)
        # A weight has a place if any rank of the destination's layout holds it, even one that is not in the group.
        origin = self._origin_names
        claims.placed = set(source.weights) if origin is None else self._source_names.counterparts_in(origin)
        if self._model_config.ties_head and not self.has_own_head():
            claims.duplicates |= head_tie(source)
        return claims

    def has_own_head(self) -> bool:
        """Return whether the head has memory of its own, on any rank of the layout."""
        if self._origin is not None:
            return first_weight(self._origin, Kind.HEAD) is not None
        return self._names_a_head(self._source_values)

    def _names_a_head(self, names: Iterable[str]) -> bool:
        return any(role.kind is Kind.HEAD for role in roles_of(names, self._model_config.family))

    def source_values(self, name: str) -> LazyTensor | None:
        """Return the source's values for one of the destination's weights, if there are any."""
        return self._source_values.get(name)

    def request_copies(self, requests: Requests, copies: Iterable[Copy]) -> None:
        """Request what `copies` took from the weights of `origin`, but with the source's values."""
        requests.quantize_as(self.config, self._modelopt_config)
        for shared in copies:
            for copy in shared.one_by_one():
                self._request_copy(requests, copy.dst, copy.src)
        check_sources(self._source.files.values(), requests.dense_copies)

    def _request_copy(self, requests: Requests, dst: Any, src: LazyTensor) -> None:
        writes_codes = False
        for piece in single_pieces(src):
            if not all(piece.box):
                continue
            weight = piece.sources[0]
            values = self._source_values.get(weight.name)
            if values is None:
                continue
            if weight.encoding.quantized and not all(part.sources for part in values.pieces):
                raise LayoutError(
                    f"{weight.name} is quantized with rows of padding, which the source lacks, so a sync cannot write "
                    "it. Start the server from an export that leaves it unquantized."
                )
            if weight.encoding.quantized:
                writes_codes = requests.add_quantized(dst, piece, values)
            else:
                requests.add_dense_piece(dst, piece, values, weight.encoding.codes.dtype)
        if writes_codes:
            for piece in src.pieces:
                if not piece.sources:
                    requests.add_padding(dst, piece)

    def _find_in_source(self, held: HeldWeight) -> LazyTensor | None:
        values = self._source_names.find(held.name, held.stacking or self._stored_stacking(held))
        if values is not None and held.shape is not None and values.shape != held.shape:
            raise CheckpointError(
                f"{held.name} is {held.shape} in the destination's checkpoint, but the source makes it {values.shape}, "
                f"from {values.sources[0].name}. Start the server from the model that is trained."
            )
        return values

    def _stored_stacking(self, held: HeldWeight) -> str | None:
        """Return how `origin` stacks a weight's experts, or None if the source's weight needs no restacking."""
        role = role_of(held.name, self._model_config.family)
        if not self._source_names.needs_stacking(held.name, held.shape, role):
            return None
        if self._origin_names is not None:
            return self._origin_names.stacking(role)
        stacking = self._model_config.family.stacking
        if stacking is None:
            raise LayoutError(
                f"A snapshot does not say how {held.name} stacks its experts. Load the checkpoint itself."
            )
        return stacking


class _ShardDestination(LoadedDestination):
    def __init__(self, shard: Shard) -> None:
        origin = origin_of(shard)
        super().__init__(origin.config, origin.modelopt_config, origin.checkpoint.value, origin.layout.rules)
        self._shard = shard
        self._plan = origin.plan

    def held_weights(self) -> Iterator[HeldWeight]:
        if contents_of(self._plan).options.packed:
            for name, packed in contents_of(self._plan).packed.items():
                yield HeldWeight(name, packed.source.shape)
            return
        for name in self._plan.regions:
            is_restacked = contents_of(self._plan).options.stack_experts and is_stack(
                role_of(name, self._model_config.family)
            )
            stacking = OUT_IN if is_restacked else None
            stored = self._origin_names.find(name, stacking) if self._origin_names else None
            yield HeldWeight(name, stored.shape if stored else None, stacking)

    def add_requests(self, requests: Requests) -> None:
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
    is_module = True

    def __init__(self, model: nn.Module, packed: PackedModule, device: torch.device | None) -> None:
        if packed.origin.value is None:
            raise LayoutError("A packed model that was pickled has lost its format. Load it with from_pretrained.")
        origin, rules = packed.origin.value
        super().__init__(origin.config, origin.modelopt_config, origin, rules)
        self._model = model
        self._device = device
        self._filling = _filling_for(model, origin, rules)

    def held_weights(self) -> Iterator[HeldWeight]:
        for name in sorted(self._filling.claims.read):
            yield HeldWeight(name, self.origin_weights[name].shape)

    def has_own_head(self) -> bool:
        duplicates = self._filling.claims.duplicates
        return super().has_own_head() and not self._names_a_head([*duplicates, *duplicates.values()])

    def add_requests(self, requests: Requests) -> None:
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
