"""`resolve_shapes`: true shapes for callers who already hold the tensors, with empty or partial `weight_shape`s."""

import json
from collections.abc import Mapping
from itertools import chain
from typing import Any, TypeVar

import msgspec
import torch

from shardload.boxes import Shape
from shardload.checkpoint.authority import is_complete_shape
from shardload.checkpoint.shapes import Extent, Extents, Siblings, check_shape, derive_shape, whole_codes_shape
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

Reported = TypeVar("Reported")


class _HeldPart(msgspec.Struct, array_like=True):
    """What one rank holds under one name."""

    dtype: str
    shape: Shape
    whole: bool
    """It is a DTensor, so its shape is the whole weight's and not a slice's."""
    values: dict[int, int] = {}
    """For a `weight_shape`, the entries that this rank holds, by position."""


def resolve_shapes(
    state_dict: Mapping[str, Any], config: Any, *, group: Group = None, timeout: Timeout = None
) -> dict[str, Shape]:
    """Return the true (out, in) of every packed weight that any rank holds, as `{"X.weight": shape}`.

    Every rank of `group` must call this, and all get the same answer. Names are global. Values are plain
    tensors, which may be slices, or DTensors. `config` is config.json as a dict, or a transformers config.
    """
    with together(group, timeout) as comm:
        config = config_as_dict(config)
        model, method = ModelConfig(config), method_of(config, {})
        comm.agree({"the config": [repr(model.named_sizes), quantization_config(config)]}, CheckpointError)
        own = {name: _describe(name, tensor) for name, tensor in tensors_in(state_dict).items()}
        return _resolve(by_name_and_rank(comm.gather(own, dict[str, _HeldPart])), model, method)


def by_name_and_rank(gathered: list[dict[str, Reported]]) -> dict[str, dict[int, Reported]]:
    """Turn what each rank has under each name into each name's reports by rank."""
    found: dict[str, dict[int, Reported]] = {}
    for rank, reports in enumerate(gathered):
        for name, report in reports.items():
            found.setdefault(name, {})[rank] = report
    return found


def tensors_in(state_dict: object) -> dict[str, torch.Tensor]:
    """Return a state dict's tensors, without its extra state."""
    if not isinstance(state_dict, Mapping):
        raise CheckpointError(
            f"`state_dict` must be a state dict, such as model.state_dict(), not a {type(state_dict).__name__}."
        )
    tensors = {name: tensor for name, tensor in state_dict.items() if isinstance(tensor, torch.Tensor)}
    if odd_keys := [name for name in tensors if not isinstance(name, str)]:
        raise CheckpointError(f"The keys of `state_dict` must be the names of weights, not {odd_keys[0]!r}.")
    return tensors


def config_as_dict(config: Any) -> dict[str, Any]:
    """Return a dict or a transformers config as config.json would have it."""
    if hasattr(config, "to_json_string"):
        config = json.loads(config.to_json_string(use_diff=False)) | json.loads(config.to_json_string())
    config = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(config, Mapping):
        raise CheckpointError(f"`config` must be config.json as a dict, not a {type(config).__name__}.")
    return {key: value for key, value in config.items() if key not in ("_name_or_path", "distributed_config")}


def _describe(name: str, tensor: torch.Tensor) -> _HeldPart:
    held = _HeldPart(dtype_name(tensor.dtype), tuple(tensor.shape), is_dtensor(tensor))
    complete = any(is_complete_shape(tensor.dtype, held.shape, axes) for axes in (2, 3))
    if name.endswith("weight_shape") and complete and not tensor.is_meta and not is_partial(tensor):
        (runs,) = local_region(name, tensor)
        sizes = local_tensor(tensor).flatten().tolist()
        held.values = dict(zip(chain(*runs), sizes, strict=True))
    return held


def _resolve(seen: dict[str, dict[int, _HeldPart]], model: ModelConfig, method: QuantizationMethod) -> dict[str, Shape]:
    fullest = {name: max(by_rank.values(), key=lambda held: held.shape) for name, by_rank in seen.items()}
    tensors = {name: TensorInfo(name, getattr(torch, held.dtype), held.shape) for name, held in fullest.items()}
    shapes: dict[str, Shape] = {}
    known: dict[str, tuple[int | None, ...]] = {}
    unsettled = []
    for name, parts in gather_parts(tensors).items():
        if "weight_packed" not in parts and "weight_shape" not in parts:
            if "weight" in parts and fullest[parts["weight"].name].whole and len(parts) == 1:
                known[name] = parts["weight"].shape
            continue
        encoding = method.encoding(name, parts)
        extents = _extents(parts, seen)
        codes = whole_codes_shape(encoding, extents)
        copies = seen[parts["weight_shape"].name] if "weight_shape" in parts else {}
        if shape := _agreed_shape(name, copies, axes=len(encoding.codes.axes)):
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


def _extents(parts: Mapping[str, TensorInfo], seen: dict[str, dict[int, _HeldPart]]) -> Extents:
    """Return every shape in which any rank holds one of a weight's parts."""
    extents = set()
    for part, tensor in parts.items():
        for held in seen[tensor.name].values():
            extents.add(Extent(part, held.shape, held.whole))
    return tuple(sorted(extents))


def _agreed_shape(name: str, copies: dict[int, _HeldPart], axes: int) -> Shape | None:
    """Return the shape that the complete copies, or a DTensor's pieces, agree on, if they give all of it."""
    copies = {rank: copy for rank, copy in copies.items() if copy.shape == (axes,)}
    first_holder: dict[int, int] = {}
    for rank, copy in copies.items():
        for axis, size in copy.values.items():
            first = first_holder.setdefault(axis, rank)
            if copies[first].values[axis] != size:
                raise CheckpointError(
                    f"The weight_shape of {name} is {tuple(copies[first].values.values())} on rank {first} and "
                    f"{tuple(copy.values.values())} on rank {rank}. Each complete copy must hold the whole "
                    "weight's shape: drop the stale or local ones."
                )
    if len(first_holder) != axes:
        return None
    return tuple(copies[first_holder[axis]].values[axis] for axis in range(axes))
