"""Keeping the copies of each trained parameter equal, on ranks that are given different batches."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed.device_mesh import DeviceMesh

from shardload.core.tiles import batches
from shardload.models.entries import fsdp_modules
from shardload.models.swapping import swapped
from shardload.ranks.dtensors import is_dtensor, local_tensor
from shardload.training.region_dtensor import adopt

_BUCKET_BYTES = 32 << 20
_SHARED = "_is_on_all_ranks"
"""A parameter has this attribute once its values are known to be the same on all ranks that hold it."""


class Replicas:
    """Does DDP's work for a sharded model. Averaging twice changes nothing, so a script may also do it itself."""

    def __init__(
        self, model: nn.Module, group: dist.ProcessGroup, mesh: DeviceMesh, expert_copies: dist.ProcessGroup
    ) -> None:
        """The axes of `mesh` are "replica" and "tp"."""
        self.root, self._group, self._expert_copies = model, group, expert_copies
        self._same_slices = mesh.get_group("replica")
        self._is_queued, self._averages = False, True
        self._accumulators: list[tuple[Any, Any]] = []
        # A script may still wrap the model in DDP, which would take these for replicas.
        sharded = [
            name
            for name, parameter in model.named_parameters()
            if is_dtensor(parameter) or not parameter.is_floating_point()
        ]
        nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, sharded)
        for parameter in model.parameters():
            setattr(parameter, _SHARED, True)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Let gradients accumulate on each rank, as DDP's method of this name does."""
        with swapped(vars(self), _averages=False):
            yield

    def share_new_parameters(self) -> None:
        """Give parameters that were added since, such as adapters, the first rank's values."""
        for group, parameters in self._by_group(lambda parameter: not is_shared(parameter)).items():
            for parameter in parameters:
                adopt(parameter)
                own = local_tensor(parameter)
                first = own.contiguous()
                dist.broadcast(first, group=group, group_src=0)
                if not torch.equal(own, first):
                    own.copy_(first)
                setattr(parameter, _SHARED, True)

    def after_backward_through(self, outputs: Iterable[Any]) -> None:
        """Average the gradients when a backward pass through these outputs ends."""
        self._is_queued = False
        recorded = [output for output in outputs if torch.is_tensor(output) and output.grad_fn is not None]
        for output in recorded:
            output.register_hook(self._queue)
        for _, hook in self._accumulators:
            hook.remove()
        self._accumulators.clear()
        if recorded:
            return
        # All that ran is frozen, so a loss can reach the trained parameters only by reading them itself.
        for parameters in self._trained().values():
            for parameter in parameters:
                accumulator = get_gradient_edge(parameter).node  # it lives only while something refers to it
                self._accumulators.append((accumulator, accumulator.register_prehook(self._queue)))

    def _queue(self, gradient: object) -> None:
        if not self._is_queued:
            self._is_queued = True
            torch.autograd.Variable._execution_engine.queue_callback(self._finish_backward)

    def _finish_backward(self) -> None:
        self._is_queued = False
        with torch.no_grad():
            for group, parameters in self._trained().items():
                for parameter in parameters:
                    if not is_dtensor(parameter.grad):
                        continue
                    if parameter.grad.placements != parameter.placements:
                        parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
                    adopt(parameter.grad)
                if self._averages and self._same_slices.size() > 1 and group.size() > 1:
                    _average(parameters, group)

    def _trained(self) -> dict[dist.ProcessGroup, list[Any]]:
        return self._by_group(lambda parameter: parameter.requires_grad)

    def _by_group(self, selects: Callable[[Any], bool]) -> dict[dist.ProcessGroup, list[Any]]:
        """Return some parameters, by the ranks that hold the same values. FSDP looks after its own."""
        found: dict[dist.ProcessGroup, list[Any]] = {}
        managed = {id(parameter) for module in fsdp_modules(self.root) for parameter in _parameters_of_fsdp(module)}
        for parameter in self.root.parameters():
            if not parameter.is_floating_point() or not selects(parameter) or id(parameter) in managed:
                continue
            axes = parameter.device_mesh.mesh_dim_names if is_dtensor(parameter) else None  # type: ignore[attr-defined]
            if axes is None:
                group = self._group
            elif "ep" in axes or "etp" in axes:
                group = self._expert_copies
            else:
                group = self._same_slices
            found.setdefault(group, []).append(parameter)
        return found


def is_shared(parameter: object) -> bool:
    return hasattr(parameter, _SHARED)


def share_again(parameter: torch.Tensor) -> None:
    """Have a parameter take the first rank's values, as a new one does."""
    vars(parameter).pop(_SHARED, None)


def _parameters_of_fsdp(module: Any) -> Iterator[Any]:
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    for group in filter(None, groups):
        for managed in group.fsdp_params:
            yield getattr(managed._module_info.module, managed._module_info.param_name)


def _average(parameters: list[Any], group: dist.ProcessGroup) -> None:
    """A parameter that only some ranks have used, such as a vision tower's, counts as zero on the others."""
    used = torch.tensor([parameter.grad is not None for parameter in parameters], device=parameters[0].device).int()
    dist.all_reduce(used, group=group)
    gradients = []
    for parameter, users in zip(parameters, used.tolist(), strict=True):
        if not users:
            continue
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        gradients.append(local_tensor(parameter.grad))
    for bucket in batches(gradients, lambda gradient: gradient.nbytes, _BUCKET_BYTES, lambda gradient: gradient.dtype):
        if len(bucket) == 1:  # a large gradient is not copied
            flat = bucket[0].contiguous().view(-1)
        else:
            flat = torch.cat([gradient.flatten() for gradient in bucket])
        dist.all_reduce(flat.div_(group.size()), group=group)
        for gradient, mean in zip(bucket, flat.split([gradient.numel() for gradient in bucket]), strict=True):
            gradient.copy_(mean.view_as(gradient))
