"""Filling the stored tensors of a weight that stays packed."""

from collections.abc import Iterator

import torch

from shardload.errors import LayoutError
from shardload.formats.encoding import Role
from shardload.kernels import sinks
from shardload.loading.fills import Fill
from shardload.planning.parts import Packed, PartCut


def as_matrices(cut: PartCut, into: torch.Tensor) -> torch.Tensor:
    try:
        return into.view(cut.matrices)
    except RuntimeError:
        raise LayoutError(
            f"The destination of {cut.name} has strides {into.stride()}, and its last two axes must be contiguous."
        ) from None


def write_constants(packed: Packed, part: str, into: torch.Tensor) -> None:
    """What comes from no file. It goes before the part's fills."""
    cut = packed.parts[part]
    if part == "weight_shape":
        into.copy_(torch.tensor(packed.shape, device="cpu").view(into.shape))
    elif cut.blank:
        sinks.blank(cut, as_matrices(cut, into))


def part_fills(packed: Packed, part: str, into: torch.Tensor) -> Iterator[Fill]:
    cut = packed.parts[part]
    matrices = as_matrices(cut, into)
    for move in cut.moves:
        if cut.field is None or not move.weight.encoding.raw:
            yield Fill(move.weight, move.box, matrices[move.index] if move.index else matrices)
        elif cut.field.role is Role.GROUP_INDEX:
            yield Fill(move.weight, move.box, matrices, sinks.regrouper(packed, matrices))
        else:
            start = tuple(each.start for each in move.index if isinstance(each, slice))
            yield Fill(move.weight, move.box, matrices, sinks.repacker(cut.field, cut, matrices, start))
