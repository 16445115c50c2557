"""Exchange, node-local disks and streaming, on real gloo ranks."""

import json
import os
import re
import shutil
import subprocess
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from shardload import (
    CheckpointError,
    Layout,
    LayoutError,
    ShardloadError,
    Target,
    load_into,
    load_shard,
    open_checkpoint,
)
from shardload.checkpoint import stream as streaming
from shardload.storage import files, reading
from tests.support.checking import assert_same_weights, own_threads, read_all
from tests.support.making import COMMITTED, DOWN, ROOT, copy_of, edited_json, split_in_two
from tests.support.ranks import on_ranks, outcomes
from tests.support.running import ENVIRONMENT
from tests.support.servers import free_ports

FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
CASES = [
    (Layout(tp=4), {}),
    (Layout(tp=2, ep=2), {"stack_experts": True, "staging_bytes": 60_000}),
    (Layout(ep=4), {"staging_bytes": 200_000}),
    (Layout(tp=2, ep=2, etp=2, align="group"), {"packed": True}),
    (Layout(tp=2), {"packed": True, "regrid": True}),
]


def two_nodes(folder, tmp_path):
    """Each has the config, the index and one of the files."""
    split_in_two(folder)
    return [
        shutil.copytree(folder, tmp_path / f"node{number}", ignore=shutil.ignore_patterns(other))
        for number, other in enumerate((SECOND, FIRST))
    ]


