"""Telling the rows that were tuned from the reference from those that never lay on its grid.

A value's closeness is 1 on a point of the grid, and -1 halfway between two. Its mean is near 1 for a row that began on
the grid and has moved little, and near 0 for any other.
"""

import torch

from shardload.kernels.dithering import DISTANCE_UNITS
from shardload.kernels.grids import in_cells

_BAND_VALUES = 1 << 14
# Below this mean, nearest rounding keeps three quarters of a change. An unquantized original reaches 0.07 if its
# scales were searched in groups of 32, since a search prefers the grids that its values happen to be near.
_LEAST_CLOSENESS = 0.08
_VARIANCE = 1 / 3  # of one value's closeness, off the grid
_DEVIATIONS = 4


def band_rows(columns: int) -> int:
    """Return the height of a band: the rows that are judged together where one alone leaves doubt."""
    return 1 << ((_BAND_VALUES - 1) // columns).bit_length()


def tuned_rows(survey: torch.Tensor, band: int) -> torch.Tensor:
    """Return which rows began on the grid, given the sums of `dithering.survey` from the top of a band on."""
    counts, distances = survey.double().unbind(-1)
    closeness = counts - distances * (4 / DISTANCE_UNITS)  # it is exact, and so are its sums
    is_clear = _is_above_noise(closeness - counts * _LEAST_CLOSENESS, counts)
    doubtful = torch.stack([closeness, counts], 1) * ~is_clear[:, None]
    band_closeness, band_counts = in_cells(doubtful, (band, 1)).sum((1, 3)).unbind(-1)
    is_band_tuned = (band_closeness > band_counts * _LEAST_CLOSENESS) & _is_above_noise(band_closeness, band_counts)
    return is_clear | is_band_tuned[torch.arange(len(counts), device=counts.device) // band]


def _is_above_noise(sums: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    return sums * sums.abs() > counts * (_DEVIATIONS**2 * _VARIANCE)
