"""Reading a weight that is spread over the chunks of a DCP folder as one file of its row-major bytes."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from shardload.boxes import Box, Shape, as_slices, boxes_of_flat_range, ceil_div, overlap, shape_of, volume
from shardload.storage.dcp_chunks import DataFiles
from shardload.storage.dcp_metadata import Chunk
from shardload.storage.fetching import Fetcher, Read
from shardload.storage.files import File
from shardload.storage.writer import bytes_of


class ChunkSlice(NamedTuple):
    """The elements of a chunk from `start` on, and the box of a weight that they fill."""

    chunk: Chunk
    start: int
    place: Box
    is_transposed: bool = False
    """They have the last two axes of their place in the other order."""


class ChunkedFile(File):
    """If a number is `added` to the saved values, they are float32, so that the sum is rounded only once."""

    visible = True

    def __init__(
        self, name: str, shape: Shape, dtype: torch.dtype, slices: Sequence[ChunkSlice], data: DataFiles, added: int = 0
    ) -> None:
        self.shape, self.dtype = shape, torch.promote_types(dtype, torch.float32) if added else dtype
        self._saved_dtype, self._slices, self._data, self._added = dtype, slices, data, added
        for chunk_slice in slices:
            data.check_fits(chunk_slice.chunk, dtype)
        files = self._files()
        size = math.prod(shape) * self.dtype.itemsize
        super().__init__(name, files[0].path if files else name, size, _digest(file.version for file in files))

    @property
    def distant(self) -> bool:
        return any(file.distant for file in self._files())

    def stamp(self) -> str:
        return _digest(file.stamp() for file in self._files())

    def read_into(self, requests: Iterable[tuple[int, memoryview]]) -> None:
        itemsize = self.dtype.itemsize
        for offset, buffer in requests:
            first, skipped = divmod(offset, itemsize)
            if self._added or skipped or len(buffer) % itemsize:
                values = torch.empty(ceil_div(skipped + len(buffer), itemsize), dtype=self._saved_dtype, device="cpu")
                self._read(first, bytes_of(values))
                values = values.to(self.dtype) + self._added if self._added else values
                buffer[:] = bytes_of(values)[skipped : skipped + len(buffer)]
            else:
                self._read(first, buffer)

    def _files(self) -> list[File]:
        return [self._data.files[name] for name in sorted({chunk_slice.chunk.file for chunk_slice in self._slices})]

    def _read(self, first: int, buffer: memoryview) -> None:
        """Fill a buffer with the saved values, from the element `first` on."""
        elements = np.frombuffer(buffer, f"V{self._saved_dtype.itemsize}")
        if self._saved_dtype.itemsize <= 8:
            elements = elements.view(f"u{self._saved_dtype.itemsize}")  # NumPy copies numbers faster than bytes
        for box in boxes_of_flat_range(self.shape, first, first + len(elements)):
            values, elements = elements[: volume(box)].reshape(shape_of(box)), elements[volume(box) :]
            if self._slices[0].is_transposed:
                for position, matrix in enumerate(box[0]):
                    assemble = partial(self._matrix, matrix, values.dtype)
                    values[position] = self._data.recent((self.name, matrix), assemble)[as_slices(box[1:])]
            else:
                self._read_box(box, values)

    def _matrix(self, index: int, dtype: np.dtype) -> np.ndarray:
        """Each row of a transposed matrix needs all that is saved of it, and the next reads will want the others."""
        values = np.empty(self.shape[1:], dtype)
        self._read_box((range(index, index + 1), *map(range, values.shape)), values[None])
        return values

    def _read_box(self, box: Box, values: np.ndarray) -> None:
        """Fill `values` with a box, which must be one run of elements in each slice."""
        reads: list[Read] = []
        staged = []
        for chunk, start, place, is_transposed in self._slices:
            if (common := overlap(place, box)) is None:
                continue
            in_slice, in_box = common
            target = values[as_slices(in_box)] if box else values
            target = target.swapaxes(-1, -2) if is_transposed else target
            landing = target if target.flags.c_contiguous else np.empty(target.shape, target.dtype)
            skipped = np.ravel_multi_index([indices.start for indices in in_slice], shape_of(place)) if box else 0
            file, offset = self._data.values(chunk, self._saved_dtype)
            offset += (start + int(skipped)) * landing.itemsize
            reads.append((file, offset, landing.reshape(-1).view(np.uint8).data))
            if landing is not target:
                staged.append((target, landing))
        with Fetcher() as fetcher:
            fetcher.read(reads)
        for target, landing in staged:
            target[...] = landing


def _digest(texts: Iterable[str]) -> str:
    return hashlib.blake2b(" ".join(texts).encode(), digest_size=12).hexdigest()