def load_cases(rank, sources, exchange, cases):
    source = sources[rank * len(sources) // dist.get_world_size()]
    shards = [
        load_shard(source, layout, group=dist.group.WORLD, exchange=exchange, **options) for layout, options in cases
    ]
    assert not own_threads()
    return [(shard.tensors, shard.report.bytes_read) for shard in shards]


def bytes_read_in_each_case(results, source, cases):
    for rank, shards in enumerate(results):
        for (layout, options), (tensors, _) in zip(cases, shards, strict=True):
            assert_same_weights(tensors, load_shard(source, layout, rank=rank, **options).tensors)
    return [sum(nbytes for _, nbytes in case) for case in zip(*results, strict=True)]


@pytest.mark.parametrize(
    "name", ["gptq-qwen3_moe-w3-g32-asym-v1-gptqmodel", "ct-glm_moe_dsa-w3a16-g32-asym", "mxfp4-gptoss"]
)
def test_exchange_gives_the_same_shards_for_one_reading(name):
    source, cases = COMMITTED / name, CASES[:3] if "mxfp4" in name else CASES[:3] + CASES[4:]
    stored = sum(weight.stored_bytes for weight in open_checkpoint(source).weights.values())
    shared, alone = (
        bytes_read_in_each_case(on_ranks(4, load_cases, [source], mode, cases), source, cases)
        for mode in ("always", "auto")
    )
    # A g_idx may name any group, so each rank with some rows of a GPTQ weight reads all of its scales.
    weights = open_checkpoint(source).weights.values()
    factors = sum(weight.stored_bytes - weight.codes.nbytes for weight in weights if "g_idx" in weight.parts)
    assert max(shared) <= 1.05 * stored + factors
    assert min(alone) >= 1.2 * stored


def load_from_nfs(rank, source):
    def bytes_read(file_system, host, exchange="auto"):
        with (
            mock.patch.object(files, "file_system_of", return_value=file_system),
            mock.patch("socket.gethostname", return_value=host),
        ):
            return load_shard(source, Layout(), group=dist.group.WORLD, exchange=exchange).report.bytes_read

    own = f"host{rank}"
    return (
        bytes_read("nfs4", own),
        bytes_read("nfs4", own, False),
        bytes_read("nfs4", "a"),
        bytes_read("fuse.s3fs", "a"),
    )


def test_a_network_file_system_is_read_once_unless_all_ranks_share_a_page_cache(moe, tmp_path):
    shared, alone, cached, uncached = map(sum, zip(*on_ranks(2, load_from_nfs, moe), strict=True))
    assert 2 * shared == alone == cached == 2 * uncached
    (tmp_path / "mounts").write_text("36 35 0:47 / /data\\040a rw,noatime master:1 - lustre 10.0.0.1@tcp:/fs rw\n")
    assert files.file_system_of(os.makedev(0, 47), tmp_path / "mounts") == "lustre"
    with pytest.raises(LayoutError, match="exchange must be"):
        load_shard(moe, Layout(), exchange="sometimes")


@pytest.mark.parametrize("exchange", ["auto", "always"])
def test_nodes_that_each_have_half_of_the_files(exchange, moe, own_moe, tmp_path):
    nodes = two_nodes(own_moe, tmp_path)
    assert all(bytes_read_in_each_case(on_ranks(4, load_cases, nodes, exchange, CASES), moe, CASES))


def open_and_fill(rank, sources):
    checkpoint = open_checkpoint(sources[rank], group=dist.group.WORLD)
    into = torch.zeros(128, 96)
    load_into([Target(DOWN, None, into)] if rank == 2 else [], checkpoint, group=dist.group.WORLD, strict=False)
    with pytest.raises(CheckpointError, match="Pass `group`"):
        read_all(checkpoint)
    return {
        weight.parts["weight_shape"].file.name: weight.authority
        for weight in checkpoint.weights.values()
        if weight.authority is not None
    }, into


def test_the_ranks_that_see_a_file_vouch_for_it_and_serve_one_that_has_no_folder(moe, own_moe, tmp_path):
    results = on_ranks(3, open_and_fill, [*two_nodes(own_moe, tmp_path), tmp_path / "nothing"])
    assert [authorities for authorities, _ in results] == [{FIRST: 0, SECOND: 1}] * 3
    assert torch.equal(results[2][1], open_checkpoint(moe).read(DOWN, dtype=torch.float32))


def swap_two_names(node):
    data = (node / FIRST).read_bytes()
    (node / FIRST).write_bytes(
        data.replace(b"experts.0.", b"experts.X.")
        .replace(b"experts.1.", b"experts.0.")
        .replace(b"experts.X.", b"experts.1.")
    )


def edit_index(node):
    with edited_json(node / "model.safetensors.index.json") as index:
        index["weight_map"].popitem()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (swap_two_names, f"Ranks 0 and 1 disagree on the header of {FIRST}"),
        (lambda node: os.truncate(node / FIRST, 5000), f"Ranks 0 and 1 disagree on the size of {FIRST}"),
        (edit_index, "Ranks 0 and 1 disagree on the index"),
        (lambda node: [path.unlink() for path in node.parent.glob(f"*/{SECOND}")], f"No rank sees {SECOND}"),
    ],
)
def test_nodes_whose_copies_differ_find_out_on_opening(damage, message, own_moe, tmp_path):
    nodes = [split_in_two(own_moe), shutil.copytree(own_moe, tmp_path / "other")]
    damage(nodes[1])
    for error in outcomes(2, load_cases, nodes, "auto", [(Layout(), {})]):
        assert isinstance(error, CheckpointError)
        assert message in str(error)


def test_two_torchrun_agents_with_half_of_the_files_each(moe, own_moe, tmp_path):
    (port,) = free_ports(1)
    agents = [
        subprocess.Popen(
            [
                "launch/nodes.sh",
                "2",
                str(number),
                f"127.0.0.1:{port}",
                "1",
                node,
                "--tp=2",
                "--json",
                f"--save={tmp_path}/out",
            ],
            cwd=ROOT,
            env=os.environ | ENVIRONMENT,
            stdout=subprocess.PIPE,
        )
        for number, node in enumerate(two_nodes(own_moe, tmp_path))
    ]
    printed = [agent.communicate(timeout=300)[0] for agent in agents]
    assert [agent.returncode for agent in agents] == [0, 0]
    assert len(json.loads(printed[0])["ranks"]) == 2
    for rank in range(2):
        assert_same_weights(
            *(load_shard(folder, Layout(tp=2), rank=rank).tensors for folder in (tmp_path / "out", moe))
        )


