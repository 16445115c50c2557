"""One rank's steps, bound to its memory."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import groupby, islice, pairwise
from operator import attrgetter
from typing import NamedTuple, Protocol

import torch

from shardload.core.progress import Advance
from shardload.quantize.actions import Action, ParallelRun
from shardload.quantize.encoder import Encoder
from shardload.ranks.links import Links
from shardload.ranks.private_groups import PeerMessage
from shardload.ranks.steps import RELAY_STEPS, FilledStep, run_steps
from shardload.sync.schedule import Arrival, Schedule, Step, Transfer
from shardload.sync.sender import Sender
from shardload.sync.slabs import assembly_bytes_of
from shardload.sync.step_buffer import StepBuffer, buffer_bytes

_BUFFERS = RELAY_STEPS
"""A relay is filled that many steps before it is sent, so the steps take turns with as many buffers."""
_DIRECT_STEPS = 16
"""Steps only bound the buffers. So a rank starts this many at once if they need none."""


class _BoundStep(NamedTuple):
    fill_actions: list[list[Action]]
    """There is a list for each thread."""
    shared_fill_actions: list[Action]
    """Each goes to the first thread that is free."""
    receives: list[PeerMessage]
    sends: list[PeerMessage]
    write_actions: list[Action]
    is_direct: bool
    """It has only messages, which go from the source's own memory or into the destination's."""
    steps: int = 1
    """How many of the schedule's steps it stands for."""

    def begin_filling(self, pool: Executor) -> ParallelRun:
        return ParallelRun(pool, self.fill_actions, self.shared_fill_actions)


class SlabWriter(Protocol):
    """Where the slabs that arrive go: into a destination's tensors, or into an export's files."""

    @property
    def first_actions(self) -> Sequence[Action]:
        """These begin each run."""

    def direct_views(self, arrivals: Sequence[Arrival]) -> Callable[[Transfer], torch.Tensor | None]:
        """Return a function that gives an unquantized fragment's final memory, if there is any."""

    def actions(self, arrivals: Sequence[Arrival], buffer: StepBuffer) -> list[Action]:
        """Return the actions that write one step's arrivals, whose slots are laid out in `buffer`."""


class Pipeline:
    """Creating it involves no other rank. The encoder must have settled before each run."""

    def __init__(self, schedule: Schedule, encoder: Encoder, writer: SlabWriter, message_device: torch.device) -> None:
        self.schedule = schedule
        self.message_device = message_device
        self._threads, self._readings, self._memory = encoder.threads, encoder.readings, encoder.memory
        steps = schedule.take_steps()
        self._fills_ahead = self._threads > 1 and not any(step.arrivals for step in steps)
        """A rank that receives nothing has room for one more buffer. Its other threads fill that while it sends."""
        self.steps = self._bind(steps, encoder.rank, Sender(encoder), writer)
        self._batches = list(_with_direct_steps_joined(self.steps))
        self._first_actions = writer.first_actions
        self.bytes_sent = schedule.bytes_sent[encoder.rank] + encoder.bytes_sent
        self.bytes_received = schedule.bytes_received[encoder.rank] + encoder.bytes_received

    def run(self, links: Links, pool: Executor, advance: Advance) -> None:
        """`advance` counts the steps."""
        for action in self._first_actions:
            action()
        run_steps(links, self._filled_steps(pool, advance))

    def _filled_steps(self, pool: Executor, advance: Advance) -> Iterator[FilledStep]:
        begun: ParallelRun | None = None
        for step, following in pairwise([*self._batches, None]):
            assert step is not None
            (begun or step.begin_filling(pool)).finish()
            while not self._readings.take():  # a GPU has taken a shortcut that no longer suits the values
                step.begin_filling(pool).finish()
            begun = following.begin_filling(pool) if following and self._fills_ahead else None
            write_actions: list[Action] = [*step.write_actions, self._readings.take, partial(advance, step.steps)]
            yield FilledStep(step.receives, step.sends, write_actions)

    def _bind(self, steps: list[Step], rank: int, sender: Sender, writer: SlabWriter) -> list[_BoundStep]:
        send_buffers = self._new_buffers([buffer_bytes(step.sent) for step in steps], _BUFFERS + self._fills_ahead)
        receive_buffers = self._new_buffers([_received_bytes(step) for step in steps], _BUFFERS)
        # All sends get their slots first, because an arrival writes into those of a later step's relays.
        sends_by_step, sends_directly = [], []
        for step in steps:
            source_views = {}
            for transfer in step.from_source:
                if not transfer.weight.geometry.is_quantized:
                    source_views[transfer] = sender.source_view(transfer)
            buffer = send_buffers[0]
            sends_by_step.append(buffer.lay_out(step.sent, rank, source_views.get))
            sends_directly.append(not any(buffer.has(message) for message, _ in sends_by_step[-1]))
            # Steps that need no buffer may be joined. If they took turns too, one could be refilled while it is sent.
            if not buffer.is_empty:
                send_buffers.rotate()
        bound = []
        for number, (step, sends) in enumerate(zip(steps, sends_by_step, strict=True)):
            buffer = receive_buffers[number % _BUFFERS]
            receives = buffer.lay_out(step.received(), rank, writer.direct_views(step.arrivals))
            fill_actions, shared = self._fill_actions(step, sender)
            write_actions = writer.actions(step.arrivals, buffer)
            has_actions = any(fill_actions) or shared or write_actions
            uses_buffers = not (buffer.is_empty and sends_directly[number])
            # NCCL needs the same batches at both ends.
            is_direct = not has_actions and not uses_buffers and self.message_device.type == "cpu"
            bound.append(_BoundStep(fill_actions, shared, receives, sends, write_actions, is_direct))
        return bound

    def _new_buffers(self, bytes_by_step: list[int], count: int) -> deque[StepBuffer]:
        nbytes = max(bytes_by_step, default=0)
        return deque(StepBuffer(nbytes, self.message_device, self._memory) for _ in range(count))

    def _fill_actions(self, step: Step, sender: Sender) -> tuple[list[list[Action]], list[Action]]:
        """Deal a step's transfers out to the threads in turn. Also return the actions that any thread may run."""
        shared: list[Action] = []
        shares = [step.from_source[thread :: self._threads] for thread in range(self._threads)]
        return [sender.actions(transfers, thread, shared) for thread, transfers in enumerate(shares)], shared


def _with_direct_steps_joined(steps: list[_BoundStep]) -> Iterator[_BoundStep]:
    for is_direct, alike in groupby(steps, attrgetter("is_direct")):
        while joined := list(islice(alike, _DIRECT_STEPS if is_direct else 1)):
            receives = [message for step in joined for message in step.receives]
            sends = [message for step in joined for message in step.sends]
            yield joined[0]._replace(receives=receives, sends=sends, steps=len(joined))


def _received_bytes(step: Step) -> int:
    assembly_bytes = sum([assembly_bytes_of(arrival.weight.geometry, arrival.slab) for arrival in step.arrivals])
    return buffer_bytes(step.received()) + assembly_bytes
