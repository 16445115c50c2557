"""Messages from rank to rank, on a private group. Aborting it ends all that is pending, and spares the user's group."""

import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch

from shardload import devices
from shardload.errors import RankError
from shardload.ranks.background import Background
from shardload.ranks.collectives import reduce_options
from shardload.ranks.communicator import Communicator
from shardload.ranks.groups import private_group
from shardload.ranks.wire import GRACE_SECONDS

PeerMessage = tuple[torch.Tensor, int]
"""Contiguous memory, and the rank that it goes to or comes from. Between two ranks, messages keep their order."""
_UNUSED_TAG = 1


class Peers:
    """The other ranks, where all that they share is an all-reduce. That goes over the group of `comm` itself."""

    def __init__(self, comm: Communicator, device: torch.device) -> None:
        self._comm, self.device = comm, device

    def post(self, receives: Sequence[PeerMessage], sends: Sequence[PeerMessage]) -> None:
        """Start a batch of messages."""
        assert not receives
        assert not sends

    def wait(self) -> None:
        """Wait for the oldest batch. Raise if a rank fails meanwhile."""

    def all_reduce(self, tensor: torch.Tensor, adds_up: bool) -> None:
        """Replace each element by its sum over all ranks, or else by its largest value. Nothing may be pending."""
        tensor.copy_(self._comm.all_reduce(tensor, adds_up))

    def close(self) -> None:
        """End the connections. No message is written to this rank's memory afterwards."""


class Links(Peers):
    """Every rank of `comm` must create it. Messages are on `device`, and go over NCCL if that is a GPU."""

    def __init__(self, comm: Communicator, device: torch.device) -> None:
        super().__init__(comm, device)
        self._group: Any = None
        self._posted: list[list[Any]] = []
        """The unfinished batches, the oldest first. Gloo needs them to stay alive."""
        if comm.group is not None and comm.channel is not None:
            proposal = f"shardload {uuid.uuid4().hex}", comm.channel.is_local
            name, is_local = comm.from_first(lambda: proposal, tuple[str, bool])
            backend = "gloo" if device.type == "cpu" else "nccl"
            seconds = 2 * comm.channel.timeout + GRACE_SECONDS
            store = comm.group.get_group_store()
            connect = partial(private_group, store, name, comm.rank, comm.size, backend, seconds, is_local)
            connect_on_stream = devices.on_this_stream(device, connect)
            self._group = self._explained(partial(comm.channel.issue, "connecting", connect_on_stream))
            self.all_reduce(torch.zeros(1, device=device), True)  # NCCL's first call must involve all ranks

    def post(self, receives: Sequence[PeerMessage], sends: Sequence[PeerMessage]) -> None:
        works: list[Any] = []
        self._posted.append(works)
        if receives or sends:
            self._explained(partial(self._start, works, receives, sends))

    def wait(self) -> None:
        if works := self._posted[0]:
            self._explained(partial(self._finish, works))
        del self._posted[0]

    def all_reduce(self, tensor: torch.Tensor, adds_up: bool) -> None:
        if self._group is not None:
            options = reduce_options(adds_up)
            self._posted.append([self._explained(partial(self._group.allreduce, [tensor], options))])
            self.wait()

    def close(self) -> None:
        group, self._group = self._group, None
        if group is not None and self.device.type != "cpu":
            group.abort()
        elif group is not None and self._posted:
            # Gloo cannot be aborted, but it closes all of its connections when one wait times out.
            for peer in set(range(self._comm.size)) - {self._comm.rank}:
                with suppress(RuntimeError):
                    group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        self._posted.clear()

    def _start(self, works: list[Any], receives: Sequence[PeerMessage], sends: Sequence[PeerMessage]) -> None:
        group, is_batched = self._group, self.device.type != "cpu"
        if is_batched:
            group._start_coalescing(self.device)
        for start, messages in ((group.recv, receives), (group.send, sends)):
            works += (start([tensor], peer, 0) for tensor, peer in messages)
        if is_batched:
            works[:] = [group._end_coalescing(self.device)]

    def _finish(self, works: list[Any]) -> None:
        channel = self._comm.channel
        assert channel is not None
        if self.device.type != "cpu":
            channel.wait_until(works[0].is_completed)
            works[0].wait()
            return
        # Gloo reports the end of a message only to a thread that blocks on it.
        waiting = Background("messages", lambda: [work.wait() for work in works])
        waiting.start()
        channel.wait_until(lambda: not waiting.running, waiting.wait)
        waiting.result()

    def _explained(self, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except RuntimeError as error:
            assert self._comm.channel is not None
            self._comm.channel.check(patience=GRACE_SECONDS)  # the backend does not say whose fault it was
            raise RankError(f"The connection to another rank failed: {error}") from error
