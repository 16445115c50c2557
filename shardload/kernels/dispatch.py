"""Handing each piece to the fastest kernel that can decode it."""

from collections.abc import Callable, Sequence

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
    prepare(work)(staged)


def prepare(work: Work) -> Callable[[torch.Tensor], None]:
    """`decode`, for work that is done again and again. The destinations must stay where they are."""
    cpu_kernel = native.chosen_kernel()
    natively: list[tuple[Band, Piece, torch.Tensor]] = []
    plainly: list[tuple[Band, Piece, torch.Tensor]] = []
    for band, piece, into in work:
        fast = cpu_kernel != native.TORCH and native.handles(band.weight.encoding, into)
        (natively if fast else plainly).append((band, piece, into))
    run_natively = native.prepare(natively, cpu_kernel) if natively else None

    def run(staged: torch.Tensor) -> None:
        for band, piece, into in plainly:
            reference.decode(staged, band, piece, into)
        if run_natively:
            run_natively(staged.numpy().data)

    return run
