"""Threads read local files in C."""

import os

import numpy as np
import pytest
import torch

from shardload import CheckpointError, Layout, load_shard, open_checkpoint
from shardload.core.batch import STAGED
from shardload.storage import reading
from tests.support.checking import assert_same_weights
from tests.support.making import write

pytestmark = pytest.mark.skipif(not reading.CAN_READ, reason="needs the C module")


@pytest.fixture
def tensors(monkeypatch):
    monkeypatch.setenv("SHARDLOAD_THREADS", "3")
    generator = torch.Generator().manual_seed(0)
    return {f"t{number}": torch.randn(rows, 1000, generator=generator) for number, rows in enumerate([3, 900, 70] * 4)}


@pytest.mark.parametrize("threads", [1, 2, 5, 64])
def test_readers_share_ranges_at_any_byte(threads, tmp_path):
    random = np.random.default_rng(threads)
    data = random.integers(0, 256, 8 << 20, np.uint8)
    data.tofile(tmp_path / "data")
    lengths = np.array([0, 1, 3 << 20, 77, 0, 2 << 20, 4097])
    offsets, places = random.integers(0, 4 << 20, len(lengths)), lengths.cumsum() - lengths
    into = np.resize([STAGED, 0], len(lengths))
    staged, direct = torch.zeros(2, lengths.sum(), dtype=torch.uint8)
    with open(tmp_path / "data", "rb") as file:
        reads = np.stack([0 * lengths, offsets, lengths, into, places], 1)
        reading.OpenFile(file.fileno()).read(reads, staged.data_ptr(), np.array([direct.data_ptr()]), threads)
    expected = np.concatenate([data[at : at + size] for at, size in zip(offsets, lengths, strict=True)])
    assert np.array_equal(staged, expected * (into == STAGED).repeat(lengths))
    assert np.array_equal(direct, expected * (into != STAGED).repeat(lengths))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["direct", "staged"])
def test_threads_load_what_was_saved(dtype, tensors, tmp_path):
    shard = load_shard(write(tmp_path, tensors), Layout(), dtype=dtype)
    assert_same_weights(shard.tensors, {name: tensor.to(dtype) for name, tensor in tensors.items()})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["direct", "staged"])
def test_a_file_that_shrinks_during_a_load_is_an_error(dtype, tensors, tmp_path, monkeypatch):
    checkpoint, read = open_checkpoint(write(tmp_path, tensors)), reading._native.read

    def read_then_shrink(*arguments):
        read(*arguments)
        os.truncate(tmp_path / "model.safetensors", 5000)

    monkeypatch.setattr(reading._native, "read", read_then_shrink)
    with pytest.raises(CheckpointError, match=r"model.safetensors has changed .* and has 5000"):
        load_shard(checkpoint, Layout(), dtype=dtype)


def test_a_read_that_fails_names_the_file(tensors, tmp_path, monkeypatch):
    checkpoint, read = open_checkpoint(write(tmp_path, tensors)), reading._native.read
    monkeypatch.setattr(reading._native, "read", lambda descriptor, *rest: read(-1, *rest))
    with pytest.raises(CheckpointError, match=r"model.safetensors cannot be read: Bad file descriptor"):
        load_shard(checkpoint, Layout(), dtype=torch.bfloat16)
