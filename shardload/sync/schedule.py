"""Fixing who sends what to whom, and in which step. Every rank works out the same schedule, and keeps its own part.

A step is no barrier: it only bounds the bytes that a rank buffers. A slab goes to one of the ranks that request it,
and is relayed from there down a binary tree to the others.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from shardload.boxes import Box, share
from shardload.quantize.geometry import WeightGeometry
from shardload.quantize.source_layout import RankSet
from shardload.ranks.steps import RELAY_STEPS
from shardload.ranks.topology import Topology
from shardload.sync.budget import RECEIVED, RELAYED, SENT, Budget, StepLedger, Usage
from shardload.sync.requested_weight import RequestedWeight, Sink
from shardload.sync.slabs import Fragment, Slab, assembly_bytes_of, slab_of

_MAX_ROUTES = 8  # for one slab of like weights; more would spread the load little better, and take longer to plan


@dataclass(eq=False, slots=True)
class Transfer:
    """A fragment that this rank sends to `peer` or receives from it. The peer may be this rank itself."""

    peer: int
    weight: RequestedWeight
    slab: Slab
    fragment: Fragment
    slots: list[torch.Tensor] = field(default_factory=list)
    """The memory for each of the fragment's slices. `StepBuffer.lay_out` assigns it."""


class Arrival(NamedTuple):
    """A slab that reaches this rank: the transfers that bring it, where it is written, and the ones that relay it."""

    transfers: list[Transfer]
    sinks: list[Sink]
    relays: list[Transfer]

    @property
    def weight(self) -> RequestedWeight:
        return self.transfers[0].weight

    @property
    def slab(self) -> Slab:
        return self.transfers[0].slab


@dataclass
class Step:
    """What this rank does in one step."""

    from_source: list[Transfer] = field(default_factory=list)
    """The transfers that it fills from its source. Each is also in `sent`, or in one of its own arrivals."""
    sent: list[Transfer] = field(default_factory=list)
    arrivals: list[Arrival] = field(default_factory=list)

    def received(self) -> list[Transfer]:
        return [transfer for arrival in self.arrivals for transfer in arrival.transfers]


class _Route(NamedTuple):
    """How a slab reaches its receivers."""

    senders: list[int]
    """The rank that sends each fragment to the root of the tree."""
    tree: RankSet
    """The receivers, in the order of a binary heap."""


