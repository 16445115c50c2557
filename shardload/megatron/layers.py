"""Which keys each of Megatron's layers has by a Hugging Face config, and how their names begin there."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from shardload.errors import CheckpointError, listing
from shardload.families.config import MTP_COUNTS, ModelConfig
from shardload.megatron.keys import MegatronKey
from shardload.megatron.rules import size_of
from shardload.megatron.table import MEGATRON_FAMILIES, KeyRules, MegatronFamily

# What the configs of families with one block in a layer call each block.
_BLOCK_TYPES = {
    **dict.fromkeys(("M", "mamba", "linear_attention"), "mixer"),
    **dict.fromkeys(("*", "attention", "full_attention"), "attention"),
    **dict.fromkeys(("-", "mlp"), "mlp"),
    **dict.fromkeys(("E", "moe"), "moe"),
}


class LayerId(NamedTuple):
    """A layer in Megatron's numbering. What is outside all layers counts as one too."""

    stack: str
    layer: int
    is_inner: bool
    half: int | None


class LayerKeys(NamedTuple):
    prefix: str
    rules: KeyRules
    numbers: Mapping[str, int] = MappingProxyType({})
    """What the rules' names leave open, apart from the expert."""


def family_of(model: ModelConfig) -> MegatronFamily:
    if model.type not in MEGATRON_FAMILIES:
        raise CheckpointError(
            f"shardload does not know Megatron's keys for the model_type {model.type!r}. Pass the Hugging Face "
            f"config of one of {listing(MEGATRON_FAMILIES, len(MEGATRON_FAMILIES))}."
        )
    return MEGATRON_FAMILIES[model.type]


class MegatronLayers:
    """The layers of a model of which `keys` are some."""

    def __init__(self, model: ModelConfig, keys: Sequence[MegatronKey]) -> None:
        self._model, self.family = model, family_of(model)
        self._halves = not self.family.has_one_block and _is_hybrid(keys)
        """Hugging Face's layer L is Megatron's 2L and 2L + 1."""
        self._block_types: Sequence[str] = ()
        if self.family.has_one_block:
            stated = model.stated("layers_block_type") or model.stated("hybrid_override_pattern")
            self._block_types = next((types for types in stated if isinstance(types, list | str)), ())
        self._own_count = len(self._block_types) or size_of(model, "num_hidden_layers")
        self.count = self._own_count * (2 if self._halves else 1)

    def keys_of(self, place: LayerId) -> LayerKeys:
        if not place.stack:
            return LayerKeys("", self._present(self.family.outer))
        if place.stack == "mtp":
            return self._of_prediction(place)
        if place.layer >= self.count or place.is_inner:
            raise CheckpointError(f"the config's {self._own_count} layers have no place for it")
        layer, half = divmod(place.layer, 2) if self._halves else (place.layer, None)
        blocks = self._blocks(layer)
        return LayerKeys(f"{self.family.layers}{layer}.", self._present(*_picked(blocks, half)))

    def _of_prediction(self, place: LayerId) -> LayerKeys:
        family = self.family
        if not family.prediction:
            raise CheckpointError(f"{self._model.type} has no multi-token prediction")
        announced = self._model.size(*MTP_COUNTS) or 0
        is_numbered_after = family.prediction_layers is None
        if is_numbered_after and place.layer >= announced:
            raise CheckpointError(f"the config's {MTP_COUNTS[0]} is {announced}, and must be {place.layer + 1} or more")
        per_module = 2 if family.has_one_block else 1
        first = place.layer * per_module + (self._own_count if is_numbered_after else 0)
        if not place.is_inner:
            return LayerKeys("", family.prediction, {"first": first, "last": first + per_module - 1})
        number = first + (place.half or 0) % per_module
        blocks = [family.attention, family.moe if family.has_one_block else self._feed_forward(self._own_count - 1)]
        prefix = family.prediction_layers or family.layers
        return LayerKeys(f"{prefix}{number}.", self._present(*_picked(blocks, place.half)))

    def _blocks(self, layer: int) -> list[KeyRules]:
        family, model = self.family, self._model
        if family.has_one_block:
            block = _BLOCK_TYPES.get(str(self._block_types[layer])) if self._block_types else None
            return [getattr(family, block)] if block else []
        layer_types = next((types for types in model.stated("layer_types") if isinstance(types, list)), [])
        if layer < len(layer_types):
            is_linear = layer_types[layer] == "linear_attention"
        else:
            is_linear = bool((layer + 1) % (model.size("full_attention_interval") or 4))
        return [family.mixer if family.mixer and is_linear else family.attention, self._feed_forward(layer)]

    def _feed_forward(self, layer: int) -> KeyRules:
        model = self._model
        is_dense = (
            not model.experts
            or layer < (model.size("first_k_dense_replace") or 0)
            or layer % (model.size("moe_layer_freq") or 1)
            or (layer + 1) % (model.size("decoder_sparse_step") or 1)
            or any(layer in layers for layers in model.stated("mlp_only_layers") if isinstance(layers, list))
        )
        return self.family.mlp if is_dense or not self.family.moe else self.family.moe

    def _present(self, *blocks: KeyRules) -> KeyRules:
        rules = {tail: rule for block in blocks for tail, rule in block.items()}
        return {tail: rule for tail, rule in rules.items() if rule.only_if is None or rule.only_if.holds(self._model)}


def _picked(blocks: list[KeyRules], half: int | None) -> list[KeyRules]:
    return blocks if half is None else blocks[half : half + 1]


def _is_hybrid(keys: Sequence[MegatronKey]) -> bool:
    """A pipeline stage has whole layers, so its own keys show whether attention and the MLP are separate ones."""
    in_layers = [key for key in keys if key.stack == "decoder"]
    with_mlp = {key.layer for key in in_layers if key.tail.startswith("mlp.")}
    with_attention = {key.layer for key in in_layers if key.tail.startswith("self_attention.")}
    return bool(in_layers) and not any(key.stacks_layers for key in in_layers) and with_mlp.isdisjoint(with_attention)
