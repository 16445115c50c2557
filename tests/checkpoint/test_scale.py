"""Opening and planning a large checkpoint, made of sparse files."""

import json
import os
from unittest import mock

import pytest
import torch.distributed as dist

from benchmarks.sparse import write_sparse
from shardload import Layout, open_checkpoint, plan_shard
from shardload.cli.main import main
from shardload.core.compile import compile_copies
from shardload.sharding.plan import contents_of
from tests.support.counting import all_calls
from tests.support.ranks import on_ranks

LAYERS = 6


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return write_sparse(tmp_path_factory.mktemp("sparse"), LAYERS)


@pytest.mark.parametrize("options", [{}, {"packed": True, "regrid": True}, {"stack_experts": True}], ids=str)
def test_opening_planning_and_compiling_make_a_fraction_of_a_call_for_each_tensor(options, tmp_path):
    counts = []
    for experts in (64, 64, 320):  # the first turn fills the caches
        folder = write_sparse(tmp_path / str(experts), layers=2, experts=experts)
        with all_calls() as calls:
            plan = plan_shard(open_checkpoint(folder), Layout(tp=8), 3, **options)
            compile_copies(contents_of(plan).copies, staging_bytes=1 << 50, batch_bytes=1 << 45)
        counts.append(len(calls))
    more_tensors = 2 * (320 - 64) * 9
    assert counts[2] - counts[1] < more_tensors / 2


def count_reads(rank, source):
    with mock.patch.object(os, "preadv", wraps=os.preadv) as read:
        weights = open_checkpoint(source, group=dist.group.WORLD).weights
    return len(weights), [len(call.args[1][0]) for call in read.call_args_list]


def test_the_job_reads_each_header_and_shape_once_in_a_few_reads_a_file(large):
    counts, reads = zip(*on_ranks(3, count_reads, large), strict=True)
    files = list(large.glob("*.safetensors"))
    needed = sum(path.stat().st_size for path in large.glob("*.json")) + LAYERS * 384 * 3 * 16
    for path in files:
        with path.open("rb") as file:
            needed += 64 + int.from_bytes(file.read(8), "little")
    assert set(counts) == {LAYERS * (384 * 3 + 11) + 3}
    assert sum(map(sum, reads)) == needed
    assert sum(map(len, reads)) <= 3 * len(files) + 4


@pytest.mark.parametrize("sizes", [{"tp": 8, "ep": 64}, {"tp": 16, "ep": 4, "pp": 4}], ids=str)
def test_the_plan_command_agrees_with_each_ranks_own_plan(sizes, large, capsys):
    assert main(["plan", str(large), "--json", *(f"--{axis}={size}" for axis, size in sizes.items())]) == 0
    ranks, checkpoint = json.loads(capsys.readouterr().out)["ranks"], open_checkpoint(large)
    assert len(ranks) == 64
    for rank in (0, 37, 63):
        plan = plan_shard(checkpoint, Layout(**sizes), rank)
        assert (ranks[rank]["bytes_read"], ranks[rank]["bytes_resident"]) == (plan.bytes_read, plan.bytes_resident)
