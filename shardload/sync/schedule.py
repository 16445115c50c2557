"""Fixing who sends what to whom, and in which step. Every rank works out the same schedule, and keeps its own part.

A step is no barrier: it only bounds the bytes that a rank buffers. A band goes to one of the ranks that want it, and
from there down a binary tree to the others.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from shardload.boxes import Box, share
from shardload.quantize.quantize import groups_run_down
from shardload.sync.requests import RequestedWeight, Sink
from shardload.sync.tiling import Band, Fragment, RankSet, Span, Tiling

RELAY_STEPS = 2
"""A step is awaited only once the next has begun, so what it brought is passed on two steps later."""
MOST_LANES = 2
"""Threads that quantize. Each needs memory, and more would mostly wait for the GIL."""
_MOST_TURNS = 8
_SENT, _RECEIVED, _RELAYED = range(3)


class Budget(NamedTuple):
    """How `staging_bytes` is divided. Two steps are under way at once, and each sends, receives and passes on."""

    total: int

    @property
    def step_bytes(self) -> int:
        return max(1, self.total // 10)

    @property
    def tile_elements(self) -> int:
        """Each lane needs up to 12 bytes for each."""
        return max(1, self.total // 64)

    def band_elements(self, tiling: Tiling) -> int:
        if tiling.is_quantized:
            return self.tile_elements
        return max(1, self.step_bytes // 2 // tiling.encoding.codes.dtype.itemsize)


@dataclass(eq=False, slots=True)
class Transfer:
    """A fragment that this rank sends or receives."""

    peer: int
    output: RequestedWeight
    band: Band
    fragment: Fragment
    slots: list[torch.Tensor] = field(default_factory=list)
    """The memory for each of its spans."""


class Arrival(NamedTuple):
    """The fragments of a band that this rank wants, and its transfers that pass the band on."""

    transfers: list[Transfer]
    sinks: list[Sink]
    relays: list[Transfer]


@dataclass
class Step:
    made: list[Transfer] = field(default_factory=list)
    """What this rank takes from its source. One for the rank itself is in an arrival too."""
    sent: list[Transfer] = field(default_factory=list)
    arrivals: list[Arrival] = field(default_factory=list)


class Schedule:
    def __init__(self, outputs: Sequence[RequestedWeight], rank: int, size: int, budget: Budget) -> None:
        self._rank, self._size, self._capacity = rank, size, budget.step_bytes
        self._loads = np.zeros((64, 3 * size), np.int64)
        """For each step, each rank's bytes of each of the three kinds."""
        self._first_free = np.zeros(3 * size, np.int64)
        self._turns = Counter[RankSet]()
        self.steps: defaultdict[int, Step] = defaultdict(Step)
        self.bytes_sent, self.bytes_received = [0] * size, [0] * size
        # Outputs that differ only in their layer are scheduled as one.
        alike: dict[tuple[Tiling, Box, tuple[str, ...], RankSet], list[RequestedWeight]] = {}
        for output in outputs:
            for want, ranks in output.wants.items():
                alike.setdefault((output.tiling, *want, tuple(ranks)), []).append(output)
        # Those with the most receivers go first, since passing them on takes the most steps.
        for (tiling, box, parts, receivers), members in sorted(alike.items(), key=lambda each: -len(each[0][3])):
            for tile in tiling.tiles(box, budget.band_elements(tiling)):
                self._add_band(tiling.band(tile, parts), box, receivers, members)

    def _add_band(self, band: Band, box: Box, receivers: RankSet, outputs: list[RequestedWeight]) -> None:
        holders = set(receivers).intersection(*(each.replicas for each in band.fragments))
        others = tuple(rank for rank in receivers if rank not in holders)
        scratch = scratch_bytes(outputs[0].tiling, band)
        if holders:
            nbytes = scratch + sum(each.nbytes for each in band.fragments)
            steps = self._fit({(_RECEIVED, rank, 0): nbytes for rank in holders}, len(outputs))
            if self._rank in holders:
                self._record(band, box, [self._rank] * len(band.fragments), (self._rank,), outputs, steps)
        choices = max(len(others), *(len(each.replicas) for each in band.fragments))
        turns = min(len(outputs), choices, _MOST_TURNS) if others else 0
        for turn in range(turns):
            members = [outputs[at] for at in share(len(outputs), turns, turn)]
            self._turns[others] += 1
            first = self._turns[others] % len(others)
            tree, loads, senders = others[first:] + others[:first], Counter[tuple[int, int, int]](), []
            for fragment in band.fragments:
                replicas, nbytes = fragment.replicas, fragment.nbytes
                senders.append(tree[0] if tree[0] in replicas else min(replicas, key=self.bytes_sent.__getitem__))
                loads[_RECEIVED, tree[0], 0] += nbytes
                if senders[-1] != tree[0]:
                    loads[_SENT, senders[-1], 0] += nbytes
                    self._count(senders[-1], tree[0], nbytes * len(members))
            loads[_RECEIVED, tree[0], 0] += scratch
            nbytes = band.whole.nbytes
            for at in range(1, len(tree)):
                loads[_RELAYED, tree[(at - 1) // 2], _delay(at)] += nbytes
                loads[_RECEIVED, tree[at], _delay(at)] += nbytes + scratch
                self._count(tree[(at - 1) // 2], tree[at], nbytes * len(members))
            steps = self._fit(loads, len(members))
            if self._rank in senders or self._rank in tree:
                self._record(band, box, senders, tree, members, steps)

    def _count(self, sender: int, receiver: int, nbytes: int) -> None:
        self.bytes_sent[sender] += nbytes
        self.bytes_received[receiver] += nbytes

    def _fit(self, loads: dict[tuple[int, int, int], int], count: int) -> list[int]:
        """Return the earliest steps with room for `count` bands. `loads` has one's bytes by kind, rank and delay."""
        kinds, ranks, delays = np.array(list(loads)).T
        columns, sizes = kinds * self._size + ranks, np.array(list(loads.values())).clip(1, self._capacity)
        start, steps, window = max(0, (self._first_free[columns] - delays).max()), list[int](), count + 4
        while len(steps) < count:
            tried = np.arange(start, start + window)
            while tried[-1] + delays.max() >= len(self._loads):
                self._loads = np.concatenate([self._loads, np.zeros_like(self._loads)])
            cells = tried[:, None] + delays, columns
            room = ((self._capacity - self._loads[cells]) // sizes).min(1)
            taken = np.diff(room.cumsum().clip(max=count - len(steps)), prepend=0)
            self._loads[cells] += taken[:, None] * sizes
            steps += tried.repeat(taken).tolist()
            start, window = start + window, 2 * window
        # Only the busiest buffers were filled up to here. The others may still take other bands earlier.
        busiest = sizes == sizes.max()
        self._first_free[columns[busiest]] = steps[-1] + delays[busiest]
        return steps

    def _record(
        self,
        band: Band,
        box: Box,
        senders: list[int],
        tree: RankSet,
        outputs: list[RequestedWeight],
        steps: list[int],
    ) -> None:
        rank, sent = self._rank, list(zip(senders, band.fragments, strict=True))
        own = [fragment for sender, fragment in sent if sender == rank]
        at = tree.index(rank) if rank in tree else None
        for output, number in zip(outputs, steps, strict=True):
            if at != 0 and own:
                transfers = [Transfer(tree[0], output, band, each) for each in own]
                self.steps[number].made += transfers
                self.steps[number].sent += transfers
            if at is not None:
                incoming = [(tree[(at - 1) // 2], band.whole)] if at else sent
                transfers = [Transfer(peer, output, band, each) for peer, each in incoming]
                relays = [Transfer(child, output, band, band.whole) for child in tree[2 * at + 1 : 2 * at + 3]]
                step = self.steps[number + _delay(at)]
                step.made += (each for each in transfers if each.peer == rank)
                step.arrivals.append(Arrival(transfers, output.sinks[box], relays))
                if relays:
                    self.steps[number + _delay(at) + RELAY_STEPS].sent += relays


def hull_spans(tiling: Tiling, band: Band) -> tuple[Span, ...]:
    return tiling.spans(band.hull, band.hull, [each.field.part for each in band.whole.spans])


def scratch_bytes(tiling: Tiling, band: Band) -> int:
    """Return the bytes in which a quantized band is put together, or 0 if it arrives just as it is stored."""
    if not tiling.is_quantized:
        return 0
    spans = hull_spans(tiling, band)
    is_as_stored = len(band.fragments) == 1 and band.whole.spans == spans and not groups_run_down(tiling.form.encoding)
    return 0 if is_as_stored else sum(each.nbytes for each in spans)


def _delay(position: int) -> int:
    return RELAY_STEPS * ((position + 1).bit_length() - 1)
