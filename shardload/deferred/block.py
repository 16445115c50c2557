"""The block in which copies from unread tensors are queued, and completed before anything else touches their memory."""

import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from shardload.core.progress import Advance
from shardload.deferred.patterns import Trace
from shardload.deferred.queue import CopyQueue, has_plain_memory, plain_torch
from shardload.deferred.sources import Known, TensorSource
from shardload.deferred.tensor import METADATA, VIEWS, UnreadTensor, is_basic, may_write, unread
from shardload.deferred.views import whole_view

_TINY_BYTES = 64
_HARMLESS = METADATA | VIEWS
_SET_DATA = vars(torch._C.TensorBase)["data"].__set__


class LazyTensors(Iterator[tuple[str, Tensor]]):
    """An iterator of (name, tensor) pairs, with the counts of what has been read for them."""

    def __init__(self, queue: CopyQueue, sources: Sequence[TensorSource | Known], advance: Advance | None) -> None:
        self._queue, self._advance = queue, advance
        self._watch = _CallWatcher(queue)
        self._thread = threading.get_ident()
        self._remaining = iter(_with_tiny_read(queue, sources))

    def __next__(self) -> tuple[str, Tensor]:
        source = next(self._remaining)
        if self._advance:
            self._advance(source.nbytes)
        return self._pair(source)

    @property
    def bytes_read(self) -> int:
        return self._queue.bytes_read

    @property
    def bytes_read_whole(self) -> int:
        """The bytes of the tensors whose values were needed, by an operation that is neither a view nor a copy."""
        return self._queue.bytes_read_whole

    @property
    def _written(self) -> list[tuple[int, int]]:
        return self._queue.written

    def _pair(self, source: TensorSource | Known) -> tuple[str, Tensor]:
        return source.name, source.values if isinstance(source, Known) else unread(self._queue, source)

    def _form_of(self, tensor: object) -> Hashable | None:
        """Return what an engine can tell of one of the block's tensors, if its use can be traced and repeated now."""
        if type(tensor) is not UnreadTensor or self._watch.traced or threading.get_ident() != self._thread:
            return None
        shared, (dtype, _, shape, strides) = tensor._shared, tensor._view
        is_plain = shared.queue is self._queue and shared.base is None and shared.values is None
        return (dtype, shape, strides) if is_plain and not torch._C._len_torch_dispatch_stack() else None

    @contextmanager
    def _tracing(self, tensor: Tensor) -> Iterator[Trace]:
        """Yield a record of what is done with a tensor during a block."""
        trace = Trace()
        reads = self._queue.reads
        self._watch.traced = tensor, trace
        try:
            yield trace
        finally:
            self._watch.traced = None
            trace.did_more |= self._queue.reads != reads


@contextmanager
def lazy_block(
    queue: CopyQueue, sources: Sequence[TensorSource | Known], advance: Advance | None = None
) -> Iterator[LazyTensors]:
    """Yield unread tensors. Every copy from them is complete when the block ends. `advance` hears of each one taken."""
    try:
        tensors = LazyTensors(queue, sources, advance)
        with tensors._watch:
            yield tensors
        queue.finish()
    finally:
        queue.close()


class _CallWatcher(TorchFunctionMode):
    """Sees each torch call of the thread that opened the block. Other threads are not watched, and copy at once."""

    def __init__(self, queue: CopyQueue) -> None:
        self._queue = queue
        self.traced: tuple[Tensor, Trace] | None = None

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
        if func in (Tensor.copy_, Tensor.__setitem__) and type(args[0]) is not UnreadTensor:
            self._queue.note_copy(args[0][args[1]] if sets_box else args[0])
        if self.traced is not None:
            self.traced[1].did_more |= may_write(func, kwargs or {}) or func == _SET_DATA
        if func == _SET_DATA and type(args[1]) is UnreadTensor:
            args = (args[0], args[1].lend())
        if self._queue.is_busy:
            leaves = tree_leaves((args, kwargs)) if kwargs or any(map(_is_nested, args)) else args
            self._queue.settle([leaf for leaf in leaves if isinstance(leaf, Tensor) and type(leaf) is not UnreadTensor])
        return func(*args, **(kwargs or {}))

    def _queued(self, dst: Tensor, src: object) -> bool:
        if type(src) is not UnreadTensor or src._shared.queue is not self._queue or not has_plain_memory(dst):
            return False
        if dst.is_meta or dst.is_neg() or dst.is_conj() or torch._C._len_torch_dispatch_stack():
            return False
        if dst.shape != src.shape or (dst.requires_grad and torch.is_grad_enabled()):
            return False
        view = src.queue_copy(dst)
        if view is not None and self.traced is not None:
            tensor, trace = self.traced
            is_own = type(tensor) is UnreadTensor and tensor._shared.source is src._shared.source
            if is_own and (within := view.moved(-tensor._view.start)):  # type: ignore[attr-defined]
                trace.copies.append((dst, within))
            else:
                trace.did_more = True
        return view is not None


def _is_nested(argument: object) -> bool:
    return isinstance(argument, list | tuple | dict)


def _with_tiny_read(queue: CopyQueue, sources: Sequence[TensorSource | Known]) -> list[TensorSource | Known]:
    """Read shapes and single scales all at once, since engines look at their values one by one."""
    listed = list(sources)
    with plain_torch():
        for position, source in enumerate(sources):
            if isinstance(source, Known) or source.nbytes > _TINY_BYTES:
                continue
            values = torch.empty(source.shape, dtype=source.dtype, device="cpu")
            listed[position] = Known(source.name, source.dtype, source.shape, values)
            if source.nbytes:
                queue.add(values, source, whole_view(source.dtype, source.shape))
        queue.flush()
    return listed
