import random

import pytest

from shardload.errors import CheckpointError
from shardload.storage.fetching import Fetcher
from shardload.storage.files import LocalFile
from shardload.stores.read_ahead import ReadAhead

DATA = random.Random(0).randbytes(1 << 20)


class CountedFile(LocalFile):
    def __init__(self, folder):
        (folder / "delta").write_bytes(DATA)
        super().__init__(folder / "delta")
        self.sizes, self.fails = [], False

    def read_into(self, requests):
        if self.fails:
            raise CheckpointError("The read has failed.")
        self.sizes += [len(buffer) for _, buffer in requests]
        super().read_into(requests)


def check_reads(ahead, file, *ranges):
    reads = [(file, start, memoryview(bytearray(size))) for start, size in ranges]
    ahead.read(reads, Fetcher())
    assert [bytes(buffer) for *_, buffer in reads] == [DATA[start : start + size] for start, size in ranges]


def test_reads_in_order_are_joined_up_to_the_end_of_the_file(tmp_path):
    ahead, file = ReadAhead(), CountedFile(tmp_path)
    for start in range(0, len(DATA), 4096):
        check_reads(ahead, file, (start, 4096))
    assert len(file.sizes) < 16
    assert sum(file.sizes) == len(DATA)


def test_scattered_reads_take_only_their_own_bytes(tmp_path):
    ahead, file = ReadAhead(), CountedFile(tmp_path)
    for start in range(0, 90_000, 3000):
        check_reads(ahead, file, (start, 1000))
    assert file.sizes == [1000] * 30


def test_any_ranges_give_their_bytes(tmp_path):
    ahead, file, choices = ReadAhead(), CountedFile(tmp_path), random.Random(1)
    for _ in range(300):
        check_reads(ahead, file, *[(choices.randrange(50_000), choices.randrange(1, 9000)) for _ in range(3)])


def test_a_failed_read_leaves_nothing_behind(tmp_path):
    ahead, file = ReadAhead(), CountedFile(tmp_path)
    file.fails = True
    with pytest.raises(CheckpointError):
        check_reads(ahead, file, (0, 1000))
    file.fails = False
    check_reads(ahead, file, (0, 1000))
