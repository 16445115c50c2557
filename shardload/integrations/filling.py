"""Filling a module or a state dict: every check first, and then the writes."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.weights import Weight
from shardload.core.compile import Copy
from shardload.core.destinations import check_apart, writable
from shardload.core.lazy import LazyTensor
from shardload.errors import CheckpointError, LayoutError
from shardload.families.config import FLOAT_DTYPES
from shardload.integrations.accounting import Claims
from shardload.integrations.matching import Computed, Matching, Recipe, is_transformers_model
from shardload.integrations.slots import Slot, adopt_new_parameters, fsdp_modules, materialise, slots_of, unwrapped
from shardload.integrations.transformers.buffers import recompute_buffers
from shardload.storage.header import dtype_name


def check_dtype(name: str, weight: Weight, dtype: torch.dtype) -> None:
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
    """Creating one changes nothing in the destination."""

    def __init__(
        self, destination: nn.Module | Mapping[str, Any], checkpoint: Checkpoint, rules: Mapping[str, str] | None
    ) -> None:
        self._checkpoint = checkpoint
        self._module = unwrapped(destination) if isinstance(destination, nn.Module) else None
        self._slots = slots_of(destination if self._module is None else self._module)
        matching = _best_matching(checkpoint, self._slots, self._module, rules)
        self.claims = Claims(ignores=matching.ignores)
        self._work: list[tuple[list[Slot], Recipe]] = []
        self._recomputed: list[Slot] = []
        self._untied: list[str] = []
        # FSDP keeps its own record of which parameters are tied, and would undo any change.
        self._ties_are_fixed = self._module is not None and bool(fsdp_modules(self._module))
        for group in self._tied_groups({} if self._ties_are_fixed else matching.ties):
            self._claim(group, matching.recipes)
        # Names that are tied are one group by now, so whatever still overlaps is a conflict.
        check_apart([(group[0].name, group[0].local) for group, _ in self._work], lambda first, second: False)

    def prepare(self, device: torch.device) -> list[Copy]:
        """Materialise what is on the meta device, and say what goes where."""
        if self._module is not None:
            recompute_buffers(self._module, self._recomputed, device)
        if on_meta := [group for group, _ in self._work if group[0].local.is_meta and not group[0].keeper]:
            materialise(on_meta, device)
            if self._module is not None:
                adopt_new_parameters(self._module)
        if self._untied and is_transformers_model(self._module):
            model: Any = self._module
            model.config.tie_word_embeddings = False  # or saving it would drop the head
            model.all_tied_weights_keys = {
                k: v for k, v in model.all_tied_weights_keys.items() if k not in self._untied
            }
        views = ((group[0], recipe) for group, recipe in self._work if isinstance(recipe, LazyTensor))
        copies: list[Copy] = []
        for slot, recipe in views:
            if slot.keeper:
                copies += slot.keeper.keep(slot.key, recipe, device)
            elif slot.local.numel():
                copies.append(Copy(slot.local, recipe.region(slot.region)))
        return copies

    def finish(self) -> int:
        """Write what has to be computed, and return the bytes that took."""
        nbytes = 0
        for (slot, *_), recipe in self._work:
            if isinstance(recipe, Computed) and slot.local.numel():
                nbytes += recipe.write(self._checkpoint, slot.local, slot.region)
            torch.autograd.graph.increment_version(slot.tensor)
        return nbytes

    def _tied_groups(self, ties: Mapping[str, str]) -> list[list[Slot]]:
        groups: dict[object, list[Slot]] = {}
        for slot in self._slots.values():
            # Building on meta, and sharding, both break ties. Those are restored as they get their memory.
            leader = self._slots.get(ties.get(slot.name, ""), slot)
            rejoin = slot.local.is_meta and leader.local.is_meta and _alike(slot, leader)
            groups.setdefault((leader if rejoin else slot).identity, []).append(slot)
        return list(groups.values())

    def _claim(self, group: list[Slot], recipes: Mapping[str, Recipe]) -> None:
        fed = [slot for slot in group if slot.name in recipes]
        if not fed:
            return self._note_unfed(group)
        for slot in fed:
            self._check(slot, recipes[slot.name])
        first = recipes[fed[0].name]
        for slot in fed[1:]:
            recipe = recipes[slot.name]
            pairs = list(zip(first.sources, recipe.sources, strict=False))
            if all(self._checkpoint._same_values(*pair) for pair in pairs):
                self.claims.duplicates.update((copy.name, kept.name) for kept, copy in pairs if copy is not kept)
            else:
                self._untie(slot, fed[0])
                group.remove(slot)
                self._claim([slot], recipes)
        self._work.append((group, first))
        self.claims.placed.update(weight.name for weight in first.sources)
        if all(map(any, region := group[0].region)):
            read = first.region(region) if isinstance(first, LazyTensor) else first
            self.claims.read.update(weight.name for weight in read.sources)

    def _note_unfed(self, group: list[Slot]) -> None:
        persistent, on_meta = any(slot.persistent for slot in group), group[0].local.is_meta
        if on_meta and not persistent and is_transformers_model(self._module):
            self._recomputed += group
        elif on_meta or persistent:
            self.claims.missing += (slot.name for slot in group)

    def _check(self, slot: Slot, recipe: Recipe) -> None:
        if recipe.shape != slot.shape:
            raise CheckpointError(
                f"{slot.name} is {slot.shape}, but the checkpoint makes it {recipe.shape}, from "
                f"{recipe.sources[0].name}. Build the model from this checkpoint's config; for tensors that are "
                "already slices, pass Targets."
            )
        for weight in recipe.sources:
            check_dtype(slot.name, weight, slot.local.dtype)
        if slot.keeper and not isinstance(recipe, LazyTensor):
            raise LayoutError(
                f"The model computes {slot.name} from the stored weights, so it cannot stay packed. Leave out packed."
            )
        if not slot.local.is_meta:
            writable(slot.name, slot.local)

    def _untie(self, slot: Slot, leader: Slot) -> None:
        problem = f"{slot.name} is tied to {leader.name}, but the checkpoint stores different values for them"
        if self._ties_are_fixed or not slot.local.is_meta:
            raise CheckpointError(f"{problem}. Build the model with tie_word_embeddings=False.")
        warnings.warn(f"{problem}. Each is loaded as stored, and they are no longer tied.", stacklevel=2)
        self._untied += (slot.name, leader.name)


def _alike(first: Slot, second: Slot) -> bool:
    facts = [
        (type(each.tensor), each.shape, each.region, each.local.dtype, getattr(each.tensor, "placements", None))
        for each in (first, second)
    ]
    return facts[0] == facts[1]


def _best_matching(
    checkpoint: Checkpoint, slots: Mapping[str, Slot], module: nn.Module | None, rules: Mapping[str, str] | None
) -> Matching:
    """A bare state dict may be a transformers model's, and is then matched by that model's conversions."""
    plain = Matching(checkpoint, slots, module, rules)
    # In an unfamiliar family, equal names are not enough: a conversion may reorder a weight and keep its name.
    if module is not None or (len(plain.recipes) == len(slots) and checkpoint.model_config.known):
        return plain
    from shardload.integrations.transformers.building import build_on_meta

    try:
        model = build_on_meta(checkpoint, torch.float32, trust_remote_code=False)
    except CheckpointError:
        return plain
    return Matching(checkpoint, slots, model, rules) if slots.keys() <= model.state_dict().keys() else plain
