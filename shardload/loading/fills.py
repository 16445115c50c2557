"""The unit of work that every way in produces."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from shardload.boxes import Box
from shardload.catalog.weights import Weight
from shardload.errors import LayoutError
from shardload.kernels.sinks import Sink
from shardload.planning.deliveries import Move
from shardload.planning.schedule import Request, as_matrices


class Fill(NamedTuple):
    """`into[...] = weight[box]`. The codes of a raw weight go to `sink` instead, which puts them in `into`."""

    weight: Weight
    box: Box
    into: torch.Tensor
    sink: Sink | None = None

    @property
    def request(self) -> Request:
        return Request(self.weight, self.box, len(self.box) > 2 and self.into.is_contiguous())

    def stored_view(self) -> torch.Tensor:
        """The destination with the axes that the schedule counts in."""
        into = self.into
        if self.sink is not None:
            return into
        if into.shape != tuple(map(len, self.box)):
            raise LayoutError(
                f"The box of {self.weight.name} is {tuple(map(len, self.box))}, but its destination is "
                f"{tuple(into.shape)}."
            )
        if self.weight.encoding.transposed:
            return into.mT
        return into if into.ndim == 2 else into.view(tuple(map(len, as_matrices(self.request)[1])))


def fills_for(moves: tuple[Move, ...], tensor: torch.Tensor) -> Iterator[Fill]:
    for move in moves:
        into = tensor[move.index] if move.index else tensor
        yield Fill(move.weight, move.box, into.mT if move.transposed else into)
