"""A safetensors file's tiles. Each is a run of one tensor's bytes, so a rank needs only those of its own tensors."""

from collections.abc import Iterator

import msgspec
import numpy as np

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
    """They are numbered in the order of the file. A header that does not describe all of it raises a ValueError."""

    def __init__(self, head: bytes, file_bytes: int, tile_bytes: int) -> None:
        placed = msgspec.json.decode(head[LENGTH_BYTES:], type=dict[str, _Placed])
        spans = sorted((*tensor.data_offsets, name) for name, tensor in placed.items() if any(tensor.data_offsets))
        spans = [span for span in spans if span[0] != span[1]]
        ends = [0, *(stop for _, stop, _ in spans)]
        if ends != [*(start for start, _, _ in spans), file_bytes - len(head)] or ends != sorted(ends):
            raise ValueError("its tensors do not fill it")
        edges = np.array(ends, np.int64) + len(head)
        counts = -(-np.diff(edges) // tile_bytes)
        firsts = counts.cumsum() - counts
        self.first_of = dict(zip((name for _, _, name in spans), firsts.tolist(), strict=True))
        """The first tile of each tensor that is not empty."""
        within = np.arange(counts.sum()) - firsts.repeat(counts)
        self.edges: np.ndarray = np.append(edges[:-1].repeat(counts) + within * tile_bytes, file_bytes)
        """Where each tile starts in the file, and where the last ends."""

    def __len__(self) -> int:
        return len(self.edges) - 1

    def touched_by(self, offsets: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Return the tiles that have a byte in any of some ranges."""
        depth = np.zeros(len(self.edges), np.int64)
        np.add.at(depth, self.edges.searchsorted(offsets, "right") - 1, 1)
        np.add.at(depth, self.edges.searchsorted(offsets + lengths), -1)
        return np.flatnonzero(depth.cumsum())


def runs_in(numbers: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield the first of each run of consecutive numbers, and the one after its last."""
    for run in np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1):
        if len(run):
            yield int(run[0]), int(run[-1]) + 1
