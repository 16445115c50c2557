"""What a publisher writes, keeps and refuses, and what a failure leaves."""

import copy
import errno
import itertools
import os
import shutil
import signal
from contextlib import nullcontext
from unittest import mock

import pytest
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from shardload import CheckpointError, LayoutError, WeightPublisher, from_tensors
from shardload.stores.places import FolderPlace
from tests.rigs.hosts import small_disk
from tests.support.checking import assert_same_weights, stored_tensors
from tests.support.clusters import Cluster, several_hosts
from tests.support.making import ROOT
from tests.support.publishing import Run, files_in, tensors_in, versions_of
from tests.support.ranks import caught, fault_at, on_ranks
from tests.support.syncing import exported, trainer

WRITES = ["shardload.stores.places.FolderPlace.write", "os.link", "os.unlink", "os.rmdir"]


def test_whole_versions_are_ordinary_checkpoints_and_the_others_are_small(tmp_path):
    run = Run(tmp_path, "bf16", full_every=2)
    sizes = [run.publish().bytes_written for _ in range(4)]
    assert max(sizes[1], sizes[3]) < sizes[0] / 8 < sizes[2]
    for version in (1, 3):
        folder = run.file(version).parent
        assert_same_weights(stored_tensors(folder), stored_tensors(run.exports[version]))
    assert_same_weights(AutoModelForCausalLM.from_pretrained(folder).state_dict(), load_state(run.exports[3]))
    assert run.publisher.publish().bytes_written > 0
    assert run.publisher.publish().bytes_written < sizes[0] / 50  # nothing has changed
    run.check()


def load_state(folder):
    return AutoModelForCausalLM.from_pretrained(folder).state_dict()


def test_keep_deletes_only_what_the_newest_versions_do_not_need(tmp_path):
    run = Run(tmp_path, full_every=3, keep=2)
    run.publish()
    own = [run.store / "notes.txt", run.store / "data" / "notes.txt", run.store / "versions" / "notes.txt"]
    abandoned = run.store / "data" / f"00000002-{'0' * 16}"
    abandoned.mkdir()
    for path in (*own, abandoned / "00000.delta"):
        path.touch()
    kept = []
    for _ in range(7):
        run.publish()
        kept.append(versions_of(run.store))
        run.check(*kept[-1])
        assert len(list(run.store.glob("data/0*"))) == len(kept[-1])
    assert kept == [[1, 2], [1, 2, 3], [1, 2, 3, 4], [4, 5], [4, 5, 6], [4, 5, 6, 7], [7, 8]]
    assert all(path.exists() for path in own)
    with pytest.raises(CheckpointError, match=r"there is no version 2\. Its versions are 7 to 8"):
        tensors_in(run.store, 2)


@pytest.mark.parametrize("is_at_once", [False, True])
def test_of_two_publishers_one_is_refused(is_at_once, tmp_path):
    run = Run(tmp_path)
    run.publish()
    state, config = trainer(num_hidden_layers=1)
    second = WeightPublisher(from_tensors(state, config), run.store, run.like)
    if not is_at_once:
        run.publish()
    with fault_at(["os.link"], 0, "before", run.publish), pytest.raises(LayoutError, match="a store of its own"):
        second.publish()
    with pytest.raises(LayoutError, match=r"was at version 1.*whose newest is 2"):
        second.publish()
    run.publish()
    assert len(list(run.store.glob("data/*"))) == 3
    run.check()


def test_what_is_refused_changes_nothing(tmp_path):
    run = Run(tmp_path)
    run.publish()
    source, before = from_tensors(run.state, run.config), files_in(tmp_path)
    mistakes = {
        "is no version store, and has config.json": lambda: WeightPublisher(source, run.like, run.like),
        "`full_every`": lambda: run.new_publisher(full_every=0),
        "`keep`": lambda: run.new_publisher(keep=0),
    }
    for reason, mistake in mistakes.items():
        with pytest.raises(LayoutError, match=reason):
            mistake()
    run.state["model.norm.weight"][0] = float("nan")
    with pytest.raises(CheckpointError, match=r"model\.norm\.weight has a NaN"):
        run.publisher.publish()
    assert files_in(tmp_path) == before
    run.state["model.norm.weight"][0] = 1
    other_format = exported(run.state, run.config, tmp_path / "fp8", "fp8_dynamic")
    with pytest.raises(LayoutError, match="has another model or format"):
        WeightPublisher(source, run.store, other_format).publish()
    assert run.publish().version == 2
    run.check()


