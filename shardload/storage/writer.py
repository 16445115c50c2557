"""Writing a safetensors file piece by piece, so that no tensor need ever be whole in memory."""

import fcntl
import mmap
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import msgspec
import torch

from shardload.errors import CheckpointError
from shardload.storage.buffers import as_bytes
from shardload.storage.header import DTYPE_CODES, LENGTH_BYTES, TensorInfo, dtype_name

FLUSH_BYTES = 32 << 20
_DIRECT_BYTES = 256 << 20


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Return a tensor's row-major bytes, without a copy if it is contiguous and on the CPU."""
    return as_bytes(tensor.detach().contiguous().cpu()).numpy().data


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError, such as a full disk, into a CheckpointError that names `path`."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"{path} cannot be written: {error.strerror or error}. Fix that, or choose another destination, "
            "and run this again."
        ) from None


def start_writeback(descriptor: int) -> None:
    """Start the disk on what is written, so that the final sync has little left to wait for."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def write_file(path: Path, data: memoryview) -> None:
    """Write bytes that are all in memory. The caller syncs the file."""
    with path.open("wb") as file:
        is_large = len(data) > FLUSH_BYTES
        written = _write_directly(file.fileno(), data) if is_large else 0
        for start in range(written, len(data), FLUSH_BYTES):
            file.write(data[start : start + FLUSH_BYTES])
            if is_large:
                start_writeback(file.fileno())


def _write_directly(descriptor: int, data: memoryview) -> int:
    """Write whole pages past the page cache, for as long as the file system takes them. Return how many bytes."""
    pages = data[: len(data) - len(data) % mmap.PAGESIZE]
    written = 0
    with suppress(OSError):  # any lasting fault shows in the writes that follow
        fcntl.fcntl(descriptor, fcntl.F_SETFL, getattr(os, "O_DIRECT", 0))
        while written < len(pages):
            written += os.write(descriptor, pages[written : written + _DIRECT_BYTES])
    fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
    return written


def lay_out(tensors: Iterable[TensorInfo], metadata: Mapping[str, str] | None = None) -> tuple[bytes, dict[str, int]]:
    """Return how a file of these tensors begins, and where each starts after that."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    starts, end = {}, 0
    # Wide elements first, as the format's own writer has them, so that every tensor is aligned.
    for tensor in sorted(tensors, key=lambda tensor: -tensor.dtype.itemsize):
        name = tensor.name
        if tensor.dtype not in DTYPE_CODES:
            raise CheckpointError(f"{name} is {dtype_name(tensor.dtype)}, which safetensors cannot store.")
        starts[name], end = end, end + tensor.nbytes
        entries[name] = {"dtype": DTYPE_CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": (starts[name], end)}
    header = msgspec.json.encode(entries)
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(LENGTH_BYTES, "little") + header, starts


class TensorWriter:
    """Writes a new file of these tensors. Any thread may write any piece, once and in any order."""

    def __init__(self, path: Path, tensors: Iterable[TensorInfo], metadata: Mapping[str, str] | None = None) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._written = 0
        self._tensors = {tensor.name: tensor for tensor in tensors}
        self._unwritten = {name: tensor.nbytes for name, tensor in self._tensors.items()}
        self._header, self._starts = lay_out(self._tensors.values(), metadata)
        self._syncing: threading.Thread | None = None
        self._sync_error: OSError | None = None
        with writing(path):
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)

    def write(self, name: str, piece: torch.Tensor, start: int = 0) -> None:
        """Write consecutive elements of the tensor `name`, from element `start` in row-major order."""
        tensor = self._tensors[name]
        data = bytes_of(piece)
        offset = start * tensor.dtype.itemsize
        if piece.dtype != tensor.dtype or not 0 <= offset <= tensor.nbytes - len(data):
            raise ValueError(f"{piece.numel()} {piece.dtype} elements from {start} are no piece of {tensor}.")
        self._put(data, len(self._header) + self._starts[name] + offset)
        with self._lock:
            self._unwritten[name] -= len(data)
            before, self._written = self._written, self._written + len(data)
        if before // FLUSH_BYTES != (before + len(data)) // FLUSH_BYTES:
            start_writeback(self._descriptor)
            self._start_syncing()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Write the header last, so that a file that was cut off is not taken for a safetensors file."""
        try:
            if self._syncing is not None:
                self._syncing.join()
            if error is None:
                if incomplete := [name for name, count in self._unwritten.items() if count]:
                    raise ValueError(f"{self._path}: {incomplete[0]} was not written exactly once.")
                self._put(memoryview(self._header), 0)
                with writing(self._path):
                    if self._sync_error is not None:  # the system reports it only once
                        raise self._sync_error
                    os.fsync(self._descriptor)
        finally:
            os.close(self._descriptor)

    def _start_syncing(self) -> None:
        """A disk has a cache of its own, which it may empty only when it is asked to."""
        with self._lock:
            if self._syncing is None or not self._syncing.is_alive():
                thread = threading.Thread(target=self._sync, name="shardload-sync", daemon=True)
                thread.start()
                self._syncing = thread

    def _sync(self) -> None:
        try:
            os.fdatasync(self._descriptor)
        except OSError as error:
            self._sync_error = error

    def _put(self, data: memoryview, offset: int) -> None:
        with writing(self._path):
            while len(data):
                count = os.pwrite(self._descriptor, data, offset)
                data, offset = data[count:], offset + count


def save_tensors(path: Path, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str] | None = None) -> None:
    """Save tensors of any strides and on any device. At most one is copied at a time."""
    described = (TensorInfo(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items())
    with TensorWriter(path, described, metadata) as writer:
        for name, tensor in tensors.items():
            writer.write(name, tensor)
