"""Keeping the copies of each trained parameter equal, on ranks that are given different batches."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardload.integrations.entries import fsdp_modules
from shardload.integrations.transformers.swapping import swapped
from shardload.ranks.dtensors import is_dtensor, local_tensor
from shardload.ranks.region_dtensor import adopt

_BUCKET_BYTES = 32 << 20


class Replicas:
    """Does DDP's work for a sharded model. Averaging twice changes nothing, so a script may also do it itself."""

    def __init__(
        self, model: nn.Module, group: dist.ProcessGroup, batches: DeviceMesh, expert_copies: dist.ProcessGroup
    ) -> None:
        """The axes of `batches` are "replica" and "tp"."""
        self.root, self._group, self._expert_copies = model, group, expert_copies
        self._same_slices = batches.get_group("replica")
        self._is_queued, self._averages = False, True
        # A script may still wrap the model in DDP, which would take these for replicas.
        sharded = [name for name, x in model.named_parameters() if is_dtensor(x) or not x.is_floating_point()]
        nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, sharded)
        for parameter in model.parameters():
            parameter._is_on_all_ranks = True  # type: ignore[attr-defined]

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Let gradients accumulate on each rank, as DDP's method of this name does."""
        with swapped(vars(self), _averages=False):
            yield

    def share_new_parameters(self) -> None:
        """Give parameters that were added since, such as adapters, the first rank's values."""
        for group, parameters in self._trained().items():
            for parameter in (each for each in parameters if not hasattr(each, "_is_on_all_ranks")):
                adopt(parameter)
                dist.broadcast(local_tensor(parameter), group=group, group_src=0)
                parameter._is_on_all_ranks = True

    def after_backward_through(self, outputs: Iterable[Any]) -> None:
        self._is_queued = False
        for output in (each for each in outputs if torch.is_tensor(each) and each.grad_fn is not None):
            output.register_hook(self._queue)

    def _queue(self, gradient: torch.Tensor) -> None:
        if not self._is_queued:
            self._is_queued = True
            torch.autograd.Variable._execution_engine.queue_callback(self._finish_backward)

    def _finish_backward(self) -> None:
        self._is_queued = False
        with torch.no_grad():
            for group, parameters in self._trained().items():
                for parameter in (each for each in parameters if is_dtensor(each.grad)):
                    if parameter.grad.placements != parameter.placements:
                        parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
                    adopt(parameter.grad)
                if self._averages and self._same_slices.size() > 1 and group.size() > 1:
                    _average(parameters, group)

    def _trained(self) -> dict[dist.ProcessGroup, list[Any]]:
        """Return the trained parameters, by the ranks that hold the same values. FSDP looks after its own."""
        found: dict[dist.ProcessGroup, list[Any]] = {}
        managed = {id(x) for module in fsdp_modules(self.root) for x in _parameters_of_fsdp(module)}
        for parameter in (each for each in self.root.parameters() if each.requires_grad and id(each) not in managed):
            axes = parameter.device_mesh.mesh_dim_names if is_dtensor(parameter) else None  # type: ignore[attr-defined]
            group = (
                self._group if axes is None else self._expert_copies if {"ep", "etp"} & {*axes} else self._same_slices
            )
            found.setdefault(group, []).append(parameter)
        return found


def _parameters_of_fsdp(module: Any) -> Iterator[Any]:
    state = module._get_fsdp_state()
    for group in getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group]):
        for each in group.fsdp_params:
            yield getattr(each._module_info.module, each._module_info.param_name)


def _average(parameters: list[Any], group: dist.ProcessGroup) -> None:
    """A parameter that only some ranks have used, such as a vision tower's, counts as zero on the others."""
    used = torch.tensor([each.grad is not None for each in parameters], device=parameters[0].device).int()
    dist.all_reduce(used, group=group)
    gradients = []
    for parameter in (each for each, count in zip(parameters, used.tolist(), strict=True) if count):
        parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        gradients.append(local_tensor(parameter.grad))
    for bucket in _buckets(gradients):
        flat = torch.cat([each.flatten() for each in bucket]) if len(bucket) > 1 else bucket[0].contiguous().view(-1)
        dist.all_reduce(flat.div_(group.size()), group=group)
        for gradient, mean in zip(bucket, flat.split([each.numel() for each in bucket]), strict=True):
            gradient.copy_(mean.view_as(gradient))


def _buckets(tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    bucket: list[torch.Tensor] = []
    nbytes = 0
    for tensor in tensors:
        if bucket and (tensor.dtype != bucket[0].dtype or nbytes + tensor.nbytes > _BUCKET_BYTES):
            yield bucket
            bucket, nbytes = [], 0
        bucket.append(tensor)
        nbytes += tensor.nbytes
    yield from [bucket] if bucket else ()
