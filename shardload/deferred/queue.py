"""Gathering an engine's copies into batches. One batch is read in the background while the next is gathered."""

import threading
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from shardload.core.compile import Copy
from shardload.core.destinations import writable
from shardload.core.loader import Loader, run_copies
from shardload.core.memory import advise_huge_pages
from shardload.core.run import Runner
from shardload.deferred.sources import TensorSource, copy_of, locate, splits_words
from shardload.deferred.views import StridedView, ViewedBox, whole_view
from shardload.deferred.writes import Writes, addresses_of
from shardload.kernels.native import FLOAT_KINDS
from shardload.storage.files import LocalFile
from shardload.storage.header import StoredTensor

# The first batch is small, so that reading starts early. Later ones are larger, since each costs a compilation.
_FIRST_BATCH_BYTES, _LARGEST_BATCH_BYTES = 16 << 20, 256 << 20
_MOST_CAST_BYTES = 32 << 20
_READ_BYTES = 8 << 20  # a reader takes the GIL from the engine between reads, so they are long
_SMALL_READ_BYTES = 1 << 20  # up to here, one plain read takes less time than compiling a program


class _LikeCopies(NamedTuple):
    """Copies of one box from like weights into like tensors. They compile as one."""

    source: TensorSource
    cut: ViewedBox
    weights: list[Any]
    tensors: list[torch.Tensor]


class _QueuedCopies:
    def __init__(self) -> None:
        self.groups: dict[Hashable, _LikeCopies] = {}
        self.casts: list[tuple[torch.Tensor, torch.Tensor]] = []
        """Destinations that torch fills afterwards, each from a tensor in the source's dtype."""
        self.writes = Writes()
        self.nbytes = self.cast_bytes = 0
        self.runner: Runner | None = None

    def copies(self) -> list[Copy]:
        return [copy for group in self.groups.values() for copy in copy_of(*group)]


