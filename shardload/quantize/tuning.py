"""Telling the rows that were tuned from the reference from those that never lay on its grid.

A value's closeness is 1 on a point of the grid, and -1 halfway between two. Its mean is near 1 for a row that began on
the grid and has moved little, and near 0 for any other.
"""

import math

import torch

from shardload.kernels.dithering import DISTANCE_UNITS
from shardload.kernels.grids import Cell, in_cells

_BAND_VALUES = 1 << 16
# A search prefers the grids that a cell's values happen to be near. So the unquantized original of a searched release
# has a mean of up to this, over the root of a cell's size.
_LUCK = 0.44
# Up to a mean of 0.11, nearest rounding keeps three quarters of a change.
_LEAST_LUCK, _MOST_LUCK = 0.05, 0.1
# A row that is judged alone must be above this too. One that was decoded from another format has few distinct values,
# and so far more noise than their count suggests.
_CLEARLY_TUNED = 0.5
_VARIANCE = 1 / 3  # of one value's closeness, off the grid
_DEVIATIONS = 4


def band_rows(columns: int) -> int:
    """Return the height of a band: the rows that are judged together where one alone leaves doubt."""
    return 1 << ((_BAND_VALUES - 1) // columns).bit_length()


def luck_of(cell: Cell) -> float:
    """Return the most mean closeness that a search gives to values that never lay on the grid."""
    return min(max(_LUCK / math.sqrt(math.prod(cell)), _LEAST_LUCK), _MOST_LUCK)


def tuned_rows(survey: torch.Tensor, band: int, cell: Cell) -> torch.Tensor:
    """Return which rows began on the grid, given the sums of `dithering.survey` from the top of a band on."""
    luck = luck_of(cell)
    counts, distances = survey.double().unbind(-1)
    closeness = counts - distances * (4 / DISTANCE_UNITS)  # it is exact, and so are its sums
    is_clear = _is_above_luck(closeness, counts, luck) & (closeness > counts * _CLEARLY_TUNED)
    doubtful = torch.stack([closeness, counts], 1) * ~is_clear[:, None]
    band_closeness, band_counts = in_cells(doubtful, (band, 1)).sum((1, 3)).unbind(-1)
    is_band_tuned = _is_above_luck(band_closeness, band_counts, luck)
    return is_clear | is_band_tuned[torch.arange(len(counts), device=counts.device) // band]


def _is_above_luck(closeness: torch.Tensor, counts: torch.Tensor, luck: float) -> torch.Tensor:
    excess = closeness - counts * luck
    return excess * excess.abs() > counts * (_DEVIATIONS**2 * _VARIANCE)
