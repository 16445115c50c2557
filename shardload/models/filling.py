"""Filling a module or a state dict. All checks come before the first write."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import combinations
from typing import Any

import torch
from torch import nn

from shardload.allow import refuse
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.equal_weights import WeightPair, same_values
from shardload.checkpoint.weight import Weight
from shardload.core.compile import Copy
from shardload.core.destinations import Write, check_apart, writable
from shardload.core.lazy import LazyTensor
from shardload.errors import CheckpointError, LayoutError, listing, warn
from shardload.families.config import FLOAT_DTYPES
from shardload.models.accounting import Claims
from shardload.models.buffers import recompute_buffers
from shardload.models.building import is_transformers_model
from shardload.models.entries import (
    StateEntry,
    adopt_new_parameters,
    base_model_of,
    entries_of,
    fsdp_modules,
    materialise,
)
from shardload.models.heads import NewHeads
from shardload.models.matching import best_matching
from shardload.models.values import Computed, Value
from shardload.sharding.shard import Unpickled
from shardload.storage.header import dtype_name


def check_dtype(name: str, weight: Weight, dtype: torch.dtype) -> None:
    """Refuse a destination whose dtype cannot hold the weight's values."""
    stored = weight.encoding.codes.dtype
    if weight.encoding.quantized or stored.is_floating_point:
        if dtype not in FLOAT_DTYPES.values():
            raise LayoutError(
                f"{name} is {dtype_name(dtype)}, but {weight.name} is delivered as dense floats, and casting those "
                "would leave any scales beside it stale. Build the model unquantized, in bfloat16, float16 or float32."
            )
    elif dtype not in (stored, torch.int64):
        raise LayoutError(f"{name} is {dtype_name(dtype)}, but {weight.name} is stored as {dtype_name(stored)}.")


