"""The safetensors writer."""

import errno
import mmap
import os
import random

import pytest
import torch
from safetensors.torch import load_file

from shardload.errors import CheckpointError
from shardload.storage.header import TensorInfo
from shardload.storage.writer import TensorWriter, save_tensors, write_file
from tests.support.checking import assert_same_weights


def test_safetensors_reads_what_is_saved(tmp_path):
    values = torch.arange(24.0).view(2, 3, 4)
    tensors = {"é": values.mT, "fp8": values.to(torch.float8_e4m3fn)[0, 0, :3], "scalar": torch.tensor(7)}
    tensors |= {"empty": torch.ones(0, 3), "bf16": values.bfloat16()[:, 1], "flags": values > 3}
    save_tensors(tmp_path / "file", tensors)
    assert_same_weights(load_file(tmp_path / "file"), tensors)


def test_pieces_go_in_any_order_and_none_may_be_left_out(tmp_path):
    described, values = [TensorInfo("x", torch.int64, (2, 3))], torch.arange(6).view(2, 3)
    with TensorWriter(tmp_path / "whole", described) as writer:
        writer.write("x", values[1], 3)
        writer.write("x", values[0])
    assert torch.equal(load_file(tmp_path / "whole")["x"], values)
    with pytest.raises(ValueError, match="x was not written"), TensorWriter(tmp_path / "half", described) as writer:
        writer.write("x", values[1], 3)


@pytest.mark.parametrize("start", [0, 1], ids=["whole pages", "memory that direct writes refuse"])
@pytest.mark.parametrize("size", [0, 100, 5 * mmap.PAGESIZE, 5 * mmap.PAGESIZE + 77])
def test_a_file_has_all_of_its_bytes_however_they_are_written(start, size, tmp_path, monkeypatch):
    monkeypatch.setattr("shardload.storage.writer.FLUSH_BYTES", 1000)
    monkeypatch.setattr("shardload.storage.writer._DIRECT_BYTES", 2 * mmap.PAGESIZE)
    data = memoryview(mmap.mmap(-1, 6 * mmap.PAGESIZE))[start : start + size]
    data[:] = random.Random(size).randbytes(size)
    write_file(tmp_path / "file", data)
    assert (tmp_path / "file").read_bytes() == data


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="nothing is synced early here")
def test_a_disk_error_in_an_early_sync_fails_the_file(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr("shardload.storage.writer.FLUSH_BYTES", 64)
    monkeypatch.setattr(os, "fdatasync", fail)
    with pytest.raises(CheckpointError, match="cannot be written: Input/output error"):
        save_tensors(tmp_path / "model.safetensors", {"weight": torch.zeros(100)})
