"""The tree down which a slab is relayed to the ranks that request it."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

Item = TypeVar("Item")


class RelayTree(NamedTuple):
    """It enters each host once, and no rank has more than two children."""

    root: int
    parents: dict[int, int]
    depths: dict[int, int]


def relay_tree(hosts: Sequence[Sequence[int]], rotation: int) -> RelayTree:
    """Return a tree over the ranks of each host. Each `rotation` has another root, and other leaves.

    The hosts form a binary heap, and so do the ranks of each. The next two hosts take a host's first free places.
    """
    turn, first_host = divmod(rotation, len(hosts))
    heaps = [_rotated(ranks, turn) for ranks in _rotated(hosts, first_host)]
    root = heaps[0][0]
    parents, depths = {}, {root: 0}
    for number, heap in enumerate(heaps):
        next_hosts = heaps[2 * number + 1 : 2 * number + 3]
        for position, rank in enumerate([*heap[1:], *(ranks[0] for ranks in next_hosts)]):
            parents[rank] = heap[position // 2]
            depths[rank] = depths[parents[rank]] + 1
    return RelayTree(root, parents, depths)


def _rotated(items: Sequence[Item], count: int) -> list[Item]:
    first = count % len(items)
    return [*items[first:], *items[:first]]
