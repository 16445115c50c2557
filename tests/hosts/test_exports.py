"""Exports from ranks on several hosts, and hosts whose copies of a checkpoint differ."""

import os
import shutil
import signal
import time
from hashlib import sha256
from unittest import mock

import pytest
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from shardload import CheckpointError, Layout, LayoutError, RankError, export_checkpoint, load_shard, save_snapshot
from shardload.ranks.channel import Channel
from tests.checkpoint.training_steps import trained
from tests.rigs.hosts import bind, small_disk
from tests.sharding.test_snapshots import assert_same_shard
from tests.support.checking import assert_same_weights, stored_tensors
from tests.support.clusters import Cluster, several_hosts
from tests.support.ranks import LIMIT_SECONDS, caught, fault_at

SMALL_FILES = {"max_file_bytes": 10_000}


def contents_of(folder):
    paths = folder.rglob("*")
    return {str(path.relative_to(folder)): path.is_file() and sha256(path.read_bytes()).hexdigest() for path in paths}


def use_own_copy(rank, hosts):
    world = dist.group.WORLD
    equal = load_shard(hosts.disk / "equal", Layout(tp=2), group=world)
    assert_same_shard(equal, load_shard(hosts.disk / "equal", Layout(tp=2), rank=rank))
    return [
        caught(load_shard, hosts.disk / "different", Layout(tp=2), group=world),
        caught(export_checkpoint, hosts.disk / "different", hosts.shared / "out", "bf16", group=world),
    ]


def test_hosts_that_hold_different_steps_are_refused(saved_steps):
    with several_hosts(2) as hosts:
        for host in range(2):
            shutil.copytree(saved_steps[0], hosts.disk_of(host) / "equal")
            shutil.copytree(saved_steps[host], hosts.disk_of(host) / "different")
        for errors in Cluster([0, 1], hosts).run(use_own_copy, hosts):
            for error in errors:
                assert isinstance(error, CheckpointError)
                assert "on the hosts host0 and host1, have different weights in model.safetensors" in str(error)
        assert not os.listdir(hosts.shared)


def export_through_own_paths(rank, source, hosts):
    world, mount, home = dist.group.WORLD, hosts.disk / f"mount{rank}", hosts.disk / "home"
    mount.mkdir()
    bind(hosts.shared, mount)
    home.symlink_to(mount)
    model = trained(0).bfloat16()
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    export_checkpoint(model, home / "new" / "bf16", "bf16", group=world, **SMALL_FILES)
    for form in ("bf16", "fp8_dynamic"):
        export_checkpoint(model, mount / "fp8_dynamic", form, group=world, overwrite=True, **SMALL_FILES)
    save_snapshot(load_shard(source, Layout(tp=2), group=world), mount / "snapshot", group=world)
    destinations = [hosts.disk / "local" / "out", home / f"run-{rank}"]
    return [caught(export_checkpoint, model, destination, "bf16", group=world) for destination in destinations]


def test_fsdp_ranks_export_to_a_folder_that_each_host_mounts_elsewhere_and_to_no_other(saved_steps, tmp_path):
    model = trained(0).bfloat16()
    model.save_pretrained(tmp_path / "bf16")
    export_checkpoint(model, tmp_path / "fp8_dynamic", "fp8_dynamic")
    with several_hosts(2) as hosts:
        for local, different in Cluster([0, 1], hosts).run(export_through_own_paths, saved_steps[0], hosts):
            assert (type(local), type(different)) == (LayoutError, LayoutError)
            assert "Rank 1, on host1, cannot see what rank 0 writes" in str(local)
            assert "are different folders" in str(different)
        for folder in (hosts.shared / "new" / "bf16", hosts.shared / "fp8_dynamic"):
            assert len(list(folder.glob("*.safetensors"))) > 2
            assert_same_weights(stored_tensors(folder), stored_tensors(tmp_path / folder.name))
        for rank in range(2):
            sources = (hosts.shared / "snapshot", saved_steps[0])
            assert_same_shard(*(load_shard(source, Layout(tp=2), rank=rank) for source in sources))
            assert sorted(os.listdir(hosts.disk_of(rank))) == ["home", f"mount{rank}"]
        assert sorted(os.listdir(hosts.shared)) == ["fp8_dynamic", "new", "snapshot"]


