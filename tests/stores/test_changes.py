"""A tile's changes, in C and in NumPy."""

import numpy as np
import pytest
import zstandard

from shardload.storage.buffers import addresses_of
from shardload.stores import changes


@pytest.fixture(params=["C", "NumPy"])
def either(request, monkeypatch):
    assert changes.HAS_C
    monkeypatch.setattr(changes, "HAS_C", request.param == "C")


def added(tile, entry, frame):
    entries, sizes = np.array([entry], changes.ENTRY), np.array([len(tile)])
    changes.check_entries(entries, sizes)
    changes.add_changes(entries, np.frombuffer(frame, np.uint8), addresses_of([tile.data]), sizes)
    return tile


@pytest.mark.parametrize("word_bytes", [1, 2, 4])
def test_changes_give_the_new_bytes(word_bytes, either):
    random = np.random.default_rng(word_bytes)
    for _ in range(60):
        words = int(2 ** random.uniform(0, 18)) // word_bytes + 1
        old = random.integers(0, 256, words * word_bytes, np.uint8)
        new, places = old.copy(), random.choice(words, int(words ** random.uniform()), replace=False)
        largest = 2 ** random.integers(1, 8 * word_bytes + 1)
        new.view(f"u{word_bytes}")[places] += random.integers(1, largest, len(places)).astype(f"u{word_bytes}")
        taken = old.copy()
        entry, frame = changes.take_changes(taken, new, word_bytes)
        assert entry[3] == len(places)
        assert taken.tobytes() == added(old, entry, frame).tobytes() == new.tobytes()


def test_a_frame_is_as_the_manual_describes_it(either):
    old = np.zeros(600, "<u2")
    new = old.copy()
    new[[0, 3, 599]] = 1, 0xFFFF, 300
    entry, frame = changes.take_changes(old.view(np.uint8), new.view(np.uint8), 2)
    assert entry[3:] == (3, 2, 2, 2)
    planes = [0, 2, 595 % 256], [0, 0, 595 // 256], [2, 1, 600 % 256], [0, 0, 600 // 256]
    assert zstandard.ZstdDecompressor().decompressobj().decompress(frame) == b"".join(map(bytes, planes))


def test_a_change_beyond_its_tile_is_refused(either):
    memory, frame = np.zeros(16, np.uint8), zstandard.compress(bytes([8, 2]))
    with pytest.raises(changes.Damaged):
        added(memory[:8], (0, 0, len(frame), 1, 1, 1, 1), frame)
    assert not memory.any()