class Schedule:
    def __init__(self, weights: Sequence[RequestedWeight], topology: Topology, budget: Budget) -> None:
        self._rank, self._topology, world_size = topology.rank, topology, len(topology.seats)
        self._ledger = StepLedger(world_size, budget.step_bytes)
        self._rotations = Counter[RankSet]()
        """How many routes each set of receivers has had. Each new one has the next of them as its root."""
        self._steps: defaultdict[int, Step] = defaultdict(Step)
        self.bytes_sent = [0] * world_size
        self.bytes_received = [0] * world_size
        # Like weights, which differ only in their layer, are split into slabs once and scheduled together.
        like_weights: dict[tuple[WeightGeometry, Box, tuple[str, ...], RankSet], list[RequestedWeight]] = {}
        for weight in weights:
            for (box, parts), ranks in weight.receivers.items():
                like_weights.setdefault((weight.geometry, box, parts, tuple(ranks)), []).append(weight)
        slabs: dict[tuple[WeightGeometry, Box, tuple[str, ...]], list[Slab]] = {}
        # Those with the most receivers go first, since relaying them takes the most steps.
        for request in sorted(like_weights, key=lambda request: -len(request[-1])):
            geometry, box, parts, receivers = request
            if request[:-1] not in slabs:
                slab_boxes = geometry.split(box, budget.slab_elements(geometry))
                slabs[request[:-1]] = [slab_of(geometry, slab_box, parts) for slab_box in slab_boxes]
            for slab in slabs[request[:-1]]:
                self._add_slab(slab, box, receivers, like_weights[request])

    def take_steps(self) -> list[Step]:
        """Return this rank's steps, up to the last in which it has work, and forget them."""
        count = max(self._steps, default=-1) + 1
        return [self._steps.pop(number, Step()) for number in range(count)]

    def _add_slab(self, slab: Slab, requested_box: Box, receivers: RankSet, weights: list[RequestedWeight]) -> None:
        """Schedule the same slab of each of some like weights."""
        assembly_bytes = assembly_bytes_of(weights[0].geometry, slab)
        # A receiver that holds every fragment takes the slab from its own source.
        local = set(receivers).intersection(*[fragment.holders for fragment in slab.fragments])
        if local:
            nbytes = assembly_bytes + sum([fragment.nbytes for fragment in slab.fragments])
            steps = self._ledger.reserve({(RECEIVED, rank, 0): nbytes for rank in local}, len(weights))
            if self._rank in local:
                route = _Route([self._rank] * len(slab.fragments), (self._rank,))
                self._record(slab, requested_box, route, weights, steps)
        remote = tuple([rank for rank in receivers if rank not in local])
        if not remote:
            return
        # The weights are divided among several routes, so that replicas on both sides share the work.
        most_holders = max([len(fragment.holders) for fragment in slab.fragments])
        route_count = min(len(weights), max(len(remote), most_holders), _MAX_ROUTES)
        for route_index in range(route_count):
            indices = share(len(weights), route_count, route_index)
            routed = weights[indices.start : indices.stop]
            route, usage = self._add_route(slab, remote, assembly_bytes, len(routed))
            steps = self._ledger.reserve(usage, len(routed))
            if self._rank in route.senders or self._rank in route.tree:
                self._record(slab, requested_box, route, routed, steps)

    def _add_route(self, slab: Slab, receivers: RankSet, assembly_bytes: int, count: int) -> tuple[_Route, Usage]:
        """Choose a route for `count` like slabs, and count their traffic. Return it with the usage of one slab."""
        self._rotations[receivers] += 1
        first = self._rotations[receivers] % len(receivers)
        tree = receivers[first:] + receivers[:first]
        root = tree[0]
        usage: Usage = defaultdict(int)
        senders = []
        for fragment in slab.fragments:
            nbytes = fragment.nbytes
            usage[RECEIVED, root, 0] += nbytes
            if root in fragment.holders:
                sender = root
            else:
                sender = min(fragment.holders, key=self.bytes_sent.__getitem__)
                usage[SENT, sender, 0] += nbytes
                self._count_traffic(sender, root, nbytes * count)
            senders.append(sender)
        usage[RECEIVED, root, 0] += assembly_bytes
        nbytes = slab.whole.nbytes
        for position in range(1, len(tree)):
            parent, child, delay = _parent(tree, position), tree[position], _delay(position)
            usage[RELAYED, parent, delay] += nbytes
            usage[RECEIVED, child, delay] += nbytes + assembly_bytes
            self._count_traffic(parent, child, nbytes * count)
        return _Route(senders, tree), usage

    def _count_traffic(self, sender: int, receiver: int, nbytes: int) -> None:
        self.bytes_sent[sender] += nbytes
        self.bytes_received[receiver] += nbytes

    def _record(
        self, slab: Slab, requested_box: Box, route: _Route, weights: list[RequestedWeight], steps: list[int]
    ) -> None:
        """Add this rank's part in a route to its steps. `steps` has the first step of each weight's slab."""
        rank, tree = self._rank, route.tree
        to_root = list(zip(route.senders, slab.fragments, strict=True))
        if rank != tree[0] and rank in route.senders:
            own_fragments = [fragment for sender, fragment in to_root if sender == rank]
            for weight, number in zip(weights, steps, strict=True):
                transfers = [Transfer(tree[0], weight, slab, fragment) for fragment in own_fragments]
                self._steps[number].from_source += transfers
                self._steps[number].sent += transfers
        if rank in tree:
            position = tree.index(rank)
            incoming = to_root if position == 0 else [(_parent(tree, position), slab.whole)]
            children = tree[2 * position + 1 : 2 * position + 3]
            delay = _delay(position)
            for weight, number in zip(weights, steps, strict=True):
                transfers = [Transfer(peer, weight, slab, fragment) for peer, fragment in incoming]
                relays = [Transfer(child, weight, slab, slab.whole) for child in children]
                step = self._steps[number + delay]
                step.from_source += [transfer for transfer in transfers if transfer.peer == rank]
                step.arrivals.append(Arrival(transfers, weight.sinks[requested_box], relays))
                if relays:
                    self._steps[number + delay + RELAY_STEPS].sent += relays


def _parent(tree: RankSet, position: int) -> int:
    return tree[(position - 1) // 2]


def _delay(position: int) -> int:
    """Return how many steps later than the root a position in the tree receives a slab."""
    depth = (position + 1).bit_length() - 1
    return RELAY_STEPS * depth