@pytest.mark.parametrize("name", ["modelopt-llama4-nvfp4", "mxfp4-gptoss"])
def test_stream_gives_the_stored_tensors(name, monkeypatch):
    monkeypatch.setattr(streaming, "PREFETCH_BYTES", 20_000)
    monkeypatch.setattr(reading, "CAN_READ", False)
    checkpoint, stored = open_checkpoint(COMMITTED / name), load_file(COMMITTED / name / "model.safetensors")
    assert_same_weights(dict(checkpoint.stream()), stored)
    routed = {key: tensor for key, tensor in stored.items() if ".experts." in key}
    for select in ("*.experts.*", list(routed), lambda key: key in routed):
        assert_same_weights(dict(checkpoint.stream(select)), routed)
    with pytest.raises(CheckpointError, match="no tensor that matches ghost"):
        next(checkpoint.stream(["ghost"]))


def test_stream_reads_only_a_little_ahead_and_stops_cleanly(moe, monkeypatch):
    monkeypatch.setattr(streaming, "PREFETCH_BYTES", 20_000)
    monkeypatch.setattr(reading, "CAN_READ", False)
    stream = open_checkpoint(moe).stream("*.experts.*")
    with mock.patch.object(os, "preadv", wraps=os.preadv) as read:
        next(stream)
        stream.close()
    assert 0 < sum(len(call.args[1][0]) for call in read.call_args_list) <= 40_000
    assert not own_threads()


def stream_on_rank(rank, sources):
    streaming.PREFETCH_BYTES = 50_000
    streamed = {}
    for name, tensor in open_checkpoint(sources[rank], group=dist.group.WORLD).stream(
        "*layers.1.*" if rank else None, group=dist.group.WORLD
    ):
        streamed[name] = tensor
    return streamed


def test_ranks_stream_their_own_selections_from_each_others_files(moe, tmp_path):
    stored = load_file(moe / "model.safetensors")
    first, second = on_ranks(2, stream_on_rank, two_nodes(copy_of(moe, tmp_path), tmp_path))
    assert_same_weights(first, stored)
    assert_same_weights(second, {name: tensor for name, tensor in stored.items() if "layers.1." in name})


def load_own_copies(rank, copies):
    results = []
    for source in (copies[0] if rank < 2 else other for other in copies[1:]):
        try:
            shard = load_shard(open_checkpoint(source), Layout(ep=2), group=dist.group.WORLD, exchange="always")
            results.append((shard.tensors, shard.report.bytes_read))
        except ShardloadError as error:
            results.append(str(error))
    return results


def test_ranks_exchange_bytes_only_within_one_copy_of_a_file(own_moe, tmp_path):
    original = split_in_two(own_moe)
    equal, retrained, swapped = (
        shutil.copytree(original, tmp_path / name) for name in ("equal", "retrained", "swapped")
    )
    for name in (FIRST, SECOND):
        save_file(
            {key: tensor * 2 if "scale" in key else tensor for key, tensor in load_file(original / name).items()},
            retrained / name,
        )
    swap_two_names(swapped)
    (swapped / "model.safetensors.index.json").unlink()
    results = on_ranks(3, load_own_copies, [original, equal, retrained, swapped])
    for rank, ((tensors, nbytes), other_values, other_names) in enumerate(results):
        alone = load_shard(original, Layout(ep=2), rank=rank)
        assert_same_weights(tensors, alone.tensors)
        assert (nbytes == alone.report.bytes_read) if rank == 2 else (nbytes <= alone.report.bytes_read)
        assert re.match("Ranks 0 and 2, .* have different weights", other_values)
        assert re.match("Ranks 0 and 2, .* have different weights", other_names)
    assert results[0][0][1] + results[1][0][1] < 2 * results[2][0][1]
