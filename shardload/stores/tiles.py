"""A safetensors file's tiles. Each is a run of one tensor's bytes, so a rank needs only those of its own tensors."""

from collections.abc import Iterator

import msgspec
import numpy as np

from shardload.arrays import divided_up, interval_of, positions_within, starts_of
from shardload.storage.header import LENGTH_BYTES
from shardload.stores.manifest import LEAST_TILE_BYTES, MOST_TILE_BYTES

_LEAST_TILES = 128


class _Placed(msgspec.Struct, gc=False):
    data_offsets: tuple[int, int] = (0, 0)  # the metadata has none


def tile_bytes_for(model_bytes: int) -> int:
    """A small model gets small tiles, so that it can be cut among ranks too."""
    fitting = 1 << max(0, (model_bytes // _LEAST_TILES).bit_length() - 1)
    return min(max(fitting, LEAST_TILE_BYTES), MOST_TILE_BYTES)


class FileTiles:
    """A file's tiles, numbered in its order. A header that does not describe the whole file raises a ValueError."""

    def __init__(self, head: bytes, file_bytes: int, tile_bytes: int) -> None:
        names, bounds = _tensors_in(head, file_bytes)
        counts = divided_up(np.diff(bounds), tile_bytes)
        self.first_of = dict(zip(names, starts_of(counts).tolist(), strict=True))
        """The first tile of each tensor that is not empty."""
        starts = bounds[:-1].repeat(counts) + positions_within(counts) * tile_bytes
        self.edges: np.ndarray = np.append(starts, file_bytes)
        """Where each tile starts in the file, and where the last ends."""

    def __len__(self) -> int:
        return len(self.edges) - 1

    def touched_by(self, offsets: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Return the tiles that have a byte in any of some ranges."""
        depth = np.zeros(len(self.edges), np.int64)
        np.add.at(depth, interval_of(offsets, self.edges), 1)
        np.add.at(depth, self.edges.searchsorted(offsets + lengths), -1)
        return np.flatnonzero(depth.cumsum())


def _tensors_in(head: bytes, file_bytes: int) -> tuple[list[str], np.ndarray]:
    """Return the names of the tensors that are not empty, in the file's order, and the offsets between them."""
    placed = msgspec.json.decode(head[LENGTH_BYTES:], type=dict[str, _Placed])
    spans = sorted((*tensor.data_offsets, name) for name, tensor in placed.items())
    spans = [(start, stop, name) for start, stop, name in spans if start != stop]
    starts = [start for start, _, _ in spans]
    ends = [0, *(stop for _, stop, _ in spans)]
    if ends != [*starts, file_bytes - len(head)] or ends != sorted(ends):
        raise ValueError("its tensors do not fill it")
    return [name for _, _, name in spans], np.array(ends, np.int64) + len(head)


def runs_in(numbers: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield the first of each run of consecutive numbers, and the one after its last."""
    for run in np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1):
        if len(run):
            yield int(run[0]), int(run[-1]) + 1
