"""What one rank will hold and read."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch

from shardload.boxes import Region
from shardload.core.compile import Copy, compile_copies
from shardload.core.lazy import LazyTensor, lazy, pad
from shardload.errors import LayoutError, as_flag
from shardload.formats.encoding import Grids
from shardload.sharding.layout import Position
from shardload.sharding.packed import PackedWeight, PackedWeights
from shardload.storage.header import TensorInfo


class LoadOptions(NamedTuple):
    """How a shard's tensors are delivered."""

    dtype: torch.dtype | None = None
    stack_experts: bool = False
    packed: bool = False
    regrid: bool = False

    def checked(self) -> "LoadOptions":
        """Return the same options as plain values. Raise for one of the wrong type."""
        if self.dtype is not None and not isinstance(self.dtype, torch.dtype):
            raise LayoutError(f"`dtype` must be a torch dtype, such as torch.bfloat16, not {self.dtype!r}.")
        return LoadOptions(
            self.dtype,
            as_flag("stack_experts", self.stack_experts),
            as_flag("packed", self.packed),
            as_flag("regrid", self.regrid),
        )


@dataclass(frozen=True)
class Plan:
    """What one rank will hold and read."""

    position: Position
    _options: LoadOptions = field(repr=False)
    _grids: Grids = field(repr=False)
    tensors: dict[str, TensorInfo] = field(default_factory=dict, repr=False)
    """Each has `.shape` and `.dtype`, so that callers can allocate first."""
    regions: dict[str, Region] = field(default_factory=dict, repr=False)
    """Per axis, a tuple of step-1 ranges. The dense tensor is their outer product, in order."""
    experts: dict[str, tuple[int, ...]] = field(default_factory=dict, repr=False)
    """For each `<experts>` module, the global expert id in each local slot."""
    replicated: tuple[str, ...] = field(default=(), repr=False)
    """The weights that are whole because no rule covers them."""
    _copies: list[Copy] = field(default_factory=list, repr=False)
    """What a load runs."""
    _packed_alike: list[PackedWeights] = field(default_factory=list, repr=False)
    _decodings: dict[str, tuple[LazyTensor, torch.dtype]] = field(default_factory=dict, repr=False)
    """What `decode` gives, where that is not simply one of the packed weights."""

    @cached_property
    def bytes_resident(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @cached_property
    def bytes_read(self) -> int:
        """The bytes that a load reads from storage, with the default staging budget and no exchange."""
        return compile_copies(self._copies).bytes_read

    @cached_property
    def _packed(self) -> dict[str, PackedWeight]:
        return {packed.source.name: packed for alike in self._packed_alike for packed in alike.one_by_one()}

    def _dense(self, name: str) -> tuple[LazyTensor, torch.dtype]:
        """Return the values and the dtype that a dense shard has under one of a packed shard's `regions`."""
        if name in self._decodings:
            return self._decodings[name]
        weight = self._packed[name]
        like = weight.like
        assert self._options.dtype is not None
        dtype = self._options.dtype if like.encoding.quantized else like.encoding.codes.dtype
        return pad(lazy(weight.source, weight.region), like.shape), dtype

    def _add(self, copy: Copy) -> None:
        self._copies.append(copy)
        self.tensors.update((tensor.name, tensor) for tensor in copy.tensors)


class PlanContents:
    """What the rest of the package needs of a plan, beyond its public members."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.options = plan._options
        self.copies = plan._copies
        """What a load runs."""

    @property
    def packed(self) -> dict[str, PackedWeight]:
        """For each weight of a packed shard, the tensors that hold it."""
        return self._plan._packed


def contents_of(plan: Plan) -> PlanContents:
    return PlanContents(plan)
