"""Failing together: a rank raises, dies or stalls in each phase, and Ctrl-C ends a load."""

import os
import signal
import threading
import time
from pkgutil import resolve_name
from unittest import mock

import pytest
import torch.distributed as dist

from shardload import Layout, RankError, export_checkpoint, load_shard
from shardload.core.staging import Stage
from tests.support.checking import own_threads
from tests.support.ranks import outcomes

PHASES = {
    "listing": "storage.directories.LocalDirectory.entries",
    "headers": "checkpoint.open.read_headers",
    "shapes": "checkpoint.authority._read",
    "planning": "sharding.load.plan_position",
    "allocating": "sharding.load.allocate",
    "reading": "core.transfers.Transfers._outgoing_buffer",
    "exchanging": "ranks.links.Links.post",
    "decoding": "core.staging.Stage.run",
    "writing": "storage.writer.TensorWriter.write",
}


def with_fault(rank, source, folder, phase, fault, timeout=None):
    """Rank 1 meets its fault once, on entering the phase."""
    target = PHASES.get(phase)
    target = f"shardload.{target}" if target else "shardload.ranks.links.Links.wait"
    original, faults = resolve_name(target), [fault] if rank == 1 else []

    def faulty(*args, **options):
        if faults:
            {
                "raise": lambda: 1 / 0,
                "die": lambda: os.kill(os.getpid(), signal.SIGKILL),
                "stall": lambda: time.sleep(2 * (timeout or 1)),
            }[faults.pop()]()
        return original(*args, **options)

    together = {"group": dist.group.WORLD, "timeout": timeout}
    with mock.patch(target, faulty):
        try:
            if phase == "writing":
                return export_checkpoint(source, folder / "out", "bf16", **together)
            return load_shard(source, Layout(ep=3), exchange="always", staging_bytes=100_000, **together).report
        except (RankError, ZeroDivisionError) as error:
            return error
        finally:
            assert not own_threads()


def raise_in_each_phase(rank, source, folder):
    """On one group, which must stay usable."""
    return [with_fault(rank, source, folder, phase, "raise") for phase in PHASES]


def test_a_rank_that_raises_is_named_in_every_phase(moe, tmp_path):
    first, second, third = outcomes(3, raise_in_each_phase, moe, tmp_path)
    assert [type(error) for error in second] == [ZeroDivisionError] * len(PHASES)
    for error in (*first, *third):
        assert (error.rank, str(error)) == (1, "Rank 1 failed: ZeroDivisionError: division by zero")
    assert not os.listdir(tmp_path)


def die(rank, *args):
    return with_fault(rank, *args, "die")


@pytest.mark.parametrize("phase", ["headers", "exchanging", "within a collective", "writing"])
def test_a_rank_that_dies_is_named(phase, moe, tmp_path):
    first, second, third = outcomes(3, die, moe, tmp_path, phase)
    assert second is None
    assert [(error.rank, "Rank 1 was lost" in str(error)) for error in (first, third)] == [(1, True)] * 2


def stall(rank, source, folder):
    return [with_fault(rank, source, folder, "exchanging", "stall", timeout) for timeout in (None, 4)]


def test_a_rank_that_stalls_is_waited_for_up_to_the_time_out(moe, tmp_path):
    for patient, impatient in outcomes(3, stall, moe, tmp_path):
        assert patient.bytes_read > 0
        assert "did not arrive within 4 s" in str(impatient)


def test_ctrl_c_stops_every_thread_before_the_rest_is_read(moe, monkeypatch):
    decode, decoded = Stage.run, []

    def interrupting(stage, batch, launches):
        decoded.append(batch)
        if threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        time.sleep(0.05)
        decode(stage, batch, launches)

    monkeypatch.setenv("SHARDLOAD_THREADS", "4")
    monkeypatch.setattr("shardload.core.compile.BATCH_BYTES", 2000)
    monkeypatch.setattr(Stage, "run", interrupting)
    with pytest.raises(KeyboardInterrupt):
        load_shard(moe, Layout())
    assert sum(batch.staged_bytes for batch in decoded) < (moe / "model.safetensors").stat().st_size / 2
    assert not own_threads()
