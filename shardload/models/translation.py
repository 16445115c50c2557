"""Going from one checkpoint's names to another's, through the tensors of the transformers model that loads both.

Loading gives each of the model's tensors as a view of a checkpoint's weights. Inverted, those views give each weight of
the one checkpoint as a view of the other's. So names go back by the very rules by which they came.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from shardload.boxes import Shape
from shardload.checkpoint.checkpoint import Checkpoint, is_stored
from shardload.checkpoint.weight import Weight
from shardload.core.lazy import LazyTensor, lazy
from shardload.core.rearranging import inverted
from shardload.errors import CheckpointError, ShardloadError
from shardload.families.config import ModelConfig, sections_of
from shardload.families.names import Kind, canonical, is_activation_scale, published_name, roles_of
from shardload.formats.encoding import unquantized
from shardload.models.building import build_on_meta
from shardload.models.entries import entries_of
from shardload.models.matching import Matching
from shardload.sharding.match import Translation, is_restackable
from shardload.storage.files import File
from shardload.storage.header import StoredTensor

_NO_MODEL = (
    "transformers holds some families' weights under other names than their releases have. To translate those, "
    "install accelerate and a transformers that can build this model."
)


class SavedForm(NamedTuple):
    """A model's state as `save_pretrained` would store it."""

    checkpoint: Checkpoint
    """Unless it is the source itself, it has names and shapes but no values."""
    translation: Translation


def translate(source: Checkpoint, like: Checkpoint | None, rules: Mapping[str, str] | None) -> Translation:
    """Return what the source has for the names of `like`, or without one, for those that transformers would save.

    It is empty if their spelling shows that already.
    """
    if like is None:
        return as_saved(source, rules).translation
    if _are_spelt_alike(source, like):
        return Translation()
    model = _model_of(like)
    return Translation(advice=_NO_MODEL) if model is None else _through(model, source, like, rules)


def as_saved(source: Checkpoint, rules: Mapping[str, str] | None) -> SavedForm:
    """Return a source as transformers would save it. Only a model's own state can differ from that."""
    model = model_of_state(source)
    if model is None:
        return SavedForm(source, Translation(advice=_NO_MODEL if _may_be_renamed(source) else ""))
    from transformers.core_model_loading import revert_weight_conversion

    from shardload.models.conversions import Conversions

    names = model.state_dict().keys()
    state = {name: torch.empty(weight.shape, device="meta") for name, weight in source.weights.items() if name in names}
    saved = revert_weight_conversion(model, state) if Conversions(model, names).is_state(source.weights) else state
    if saved.keys() == state.keys() and all(saved[name] is state[name] for name in state):
        return SavedForm(source, Translation())
    family = source.model_config.family
    shapes = {published_name(name, family): tuple(tensor.shape) for name, tensor in saved.items()}
    like = without_values(source.source, source.config, shapes)
    return SavedForm(like, _through(model, source, like, rules))


def model_of_state(source: Checkpoint) -> Any:
    """Return the model whose state a source may be, on the meta device. None if it is not needed, or cannot be had."""
    return _model_of(source) if _may_be_renamed(source) else None


def _may_be_renamed(source: Checkpoint) -> bool:
    """A complete row knows the names that transformers has for a language model, but not those of any tower."""
    config = source.model_config
    is_known = config.known and len(sections_of(source.config)) == 1
    return config.describes_model and not is_known and not is_stored(source)


def without_values(source: str, config: dict[str, Any], shapes: Mapping[str, Shape]) -> Checkpoint:
    """Return a checkpoint whose weights have these names and shapes, and cannot be read."""
    file, dtype = File("", source, 0), torch.float32
    weights = {}
    for name, role in zip(shapes, roles_of(shapes, ModelConfig(config).family), strict=True):
        parts = {"weight": StoredTensor(name, dtype, shapes[name], file, 0, 0)}
        weights[name] = Weight(name, shapes[name], unquantized(dtype), parts, role, signature=hash(shapes[name]))
    return Checkpoint(source, None, config, {}, {}, weights)


def _are_spelt_alike(source: Checkpoint, like: Checkpoint) -> bool:
    # In an unfamiliar family, a model may reorder a weight as it loads it, and keep its name.
    if not (is_stored(source) or source.model_config.known):
        return False
    ours, theirs = _spellings(source), _spellings(like)
    return ours <= theirs or theirs <= ours


def _spellings(checkpoint: Checkpoint) -> set[str]:
    """Return the canonical names. A block stands for its experts, and what either side may lack is left out."""
    names = set()
    for name, weight in checkpoint.weights.items():
        if is_restackable(weight.role):
            names.add(weight.role.block)
        elif not is_activation_scale(name):
            names.add(name)
    return set(map(canonical, names))


def _model_of(checkpoint: Checkpoint) -> Any:
    """Return None if transformers cannot build it. Only the config is used, so no side file is fetched."""
    try:
        return build_on_meta(without_values(checkpoint.source, checkpoint.config, {}), torch.float32)
    except ShardloadError:
        return None


def _through(model: Any, source: Checkpoint, like: Checkpoint, rules: Mapping[str, str] | None) -> Translation:
    entries = entries_of(model)
    ours, theirs = (Matching(checkpoint, entries, model, rules) for checkpoint in (source, like))
    translation, rearranged = Translation(), []
    unfilled: set[str] = set()
    for name, made in theirs.values.items():
        values = ours.values.get(name)
        if not isinstance(made, LazyTensor) or not isinstance(values, LazyTensor):
            unfilled.update(weight.name for weight in made.sources)
            continue
        own, other = values.sources[0], made.sources[0]
        if name in theirs.shared:
            if name not in ours.shared:
                translation.copies[own.name] = ours.values[theirs.shared[name]].sources[0].name
            continue
        if is_restackable(own.role) and other.role.kind is Kind.EXPERTS:
            translation.blocks[other.role.block] = own.role.block
            if is_restackable(other.role):
                continue
        if made.pieces == lazy(other).pieces:  # the source may have resized it
            translation.values[other.name] = values
        elif made.shape == values.shape:
            rearranged.append((made, values))
        else:
            raise CheckpointError(
                f"{other.name} of {like.source} makes {name} {made.shape}, but {own.name} of {source.source} makes it "
                f"{values.shape}. Use a checkpoint of the same model."
            )
    translation.values.update((name, values) for name, values in inverted(rearranged).items() if name not in unfilled)
    return translation
