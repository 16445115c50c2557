"""Laying a step's transfers out in a buffer, as messages. The two ends of each lay it out alike."""

from collections.abc import Callable, Iterable, Sequence

import torch

from shardload.boxes import ceil_div
from shardload.core.memory import allocate
from shardload.kernels.jobs import STAGING_SLACK
from shardload.ranks.links import PeerMessage
from shardload.storage.memory import TensorFile
from shardload.sync.schedule import Transfer
from shardload.sync.tiling import Span

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
"""Quantized parts travel as integers of their size, which every operation takes."""
_ALIGNMENT = 16
_ALONE_BYTES = 256 << 10  # for less, a message of its own costs more than a copy


class Buffer:
    """Memory that every second step uses anew."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        size = ceil_div(nbytes + STAGING_SLACK, _ALIGNMENT) * _ALIGNMENT
        (self._bytes,) = allocate([((size,), torch.uint8)], device)
        self.file, self.device, self._used = TensorFile("the staging buffer", self._bytes), device, 0

    def restart(self) -> None:
        self._used = 0

    def take(self, spans: Iterable[Span], is_quantized: bool = True) -> list[torch.Tensor]:
        slots = []
        for span in spans:
            size = span.field.dtype.itemsize
            start = ceil_div(self._used, size) * size
            self._used = start + span.nbytes
            dtype = INTEGERS[size] if is_quantized else span.field.dtype
            slots.append(self._bytes[start : self._used].view(dtype).view([len(each) for each in span.box]))
        return slots

    def lay_out(
        self, transfers: Sequence[Transfer], rank: int, in_place: Callable[[Transfer], torch.Tensor | None]
    ) -> list[PeerMessage]:
        """Give each transfer its slots, and return the messages. Small transfers to or from one rank are joined.

        `in_place` may give the memory of the source or the destination itself, for an unquantized transfer.
        """
        joined: dict[int, list[Transfer]] = {}
        messages = []
        for transfer in transfers:
            (field, _), *_ = spans = transfer.fragment.spans
            is_local = transfer.peer == rank
            if transfer.output.tiling.is_quantized or not (is_local or spans[0].nbytes >= _ALONE_BYTES):
                joined.setdefault(transfer.peer, []).append(transfer)
                continue
            view = in_place(transfer)
            suits = view is not None and view.dtype == field.dtype
            if view is not None and suits and (is_local or (view.is_contiguous() and view.device == self.device)):
                transfer.slots = [view]
            else:
                transfer.slots = self.take(spans, is_quantized=False)
            messages += [] if is_local else [(transfer.slots[0].view(-1).view(torch.uint8), transfer.peer)]
        for peer, members in joined.items():
            start = self._used = ceil_div(self._used, _ALIGNMENT) * _ALIGNMENT
            for transfer in members:
                transfer.slots = self.take(transfer.fragment.spans, transfer.output.tiling.is_quantized)
            messages += [] if peer == rank else [(self._bytes[start : self._used], peer)]
        return messages


def bytes_for(transfers: Iterable[Transfer]) -> int:
    """Return the most bytes that some transfers take in a buffer, with one more band's padding for each."""
    return sum(each.fragment.nbytes + 3 * _ALIGNMENT for each in transfers)
