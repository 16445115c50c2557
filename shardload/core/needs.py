"""Which ranks of an exchange need which stored bytes. Every rank works this out alike."""

import zlib
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

Ranks = tuple[int, ...]
ADDRESS, HEIGHT, PITCH, SKIPPED, KEPT = range(5)
"""A table of needs has these for each window and field: its chunk's rows, and the bytes that it takes of each.

A field that a window lacks has no height.
"""
NEED_COLUMNS = KEPT + 1


class Needs(NamedTuple):
    """The distinct windows of all ranks."""

    rank_sets: list[Ranks]
    """The ranks of one set need just the same windows."""
    audiences: list[int]
    """Each is a bit mask of `rank_sets`."""
    windows: np.ndarray
    audience_of: np.ndarray

    def ranks_of(self, audience: int) -> Ranks:
        return tuple(sorted(rank for bit in _bits(self.audiences[audience]) for rank in self.rank_sets[bit]))

    def alike_chunks(self, field_kinds: np.ndarray) -> Iterator[np.ndarray]:
        """Group the chunks by their windows' audiences, and by the kinds of copies that their fields lie in.

        Each group has a row of window numbers for each chunk, in storage order, and a column for each audience.
        """
        rows = self.windows[..., :SKIPPED].reshape(len(self.windows), -1).T
        order = np.lexsort((self.windows[:, 0, SKIPPED], self.audience_of, *rows[::-1]))
        edges = _edges(rows[:, order])
        firsts = edges[:-1]
        counts = np.diff(edges)
        for count in np.unique(counts).tolist():
            chunks = order[firsts[counts == count, None] + np.arange(count)]
            kinds = field_kinds[chunks[:, 0]]
            keys = np.stack([kinds.min(1), kinds.max(1), *self.audience_of[chunks].T])
            by_key = np.lexsort(keys)
            for first, last in pairwise(_edges(keys[:, by_key]).tolist()):
                yield chunks[by_key[first:last]]


def who_needs_what(needs: Iterable[tuple[Ranks, np.ndarray]], field_count: int) -> Needs:
    """`needs` gives each set of ranks that need just the same windows, with those windows."""
    rank_sets: list[Ranks] = []
    masks: dict[bytes, int] = {}
    for ranks, windows in needs:
        bit = 1 << len(rank_sets)
        interned: dict[int, int] = {}  # with many ranks, a mask is a large number
        for key in window_keys(windows):
            mask = masks.get(key, 0) | bit
            masks[key] = interned.setdefault(mask, mask)
        rank_sets.append(ranks)
    audiences: dict[int, int] = {}
    audience_of = np.array([audiences.setdefault(mask, len(audiences)) for mask in masks.values()], np.int64)
    distinct = np.array(list(masks), _key_dtype(field_count)).view(np.int64).reshape(-1, field_count, NEED_COLUMNS)
    return Needs(rank_sets, list(audiences), distinct, audience_of)


def window_keys(windows: np.ndarray) -> list[bytes]:
    """Return a hashable key for each window."""
    keys: list[bytes] = windows.ravel().view(_key_dtype(windows.shape[1])).tolist()
    return keys


def pack_windows(windows: np.ndarray) -> bytes:
    """Like weights lie at like distances, so the differences between windows compress well."""
    return zlib.compress(np.diff(windows, axis=0, prepend=0).tobytes(), 1)


def unpack_windows(packed: bytes, field_count: int) -> np.ndarray:
    differences = np.frombuffer(zlib.decompress(packed), np.int64).reshape(-1, field_count, NEED_COLUMNS)
    return differences.cumsum(0)


def _key_dtype(field_count: int) -> np.dtype:
    return np.dtype(f"S{8 * NEED_COLUMNS * field_count}")


def _edges(keys: np.ndarray) -> np.ndarray:
    """Return the bounds of the runs of equal columns. No key is negative."""
    return np.flatnonzero(np.diff(keys, prepend=-1, append=-1).any(0))


def _bits(mask: int) -> Iterator[int]:
    while mask:
        bit = mask.bit_length() - 1
        yield bit
        mask ^= 1 << bit