class CopyQueue:
    """Any thread may call it. With an exchange, each batch is a round that all ranks join when they next have one."""

    def __init__(self, loader: Loader | None) -> None:
        """With no `loader`, and after `finish`, values can be read but no copy can be queued."""
        self._loader = loader
        self._lock = threading.RLock()
        self._next, self._running = _QueuedCopies(), _QueuedCopies()
        self._batch_bytes = _FIRST_BATCH_BYTES
        self._storages: set[int] = set()
        self.bytes_read = self.bytes_read_whole = 0
        self.reads = 0
        """How often values were needed at once."""
        self.written: list[tuple[int, int]] = []
        """The addresses between which each copy writes."""

    @property
    def is_busy(self) -> bool:
        return bool(self._next.groups or self._running.groups)

    def add(self, dst: torch.Tensor, source: TensorSource, view: StridedView) -> bool:
        """Queue `dst.copy_(view)`, where `dst` has the view's shape. Return False if the view is no box."""
        if self._loader is None or (found := _located(source, view)) is None:
            return False
        start, stop = addresses_of(dst)
        storage = dst.untyped_storage()
        if stop > storage.data_ptr() + storage.nbytes():
            return False  # it has been freed, and torch will say so
        with self._lock:
            if self._next.writes.meets(dst, start, stop) or self._running.writes.meets(dst, start, stop):
                self.flush()
            if storage.data_ptr() not in self._storages:
                self._storages.add(storage.data_ptr())
                advise_huge_pages(dst)
            kind, cut, weight = found
            batch = self._next
            into = dst
            if dst.dtype != view.dtype and not _kernels_cast(source, view.dtype, dst.dtype):
                into = torch.empty(view.shape, dtype=view.dtype, device=dst.device)
                batch.casts.append((dst, into))
                batch.cast_bytes += into.nbytes
            key = (kind, cut, into.dtype, into.stride(), into.device)
            group = batch.groups.get(key)
            if group is None:
                into = writable(source.name, into)
                group = batch.groups[key] = _LikeCopies(source, cut, [], [])
            group.weights.append(weight)
            group.tensors.append(into)
            batch.writes.add(dst, start, stop)
            self.written.append((start, stop))
            batch.nbytes += stop - start
            # Under an exchange, ranks share only what they ask for in the same round.
            is_full = batch.nbytes > self._batch_bytes and not self._loader.exchanges
            if is_full or batch.cast_bytes > _MOST_CAST_BYTES:
                self._batch_bytes = min(2 * self._batch_bytes, _LARGEST_BATCH_BYTES)
                self._start_next()
        return True

    def settle(self, tensors: Iterable[torch.Tensor]) -> None:
        """Complete the copies, if one of them writes to any of these tensors."""
        with self._lock, torch._C.DisableTorchFunction():
            if self.is_busy and any(map(self._may_write_to, tensors)):
                self.flush()

    def read(self, source: TensorSource, view: StridedView) -> torch.Tensor:
        """Return a view's values now, on the CPU."""
        self.reads += 1
        span = view.span * view.dtype.itemsize
        is_local = isinstance(source, StoredTensor) and isinstance(source.file, LocalFile)
        if isinstance(source, StoredTensor) and is_local and span <= max(_SMALL_READ_BYTES, view.nbytes):
            values = torch.empty(span, dtype=torch.uint8, device="cpu")
            source.file.read_into([(source.offset + view.offset * view.dtype.itemsize, values.numpy().data)])
            self._count(span)
            return view._replace(offset=0).of(values)
        if (found := _located(source, view)) is None:
            return view.of(self.read(source, whole_view(source.dtype, source.shape)))
        values = torch.empty(view.shape, dtype=view.dtype, device="cpu")
        if self._loader is not None and self._loader.exchanges and not is_local:
            self.add(values, source, view)
            self.flush()
        else:
            _, cut, weight = found
            program = run_copies(copy_of(source, cut, [weight], [values]))
            self._count(program.bytes_read)
        return values

    def note_copy(self, dst: torch.Tensor) -> None:
        """Count a copy that torch makes among those in `written`."""
        with torch._C.DisableTorchFunction():
            if not dst.is_meta and dst.numel() and has_plain_memory(dst):
                self.written.append(addresses_of(dst))

    def count_whole(self, nbytes: int) -> None:
        with self._lock:
            self.bytes_read_whole += nbytes

    def flush(self) -> None:
        with self._lock:
            if self._next.groups:
                self._start_next()
            self._complete()

    def finish(self) -> None:
        """Complete the copies. Under an exchange, serve the other ranks until all have finished."""
        with self._lock, plain_torch():
            self.flush()
            while self._loader is not None and self._loader.exchanges and self._start_next():
                self._complete()

    def close(self) -> None:
        """Drop whatever is unfinished, and leave no thread behind."""
        with self._lock:
            running = self._running
            self._loader = None
            self._next, self._running = _QueuedCopies(), _QueuedCopies()
            if running.runner is not None:
                running.runner.stop()

    def _may_write_to(self, tensor: torch.Tensor) -> bool:
        if tensor.is_meta or not tensor.numel():
            return False
        if not has_plain_memory(tensor):
            return True
        start, stop = addresses_of(tensor)
        return self._next.writes.meets(tensor, start, stop) or self._running.writes.meets(tensor, start, stop)

    def _start_next(self) -> bool:
        """Return False if no rank had anything to copy."""
        loader, batch = self._loader, self._next
        assert loader is not None
        with plain_torch():
            if loader.exchanges:
                self._complete()
                if not any(loader.comm.gather(bool(batch.groups), bool, "a round of lazy copies")):
                    return False
            runner = loader.compile(batch.copies(), _READ_BYTES)
            self._complete()
            batch.runner = runner
            self._running, self._next = batch, _QueuedCopies()
            runner.start(beside_python=True)
            if loader.exchanges:
                self._complete()
        return True

    def _complete(self) -> None:
        batch = self._running
        if batch.runner is not None:
            with plain_torch(), torch.inference_mode():
                batch.runner.run()
                for dst, values in batch.casts:
                    dst.copy_(values)
            self._count(batch.runner.program.bytes_read)
            self._running = _QueuedCopies()

    def _count(self, nbytes: int) -> None:
        with self._lock:
            self.bytes_read += nbytes


@contextmanager
def plain_torch() -> Iterator[None]:
    """Hide our own operations from torch's modes: from ours, and from an engine's that counts copies."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def has_plain_memory(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _located(source: TensorSource, view: StridedView) -> tuple[Hashable, ViewedBox, Any] | None:
    found = locate(source, view)
    return None if found is None or splits_words(source, found[1]) else found


def _kernels_cast(source: TensorSource, stored: torch.dtype, wanted: torch.dtype) -> bool:
    """The kernels refuse a value that overflows float16, where `copy_` gives an infinity."""
    return isinstance(source, StoredTensor) and stored in FLOAT_KINDS and wanted in (torch.bfloat16, torch.float32)
