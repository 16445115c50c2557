"""Tiles cover a tensor once and keep to their budget, and batches keep their order."""

import math

import pytest
import torch

from shardload.boxes import as_slices
from shardload.core.tiles import batches, bounded_tiles, row_tiles


@pytest.mark.parametrize("budget", [1, 5, 12, 1000])
@pytest.mark.parametrize("shape", [(), (7,), (0, 3), (3, 0), (5, 4), (3, 4, 5)], ids=str)
@pytest.mark.parametrize("tiler", [row_tiles, bounded_tiles])
def test_tiles_cover_a_tensor_once_within_their_budget(tiler, shape, budget):
    most = budget if tiler is bounded_tiles else max(budget, math.prod(shape[1:]))
    covered = torch.zeros(shape)
    for tile in tiler(shape, budget):
        covered[as_slices(tile)] += 1
        assert math.prod(map(len, tile)) <= most
    assert (covered == 1).all()


def test_a_batch_ends_at_the_limit_or_at_another_key():
    assert list(batches([9, 2, 3, 1, 9], int, 5)) == [[9], [2, 3], [1], [9]]
    assert list(batches([1, 3, 2, 2, 1], int, 9, key=lambda size: size % 2)) == [[1, 3], [2, 2], [1]]
    assert list(batches([], int, 5)) == []
