"""A source's values under all the names of another checkpoint of the same model. The results are lazy."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.weight import Weight
from shardload.core.lazy import LazyTensor, lazy
from shardload.errors import warn
from shardload.families.names import Kind
from shardload.sharding.match import Matcher, Translation, is_restackable


class Matched(NamedTuple):
    found: dict[str, LazyTensor]
    """The source's values, by the other checkpoint's names. A name that the source lacks is absent."""
    left_over: dict[str, LazyTensor]
    """What else the source has, by its own names."""


def match(source: Checkpoint, like: Checkpoint, rules: Mapping[str, str] | None, translation: Translation) -> Matched:
    """Return the source's values for each name of `like`, with the experts in the form that `like` has.

    The embedding stands for a tied head only if `like` ties its head too.
    """
    ours, theirs = Matcher(source, rules, translation), Matcher(like, rules)
    found: dict[str, LazyTensor] = {}
    left_over: dict[str, LazyTensor] = {}
    for name, weight in like.weights.items():
        stacking = theirs.stacking(weight.role) if ours.needs_stacking(name, weight.shape, weight.role) else None
        values = ours.find(name, stacking, weight.role)
        if values is None:
            continue
        is_tied = weight.role.kind is Kind.HEAD and values.sources[0].role.kind is Kind.EMBEDDING
        if like.model_config.ties_head or not is_tied:
            found[name] = values
        if weight.role.expert == 0 and is_restackable(weight.role):
            left_over |= _further_experts(ours, weight, like.expert_counts[weight.role.block])
    used = {weight.name for values in (*found.values(), *left_over.values()) for weight in values.sources}
    left_over |= {name: lazy(weight) for name, weight in source.weights.items() if name not in used}
    if translation.advice and left_over and len(found) < len(like.weights):
        warn(f"{source.source} and {like.source} have different names. {translation.advice}", stacklevel=2)
    return Matched(found, left_over)


def _further_experts(source: Matcher, first: Weight, count: int) -> dict[str, LazyTensor]:
    """Return one projection of the source's experts beyond `count`, under names like that of the `first` expert's."""
    block = first.role.block
    further = {}
    for expert in itertools.count(count):
        name = first.name.replace(f"{block}.0.", f"{block}.{expert}.")
        if (values := source.find(name)) is None:
            break
        further[name] = values
    return further
