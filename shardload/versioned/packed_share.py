"""One rank's packed copy of what it last published. An export writes into it, and so yields the changes."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Self

import numpy as np
import torch
from xxhash import xxh3_64_hexdigest

from shardload.boxes import ceil_div
from shardload.core.memory import allocate
from shardload.ranks.topology import CPU
from shardload.storage.header import StoredTensor, TensorInfo
from shardload.storage.writer import bytes_of, lay_out
from shardload.stores.changes import ENTRY, take_changes, unchanged_entry
from shardload.stores.manifest import WholeFile
from shardload.stores.tiles import FileTiles, runs_in
from shardload.stores.version_files import VersionFile


class _SharedTensor(NamedTuple):
    data: np.ndarray
    word_bytes: int
    """A float changes as one word, and packed codes byte by byte."""
    first_tile: int
    """Among this rank's own."""


class PackedShare:
    """It has the bytes of the safetensors files that this rank would write in an export."""

    def __init__(self, files: Mapping[str, Sequence[TensorInfo]], tile_bytes: int) -> None:
        self.layout, self.tile_bytes = files, tile_bytes
        self.version_id: str | None = None
        """The version whose bytes it has, if any."""
        self.is_laid_out_as_stored = False
        """Its files are those of the store's last whole version."""
        self.images: dict[str, np.ndarray] = {}
        self.files: list[WholeFile] = []
        self._tensors: dict[str, _SharedTensor] = {}
        self._tiles: list[np.ndarray] = []
        for name, tensors in files.items():
            self._add_file(name, tensors)
        self._numbers = np.zeros(len(self._tiles), np.int64)
        """Each tile's number in the store."""
        self._lock = threading.Lock()
        self.begin(compares=False)

    def load(self, stored: Mapping[str, StoredTensor]) -> None:
        """Read a version's tensors, which may be in any of its files."""
        by_file: dict[VersionFile, list[tuple[int, memoryview]]] = {}
        for name, tensor in self._tensors.items():
            file = stored[name].file
            assert isinstance(file, VersionFile)
            count = ceil_div(len(tensor.data), self.tile_bytes)
            first = file.first_tile + file.tiles.first_of[name]
            self._numbers[tensor.first_tile : tensor.first_tile + count] = range(first, first + count)
            by_file.setdefault(file, []).append((stored[name].offset, tensor.data.data))
        for file, requests in by_file.items():
            file.read_into(requests)

    def number_as_whole(self, first_tile: int) -> None:
        """Number its tiles for a new whole version, in which they are consecutive from `first_tile` on."""
        self._numbers = first_tile + np.arange(len(self._tiles))

    def begin(self, compares: bool) -> None:
        """Get ready for an export. Unless it `compares`, that only replaces its bytes."""
        self.version_id, self._compares = None, compares
        self._entries = np.zeros(len(self._tiles), ENTRY)
        self._frames = [b""] * len(self._tiles)
        self._unfinished: dict[int, tuple[np.ndarray, int]] = {}
        """The new bytes of each tile that comes in several pieces, and how many of them are still to come."""

    def open_file(self, name: str, tensors: Sequence[TensorInfo]) -> AbstractContextManager[Self]:
        return nullcontext(self)

    def write(self, name: str, piece: torch.Tensor, start: int = 0) -> None:
        """Take consecutive elements of a tensor, as a `TensorWriter` would."""
        if not piece.numel():
            return
        tensor, new = self._tensors[name], np.frombuffer(bytes_of(piece), np.uint8)
        offset = start * piece.itemsize
        if not self._compares:
            tensor.data[offset : offset + len(new)] = new
            return
        while len(new):
            number, within = divmod(offset, self.tile_bytes)
            number += tensor.first_tile
            part = new[: self.tile_bytes - within]
            if (whole := self._completed(number, within, part)) is not None:
                self._entries[number], self._frames[number] = take_changes(
                    self._tiles[number], whole, tensor.word_bytes
                )
            offset, new = offset + len(part), new[len(part) :]

    def delta(self) -> tuple[bytes, list[tuple[int, int]]]:
        """Return this rank's delta file after an export, and the runs of tiles that it covers."""
        if not self._compares:
            self._entries[:] = list(map(unchanged_entry, self._tiles))
        order = self._numbers.argsort()
        entries, frames = self._entries[order], [self._frames[position] for position in order.tolist()]
        entries["start"] = entries.nbytes + entries["size"].cumsum() - entries["size"]
        self._frames = []
        return b"".join([entries.tobytes(), *frames]), list(runs_in(self._numbers[order]))

    def _add_file(self, name: str, tensors: Sequence[TensorInfo]) -> None:
        head, starts = lay_out(tensors)
        size = len(head) + sum(tensor.nbytes for tensor in tensors)
        image = self.images[name] = allocate([((size,), torch.uint8)], CPU)[0].numpy()
        image.data[: len(head)] = head
        tiles = FileTiles(head, size, self.tile_bytes)
        self.files.append(WholeFile(name, size, len(head), xxh3_64_hexdigest(head), len(tiles)))
        for tensor in tensors:
            if tensor.nbytes:
                data = image[len(head) + starts[tensor.name] :][: tensor.nbytes]
                word_bytes = min(tensor.dtype.itemsize, 4) if tensor.dtype.is_floating_point else 1
                first_tile = len(self._tiles) + tiles.first_of[tensor.name]
                self._tensors[tensor.name] = _SharedTensor(data, word_bytes, first_tile)
        self._tiles += np.split(image, tiles.edges)[1:-1]

    def _completed(self, number: int, within: int, part: np.ndarray) -> np.ndarray | None:
        """Return a tile's new bytes, if this part is the last of them."""
        size = len(self._tiles[number])
        if len(part) == size:
            return part
        with self._lock:
            new, awaited = self._unfinished.pop(number, (np.empty(size, np.uint8), size))
            new[within : within + len(part)] = part
            if awaited == len(part):
                return new
            self._unfinished[number] = new, awaited - len(part)
        return None
