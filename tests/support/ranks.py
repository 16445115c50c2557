"""Running a function on real gloo processes."""

import multiprocessing
import pickle
import signal
import tempfile
import traceback
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock

import torch
import torch.distributed as dist

# Forked from a server that has done the slow imports once.
FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(
    [
        "pytest",
        "shardload.training.pretrained",
        "shardload.models.building",
        "shardload.models.conversions",
        "shardload.training.parallelism",
        "shardload.training.trainers",
        "shardload.sync.sync",
        "transformers.modeling_utils",
        "transformers.generation.utils",
        "tests.support.frozen",
    ]
)
LIMIT_SECONDS = 400
COLLECTIVES = [f"shardload.ranks.private_groups.PrivateGroup.{method}" for method in ("all_reduce", "start")]


def outcomes(count, function, *args):
    """What `function(rank, *args)` returned or raised on each rank; None for a rank that died."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, str(rank)) for rank in range(count)]
        processes = [
            FORK_SERVER.Process(target=_main, args=(rank, count, store.port, paths[rank], function, args))
            for rank in range(count)
        ]
        for process in processes:
            process.start()
        try:
            for process in processes:
                process.join(LIMIT_SECONDS)
                assert not process.is_alive(), "a rank hung"
        finally:
            for process in processes:
                process.kill()
        return [pickle.loads(path.read_bytes()) if path.exists() else None for path in paths]


def on_ranks(count, function, *args):
    results = outcomes(count, function, *args)
    for result in results:
        if isinstance(result, BaseException):
            raise result
        assert result is not None, "a rank died, or returned nothing"
    return results


def caught(function, *args, **options):
    """What a call returned or raised."""
    try:
        return function(*args, **options)
    except BaseException as error:
        return error


def as_among_many_ranks():
    """Headers then travel by collectives, and not through rank 0. For use in a rank's own process."""
    mock.patch("shardload.ranks.communicator.RELAYED_BYTES", 4096 * dist.get_world_size() ** 2).start()


@contextmanager
def fault_at(targets, number, when, fault):
    """The call of this number, counted over all targets, meets the fault before or after its work."""
    calls = []

    def faulty(original):
        def call(*args, **options):
            calls.append(original.__name__)
            due = len(calls) - 1 == number
            if due and when == "before":
                fault()
            result = original(*args, **options)
            if due and when == "after":
                fault()
            return result

        return call

    patches = [mock.patch(target, faulty(resolve_name(target))) for target in targets]
    for patch in patches:
        patch.start()
    try:
        yield calls
    finally:
        for patch in patches:
            patch.stop()


def keys_in_store():
    """Counted while no rank is in a call, between two sums that show the default group to be sound."""
    assert_sums_rightly()
    count = dist.group.WORLD.get_group_store().num_keys()
    assert_sums_rightly()
    return count


def assert_sums_rightly(group=None):
    total = torch.tensor([100 + dist.get_rank()] * 2)
    dist.all_reduce(total, group=group)
    assert total.tolist() == [sum(100 + rank for rank in dist.get_process_group_ranks(group or dist.group.WORLD))] * 2


def _main(rank, count, port, path, function, args):
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=timedelta(seconds=120))
    dist.barrier()
    try:
        result = function(rank, *args)
    except BaseException as error:
        error.add_note(f"On rank {rank}:\n{traceback.format_exc()}")
        result = error
    path.write_bytes(pickle.dumps(result))
    dist.destroy_process_group()
