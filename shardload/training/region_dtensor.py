"""The DTensor of a sharded model's weights, their gradients and their optimizer's state.

torch's own falls short in three ways. It cannot be in one list with plain tensors, as clipping and optimizers need.
DCP takes its part for one box, which a fused gate and up is not. And placements cannot describe every layout.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from math import inf, prod
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.utils._pytree import tree_leaves, tree_map

from shardload.boxes import Box, Region, Shape, as_slices, narrowed, places_of, runs_of
from shardload.errors import LayoutError
from shardload.ranks.dtensors import local_region, placed_region, region_of_tensor
from shardload.training.autograd import summed
from shardload.versions import has_version, require

aten = torch.ops.aten
_KEEP_THE_REGION = {
    *(aten.detach, aten.alias, aten.clone, aten._to_copy, aten.copy_, aten.zero_, aten.fill_),
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
}
_REDUCE_LISTS = ("_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm")
# Before this version, torch's C++ takes any subclass for a plain DTensor, and never calls its `__torch_dispatch__`.
_OLDEST_TORCH = "2.12"
_CAN_SUBCLASS = has_version("torch", _OLDEST_TORCH)


class Irregular(NamedTuple):
    """A rank's part of a stack of experts, where the placements do not give it."""

    region: Region
    owned: tuple[int, ...]
    """The slots that have the first copy of their expert, in the order of the experts."""
    has_copies: bool
    """Whether any expert is in several slots, on any rank."""

    @property
    def experts(self) -> list[int]:
        return [expert for run in self.region[0] for expert in run]

    @property
    def owned_region(self) -> Region:
        return narrowed(self.region, 0, runs_of(map(self.experts.__getitem__, self.owned)))


