"""Filling a live Megatron model. Each of its slices is a view of a parameter, so a load writes straight into those."""

import re
from collections.abc import Callable, Iterable

import torch

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.equal_weights import WeightPair
from shardload.checkpoint.tied_heads import head_tie
from shardload.checkpoint.weight import Weight
from shardload.core.compile import Copy
from shardload.core.destinations import Write, check_apart, writable
from shardload.core.lazy import LazyTensor
from shardload.errors import CheckpointError
from shardload.families.names import TOWER_WORDS, Kind, canonical, role_of, roles_of
from shardload.megatron.live import MegatronModel
from shardload.models.accounting import Claims
from shardload.models.filling import check_dtype
from shardload.ranks.local_slices import LocalSlice
from shardload.sharding.match import Matcher, is_restackable, is_stack

_Compare = Callable[[Iterable[WeightPair]], Callable[[Weight, Weight], bool]]


class MegatronFilling:
    """Matches a Megatron model with a checkpoint. It has the interface of `Filling`. Every rank must create one."""

    def __init__(
        self,
        destination: object,
        checkpoint: Checkpoint,
        compare: _Compare,
        is_alone: bool,
    ) -> None:
        """`is_alone` says that the call has no group, whose other ranks would account for what they hold."""
        self._checkpoint, self._matcher = checkpoint, Matcher(checkpoint, None)
        self._model = model = MegatronModel(destination, checkpoint.model_config)
        self.claims = Claims(ignores=lambda name: re.search(TOWER_WORDS, name) is not None)
        self._copies: list[Copy] = []
        self._paddings: list[torch.Tensor] = []
        self._shifted: list[tuple[torch.Tensor, torch.Tensor, int]] = []
        """Each norm that holds its weight less some number, with the tensor into which that weight is read."""
        writes, values_by_name = [], dict[str, LazyTensor | None]()
        for local_slice in model.slices:
            name = local_slice.name
            into = writable(local_slice.holder, local_slice.values(model.tensors[local_slice.holder]))
            writes.append(Write(name or "the vocabulary's padding", into))
            if not name:
                self._paddings.append(into)
                continue
            if name not in values_by_name:
                values_by_name[name] = self._find(local_slice, into.dtype)
            if (values := values_by_name[name]) is not None:
                self._add(into, values.region(local_slice.region), local_slice.added)
        check_apart(writes)
        if is_alone:
            self._claim_other_ranks_weights(values_by_name)
        self._claim_tied_head(compare)

    def prepare(self, device: torch.device) -> list[Copy]:
        return self._copies

    def finish(self) -> int:
        for padding in self._paddings:
            padding.zero_()
        for into, weight, added in self._shifted:
            into.copy_(weight - added)
        torch.autograd.graph.increment_version(list(self._model.tensors.values()))
        return 0

    def _find(self, local_slice: LocalSlice, dtype: torch.dtype) -> LazyTensor | None:
        name = local_slice.name
        role = role_of(name, self._checkpoint.model_config.family)
        values = self._matcher.find(name, self._model.stacking if is_stack(role) else None, role)
        if values is None:
            self.claims.missing.append(name)
            return None
        if values.shape != local_slice.shape:
            raise CheckpointError(
                f"The Megatron model makes {name} {local_slice.shape}, but {self._checkpoint.source} makes it "
                f"{values.shape}. Build the model with the sizes of this checkpoint's config."
            )
        check_dtype(local_slice.holder, values.sources[0], dtype)
        self.claims.placed.update(weight.name for weight in values.sources)
        return values

    def _add(self, into: torch.Tensor, values: LazyTensor, added: int) -> None:
        if added:
            weight = torch.empty_like(into, dtype=torch.promote_types(into.dtype, torch.float32))
            self._shifted.append((into, weight, added))
            into = weight
        self._copies.append(Copy(into, values))
        self.claims.read.update(weight.name for weight in values.sources)

    def _claim_tied_head(self, compare: _Compare) -> None:
        """A checkpoint may store a tied head, for which Megatron has no key."""
        weights, claims = self._checkpoint.weights, self.claims
        ties = head_tie(self._checkpoint) if self._checkpoint.model_config.ties_head else {}
        pairs = [(weights[head], weights[kept]) for head, kept in ties.items() if head not in claims.placed]
        pairs = [pair for pair in pairs if pair[1].name in claims.placed]
        same_values = compare(pairs)
        claims.duplicates |= {head.name: kept.name for head, kept in pairs if same_values(head, kept)}

    def _claim_other_ranks_weights(self, names: Iterable[str]) -> None:
        """Megatron's keys are global, so a rank knows even without a group that its peers hold the rest."""
        model, claims = self._checkpoint.model_config, self.claims
        blocks = {canonical(role.block) for role in roles_of(names, model.family) if role.expert is not None}
        for name, weight in self._checkpoint.weights.items():
            role = weight.role
            if role.kind in (Kind.EMBEDDING, Kind.HEAD):  # this rank may have only the padding
                is_held = role.kind is Kind.EMBEDDING or not self._model.ties_head
            elif role.expert is not None and is_restackable(role) and canonical(role.block) in blocks:
                is_held = True
            else:
                is_held = not (self._model.is_one_stage or model.reason_to_skip(name, role) or claims.ignores(name))
            if is_held:
                claims.placed.add(name)
