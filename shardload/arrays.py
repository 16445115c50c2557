"""Arithmetic on many sizes and intervals at once, in NumPy."""

from itertools import pairwise

import numpy as np


def divided_up(counts: np.ndarray, units: np.ndarray | int) -> np.ndarray:
    quotients: np.ndarray = -(-counts // units)
    return quotients


def starts_of(sizes: np.ndarray) -> np.ndarray:
    """Return where each of `sizes` starts when all are laid end to end, row by row."""
    starts: np.ndarray = sizes.cumsum().reshape(sizes.shape) - sizes
    return starts


def positions_within(counts: np.ndarray) -> np.ndarray:
    """Return 0 to count - 1 for each of `counts`, end to end."""
    positions: np.ndarray = np.arange(counts.sum()) - starts_of(counts).repeat(counts)
    return positions


def interval_of(points: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the interval that each point lies in. The intervals begin at the sorted `starts`."""
    return starts.searchsorted(points, "right") - 1


def merge_intervals(
    starts: np.ndarray, stops: np.ndarray, *groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Merge intervals that touch and are in the same groups. The last group is sorted on first.

    Return each interval's merged one, and for each merged one its first interval and its stop.
    """
    # Sweep over all starts and stops in order, and count the intervals that are open.
    edges = np.concatenate([starts, stops])
    edge_groups = [np.concatenate([group, group]) for group in groups]
    order = np.lexsort((edges, *edge_groups))  # stable, so starts precede stops
    is_start = order < len(starts)
    depth = np.where(is_start, 1, -1).cumsum()
    is_leader = is_start & (depth == 1)
    merged = np.empty(len(starts), np.int64)
    merged[order[is_start]] = is_leader.cumsum()[is_start] - 1
    return merged, order[is_leader], edges[order[depth == 0]]


def batch_bounds(sizes: np.ndarray, limit: int) -> list[int]:
    """Return the bounds of batches of `sizes`. A batch takes as many as fit in `limit`, and at least one."""
    totals = np.concatenate([[0], sizes.cumsum()])
    stop_from = interval_of(totals + limit, totals).tolist()
    bounds = [0]
    while bounds[-1] < len(sizes):
        start = bounds[-1]
        bounds.append(max(stop_from[start], start + 1))
    return bounds


def by_batch(table: np.ndarray, batch_of: np.ndarray, batch_count: int) -> list[np.ndarray]:
    """Return the rows of each batch."""
    table = table.take(batch_of.argsort(kind="stable"), 0)
    stops = np.bincount(batch_of, minlength=batch_count).cumsum().tolist()
    return [table[start:stop] for start, stop in pairwise([0, *stops])]
