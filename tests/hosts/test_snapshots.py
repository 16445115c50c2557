"""Snapshots on each host's own disk. The oracle is the shard that each rank loads alone from the checkpoint."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import warnings
from dataclasses import replace

import pytest
import torch.distributed as dist

from shardload import CheckpointError, Layout, LayoutError, RankError, ShardloadError, load_shard, save_snapshot
from shardload.cli.main import main
from tests.rigs.hosts import small_disk
from tests.sharding.test_snapshots import FORMS, assert_same_shard
from tests.support.checking import same_bits
from tests.support.clusters import Cluster, several_hosts
from tests.support.making import MORE
from tests.support.ranks import caught, fault_at

MANIFEST = "shardload-snapshot.json"
PAIR, FOUR = Layout(tp=2), Layout(tp=2, pp=2)
PUBLISH = "shardload.storage.publishing.AtomicWrite.publish"
KEEP = "shardload.sharding.snapshot_hosts._keep_old_part"


def save(source, folder, layout=PAIR, overwrite=False, **options):
    shard = load_shard(source, layout, group=dist.group.WORLD, **options)
    save_snapshot(shard, folder, group=dist.group.WORLD, overwrite=overwrite)
    return shard


def positions_in(folder):
    return sorted(path.stem.removeprefix("shard-")[:7] for path in folder.glob("*.safetensors"))


def save_and_load_anywhere(rank, moe, disk):
    world = dist.group.WORLD
    # bitsandbytes describes a weight in a small tensor, which a rank needs before it can plan.
    cases = [(moe, FOUR, options | {"regrid": "packed" in options}) for options in (FORMS[0], FORMS[-1])]
    cases.append((MORE["bnb-qwen3_moe-nf4-double"], Layout(ep=4), {"packed": True}))
    for number, (source, layout, options) in enumerate(cases):
        folder = disk / str(number)
        shard = save(source, folder, layout, **options)
        assert_same_shard(load_shard(folder, layout, rank=rank, **options), shard)
        for other in (3 - rank, (rank + 1) % 4):
            moved = load_shard(folder, layout, rank=other, group=world, **options)
            assert_same_shard(moved, load_shard(source, layout, rank=other, **options))
    save_snapshot(moved, disk / "again", group=world)
    assert_same_shard(load_shard(disk / "again", layout, rank=other, **options), moved)

    shard = save(moe, disk / "replicas")
    assert_same_shard(load_shard(disk / "replicas", PAIR, rank=rank % 2), shard)
    if rank == 3:
        shard.tensors["model.norm.weight"][0] += 1
    assert "Ranks 1 and 3 both hold" in str(caught(save_snapshot, shard, disk / "edited", group=world))
    return (
        caught(load_shard, disk / "0", FOUR, rank=3 - rank),
        caught(load_shard, disk / "0", FOUR, rank=3 - rank, group=world, exchange="never"),
    )


def test_each_host_gets_its_own_ranks_files_and_any_rank_can_load_them(moe, capsys):
    with several_hosts(2) as hosts:
        for alone, unsent in Cluster([0, 0, 1, 1], hosts).run(save_and_load_anywhere, moe, hosts.disk):
            assert isinstance(alone, CheckpointError)
            assert "load it with a `group`" in str(alone)
            assert "leave `exchange` at auto" in str(unsent)
        first, second = hosts.disk_of(0), hosts.disk_of(1)
        assert positions_in(first / "0") == ["pp0-tp0", "pp0-tp1"]
        assert positions_in(second / "0") == ["pp1-tp0", "pp1-tp1"]
        assert (first / "0" / MANIFEST).read_bytes() == (second / "0" / MANIFEST).read_bytes()
        for disk in (first, second):
            assert positions_in(disk / "replicas") == ["pp0-tp0", "pp0-tp1"]
            assert sorted(os.listdir(disk)) == [*"012", "again", "replicas"]
            assert main(["check", str(disk / "replicas"), "--deep"]) == 0
        assert "part" not in capsys.readouterr().out

        assert main(["check", str(second / "0"), "--deep"]) == 0
        assert "one host's part of a snapshot, with 2 of 4 shards" in capsys.readouterr().out
        assert main(["inspect", str(second / "0")]) == 0
        assert "2 of its 4 shards are in this folder" in capsys.readouterr().out
        assert main(["inspect", str(second / "0"), "--json"]) == 0
        shards = json.loads(capsys.readouterr().out)["shards"]
        assert [shard["present"] for shard in shards.values()] == [False, False, True, True]

        lost = min((second / "0").glob("*.safetensors"))
        lost.rename(first / "0" / lost.name)
        assert main(["check", str(second / "0")]) == 1
        assert f"{lost} is missing" in capsys.readouterr().out
        shutil.copytree(first / "0", second / "0", dirs_exist_ok=True)
        assert main(["check", str(second / "0"), "--deep"]) == 0


def which_step(folder, saved_steps, rank, **options):
    """The number of the step whose shard a load gives, or the error."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        shard = caught(load_shard, folder, PAIR, rank=rank, **options)
    if isinstance(shard, BaseException):
        assert isinstance(shard, ShardloadError), shard
        return str(shard)
    for number, step in enumerate(saved_steps):
        expected = load_shard(step, PAIR, rank=rank).tensors
        if all(same_bits(shard.tensors[name], tensor) for name, tensor in expected.items()):
            return number
    raise AssertionError("the shard is of no step")


