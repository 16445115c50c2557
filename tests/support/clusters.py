"""Running a function on ranks that have GPUs, or that are on several hosts, or both.

The GPUs are real if torch sees any, and else simulated. A test that needs more than there are is skipped.
"""

import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from shardload import RankError
from tests.rigs import simulated_gpu
from tests.rigs.hosts import Hosts, can_make_hosts
from tests.support.ranks import FORK_SERVER, LIMIT_SECONDS

GLOO_AND_NCCL = "cpu:gloo,cuda:nccl"
HAS_REAL_GPUS = torch.cuda.is_available()
needs_simulator = pytest.mark.skipif(HAS_REAL_GPUS, reason="needs the simulator's counts or settings")
_GRACE_SECONDS = 5
_simulator = None


def simulator():
    """In a rank: the simulator, with its `counts()`, `contexts()` and `faults()`. None on real GPUs."""
    return _simulator


@contextmanager
def several_hosts(count=2, debian=False):
    if not can_make_hosts():
        pytest.skip("needs root and iproute2")
    with Hosts(count, debian) as hosts:
        yield hosts


@dataclass
class Cluster:
    """Where ranks run. Each has torchrun's variables, and a default group unless `backend` is None."""

    placement: list[int]
    """The host of each rank."""
    hosts: Hosts | None = None
    gpus: int = 0
    """How many GPUs each host has."""
    backend: str | None = "gloo"
    sets_device: bool = True
    """Each rank calls `set_device`, with its local rank modulo `gpus`."""
    simulated: dict = field(default_factory=dict)
    """Options of `simulated_gpu.install`."""
    simulated_by_rank: dict = field(default_factory=dict)
    forks: bool = False
    """The ranks are forks of the test's own process, with all that it has imported."""

    def run(self, function, *args):
        """Return each rank's `function(rank, *args)`. Raise if one raises or dies, or if the simulator has a fault."""
        with self.start(function, *args) as ranks:
            return ranks.results()

    @contextmanager
    def start(self, function, *args):
        """Yield the running ranks. They stay up after their work, so no closed socket tells the others anything."""
        if self.gpus:
            require_gpus(self.gpus, alone=self.hosts is None and not (self.simulated or self.simulated_by_rank))
        if self.hosts is None:
            store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
            address = "127.0.0.1", store.port
        else:
            address = self.hosts.address(self.placement[0]), self.hosts.free_port()
        context = multiprocessing.get_context("spawn") if self.gpus and HAS_REAL_GPUS else FORK_SERVER
        if self.forks:
            context = multiprocessing.get_context("fork")
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, str(rank)) for rank in range(len(self.placement))]
            processes = []
            try:
                for rank, path in enumerate(paths):
                    processes.append(context.Process(target=self._main, args=(rank, address, path, function, args)))
                    processes[-1].start()
                yield Ranks(processes, paths)
            finally:
                for process in processes:
                    process.kill()
                    process.join()

    def _main(self, rank, address, path, function, args):
        try:
            self._set_up(rank, *address)
            result = function(rank, *args)
            assert _simulator is None or not _simulator.faults(), sorted(_simulator.faults())
        except BaseException as error:
            error.add_note(f"On rank {rank}:\n{traceback.format_exc()}")
            result = error
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        path.with_suffix(".new").write_bytes(pickle.dumps(result))
        path.with_suffix(".new").rename(path)
        while True:
            signal.pause()

    def _set_up(self, rank, host_address, port):
        global _simulator
        host, size = self.placement[rank], len(self.placement)
        local_rank = self.placement[:rank].count(host)
        if self.hosts is not None:
            self.hosts.enter(host)
        torch.set_num_threads(1)
        faulthandler.register(signal.SIGUSR1, sys.__stderr__)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
        if self.gpus and HAS_REAL_GPUS:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(self.gpus)))
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[: self.gpus])
        elif self.gpus:
            _simulator = simulated_gpu.install(self.gpus, **self.simulated | self.simulated_by_rank.get(rank, {}))
        if self.gpus and self.sets_device:
            torch.cuda.set_device(local_rank % self.gpus)
        if self.backend is not None:
            variables = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": local_rank}
            variables["LOCAL_WORLD_SIZE"] = self.placement.count(host)
            os.environ.update({name: str(value) for name, value in variables.items()})
            store = dist.TCPStore(
                host_address, port, None, self.hosts is not None and rank == 0, wait_for_workers=False
            )
            limit = timedelta(seconds=LIMIT_SECONDS)
            dist.init_process_group(self.backend, store=store, rank=rank, world_size=size, timeout=limit)


class Ranks:
    """The processes of a running `Cluster`."""

    def __init__(self, processes, paths):
        self.processes, self._paths = processes, paths

    def send_signal(self, rank, number):
        os.kill(self.processes[rank].pid, number)

    def outcome(self, rank, seconds=LIMIT_SECONDS):
        """What a rank returned or raised; None if it died. One that is still at work after `seconds` fails the test."""
        deadline = time.monotonic() + seconds
        while self.processes[rank].is_alive() and not self._paths[rank].exists():
            self._check_deadline(deadline)
            time.sleep(0.02)
        return pickle.loads(self._paths[rank].read_bytes()) if self._paths[rank].exists() else None

    def outcomes(self, seconds=LIMIT_SECONDS):
        return [self.outcome(rank, seconds) for rank in range(len(self.processes))]

    def results(self):
        """What the ranks returned. Once one has failed, the others get only a moment, since they may wait for it."""
        deadline, waiting = time.monotonic() + LIMIT_SECONDS, set(range(len(self._paths)))
        while waiting:
            self._check_deadline(deadline)
            time.sleep(0.02)
            done = waiting.difference(self._at_work())
            if any(_has_failed(self.outcome(rank)) for rank in done):
                break
            waiting -= done
        deadline = time.monotonic() + _GRACE_SECONDS
        while self._at_work() and time.monotonic() < deadline:
            time.sleep(0.02)
        results = [self.outcome(rank) for rank in sorted(set(range(len(self._paths))) - set(self._at_work()))]
        if errors := [result for result in results if isinstance(result, BaseException)]:
            raise min(errors, key=lambda error: isinstance(error, RankError))
        assert not any(result is None for result in results), "a rank died, or returned nothing"
        return results

    def _at_work(self):
        return [rank for rank, path in enumerate(self._paths) if self.processes[rank].is_alive() and not path.exists()]

    def _check_deadline(self, deadline):
        if time.monotonic() > deadline:
            for rank in self._at_work():
                self.send_signal(rank, signal.SIGUSR1)
                time.sleep(0.2)
            pytest.fail(f"Ranks {self._at_work()} hung. Their stacks are on stderr.")


def _has_failed(outcome):
    return outcome is None or isinstance(outcome, BaseException)


def require_gpus(count, alone=True):
    """Skip the test unless there are `count` GPUs. Real ones serve only `alone`: on one host, and with no settings."""
    if HAS_REAL_GPUS and not alone:
        pytest.skip("needs the simulator's hosts or settings")
    elif HAS_REAL_GPUS and torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")
    elif not HAS_REAL_GPUS and not simulated_gpu.fits_this_torch():
        pytest.skip("needs a GPU, or the CPU build of torch 2.13 for the simulator")
    elif not HAS_REAL_GPUS:
        simulated_gpu.build()


def with_gpus(ranks, gpus=None, backend=GLOO_AND_NCCL, **options):
    """Return a cluster of one host, by default with a GPU for each rank."""
    return Cluster([0] * ranks, gpus=gpus or ranks, backend=backend, **options)
