"""The block in which copies from unread tensors are queued, and completed before anything else touches their memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from shardload.core.loader import Loader
from shardload.deferred.queue import CopyQueue, has_plain_memory, plain_torch
from shardload.deferred.sources import Known, Source
from shardload.deferred.tensor import METADATA, VIEWS, UnreadTensor, is_basic, unread
from shardload.deferred.views import whole_view

_TINY_BYTES = 64
_HARMLESS = METADATA | VIEWS
_SET_DATA = vars(torch._C.TensorBase)["data"].__set__


class LazyTensors(Iterator[tuple[str, Tensor]]):
    """An iterator of (name, tensor) pairs, with the counts of what has been read for them."""

    def __init__(self, queue: CopyQueue, sources: Sequence[Source | Known]) -> None:
        self._queue, tiny = queue, _read_tiny(queue, sources)
        self._pairs = (
            (each.name, each.values if isinstance(each, Known) else unread(queue, each) if small is None else small)
            for each, small in zip(sources, tiny, strict=True)
        )

    def __next__(self) -> tuple[str, Tensor]:
        return next(self._pairs)

    @property
    def bytes_read(self) -> int:
        return self._queue.bytes_read

    @property
    def bytes_read_whole(self) -> int:
        """The bytes of the tensors whose values were needed, by an operation that is neither a view nor a copy."""
        return self._queue.bytes_read_whole


@contextmanager
def lazy_block(loader: Loader, sources: Sequence[Source | Known]) -> Iterator[LazyTensors]:
    """Yield unread tensors. Every copy from them is complete when the block ends."""
    queue = CopyQueue(loader)
    try:
        tensors = LazyTensors(queue, sources)
        with _Watch(queue):
            yield tensors
        queue.finish()
    finally:
        queue.close()


class _Watch(TorchFunctionMode):
    """Sees each torch call of the thread that opened the block. Other threads are not watched, and copy at once."""

    def __init__(self, queue: CopyQueue) -> None:
        self._queue = queue

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _HARMLESS or (func is Tensor.__getitem__ and is_basic(args[1])):
            return func(*args, **kwargs) if kwargs else func(*args)
        if func is Tensor.copy_ and len(args) > 1 and self._queued(args[0], args[1]):
            return args[0]
        sets_box = func is Tensor.__setitem__ and type(args[0]) is not UnreadTensor and is_basic(args[1])
        if sets_box and self._queue.is_busy:
            # Only the indexed part is written, so other copies into the same parameter may go on.
            args = (args[0][args[1]], Ellipsis, args[2])
        if sets_box and type(args[2]) is UnreadTensor and self._queued(args[0][args[1]], args[2]):
            return None
        if func == _SET_DATA and type(args[1]) is UnreadTensor:
            args = (args[0], args[1].lend())
        if self._queue.is_busy:
            leaves = tree_leaves((args, kwargs)) if kwargs or any(map(_is_nested, args)) else args
            self._queue.settle([each for each in leaves if isinstance(each, Tensor) and type(each) is not UnreadTensor])
        return func(*args, **(kwargs or {}))

    def _queued(self, dst: Tensor, src: object) -> bool:
        if type(src) is not UnreadTensor or src._shared.queue is not self._queue or not has_plain_memory(dst):
            return False
        if dst.is_meta or dst.is_neg() or dst.is_conj() or torch._C._len_torch_dispatch_stack():
            return False
        return dst.shape == src.shape and not (dst.requires_grad and torch.is_grad_enabled()) and src.queue_copy(dst)


def _is_nested(argument: object) -> bool:
    return isinstance(argument, list | tuple | dict)


def _read_tiny(queue: CopyQueue, sources: Sequence[Source | Known]) -> list[Tensor | None]:
    """Read shapes and single scales all at once, since engines look at their values one by one."""
    with plain_torch():
        tiny = [
            torch.empty(each.shape, dtype=each.dtype, device="cpu")
            if each.nbytes <= _TINY_BYTES and not isinstance(each, Known)
            else None
            for each in sources
        ]
        for source, tensor in zip(sources, tiny, strict=True):
            if tensor is not None and source.nbytes and not isinstance(source, Known):
                queue.add(tensor, source, whole_view(source.dtype, source.shape))
        queue.flush()
    return tiny
