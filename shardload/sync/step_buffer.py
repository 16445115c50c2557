"""Laying a step's transfers out in a buffer, as messages. The two ends of a message lay it out alike."""

from collections.abc import Callable, Iterable, Sequence

import torch

from shardload import devices
from shardload.boxes import ceil_div, shape_of
from shardload.core.memory import allocate
from shardload.kernels.jobs import STAGING_SLACK
from shardload.kernels.reference import INTEGER_OF_SIZE
from shardload.quantize.run_memory import RunMemory
from shardload.ranks.private_groups import PeerMessage
from shardload.storage.memory import TensorFile
from shardload.sync.schedule import Transfer
from shardload.sync.slabs import PartSlice

_NAME = "the staging buffer"
_ALIGNMENT = 16
_OWN_MESSAGE_BYTES = 256 << 10  # for less, a message of its own costs more than a copy


class StepBuffer:
    """The memory that one step sends from or receives into. Steps take turns with a few such buffers."""

    def __init__(self, nbytes: int, device: torch.device, memory: RunMemory) -> None:
        size = _round_up(nbytes + STAGING_SLACK, _ALIGNMENT)
        self._bytes = memory.adopt(allocate([((size,), torch.uint8)], device)[0])
        self._memory, self._used = memory, 0
        self._files = {device: TensorFile(_NAME, self._bytes)}
        self.device = device

    def file_on(self, device: torch.device) -> TensorFile:
        """Return the buffer as a file, from which a compiled copy can read. Another device has a twin of it."""
        if device not in self._files:
            if device.type == "cpu":
                twin = devices.pinned_bytes(len(self._bytes))
            else:
                twin = self._memory.empty(self._bytes.shape, torch.uint8, device)
            self._files[device] = TensorFile(_NAME, twin)
        return self._files[device]

    @property
    def is_empty(self) -> bool:
        """Whether the step that was laid out last has no slot in it."""
        return not self._used

    def has(self, slot: torch.Tensor) -> bool:
        return slot.untyped_storage() is self._bytes.untyped_storage()

    def twin_of(self, slot: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Return the same place in the buffer's twin on another device."""
        return self.file_on(device).tensor.view(slot.dtype).as_strided(slot.shape, slot.stride(), slot.storage_offset())

    def lay_out(
        self, transfers: Sequence[Transfer], rank: int, direct_view: Callable[[Transfer], torch.Tensor | None]
    ) -> list[PeerMessage]:
        """Begin a new step, give each transfer its slots, and return the messages.

        A large unquantized transfer is a message of its own, and the others are joined into one for each peer.
        `direct_view` may give an unquantized transfer the memory of the source or the destination itself.
        """
        self._used = 0
        joined_by_peer: dict[int, list[Transfer]] = {}
        messages = []
        for transfer in transfers:
            is_local = transfer.peer == rank
            if transfer.weight.geometry.is_quantized or (not is_local and _is_small(transfer)):
                joined_by_peer.setdefault(transfer.peer, []).append(transfer)
                continue
            view = direct_view(transfer)
            if view is not None and self._can_be_slot(view, transfer, is_local):
                transfer.slots = [view]
            else:
                transfer.slots = self.take(transfer.fragment.slices, is_quantized=False)
            if not is_local:
                messages.append((transfer.slots[0].view(-1).view(torch.uint8), transfer.peer))
        for peer, joined in joined_by_peer.items():
            start = self._used = _round_up(self._used, _ALIGNMENT)
            for transfer in joined:
                transfer.slots = self.take(transfer.fragment.slices, transfer.weight.geometry.is_quantized)
            if peer != rank:
                messages.append((self._bytes[start : self._used], peer))
        return messages

    def take(self, slices: Iterable[PartSlice], is_quantized: bool) -> list[torch.Tensor]:
        """Return a slot for each slice, from the bytes that this step has not used yet."""
        slots = []
        for part_slice in slices:
            dtype = part_slice.field.dtype
            start = _round_up(self._used, dtype.itemsize)
            self._used = start + part_slice.nbytes
            if is_quantized:
                dtype = INTEGER_OF_SIZE[dtype.itemsize]  # every operation takes these
            slots.append(self._bytes[start : self._used].view(dtype).view(shape_of(part_slice.box)))
        return slots

    def _can_be_slot(self, view: torch.Tensor, transfer: Transfer, is_local: bool) -> bool:
        if view.dtype != transfer.fragment.slices[0].field.dtype:
            return False
        if is_local:  # a GPU would wait for each copy to the host's own memory
            return not view.is_cpu or self.device == view.device
        return view.is_contiguous() and view.device == self.device


def buffer_bytes(transfers: Iterable[Transfer]) -> int:
    """Return the most bytes that some transfers take in a buffer, with the padding of one more slab for each."""
    return sum([transfer.fragment.nbytes + 3 * _ALIGNMENT for transfer in transfers])


def _is_small(transfer: Transfer) -> bool:
    return transfer.fragment.slices[0].nbytes < _OWN_MESSAGE_BYTES


def _round_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit
