"""The private groups of one call. Closing one ends all that is pending on it.

Nothing is ever issued on the user's group. A collective that a lost rank left pending there would keep this process
from exiting, and one that only some ranks issued would pair up with the user's next.
"""

import os
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from shardload import devices
from shardload.errors import RankError, Result
from shardload.ranks.background import Background
from shardload.ranks.channel import Channel
from shardload.ranks.groups import private_group
from shardload.ranks.topology import CPU, NcclGroupKey, Topology
from shardload.ranks.wire import GRACE_SECONDS

PeerMessage = tuple[torch.Tensor, int]
"""Contiguous memory, and the rank that it goes to or comes from. Between two ranks, messages keep their order."""
_UNUSED_TAG = 1
_WATCHDOG_VARIABLE = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_environment_lock = threading.Lock()


class PrivateGroup:
    """Some of the call's ranks, with messages on `device`. `connect` comes first."""

    def __init__(self, channel: Channel, members: Sequence[int], device: torch.device) -> None:
        self.device = device
        self._channel = channel
        self._places = {rank: place for place, rank in enumerate(members)}
        self._group: Any = None
        self._pending: list[list[Any]] = []
        """The works that nobody has waited for. Gloo needs them to stay alive."""

    def connect(self, store: Any, name: str, rank: int, on_loopback: bool) -> None:
        """Every member must call this. It blocks until all have."""
        place = self._places[rank]
        backend = "gloo" if self.device == CPU else "nccl"
        seconds = 2 * self._channel.timeout + GRACE_SECONDS  # the channel gives up first, and can say why
        with _no_nccl_watchdog() if backend == "nccl" else nullcontext():
            self._group = private_group(store, name, place, len(self._places), backend, seconds, on_loopback)
        # NCCL connects in its first collective. Once that is done, no member needs the keys any more.
        total = torch.zeros(1, dtype=torch.float32, device=self.device)  # the ranks' default dtypes may differ
        self._pending.append(works := [self._group.allreduce([total])])
        works[0].wait()
        total.item()
        self._pending.clear()
        if place == 0:
            _delete_keys(PrefixStore(name, store))

    def start(self, receives: Sequence[PeerMessage], sends: Sequence[PeerMessage]) -> list[Any]:
        """Start a batch of messages, and return its works."""
        works: list[Any] = []
        self._pending.append(works)
        post = partial(self._post, self._group, works, receives, sends)
        with _explained(self._channel):
            if self.device == CPU:
                post()
            else:  # NCCL connects to each new peer here, with no time limit
                _abandonably(self._channel, devices.on_this_stream(self.device, post))
        return works

    def finish(self, works: list[Any]) -> None:
        with _explained(self._channel):
            if self.device == CPU:  # gloo reports the end of a message only to a thread that blocks on it
                _abandonably(self._channel, lambda: [work.wait() for work in works])
            else:
                self._channel.wait_until(works[0].is_completed)
                works[0].wait()
        self._pending = [other for other in self._pending if other is not works]

    def all_reduce(self, tensor: torch.Tensor, adds_up: bool) -> None:
        options: Any = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.SUM if adds_up else dist.ReduceOp.MAX
        with _explained(self._channel), torch.inference_mode():
            self._pending.append(works := [self._group.allreduce([tensor], options)])
        self.finish(works)

    def close(self) -> None:
        """No message is written to this rank's memory afterwards."""
        group, self._group = self._group, None
        if group is not None and self.device != CPU:
            aborting = Background("abort", devices.on_this_stream(self.device, group.abort))
            aborting.start()
            aborting.wait(GRACE_SECONDS)  # it may wait for a thread that is still connecting
        elif group is not None and self._pending:
            # Gloo cannot be aborted, but it closes all of its connections when one wait times out.
            for place in set(self._places.values()) - {group.rank()}:
                with suppress(RuntimeError):
                    group.recv([torch.empty(1, device=CPU)], place, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        self._pending.clear()

    def _post(
        self, group: Any, works: list[Any], receives: Sequence[PeerMessage], sends: Sequence[PeerMessage]
    ) -> None:
        is_batched = self.device != CPU
        with torch.inference_mode():
            if is_batched:
                group._start_coalescing(self.device)
            for start, messages in ((group.recv, receives), (group.send, sends)):
                works += (start([tensor], self._places[peer], 0) for tensor, peer in messages)
            if is_batched:
                works[:] = [group._end_coalescing(self.device)]


class PrivateGroups:
    """Each is made when it is first needed, and lasts until the call ends."""

    def __init__(self, group: dist.ProcessGroup, channel: Channel) -> None:
        self._store = group.get_group_store()
        self._rank = group.rank()
        self._size = group.size()
        self._channel = channel
        self._gloo: PrivateGroup | None = None
        self._nccl: dict[object, dict[NcclGroupKey, PrivateGroup]] = {}
        """By the seats of all ranks."""

    def gloo(self) -> PrivateGroup:
        """Return the group of all ranks, for messages in host memory. Every rank must call this."""
        if self._gloo is None:
            self._gloo = PrivateGroup(self._channel, range(self._size), CPU)
            self._connect({"gloo": self._gloo}, CPU)
        return self._gloo

    def nccl(self, topology: Topology) -> dict[NcclGroupKey, PrivateGroup]:
        """Return this rank's groups with other GPUs, in the order of their use. Every rank must call this."""
        seats = tuple(topology.seats)
        if seats not in self._nccl:
            keys = sorted(set(topology.nccl_routes().values()))
            own = {key: PrivateGroup(self._channel, topology.members(key), topology.device) for key in keys}
            self._nccl[seats] = own
            if any(seat.nccl for seat in seats):
                self._connect({str(tuple(key)): group for key, group in own.items()}, topology.device)
        return self._nccl[seats]

    def close(self) -> None:
        for groups in self._nccl.values():
            for group in groups.values():
                group.close()
        if self._gloo is not None:
            self._gloo.close()

    def _connect(self, groups: dict[str, PrivateGroup], device: torch.device) -> None:
        proposal = bytes([self._channel.is_local]) + uuid.uuid4().bytes
        first = self._channel.meet("the naming of its connections", b"" if self._rank else proposal)[0]
        on_loopback = bool(first[0])
        prefix = f"shardload {first[1:].hex()}"

        def connect() -> None:
            for name, group in groups.items():
                group.connect(self._store, f"{prefix} {name}", self._rank, on_loopback)

        with _explained(self._channel):
            self._channel.issue("connecting", devices.on_this_stream(device, connect))
        self._channel.meet("the use of its connections")  # a key that is set from here on is not deleted


@contextmanager
def _explained(channel: Channel) -> Iterator[None]:
    """A backend's error does not say whose fault it was, so the channel gets a moment to tell."""
    try:
        yield
    except RuntimeError as error:
        channel.check(patience=GRACE_SECONDS)
        raise RankError(f"The connection to another rank failed: {error}") from error


def _abandonably(channel: Channel, function: Callable[[], Result]) -> Result:
    """Call a function that may block for good. Ctrl-C, a failure or the time-out still ends the wait."""
    thread = Background("messages", function)
    thread.start()
    channel.wait_until(lambda: not thread.running, thread.wait)
    return thread.result()


@contextmanager
def _no_nccl_watchdog() -> Iterator[None]:
    """By default, torch ends a process a minute after an NCCL error. It reads this variable when a group is made."""
    with _environment_lock:
        before = os.environ.get(_WATCHDOG_VARIABLE)
        os.environ[_WATCHDOG_VARIABLE] = "0"
        try:
            yield
        finally:
            del os.environ[_WATCHDOG_VARIABLE]
            if before is not None:
                os.environ[_WATCHDOG_VARIABLE] = before


def _delete_keys(store: Any) -> None:
    with suppress(RuntimeError):  # some stores cannot list their keys
        for key in store.list_keys():
            store.delete_key(key)
