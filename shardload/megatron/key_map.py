"""Where any box of any of Megatron's global tensors lies in Hugging Face's weights.

Keys and global tensors do not depend on the layout, so one map serves folders, live sources and live destinations.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from itertools import product
from typing import NamedTuple

from shardload.boxes import Box, Shape, moved
from shardload.errors import CheckpointError, listing
from shardload.families.config import ModelConfig
from shardload.families.family import OUTPUTS_FIRST
from shardload.megatron.differences import check_config
from shardload.megatron.keys import MegatronKey, parse_key
from shardload.megatron.layers import LayerId, LayerKeys, MegatronLayers
from shardload.megatron.rules import PADDING, KeyRule, RowRun, row_runs
from shardload.megatron.settings import MegatronSettings, centres_norms, check_settings

_MOST_PADDING = 128 * 64
"""Megatron pads the vocabulary to a multiple of 128 rows for each tensor-parallel rank."""
_NEVER_CENTRED_KEY, _NEVER_CENTRED_NAME = "mixer.norm.weight", "linear_attn.norm.weight"


class RowsPlace(NamedTuple):
    """Some rows of one matrix in a box, and their place in the weight `name`. Padding has no name."""

    matrix: tuple[int, ...]
    """It counts layers and experts from the box's corner, as far as the tensor has axes for them."""
    rows: range
    """They count from the box's corner too."""
    name: str
    shape: Shape
    place: Box
    """In a stack of experts, it has one more axis than the rows have."""
    is_transposed: bool
    added: int
    """Hugging Face's values are Megatron's plus this."""


