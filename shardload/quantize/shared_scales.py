"""Scales that serve more than one tile: one for a whole tensor, and the global scale that fused modules share.

They take passes over the weights of their own, before anything is written.
"""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from shardload.core.loader import Loader
from shardload.formats.encoding import WHOLE, Encoding, Role
from shardload.kernels.rounding import Grid, extremes
from shardload.quantize.calibration import given_for, quantizer_for
from shardload.quantize.output import Output
from shardload.quantize.quantize import FixedScales, best_of, costs_of, prepared, trials
from shardload.quantize.scales import Quantizer, new_global_scale
from shardload.quantize.tiles import LoadedTile, Tile, read_tiles

ScaleKey = tuple[str, int]
"""An output's name, and the matrix of its stack that the scale is for, or 0 if it is for all."""
_FusedGroup = tuple[str, int, float | None]
"""What the modules that share a global scale have in common: a fused name, a matrix, and the reference's scale."""
# Engines fuse each of these sets of modules into one matrix, which has one global scale.
_FUSED = (r"[qkv]_proj", r"gate_proj|up_proj|w1|w3", r"q_a_proj|kv_a_proj_with_mqa")
_OVERSHOOT = 1.03  # rounding may leave a reference's own values this far above its range
_MOST_UNUSED = 256  # of a reference's range; with more, its block scales would lose bits


class _Range(NamedTuple):
    """The least and the greatest of all values that a scale serves."""

    output: Output
    low: torch.Tensor
    high: torch.Tensor
    given: FixedScales


class SharedScales:
    """Every rank must create it, with the outputs that it writes."""

    def __init__(self, loader: Loader, outputs: Sequence[Output], search: bool) -> None:
        self._search = search
        self._fixed: dict[ScaleKey, Grid] = {}
        self._globals: dict[ScaleKey, tuple[float, float | None]] = {}
        """Each global scale, and the factor that moves the reference's scales onto it, if they are of any use."""
        shared = [
            output for output in outputs if output.encoding.quantized and shared_role(output.encoding) is not None
        ]
        ranges: dict[ScaleKey, _Range] = {}
        for loaded, given, work in _prepared_tiles(loader, shared):
            key = _key(loaded.tile)
            low, high = extremes(work, (WHOLE, WHOLE))
            if not (high - low).isfinite() and not loaded.values.isfinite().all():
                raise loaded.tile.not_finite()
            if before := ranges.get(key):
                low, high = torch.minimum(low, before.low), torch.maximum(high, before.high)
            # Only a grid of one cell is kept, since all the reference's grids together would not fit.
            is_whole = shared_role(loaded.tile.output.encoding) is Role.SCALE
            kept = given if is_whole else FixedScales(global_scale=given.global_scale)
            ranges[key] = _Range(loaded.tile.output, low, high, kept)
        self._share_globals(loader, _with_role(ranges, Role.GLOBAL_SCALE))
        self._fit(loader, _with_role(ranges, Role.SCALE))

    def given_for(self, loaded: LoadedTile) -> FixedScales:
        given, output = given_for(loaded), loaded.tile.output
        if (role := shared_role(output.encoding)) is None:
            return given
        if role is Role.SCALE:
            return given._replace(fixed=self._fixed[_key(loaded.tile)])
        scale, factor = self._globals[_key(loaded.tile)]
        grid = None
        if given.reference is not None and factor is not None:
            moved = (given.reference.scales * factor).to(output.encoding.fields[1].dtype).float()
            grid = given.reference._replace(scales=moved)
        return given._replace(reference=grid, global_scale=loaded.values.new_full((1, 1), scale, dtype=torch.float32))

    def _share_globals(self, loader: Loader, ranges: dict[ScaleKey, _Range]) -> None:
        """Modules share the largest magnitude if engines fuse them, unless the reference gave them different scales."""
        groups: dict[ScaleKey, _FusedGroup] = {}
        tops: dict[_FusedGroup, float] = {}
        for key, (output, low, high, given) in ranges.items():
            stored_scale = None if given.global_scale is None else float(given.global_scale)
            group = fused_name(output.name), key[1], stored_scale
            groups[key] = group
            tops[group] = max(tops.get(group, 0), float(high), -float(low))
        for rank_tops in loader.comm.gather(list(tops.items()), list[tuple[_FusedGroup, float]]):
            for group, top in rank_tops:
                if group in tops:
                    tops[group] = max(top, tops[group])
        for key, group in groups.items():
            quantizer = quantizer_for(ranges[key].output, self._search)
            self._globals[key] = _global_scale(quantizer, tops[group], group[2])

    def _fit(self, loader: Loader, ranges: dict[ScaleKey, _Range]) -> None:
        tried = {
            key: list(trials(quantizer_for(output, self._search), low, high, given))
            for key, (output, low, high, given) in ranges.items()
        }
        costs: dict[ScaleKey, torch.Tensor] = {}
        undecided = {ranges[key].output.name: ranges[key].output for key in tried if len(tried[key]) > 1}
        for loaded, given, work in _prepared_tiles(loader, list(undecided.values())):
            key = _key(loaded.tile)
            output, low, high, _ = ranges[key]
            quantizer = quantizer_for(output, self._search)
            magnitudes = torch.maximum(high, -low)
            tile_costs = torch.stack([costs_of(trial, work, quantizer, given, magnitudes) for trial in tried[key]])
            costs[key] = tile_costs + costs.get(key, 0)
        for key, candidates in tried.items():
            if len(candidates) > 1:
                self._fixed[key] = best_of(zip(candidates, costs[key], strict=True))
            else:
                self._fixed[key] = candidates[0].grid