def load_from_uneven_disks(rank, saved_steps, disk):
    world, found = dist.group.WORLD, {}
    for name, step in (("first", 0), ("second", 1), ("stray", 0), ("lost", 0)):
        save(saved_steps[step], disk / name)
    if rank == 1:
        shutil.rmtree(disk / "lost")
    found["lost"] = which_step(disk / "lost", saved_steps, rank, group=world)
    if rank == 0:
        save_snapshot([load_shard(saved_steps[2], PAIR, rank=number) for number in range(2)], disk / "whole")
        shutil.copy(min((disk / "second").glob("*.safetensors")), disk / "stray")
    found["whole"] = which_step(disk / "whole", saved_steps, rank, group=world)
    found["stray"] = which_step(disk / "stray", saved_steps, 1 - rank, group=world)
    (disk / ("first", "second")[rank]).rename(disk / "mixed")
    found["mixed"] = which_step(disk / "mixed", saved_steps, rank, group=world)
    return found


def test_a_host_needs_no_folder_but_two_snapshots_never_mix(saved_steps):
    with several_hosts(2) as hosts:
        for found in Cluster([0, 1], hosts).run(load_from_uneven_disks, saved_steps, hosts.disk):
            assert found["whole"] == 2
            assert "No rank sees shard-pp0-tp1" in found["lost"]
            assert "is not the file that the manifest describes" in found["stray"]
            assert "they have different snapshots" in found["mixed"]


def fail():
    raise OSError("a fault")


def save_with_faults(rank, saved_steps, disk):
    world, folder, found = dist.group.WORLD, disk / "snapshot", []

    def save_with_fault(step, failing_rank, target, when):
        with fault_at([target] if rank == failing_rank else [], 0, when, fail):
            assert isinstance(caught(save, saved_steps[step], folder, overwrite=True), OSError | ShardloadError)
        dist.barrier()
        found.append((which_step(folder, saved_steps, rank, group=world), which_step(folder, saved_steps, rank)))

    for failing_rank in range(2):
        for target, when in ((KEEP, "before"), (KEEP, "after"), (PUBLISH, "before"), (PUBLISH, "after")):
            save(saved_steps[0], folder, overwrite=True)
            assert not [name for name in os.listdir(folder) if name.startswith(".")]
            save_with_fault(1, failing_rank, target, when)
    # Two saves in a row fail, each after another host has published.
    save(saved_steps[0], folder, overwrite=True)
    save_with_fault(1, 0, PUBLISH, "before")
    save_with_fault(2, 1, PUBLISH, "before")
    return found


def test_a_failure_at_any_step_of_an_overwrite_leaves_one_whole_snapshot(saved_steps):
    with several_hosts(2) as hosts:
        results = Cluster([0, 1], hosts).run(save_with_faults, saved_steps, hosts.disk)
    for number, (first, second) in enumerate(zip(*results, strict=True)):
        assert first[0] == second[0]
        assert first[0] in ((0, 1) if number in (3, 7) else (0,))
        for _, alone in (first, second):
            assert alone == first[0] or "has not finished" in alone


