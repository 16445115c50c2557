"""Handing each piece to the fastest kernel that can decode it."""

from collections.abc import Sequence

import torch

from shardload.formats.encoding import Encoding
from shardload.kernels import native, reference
from shardload.planning.schedule import Band, Piece

STAGING_SLACK = native.STAGING_SLACK
Work = Sequence[tuple[Band, Piece, torch.Tensor]]
"""Pieces with their destinations, which are viewed in the stored orientation."""


def kernel_for(encoding: Encoding, into: torch.Tensor) -> str:
    return native.chosen_kernel() if native.handles(encoding, into) else native.TORCH


def decode(staged: torch.Tensor, work: Work) -> None:
    """`staged` holds the bands' bytes and STAGING_SLACK more, on the device of the destinations."""
    cpu_kernel, natively = native.chosen_kernel(), []
    for band, piece, into in work:
        if cpu_kernel != native.TORCH and native.handles(band.weight.encoding, into):
            natively.append((band, piece, into))
        else:
            reference.decode(staged, band, piece, into)
    if natively:
        native.decode(staged.numpy().data, natively, cpu_kernel)
