"""Checking stored bytes whose values a config promises, as they pass through a load. Nothing more is read for it."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from shardload.core.schedule import STAGED, Batch, Program
from shardload.core.templates import Template, positions_within
from shardload.errors import CheckpointError
from shardload.kernels.jobs import Op
from shardload.storage.fetching import read_ranges
from shardload.storage.files import File
from shardload.storage.header import StoredTensor


class Middles(NamedTuple):
    """The bytes of zero points that are all in the middle of their range."""

    stated: bytes
    """As the config's label stores them."""
    off_by_one: bytes
    """As the other label does."""


class SymmetricZeros(StoredTensor, frozen=True, gc=False):
    """The zero points of a weight that the config calls symmetric."""

    middles: Middles


class Expectations:
    """Where each batch of a program holds such zero points."""

    def __init__(self, zeros: Sequence[SymmetricZeros], are_decoded: Sequence[bool]) -> None:
        self._zeros, self._are_decoded = zeros, are_decoded
        self._places: dict[int, list[list[int]]] = {}
        """By a batch's id. A row has a tensor's number, its first byte and count, the destination, and where in it."""

    @classmethod
    def of(cls, templates: Sequence[Template], program: Program, starts: Mapping[File, int]) -> "Expectations | None":
        zeros: list[SymmetricZeros] = []
        are_decoded: list[bool] = []
        for template in templates:
            own = [part for part in template.stored_parts if type(part) is SymmetricZeros]
            zeros += own
            are_decoded += [template.has(Op.DECODE)] * len(own)
        batches = [*program.received, *program.batches]
        if not zeros or not batches:
            return None
        expectations = cls(zeros, are_decoded)
        expectations._locate(batches, starts)
        return expectations

    def check(self, batch: Batch, staged: torch.Tensor | None, addresses: np.ndarray) -> None:
        """Check a batch that has been read, or that needs no staging. `addresses` are the destinations'."""
        places = self._places.get(id(batch))
        if places is None:
            return
        if staged is None:
            self._check_in_place(places)
            return
        if not staged.is_cpu:
            staged, places = _on_host(staged, places)
        base = staged.data_ptr()
        for number, first, count, destination, at in places:
            stored = ctypes.string_at(at + (base if destination == STAGED else int(addresses[destination])), count)
            if not self._zeros[number].middles.stated.startswith(stored, first):
                self._judge(number, stored, first)

    def _check_in_place(self, places: list[list[int]]) -> None:
        for number, first, count, _, _ in places:
            zeros = self._zeros[number]
            (stored,) = read_ranges([(zeros.file, zeros.offset + first, count)])
            if not zeros.middles.stated.startswith(stored, first):
                self._judge(number, stored, first)

    def _judge(self, number: int, stored: bytes, first: int) -> None:
        zeros = self._zeros[number]
        if zeros.middles.off_by_one.startswith(stored, first):
            raise CheckpointError(
                f"The config says `sym`, but the zero points in {zeros.name} are one step off the middle: GPTQ v1's "
                "and v2's are mixed, so that weight would be wrong. Quantize the model again with one quantizer."
            )
        if not self._are_decoded[number]:  # decoding uses the stored zero points, whatever the config says
            raise CheckpointError(
                f"The config says `sym`, but the zero points in {zeros.name} are not symmetric, and engines would "
                "skip them. Set `sym` to false in config.json, or AWQ's `zero_point` to true."
            )

    def _locate(self, batches: list[Batch], file_starts: Mapping[File, int]) -> None:
        starts = np.array([file_starts[part.file] + part.offset for part in self._zeros])
        order = starts.argsort()
        starts = starts[order]
        stops = starts + np.array([part.nbytes for part in self._zeros])[order]
        files, offsets, lengths, destinations, targets = np.concatenate([batch.reads for batch in batches]).T
        read_starts = np.array(list(file_starts.values()))[files] + offsets
        lowest = stops.searchsorted(read_starts, "right")
        counts = starts.searchsorted(read_starts + lengths) - lowest
        reads, tensors = np.arange(len(counts)).repeat(counts), lowest.repeat(counts) + positions_within(counts)
        begin = np.maximum(starts[tensors], read_starts[reads])
        end = np.minimum(stops[tensors], (read_starts + lengths)[reads])
        at = targets[reads] + begin - read_starts[reads]
        rows = np.stack([order[tensors], begin - starts[tensors], end - begin, destinations[reads], at], 1).tolist()
        bounds = reads.searchsorted(np.cumsum([0, *(len(batch.reads) for batch in batches)])).tolist()
        for batch, start, stop in zip(batches, bounds, bounds[1:], strict=False):
            if start < stop:
                self._places[id(batch)] = rows[start:stop]


def _on_host(staged: torch.Tensor, places: list[list[int]]) -> tuple[torch.Tensor, list[list[int]]]:
    """Fetch only the zero points from a GPU, in one transfer."""
    pieces, moved, end = [], [], 0
    for number, first, count, destination, at in places:
        pieces.append(staged[at : at + count])
        moved.append([number, first, count, destination, end])
        end += count
    return torch.cat(pieces).cpu(), moved
