"""Finding the stored weights that make up each entry of a destination."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from shardload.boxes import Shape
from shardload.checkpoint.checkpoint import Checkpoint, is_stored
from shardload.checkpoint.weight import Weight
from shardload.core.lazy import LazyTensor, lazy
from shardload.errors import CheckpointError, LayoutError
from shardload.families.family import IN_OUT, IN_OUT_INTERLEAVED, OUT_IN
from shardload.families.names import Kind, role_of
from shardload.models.building import build_on_meta, is_transformers_model
from shardload.models.entries import StateEntry
from shardload.models.values import Value
from shardload.sharding.blocks import is_projection
from shardload.sharding.experts import Experts, experts_of
from shardload.sharding.stacking import STACK_NAMES, arrange_stacks, separate_stacks

if TYPE_CHECKING:
    from shardload.models.conversions import Conversions


class Matching:
    """Finds each entry's value, by its stored name or through the conversions of a transformers `model`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        entries: Mapping[str, StateEntry],
        model: nn.Module | None,
        rules: Mapping[str, str] | None,
    ) -> None:
        self._checkpoint, self._entries, self._model = checkpoint, entries, model
        self.values: dict[str, Value] = {}
        self.conversions: Conversions | None = None
        if is_transformers_model(model):
            from shardload.models import conversions

            persistent = (name for name in entries if entries[name].persistent)
            stored = (name for name, weight in checkpoint.weights.items() if not weight.role.expert)
            self.conversions = conversions.Conversions(model, persistent, stored)

        weights = dict(checkpoint.weights)
        for experts in experts_of(checkpoint, rules):
            for name, stack in self._stacks(experts):
                self._add(name, stack)
                for weight in stack.sources:
                    weights.pop(weight.name, None)
        for name, value in self._by_name(weights):
            self._add(name, value)

        self.ties = self._declared_ties()
        """Names that the model or the config ties, each with the name that it follows."""
        self.shared: dict[str, str] = {}
        """The tied names for which nothing is stored, each with the name whose value it takes."""
        for follower, leader in self.ties.items():
            for name, other in ((follower, leader), (leader, follower)):
                if name in entries and name not in self.values and (found := self._value_for(other)):
                    self.values[name], self.shared[name] = found, other

    def ignores(self, stored: str) -> bool:
        return self.conversions is not None and self.conversions.ignores(stored)

    def _add(self, name: str, value: Value) -> None:
        if name in self.values:
            first, second = (rival.sources[0].name for rival in (self.values[name], value))
            raise CheckpointError(f"Both {first} and {second} are stored for {name}. Remove the stale one.")
        if name in self._entries:
            self.values[name] = value

    def _renamed(self, stored: str) -> str:
        return self.conversions.renamed(stored) if self.conversions else stored

    def _by_name(self, weights: Mapping[str, Weight]) -> Iterable[tuple[str, Value]]:
        # A model's own state has been converted once, and some conversions keep a weight's name.
        if self.conversions and (is_stored(self._checkpoint) or not self.conversions.is_state(weights)):
            return self.conversions.values(weights.values())
        entries = self._entries
        return ((name, lazy(weights[name])) for name in weights if name in entries and entries[name].persistent)

    def _stacks(self, experts: Experts) -> list[tuple[str, LazyTensor]]:
        """Return the destination's stacks of experts, unless the stored names already lead to the right tensors."""
        sample = [weight for weight in experts.weights if is_projection(weight) and not weight.role.expert]
        if all(map(self._goes_by_name, sample)):
            return []
        names = {leaf: self._renamed(f"{experts.name}.{leaf}") for leaf in STACK_NAMES}
        names = {leaf: name for leaf, name in names.items() if name in self._entries}
        if not names:
            return []
        path = next(iter(names.values())).rpartition(".")[0]
        module = dict(self._model.named_modules()).get(path) if self._model is not None else None
        module = getattr(module, "get_base_layer", lambda: module)()  # inside peft's wrappers
        wanted = {leaf: self._entries[name].shape for leaf, name in names.items()}
        return [(names[leaf], stack) for leaf, stack in _fitting_stacks(experts, wanted, _stacking_of(module)).items()]

    def _goes_by_name(self, weight: Weight) -> bool:
        entry = self._entries.get(self._renamed(weight.name))
        if self.conversions:
            return entry is not None and not self.conversions.guesses_axes(weight.name)
        return entry is not None and entry.shape == weight.shape

    def _declared_ties(self) -> dict[str, str]:
        if self.conversions:
            return dict(getattr(self._model, "all_tied_weights_keys", None) or {})
        model = self._checkpoint.model_config
        if not model.ties_head:
            return {}
        stored = (weight.name for weight in self._checkpoint.weights.values() if weight.role.kind is Kind.EMBEDDING)
        weights = (name for name in self._entries if name.endswith("weight"))
        heads = [name for name in weights if role_of(name, model.family).kind is Kind.HEAD]
        return dict(zip(heads, stored, strict=False))

    def _value_for(self, name: str) -> Value | None:
        """Return a name's value, even if the destination lacks it: a last pipeline stage has no embedding."""
        stored = self._checkpoint.weights.get(name)
        return self.values.get(name) or (None if stored is None else lazy(stored))


def best_matching(
    checkpoint: Checkpoint, entries: Mapping[str, StateEntry], module: nn.Module | None, rules: Mapping[str, str] | None
) -> Matching:
    """Match the entries. A bare state dict may be a transformers model's, and then needs that model's conversions."""
    plain = Matching(checkpoint, entries, module, rules)
    # In an unfamiliar family, equal names are not enough: a conversion may reorder a weight and keep its name.
    if module is not None or (len(plain.values) == len(entries) and checkpoint.model_config.known):
        return plain
    try:
        model = build_on_meta(checkpoint, torch.float32)
    except CheckpointError:
        return plain
    return Matching(checkpoint, entries, model, rules) if entries.keys() <= model.state_dict().keys() else plain


def _stacking_of(module: Any) -> str | None:
    """Return how an experts module holds its stacks, if it declares that as transformers' modules do."""
    transposed = getattr(module, "is_transposed", None)
    if transposed is None:
        return None
    if not getattr(module, "is_concatenated", True):
        return IN_OUT_INTERLEAVED if transposed else None
    return IN_OUT if transposed else OUT_IN


def _fitting_stacks(experts: Experts, wanted: Mapping[str, Shape], stacking: str | None) -> dict[str, LazyTensor]:
    """Return the `wanted` parameters of an experts module. With no `stacking`, their shapes must show it."""
    separate = separate_stacks(experts)
    if stacking is not None:
        return arrange_stacks(separate, wanted, stacking)
    in_out = IN_OUT_INTERLEAVED if experts.model.family.stacking == IN_OUT_INTERLEAVED else IN_OUT
    plain = arrange_stacks(separate, wanted, OUT_IN)
    transposed = arrange_stacks(separate, wanted, in_out)
    fit_plain = all(stack.shape == wanted[name] for name, stack in plain.items())
    fit_transposed = all(stack.shape == wanted[name] for name, stack in transposed.items())
    if fit_plain and fit_transposed and any(len(stack.shape) == 3 for stack in plain.values()):
        raise LayoutError(
            f"The stacks for {experts.name} are square, {dict(wanted)}, so their shapes do not show whether they "
            "are (experts, out, in). Set `is_transposed` on their module, or pass Targets."
        )
    return transposed if fit_transposed else plain
