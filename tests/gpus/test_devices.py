"""Which GPU a rank's model goes to, and the devices on which its group could not run it."""

import os
import warnings
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn import DataParallel

from shardload import Layout, LayoutError, from_pretrained
from shardload.cli.main import main
from shardload.ranks.process import default_device, rank_device
from tests.support.clusters import GLOO_AND_NCCL, needs_simulator, with_gpus
from tests.support.gpu_models import assert_only_own_context, load_on_gpu
from tests.support.models import TOKENS, error_of, tiny_model
from tests.support.ranks import caught


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A checkpoint, and transformers' logits for it."""
    folder, model = tmp_path_factory.mktemp("llama"), tiny_model("llama")
    model.save_pretrained(folder)
    return folder, model(TOKENS).logits.detach()


def index_of_sound_model(llama, layout=None, **options):
    folder, expected = llama
    model = from_pretrained(folder, layout, **options)
    with torch.no_grad():
        assert error_of(model(TOKENS.cuda()).logits.cpu(), expected) <= 1e-4
    return model.device.index


def load_after_using_gpu_0(rank, llama, backend):
    warnings.filterwarnings("error", "This process has already used")
    torch.cuda.synchronize()
    found = [index_of_sound_model(llama, Layout(tp=2))]
    torch.cuda.set_device(0)
    found.append(index_of_sound_model(llama, Layout(pp=2), device="cuda"))
    if backend == "nccl":
        torch.cuda.set_device(0)
        found.append(index_of_sound_model(llama))
    refusals = {
        "disagree on the type of device": caught(from_pretrained, llama[0], Layout(tp=2), device=["cpu", None][rank]),
        "DataParallel cannot": caught(DataParallel(load_on_gpu(llama[0], Layout(tp=2)), [rank, 1 - rank]), TOKENS),
        "would share a GPU": caught(from_pretrained, llama[0], Layout(tp=2), device="cuda:1"),
    }
    if backend == "nccl":
        refusals["group with gloo"] = caught(from_pretrained, llama[0], Layout(tp=2), device="cpu")
    return found, refusals


@pytest.mark.parametrize("backend", ["nccl", GLOO_AND_NCCL])
def test_ranks_that_need_nccl_get_their_own_gpus_or_a_refusal(backend, llama):
    results = with_gpus(2, backend=backend, sets_device=False).run(load_after_using_gpu_0, llama, backend)
    for rank, (indices, refusals) in enumerate(results):
        assert set(indices) == {rank}
        for words, refusal in refusals.items():
            assert isinstance(refusal, LayoutError), repr(refusal)
            assert words in str(refusal)


def load_on_chosen_gpus(rank, llama):
    warnings.simplefilter("ignore")
    torch.cuda.set_device(1 - rank)
    swapped = index_of_sound_model(llama, Layout(tp=2))
    torch.cuda.set_device(0)
    with pytest.warns(UserWarning, match=r"own is cuda:1\. Call `set_device\(1\)`") if rank else nullcontext():
        whole = index_of_sound_model(llama)
    over_gloo = from_pretrained(llama[0], Layout(tp=2), group=dist.new_group(backend="gloo"))
    return swapped, whole, over_gloo.device.index


def test_a_choice_of_gpu_0_holds_where_it_can_run(llama):
    assert with_gpus(2, sets_device=False).run(load_on_chosen_gpus, llama) == [(1, 0, 0), (0, 0, 0)]


def load_with_too_few_gpus(rank, llama):
    with torch.no_grad():
        return index_of_sound_model(llama, Layout(tp=2)), caught(from_pretrained, llama[0], Layout(tp=4))


def test_copies_of_a_model_may_share_gpus_and_its_parts_may_not(llama):
    for rank, (index, refusal) in enumerate(with_gpus(4, gpus=2, sets_device=False).run(load_with_too_few_gpus, llama)):
        assert index == rank % 2
        assert isinstance(refusal, LayoutError)
        assert "Ranks 0 and 2 would share a GPU" in str(refusal)
        assert 'init_process_group("gloo")' in str(refusal)


