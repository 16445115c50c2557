"""One rank's part of a schedule, bound to its memory. While one step travels, the last is written and the next made."""

from collections.abc import Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import torch

from shardload.core.compile import Copy, compile_copies
from shardload.core.progress import Advance, Meter
from shardload.core.run import Runner
from shardload.ranks.communicator import Communicator
from shardload.ranks.links import Links, PeerMessage
from shardload.sync.ranges import Ranges
from shardload.sync.receiver import Receiver, in_place
from shardload.sync.requests import RequestedWeight
from shardload.sync.schedule import RELAY_STEPS, Schedule, Step, Transfer, scratch_bytes
from shardload.sync.sender import Action, Sender
from shardload.sync.staging import Buffer, bytes_for
from shardload.sync.tile_reader import TileReader


class _BoundStep(NamedTuple):
    making: list[list[Action]]
    """For each thread."""
    receives: list[PeerMessage]
    sends: list[PeerMessage]
    writing: list[Action]


class Pipeline:
    """Creating it involves no other rank. Messages are on the device `wire`, and `lanes` threads make them."""

    def __init__(
        self,
        outputs: Sequence[RequestedWeight],
        paddings: list[Copy],
        tiles: TileReader,
        size: int,
        wire: torch.device,
        lanes: int,
    ) -> None:
        rank, self.wire, self.lanes = tiles.rank, wire, lanes
        self.schedule = schedule = Schedule(outputs, rank, size, tiles.budget)
        self.ranges = Ranges(outputs, tiles, wire)
        sender, receiver = Sender(tiles, self.ranges), Receiver(tiles.budget.step_bytes)
        steps = [schedule.steps.pop(number, Step()) for number in range(max(schedule.steps, default=-1) + 1)]
        outgoing, incoming = (
            [Buffer(max(map(measure, steps), default=0), wire) for _ in range(RELAY_STEPS)]
            for measure in (lambda step: bytes_for(step.sent), _incoming_bytes)
        )
        sends = []
        for number, step in enumerate(steps):
            (buffer := outgoing[number % RELAY_STEPS]).restart()
            views = {each: sender.in_place(each) for each in step.made if not each.output.tiling.is_quantized}
            sends.append(buffer.lay_out(step.sent, rank, views.get))
        self._stages = []
        for number, step in enumerate(steps):
            (buffer := incoming[number % RELAY_STEPS]).restart()
            receives = buffer.lay_out(_incoming(step), rank, in_place(step.arrivals))
            making: list[list[Action]] = [[] for _ in range(min(lanes, len(step.made)))]
            for at, transfer in enumerate(step.made):
                tiles.lane = at % lanes
                making[tiles.lane] += sender.actions(transfer)
            self._stages.append(
                _BoundStep([*filter(None, making)], receives, sends[number], receiver.actions(step.arrivals, buffer))
            )
        sent, received = self.ranges.traffic
        self.traffic = {
            "bytes_sent": schedule.bytes_sent[rank] + sent,
            "bytes_received": schedule.bytes_received[rank] + received,
        }
        self._first = [*receiver.clearing, *([Runner(compile_copies(paddings)).run] if paddings else [])]

    def run(self, comm: Communicator, links: Links, pool: Executor, meter: Meter) -> None:
        with meter.counting(len(self._stages), "Syncing", in_bytes=False) as advance:
            self._run(comm, links, pool, advance)

    def _run(self, comm: Communicator, links: Links, pool: Executor, advance: Advance) -> None:
        for action in self._first:
            action()
        last: _BoundStep | None = None
        for stage in (*self._stages, None):
            comm.check()
            if stage is not None:
                in_parallel(pool, stage.making)
                links.post(stage.receives, stage.sends)
            if last is not None:
                links.wait()
                for action in last.writing:
                    action()
                advance(1)
            last = stage


def in_parallel(pool: Executor, lanes: Sequence[Sequence[Action]]) -> None:
    """Run the first lane on this thread, and the others on the pool's."""
    others = [pool.submit(_in_turn, each) for each in lanes[1:]]
    _in_turn(lanes[0] if lanes else ())
    for each in others:
        each.result()


@torch.inference_mode()
def _in_turn(actions: Sequence[Action]) -> None:
    for action in actions:
        action()


def _incoming(step: Step) -> list[Transfer]:
    return [transfer for arrival in step.arrivals for transfer in arrival.transfers]


def _incoming_bytes(step: Step) -> int:
    firsts = (arrival.transfers[0] for arrival in step.arrivals)
    return bytes_for(_incoming(step)) + sum(scratch_bytes(each.output.tiling, each.band) for each in firsts)
