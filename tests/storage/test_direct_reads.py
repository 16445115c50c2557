"""Direct reads give a file's bytes at any offset, length and address, and touch nothing else."""

import os
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from shardload import CheckpointError
from shardload.core.batch import STAGED
from shardload.core.memory import huge_buffer
from shardload.storage import reading
from shardload.storage.files import LocalFile
from shardload.storage.presence import Presence
from shardload.storage.reading import BLOCK_BYTES, OpenFile, any_is_cold, open_for_reads
from tests.support.caching import cached_share, evict, skip_without_direct_reads

pytestmark = pytest.mark.skipif(not reading.CAN_READ, reason="needs the C module")
SIZE = (6 << 20) + 777
DATA = np.random.default_rng(0).integers(1, 256, SIZE, np.uint8)
NOBODY = 65534


@pytest.fixture
def path(tmp_path):
    skip_without_direct_reads(tmp_path)
    DATA.tofile(tmp_path / "data")
    evict(tmp_path / "data")
    return tmp_path / "data"


def aligned(nbytes):
    return torch.frombuffer(huge_buffer(nbytes), dtype=torch.uint8)


def check_reads(opened, ranges, shifts=None, readers=1, bounce_bytes=1 << 20):
    """Read each (offset, length) to its own place, `shift` bytes further into a block than it is in the file."""
    rows, end = [], 0
    for number, (offset, length) in enumerate(ranges):
        target = end + 1 + (offset + (shifts[number] if shifts else 0) - end - 1) % BLOCK_BYTES
        rows.append((0, offset, length, STAGED if number % 2 else 0, target))
        end = target + length
    memory, bounce = aligned(end + BLOCK_BYTES), aligned(bounce_bytes + BLOCK_BYTES)
    opened.read(np.array(rows), memory.data_ptr(), np.array([memory.data_ptr()]), readers, bounce[:bounce_bytes])
    expected = np.zeros(len(memory), np.uint8)
    for _, offset, length, _, target in rows:
        expected[target : target + length] = DATA[offset : offset + length]
    assert np.array_equal(memory, expected)
    assert not bounce[bounce_bytes:].any()
    return bounce


def random_ranges(random):
    """Most follow each other. The last may end with the file."""
    largest = random.choice([10, 5000, 20_000, 1 << 20])
    offset, ranges = int(random.choice([0, BLOCK_BYTES, random.integers(1 << 20)])), []
    for _ in range(random.choice([1, 5, 300])):
        length = min(SIZE - offset, int(random.choice([random.integers(largest), BLOCK_BYTES, 3 * BLOCK_BYTES])))
        ranges.append((offset, length))
        gap = random.integers(-5000, 5000) if random.random() < 0.01 * random.choice([0, 20]) else 0
        offset = int(np.clip(offset + length + gap, 0, SIZE))
    tail = int(random.integers(9000))
    return [*ranges, (SIZE - tail, tail)]


@pytest.mark.parametrize("seed", range(4))
def test_any_ranges_are_read_and_stay_out_of_the_cache(seed, path):
    random = np.random.default_rng(seed)
    with open_for_reads(LocalFile(path), direct=True) as opened:
        for _ in range(25):
            ranges = random_ranges(random)
            shifts = random.choice([0, 0, 0, 1, 8, 512], len(ranges)).tolist()
            readers = int(random.choice([1, 3]))
            check_reads(opened, ranges, shifts, readers, readers * int(random.choice([1, 2, 5, 300])) * BLOCK_BYTES)
    assert cached_share(path) == 0


def test_only_the_edges_of_an_aligned_read_are_bounced(path):
    with open_for_reads(LocalFile(path), direct=True) as opened:
        bounce = check_reads(opened, [(100, 3 << 20)])
    assert bounce.count_nonzero() == 2 * BLOCK_BYTES


def test_cached_bytes_are_not_read_again(path):
    path.read_bytes()
    with open_for_reads(LocalFile(path), direct=True) as opened:
        assert not check_reads(opened, [(100, 3 << 20)], [1]).any()


def test_bytes_that_are_not_yet_on_the_disk_are_seen(path):
    with open(path, "r+b", buffering=0) as file:
        os.pwrite(file.fileno(), bytes(10), 5000)
        evict(path)
        os.pwrite(file.fileno(), DATA[5000:5010], 5000)
    with open_for_reads(LocalFile(path), direct=True) as opened:
        assert check_reads(opened, [(1, SIZE - 1)], [1]).any()


