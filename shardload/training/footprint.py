"""The memory that `from_pretrained` would hold on each rank, found with no process group and no weights read."""

import copy
import math
from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch

from shardload.boxes import ceil_div, region_shape, share
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.families.names import role_of
from shardload.models.building import build_on_meta
from shardload.sharding.blocks import is_projection
from shardload.sharding.layout import Layout, Position
from shardload.training.expert_cuts import ExpertCuts
from shardload.training.packed_experts import packed_bytes
from shardload.training.parallelism import Parallelism

_CUT_AXES = {"embedding_rowwise": 0, "embedding_colwise": 1, "colwise": -2, "rowwise": -1}
"""The axis that each of transformers' styles cuts, by a part of the style's name."""


def bytes_by_rank(checkpoint: Checkpoint, layout: Layout, dtype: torch.dtype, packed: bool) -> list[int]:
    checkpoint = copy.copy(checkpoint)
    checkpoint.directory = None  # or its side files would be downloaded
    model = build_on_meta(checkpoint, dtype)
    parallelism = Parallelism(model, checkpoint, layout, 0, packed)
    positions = [layout.position(rank) for rank in range(layout.world_size)]
    dense = _dense_bytes(model, parallelism, layout)
    totals = [dense[position.pp, position.tp] for position in positions]
    kinds: dict[Hashable, int] = {}
    sizes: dict[Hashable, int] = {}  # like layers, and ranks with like slots, are worked out once
    for name, experts in parallelism.replaced.items():
        cuts, stages = ExpertCuts(parallelism.modules[name], experts, layout), _stages_of(name, model, layout)
        kind = kinds.setdefault(experts.signature, len(kinds))
        for rank, position in enumerate(positions):
            slots = cuts.placed[position.ep]
            key = (kind, len(slots), len(set(slots)), position.etp)
            if key not in sizes:
                sizes[key] = _experts_bytes(name, cuts, parallelism, layout, position)
            if position.pp in stages:
                totals[rank] += sizes[key]
    return totals


def _dense_bytes(model: Any, parallelism: Parallelism, layout: Layout) -> Counter[tuple[int, int]]:
    """Return the bytes outside shardload's own experts modules, by stage and tensor-parallel rank."""
    dense = Counter[tuple[int, int]]()
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers())
    for stage in range(layout.pp):
        # A tied tensor counts once, under its first name in the stage.
        own = {tensor: name for name, tensor in reversed(tensors) if stage in _stages_of(name, model, layout)}
        for tensor, name in own.items():
            if name.rpartition(".")[0] not in parallelism.replaced:
                for tp in range(layout.tp):
                    dense[stage, tp] += _bytes_of_part(name, tensor, parallelism, layout, tp)
    return dense


def _stages_of(name: str, model: Any, layout: Layout) -> list[int]:
    if layout.pp == 1 or "rotary_emb" in name:
        return list(range(layout.pp))
    if (layer := role_of(f"{name}.weight").layer) is not None:
        return [stage for stage in range(layout.pp) if layer in share(model.config.num_hidden_layers, layout.pp, stage)]
    return [0] if "embed_tokens" in name else [layout.pp - 1]


def _bytes_of_part(name: str, tensor: torch.Tensor, parallelism: Parallelism, layout: Layout, tp: int) -> int:
    module, style = name.rpartition(".")[0], parallelism.tp_plan.get(name, "")
    if parallelism.natively_parallel and module in parallelism.modules:
        return tensor.nbytes // layout.ep
    if heads := style.startswith("unit") and parallelism.repeated_heads.get(module.rpartition(".")[0]):
        return tensor.nbytes // heads
    axis = next((axis for part, axis in _CUT_AXES.items() if part in style), None)
    if axis is None or (axis == -1 and name.endswith("bias")):
        return tensor.nbytes
    size = tensor.shape[max(axis, -tensor.ndim)]
    chunk = ceil_div(size, layout.tp)
    own = range(size)[tp * chunk : (tp + 1) * chunk]
    return tensor.nbytes // size * len(own)


def _experts_bytes(name: str, cuts: ExpertCuts, parallelism: Parallelism, layout: Layout, position: Position) -> int:
    experts, stacks = parallelism.replaced[name], dict(parallelism.modules[name].named_parameters())
    nbytes = 0
    if experts.name in parallelism.packed:
        stacks = {key: stack for key, stack in stacks.items() if key.endswith("bias")}
        for weight, region in experts.shares(layout, position):
            if is_projection(weight) and weight.role.leaf == "weight":
                nbytes += packed_bytes(weight, region)
    for key, stack in stacks.items():
        nbytes += math.prod(region_shape(cuts.region(key, position))) * stack.itemsize
    return nbytes
