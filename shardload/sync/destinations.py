"""Turning each kind of destination into wants. Each is first described as a load would fill it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.core.compile import Copy
from shardload.core.destinations import check_sources, writable
from shardload.core.lazy import LazyTensor, lazy, pad
from shardload.core.quantized import QuantizedTensor
from shardload.errors import CheckpointError, LayoutError
from shardload.families.config import ModelConfig
from shardload.families.names import is_activation_scale, role_of
from shardload.families.table import OUT_IN
from shardload.models.accounting import Claims
from shardload.models.building import is_transformers_model
from shardload.models.entries import PackedModule, entries_of
from shardload.models.filling import Filling, check_dtype
from shardload.models.targets import Target, Targets
from shardload.ranks.dtensors import unwrapped
from shardload.ranks.process import default_device
from shardload.sharding.shard import Shard
from shardload.sync.names import Names, check_same_model, is_stack
from shardload.sync.requests import Requests


class SyncDestination:
    """The destination of a rank that only sends. `match` and then `want` are called while the sync is built."""

    def match(self, source: Checkpoint) -> Claims:
        """Return what it takes of the source. Nothing in it changes."""
        return Claims()

    def want(self, wants: Requests) -> None:
        """Add its wants. Tensors on the meta device get their memory."""

    def open_for_writing(self) -> None:
        """Get ready for a run's first write. Every check has passed."""

    def tensors(self) -> Mapping[str, Any]:
        """Return its tensors as they are now."""
        return {}


def destination_for(given: Any) -> SyncDestination:
    if given is None or isinstance(given, SyncDestination):
        return given or SyncDestination()
    if isinstance(given, Shard):
        return _ShardDestination(given)
    if not isinstance(given, nn.Module):
        return _Filled(given if isinstance(given, Mapping | Target) or not isinstance(given, Iterable) else list(given))
    model = unwrapped(given)
    packed = next((each for each in model.modules() if isinstance(each, PackedModule)), None)
    return _Filled(model) if packed is None else _PackedModel(model, packed)


class _Filled(SyncDestination):
    """What `load_into` takes. It is matched with the source itself."""

    def __init__(self, given: Any) -> None:
        self._given = given

    def match(self, source: Checkpoint) -> Claims:
        self._source, self._work = source, _filling(self._given, source, None)
        if is_transformers_model(self._given):
            check_same_model(source.config, self._given.config.to_dict())
        return self._work.claims

    def want(self, wants: Requests) -> None:
        copies = self._work.prepare(default_device())
        check_sources(self._source.files.values(), ((each.tensors, each.src) for each in copies))
        wants.quantize_as(self._source.config, self._source.modelopt_config)
        for dst, src, *_ in copies:
            if isinstance(dst, QuantizedTensor):
                wants.add_quantized(dst, src.pieces[0], lazy(src.sources[0]))
            else:
                wants.add_dense(dst, src)

    def tensors(self) -> Mapping[str, Any]:
        if isinstance(self._given, nn.Module | Mapping):
            return {name: each.tensor for name, each in entries_of(self._given).items()}
        targets = [self._given] if isinstance(self._given, Target) else self._given
        views = ((x.name, x.into.values() if isinstance(x.into, Mapping) else [x.into]) for x in targets)
        return {
            f"{name} (Target {at}.{part})": x for at, (name, each) in enumerate(views) for part, x in enumerate(each)
        }


class Reloaded(SyncDestination):
    """A destination that was loaded from a checkpoint of its own, `like`, whose names and formats it keeps."""

    def __init__(self, config: dict[str, Any], modelopt_config: dict[str, Any], like: Checkpoint | None, rules: Any):
        self._configs, self._model, self._rules = (config, modelopt_config), ModelConfig(config), rules
        self._like = None if like is None else Names(like, rules)
        self._values: dict[str, LazyTensor] = {}

    def match(self, source: Checkpoint) -> Claims:
        check_same_model(source.config, self._configs[0])
        self._source, self._names, self._claims = source, Names(source, self._rules), Claims()
        for name, shape, stacking in self.weights():
            self._match(name, shape, stacking)
        # The other ranks of its layout need not be in the group.
        self._claims.placed = {name for name, each in source.weights.items() if self._has_place_for(each)}
        return self._claims

    def weights(self) -> Iterable[tuple[str, Any, str | None]]:
        """Yield the name of each weight that it holds, its whole shape, and its stacking if that is not as stored."""
        return ()

    def values_of(self, name: str) -> LazyTensor | None:
        """Return the source's values for one of its weights, if there are any."""
        return self._values.get(name)

    def add_copies(self, wants: Requests, copies: Iterable[Copy]) -> None:
        """Want some copies from the weights of `like`."""
        wants.quantize_as(*self._configs)
        for dst, src, *_ in (each for copy in copies for each in copy.one_by_one()):
            is_wanted = False
            for piece in (each for shared in src.pieces for each in shared.one_by_one() if all(each.box)):
                if (values := self._values.get((weight := piece.sources[0]).name)) is None:
                    continue
                if weight.encoding.quantized:
                    is_wanted = wants.add_quantized(dst, piece, values)
                else:
                    wants.add_dense_piece(dst, piece, values, weight.encoding.codes.dtype)
            for piece in (each for each in src.pieces if is_wanted and not each.sources):
                wants.add_padding(dst, piece)
        check_sources(self._source.files.values(), wants.dense_copies)

    def _has_place_for(self, weight: Any) -> bool:
        return self._like is None or self._like.has_place_for(weight)

    def _match(self, name: str, shape: Any, stacking: str | None) -> None:
        role = role_of(name, self._model.family)
        if stacking is None and is_stack(role) and not self._is_plainly_same(name, shape):
            stacking = self._like.stacking(role) if self._like else self._model.family.stacking
            if stacking is None and self._like is None:
                raise LayoutError(f"A snapshot does not say how {name} stacks its experts. Load the checkpoint itself.")
        if (values := self._names.find(name, stacking)) is None:
            is_kept = is_activation_scale(name) or name.endswith(self._model.family.computed)
            self._claims.missing += [] if is_kept else [name]
            return
        if shape is not None and values.shape != shape:
            raise CheckpointError(
                f"{name} is {shape} in the destination's checkpoint, but the source makes it {values.shape}, from "
                f"{values.sources[0].name}. Start the server from the model that is trained."
            )
        self._values[name] = values
        self._claims.read.update(each.name for each in values.sources)

    def _is_plainly_same(self, name: str, shape: Any) -> bool:
        """Return whether the source has this stack under its name, in a shape that leaves no doubt of its axes."""
        weight = self._source.weights.get(name)
        return weight is not None and weight.shape == shape and shape[-1] != shape[-2]


