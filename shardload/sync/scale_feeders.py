"""Which weights of a calibrated checkpoint set the sizes of the activations that its static scales were made for."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import NamedTuple

import torch

from shardload.boxes import as_region, as_slices, region_shape
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.core.compile import Copy
from shardload.core.lazy import LazyTensor
from shardload.core.loader import run_copies
from shardload.core.tiles import bounded_tiles
from shardload.errors import CheckpointError
from shardload.families.config import ModelConfig
from shardload.families.family import OUT_IN, OUTPUTS_FIRST
from shardload.families.names import Kind, WeightRole, is_activation_scale, roles_of
from shardload.sharding.match import Matcher, is_stack
from shardload.sharding.plan import contents_of
from shardload.sharding.shard import Shard, origin_of
from shardload.storage.fetching import read_ranges

TILE_ELEMENTS = 1 << 21
_LAYER = re.compile(r".*?\.\d+\.")
_NORM = re.compile(r"(norm\w*|\bln_?\w*)\.(weight|bias)$")
_BEFORE_ATTENTION = re.compile(r"\.(input_\w*norm|(pre_)?att(entio)?n_\w*norm|ln_?1|norm1)\.")
_BEFORE_MLP = re.compile(r"\.(post_attention_\w*norm|(pre_)?(ffn|feedforward|mlp)_\w*norm\w*|ln_?2|norm2)\.")
_QUERIES = re.compile(r"\.(indexer\..*|(q|q_[ab])_\w+|wq(_\w+)?)\.\w+$")
_KEYS = re.compile(r"\.(k_\w+|wk)\.\w+$")
_OF_INPUTS = re.compile(r"(input(_global)?|activation)_(scale|zero_point)$|qscale_act$")
_OF_QUERIES = re.compile(r"[._](q_scale|q_proj\.output_scale)$")
_ATTENDING = (Kind.ATTENTION, Kind.MIXER)
_MLPS = (Kind.MLP, Kind.SHARED_EXPERT, Kind.EXPERTS)
_NORMS_ADD_ONE = re.compile(r"gemma[23]?(_text)?$|^(qwen3_5|qwen3_next|qwen4|minimax_m3|step3p|muse_|nemotron$)")
"""The families whose norms multiply by one more than their weights."""
_Roles = Mapping[str, WeightRole]


class Feeder(NamedTuple):
    """A norm, a bias, or a matrix or stack with its inputs on the last axis."""

    key: str
    """It is equal on ranks that have the same one."""
    scale: str
    """The name of a static scale that it feeds."""
    values: LazyTensor
    """The source's."""
    old_squares: Callable[[], torch.Tensor]
    """Reads the reference's, and returns their `mean_squares`."""
    input_axis: int | None
    offset: float
    """What the model adds to each value."""
    is_bias: bool


def mean_squares(values: torch.Tensor, input_axis: int | None, offset: float) -> torch.Tensor:
    """Return the mean square of each output's weights, on their device. Any input axis is kept, with one element."""
    if input_axis is None:
        return (values.float() + offset).square()
    norms: torch.Tensor = torch.linalg.vector_norm(values, dim=input_axis, keepdim=True)
    # On a GPU, dividing by a Python number multiplies by its inverse, which gives other bits.
    return norms.float().square() / norms.new_full((), values.shape[input_axis], dtype=torch.float32)


def feeders_in_checkpoint(
    reference: Checkpoint, in_source: Matcher, rules: Mapping[str, str] | None, used: Collection[str] | None = None
) -> list[Feeder]:
    """Return the feeders that this rank can read. `used` names the scales that are in use, if not all are.

    `in_source` must have the source's translation for the reference.
    """
    scales = [name for name in reference.weights if is_activation_scale(name) and (used is None or name in used)]
    if not scales:
        return []
    in_reference = Matcher(reference, rules)
    roles = {name: weight.role for name, weight in reference.weights.items()}
    feeders = []
    for name, scale in _fed_scales(roles, scales, in_source).items():
        stacking = OUT_IN if is_stack(roles[name]) else None
        old, new = in_reference.find(name, stacking), in_source.find(name, stacking)
        if old is None or new is None or old.shape != new.shape:
            continue
        if all(part.file.visible for weight in old.sources for part in weight.parts.values()):
            measure = partial(_read_squares, old)
            feeders.append(_feeder(reference.source, name, roles[name], scale, new, measure, reference.model_config))
    return feeders


