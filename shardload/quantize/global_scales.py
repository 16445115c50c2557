"""NVFP4's scale for a whole tensor. The modules that engines fuse share one, since an engine keeps only one."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from shardload.formats.encoding import Role
from shardload.quantize.output_weight import OutputWeight
from shardload.quantize.references import References
from shardload.quantize.scales import Quantizer, new_global_scale
from shardload.ranks.links import Links

_OVERSHOOT = 1.03  # rounding may leave a reference's own values this far above its range
_MOST_UNUSED = 256  # of a reference's range; with more, its block scales would lose bits


class GlobalScale(NamedTuple):
    scale: float
    factor: float
    """It moves the reference's block scales onto `scale`. It is zero if they are of no use."""


class GlobalScales:
    """Every rank must create it. `share` comes once, and `settle` before each pass over the values."""

    def __init__(self, weights: Sequence[OutputWeight]) -> None:
        self._rows: dict[tuple[OutputWeight, int], int] = {}
        for weight in weights:
            if weight.is_rounded and weight.geometry.encoding.field(Role.GLOBAL_SCALE):
                for matrix in range(weight.geometry.tensor_scale_count):
                    self._rows[weight, matrix] = len(self._rows)
        self._stored: list[float] = []
        self._groups: list[int] = []
        self._peaks: list[float] = []

    def share(self, references: References, links: Links) -> None:
        """Tell all ranks the reference's scales. Modules to which it gave different ones go on having their own."""
        if not self._rows:
            return
        stored = torch.tensor(references.global_scales(list(self._rows)), dtype=torch.float32, device=links.device)
        links.all_reduce(stored.nan_to_num_(0, 0, 0), adds_up=False)
        self._stored = stored.tolist()
        groups: dict[object, int] = {}
        for (weight, matrix), scale in zip(self._rows, self._stored, strict=True):
            self._groups.append(groups.setdefault((weight.fused_name, matrix, scale), len(groups)))

    def settle(self, peaks: Sequence[float]) -> None:
        """Take the largest magnitude of each matrix, in the order of the weights."""
        self._peaks = [0.0] * len(peaks)
        for group, peak in zip(self._groups, peaks, strict=True):
            self._peaks[group] = max(self._peaks[group], peak)

    def scale_of(self, weight: OutputWeight, matrix: int, quantizer: Quantizer) -> GlobalScale:
        """Keep the reference's. If values have outgrown it, move it by a power of two, so that the grid stays."""
        row = self._rows[weight, matrix % weight.geometry.tensor_scale_count]
        stored, peak = self._stored[row], self._peaks[self._groups[row]]
        new, divides = new_global_scale(quantizer, peak), quantizer.encoding.global_divides
        if stored <= 0:
            return GlobalScale(new, 0.0)
        used = 1.0  # the share of the stored scale's range that the values take
        if peak:
            used = stored / new if divides else new / stored
        if used < 1 / _MOST_UNUSED:
            return GlobalScale(new, 0.0)
        growth = 2.0 ** max(0, math.ceil(math.log2(used / _OVERSHOOT)))
        return GlobalScale(stored / growth if divides else stored * growth, 1 / growth)