class RegionDTensor(DTensor):
    """A DTensor whose norm is a plain tensor, which takes values from whole tensors, and which DCP saves box by box."""

    irregular: Irregular | None = None

    @staticmethod
    def of(
        local: torch.Tensor,
        shape: Shape,
        mesh: DeviceMesh,
        placements: Sequence[Placement],
        irregular: Irregular | None = None,
    ) -> "RegionDTensor":
        _check_torch()
        meta = TensorMeta(torch.Size(shape), torch.empty(shape, device="meta").stride(), local.dtype)
        tensor: Any = RegionDTensor(local, DTensorSpec(mesh, tuple(placements), meta), requires_grad=False)
        tensor.irregular = irregular
        return tensor  # type: ignore[no-any-return]

    @staticmethod
    def cut_from(whole: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> "RegionDTensor":
        """Return a copy of this rank's part of a tensor that every rank has."""
        region = placed_region(tuple(whole.shape), placements, mesh.shape, mesh.get_coordinate() or ())
        local = region_of_tensor(whole, region).clone(memory_format=torch.contiguous_format)
        return RegionDTensor.of(local, tuple(whole.shape), mesh, placements)

    def holding(self, local: torch.Tensor) -> "RegionDTensor":
        """Return a tensor that is cut as this one is."""
        return self.of(local, tuple(self.shape), self.device_mesh, self.placements, self.irregular)

    def to_local(self, **options: Any) -> torch.Tensor:
        return super().to_local(**options) if self.irregular is None else _ToLocal.apply(self)

    def redistribute(self, device_mesh: Any = None, placements: Any = None, **options: Any) -> DTensor:
        if self.irregular is None:
            return super().redistribute(device_mesh, placements, **options)
        whole = self._local_tensor.new_zeros(self.shape)
        for box, values in self._boxes(owned_only=True):
            whole[as_slices(box)] = values
        return _replicated(self.reduced(whole), self.device_mesh).redistribute(device_mesh, placements, **options)

    def numpy(self, *, force: bool = False) -> Any:
        """Return the whole tensor, so all of its ranks must call this. TRL hashes a model's weights so."""
        on_mesh = self.holding(self._local_tensor.detach().to(self.device_mesh.device_type))
        return on_mesh.full_tensor().numpy(force=True)

    @staticmethod
    def __tensor_unflatten__(*args: Any) -> DTensor:
        """torch.compile rebuilds its inputs so, and checks their class."""
        tensor = DTensor.__tensor_unflatten__(*args)
        adopt(tensor)
        return tensor  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file needs shardload only if torch's own class would be wrong."""
        if self.irregular is not None:
            return super().__reduce_ex__(protocol)
        return DTensor(self._local_tensor, self._spec, requires_grad=self.requires_grad).__reduce_ex__(protocol)

    def __create_write_items__(self, fqn: str, object: Any) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        data = partial(TensorWriteData, properties=TensorProperties(self.dtype), size=self.shape)
        chunks = [_chunk(box) for box, _ in self._boxes(owned_only=True)]
        return [
            WriteItem(MetadataIndex(fqn, chunk.offsets), WriteItemType.SHARD, tensor_data=data(chunk))
            for chunk in chunks
        ]

    def __create_chunk_list__(self) -> list[Any]:
        return [_chunk(box) for box, _ in self._boxes()]

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        """The copies of an expert have one offset, so a load tells them apart by their number."""
        found = [(at, values) for at, (box, values) in enumerate(self._boxes()) if _chunk(box).offsets == index.offset]
        return dict(found).get(index.index, found[0][1])

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, name, first = kwargs or {}, func.overloadpacket.__name__, args[0]
        if func is aten.linalg_vector_norm.default and (len(args) < 3 or args[2] is None) and not any(args[3:]):
            return _norm(*args[:2], **kwargs)
        if func is aten.mean.dim and not first.requires_grad and args[1] and not kwargs:  # as Adafactor takes it
            return _mean(*args)
        if func is aten._foreach_norm.Scalar:
            return [torch.linalg.vector_norm(tensor, *args[1:], **kwargs) for tensor in first]
        if name.startswith(("_foreach_", "_fused_")) and name not in _REDUCE_LISTS:
            results = func(*tree_map(_local, args), **tree_map(_local, kwargs))
            return results and [_like(tensor, result) for tensor, result in zip(first, results, strict=True)]
        if func is aten.detach.default and torch.is_inference_mode_enabled() and not first.is_inference():
            with torch.inference_mode(False):  # it shares the version counter of `first`
                return first.holding(first._local_tensor.detach())
        if func is aten.new_empty.default and tuple(args[1]) == first.shape:  # as DCP's async_save copies a tensor
            return first.holding(func(first._local_tensor, first._local_tensor.shape, **kwargs))
        if func is aten.copy_.default and getattr(first, "irregular", None) and type(args[1]) is DTensor:
            args = (first, args[1].full_tensor())
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        own = next(tensor for tensor in tensors if isinstance(tensor, cls))
        if (torch.Tag.pointwise in func.tags or func.overloadpacket in _KEEP_THE_REGION) and "out" not in kwargs:
            in_place = name.endswith("_")
            if (own is first or not in_place) and all(own._fits(tensor, in_place) for tensor in tensors):
                result = func(*tree_map(own._part_of, args), **tree_map(own._part_of, kwargs))
                return first if in_place else tree_map(own.holding, result)
            if in_place and not isinstance(first, DTensor):  # every rank has all of it, and must get all of the result
                return func(*tree_map(_whole, args), **tree_map(_whole, kwargs))
        if any(getattr(tensor, "irregular", None) for tensor in tensors):
            raise LayoutError(
                f"{name} cannot run on a {tuple(own.shape)} stack of experts that the ranks share unevenly or by an "
                "expert_map. Use its to_local() or its full_tensor()."
            )
        if func is aten.mm.default:  # peft merges the product of a sharded parameter and a whole one
            args = [
                _replicated(argument, own.device_mesh) if type(argument) is torch.nn.Parameter else argument
                for argument in args
            ]
        return func(*tree_map(_as_dtensor, args), **tree_map(_as_dtensor, kwargs))

    def _fits(self, other: torch.Tensor, may_be_whole: bool) -> bool:
        if not isinstance(other, DTensor):
            return other.ndim == 0 or (may_be_whole and other.shape == self.shape)
        cut = (other.shape, other.device_mesh, other.placements, getattr(other, "irregular", None))
        return cut == (self.shape, self.device_mesh, self.placements, self.irregular)

    def _part_of(self, other: Any) -> Any:
        is_whole = torch.is_tensor(other) and not isinstance(other, DTensor) and other.ndim
        return region_of_tensor(other, local_region("The tensor", self)) if is_whole else _local(other)

    def _boxes(self, owned_only: bool = False) -> Iterator[tuple[Box, torch.Tensor]]:
        """Yield each box of the whole that this rank holds, and its values."""
        axes = [list(zip(runs, places_of(runs), strict=True)) for runs in local_region("The tensor", self)]
        if self.irregular is not None:  # slot by slot, so that the copies of an expert are the same boxes everywhere
            experts = self.irregular.experts
            slots = self.irregular.owned if owned_only else range(len(experts))
            axes[0] = [(range(experts[slot], experts[slot] + 1), range(slot, slot + 1)) for slot in slots]
        for pairs in product(*axes):
            box, place = zip(*pairs, strict=True)
            yield box, self._local_tensor[as_slices(place)]

    def reduced(self, tensor: torch.Tensor, op: Any = dist.ReduceOp.SUM) -> torch.Tensor:
        """Reduce a tensor, in place, over the ranks that hold different parts."""
        for axis, placement in enumerate(self.placements):
            if not placement.is_replicate():
                dist.all_reduce(tensor, op, self.device_mesh.get_group(axis))
        return tensor


torch.serialization.add_safe_globals([RegionDTensor, Irregular, range])


class _ToLocal(torch.autograd.Function):
    """Gives each copy of an expert the gradient of all its copies."""

    @staticmethod
    def forward(context: Any, tensor: RegionDTensor) -> torch.Tensor:
        context.tensor = tensor
        return tensor._local_tensor.view_as(tensor._local_tensor)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        tensor: Any = context.tensor
        if tensor.irregular.has_copies:
            experts = torch.tensor(tensor.irregular.experts, dtype=torch.long, device=gradient.device)
            own = gradient.new_zeros(len(tensor), *gradient.shape[1:]).index_add_(0, experts, gradient)
            gradient = summed(own, tensor.device_mesh.get_group("ep"))[experts]
        return tensor.holding(gradient.contiguous())  # type: ignore[no-any-return]


def adopt(tensor: Any) -> None:
    """Turn a DTensor into a RegionDTensor in place, so that whoever holds it sees that."""
    if type(tensor) is DTensor and not any(placement.is_partial() for placement in tensor.placements):
        _check_torch()
        tensor.__class__ = RegionDTensor


def _check_torch() -> None:
    if not _CAN_SUBCLASS:
        require("torch", "from_pretrained with a tp, ep or etp above 1", _OLDEST_TORCH, LayoutError)


def _norm(tensor: RegionDTensor, order: float = 2, dtype: torch.dtype | None = None) -> torch.Tensor:
    local = tensor._local_tensor
    local = local[list(tensor.irregular.owned)] if tensor.irregular and tensor.irregular.has_copies else local
    op, nothing = {inf: (dist.ReduceOp.MAX, 0.0), -inf: (dist.ReduceOp.MIN, inf)}.get(order, (dist.ReduceOp.SUM, 0.0))
    power = 1 if order in (0, inf, -inf) else order
    own = local.new_full((), nothing, dtype=torch.float64)
    if local.numel():
        own = torch.linalg.vector_norm(local, order, dtype=torch.promote_types(local.dtype, torch.float32)).double()
        own **= power
    return (tensor.reduced(own, op) ** (1 / power)).to(dtype or tensor.dtype)


def _mean(tensor: RegionDTensor, dims: Sequence[int], keepdim: bool = False) -> RegionDTensor:
    """Return the mean along some axes, whole on every rank."""
    axes = [dim % tensor.ndim for dim in dims]
    shape = [1 if axis in axes else size for axis, size in enumerate(tensor.shape)]
    total = tensor._local_tensor.new_zeros(shape, dtype=torch.promote_types(tensor.dtype, torch.float32))
    for box, values in tensor._boxes(owned_only=True):
        place = tuple(range(1) if axis in axes else run for axis, run in enumerate(box))
        total[as_slices(place)] += values.sum(axes, keepdim=True, dtype=total.dtype)
    mean = (tensor.reduced(total) / prod(tensor.shape[axis] for axis in axes)).to(tensor.dtype)
    mean = mean if keepdim else mean.squeeze(axes)
    return RegionDTensor.of(mean, tuple(mean.shape), tensor.device_mesh, [Replicate()] * tensor.device_mesh.ndim)


def _whole(value: Any) -> Any:
    return value.full_tensor() if isinstance(value, DTensor) else value


def _chunk(box: Box) -> Any:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    return ChunkStorageMetadata(torch.Size(span.start for span in box), torch.Size(map(len, box)))


def _local(value: Any) -> Any:
    return value._local_tensor if isinstance(value, DTensor) else value


def _like(tensor: torch.Tensor, local: torch.Tensor) -> torch.Tensor:
    adopt(tensor)
    return tensor.holding(local) if isinstance(tensor, RegionDTensor) else local


def _replicated(tensor: torch.Tensor, mesh: DeviceMesh) -> DTensor:
    return DTensor.from_local(tensor.detach(), mesh, [Replicate()] * mesh.ndim)


def _as_dtensor(value: Any) -> Any:
    if not isinstance(value, RegionDTensor):
        return value
    return DTensor(value._local_tensor, value._spec, requires_grad=value.requires_grad)
