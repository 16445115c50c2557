"""The simulator reports what it should, so that a test without faults means something."""

import pytest
import torch
import torch.distributed as dist

from shardload.kernels.dispatch import runs_in_triton
from tests.support.clusters import needs_simulator, simulator, with_gpus

pytestmark = needs_simulator


def race(rank):
    values = torch.zeros(8, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        values.add_(1)
    return True


def test_a_race_fails_the_test():
    with pytest.raises(AssertionError, match="race: add"):
        with_gpus(1).run(race)


def download(rank):
    pinned = torch.zeros(4, pin_memory=True)
    pinned.copy_(torch.ones(4, device="cuda"), non_blocking=True)
    early = pinned.isnan().all().item()
    torch.cuda.current_stream().synchronize()
    return early, pinned.tolist()


def test_a_download_arrives_only_after_a_wait():
    assert with_gpus(1).run(download) == [(True, [1.0] * 4)]


def add_up(rank):
    total = torch.full((2,), rank + 1.0, device="cuda")
    dist.all_reduce(total)
    return total.tolist(), simulator().contexts()


def test_nccl_needs_a_gpu_for_each_rank():
    assert with_gpus(2).run(add_up) == [([3.0, 3.0], {0}), ([3.0, 3.0], {1})]
    with pytest.raises(dist.DistBackendError, match="Duplicate GPU"):
        with_gpus(2, gpus=1).run(add_up)


def launch_a_kernel(rank):
    return runs_in_triton(torch.ones(1, device="cuda"))


def test_triton_runs_if_it_is_asked_for():
    pytest.importorskip("triton")
    assert with_gpus(1, simulated={"triton": True}).run(launch_a_kernel) == [True]
