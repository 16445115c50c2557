"""What the quantizer is given for a tile: the reference's scales, zero points, group order and smoothing."""

import torch

from shardload.boxes import ceil_div
from shardload.errors import CheckpointError
from shardload.formats.encoding import COLUMNS, ROWS, WHOLE, Field, Role
from shardload.kernels.reference import stored_numbers
from shardload.kernels.rounding import Grid
from shardload.quantize.output import Output
from shardload.quantize.quantize import FixedScales, groups_run_down, with_row_groups
from shardload.quantize.scales import Quantizer, next_power_of_two
from shardload.quantize.tiles import LoadedTile


def quantizer_for(output: Output, search: bool) -> Quantizer:
    # compressed-tensors adds a zero point of 0 to the values, which turns -0 into 0.
    as_its_own_bytes = output.reference is None and output.encoding.fixed_grid
    options = (*output.limits, output.powers_of_two, search, not as_its_own_bytes)
    return Quantizer(with_row_groups(output.encoding), output.source_dtype, *options)


def given_for(loaded: LoadedTile) -> FixedScales:
    """Return what is given for the tile's matrix. With no reference, groups are in order and nothing is smoothed."""
    tile, values, parts, _ = loaded
    encoding = with_row_groups(tile.output.encoding)
    reference = tile.output.reference
    columns = values.shape[1]
    if reference is None:
        if len(encoding.fields) == 2:
            return FixedScales()
        counting = torch.arange(columns, device=values.device)[None]
        index = (counting // encoding.fields[1].cell[COLUMNS]).int() if encoding.field(Role.GROUP_INDEX) else None
        channel = torch.ones_like(counting).float() if encoding.field(Role.CHANNEL_SCALE) else None
        return FixedScales(group_index=index, channel_scale=channel)
    is_transposed = groups_run_down(reference.encoding)
    shape = (columns, tile.rows) if is_transposed else (tile.rows, columns)
    terms = {
        field.role: _numbers(field, parts[field.part], shape, is_transposed) for field in reference.encoding.fields[1:]
    }
    if (index := terms.get(Role.GROUP_INDEX)) is not None:
        check_group_index(reference.name, index.flatten(), encoding.fields[1].cell[COLUMNS])
    scales = next_power_of_two(terms[Role.SCALE]) if tile.output.powers_of_two else terms[Role.SCALE]
    grid = Grid(scales, terms.get(Role.ZERO))
    return FixedScales(grid, None, terms.get(Role.GLOBAL_SCALE), index, terms.get(Role.CHANNEL_SCALE))


def check_group_index(name: str, index: torch.Tensor, size: int) -> None:
    ordinary = torch.arange(len(index), device=index.device) // size
    if index.min() != -1 and not torch.equal(index.sort().values, ordinary.int()):
        raise CheckpointError(
            f"The g_idx of {name} in the checkpoint to be like does not give each group its {size} columns. That "
            "checkpoint is damaged; download it again."
        )


def for_rows(given: FixedScales, quantizer: Quantizer, top: int, count: int) -> FixedScales:
    """Return what is given for some of a matrix's rows."""
    if given.reference is None or (height := quantizer.scale.cell[ROWS]) == WHOLE:
        return given
    rows = slice(top // height, ceil_div(top + count, height))
    scales, zeros = given.reference
    return given._replace(reference=Grid(scales[rows], None if zeros is None else zeros[rows]))


def _numbers(field: Field, stored: torch.Tensor, shape: tuple[int, int], is_transposed: bool) -> torch.Tensor:
    if field.role is Role.GROUP_INDEX:
        return stored.view(1, -1).contiguous()
    numbers = stored_numbers(field, stored, shape)
    return (numbers.T if is_transposed else numbers).contiguous()