class KeyMap:
    """Creating one refuses keys, shapes and settings that are not those of the config's model.

    `shapes` are the global shapes of some whole layers' keys. `where` is what errors call their owner.
    """

    def __init__(self, where: str, model: ModelConfig, shapes: Mapping[str, Shape], settings: MegatronSettings) -> None:
        self._where, self._model, self._shapes, self._settings = where, model, shapes, settings
        self._keys = {name: parse_key(name) for name in shapes}
        layers = MegatronLayers(model, list(self._keys.values()))
        self.family, self._layer_count = layers.family, layers.count
        # A stage without layers cannot tell whether the others are a `HybridModel`'s, which has twice as many.
        has_layers = any(key.stack == "decoder" for key in self._keys.values())
        check_settings(where, settings, model, layers.count if has_layers else None)
        is_centred = centres_norms(settings)
        self._is_centred = self.family.centres_norms if is_centred is None else is_centred
        self._keys_of, self._row_runs = cache(layers.keys_of), cache(row_runs)
        found: defaultdict[LayerId, set[tuple[str, str]]] = defaultdict(set)
        for name, key in self._keys.items():
            with self._blaming(name):
                for layer in self._layers_in(key, shapes[name]):
                    rule = self._rule(key, layer)
                    self._check_shape(key, rule, shapes[name])
                    found[layer] |= _sections_of(rule, key.label)
        for layer, sections in found.items():
            self._check_whole(layer, sections)

    def check_config(self) -> None:
        """A source calls this, since its config goes on to whoever runs the weights."""
        heights = [self._shapes[name][0] for name, key in self._keys.items() if key.tail.startswith("embedding.")]
        check_config(self._where, self._settings, self._model, max(heights, default=0))

    def places(self, name: str, box: Box) -> Iterator[RowsPlace]:
        """Yield the place of every row in a box of a key's global tensor."""
        key, shape = self._keys[name], self._shapes[name]
        axis = key.stacks_layers + key.stacks_experts
        if len(box) != len(shape) or any(
            run.start < 0 or run.stop > size for run, size in zip(box, shape, strict=True)
        ):
            raise CheckpointError(f"{self._where} has a part of {name} that lies outside its shape, {shape}.")
        rows, columns = box[axis], box[axis + 1 :]
        for matrix in product(*[range(len(indices)) for indices in box[:axis]]):
            layer = _layer_id(key, box[0][matrix[0]] if key.stacks_layers else key.layer)
            expert = box[axis - 1][matrix[-1]] if key.stacks_experts else key.expert
            layer_keys = self._keys_of(layer)
            for run in self._row_runs(layer_keys.rules[key.tail], key.label, shape[axis], self._model):
                own = range(max(rows.start, run.own.start), min(rows.stop, run.own.stop))
                if not own:
                    continue
                weight_shape = (run.height, *shape[axis + 1 :])
                place = (run.rows[own.start - run.own.start : own.stop - run.own.start], *columns)
                is_transposed = False
                if expert is not None and "{expert}" not in run.name:
                    is_transposed = self.family.stacking not in OUTPUTS_FIRST and bool(columns)
                    step = -1 if is_transposed else 1
                    weight_shape = (self._model.experts or 0, *weight_shape[::step])
                    place = (range(expert, expert + 1), *place[::step])
                weight = run.name and _full_name(layer_keys, run.name, expert)
                own = moved(own, -rows.start)
                yield RowsPlace(matrix, own, weight, weight_shape, place, is_transposed, self._added(key, run))

    def are_all_layers(self, corners: Iterable[tuple[str, Shape]]) -> bool:
        """Return whether some pieces, each given by its key and its offsets, have the embedding and every layer."""
        layers, has_embedding = set(), False
        for name, corner in corners:
            key = self._keys[name]
            has_embedding |= key.tail.startswith("embedding.")
            if key.stack == "decoder":
                layers.add(corner[0] if key.stacks_layers else key.layer)
        return has_embedding and len(layers) == self._layer_count

    def _added(self, key: MegatronKey, run: RowRun) -> int:
        if "norm" not in key.tail or key.tail == _NEVER_CENTRED_KEY:
            return 0
        return self._is_centred - (self.family.centres_norms and run.name != _NEVER_CENTRED_NAME)

    def _layers_in(self, key: MegatronKey, shape: Shape) -> list[LayerId]:
        if len(shape) <= key.stacks_layers + key.stacks_experts or (key.stacks_layers and key.stack != "decoder"):
            raise CheckpointError("it lacks an axis for its layers or experts")
        if not key.stacks_layers:
            return [_layer_id(key, key.layer)]
        if shape[0] != self._layer_count:
            raise CheckpointError(f"it has {shape[0]} layers, but the config has {self._layer_count}")
        return [_layer_id(key, layer) for layer in range(shape[0])]

    def _rule(self, key: MegatronKey, layer: LayerId) -> KeyRule:
        rule = self._keys_of(layer).rules.get(key.tail)
        if rule is None or (key.label and all(section.label != key.label for section in rule.order.sections)):
            within = f" in layer {layer.layer}" if key.stacks_layers else ""
            raise CheckpointError(f"shardload knows no such key{within} for this {self._model.type} config")
        return rule

    def _check_shape(self, key: MegatronKey, rule: KeyRule, shape: Shape) -> None:
        axis, experts = key.stacks_layers + key.stacks_experts, self._model.experts or 0
        if key.stacks_experts and shape[axis - 1] != experts:
            raise CheckpointError(f"it has {shape[axis - 1]} experts, but the config has {experts}")
        if key.expert is not None and key.expert >= experts:
            raise CheckpointError(f"the config has only {experts} experts")
        if PADDING in rule.order.sections and shape[0] == 1:
            raise CheckpointError(
                "that is a critic's value head. To fill the rest, leave it out of the sharded state dict, and pass "
                "strict=False"
            )
        runs = self._row_runs(rule, key.label, shape[axis], self._model)
        padding = sum(len(run.own) for run in runs if not run.name)
        if padding >= _MOST_PADDING:
            raise CheckpointError(f"that is {padding:,} rows more than the config's vocab_size, too many for padding")
        if PADDING in rule.order.sections and shape[1:] != (self._model.hidden,):
            raise CheckpointError(f"the config's hidden_size is {self._model.hidden}")

    def _check_whole(self, layer: LayerId, found: set[tuple[str, str]]) -> None:
        if not layer.stack:  # the stages of a pipeline divide these
            return
        layer_keys = self._keys_of(layer)
        expected = set().union(*map(_sections_of, layer_keys.rules.values()))
        if absent := sorted({_full_name(layer_keys, name, 0) for name, _ in expected - found}):
            raise CheckpointError(
                f"{self._where} has no key for {listing(absent, 3)}, which this {self._model.type} config needs. "
                "Pass the config of this model."
            )

    @contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            raise CheckpointError(
                f"{self._where} has {name} {self._shapes[name]}: {error}. Check that the config is this model's. "
                "Modules that Hugging Face's model lacks, such as adapters, must be merged or removed first."
            ) from None


def _layer_id(key: MegatronKey, layer: int | None) -> LayerId:
    return LayerId(key.stack, layer or 0, key.is_inner, key.half)


def _sections_of(rule: KeyRule, label: str = "") -> set[tuple[str, str]]:
    """Return the names and labels of the sections that a key gives."""
    sections = {(name, section.label) for name, order in rule.weights.items() for section in order.sections}
    return {section for section in sections if label in ("", section[1])}


def _full_name(layer_keys: LayerKeys, name: str, expert: int | None) -> str:
    return layer_keys.prefix + name.format(expert=expert, **layer_keys.numbers)
