"""Finding a weight of one checkpoint in another of the same model, whatever its names and its form of experts."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.weight import Weight
from shardload.core.lazy import LazyTensor, lazy
from shardload.errors import CheckpointError
from shardload.families.config import ModelConfig
from shardload.families.names import Kind, WeightRole, canonical, role_of
from shardload.families.table import OUT_IN
from shardload.sharding.experts import Experts, experts_of
from shardload.sharding.stacking import arrange_stacks, separate_stacks

# What must agree between two configs of one model, where both state it. Shapes do not show all of these.
_SETTINGS = """hidden_size num_hidden_layers num_attention_heads num_key_value_heads head_dim vocab_size
    intermediate_size moe_intermediate_size num_experts num_local_experts n_routed_experts num_experts_per_tok n_group
    topk_group norm_topk_prob routed_scaling_factor hidden_act rms_norm_eps rope_theta attention_multiplier
    embedding_multiplier residual_multiplier logits_scaling"""


class Names:
    def __init__(self, checkpoint: Checkpoint, rules: Mapping[str, str] | None) -> None:
        self._checkpoint, self._rules, self._family = checkpoint, rules, checkpoint.model_config.family
        self._stacks: dict[tuple[str, str, str], LazyTensor | None] = {}

    def find(self, name: str, stacking: str | None = None) -> LazyTensor | None:
        """Return the values for a name, or None. `stacking` is how it holds experts, if that may not be as stored."""
        role, weights = role_of(name, self._family), self._checkpoint.weights
        if name in weights and (stacking is None or not is_stack(role)):
            return lazy(weights[name])
        experts = self.experts(role) if _is_projection(role) else None
        if experts is None or not experts.mlps:
            return self._renamed(name) or self._tied(role)
        if role.expert is None and stacking == self.stacking(role) and (found := self._renamed(name)):
            return found
        leaf = f"{role.module}_proj{'_bias' * (role.leaf == 'bias')}"
        key = experts.name, leaf, stacking if role.expert is None and stacking else OUT_IN
        if key not in self._stacks:
            self._stacks[key] = arrange_stacks(separate_stacks(experts), [leaf], key[2]).get(leaf)
        stack = self._stacks[key]
        if stack is None or role.expert is None:
            return stack
        return stack.take(0, range(role.expert, role.expert + 1)).unbind()[0] if role.expert < experts.count else None

    def has_place_for(self, weight: Weight) -> bool:
        if _is_projection(weight.role) and self.experts(weight.role):
            return True
        is_tied = weight.role.kind is Kind.HEAD and self._checkpoint.model_config.ties_head
        return bool(is_tied) or weight.name in self._checkpoint.weights or canonical(weight.name) in self._aliases

    def experts(self, role: WeightRole) -> Experts | None:
        return self._experts.get(role.block) or self._experts.get(canonical(role.block))

    def stacking(self, role: WeightRole) -> str | None:
        """Return how the experts of this role's layer are stored, if they are stacked."""
        experts = self.experts(role)
        return experts.mlps[None].stacking if experts and None in experts.mlps else None

    def _renamed(self, name: str) -> LazyTensor | None:
        return None if (weight := self._aliases.get(canonical(name))) is None else lazy(weight)

    def _tied(self, role: WeightRole) -> LazyTensor | None:
        if role.kind is not Kind.HEAD or not self._checkpoint.model_config.ties_head:
            return None
        weights = (each for each in self._checkpoint.weights.values() if each.role.kind is Kind.EMBEDDING)
        return next((lazy(each) for each in weights if each.role.leaf == role.leaf), None)

    @cached_property
    def _experts(self) -> dict[str, Experts]:
        found = experts_of(self._checkpoint, self._rules)
        return {name: each for each in found for name in (canonical(each.name), each.name)}

    @cached_property
    def _aliases(self) -> dict[str, Weight]:
        weights = self._checkpoint.weights.values()
        return {canonical(x.name): x for x in weights if x.role.expert is None or not _is_projection(x.role)}


def is_stack(role: WeightRole) -> bool:
    return _is_projection(role) and role.expert is None


def _is_projection(role: WeightRole) -> bool:
    return role.kind is Kind.EXPERTS and bool(role.module) and role.leaf in ("weight", "bias")


def check_same_model(source: Mapping[str, Any], destination: Mapping[str, Any]) -> None:
    ours, theirs = (_settings(ModelConfig(each)) for each in (source, destination))
    for key in (key for key in ours if key in theirs and ours[key] != theirs[key]):
        raise CheckpointError(
            f"The source's config has {key}={ours[key]!r}, but the destination's has {theirs[key]!r}. A sync changes "
            "only weights: start the server from the model that is trained."
        )


def _settings(model: ModelConfig) -> dict[str, Any]:
    stated = {"model_type": [each.removesuffix("_text") for each in model.stated("model_type")]}
    stated |= {key: model.stated(key) for key in _SETTINGS.split()}
    stated["rope_theta"] += (each.get("rope_theta") for each in model.stated("rope_parameters"))
    return {key: values[0] for key, values in stated.items() if values and values[0] is not None}
