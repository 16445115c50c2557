"""Running the rounds of an exchange, as steps."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import count
from typing import Any

import torch

from shardload import devices
from shardload.core.parcels import Receipt
from shardload.core.rectangles import copy_rectangles
from shardload.core.rounds import Round
from shardload.kernels.jobs import STAGING_SLACK
from shardload.ranks.links import Links
from shardload.ranks.private_groups import PeerMessage
from shardload.ranks.steps import RELAY_STEPS, FilledStep, run_steps
from shardload.storage.fetching import Fetcher, Read

_BUFFERS_IN_FLIGHT = 4  # two steps' outgoing and incoming bytes
_BUFFERS_READ_AHEAD = 2
ROUND_BUFFERS = _BUFFERS_IN_FLIGHT + RELAY_STEPS + _BUFFERS_READ_AHEAD
Decode = Callable[[int, torch.Tensor], None]
"""It gets the number of a message among those that this rank receives, and its staged bytes."""
ReadAll = Callable[[Sequence[Read]], None]


class Transfers:
    """One run through a program's rounds. Every rank takes part, whether it needs anything or not."""

    def __init__(
        self, rounds: Sequence[Round], links: Links, staging_bytes: int, fetcher: Fetcher, read_directly: ReadAll | None
    ) -> None:
        """`read_directly` makes the reads in place of the fetcher, and has the memory of one buffer for it."""
        self._rounds, self._links, self._fetcher = rounds, links, fetcher
        buffers_ahead = _BUFFERS_READ_AHEAD + (0 if links.spans_hosts else RELAY_STEPS)
        self._read_directly = read_directly
        if read_directly:
            buffers_ahead -= 1
        self._most_ahead = staging_bytes // ROUND_BUFFERS * buffers_ahead
        self._unstarted = deque(rounds)
        self._started: deque[tuple[list[torch.Tensor], Future[Any]]] = deque()

    def read_ahead(self) -> None:
        """Start reading what this rank serves next. No other rank is involved."""
        while self._unstarted:
            nbytes = sum(delivery.parcels.nbytes for delivery in self._unstarted[0].served)
            bytes_ahead = sum(len(buffer) for buffers, _ in self._started for buffer in buffers)
            if self._started and bytes_ahead + nbytes > self._most_ahead:
                return
            buffers, reads = [], []
            for delivery in self._unstarted.popleft().served:
                buffers.append(buffer := self._outgoing_buffer(delivery.parcels.nbytes + STAGING_SLACK))
                reads += [(file, offset, buffer.numpy().data[place]) for file, offset, place in delivery.reads]
            self._started.append((buffers, self._start(reads)))

    def run(self, decode: Decode, advance: Callable[[int], None]) -> None:
        """`advance` counts the bytes that this rank has read."""
        self._links.connect()
        run_steps(self._links, self._steps(decode, advance))

    def _start(self, reads: list[Read]) -> Future[Any]:
        if read := self._read_directly:
            return self._fetcher.submit(lambda _: asyncio.to_thread(read, reads))
        return self._fetcher.start(reads)

    def _steps(self, decode: Decode, advance: Callable[[int], None]) -> Iterator[FilledStep]:
        """A step begins with the relays of an earlier round, and goes on with its own round's parcels."""
        message_numbers = count()
        later = deque(FilledStep([], [], []) for _ in range(RELAY_STEPS))
        for round_ in self._rounds:
            step = later.popleft()
            relaying = FilledStep([], [], [])
            later.append(relaying)
            own_parcels = self._add_sends(round_, step.sends)
            if receipt := round_.received:
                buffer = self._add_receives(receipt, own_parcels, step, relaying)
                last_step = relaying if relaying.receives else step
                last_step.write_actions.append(partial(_finish, receipt, buffer, decode, next(message_numbers)))
            step.write_actions.append(partial(advance, sum(delivery.read_bytes for delivery in round_.served)))
            yield step
        yield from later

    def _add_sends(self, round_: Round, sends: list[PeerMessage]) -> deque[torch.Tensor]:
        """Wait for a round's reads, and cut its parcels. Return those that are for this rank itself."""
        self.read_ahead()
        buffers, reading = self._started.popleft()
        self._fetcher.result(reading)
        self.read_ahead()
        own_parcels = deque[torch.Tensor]()
        for delivery, buffer in zip(round_.served, buffers, strict=True):
            copy_rectangles(delivery.cuts, buffer)
            for place, peers in delivery.parcels.outgoing():
                parcel = buffer[place]
                sends += [(parcel, peer) for peer in peers if peer != self._links.rank]
                if self._links.rank in peers:
                    own_parcels.append(parcel)
        return own_parcels

    def _add_receives(
        self, receipt: Receipt, own_parcels: deque[torch.Tensor], step: FilledStep, relaying: FilledStep
    ) -> torch.Tensor:
        buffer = torch.empty(receipt.parcels.nbytes + STAGING_SLACK, dtype=torch.uint8, device=self._links.device)
        for place, sender, is_relayed, relays in receipt.parcels.incoming():
            parcel = buffer[place]
            if sender == self._links.rank:
                parcel.copy_(own_parcels.popleft(), non_blocking=True)
            else:
                (relaying if is_relayed else step).receives.append((parcel, sender))
            relaying.sends.extend((parcel, peer) for peer in relays)
        return buffer

    def _outgoing_buffer(self, nbytes: int) -> torch.Tensor:
        if self._links.device.type == "cpu":
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        return devices.pinned_bytes(nbytes)


def _finish(receipt: Receipt, buffer: torch.Tensor, decode: Decode, number: int) -> None:
    copy_rectangles(receipt.placings, buffer)
    decode(number, buffer[: receipt.staged_bytes + STAGING_SLACK])