def die_once_the_other_has_published(rank, saved_steps, hosts):
    folder, others_manifest = hosts.disk / "snapshot", hosts.disk_of(0) / "snapshot" / MANIFEST
    save(saved_steps[0], folder)
    before = others_manifest.read_bytes()

    def die():
        while others_manifest.read_bytes() == before:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)

    with fault_at([PUBLISH] if rank else [], 0, "before", die):
        return save(saved_steps[1], folder, overwrite=True)


def load_and_save_again(rank, saved_steps, disk):
    folder, world = disk / "snapshot", dist.group.WORLD
    with pytest.warns(UserWarning, match="the snapshot from before it is loaded"):
        load_shard(folder, PAIR, group=world)
    before = which_step(folder, saved_steps, rank, group=world), which_step(folder, saved_steps, rank)
    save(saved_steps[2], folder, overwrite=True)
    return *before, which_step(folder, saved_steps, rank), len(os.listdir(folder))


def test_a_kill_between_two_hosts_publishes_leaves_the_old_snapshot(saved_steps):
    with several_hosts(2) as hosts:
        cluster = Cluster([0, 1], hosts)
        with cluster.start(die_once_the_other_has_published, saved_steps, hosts) as ranks:
            survivor, killed = ranks.outcomes()
        assert (type(survivor), killed) == (RankError, None)
        assert len({(hosts.disk_of(host) / "snapshot" / MANIFEST).read_bytes() for host in range(2)}) == 2
        reordered = replace(cluster, placement=[1, 0])
        for together, alone, afterwards, files in reordered.run(load_and_save_again, saved_steps, hosts.disk):
            assert (together, afterwards, files) == (0, 2, 3)
            assert "Load it with `group`, or save it again" in alone


def save_where_one_host_cannot(rank, saved_steps, hosts):
    disk, world = hosts.disk, dist.group.WORLD
    (disk / "small").mkdir()
    if rank == 1:
        (disk / "taken").mkdir()
        (disk / "taken" / "notes.txt").touch()
        small_disk(disk / "small", 1)
    save(saved_steps[0], disk / "small" / "snapshot")
    if rank == 1:
        caught((disk / "small" / "filler").write_bytes, bytes(1 << 20))
    errors = [
        caught(save, saved_steps[0], disk / "taken"),
        caught(save, saved_steps[0], hosts.shared / f"run-{rank}"),
        caught(save, saved_steps[1], disk / "small" / "snapshot", overwrite=True),
    ]
    dist.barrier()
    kept = [which_step(disk / "small" / "snapshot", saved_steps, rank, group=group) for group in (world, None)]
    return errors, kept, len(os.listdir(disk / "small" / "snapshot"))


def test_a_refusal_or_a_full_disk_on_one_host_changes_no_host(saved_steps):
    with several_hosts(2) as hosts:
        for (taken, different, full), kept, files in Cluster([0, 1], hosts).run(
            save_where_one_host_cannot, saved_steps, hosts
        ):
            assert "is not empty: it holds notes.txt" in str(taken)
            assert isinstance(different, LayoutError)
            assert "are different folders" in str(different)
            assert "No space left" in str(full)
            assert (kept, files) == ([0, 0], 3)
        assert (os.listdir(hosts.disk_of(0)), os.listdir(hosts.shared)) == (["small"], [])


def test_the_command_saves_replicas_to_each_host(moe):
    """The processes hash their strings differently, and must still write the same bytes."""
    with several_hosts(2) as hosts:
        command = [sys.executable, "-m", "shardload.load", moe, "--packed", "--verify", "--save", hosts.disk / "out"]
        job = {"MASTER_ADDR": hosts.address(0), "MASTER_PORT": str(hosts.free_port()), "WORLD_SIZE": "2"}
        processes = []
        for host in range(2):
            variables = job | {"RANK": str(host), "LOCAL_RANK": "0", "PYTHONHASHSEED": str(host)}
            processes.append(hosts.popen(host, [*command, "--device=cpu"], variables, stdout=subprocess.DEVNULL))
        assert [process.wait(300) for process in processes] == [0, 0]
        for host in range(2):
            restored = load_shard(hosts.disk_of(host) / "out", Layout(), packed=True)
            assert_same_shard(restored, load_shard(moe, Layout(), packed=True))