class _ShardDestination(Reloaded):
    def __init__(self, shard: Shard) -> None:
        origin = shard._origin
        super().__init__(origin.config, origin.modelopt_config, origin.checkpoint.value, origin.layout.rules)
        self._shard, self._plan = shard, origin.plan

    def weights(self) -> Iterator[tuple[str, Any, str | None]]:
        if self._plan._options.packed:
            yield from ((name, each.source.shape, None) for name, each in self._plan._packed.items())
            return
        for name in self._plan.regions:
            is_restacked = self._plan._options.stack_experts and is_stack(role_of(name, self._model.family))
            stacking = OUT_IN if is_restacked else None
            own = self._like and self._like.find(name, stacking)
            yield name, own.shape if own else None, stacking

    def want(self, wants: Requests) -> None:
        view = cache(self._view)
        if self._plan._options.packed:
            return self.add_copies(wants, self._packed_copies(view))
        for name, values in self._values.items():
            region = self._plan.regions[name]
            if len(region) != len(values.shape) or any(
                x[-1].stop > n for x, n in zip(region, values.shape, strict=True)
            ):
                raise CheckpointError(f"The destination's {name} is no part of the source's, which is {values.shape}.")
            check_dtype(name, values.sources[0], view(name).dtype)
            wants.add_dense(view(name), values.region(region))
        return check_sources(self._source.files.values(), wants.dense_copies)

    def tensors(self) -> Mapping[str, Any]:
        return self._shard.tensors

    def _packed_copies(self, view: Callable[[str], torch.Tensor]) -> Iterator[Copy]:
        for name, packed in self._plan._packed.items():
            slots: list[Any] = [...]
            if packed.slot is not None:  # an expert may be in several
                experts = self._plan.experts[role_of(name, self._model.family).block]
                slots = [slot for slot, each in enumerate(experts) if each == experts[packed.slot]]
            for slot in slots:
                parts = {part: view(each)[slot] for part, each in packed.names.items()}
                dst = replace(packed.like, parts=parts) if packed.like.encoding.quantized else parts["weight"]
                yield Copy(dst, pad(lazy(packed.source, packed.region), packed.like.shape))

    def _view(self, name: str) -> torch.Tensor:
        view, planned = writable(name, self._shard.tensors.get(name)), self._plan.tensors[name]
        if (view.shape, view.dtype) != (planned.shape, planned.dtype):
            raise LayoutError(
                f"{name} is {tuple(view.shape)} {view.dtype}, but it was loaded as {planned.shape} {planned.dtype}. "
                "Pass a shard whose tensors are as they were loaded."
            )
        return view


class _PackedModel(Reloaded):
    def __init__(self, model: nn.Module, packed: PackedModule) -> None:
        if packed.origin.value is None:
            raise LayoutError("A packed model that was pickled has lost its format. Load it with from_pretrained.")
        like, rules = packed.origin.value
        super().__init__(like.config, like.modelopt_config, like, rules)
        self._module, self._checkpoint, self._work = model, like, _filling(model, like, rules)

    def weights(self) -> Iterator[tuple[str, Any, str | None]]:
        return ((name, self._checkpoint.weights[name].shape, None) for name in sorted(self._work.claims.read))

    def want(self, wants: Requests) -> None:
        self.add_copies(wants, self._work.prepare(default_device()))

    def tensors(self) -> Mapping[str, Any]:
        return {name: each.tensor for name, each in entries_of(self._module).items()}


def _filling(given: Any, checkpoint: Checkpoint, rules: Mapping[str, str] | None) -> Filling | Targets:
    if not isinstance(given, nn.Module | Mapping):
        return Targets(given, checkpoint)
    work = Filling(given, checkpoint, rules)
    for name in work.computed:
        raise LayoutError(
            f"The model computes {name} from whole stored weights, which a sync never gathers. Use load_into."
        )
    return work