def load_with_a_rank_of_minus_one(rank, llama):
    os.environ.update(LOCAL_RANK="-1", RANK="-1", MASTER_ADDR="127.0.0.1")
    index = index_of_sound_model(llama)
    assert_only_own_context(0)
    return index, dist.is_initialized()


def test_a_rank_of_minus_one_loads_alone_onto_the_first_gpu(llama):
    cluster = with_gpus(1, gpus=2, backend=None, sets_device=False)
    assert cluster.run(load_with_a_rank_of_minus_one, llama) == [(0, False)]


def index_with(variables):
    with mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()}):
        return default_device().index


def indices_under_each_launcher(rank):
    del os.environ["LOCAL_RANK"]
    one_slurm_task = {"SLURM_LOCALID": 0, "SLURM_PROCID": 0}
    torch.cuda.get_device_properties(0)  # a query initializes CUDA, and chooses nothing
    return {
        "torchrun": index_with({"LOCAL_RANK": rank + 4}),
        "torchrun in srun": index_with({"LOCAL_RANK": rank + 4, **one_slurm_task}),
        "srun": index_with({"SLURM_LOCALID": rank + 4, "SLURM_PROCID": rank}),
        "srun with a rank of -1": index_with({"LOCAL_RANK": -1, "SLURM_LOCALID": rank + 4, "SLURM_PROCID": rank}),
        "Open MPI": index_with({"OMPI_COMM_WORLD_LOCAL_RANK": rank + 4, "OMPI_COMM_WORLD_RANK": rank}),
        "Open MPI in sbatch": index_with({"OMPI_COMM_WORLD_LOCAL_RANK": rank + 4, **one_slurm_task}),
        "MPICH": index_with({"MPI_LOCALRANKID": rank + 4, "PMI_RANK": rank}),
    }, {
        "mp.spawn": index_with({}),
        "mp.spawn in srun": index_with(one_slurm_task),
        "more ranks than GPUs": index_with({"LOCAL_RANK": rank + 8}),
    }


@needs_simulator
def test_each_launcher_gives_each_rank_its_own_gpu():
    results = with_gpus(2, gpus=8, backend="gloo", sets_device=False).run(indices_under_each_launcher)
    for rank, (from_four, from_zero) in enumerate(results):
        assert from_four == dict.fromkeys(from_four, rank + 4)
        assert from_zero == dict.fromkeys(from_zero, rank)


def select(rank, folder, by_command, chosen, device, expected):
    os.environ["SLURM_LOCALID"] = "3"
    if chosen is not None:
        torch.cuda.set_device(chosen)
    if by_command:
        assert main(["load", str(folder), *(["--device", device] if device else [])]) == 0
    else:
        from_pretrained(folder, device=device)
    assert_only_own_context(expected)
    return torch.cuda.current_device()


@needs_simulator
@pytest.mark.parametrize("by_command", [False, True])
@pytest.mark.parametrize(
    ("chosen", "device", "expected"),
    [(None, None, 3), (None, "cuda", 3), (5, None, 5), (0, None, 0), (None, "cuda:6", 6)],
)
def test_from_pretrained_and_the_load_command_select_it(by_command, chosen, device, expected, llama):
    cluster = with_gpus(1, gpus=8, backend=None, sets_device=False)
    assert cluster.run(select, llama[0], by_command, chosen, device, expected) == [expected]


def devices_in_a_bound_group(rank):
    os.environ["LOCAL_RANK"] = "3"
    found = []
    for chosen, bound in ((None, 2), (0, 2), (5, 2), (0, 0)):
        if chosen is not None:
            torch.cuda.set_device(chosen)
        dist.group.WORLD.bound_device_id = torch.device("cuda", bound)
        with warnings.catch_warnings(action="error"):
            found.append(rank_device(None).index)
    return found


@needs_simulator
def test_the_groups_device_counts_for_more_than_a_use_of_gpu_0():
    assert with_gpus(1, gpus=8, sets_device=False).run(devices_in_a_bound_group) == [[2, 2, 5, 0]]
