"""Checking stored bytes whose values a config promises, as they pass through a load. Nothing more is read for it."""

import ctypes
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import torch

from shardload.arrays import positions_within
from shardload.core.batch import STAGED, Batch
from shardload.core.templates import Template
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
    """The spans of a program's reads that hold such zero points.

    A read leaves the caches cold, so `check` keeps to the cheapest calls that Python has.
    """

    def __init__(
        self, zeros: list[SymmetricZeros], decoded: int, batches: Sequence[Batch], starts: Mapping[File, int]
    ) -> None:
        """The first `decoded` of the zero points are only decoded, and the others are passed on as they are."""
        self._zeros = zeros
        self._decoded = decoded
        tables = [batch.reads for batch in batches]
        files, offsets, lengths, destinations, targets = np.concatenate(tables).T
        read_starts = np.array(list(starts.values()))[files] + offsets
        read_stops = read_starts + lengths
        zero_starts = np.array([starts[part.file] + part.offset for part in zeros])
        zero_stops = zero_starts + [part.nbytes for part in zeros]

        # There is a span for each pair of a read and a tensor that overlap.
        order = zero_starts.argsort()
        first_overlap = zero_stops[order].searchsorted(read_starts, "right")
        overlaps = zero_starts[order].searchsorted(read_stops) - first_overlap
        read_of = np.arange(len(overlaps)).repeat(overlaps)
        tensor_of = order[first_overlap.repeat(overlaps) + positions_within(overlaps)]
        span_starts = np.maximum(zero_starts[tensor_of], read_starts[read_of])
        span_lengths = np.minimum(zero_stops[tensor_of], read_stops[read_of]) - span_starts
        in_tensor = span_starts - zero_starts[tensor_of]
        in_destination = targets[read_of] + span_starts - read_starts[read_of]
        columns = tensor_of, in_tensor, destinations[read_of], in_destination, in_destination + span_lengths
        spans = list(zip(*(column.tolist() for column in columns), strict=True))

        bounds = pairwise(read_of.searchsorted(np.cumsum([0, *map(len, tables)])).tolist())
        self._spans = {id(batch): spans[start:stop] for batch, (start, stop) in zip(batches, bounds, strict=True)}
        """For each batch: a tensor's number, its first byte that is read, the destination, and the bytes in that."""

    @classmethod
    def of(cls, templates: Sequence[Template], batches: Sequence[Batch], starts: Mapping[File, int]) -> Self | None:
        """Return None if these batches hold no such zero points. `starts` has each file's address."""
        decoded: list[SymmetricZeros] = []
        copied: list[SymmetricZeros] = []
        for template in templates:
            zeros = decoded if template.has(Op.DECODE) else copied
            zeros += template.stored_as(SymmetricZeros)
        if not (decoded or copied) or not batches:
            return None
        return cls(decoded + copied, len(decoded), batches, starts)

    def check(self, batch: Batch, staged: memoryview | None, addresses: np.ndarray) -> None:
        """Check a batch that has been read, or whose sources need no staging. `addresses` are the destinations'."""
        for number, first, destination, start, stop in self._spans[id(batch)]:
            zeros = self._zeros[number]
            stored: bytes | memoryview
            if staged is None:
                (stored,) = read_ranges([(zeros.file, zeros.offset + first, stop - start)])
            elif destination == STAGED:
                stored = staged[start:stop]
            else:
                stored = ctypes.string_at(int(addresses[destination]) + start, stop - start)
            if not zeros.middles.stated.startswith(stored, first):
                self._judge(number, stored, first)

    def check_received(self, batch: Batch, staged: torch.Tensor) -> None:
        """Check what other ranks have sent. It may be on a GPU, from which only the zero points are fetched."""
        spans = self._spans[id(batch)]
        if not spans:
            return
        rest = torch.cat([staged[start:stop] for *_, start, stop in spans]).cpu().numpy().data
        for number, first, _, start, stop in spans:
            stored, rest = rest[: stop - start], rest[stop - start :]
            if not self._zeros[number].middles.stated.startswith(stored, first):
                self._judge(number, stored, first)

    def _judge(self, number: int, stored: bytes | memoryview, first: int) -> None:
        zeros = self._zeros[number]
        if zeros.middles.off_by_one.startswith(stored, first):
            raise CheckpointError(
                f"The config says `sym`, but the zero points in {zeros.name} are one step off the middle: GPTQ v1's "
                "and v2's are mixed, so that weight would be wrong. Quantize the model again with one quantizer."
            )
        if number >= self._decoded:  # decoding uses the stored zero points, whatever the config says
            raise CheckpointError(
                f"The config says `sym`, but the zero points in {zeros.name} are not symmetric, and engines would "
                "skip them. Set `sym` to false in config.json, or AWQ's `zero_point` to true."
            )
