"""Shape authority for callers who already hold the tensors, with `weight_shape`s that are empty or partial."""

import json
from collections.abc import Mapping
from itertools import chain
from typing import Any

import msgspec
import torch

from shardload.boxes import Shape
from shardload.checkpoint.authority import is_complete_copy
from shardload.checkpoint.shapes import Extent, Siblings, check_shape, derive_shape
from shardload.errors import CheckpointError
from shardload.families.config import ModelConfig
from shardload.families.names import role_of
from shardload.formats.encoding import header_shape
from shardload.formats.method import QuantizationMethod
from shardload.formats.parts import gather_parts
from shardload.formats.registry import method_of, quantization_config
from shardload.ranks.communicator import Group, Timeout, together
from shardload.ranks.dtensors import is_dtensor, is_partial, local_region, local_tensor
from shardload.storage.header import TensorInfo, dtype_name


class _Sighting(msgspec.Struct, array_like=True):
    """What one rank holds under one name."""

    dtype: str
    shape: Shape
    whole: bool
    """The shape is a DTensor's, and so not a slice's."""
    values: dict[int, int] = {}
    """For a `weight_shape`, the entries that this rank can vouch for, by position."""


def resolve_shapes(
    state_dict: Mapping[str, Any], config: Any, *, group: Group = None, timeout: Timeout = None
) -> dict[str, Shape]:
    """The true (out, in) of every packed weight that any rank holds, as `{"X.weight": shape}`.

    Every rank of `group` must call this, and all get the same answer. Names are global. Values are plain
    tensors, which may be slices, or DTensors. `config` is config.json as a dict, or a transformers config.
    """
    with together(group, timeout) as comm:
        config = config_as_dict(config)
        model, method = ModelConfig(config), method_of(config, {})
        comm.agree({"the config": [repr(model.named_sizes), quantization_config(config)]}, CheckpointError)
        own = {name: _sight(name, each) for name, each in tensors_in(state_dict).items()}
        seen: dict[str, dict[int, _Sighting]] = {}
        for rank, sightings in enumerate(comm.gather(own, dict[str, _Sighting])):
            for name, sighting in sightings.items():
                seen.setdefault(name, {})[rank] = sighting
        return _resolve(seen, model, method)


def tensors_in(state_dict: object) -> dict[str, torch.Tensor]:
    """Return a state dict's tensors, without its extra state."""
    if not isinstance(state_dict, Mapping):
        raise CheckpointError(
            f"`state_dict` must be a state dict, such as model.state_dict(), not a {type(state_dict).__name__}."
        )
    tensors = {name: each for name, each in state_dict.items() if isinstance(each, torch.Tensor)}
    if strays := [name for name in tensors if not isinstance(name, str)]:
        raise CheckpointError(f"The keys of `state_dict` must be the names of weights, not {strays[0]!r}.")
    return tensors


def config_as_dict(config: Any) -> dict[str, Any]:
    """As config.json would have it."""
    if hasattr(config, "to_json_string"):
        config = json.loads(config.to_json_string(use_diff=False)) | json.loads(config.to_json_string())
    config = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(config, Mapping):
        raise CheckpointError(f"`config` must be config.json as a dict, not a {type(config).__name__}.")
    return {key: value for key, value in config.items() if key not in ("_name_or_path", "distributed_config")}


def _sight(name: str, tensor: torch.Tensor) -> _Sighting:
    sighting = _Sighting(dtype_name(tensor.dtype), tuple(tensor.shape), is_dtensor(tensor))
    complete = any(is_complete_copy(tensor.dtype, sighting.shape, axes) for axes in (2, 3))
    if name.endswith("weight_shape") and complete and not tensor.is_meta and not is_partial(tensor):
        local, (runs,) = local_tensor(tensor), local_region(name, tensor)
        sighting.values = dict(zip(chain(*runs), local.flatten().tolist(), strict=True))
    return sighting


def _resolve(seen: dict[str, dict[int, _Sighting]], model: ModelConfig, method: QuantizationMethod) -> dict[str, Shape]:
    fullest = {name: max(by_rank.values(), key=lambda each: each.shape) for name, by_rank in seen.items()}
    tensors = {name: TensorInfo(name, getattr(torch, each.dtype), each.shape) for name, each in fullest.items()}
    shapes: dict[str, Shape] = {}
    known: dict[str, tuple[int | None, ...]] = {}
    unsettled = []
    for name, parts in gather_parts(tensors).items():
        if "weight_packed" not in parts and "weight_shape" not in parts:
            if "weight" in parts and fullest[parts["weight"].name].whole and len(parts) == 1:
                known[name] = parts["weight"].shape
            continue
        encoding = method.encoding(name, parts)
        extents = tuple(
            sorted({Extent(part, each.shape, each.whole) for part in parts for each in seen[parts[part].name].values()})
        )
        axes = len(encoding.codes.axes)
        codes = next((each.shape for each in extents if each.part == encoding.codes.part and each.exact), None)
        copies = seen[parts["weight_shape"].name] if "weight_shape" in parts else {}
        if shape := _vouched(name, copies, axes):
            check_shape(name, role_of(name, model.family), shape, encoding, extents, model)
            known[name] = shapes[name] = shape
        elif codes and not encoding.padded:
            known[name] = shapes[name] = header_shape(encoding, codes)
        else:
            unsettled.append((name, encoding, extents))
            known[name] = (*codes[:-1], None) if codes else ()
    siblings = Siblings((role_of(name, model.family), shape) for name, shape in known.items())
    for name, encoding, extents in unsettled:
        shapes[name] = derive_shape(name, role_of(name, model.family), encoding, extents, model, siblings)
    return dict(sorted(shapes.items()))


def _vouched(name: str, copies: dict[int, _Sighting], axes: int) -> Shape | None:
    """The shape that complete copies, or a DTensor's pieces, agree on."""
    copies = {rank: copy for rank, copy in copies.items() if copy.shape == (axes,)}
    witness: dict[int, int] = {}
    for rank, copy in copies.items():
        for axis, size in copy.values.items():
            first = witness.setdefault(axis, rank)
            if copies[first].values[axis] != size:
                raise CheckpointError(
                    f"The weight_shape of {name} is {tuple(copies[first].values.values())} on rank {first} and "
                    f"{tuple(copy.values.values())} on rank {rank}. Each complete copy must hold the whole "
                    "weight's shape: drop the stale or local ones."
                )
    return tuple(copies[witness[axis]].values[axis] for axis in range(axes)) if len(witness) == axes else None