def feeders_in_shard(shard: Shard, in_source: Matcher) -> list[Feeder]:
    """Return those of a shard's checkpoint. If there is none to read, as for a snapshot, its own tensors stand in."""
    origin, names = origin_of(shard), list(shard.regions)
    reference, rules = origin.checkpoint.value, origin.layout.rules
    scales = list(filter(is_activation_scale, names))
    if not scales:
        return []
    if reference is not None and _is_readable(reference):
        return feeders_in_checkpoint(reference, in_source, rules)
    model = ModelConfig(origin.config)
    roles = dict(zip(names, roles_of(names, model.family), strict=True))
    feeders = []
    for name, scale in _fed_scales(roles, scales, in_source).items():
        stacking = OUT_IN if contents_of(origin.plan).options.stack_experts else model.family.stacking
        stacking = stacking if is_stack(roles[name]) else None
        new, region = in_source.find(name, stacking), shard.regions[name]
        if new is None or not all(region_shape(region)):
            continue
        is_turned = stacking not in (None, *OUTPUTS_FIRST) and len(region) == 3
        new = new.region(region).transpose(-1, -2) if is_turned else new.region(region)
        measure = partial(_held_squares, shard, name, is_turned)
        feeders.append(_feeder(f"{origin.source} {region}", name, roles[name], scale, new, measure, model))
    return feeders


def _feeder(
    where: str,
    name: str,
    role: WeightRole,
    scale: str,
    values: LazyTensor,
    measure: Callable[[int | None, float], torch.Tensor],
    model: ModelConfig,
) -> Feeder:
    is_bias = name.endswith("bias")
    input_axis = None if is_bias or len(values.shape) == 1 else len(values.shape) - 1
    is_norm = input_axis is None and not is_bias and role.kind is not Kind.MIXER
    offset = float(is_norm and any(map(_NORMS_ADD_ONE.search, model.types)))
    return Feeder(f"{where} {name}", scale, values, partial(measure, input_axis, offset), input_axis, offset, is_bias)


def _fed_scales(roles: _Roles, scales: list[str], in_source: Matcher) -> dict[str, str]:
    """Return a scale that each weight feeds. A scale that the source has too is replaced, and so is not stale."""
    by_layer: defaultdict[str, dict[str, WeightRole]] = defaultdict(dict)
    for name, role in roles.items():
        if name.endswith(("weight", "bias", "_proj")):
            by_layer[_layer_of(name)][name] = role
    fed: dict[str, str] = {}
    seen = set()
    for scale in scales:
        role = roles[scale]
        kind = scale if role.expert is None else (role.block, role.module, role.leaf)  # one expert stands for all
        if kind not in seen and in_source.find(scale) is None:
            seen.add(kind)
            for name, other in by_layer[_layer_of(scale)].items():
                if _feeds(name, other, scale, role):
                    fed.setdefault(name, scale)
    return fed


def _layer_of(name: str) -> str:
    layer = _LAYER.match(name)
    return layer[0] if layer else ""


def _feeds(name: str, role: WeightRole, scale: str, consumer: WeightRole) -> bool:
    """Return whether a weight feeds a scale of its own layer. In an unfamiliar block, any weight may."""
    is_norm = _NORM.search(name) is not None
    if consumer.kind is Kind.HEAD:
        return role.kind is Kind.FINAL_NORM
    if consumer.kind not in (*_ATTENDING, *_MLPS):
        return role.kind is Kind.UNKNOWN or (is_norm and role.layer is not None)
    if role.block != consumer.block:
        of_other_block = _BEFORE_MLP if consumer.kind in _ATTENDING else _BEFORE_ATTENTION
        return is_norm and role.kind in (Kind.NORM, Kind.UNKNOWN) and not of_other_block.search(name)
    if not _OF_INPUTS.search(scale):  # it is for the KV cache, the queries, or a projection's outputs
        return not role.is_output and bool(_QUERIES.search(name)) == bool(_OF_QUERIES.search(scale))
    if consumer.is_output:  # queries and keys only weigh the values
        return not (role.is_output or _QUERIES.search(name) or _KEYS.search(name))
    return is_norm and not re.search(r"\.[qk]_(layer)?norm\.", name)


def _read_squares(values: LazyTensor, input_axis: int | None, offset: float) -> torch.Tensor:
    shape = values.shape if input_axis is None else (*values.shape[:-1], 1)
    squares = torch.empty(shape, dtype=torch.float32, device="cpu")
    for box in bounded_tiles(values.shape, max(TILE_ELEMENTS, values.shape[-1])):
        source = values.region(as_region(box))
        tile = torch.empty(source.shape, dtype=torch.float32, device="cpu")
        run_copies([Copy(tile, source)])
        squares[as_slices(box[:-1])] = mean_squares(tile, input_axis, offset)
    return squares


def _held_squares(shard: Shard, name: str, is_turned: bool, input_axis: int | None, offset: float) -> torch.Tensor:
    values = shard.decode(name).detach()
    return mean_squares(values.mT if is_turned else values, input_axis, offset).cpu()


def _is_readable(checkpoint: Checkpoint) -> bool:
    """Return whether the files that this rank saw are still there, unchanged."""
    try:
        read_ranges((file, 0, 1) for file in checkpoint.files.values() if file.visible and file.size)
    except CheckpointError:
        return False
    return True
