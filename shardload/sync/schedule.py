"""Fixing who sends what to whom, and in which step. Every rank works out the same schedule, and keeps its own part.

A slab goes to one of the ranks that request it, and is relayed from there down a binary tree to the others. The tree
enters each host once, and a host that holds the slab's values has a tree of its own.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

import torch

from shardload.boxes import Box, share
from shardload.quantize.geometry import WeightGeometry
from shardload.quantize.source_layout import RankSet
from shardload.ranks.steps import RELAY_STEPS
from shardload.ranks.topology import Topology
from shardload.sync.budget import RECEIVED, RELAYED, SENT, Budget, StepLedger, Usage
from shardload.sync.relay_tree import RelayTree, relay_tree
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
    tree: RelayTree


class Schedule:
    def __init__(self, weights: Sequence[RequestedWeight], topology: Topology, budget: Budget) -> None:
        self._rank, self._topology, world_size = topology.rank, topology, len(topology.seats)
        self._ledger = StepLedger(world_size, budget.step_bytes)
        self._rotations = Counter[RankSet]()
        """How many routes each set of receivers has had. Each new one has the next of them as its root."""
        self._nearest: dict[tuple[RankSet, int], list[int]] = {}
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
                route = _Route([self._rank] * len(slab.fragments), relay_tree([[self._rank]], 0))
                self._record(slab, requested_box, route, weights, steps)
        for remote in self._by_tree([rank for rank in receivers if rank not in local], slab):
            # The weights are divided among several routes, so that replicas on both sides share the work.
            most_holders = max([len(fragment.holders) for fragment in slab.fragments])
            route_count = min(len(weights), max(len(remote), most_holders), _MAX_ROUTES)
            for route_index in range(route_count):
                indices = share(len(weights), route_count, route_index)
                routed = weights[indices.start : indices.stop]
                route, usage = self._add_route(slab, remote, assembly_bytes, len(routed))
                steps = self._ledger.reserve(usage, len(routed))
                if self._rank in route.senders or self._rank in route.tree.depths:
                    self._record(slab, requested_box, route, routed, steps)

    def _by_tree(self, receivers: list[int], slab: Slab) -> list[RankSet]:
        """Return the receivers of each host that holds all of the slab, and then those of all other hosts."""
        hosts = self._topology.hosts
        holding_hosts = {hosts[rank] for rank in receivers}
        for fragment in slab.fragments:
            holding_hosts = holding_hosts and holding_hosts.intersection(map(hosts.__getitem__, fragment.holders))
        trees: dict[str | None, list[int]] = {}
        for rank in receivers:
            trees.setdefault(hosts[rank] if hosts[rank] in holding_hosts else None, []).append(rank)
        return list(map(tuple, trees.values()))

    def _add_route(self, slab: Slab, receivers: RankSet, assembly_bytes: int, count: int) -> tuple[_Route, Usage]:
        """Choose a route for `count` like slabs, and count their traffic. Return it with the usage of one slab."""
        self._rotations[receivers] += 1
        tree = relay_tree(list(self._topology.by_host(receivers).values()), self._rotations[receivers])
        root = tree.root
        usage: Usage = defaultdict(int)
        senders = []
        for fragment in slab.fragments:
            nbytes = fragment.nbytes
            usage[RECEIVED, root, 0] += nbytes
            sender = self._sender_among(fragment.holders, root)
            if sender != root:
                usage[SENT, sender, 0] += nbytes
                self._count_traffic(sender, root, nbytes * count)
            senders.append(sender)
        usage[RECEIVED, root, 0] += assembly_bytes
        nbytes = slab.whole.nbytes
        for child, parent in tree.parents.items():
            delay = RELAY_STEPS * tree.depths[child]
            usage[RELAYED, parent, delay] += nbytes
            usage[RECEIVED, child, delay] += nbytes + assembly_bytes
            self._count_traffic(parent, child, nbytes * count)
        return _Route(senders, tree), usage

    def _sender_among(self, holders: RankSet, receiver: int) -> int:
        """Return the least busy of the holders that have the best route to a receiver."""
        if len(holders) == 1:
            return holders[0]
        if (holders, receiver) not in self._nearest:
            distances = [self._topology.distance(holder, receiver) for holder in holders]
            least = min(distances)
            self._nearest[holders, receiver] = list(compress(holders, [distance == least for distance in distances]))
        return min(self._nearest[holders, receiver], key=self.bytes_sent.__getitem__)

    def _count_traffic(self, sender: int, receiver: int, nbytes: int) -> None:
        self.bytes_sent[sender] += nbytes
        self.bytes_received[receiver] += nbytes

    def _record(
        self, slab: Slab, requested_box: Box, route: _Route, weights: list[RequestedWeight], steps: list[int]
    ) -> None:
        """Add this rank's part in a route to its steps. `steps` has the first step of each weight's slab."""
        rank, tree = self._rank, route.tree
        to_root = list(zip(route.senders, slab.fragments, strict=True))
        if rank != tree.root and rank in route.senders:
            own_fragments = [fragment for sender, fragment in to_root if sender == rank]
            for weight, number in zip(weights, steps, strict=True):
                transfers = [Transfer(tree.root, weight, slab, fragment) for fragment in own_fragments]
                self._steps[number].from_source += transfers
                self._steps[number].sent += transfers
        if rank in tree.depths:
            incoming = to_root if rank == tree.root else [(tree.parents[rank], slab.whole)]
            children = [child for child, parent in tree.parents.items() if parent == rank]
            delay = RELAY_STEPS * tree.depths[rank]
            for weight, number in zip(weights, steps, strict=True):
                transfers = [Transfer(peer, weight, slab, fragment) for peer, fragment in incoming]
                relays = [Transfer(child, weight, slab, slab.whole) for child in children]
                step = self._steps[number + delay]
                step.from_source += [transfer for transfer in transfers if transfer.peer == rank]
                step.arrivals.append(Arrival(transfers, weight.sinks[requested_box], relays))
                if relays:
                    self._steps[number + delay + RELAY_STEPS].sent += relays
