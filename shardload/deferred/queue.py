"""Gathering an engine's copies into batches. One batch is read in the background while the next is gathered."""

import threading
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from shardload.core.cold import is_cold
from shardload.core.compile import Copy
from shardload.core.destinations import writable
from shardload.core.loader import Loader, run_copies
from shardload.core.memory import advise_huge_pages
from shardload.core.run import Runner
from shardload.deferred.patterns import Pattern
from shardload.deferred.repeats import SlotCopies, SlotRun
from shardload.deferred.sources import Located, TensorSource, copy_of, locate
from shardload.deferred.views import StridedView, ViewedBox, whole_view
from shardload.deferred.writes import Writes, addresses_of
from shardload.kernels.native import FLOAT_KINDS
from shardload.storage.files import LocalFile
from shardload.storage.header import StoredTensor

# The first batch is small, so that reading starts early. Later ones are larger, since each costs a compilation.
_FIRST_BATCH_BYTES = 16 << 20
_GROWTH = 4
_LARGEST_BATCH_BYTES = 1 << 30
_MOST_CAST_BYTES = 32 << 20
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
        self._next = _QueuedCopies()
        self._running = _QueuedCopies()
        self._repeats = SlotCopies()
        """They are later than all copies in the batches that write the same memory."""
        self._batch_bytes = _FIRST_BATCH_BYTES
        self._storages: set[int] = set()
        self.bytes_read = self.bytes_read_whole = 0
        self.reads = 0
        """How often values were needed at once."""
        self.written: list[tuple[int, int]] = []
        """The addresses between which each copy writes."""

    @property
    def is_busy(self) -> bool:
        return bool(self._next.groups or self._running.groups or self._repeats.nbytes)

    def add(self, dst: torch.Tensor, source: TensorSource, view: StridedView) -> bool:
        """Queue `dst.copy_(view)`, where `dst` has the view's shape. Return False if the view is no box."""
        if self._loader is None or (located := locate(source, view)) is None or _is_freed(dst):
            return False
        with self._lock:
            if self._repeats.nbytes and self._repeats.writes.meets(dst, *addresses_of(dst)):
                self._queue_repeats()
            self._queue(dst, source, view.dtype, located)
            self._start_if_full()
        return True

    def repeat(self, pattern: Pattern, slot: int, source: TensorSource, start: int = 0) -> bool:
        """Queue a pattern's copy into a slot, from the expert that begins at the byte `start` of a source.

        Nothing is worked out until the neighbouring slots' copies are in. Return False if it cannot be queued.
        """
        elements, rest = divmod(start, pattern.view.dtype.itemsize)
        if self._loader is None or rest or not 0 <= slot < pattern.slot_count:
            return False
        with self._lock:
            if pattern not in self._repeats.by_pattern and not self._admit(pattern):
                return False
            repeats = self._repeats
            repeats.by_pattern[pattern][slot] = source, pattern.view.offset + elements
            repeats.nbytes += pattern.slot_bytes
            if repeats.nbytes + self._next.nbytes > self._batch_bytes:
                self._start_if_full()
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
        if (found := locate(source, view)) is None:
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
            self._queue_repeats()
            self._complete_batches()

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
            self._next, self._running, self._repeats = _QueuedCopies(), _QueuedCopies(), SlotCopies()
            if running.runner is not None:
                running.runner.stop()

    def _admit(self, pattern: Pattern) -> bool:
        with plain_torch():
            if _is_freed(pattern.places):
                return False
            if self._repeats.writes.meets(pattern.places, *addresses_of(pattern.places)):
                self._queue_repeats()
            self._repeats.admit(pattern)
        return True

    def _queue_repeats(self) -> None:
        repeats, self._repeats = self._repeats, SlotCopies()
        with plain_torch():
            for run in repeats.runs(_MOST_CAST_BYTES):
                self._queue_run(run)

    def _queue_run(self, run: SlotRun) -> None:
        places = run.pattern.places[run.first_slot :][: len(run.sources)]
        dtype = run.pattern.view.dtype
        stacked_view = run.stacked_view()
        if stacked_view and (located := locate(run.sources[0], stacked_view)):
            self._queue(places, run.sources[0], dtype, located)
            return
        views = run.views()
        boxes = list(map(locate, run.sources, views))
        if (first := boxes[0]) and (weights := _weights_if_alike(first, boxes)):
            self._queue(places, run.sources[0], dtype, first, weights)
            return
        for place, source, view, located in zip(places, run.sources, views, boxes, strict=True):
            if located:
                self._queue(place, source, dtype, located)
            else:
                self._complete_batches()
                place.copy_(self.read(source, view))
                self.note_copy(place)

    def _queue(
        self,
        dst: torch.Tensor,
        source: TensorSource,
        dtype: torch.dtype,
        located: Located,
        stacked: list[Any] | None = None,
    ) -> None:
        """Add a copy to the next batch. With `stacked` weights, `dst` has a place for each along its first axis."""
        start, stop = addresses_of(dst)
        if self._next.writes.meets(dst, start, stop) or self._running.writes.meets(dst, start, stop):
            self._complete_batches()
        if (address := dst.untyped_storage().data_ptr()) not in self._storages:
            self._storages.add(address)
            advise_huge_pages(dst)
        batch, into = self._next, dst
        if dst.dtype != dtype and not _kernels_cast(source, dtype, dst.dtype):
            into = torch.empty(dst.shape, dtype=dtype, device=dst.device)
            batch.casts.append((dst, into))
            batch.cast_bytes += into.nbytes
        kind, cut, weight = located
        tensors = list(into.unbind()) if stacked else [into]
        key = (kind, cut, into.dtype, tensors[0].stride(), into.device)
        group = batch.groups.get(key)
        if group is None:
            tensors[0] = writable(source.name, tensors[0])
            group = batch.groups[key] = _LikeCopies(source, cut, [], [])
        group.weights.extend(stacked or [weight])
        group.tensors.extend(tensors)
        batch.writes.add(dst, start, stop)
        self.written.append((start, stop))
        batch.nbytes += dst.nbytes
        if batch.cast_bytes > _MOST_CAST_BYTES:
            self._start_next()

    def _start_if_full(self) -> None:
        assert self._loader is not None
        if self._next.nbytes + self._repeats.nbytes > self._batch_bytes and not self._loader.exchanges:
            # Under an exchange, ranks share only what they ask for in the same round.
            self._batch_bytes = min(_GROWTH * self._batch_bytes, _LARGEST_BATCH_BYTES)
            self._queue_repeats()
            self._start_next()

    def _complete_batches(self) -> None:
        if self._next.groups:
            self._start_next()
        self._complete()

    def _may_write_to(self, tensor: torch.Tensor) -> bool:
        if tensor.is_meta or not tensor.numel():
            return False
        if not has_plain_memory(tensor):
            return True
        start, stop = addresses_of(tensor)
        return any(copies.writes.meets(tensor, start, stop) for copies in (self._next, self._running, self._repeats))

    def _start_next(self) -> bool:
        """Return False if no rank had anything to copy."""
        loader, batch = self._loader, self._next
        assert loader is not None
        with plain_torch():
            if loader.exchanges:
                self._complete()
                if not any(loader.comm.gather(bool(batch.groups), bool, "a round of lazy copies")):
                    return False
            runner = loader.compile(batch.copies())
            self._complete()
            batch.runner = runner
            self._running, self._next = batch, _QueuedCopies()
            # On a lone core, a reader that never waits would only take turns with the engine, which slows both.
            if loader.exchanges or (loader.threads == 1 and not runner.program.remote and not is_cold(runner.program)):
                self._complete()
            else:
                runner.start(beside_python=True)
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


def _weights_if_alike(first: Located, boxes: list[Located | None]) -> list[Any] | None:
    """Return the weight of each box, if all are copied as the first is."""
    first_kind, first_cut, _ = first
    weights = []
    for box in boxes:
        if box is None:
            return None
        kind, cut, weight = box
        if (kind, cut) != (first_kind, first_cut):
            return None
        weights.append(weight)
    return weights


def _is_freed(dst: torch.Tensor) -> bool:
    """Such a copy is left to torch, which says what is wrong."""
    storage = dst.untyped_storage()
    return addresses_of(dst)[1] > storage.data_ptr() + storage.nbytes()


def _kernels_cast(source: TensorSource, stored: torch.dtype, wanted: torch.dtype) -> bool:
    """The kernels refuse a value that overflows float16, where `copy_` gives an infinity."""
    return isinstance(source, StoredTensor) and stored in FLOAT_KINDS and wanted in (torch.bfloat16, torch.float32)
