"""Handing each piece to the fastest kernel that can decode it."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec

import torch

from shardload.formats.encoding import Encoding
from shardload.kernels import native, reference
from shardload.planning.schedule import Band, Piece

STAGING_SLACK = native.STAGING_SLACK
TRITON = "triton"
Work = Sequence[tuple[Band, Piece, torch.Tensor]]
"""Pieces with their destinations, which are viewed in the stored orientation."""
Decoder = Callable[[torch.Tensor], list[Callable[[], None]]]
"""It takes the bands' bytes and STAGING_SLACK more, on the device of the destinations, any number of times.

A GPU finds faults after the call has returned, so it returns functions that wait for it and raise them.
"""


def default_kernel() -> str:
    return native.chosen_kernel(*([TRITON] if _has_triton() else []))


def kernel_for(encoding: Encoding, into: torch.Tensor) -> str:
    chosen = default_kernel()
    if chosen == TRITON or (into.is_cuda and chosen != native.TORCH and _has_triton()):
        from shardload.kernels import gpu  # Triton is slow to import

        return TRITON if gpu.handles(encoding, into) else native.TORCH
    return chosen if native.handles(encoding, into) else native.TORCH


def prepare(work: Work) -> Decoder:
    """The destinations are on one device, and must stay where they are."""
    by_kernel: dict[str, list[tuple[Band, Piece, torch.Tensor]]] = {}
    kernels: dict[tuple[Encoding, torch.dtype], str] = {}
    for each in work:
        key = (each[0].weight.encoding, each[2].dtype)
        if key not in kernels:
            kernels[key] = kernel_for(key[0], each[2])
        by_kernel.setdefault(kernels[key], []).append(each)
    plainly, launches = by_kernel.pop(native.TORCH, []), []
    if TRITON in by_kernel:
        from shardload.kernels import gpu

        launches = gpu.prepare(by_kernel.pop(TRITON))
    natively = [native.prepare(own, kernel) for kernel, own in by_kernel.items()]

    def run(staged: torch.Tensor) -> list[Callable[[], None]]:
        for band, piece, into in plainly:
            reference.decode(staged, band, piece, into)
        for call in natively:
            call(staged.numpy().data)
        return [launch(staged) for launch in launches]

    return run


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None
