"""Running an engine's loader on tensors whose values have been delivered ahead of it, in another order.

One load is recorded. A copy that is the first use of the engine's memory can be delivered straight there, and the
loader then skips it. All other values are delivered to buffers, from which the loader gets them.
"""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import torch

from shardload.core.loader import Loader
from shardload.deferred.queue import CopyQueue, has_plain_memory, plain_torch
from shardload.deferred.sources import TensorSource
from shardload.deferred.views import StridedView, whole_view
from shardload.deferred.writes import Writes, addresses_of
from shardload.errors import LayoutError

Deliver = Callable[[TensorSource, StridedView, torch.Tensor], bool]
"""Arranges for a view's values to be put in a tensor. It returns False if that cannot be done."""


class Use(NamedTuple):
    """One time that the loader needed a view of a delivered source."""

    name: str
    view: StridedView
    dst: torch.Tensor | None
    """The engine's memory that it was copied to, if any."""
    values: torch.Tensor | None
    """Where it is delivered, unless that is straight to `dst`."""


class Recording(CopyQueue):
    """Loads as usual, and arranges the deliveries of the sources with these `names`."""

    def __init__(self, loader: Loader, names: Collection[str], own: list[torch.Tensor], deliver: Deliver) -> None:
        """`own` are the engine's lasting tensors."""
        super().__init__(loader)
        self._names, self._deliver = names, deliver
        self._device = own[0].device
        self._own = {tensor.untyped_storage().data_ptr() for tensor in own}
        self._touched = Writes()
        self._buffers: dict[tuple[str, StridedView], torch.Tensor] = {}
        self.uses: list[Use] = []

    @property
    def is_busy(self) -> bool:
        return True  # so that `settle` is told of every tensor that is used

    def add(self, dst: torch.Tensor, source: TensorSource, view: StridedView) -> bool:
        with plain_torch():
            if source.name in self._names:
                own = dst.detach() if self._is_own(dst) else None
                is_first_use = own is not None and not self._touched.meets(dst, *addresses_of(dst))
                is_direct = is_first_use and self._deliver(source, view, dst.detach())
                self.uses.append(Use(source.name, view, own, None if is_direct else self._buffer(source, view)))
            self._touch([dst])
            if not super().add(dst, source, view):
                super().settle([dst])
                dst.copy_(CopyQueue(None).read(source, view))
        return True

    def settle(self, tensors: Iterable[torch.Tensor]) -> None:
        tensors = list(tensors)
        with plain_torch():
            self._touch(tensors)
        super().settle(tensors)

    def read(self, source: TensorSource, view: StridedView) -> torch.Tensor:
        if source.name in self._names:
            self.uses.append(Use(source.name, view, None, self._buffer(source, view)))
        return CopyQueue(None).read(source, view)

    def _buffer(self, source: TensorSource, view: StridedView) -> torch.Tensor:
        """Have a view delivered to a buffer, or if it is no box, all of its source."""
        buffer = self._delivered(source, view)
        if buffer is not None:
            return buffer
        whole = self._delivered(source, whole_view(source.dtype, source.shape))
        if whole is None:
            raise LayoutError(f"{source.name} cannot be delivered, even whole.")
        return view.of(whole)

    def _delivered(self, source: TensorSource, view: StridedView) -> torch.Tensor | None:
        """Return the buffer to which just this view is delivered, or None if it cannot be."""
        key = source.name, view
        if key not in self._buffers:
            buffer = torch.empty(view.shape, dtype=view.dtype, device=self._device)
            if not self._deliver(source, view, buffer):
                return None
            self._buffers[key] = buffer
        return self._buffers[key]

    def _is_own(self, tensor: torch.Tensor) -> bool:
        return has_plain_memory(tensor) and tensor.untyped_storage().data_ptr() in self._own

    def _touch(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            if tensor.numel() and not tensor.is_meta and self._is_own(tensor):
                self._touched.add(tensor, *addresses_of(tensor))


class Replay(CopyQueue):
    """Gives the loader the delivered values. Other sources are read as usual."""

    def __init__(self, loader: Loader, names: Collection[str], uses: list[Use]) -> None:
        super().__init__(loader)
        self._names = names
        self._uses = iter(uses)

    def add(self, dst: torch.Tensor, source: TensorSource, view: StridedView) -> bool:
        if source.name not in self._names:
            return super().add(dst, source, view)
        with plain_torch():
            values = self._next_use(source, view, _place_of(dst)).values
            if values is not None:
                self.settle([dst])
                dst.copy_(values)
        return True

    def read(self, source: TensorSource, view: StridedView) -> torch.Tensor:
        if source.name not in self._names:
            return super().read(source, view)
        values = self._next_use(source, view, None).values
        assert values is not None
        return values.to("cpu", copy=True, memory_format=torch.contiguous_format)

    def _next_use(self, source: TensorSource, view: StridedView, place: object) -> Use:
        use = next(self._uses, None)
        has_moved = use is not None and use.values is None and use.dst is not None and _place_of(use.dst) != place
        if use is None or (use.name, use.view) != (source.name, view) or has_moved:
            raise LayoutError(
                f"The engine now loads {source.name} in another way, or to another place, than when the sync was "
                "built, so its weights are not whole. Connect it to the trainer again."
            )
        return use


def _place_of(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor.stride(), tensor.dtype
