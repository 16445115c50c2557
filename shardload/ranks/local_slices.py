"""What a rank holds of each weight. A tensor or a DTensor is one slice, and a parameter of Megatron's may be many."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from shardload.boxes import Region, Shape
from shardload.errors import LayoutError
from shardload.ranks.dtensors import local_region, local_tensor


class SliceView(NamedTuple):
    """A view of a tensor, wherever that tensor is."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int
    """It counts elements from the tensor's first."""
    base_form: tuple[Shape, tuple[int, ...]]
    """The tensor's own shape and strides."""

    @classmethod
    def of(cls, view: torch.Tensor, base: torch.Tensor) -> "SliceView":
        offset = (view.data_ptr() - base.data_ptr()) // view.itemsize
        return cls(tuple(view.shape), view.stride(), offset, (tuple(base.shape), base.stride()))


class LocalSlice(NamedTuple):
    """A region of the weight `name`, whose values are in the state's tensor `holder`. It keeps no memory alive."""

    name: str
    shape: Shape
    region: Region
    holder: str
    view: SliceView | None = None
    """Without one, it is all that this rank has of that tensor. With one, the region is a box, and may have steps."""
    added: int = 0
    """The weight is the values plus this."""

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor) -> "LocalSlice":
        return cls(name, tuple(tensor.shape), local_region(name, tensor), name)

    def values(self, holder: torch.Tensor) -> torch.Tensor:
        """Return its own memory within the holder's."""
        local, view = local_tensor(holder), self.view
        if view is None:
            return local
        if not local.untyped_storage().nbytes():
            raise LayoutError(f"The model's {self.holder} has no memory. Bring the model back from offloading first.")
        if (local.shape, local.stride()) != view.base_form:
            raise LayoutError(f"The model's {self.holder} has changed its shape or strides. Call from_tensors again.")
        return local.as_strided(view.shape, view.strides, int(local.storage_offset()) + view.offset)


class SlicedState(NamedTuple):
    """A state whose tensors are not weights themselves, but hold slices of them."""

    current: Callable[[], Mapping[str, torch.Tensor]]
    slices: Sequence[LocalSlice]
    follows_model: bool
    """`current` finds the tensors in a model, wherever that has moved them."""
