"""peft's LoRA on experts that are sharded or packed.

peft adds an adapter's product to the whole stack in each forward pass. Here a rank has only a part of the stack, or
only its packed bytes. So each of peft's wrappers around such experts gets the methods below in place of its own.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.placement_types import _StridedShard

from shardload.checkpoint.adapters import Factors, factors_of
from shardload.errors import CheckpointError, LayoutError
from shardload.models.private_names import require_names
from shardload.models.swapping import swapped
from shardload.ranks.dtensors import is_dtensor, local_tensor
from shardload.training.autograd import FanOut
from shardload.training.packed_experts import PackedExperts
from shardload.training.region_dtensor import RegionDTensor
from shardload.training.sharded_experts import ShardedExperts


def take_over(wrapper: Any, experts: Any) -> None:
    """Call this before peft's wrapper makes its adapter."""
    stack = getattr(experts, wrapper.parameter_name)
    if not isinstance(experts, ShardedExperts) and not isinstance(stack, RegionDTensor):
        return
    shape = getattr(stack, "ds_shape", stack.shape)
    is_stack = len(shape) == 3 and shape[0] != 1
    if not is_stack or not (isinstance(experts, ShardedExperts) or _mesh_of(experts, stack) is not None):
        raise LayoutError(
            f"target_parameters names {wrapper.parameter_name}, which is sharded and no stack of experts. Leave it "
            "out, or name its module in target_modules."
        )
    methods: dict[str, Any] = {"update_layer": _add, "_activate_lora": _applied, "merge": _merge, "unmerge": _unmerge}
    require_names("peft", type(wrapper), methods)
    vars(wrapper).update({key: partial(method, wrapper) for key, method in methods.items()})


def bind_replica(replica: Any) -> None:
    """Make DataParallel's copy of a wrapper apply its own adapter to its own experts, and not the original's."""
    if "_activate_lora" in vars(replica):
        replica._activate_lora = partial(_applied, weakref.proxy(replica))  # a cycle would keep each step's copies


def check_replicable(model: nn.Module) -> None:
    """peft's own way to apply an adapter to a stack needs a parameter, and DataParallel's copies have none."""
    for name, module in model.named_modules():
        if type(module).__name__ == "ParamWrapper" and "_activate_lora" not in vars(module):
            raise LayoutError(
                f"The Trainer uses DataParallel on several GPUs, and peft cannot run its adapter of {name} in that. "
                "Start the script with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU."
            )


def _mesh_of(experts: Any, stack: Any) -> DeviceMesh | None:
    """Return the mesh over which adapters are sharded as their experts are. With None, each rank has them whole."""
    mesh: DeviceMesh | None = getattr(getattr(experts, "ranks", None), "mesh", getattr(stack, "device_mesh", None))
    is_even = getattr(experts, "has_even_slots", True)
    return mesh if mesh is not None and mesh.mesh_dim_names == ("ep",) and is_even else None


def _add(wrapper: Any, name: str, *args: Any, **options: Any) -> None:
    type(wrapper).update_layer(wrapper, name, *args, **options)
    if (mesh := _mesh_of(wrapper.get_base_layer(), wrapper.get_param())) is None:
        return
    # A's rows go expert by expert. B's columns go through all experts once for each of the adapter's ranks.
    along_columns = _StridedShard(1, split_factor=wrapper.r[name]) if wrapper.r[name] > 1 else Shard(1)
    for linear, placement in ((wrapper.lora_A[name], Shard(0)), (wrapper.lora_B[name], along_columns)):
        whole = linear.weight
        linear.weight = nn.Parameter(RegionDTensor.cut_from(whole.detach(), mesh, [placement]), whole.requires_grad)


def _own_factors(wrapper: Any, names: Sequence[str]) -> list[Factors]:
    """Return this rank's part of some adapters, such that their gradients come out as in one process."""
    experts = wrapper.get_base_layer()
    ranks = getattr(experts, "ranks", None)
    is_whole = ranks is not None and _mesh_of(experts, None) is None

    def own(factor: Any) -> torch.Tensor:
        if is_dtensor(factor):
            factor = factor.to_local() if _mesh_of(experts, wrapper.get_param()) else factor.full_tensor()
        elif is_whole:
            (factor,) = FanOut.apply(experts.ranks.group, factor)
        return ranks.averaged(factor) if ranks else factor  # type: ignore[no-any-return]

    found = factors_of(wrapper, names, own)
    return [factors.cut(experts.regions[wrapper.parameter_name]) for factors in found] if is_whole else found


@contextmanager
def _applied(wrapper: Any, names: Sequence[str]) -> Iterator[None]:
    experts, key, factors = wrapper.get_base_layer(), wrapper.parameter_name, _own_factors(wrapper, names)
    if isinstance(experts, ShardedExperts):
        with swapped(vars(experts), adapters=experts.adapters | {key: factors}):
            yield
        return
    stack = wrapper.get_param().to_local()
    with torch.autocast(stack.device.type, enabled=False):
        for adapter in factors:
            stack = torch.baddbmm(
                stack, adapter.left.to(stack.dtype), adapter.right.to(stack.dtype), alpha=adapter.scaling
            )
    with swapped(experts._parameters, **{key: stack}):
        yield


def _merge(wrapper: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
    from peft.tuners.tuners_utils import check_adapters_to_merge

    for name in check_adapters_to_merge(wrapper, adapter_names):
        if name in wrapper.lora_A:
            _fold(wrapper, name, 1, safe_merge)
            wrapper.merged_adapters.append(name)


def _unmerge(wrapper: Any) -> None:
    while wrapper.merged_adapters:
        _fold(wrapper, wrapper.merged_adapters.pop(), -1, checked=False)


@torch.no_grad()
def _fold(wrapper: Any, name: str, sign: int, checked: bool) -> None:
    experts, key = wrapper.get_base_layer(), wrapper.parameter_name
    (factors,) = _own_factors(wrapper, [name])
    if checked and not (factors.left.isfinite().all() and factors.right.isfinite().all()):
        raise CheckpointError(f"The adapter {name} of {key} has a NaN or an infinity, so it is not merged.")
    if isinstance(experts, PackedExperts) and key in experts.placeholders:
        if sign > 0:
            experts.merged[key].append(factors._replace(left=factors.left.clone(), right=factors.right.clone()))
        else:
            experts.merged[key].pop()
        return
    for slot, matrix in enumerate(local_tensor(wrapper.get_param())):
        matrix += (factors.left[slot] @ factors.right[slot] * (sign * factors.scaling)).to(matrix.dtype)
