"""Agreeing on an exchange, in which ranks send the stored bytes that they read to the ranks that need them."""

import math
import socket
from collections.abc import Mapping
from typing import NamedTuple, get_args

import numpy as np
import torch

from shardload.boxes import Region, RegionBounds, bounds_of, region_from, region_shape
from shardload.choices import ExchangeName
from shardload.core.needs import ADDRESS, HEIGHT, Needs, pack_windows, unpack_windows, who_needs_what, window_keys
from shardload.core.portions import Copies, SharedFile
from shardload.core.rounds import Round, RoundPlanner
from shardload.errors import CheckpointError, LayoutError
from shardload.ranks.communicator import Communicator
from shardload.ranks.gather_once import gather_once
from shardload.ranks.links import Links
from shardload.storage.files import File
from shardload.storage.memory import ScatteredFile, TensorFile

Mode = ExchangeName | bool
_MODES: dict[object, str] = {name: name for name in get_args(ExchangeName)} | {True: "always", False: "never"}


class ExchangePlan(NamedTuple):
    links: Links
    rounds: list[Round]
    messages: np.ndarray
    """For each window, which of this rank's messages brings it, or -1 if the rank reads it itself."""
    staged_at: np.ndarray
    """For each window and field, where it is in that message."""


class _Readable(NamedTuple):
    """What one rank can read."""

    versions: list[str | None]
    """Each identifies its copy of one file, or is None if it has no copy."""
    regions: dict[int, RegionBounds]
    """Its part of each tensor that is spread over ranks."""
    distant: bool
    cache: str | None
    """The host whose page cache has what it reads, or None if each read crosses the network again."""


class Exchange:
    """Which ranks can read which of a checkpoint's files. It serves any number of programs within one call.

    A rank that has a copy of a file gets its bytes only from ranks that see that very copy, since two copies with one
    header may still hold different weights.
    """

    def __init__(self, comm: Communicator, files: list[File], reports: list[_Readable], read_once: bool) -> None:
        self.files, self._comm, self.read_once = files, comm, read_once
        all_copies: list[SharedFile] = []
        own_copies = []
        for number, file in enumerate(files):
            copies = _copies(number, file, reports)
            # A rank that has no copy is sent the bytes of the first.
            own = next((index for index, copy in enumerate(copies) if comm.rank in copy.owners), 0)
            own_copies.append(len(all_copies) + own)
            all_copies += copies
        self._copies = Copies(all_copies)
        self._own_starts = self._copies.starts[own_copies]

    @classmethod
    def among(cls, comm: Communicator, files: Mapping[str, File], mode: Mode = "auto") -> "Exchange | None":
        """Return None if each rank is to read for itself."""
        if not isinstance(mode, str | bool) or mode not in _MODES:
            raise LayoutError(f'exchange must be "auto", "always" or "never", not {mode!r}.')
        if comm.size == 1:
            return None
        mode_name = _MODES[mode]
        listed = list(files.values())
        headers = [(file.name, file.size, file.header_crc) for file in listed]
        comm.agree({"`exchange`": mode_name, "the checkpoint": headers}, LayoutError)
        reports = comm.gather(_readable(listed, comm.rank), _Readable)
        if mode_name == "never" or not listed:
            return None
        caches = {report.cache for report in reports}
        share_a_cache = len(caches) == 1 and None not in caches
        read_once = mode_name == "always" or (any(report.distant for report in reports) and not share_a_cache)
        some_lack_files = any(None in report.versions for report in reports)
        return cls(comm, listed, reports, read_once) if read_once or some_lack_files else None

    def plan(self, files: np.ndarray, windows: np.ndarray, gpu: torch.device | None, limit: int) -> ExchangePlan:
        """Plan the rounds for this rank's table of needs, whose addresses count from the start of these `files`.

        Every rank must call this. `gpu` has its destinations, and `limit` is the most bytes of one buffer.
        """
        comm = self._comm
        topology = comm.topology([gpu] if gpu is not None and comm.has_nccl else [])
        is_used = windows[..., HEIGHT] > 0
        own_field_count = int(is_used.sum(1).max(initial=1))
        limits, field_counts = zip(*comm.gather((limit, own_field_count), tuple[int, int]), strict=True)
        field_count = max(field_counts)

        windows[..., ADDRESS] += self._own_starts[files]
        windows = np.where(is_used[..., None], windows, 0)[:, :field_count]
        planner = RoundPlanner(self._copies, topology, self.read_once)
        rounds, arrivals = planner.plan(self._gather_needs(windows), min(limits))

        not_sent = [-1] + [0] * field_count
        own_arrivals = [arrivals.get(key, not_sent) for key in window_keys(windows)]
        table = np.array(own_arrivals, np.int64).reshape(-1, 1 + field_count)
        round_of = table[:, 0]
        staged_at = np.zeros(files.shape, np.int64)
        staged_at[:, :field_count] = table[:, 1:]
        messages_before = np.cumsum([0, *(round_.received is not None for round_ in rounds)])
        messages = np.where(round_of < 0, -1, messages_before[round_of])
        return ExchangePlan(Links(comm, topology), rounds, messages, staged_at)

    def _gather_needs(self, windows: np.ndarray) -> Needs:
        field_count = windows.shape[1]
        ranks_by_list: dict[bytes, list[int]] = {}
        for rank, packed in enumerate(gather_once(self._comm, pack_windows(windows), bytes)):
            ranks_by_list.setdefault(packed, []).append(rank)
        needs = ((tuple(ranks), unpack_windows(packed, field_count)) for packed, ranks in ranks_by_list.items())
        return who_needs_what(needs, field_count)


def _readable(files: list[File], rank: int) -> _Readable:
    versions: list[str | None] = []
    regions = {}
    for number, file in enumerate(files):
        if not file.visible:
            versions.append(None)
        elif isinstance(file, TensorFile):  # tensors in memory are never the same copy on two ranks
            versions.append(f"rank {rank}")
        else:
            versions.append(file.version)
        if isinstance(file, ScatteredFile) and file.local.size:
            regions[number] = bounds_of(file.region)
    distant = [file for file in files if file.distant]
    cache = socket.gethostname() if all(file.is_cached for file in distant) else None
    return _Readable(versions, regions, bool(distant), cache)


def _copies(number: int, file: File, reports: list[_Readable]) -> list[SharedFile]:
    """Return the distinct copies of one file that the ranks have between them."""
    copies: dict[str, list[int]] = {}
    pieces: dict[Region, tuple[int, ...]] = {}
    for rank, report in enumerate(reports):
        version = report.versions[number]
        if version is not None:
            copies.setdefault(version, []).append(rank)
        if number in report.regions:
            region = region_from(report.regions[number])
            pieces[region] = (*pieces.get(region, ()), rank)
    held = sum(math.prod(region_shape(region)) for region in pieces)
    if not copies and not (isinstance(file, ScatteredFile) and held == math.prod(file.shape)):
        raise CheckpointError(
            f"The ranks of this group do not have {file.path} between them, each part once. Use the group that the "
            "checkpoint was opened with."
        )
    if not copies:
        return [SharedFile(file, (), pieces)]
    return [SharedFile(file, tuple(ranks), {}) for ranks in copies.values()]
