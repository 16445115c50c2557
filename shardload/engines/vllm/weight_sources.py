"""A `WeightSource` of vLLM's as a trainer's weights.

What it yields may last only until it yields again, as with a gathered tensor or an adapter that is merged meanwhile. So
the trainer's ranks keep one copy of the model between them, for the length of an update. With that, a NaN is found
before the first write, and a failed sync can be run again.
"""

from collections import Counter
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from vllm.distributed.weight_transfer.base import ModuleSource

from shardload import devices
from shardload.checkpoint.state_dicts import config_as_dict
from shardload.engines.vllm.hooks import SOURCE_ATTRIBUTES, check_attributes
from shardload.errors import LayoutError, listing
from shardload.ranks.communicator import Communicator
from shardload.ranks.dtensors import unwrapped
from shardload.ranks.topology import CPU
from shardload.sync.trainer_weights import TrainerWeights


def weights_in(comm: Communicator, source: Any, config: Any) -> TrainerWeights:
    """A plain `ModuleSource` is read in place."""
    module = None
    if type(source) is ModuleSource:
        check_attributes(source, SOURCE_ATTRIBUTES)
        module = source._module
        config = config or getattr(unwrapped(module), "config", None)
    stated = None if config is None else config_as_dict(config)
    if module is not None:
        return TrainerWeights(stated, module=module)
    return TrainerWeights(stated, read=_Copier(source, comm.rank, comm.size).copy_share)


class _Copier:
    """It prefers local shards, since whole tensors have to be gathered."""

    def __init__(self, source: Any, rank: int, size: int) -> None:
        self._rank, self._has_shards = rank, source.implements_iter_local()
        self._iterate = source.iter_local if self._has_shards else source.iter_full
        self._owned = {meta.name: meta for meta in source.metadata if meta.owners is None or rank in meta.owners}
        self._kept: set[str] = set()
        """The names of which this rank keeps a copy. The owner that has the least so far keeps a whole tensor."""
        bytes_by_rank = Counter[int]()
        for meta in source.metadata:
            owners = meta.owners or range(size)
            if max(owners) >= size:
                raise LayoutError(f"Rank {max(owners)} owns {meta.name}, but the trainer's group has {size} rank(s).")
            keepers = owners if self._is_sharded(meta) else [min(owners, key=bytes_by_rank.__getitem__)]
            for keeper in keepers:
                bytes_by_rank[keeper] += torch.Size(meta.shape).numel() * meta.dtype.itemsize // len(keepers)
            if rank in keepers:
                self._kept.add(meta.name)
        self._share_bytes = bytes_by_rank[rank]
        self._device: torch.device | None = None

    @torch.no_grad()
    def copy_share(self) -> dict[str, torch.Tensor]:
        """Make one pass over the source. Every rank must call this."""
        copies, awaited = {}, dict(self._owned)
        for name, tensor in self._iterate():
            if (meta := awaited.pop(name, None)) is None:
                raise LayoutError(f"The source yields {name} twice, or on a rank that its metadata does not name.")
            if name in self._kept:
                copy = tensor.detach().to(self._device_for(tensor), copy=True, memory_format=torch.contiguous_format)
                copies[name] = self._placed(meta, copy)
        if awaited:
            raise LayoutError(f"The source's metadata has {listing(awaited, 3)}, which it does not yield.")
        return copies

    def _is_sharded(self, meta: Any) -> bool:
        return self._has_shards and meta.placements is not None

    def _device_for(self, tensor: torch.Tensor) -> torch.device:
        """The copies stay on a GPU that has twice the room for them at the first pass."""
        if self._device is None:
            has_room = tensor.is_cuda and devices.free_bytes(tensor.device) >= 2 * self._share_bytes
            self._device = tensor.device if has_room else CPU
        return self._device

    def _placed(self, meta: Any, local: torch.Tensor) -> torch.Tensor:
        if self._is_sharded(meta):
            ranks = torch.tensor(meta.owners, device=CPU).view(meta.mesh_shape)
            mesh = DeviceMesh(local.device.type, ranks, _init_backend=False, _rank=self._rank)  # it is only a map
            whole = torch.empty(meta.shape, device="meta")
            placements = [Shard(own.dim) if hasattr(own, "dim") else Replicate() for own in meta.placements]
            return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())
        if local.shape != meta.shape:
            raise LayoutError(f"The source's metadata has {meta.name} as {meta.shape}, not {tuple(local.shape)}.")
        return local