@pytest.mark.parametrize("change", ["its config", "a delta", "a manifest"])
def test_a_new_publisher_writes_a_whole_version_if_it_cannot_go_on(change, tmp_path):
    run = Run(tmp_path)
    run.publish(2)
    if change == "its config":
        run.config.rms_norm_eps *= 2
    else:
        (run.file(2) if change == "a delta" else run.store / "versions/00000002.json").write_bytes(b"{}")
    with pytest.warns(match="will be whole") if change == "a manifest" else nullcontext():
        run.publisher = run.new_publisher()
    run.publish(2)
    assert run.file(3, "config.json").read_text() == (run.exports[3] / "config.json").read_text()
    run.check(3, 4)


def killed_before_each_write(rank, root):
    """Each fork publishes a whole version, a delta and a whole version, and deletes the first two."""
    run, states = Run(root, "bf16", full_every=2, keep=1), []
    for _ in range(3):
        run.publish()
        states.append(copy.deepcopy(run.state))
    expected, seen = {version: stored_tensors(folder) for version, folder in run.exports.items()}, []
    for number in itertools.count():
        shutil.rmtree(run.store)
        if not (child := os.fork()):
            with fault_at(WRITES, number, "before", lambda: os.kill(os.getpid(), signal.SIGKILL)):
                publish_all(run, states)
            os._exit(0)
        status = os.waitpid(child, 0)[1]
        versions = versions_of(run.store)
        for version in versions:
            assert_same_weights(tensors_in(run.store, version), expected[version])
        seen.append(versions)
        version = run.new_publisher(keep=1).publish().version
        assert version == max(versions, default=0) + 1
        assert_same_weights(tensors_in(run.store), expected[3])
        if not status:
            return seen
        assert os.WTERMSIG(status) == signal.SIGKILL


def publish_all(run, states):
    publisher = run.new_publisher(full_every=2, keep=1)
    for state in states:
        for name, tensor in run.state.items():
            tensor.copy_(state[name])
        publisher.publish()


@pytest.mark.slow
def test_a_publisher_that_is_killed_before_any_of_its_writes_leaves_a_published_version(tmp_path):
    (seen,) = on_ranks(1, killed_before_each_write, tmp_path)
    assert [versions for versions, _ in itertools.groupby(seen)] == [[], [1], [1, 2], [1, 2, 3], [1, 3], [3]]


def on_a_disk_that_fills(rank, root):
    (root / "store").mkdir()
    small_disk(root / "store", 1)
    run = Run(root)
    run.publish()
    before = files_in(run.store)
    assert caught((run.store / "filler").write_bytes, bytes(1 << 20)).errno == errno.ENOSPC
    error = caught(run.publish)
    (run.store / "filler").unlink()
    assert files_in(run.store) == before
    run.check()
    assert run.publish().version == 2
    run.check()
    return [error]


def test_a_full_disk_loses_nothing(tmp_path):
    with several_hosts(1) as hosts:
        ((error,),) = Cluster([0], hosts, backend=None).run(on_a_disk_that_fills, tmp_path)
    assert isinstance(error, CheckpointError)
    assert "00000.delta cannot be written: No space left on device" in str(error)


def test_a_publish_that_is_interrupted_after_its_last_write_counts(tmp_path):
    run = Run(tmp_path)
    run.publish()
    with fault_at(["os.link"], 0, "after", mock.Mock(side_effect=KeyboardInterrupt)), pytest.raises(KeyboardInterrupt):
        run.publish()
    assert run.publish().version == 3
    run.check()


def test_a_store_that_ignores_conditional_writes_is_refused(tmp_path):
    with mock.patch.object(FolderPlace, "create", return_value=True), pytest.raises(LayoutError, match="conditional"):
        Run(tmp_path)


def into_folders_of_their_own(rank, root, hosts):
    state, config = trainer(num_hidden_layers=1)
    source = from_tensors(state, config)
    publisher = WeightPublisher(source, hosts.disk / "store", root / "like", group=dist.group.WORLD)
    return [caught(publisher.publish), versions_of(hosts.disk / "store")]


def test_ranks_that_share_no_folder_publish_nothing(tmp_path):
    exported(*trainer(num_hidden_layers=1), tmp_path / "like", "bf16")
    with several_hosts(2) as hosts:
        for error, versions in Cluster([0, 1], hosts).run(into_folders_of_their_own, tmp_path, hosts):
            assert "see that every rank reaches the store" in str(error)
            assert versions == []


def test_a_store_of_format_1_still_opens():
    """It was published by the first release that had stores, and is never published again."""
    stored = ROOT / "tests" / "stored"
    assert versions_of(stored / "store-1") == [1, 2, 3]
    assert_same_weights(tensors_in(stored / "store-1", 1), stored_tensors(stored / "export-1"))
    assert_same_weights(tensors_in(stored / "store-1", 3), stored_tensors(stored / "store-1-version-3"))
