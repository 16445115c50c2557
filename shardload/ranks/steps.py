"""The one runner of steps, for exchanges, syncs and exports.

A step is no barrier: it only bounds the bytes that a rank buffers. While one step travels, the one before it is
written, and the one after it is filled.
"""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import NamedTuple

from shardload.ranks.links import Links
from shardload.ranks.private_groups import PeerMessage

RELAY_STEPS = 2
"""A step is awaited only once the next has begun, so what it brought is relayed two steps later."""


class FilledStep(NamedTuple):
    """What one rank does in one step. Both ends of a message have it in their steps of the same number."""

    receives: list[PeerMessage]
    sends: list[PeerMessage]
    write_actions: list[Callable[[], object]]
    """They run once the messages have arrived."""


def run_steps(links: Links, steps: Iterable[FilledStep]) -> None:
    """Run steps, which are filled as they are asked for. Raise as soon as any rank fails."""
    in_flight: FilledStep | None = None
    for step in chain(steps, [None]):
        links.check()
        if step is not None:
            links.post(step.receives, step.sends)
        if in_flight is not None:
            links.wait()
            for action in in_flight.write_actions:
                action()
        in_flight = step
