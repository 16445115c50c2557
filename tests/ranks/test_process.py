"""Which GPU a rank takes under each launcher. The accelerator is a stand-in with eight devices."""

import os
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from shardload import from_pretrained
from shardload.cli.main import main
from shardload.ranks.launched import join_launched_job
from shardload.ranks.process import default_device, default_rank, rank_device
from tests.support.ranks import caught, on_ranks


@contextmanager
def gpus(count=8, chosen=None, queried=False):
    """As in CUDA, a query initializes the runtime, and only `set_device` creates a context."""
    state = SimpleNamespace(chosen=chosen)
    stand_ins = {
        "torch.accelerator.current_accelerator": lambda check_available=False: torch.device("cuda"),
        "torch.accelerator.device_count": lambda: count,
        "torch.accelerator.current_device_index": lambda: state.chosen or 0,
        "torch.accelerator.set_device_index": lambda device: setattr(state, "chosen", device.index),
        "torch.cuda.is_initialized": lambda: queried or state.chosen is not None,
        "torch._C._cuda_hasPrimaryContext": lambda index: index == state.chosen,
    }
    with ExitStack() as stack:
        for target, stand_in in stand_ins.items():
            stack.enter_context(mock.patch(target, stand_in, create=True))
        yield state


def index_with(variables, **options):
    with mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()}), gpus(**options):
        return default_device().index


def indices_under_each_launcher(rank):
    one_slurm_task = {"SLURM_LOCALID": 0, "SLURM_PROCID": 0}
    return {
        "torchrun": index_with({"LOCAL_RANK": rank + 4}),
        "torchrun in srun": index_with({"LOCAL_RANK": rank + 4, **one_slurm_task}),
        "srun": index_with({"SLURM_LOCALID": rank + 4, "SLURM_PROCID": rank}),
        "Open MPI": index_with({"OMPI_COMM_WORLD_LOCAL_RANK": rank + 4, "OMPI_COMM_WORLD_RANK": rank}),
        "Open MPI in sbatch": index_with({"OMPI_COMM_WORLD_LOCAL_RANK": rank + 4, **one_slurm_task}),
        "MPICH": index_with({"MPI_LOCALRANKID": rank + 4, "PMI_RANK": rank}),
        "after a query": index_with({"LOCAL_RANK": rank + 4}, queried=True),
    }, {
        "mp.spawn": index_with({}),
        "mp.spawn in srun": index_with(one_slurm_task),
        "more ranks than GPUs": index_with({"LOCAL_RANK": rank + 2}, count=2),
        "set by the user": index_with({"LOCAL_RANK": 1 - rank}, chosen=rank),
    }


def test_each_rank_gets_its_own_gpu():
    for rank, (from_four, from_zero) in enumerate(on_ranks(2, indices_under_each_launcher)):
        assert from_four == dict.fromkeys(from_four, rank + 4)
        assert from_zero == dict.fromkeys(from_zero, rank)
    assert index_with({"SLURM_LOCALID": 3}, count=1) == 0


def test_a_rank_of_minus_one_means_that_no_launcher_is_there(monkeypatch):
    for variable, value in {"LOCAL_RANK": "-1", "RANK": "-1", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(variable, value)
    assert default_rank() is None
    assert join_launched_job(1) is None
    assert index_with({}) == 0
    assert index_with({"SLURM_LOCALID": 3}) == 3
    assert "whole number" in str(caught(index_with, {"LOCAL_RANK": -2}))


@pytest.mark.filterwarnings("error")
def test_a_rank_that_has_used_another_ranks_gpu_0_is_warned(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    with gpus(chosen=0):
        with pytest.warns(UserWarning, match=r"already used cuda:0.* own is cuda:3\. Call `set_device\(3\)`"):
            assert rank_device(None).index == 0
        assert rank_device("cuda:0") == "cuda:0"
    with gpus(chosen=0, count=3):
        assert rank_device(None).index == 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("chosen", "bound", "expected"), [(None, 2, 2), (0, 2, 2), (5, 2, 5), (0, 0, 0)])
def test_the_groups_device_counts_for_more_than_a_use_of_gpu_0(chosen, bound, expected, monkeypatch):
    group = SimpleNamespace(bound_device_id=torch.device("cuda", bound))
    monkeypatch.setattr("shardload.ranks.process.default_group", lambda: group)
    monkeypatch.setenv("LOCAL_RANK", "3")
    with gpus(chosen=chosen):
        assert rank_device(None).index == expected


@pytest.mark.filterwarnings("ignore:This process has already used")
@pytest.mark.parametrize(
    ("chosen", "device", "expected"),
    [(None, None, 3), (None, "cuda", 3), (5, None, 5), (0, None, 0), (None, "cuda:6", 6)],
)
def test_from_pretrained_and_the_load_command_select_it(chosen, device, expected, monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_LOCALID", "3")
    monkeypatch.setattr("shardload.training.pretrained.resolve_device", torch.device)
    with gpus(chosen=chosen) as state:
        assert "missing" in str(caught(from_pretrained, tmp_path / "missing", device=device))
    assert state.chosen == expected
    with gpus(chosen=chosen) as state:
        assert main(["load", str(tmp_path / "missing"), *(["--device", device] if device else [])]) == 2
    assert state.chosen == expected
