"""The changes to one tile: the gaps between the words that differ, and their differences, in one frame of zstd.

A difference is the new word minus the old, as integers, in zigzag order. Each byte of the gaps and of the differences
has a plane of its own, so that zstd gives each its own code.
"""

import threading

import numpy as np
import zstandard
from xxhash import xxh3_64_intdigest as checksum_of

from shardload.arrays import starts_of
from shardload.storage.buffers import memory_at

try:
    from shardload.stores import _native

    HAS_C = True
except ImportError:
    HAS_C = False

ENTRY = np.dtype(
    [
        ("checksum", "<u8"),  # of the tile's bytes after the changes
        ("start", "<u8"),  # of its frame, in the delta file
        ("size", "<u4"),
        ("count", "<u4"),
        ("word_bytes", "u1"),
        ("gap_bytes", "u1"),
        ("difference_bytes", "u1"),
    ]
)
"""A tile's line in the index of a delta file."""
_WORD_BYTES = (1, 2, 4)
_MOST_GAP_BYTES = 3
_WINDOW_BYTES = 1 << 21
_FRAME_OVERHEAD_BYTES = 1024
_LEAST_CHANGES_FOR_BLOCKS = 64  # with fewer, no plane is worth a code of its own
_per_thread = threading.local()

Entry = tuple[int, int, int, int, int, int, int]
"""The fields of one `ENTRY`."""


class Damaged(Exception):
    """Some changes cannot be what a publisher wrote. The caller finds out whose they are."""


def differing_words(first: np.ndarray, second: np.ndarray, word_bytes: int, most: int) -> np.ndarray | None:
    """Return the places at which two arrays of bytes differ, or None if there are more than `most`."""
    if not HAS_C:
        places = np.flatnonzero(first.view(f"u{word_bytes}") != second.view(f"u{word_bytes}"))
        return places if len(places) <= most else None
    places = np.empty(most, np.int64)
    count = _native.find(first, second, word_bytes, places)
    return places[:count] if count >= 0 else None


def unchanged_entry(tile: np.ndarray) -> Entry:
    return checksum_of(tile.data), 0, 0, 0, 0, 0, 0


def take_changes(old: np.ndarray, new: np.ndarray, word_bytes: int) -> tuple[Entry, bytes]:
    """Give a tile its new bytes. Return its entry, which has no start yet, and its frame."""
    places = differing_words(old, new, word_bytes, len(old))
    assert places is not None
    if not len(places):
        return unchanged_entry(old), b""

    planes = np.empty((_MOST_GAP_BYTES + word_bytes, len(places)), np.uint8)
    take_words = _native.take if HAS_C else _take_words
    gap_bytes, difference_bytes = map(_bytes_for, take_words(old, new, word_bytes, places, planes))
    frame = _compressed([*planes[:gap_bytes], *planes[_MOST_GAP_BYTES:][:difference_bytes]])
    return (checksum_of(old.data), 0, len(frame), len(places), word_bytes, gap_bytes, difference_bytes), frame


def expanded_bytes(entries: np.ndarray) -> np.ndarray:
    planes = entries["gap_bytes"].astype(np.int64) + entries["difference_bytes"]
    sizes: np.ndarray = planes * entries["count"]
    return sizes


def check_entries(entries: np.ndarray, tile_bytes: np.ndarray) -> None:
    """Refuse changes that claim more than their tiles hold, before they are read or expanded."""
    widths = entries["word_bytes"].astype(np.int64)
    is_sound = np.isin(widths, _WORD_BYTES) & (entries["count"] * widths <= tile_bytes)
    is_sound &= (entries["gap_bytes"] >= 1) & (entries["gap_bytes"] <= _MOST_GAP_BYTES)
    is_sound &= (entries["difference_bytes"] >= 1) & (entries["difference_bytes"] <= widths)
    is_sound &= (entries["size"] > 0) & (entries["size"] <= expanded_bytes(entries) + _FRAME_OVERHEAD_BYTES)
    if not is_sound.all():
        raise Damaged


