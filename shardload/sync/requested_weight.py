"""An output weight with the ranks that request it, and where this rank writes it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from shardload.boxes import Box
from shardload.core.lazy import Piece
from shardload.quantize.output_weight import OutputWeight


class Sink(NamedTuple):
    """Where a requested box is written: into all of a view, or as one piece of a copy from a quantized weight."""

    dst: Any
    piece: Piece = Piece((), (), (), ())

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [self.dst] if torch.is_tensor(self.dst) else list(self.dst.parts.values())


@dataclass(eq=False)
class RequestedWeight(OutputWeight):
    """In a sync it is a whole quantized weight, or the box of an unquantized one that one source weight fills."""

    receivers: dict[tuple[Box, tuple[str, ...]], list[int]] = field(default_factory=dict)
    """The ranks that make each request. A request is a box, and the parts that are needed of it."""
    sinks: dict[Box, list[Sink]] = field(default_factory=dict)
    """Where this rank writes each box that it requests."""