def export_and_pause(rank, source, hosts, pausing_rank):
    """One rank stops after its first write, until the test has done its harm."""

    def pause():
        (hosts.shared / "paused").touch()
        while not (hosts.shared / "harmed").exists():
            time.sleep(0.01)

    targets = ["shardload.storage.writer.TensorWriter.write"] if rank == pausing_rank else []
    with fault_at(targets, 0, "after", pause):
        options = {"group": dist.group.WORLD, "overwrite": True, "timeout": 60, **SMALL_FILES}
        return export_checkpoint(source, hosts.shared / "out", "bf16", **options)


@pytest.mark.parametrize(
    ("harm", "harmed", "errors"),
    [
        (signal.SIGINT, 0, [KeyboardInterrupt, RankError]),
        (signal.SIGKILL, 0, [type(None), RankError]),
        (signal.SIGKILL, 1, [RankError, type(None)]),
        ("cable", 1, [RankError, RankError]),
    ],
)
def test_an_export_that_is_cut_off_leaves_the_old_checkpoint(harm, harmed, errors, saved_steps):
    with several_hosts(2) as hosts:
        out = shutil.copytree(saved_steps[0], hosts.shared / "out")
        with Cluster([0, 1], hosts).start(export_and_pause, saved_steps[1], hosts, harmed) as ranks:
            deadline = time.monotonic() + LIMIT_SECONDS
            while not (hosts.shared / "paused").exists():
                assert time.monotonic() < deadline, ranks.outcomes(0)
                time.sleep(0.01)
            if harm == "cable":
                hosts.link(harmed, up=False)
            else:
                ranks.send_signal(harmed, harm)
            (hosts.shared / "harmed").touch()
            assert list(map(type, ranks.outcomes())) == errors
        if (harm, harmed) == (signal.SIGKILL, 0):
            shutil.rmtree(out / ".shardload-partial")
        assert contents_of(out) == contents_of(saved_steps[0])


def export_to_a_full_disk(rank, saved_steps, hosts):
    """A small disk shows only in the process that mounts it, so the other rank reaches it through that one's root."""
    out = hosts.shared / "out"
    if rank == 0:
        small_disk(hosts.shared, (sum(path.stat().st_size for path in saved_steps[0].iterdir()) + 50_000) / 2**20)
        shutil.copytree(saved_steps[0], out)
    owner = [os.getpid()]
    dist.broadcast_object_list(owner)
    if rank == 1:
        os.chroot(f"/proc/{owner[0]}/root")
    error = caught(
        export_checkpoint, saved_steps[1], out, "bf16", group=dist.group.WORLD, overwrite=True, **SMALL_FILES
    )
    dist.barrier()
    return error, contents_of(out)


def test_a_full_disk_leaves_the_old_checkpoint(saved_steps):
    with several_hosts(2) as hosts:
        for error, contents in Cluster([0, 1], hosts).run(export_to_a_full_disk, saved_steps, hosts):
            assert "No space left" in str(error)
            assert contents == contents_of(saved_steps[0])


def lose_the_folder(rank, source, out):
    """Rank 0 fails, and removes the work folder. Rank 1 finds that out by writing, before it has been told why."""
    close = Channel.close

    def fail_or_wait():
        dist.barrier()
        if rank == 0:
            raise ZeroDivisionError
        while (out / ".shardload-partial").exists():
            time.sleep(0.01)

    def close_late(channel, error=None):
        time.sleep(0.5 * (rank == 0))
        close(channel, error)

    options = {"group": dist.group.WORLD, "overwrite": True, **SMALL_FILES}
    opening = fault_at(["shardload.exporting.export.TensorWriter"], 0, "before", fail_or_wait)
    with opening, mock.patch.object(Channel, "close", close_late):
        return [caught(export_checkpoint, source, out, "bf16", **options)]


def test_a_rank_that_loses_the_folder_gives_the_reason_of_the_one_that_removed_it(saved_steps, tmp_path):
    out = shutil.copytree(saved_steps[0], tmp_path / "out")
    (own,), (other,) = Cluster([0, 0]).run(lose_the_folder, saved_steps[1], out)
    assert (type(own), type(other), other.rank) == (ZeroDivisionError, RankError, 0)
    assert contents_of(out) == contents_of(saved_steps[0])