def _global_scale(quantizer: Quantizer, top: float, stored: float | None) -> tuple[float, float | None]:
    """Keep the reference's, moved by a power of two if values have outgrown it, so that the others stay on the grid."""
    new = new_global_scale(quantizer, top)
    if stored is None or not 0 < stored < math.inf:
        return new, None
    divides = quantizer.encoding.global_divides
    used = 1.0  # the share of the stored scale's range that the values take
    if top:
        used = stored / new if divides else new / stored
    if used < 1 / _MOST_UNUSED:
        return new, None
    growth = 2.0 ** max(0, math.ceil(math.log2(used / _OVERSHOOT)))
    return stored / growth if divides else stored * growth, 1 / growth


def _with_role(ranges: dict[ScaleKey, _Range], role: Role) -> dict[ScaleKey, _Range]:
    return {key: extent for key, extent in ranges.items() if shared_role(extent.output.encoding) is role}


def _prepared_tiles(
    loader: Loader, outputs: Sequence[Output]
) -> Iterator[tuple[LoadedTile, FixedScales, torch.Tensor]]:
    for batch in read_tiles(loader, outputs):
        for loaded in batch:
            given = given_for(loaded)
            yield loaded, given, prepared(loaded.values, given)[0]


def shared_role(encoding: Encoding) -> Role | None:
    """Return the role of the scale that serves a whole tensor, if there is one."""
    if encoding.field(Role.GLOBAL_SCALE):
        return Role.GLOBAL_SCALE
    return Role.SCALE if encoding.cell == (WHOLE, WHOLE) else None


def _key(tile: Tile) -> ScaleKey:
    encoding = tile.output.encoding
    field = encoding.field(Role.GLOBAL_SCALE) or encoding.fields[1]
    return tile.output.name, tile.matrix if "e" in field.axes else 0


def fused_name(name: str) -> str:
    """Return a name that is the same for all modules that engines fuse with this one."""
    parent, _, module = name.removesuffix(".weight").rpartition(".")
    for pattern in _FUSED:
        if re.fullmatch(pattern, module):
            return f"{parent}.{pattern}"
    return name
