"""The `shardload` logger, and `progress`."""

import io
import logging
import re
import time
from contextlib import redirect_stderr, redirect_stdout

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import shardload
from shardload import CheckpointError, Layout, LayoutError, RankError, load_shard, open_checkpoint
from shardload.core.compile import compile_copies
from tests.support.checking import own_threads
from tests.support.making import DOWN
from tests.support.ranks import caught, on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def take_lazily(checkpoint, _, **options):
    with checkpoint.lazy_tensors(**options) as tensors:
        for _, tensor in tensors:
            torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)


def read_by_dcp(checkpoint, _, **options):
    state = {name: torch.empty(weight.shape) for name, weight in checkpoint.weights.items()}
    dcp.load(state, storage_reader=shardload.StorageReader(checkpoint, **options), no_dist=True)


def fill(checkpoint, _, **options):
    state = {name: torch.empty(weight.shape) for name, weight in checkpoint.weights.items()}
    shardload.load_into(state, checkpoint, **options)


CALLS = {
    "load_into": fill,
    "load_shard": lambda source, _, **options: load_shard(source, Layout(), staging_bytes=1 << 16, **options),
    "from_pretrained": lambda source, _, **options: shardload.from_pretrained(source, device="cpu", **options),
    "export_checkpoint": lambda source, to, **options: shardload.export_checkpoint(source, to, "bf16", **options),
    "stream": lambda source, _, **options: list(source.stream(**options)),
    "lazy_tensors": take_lazily,
    "StorageReader.read_data": read_by_dcp,
}


@pytest.fixture
def checkpoint(moe):
    return open_checkpoint(moe)


def lines(caplog, level):
    return [record.getMessage() for record in caplog.records if (record.name, record.levelno) == ("shardload", level)]


def phases(caplog):
    return {
        phase: float(seconds)
        for phase, seconds in (
            re.search(r": (.*) took (\S+) s$", line).groups() for line in lines(caplog, logging.DEBUG)
        )
    }


@pytest.mark.parametrize("name", CALLS)
def test_a_call_logs_one_line_and_its_phases_and_prints_nothing(name, checkpoint, tmp_path, caplog, capsys):
    with caplog.at_level(logging.DEBUG, "shardload"):
        CALLS[name](checkpoint, tmp_path)
    (line,) = lines(caplog, logging.INFO)
    seconds = re.fullmatch(rf"{name}\(.*\) on rank 0 took (\S+) s: .*\d bytes.*", line)[1]
    assert len(phases(caplog)) > 2
    assert sum(phases(caplog).values()) == pytest.approx(float(seconds), abs=0.012)
    assert capsys.readouterr() == ("", "")


def test_a_slow_phase_gets_the_blame(moe, caplog, monkeypatch):
    monkeypatch.setattr("shardload.core.loader.compile_copies", lambda *args: time.sleep(0.2) or compile_copies(*args))
    with caplog.at_level(logging.DEBUG, "shardload"):
        shard = load_shard(moe, Layout(tp=2), rank=1)
    assert phases(caplog).keys() >= {"opening", "planning", "allocating", "reading and decoding"}
    assert phases(caplog)["compiling"] >= 0.2
    assert f"read {shard.report.bytes_read:,} bytes" in lines(caplog, logging.INFO)[0]


def test_calls_in_the_loop_of_a_stream_are_the_users_own(checkpoint, moe, caplog):
    with caplog.at_level(logging.INFO, "shardload"):
        for _ in checkpoint.stream("lm_head.weight"):
            open_checkpoint(moe)
    assert [line.partition("(")[0] for line in lines(caplog, logging.INFO)] == ["open_checkpoint", "stream"]


def test_a_sync_logs_its_building_and_each_run(checkpoint, caplog):
    with caplog.at_level(logging.INFO, "shardload"):
        sync = shardload.WeightSync({DOWN: torch.empty(128, 96)}, checkpoint, strict=False)
        sync.run()
    assert [line.partition("(")[0] for line in lines(caplog, logging.INFO)] == ["WeightSync", "WeightSync.run"]


