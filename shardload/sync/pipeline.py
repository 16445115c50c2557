"""One rank's steps, bound to its memory. While one step travels, the one before is written and the next is filled."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import torch

from shardload.core.compile import Copy, compile_copies
from shardload.core.progress import Meter
from shardload.core.run import Runner
from shardload.ranks.communicator import Communicator
from shardload.ranks.links import Links, PeerMessage
from shardload.sync.actions import Action, run_in_parallel
from shardload.sync.receiver import Receiver, destination_views
from shardload.sync.requested_weight import RequestedWeight
from shardload.sync.schedule import RELAY_STEPS, Schedule, Step
from shardload.sync.sender import Sender
from shardload.sync.split_scales import SplitScales
from shardload.sync.step_buffer import StepBuffer, buffer_bytes
from shardload.sync.tile_reader import TileReader

_BUFFERS = RELAY_STEPS
"""A relay is filled that many steps before it is sent, so the steps take turns with as many buffers."""


class _BoundStep(NamedTuple):
    fill_actions: list[list[Action]]
    """There is a list for each thread."""
    receives: list[PeerMessage]
    sends: list[PeerMessage]
    write_actions: list[Action]


class Pipeline:
    """Creating it involves no other rank. `threads` threads fill its messages."""

    def __init__(
        self,
        schedule: Schedule,
        weights: Sequence[RequestedWeight],
        paddings: list[Copy],
        tiles: TileReader,
        message_device: torch.device,
        threads: int,
    ) -> None:
        self.schedule = schedule
        self.message_device = message_device
        self.threads = threads
        self.split_scales = SplitScales(weights, tiles, message_device)
        sender = Sender(tiles, self.split_scales)
        receiver = Receiver(tiles.budget.step_bytes)
        self.steps = self._bind(schedule.take_steps(), tiles.rank, sender, receiver)
        self._first_actions = list(receiver.clear_actions)
        if paddings:
            self._first_actions.append(Runner(compile_copies(paddings)).run)
        self.bytes_sent = schedule.bytes_sent[tiles.rank] + self.split_scales.bytes_sent
        self.bytes_received = schedule.bytes_received[tiles.rank] + self.split_scales.bytes_received

    def run(self, comm: Communicator, links: Links, pool: Executor, meter: Meter) -> None:
        with meter.counting(len(self.steps), "Syncing", in_bytes=False) as advance:
            for action in self._first_actions:
                action()
            in_flight: _BoundStep | None = None
            for step in (*self.steps, None):
                comm.check()
                if step is not None:
                    run_in_parallel(pool, step.fill_actions)
                    links.post(step.receives, step.sends)
                if in_flight is not None:
                    links.wait()
                    for action in in_flight.write_actions:
                        action()
                    advance(1)
                in_flight = step

    def _bind(self, steps: list[Step], rank: int, sender: Sender, receiver: Receiver) -> list[_BoundStep]:
        send_buffers = self._new_buffers(buffer_bytes(step.sent) for step in steps)
        receive_buffers = self._new_buffers(_received_bytes(step) for step in steps)
        # All sends get their slots first, because an arrival writes into those of a later step's relays.
        sends_by_step = []
        for number, step in enumerate(steps):
            source_views = {}
            for transfer in step.from_source:
                if not transfer.weight.geometry.is_quantized:
                    source_views[transfer] = sender.source_view(transfer)
            sends_by_step.append(send_buffers[number % _BUFFERS].lay_out(step.sent, rank, source_views.get))
        bound = []
        for number, step in enumerate(steps):
            buffer = receive_buffers[number % _BUFFERS]
            receives = buffer.lay_out(step.received(), rank, destination_views(step.arrivals))
            fill_actions = self._fill_actions(step, sender)
            write_actions = receiver.actions(step.arrivals, buffer)
            bound.append(_BoundStep(fill_actions, receives, sends_by_step[number], write_actions))
        return bound

    def _new_buffers(self, bytes_by_step: Iterable[int]) -> list[StepBuffer]:
        nbytes = max(bytes_by_step, default=0)
        return [StepBuffer(nbytes, self.message_device) for _ in range(_BUFFERS)]

    def _fill_actions(self, step: Step, sender: Sender) -> list[list[Action]]:
        """Deal a step's transfers out to the threads in turn."""
        actions_by_thread: list[list[Action]] = [[] for _ in range(self.threads)]
        for index, transfer in enumerate(step.from_source):
            thread = index % self.threads
            actions_by_thread[thread] += sender.actions(transfer, thread)
        return [actions for actions in actions_by_thread if actions]


def _received_bytes(step: Step) -> int:
    assembly_bytes = sum([arrival.weight.geometry.assembly_bytes(arrival.slab) for arrival in step.arrivals])
    return buffer_bytes(step.received()) + assembly_bytes
