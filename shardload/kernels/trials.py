"""Trying several grids on each cell. Costs are sums of integers, so they are the same in any order and on any rank.

A cell's costs are each trial's squared error, and then how many values miss the reference's grid. A search adds each
trial's bias, which is error times value, and then the squared size of the values.
"""

import torch

from shardload.kernels import native_rounding
from shardload.kernels.dispatch import runs_in_c, runs_in_triton
from shardload.kernels.grids import MOST_ERROR, Cell, Grid, Numbers, Trials, in_cells, on_grid, spread

_SLACK = 1.25 * 2.0**-8  # the most that rounding to float16 and then to bfloat16 changes a value


def cost_count(count: int, plain: int) -> int:
    """Return how many costs a cell has, for `count` trials of which `plain` are not searched."""
    return 2 * count + 2 if plain < count else count + 1


def winners(values: torch.Tensor, cell: Cell, numbers: Numbers, trials: Trials) -> torch.Tensor:
    """Return the number of each cell's best trial."""
    if runs_in_c(values):
        return native_rounding.winners(values, cell, numbers, trials)
    return best_of(costs(values, cell, numbers, trials), trials)


def costs(values: torch.Tensor, cell: Cell, numbers: Numbers, trials: Trials) -> torch.Tensor:
    """Return each cell's costs, along a last axis. Those of a settled cell are zero, and so are those of a zero."""
    width = cost_count(len(trials.grids.scales), trials.plain)
    sums = trials.units.new_zeros(*trials.units.shape, width, dtype=torch.int64)
    if runs_in_c(values):
        native_rounding.add_costs(values, cell, numbers, trials, sums)
    elif runs_in_triton(values):
        from shardload.kernels import triton_measure  # Triton is slow to import

        triton_measure.add_costs(values, cell, numbers, trials, sums, MOST_ERROR, _SLACK)
    else:
        _add_costs(values, cell, numbers, trials, sums)
    return sums if trials.settled is None else sums.masked_fill_(trials.settled[..., None], 0)


def best_of(sums: torch.Tensor, trials: Trials) -> torch.Tensor:
    """Pick each cell's trial by its costs. A searched one never wins with more squared error than a plain one."""
    count = len(trials.grids.scales)
    plain = trials.plain
    errors = sums[..., :count]
    least_error, best = errors[..., :plain].min(-1, keepdim=True)
    if plain < count:
        biases = sums[..., count + 1 : -1]
        size = sums[..., -1:]
        scores = errors + biases.double().square() / size.clamp(min=1) * trials.bias_weight
        trial_numbers = torch.arange(count, device=sums.device)
        competes = (trial_numbers == best) | ((trial_numbers >= plain) & (errors <= least_error))
        best = scores.masked_fill(~competes, torch.inf).argmin(-1, keepdim=True)
    if trials.has_reference:
        best = best.masked_fill(sums[..., count, None] == 0, 0)
    return best[..., 0]


def _add_costs(values: torch.Tensor, cell: Cell, numbers: Numbers, trials: Trials, sums: torch.Tensor) -> None:
    def add(position: int, terms: torch.Tensor) -> None:
        sums[..., position] += in_cells(terms.long(), cell).sum((1, 3))

    scales, zeros = trials.grids
    count = len(scales)
    searches = trials.plain < len(scales)
    units = spread(trials.units, cell, values)
    coarse = (values * units / 16).clamp(-MOST_ERROR / 2, MOST_ERROR / 2)
    if searches:
        add(-1, coarse * coarse)
    for trial in range(count):
        grid = Grid(scales[trial], None if zeros is None else zeros[trial])
        results = on_grid(values, cell, grid, numbers, is_rough=True).decoded()
        exact = (values - results).masked_fill(values == 0, 0)
        errors = (exact * units).clamp(-MOST_ERROR, MOST_ERROR)
        add(trial, errors * errors)
        if searches:
            add(count + 1 + trial, errors * coarse)
        if trial == 0 and trials.has_reference:
            add(count, exact.abs() > results.abs() * _SLACK)