def test_a_load_that_runs_a_sync_is_one_call_with_its_progress(checkpoint, tmp_path, caplog):
    shardload.export_checkpoint(checkpoint, tmp_path, "bf16")
    model, heard = shardload.from_pretrained(checkpoint, packed=True, device="cpu"), []
    with caplog.at_level(logging.DEBUG, "shardload"):
        shardload.load_into(model, tmp_path, progress=lambda *counts: heard.append(counts))
    assert [line.partition("(")[0] for line in lines(caplog, logging.INFO)] == ["load_into"]
    assert "quantizing, sending and writing" in phases(caplog)
    assert heard == [(step, len(heard) - 1) for step in range(max(2, len(heard)))]


def test_saving_a_snapshot_is_one_call(checkpoint, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "shardload"):
        shardload.save_snapshot((load_shard(checkpoint, Layout(tp=2), rank=rank) for rank in range(2)), tmp_path)
    assert [line.partition("(")[0] for line in lines(caplog, logging.INFO)] == ["save_snapshot"]


def test_a_failed_call_is_logged_without_its_secrets(caplog):
    with caplog.at_level(logging.INFO, "shardload"), pytest.raises(CheckpointError):
        open_checkpoint("abacus://me:hunter2@127.0.0.1/model?signature=hunter3")
    (line,) = lines(caplog, logging.INFO)
    assert re.fullmatch(r"open_checkpoint\(abacus://127.0.0.1/model\) on rank 0 ended .* with CheckpointError", line)


@pytest.mark.parametrize("name", CALLS)
def test_a_callback_counts_from_nothing_to_the_total(name, checkpoint, tmp_path, capsys):
    heard = []
    CALLS[name](checkpoint, tmp_path, progress=lambda *counts: heard.append(counts))
    done, (total,) = [count for count, _ in heard], {total for _, total in heard}
    assert (done[0], done[-1]) == (0, total)
    assert done == sorted(set(done))
    if name not in (
        "load_into",
        "from_pretrained",
        "StorageReader.read_data",
    ):  # these take the tiny model in one batch
        assert total - done[-2] < total / 3
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("name", CALLS)
def test_true_draws_one_bar_on_stderr_and_other_values_are_refused(name, checkpoint, tmp_path, capsys):
    with pytest.raises(LayoutError, match="`progress` must be"):
        CALLS[name](checkpoint, tmp_path, progress="yes")
    CALLS[name](checkpoint, tmp_path, progress=True)
    printed, drawn = capsys.readouterr()
    assert (printed, drawn.count("\n")) == ("", 1)
    assert re.search(r" ([\d.]+)/\1 .iB| 100%", drawn)


def test_a_callback_that_raises_ends_the_load(checkpoint):
    with pytest.raises(ZeroDivisionError):
        CALLS["load_shard"](checkpoint, None, progress=lambda done, total: 1 / (done < total / 2))
    assert not own_threads()


def test_only_the_first_of_a_jobs_lone_loads_draws(checkpoint, monkeypatch, capsys):
    monkeypatch.setenv("RANK", "1")
    load_shard(checkpoint, Layout(tp=2), progress=True)
    assert capsys.readouterr() == ("", "")


def load_watched(rank, source):
    def load(progress):
        with redirect_stderr(io.StringIO()) as drawn, redirect_stdout(drawn):
            shard = load_shard(source, Layout(tp=2, ep=2), group=dist.group.WORLD, progress=progress)
        return drawn.getvalue(), shard.report.bytes_read

    heard = []
    mixed = load(True if rank == 0 else lambda *counts: heard.append(counts))
    return load(True), mixed, heard, caught(load, lambda done, total: 1 / (rank == 0 or not done))


@pytest.mark.slow
def test_ranks_share_one_bar_and_may_watch_in_different_ways(moe):
    ((bar, read), (mixed_bar, _), _, first_error), (other, mixed, heard, error) = on_ranks(2, load_watched, moe)
    total = f"{(read + other[1]) / 1024:.1f}"
    assert f"{total}/{total} KiB" in bar
    assert f"{total}/{total} KiB" in mixed_bar
    assert (other[0], mixed[0], heard[-1]) == ("", "", (other[1], other[1]))
    assert (type(first_error), type(error)) == (RankError, ZeroDivisionError)
