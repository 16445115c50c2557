"""What a destination tells of the boxes that it holds. A sync and a follower of a store each take that down."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

import torch

from shardload.boxes import as_region, as_slices
from shardload.core.lazy import LazyTensor, Piece
from shardload.quantize.box_math import with_source_axes


class Requester(ABC):
    """A `piece` is one of a copy that loaded the destination. `values` are the source's for that piece's weight."""

    def __init__(self, selected: Collection[str]) -> None:
        self.selected = selected
        """The source's weights that may be requested."""
        self.dense_copies: list[tuple[list[torch.Tensor], LazyTensor]] = []

    @abstractmethod
    def quantize_as(self, config: dict[str, Any], modelopt_config: dict[str, Any]) -> None:
        """Call this before `add_quantized`, with the configs of the destination's checkpoint."""

    @abstractmethod
    def add_dense(self, dst: Any, values: LazyTensor, stored_dtype: torch.dtype | None = None) -> None:
        """Request `dst[...] = values`. `stored_dtype` is theirs in the destination's checkpoint."""

    def add_dense_piece(self, dst: Any, piece: Piece, values: LazyTensor, stored_dtype: torch.dtype | None) -> None:
        """Request one piece of a copy from an unquantized weight."""
        view = with_source_axes(dst[as_slices(piece.place)], piece.box, piece.axes)
        self.add_dense(view, values.region(as_region(piece.box)), stored_dtype)

    @abstractmethod
    def add_quantized(self, dst: Any, piece: Piece, values: LazyTensor) -> bool:
        """Request one piece of a copy from a quantized weight. Return whether the copy's padding must be added too."""

    @abstractmethod
    def add_padding(self, dst: Any, piece: Piece) -> None:
        """Request one piece of a copy that is zeros."""
