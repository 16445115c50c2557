"""Finding routed experts that no row describes, so that `ep` never leaves them whole in silence."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from shardload.checkpoint.weight import Weight
from shardload.errors import LayoutError
from shardload.families.config import ModelConfig
from shardload.families.names import TOWER_WORDS, Kind, is_activation_scale
from shardload.sharding.blocks import Block
from shardload.sharding.experts import Experts
from shardload.sharding.rules import Declared

_NOT_ROUTED = re.compile(rf"shared?_|router|\.gate\.(w[a-z]+\.)?(weight|bias)$|{TOWER_WORDS}|talker")
_EXPERT = re.compile(r"experts\.|experts?[._]?\d")
_FEED_FORWARD = re.compile(r"expert|moe|mlp|ffn|feed_forward")
_NUMBERED = re.compile(r"\.\d+\..*(\D\d+\.|expert)")


def check_split(blocks: Collection[Block], model: ModelConfig) -> None:
    """Refuse to share out experts if some would stay whole on every rank."""
    weight = next(_left_whole(blocks, model), None)
    if weight is not None:
        raise LayoutError(
            f"{weight.name} {weight.shape} seems to belong to routed experts, but it is not known how the "
            f"{model.type!r} family stores those, so every rank would get all of it. Use ep=1. If it should be "
            "whole, say so in `rules`, with the style 'replicate'."
        )


def _left_whole(blocks: Collection[Block], model: ModelConfig) -> Iterator[Weight]:
    experts = [block for block in blocks if isinstance(block, Experts)]
    others = [weight for block in blocks if not isinstance(block, Experts | Declared) for weight in block.weights]
    routers = {
        weight.role.block: weight for weight in others if weight.role.kind is Kind.ROUTER and len(weight.shape) == 2
    }
    counts = {model.experts, *(block.count for block in experts), *(router.shape[0] for router in routers.values())}
    counts.discard(1)
    served = {(block.weights[0].role.layer, block.weights[0].role.mtp) for block in experts}
    unserved = tuple(name for name, router in routers.items() if (router.role.layer, router.role.mtp) not in served)
    beside_experts = [weight for block in experts for weight in block.for_all]
    for weight in others + beside_experts:
        name, shape = weight.name, weight.shape
        if len(shape) < 2 or weight.role.kind is Kind.ROUTER or _NOT_ROUTED.search(name) or is_activation_scale(name):
            continue
        is_stack = len(shape) > 2 and shape[0] in counts
        is_one_of_many = not experts and (model.experts or 0) > 1 and _NUMBERED.search(name)
        is_routed_to = name.startswith(unserved) and weight.role.kind not in (Kind.ATTENTION, Kind.MIXER)
        if _EXPERT.search(name) or is_routed_to or ((is_stack or is_one_of_many) and _FEED_FORWARD.search(name)):
            yield weight
