"""Damaged and forged stores. What loads must be the version that was published, and must take bounded memory.

A forgery has new checksums for its manifests and headers. Only those of the tiles stay, which vouch for the values.
"""

import json
import shutil
import tempfile
import tracemalloc
from contextlib import suppress
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import zstandard
from xxhash import xxh3_64_hexdigest

from shardload import CheckpointError, open_checkpoint
from shardload.checkpoint.discovery import FileDiscovery
from shardload.cli.check import diagnose
from shardload.ranks.communicator import Communicator
from shardload.storage.buffers import addresses_of
from shardload.stores import changes
from tests.fuzzing.parsers import mutated
from tests.support.checking import same_bits, stored_tensors
from tests.support.making import write
from tests.support.steps import publish_steps

_SAMPLE = tempfile.TemporaryDirectory()
_MOST_BYTES = 8 << 20
_VERSIONS = 3


@cache
def _sample():
    """Return a store, and the tensors of its newest version."""
    folder, generator = Path(_SAMPLE.name), torch.Generator().manual_seed(0)
    kinds = {
        "a.weight": ((70, 64), torch.bfloat16),
        "b.weight": ((33, 40), torch.float32),
        "b.bias": ((3,), torch.bfloat16),
    }
    state = {name: torch.randn(shape, generator=generator).to(dtype) for name, (shape, dtype) in kinds.items()}
    write(like := folder / "like", state)
    exports = publish_steps(state, open_checkpoint(like).config, like, folder / "store", folder, _VERSIONS)
    return folder / "store", stored_tensors(exports[_VERSIONS])


def manifest_in(store, version):
    return json.loads((store / f"versions/{version:08}.json").read_bytes())["manifest"]


def seal(store, version, text):
    envelope = b'{"format":1,"checksum":"%b","manifest":%b}' % (xxh3_64_hexdigest(text).encode(), text)
    (store / f"versions/{version:08}.json").write_bytes(envelope)


def forge_frame(store, version, row, frame, **fields):
    """Give an entry of a version's only delta file another frame and other fields. Return the file."""
    manifest, (path,) = manifest_in(store, version), store.glob(f"data/{version:08}-*/*.delta")
    data = bytearray(path.read_bytes() + frame)
    for name, number in {"start": len(data) - len(frame), "size": len(frame), **fields}.items():
        np.frombuffer(data, changes.ENTRY, row + 1)[name][row] = number
    path.write_bytes(data)
    manifest["deltas"][0]["size"] = len(data)
    seal(store, version, json.dumps(manifest).encode())
    return path


def _any_file(rng, store):
    path = rng.choice(sorted([*store.glob("data/*/*"), *store.glob("versions/*")], key=str))
    data = path.read_bytes()
    at, noise = rng.randrange(len(data)), rng.randbytes(rng.choice([1, 1, 8]))
    path.write_bytes(rng.choice([data[:at], data + noise, *[data[:at] + noise + data[at + len(noise) :]] * 4]))


def _manifest(rng, store):
    path = store / f"versions/{rng.randint(1, _VERSIONS):08}.json"
    path.write_bytes(mutated(rng, path.read_bytes()))


def _forged_manifest(rng, store):
    version = rng.randint(1, _VERSIONS)
    seal(store, version, mutated(rng, json.dumps(manifest_in(store, version)).encode()))


def _forged_header(rng, store):
    manifest, (path,) = manifest_in(store, 1), store.glob("data/*/*.safetensors")
    listed, data = manifest["files"][0], path.read_bytes()
    text = mutated(rng, data[8 : listed["head_bytes"]])
    head = (len(text) + rng.choice([0] * 9 + [-1, 1, 1 << 26])).to_bytes(8, "little") + text
    size = path.write_bytes(head + data[listed["head_bytes"] :])
    listed |= {"size": size, "head_bytes": len(head), "head_checksum": xxh3_64_hexdigest(head)}
    seal(store, 1, json.dumps(manifest).encode())