def test_a_file_that_has_shrunk_is_an_error(path):
    file = LocalFile(path)
    os.truncate(path, SIZE - 1)
    with pytest.raises(CheckpointError, match="has changed"), open_for_reads(file, direct=True) as opened:
        check_reads(opened, [(1 << 20, SIZE - (1 << 20))])


def test_reads_that_the_file_system_refuses_are_made_through_the_cache(path):
    direct = os.open(path, os.O_RDONLY | os.O_DIRECT)
    with open(path, "rb") as file:
        check_reads(OpenFile(file.fileno(), (direct, 1, 1)), [(3, 1 << 20)], [1])  # no disk has such blocks
    os.close(direct)
    assert cached_share(path, [(0, 1 << 20)]) == 1


@pytest.mark.parametrize("refusal", ["no O_DIRECT", "EINVAL", "replaced"])
def test_a_file_that_cannot_be_opened_for_direct_reads_is_read_through_the_cache(refusal, path, monkeypatch):
    real_open, other = os.open, path.with_name("other")
    DATA[::-1].tofile(other)

    def refuse(name, flags):
        if refusal == "EINVAL":
            raise OSError(22, "Invalid argument")
        return real_open(other, flags)

    if refusal == "no O_DIRECT":
        monkeypatch.delattr(os, "O_DIRECT")
    else:
        monkeypatch.setattr(os, "open", refuse)
    with open_for_reads(LocalFile(path), direct=True) as opened:
        check_reads(opened, [(0, SIZE)])
    assert cached_share(path) == 1


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs /dev/shm")
def test_a_file_in_memory_is_never_cold():
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as stored:
        DATA.tofile(stored.name)
        file = LocalFile(Path(stored.name))
        assert not any_is_cold(file, [(0, SIZE)])
        with open_for_reads(file, direct=True) as opened:
            check_reads(opened, [(7, SIZE - 7)])


def test_looking_at_the_cache_does_not_fill_it(path):
    assert any_is_cold(LocalFile(path), [(0, SIZE)])
    assert cached_share(path) == 0
    path.read_bytes()
    assert not any_is_cold(LocalFile(path), [(0, SIZE), (SIZE - 1, 1)])


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to become another user")
def test_another_users_file_is_known_to_be_cold_or_cached(path):
    def is_cold_for_nobody():
        with open(path, "rb") as file:
            os.seteuid(NOBODY)
            try:
                # A fast disk may have the page before the read gives up.
                return any(reading._native.is_cold(file.fileno(), at << 20, 1 << 20) for at in range(6))
            finally:
                os.seteuid(0)

    path.chmod(0o644)
    assert is_cold_for_nobody()
    assert cached_share(path) < 0.1
    path.read_bytes()
    assert not is_cold_for_nobody()


def test_a_process_can_fork_during_direct_reads_and_its_child_can_read(path):
    failures = []

    def read_on():
        try:
            for _ in range(10):
                check_reads(opened, [(5, SIZE - 5)], readers=3)
        except BaseException as error:
            failures.append(error)

    with open_for_reads(LocalFile(path), direct=True) as opened:
        memory, bounce = aligned(BLOCK_BYTES), aligned(BLOCK_BYTES)
        thread = threading.Thread(target=read_on)
        thread.start()
        for _ in range(5):
            if not (child := os.fork()):
                try:
                    opened.read(np.array([[0, 1, 9, STAGED, 0]]), memory.data_ptr(), np.zeros(1), 1, bounce)
                    os._exit(bytes(memory.numpy()[:9]) != bytes(DATA[1:10]))
                finally:
                    os._exit(2)
            assert os.waitpid(child, 0)[1] == 0
        thread.join()
    assert not failures


def test_readers_of_one_folder_meet_only_while_both_are_present(path):
    first = Presence(str(path.parent))
    assert not first.has_met_others()
    second = Presence(str(path.parent))
    assert first.has_met_others()
    assert second.has_met_others()
    first.close()
    second.close()
    for folder in (path.parent, path.parent / "missing"):
        later = Presence(str(folder))
        assert not later.has_met_others()
        later.close()
