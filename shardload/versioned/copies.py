"""The copies that would load a store's version into a destination of a sync. Nothing is quantized on the way."""

from collections.abc import Iterator
from typing import Any

import torch
from msgspec.structs import replace

from shardload.boxes import narrowed, whole
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.core.compile import Copy
from shardload.core.lazy import LazyTensor, Piece, lazy
from shardload.errors import LayoutError
from shardload.formats.encoding import densely_packed
from shardload.quantize.calibration import read_calibrations
from shardload.sync.requester import Requester


class CopyRequests(Requester):
    """It takes what a destination would request of a sync."""

    def __init__(self, source: Checkpoint) -> None:
        super().__init__(source.weights.keys())
        self._location = source.source
        self._packed: dict[int, tuple[Any, list[Piece]]] = {}
        """The pieces of each packed destination, by its `id`."""

    def copies(self, most_bytes: int) -> Iterator[Copy]:
        """A large dense copy comes in slices of its first axis."""
        for (dst,), values in self.dense_copies:
            if dst.nbytes <= most_bytes:
                yield Copy(dst, values)
                continue
            height = max(1, len(dst) * most_bytes // dst.nbytes)
            for top in range(0, len(dst), height):
                rows = range(top, min(top + height, len(dst)))
                yield Copy(dst[top : rows.stop], values.region(narrowed(whole(values.shape), 0, (rows,))))
        for dst, pieces in self._packed.values():
            yield Copy(dst, LazyTensor(dst.shape, pieces))

    def quantize_as(self, config: dict[str, Any], modelopt_config: dict[str, Any]) -> None:
        """The publisher has done that."""

    def add_dense(self, dst: Any, values: LazyTensor, stored_dtype: torch.dtype | None = None) -> None:
        self.dense_copies.append(([dst], values))

    def add_quantized(self, dst: Any, piece: Piece, values: LazyTensor) -> bool:
        """A dense destination decodes the store's values. A packed one must have the store's format."""
        if torch.is_tensor(dst):
            self.add_dense_piece(dst, piece, values, None)
            return False
        (own,), stored = piece.sources, values.sources[0]
        if values.pieces != lazy(stored).pieces or densely_packed(stored.encoding) != densely_packed(own.encoding):
            raise LayoutError(
                f"{own.name} is {own.encoding.label} in the destination, but {stored.encoding.label} in "
                f"{self._location}, or laid out otherwise. Load the destination from the store, or from its `like`."
            )
        own_calibration, stored_calibration = read_calibrations([own, stored])
        if own_calibration != stored_calibration:
            raise LayoutError(
                f"{own.name} has another order of groups or smoothing in the destination than in {self._location}. "
                "Load the destination from the store, or from its `like`."
            )
        self._add_packed(dst, replace(piece, sources=(stored,)))
        return True

    def add_padding(self, dst: Any, piece: Piece) -> None:
        self._add_packed(dst, piece)

    def _add_packed(self, dst: Any, piece: Piece) -> None:
        _, pieces = self._packed.setdefault(id(dst), (dst, []))
        pieces.append(piece)