def _entry(rng, store):
    (path,) = store.glob(f"data/{rng.randint(1, _VERSIONS):08}-*/*.delta")
    data, name = bytearray(path.read_bytes()), rng.choice(changes.ENTRY.names)
    column, row = np.frombuffer(data, changes.ENTRY, 6)[name], rng.randrange(6)
    old, limit = int(column[row]), 256**column.itemsize
    column[row] = (
        rng.choice([0, 1, 2, 3, 4, old + 1, old - 1, 2 * old, limit // 2, -1, rng.choice(column.tolist())]) % limit
    )
    path.write_bytes(data)


def _forged_frame(rng, store):
    """These pass the checks of the index, so they reach the code that adds changes."""
    word_bytes, count = rng.choice([1, 2, 4]), rng.choice([1, 2, 3, 100, 1024])
    gap_bytes, difference_bytes = rng.randint(1, 3), rng.randint(1, word_bytes)
    gaps = np.zeros(count, "<u4")
    ends = [
        4096 // word_bytes,
        6 // word_bytes,
        768 // word_bytes,
        1184 // word_bytes,
        1 << 24,
    ]  # of the tiles, and beyond
    gaps[rng.randrange(count)] = max(0, rng.choice(ends) - count + rng.choice([-1, 0, 0, 1]))
    planes = gaps.view(np.uint8).reshape(-1, 4).T[:gap_bytes].tobytes() + rng.randbytes(count * difference_bytes)
    planes = rng.choice([planes] * 4 + [planes[:-1], planes + bytes(1 << 24)])
    widths = {"word_bytes": word_bytes, "gap_bytes": gap_bytes, "difference_bytes": difference_bytes}
    forge_frame(store, rng.randint(2, _VERSIONS), rng.randrange(6), zstandard.compress(planes), count=count, **widths)


def _round_trip(rng):
    """The C on buffers of any length, whose ends the sanitizer watches."""
    word_bytes = rng.choice([1, 2, 4])
    old = np.frombuffer(rng.randbytes(word_bytes * rng.randint(1, 300)), np.uint8).copy()
    new, tile = old.copy(), old.copy()
    new[rng.choices(range(len(new)), k=rng.randrange(40))] += 1
    new[-1] += 100
    places = np.flatnonzero(old.view(f"u{word_bytes}") != new.view(f"u{word_bytes}"))
    assert changes.differing_words(old, new, word_bytes, len(places)).tolist() == places.tolist()
    assert changes.differing_words(old, new, word_bytes, len(places) - 1) is None
    entry, frame = changes.take_changes(old, new, word_bytes)
    addresses, frames = addresses_of([tile.data]), np.frombuffer(frame, np.uint8)
    changes.add_changes(np.array([entry], changes.ENTRY), frames, addresses, np.array([len(tile)]))
    assert tile.tobytes() == new.tobytes()


def _judge(store, expected, damage):
    problems = ["it cannot be opened"]
    with suppress(CheckpointError):
        problems = diagnose(FileDiscovery(Communicator(), store), deep=True)
    try:
        tensors = dict(open_checkpoint(store).stream(device="cpu"))
    except CheckpointError:
        assert problems, "check passes what a load refuses"
        return "refused"
    if damage is _forged_header:  # it may give the same bytes other names, shapes and dtypes
        tensors, expected = (
            {"all": torch.cat([tensor.view(-1).view(torch.uint8) for tensor in own]).sort()[0]}
            for own in (tensors.values(), expected.values())
        )
    assert tensors.keys() == expected.keys()
    assert all(same_bits(tensors[name], expected[name]) for name in expected)
    return "right"


def case(rng, folder):
    sample, expected = _sample()
    store = shutil.copytree(sample, folder / "store")
    damage = rng.choice(
        [_any_file, _manifest, _forged_manifest, _forged_manifest, _forged_header, _entry, _forged_frame]
    )
    damage(rng, store)
    with mock.patch.object(changes, "HAS_C", changes.HAS_C and rng.random() < 0.8):
        _round_trip(rng)
        tracemalloc.start()
        try:
            outcome = _judge(store, expected, damage)
            assert (peak := tracemalloc.get_traced_memory()[1]) < _MOST_BYTES, peak
        finally:
            tracemalloc.stop()
    return outcome