class Filling:
    """Matches a module or a state dict with a checkpoint. Nothing in it changes before `prepare` is called."""

    def __init__(
        self,
        destination: nn.Module | Mapping[str, Any],
        checkpoint: Checkpoint,
        rules: Mapping[str, str] | None,
        heads: NewHeads | None = None,
        compare: Callable[[Iterable[WeightPair]], Callable[[Weight, Weight], bool]] = lambda pairs: same_values,
    ) -> None:
        self._checkpoint, self._rules = checkpoint, rules
        self._module = base_model_of(destination) if isinstance(destination, nn.Module) else None
        self._entries = entries_of(destination if self._module is None else self._module)
        matching = best_matching(checkpoint, self._entries, self._module, rules)
        self.claims = Claims(ignores=lambda name: matching.ignores(name) or bool(heads and heads.leaves_out(name)))
        if heads is not None:
            matching.values |= heads.new_values(self._entries, matching.values)
        self._work: list[tuple[list[StateEntry], Value]] = []
        self._recomputed: list[StateEntry] = []
        self._untied: list[str] = []
        # FSDP keeps its own record of which parameters are tied, and would undo any change.
        self._ties_are_fixed = self._module is not None and bool(fsdp_modules(self._module))
        groups = self._tied_groups({} if self._ties_are_fixed else matching.ties)
        self._same_values = compare(pair for group in groups for pair in _stored_copies(group, matching.values))
        for group in groups:
            self._claim(group, matching.values)
        # Names that are tied are one group by now, so whatever still overlaps is a conflict.
        check_apart([Write(group[0].name, group[0].local) for group, _ in self._work])
        self._check_packed_size()

    @property
    def computed(self) -> list[str]:
        """The entries that are no view of the stored weights."""
        return [group[0].name for group, value in self._work if isinstance(value, Computed)]

    def prepare(self, device: torch.device) -> list[Copy]:
        """Allocate the entries that are on the meta device, and return the copies that fill the destination."""
        if self._module is not None:
            recompute_buffers(self._module, self._recomputed, device)
        if on_meta := [group for group, _ in self._work if group[0].local.is_meta and not group[0].packed_in]:
            materialise(on_meta, device)
            if self._module is not None:
                adopt_new_parameters(self._module)
        if stranded := [name for name in self.claims.missing if self._entries[name].local.is_meta]:
            warn(
                f"{self._checkpoint.source} has nothing for {listing(stranded)}, so that stays on the meta device, "
                "where a model computes garbage. Initialise it before you run the model.",
                stacklevel=4,
            )
        if self._untied and is_transformers_model(self._module):
            model: Any = self._module
            model.config.tie_word_embeddings = False  # or saving it would drop the head
            ties = model.all_tied_weights_keys.items()
            model.all_tied_weights_keys = {name: leader for name, leader in ties if name not in self._untied}
        views = ((group[0], value) for group, value in self._work if isinstance(value, LazyTensor))
        copies: list[Copy] = []
        for entry, value in views:
            if entry.packed_in:
                entry.packed_in.origin = Unpickled((self._checkpoint, self._rules))
                copies += entry.packed_in.allocate_packed(entry.key, value, device)
            elif entry.local.numel():
                copies.append(Copy(entry.local, value.region(entry.region)))
        return copies

    def finish(self) -> int:
        """Write the entries that have to be computed, and return the bytes read for them."""
        nbytes = 0
        for (entry, *_), value in self._work:
            if isinstance(value, Computed) and entry.local.numel():
                nbytes += value.write(self._checkpoint, entry.local, entry.region)
            torch.autograd.graph.increment_version(entry.tensor)
        return nbytes

    def _tied_groups(self, ties: Mapping[str, str]) -> list[list[StateEntry]]:
        groups: dict[object, list[StateEntry]] = {}
        for entry in self._entries.values():
            # Building on meta, and sharding, both break ties. Those are restored as they get their memory.
            leader = self._entries.get(ties.get(entry.name, ""), entry)
            rejoin = entry.local.is_meta and leader.local.is_meta and _form_of(entry) == _form_of(leader)
            groups.setdefault((leader if rejoin else entry).identity, []).append(entry)
        return list(groups.values())

    def _claim(self, group: list[StateEntry], values: Mapping[str, Value]) -> None:
        """Choose the value for a group of tied entries. An entry for which another value is stored is untied."""
        matched = [entry for entry in group if entry.name in values]
        if not matched:
            return self._note_unmatched(group)
        for entry in matched:
            self._check(entry, values[entry.name])
        first = values[matched[0].name]
        for entry in matched[1:]:
            value = values[entry.name]
            pairs = list(zip(first.sources, value.sources, strict=False))
            if all(self._same_values(*pair) for pair in pairs):
                self.claims.duplicates.update((copy.name, kept.name) for kept, copy in pairs if copy is not kept)
            else:
                self._untie(entry, matched[0])
                group.remove(entry)
                self._claim([entry], values)
        self._work.append((group, first))
        self.claims.placed.update(weight.name for weight in first.sources)
        region = group[0].region
        if all(map(any, region)):
            read = first.region(region) if isinstance(first, LazyTensor) else first
            self.claims.read.update(weight.name for weight in read.sources)

    def _note_unmatched(self, group: list[StateEntry]) -> None:
        persistent = any(entry.persistent for entry in group)
        on_meta = group[0].local.is_meta
        if not persistent and (not on_meta or is_transformers_model(self._module)):
            self._recomputed += group
        else:
            self.claims.missing += (entry.name for entry in group)

    def _check(self, entry: StateEntry, value: Value) -> None:
        if value.shape != entry.shape:
            raise CheckpointError(
                f"{entry.name} is {entry.shape}, but the checkpoint makes it {value.shape}, from "
                f"{value.sources[0].name}. Build the model from this checkpoint's config; for tensors that are "
                "already slices, pass Targets."
            )
        for weight in value.sources:
            check_dtype(entry.name, weight, entry.local.dtype)
        if entry.packed_in and not isinstance(value, LazyTensor):
            raise LayoutError(
                f"The model computes {entry.name} from the stored weights, so it cannot stay packed. Leave out packed."
            )
        if not entry.local.is_meta:
            writable(entry.name, entry.local)

    def _check_packed_size(self) -> None:
        """Packed experts take the source's format, which is exact. A model that was packed to fit must not grow."""
        before = after = 0
        for (entry, *_), value in self._work:
            if entry.packed_in and entry.key in entry.packed_in.whole_bytes and isinstance(value, LazyTensor):
                before += entry.packed_in.whole_bytes[entry.key]
                after += entry.packed_in.bytes_for(value)
        if after > before:
            error = LayoutError(
                f"The model's packed experts take {before:,} bytes, and in the format of {self._checkpoint.source} "
                f"they would take {after:,}. Nothing was written. To round them to the model's format, call "
                "WeightSync(model, source).run()."
            )
            refuse("larger_experts", error)

    def _untie(self, entry: StateEntry, leader: StateEntry) -> None:
        problem = f"{entry.name} is tied to {leader.name}, but the checkpoint stores different values for them"
        if self._ties_are_fixed or not entry.local.is_meta:
            raise CheckpointError(f"{problem}. Build the model with tie_word_embeddings=False.")
        warn(f"{problem}. Each is loaded as stored, and they are no longer tied.", stacklevel=2)
        self._untied += (entry.name, leader.name)


def _stored_copies(group: list[StateEntry], values: Mapping[str, Value]) -> Iterator[WeightPair]:
    for first, second in combinations((values[member.name] for member in group if member.name in values), 2):
        yield from zip(first.sources, second.sources, strict=False)


def _form_of(entry: StateEntry) -> object:
    """Return a key that is equal for entries that could be one tensor."""
    return type(entry.tensor), entry.shape, entry.region, entry.local.dtype, getattr(entry.tensor, "placements", None)