def add_changes(entries: np.ndarray, frames: np.ndarray, addresses: np.ndarray, tile_bytes: np.ndarray) -> None:
    """Add the changes of checked entries, whose frames lie end to end, to the tiles at these addresses."""
    sizes = expanded_bytes(entries)
    stream = _expanded(frames, int(sizes.sum()))
    columns = [entries[name] for name in ("word_bytes", "count", "gap_bytes", "difference_bytes")]
    blocks = np.column_stack([addresses, tile_bytes, *columns, starts_of(sizes)])
    blocks = blocks[addresses.argsort()]  # sums have any order, so a tile gets all of its changes while it is cached
    all_fit = _native.add(blocks, stream) if HAS_C else all(_add_block(stream, *block) for block in blocks.tolist())
    if not all_fit:
        raise Damaged


def _take_words(
    old: np.ndarray, new: np.ndarray, word_bytes: int, places: np.ndarray, planes: np.ndarray
) -> tuple[int, int]:
    """Do what C does: copy the words, and fill all planes. Return the largest gap and the largest difference."""
    old_words = old.view(f"i{word_bytes}")
    new_words = new.view(f"i{word_bytes}")[places]
    differences = new_words - old_words[places]
    old_words[places] = new_words

    zigzags = ((differences << 1) ^ (differences >> (8 * word_bytes - 1))).view(f"u{word_bytes}")
    gaps = np.diff(places, prepend=-1) - 1
    planes[:_MOST_GAP_BYTES] = [gaps >> 8 * plane & 0xFF for plane in range(_MOST_GAP_BYTES)]
    planes[_MOST_GAP_BYTES:] = [zigzags >> 8 * plane & 0xFF for plane in range(word_bytes)]
    return int(gaps.max()), int(zigzags.max())


def _bytes_for(number: int) -> int:
    return max(1, (number.bit_length() + 7) // 8)


def _numbers_in(planes: np.ndarray) -> np.ndarray:
    numbers: np.ndarray = 256 ** np.arange(len(planes)) @ planes
    return numbers


def _compressed(planes: list[np.ndarray]) -> bytes:
    if not hasattr(_per_thread, "compressor"):
        # Short matches would only displace the planes' codes.
        settings = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, write_content_size=0)
        _per_thread.compressor = zstandard.ZstdCompressor(compression_params=settings)
    if len(planes[0]) < _LEAST_CHANGES_FOR_BLOCKS:
        planes = [np.concatenate(planes)]
    frame = _per_thread.compressor.compressobj(sum(map(len, planes)))
    blocks = [frame.compress(plane.data) + frame.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) for plane in planes[:-1]]
    return b"".join([*blocks, frame.compress(planes[-1].data), frame.flush()])


def _expanded(frames: np.ndarray, nbytes: int) -> np.ndarray:
    """No more than `nbytes` are expanded, whatever the frames claim."""
    stream = np.empty(nbytes, np.uint8)
    filled = 0
    decompressor = zstandard.ZstdDecompressor(max_window_size=_WINDOW_BYTES)
    reader = decompressor.stream_reader(frames.data, read_across_frames=True)
    try:
        while filled < nbytes and (count := reader.readinto(stream[filled:].data)):
            filled += count
    except zstandard.ZstdError:
        raise Damaged from None
    if filled < nbytes:
        raise Damaged
    return stream


def _add_block(
    stream: np.ndarray,
    address: int,
    tile_bytes: int,
    word_bytes: int,
    count: int,
    gap_bytes: int,
    difference_bytes: int,
    offset: int,
) -> bool:
    """Do for one entry what C does. Return False if its changes run past the tile."""
    planes = stream[offset : offset + count * (gap_bytes + difference_bytes)].reshape(-1, count).astype(np.int64)
    gaps = _numbers_in(planes[:gap_bytes])
    zigzags = _numbers_in(planes[gap_bytes:])
    places = (gaps + 1).cumsum() - 1
    words = np.frombuffer(memory_at(address, tile_bytes), f"u{word_bytes}", tile_bytes // word_bytes)
    if places[-1] >= len(words):
        return False
    words[places] += ((zigzags >> 1) ^ -(zigzags & 1)).astype(words.dtype)
    return True
