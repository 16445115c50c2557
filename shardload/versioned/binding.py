"""A follower's destination, bound to a mirror. It lasts for as long as the store's files keep their layout."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import torch

from shardload import devices
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.open import open_among
from shardload.collector import collector_paused
from shardload.core.compile import Copy, compile_copies
from shardload.core.torn import write_count
from shardload.errors import CheckpointError
from shardload.models.accounting import account
from shardload.ranks.communicator import Communicator
from shardload.ranks.process import thread_share
from shardload.stores.changes import Damaged
from shardload.stores.manifest import VersionManifest
from shardload.stores.store import chain_to
from shardload.stores.version_files import VersionDirectory
from shardload.sync.borrowing import find_views
from shardload.sync.destination_kinds import loan_of
from shardload.sync.destinations import SyncDestination
from shardload.sync.tied_copies import TiedCopies
from shardload.sync.translating import matched
from shardload.versioned.copies import CopyRequests
from shardload.versioned.mirror import Mirror
from shardload.versioned.patches import SCRATCH_BYTES, Comparison, PendingWrites


class Binding:
    """Every rank must create it. The mirror is then filled for its `programs`."""

    def __init__(self, comm: Communicator, destination: SyncDestination, mirror: Mirror, strict: bool) -> None:
        self.mirror, self._destination = mirror, destination
        self.threads = thread_share(comm.gather(socket.gethostname(), str).count(socket.gethostname()))
        with collector_paused():
            checkpoint = open_among(comm, mirror)  # type: ignore[arg-type]
            claims = matched(comm, destination, checkpoint)
            self.accounts = account(checkpoint, claims, comm, strict)
            self._ties = claims.duplicates
            self._has_ties = any(comm.gather(bool(self._ties), bool))
            self._check_ties(comm, checkpoint)
            requests = CopyRequests(checkpoint)
            destination.add_requests(requests)
            with loan_of(destination) as self.loan:
                copies = list(map(self._through_loan, requests.copies(SCRATCH_BYTES)))
            find_views([self.loan])
            self.loan.give_back()
        self._devices = {tensor.device for copy in copies for tensor in copy.tensors}
        self._comparison = None if destination.is_repacked else Comparison(copies)
        self.programs = self._comparison.programs if self._comparison else [compile_copies(copies)]
        self._writes = PendingWrites()
        self._compared: object = None
        """The version and the destination's state that `_writes` are for."""

    def advance(self, comm: Communicator, steps: Sequence[VersionManifest]) -> int | None:
        """Add some versions' changes to the mirror, and return the bytes that were read.

        Return None if any rank has failed. The caller then reads the version anew, which finds the cause.
        """
        if not steps:
            return 0
        nbytes = None
        if self._has_ties:
            directory = VersionDirectory(self.mirror.place, chain_to(self.mirror.place, steps[-1]))
            checkpoint = open_among(comm, directory)  # type: ignore[arg-type]
            self._check_ties(comm, checkpoint)
        with suppress(Damaged, CheckpointError):
            nbytes = self.mirror.advance(steps, self.threads, comm.check)
        return nbytes if all(comm.gather(nbytes is not None, bool)) else None

    @contextmanager
    def borrowing(self) -> Iterator[None]:
        """Hold the destination's tensors as they are now."""
        try:
            with torch.inference_mode(False):  # DTensors and FSDP need this
                self.loan.take()
            yield
        finally:
            self.loan.give_back()

    def find_writes(self, comm: Communicator, trusts_counters: bool) -> None:
        """With `trusts_counters`, the last comparison stands unless torch has seen a tensor written or moved since."""
        if self._comparison is None:
            self._writes = PendingWrites(rewrites=self.programs[0])
            return
        assert self.mirror.manifest is not None
        state = self.mirror.manifest.id, self.loan.moves, list(map(write_count, self.loan.tensors))
        if not trusts_counters or state != self._compared:
            self._writes, self._compared = PendingWrites(), None
            with torch.inference_mode():
                self._writes = self._comparison.writes(self.threads, comm.check)
            self._wait_for_devices()  # the writes may come on another stream
            self._compared = state

    def write(self) -> None:
        """The writes stay until the next comparison, since freeing them would lengthen a server's pause."""
        writes, self._compared = self._writes, None
        if not writes.is_empty:
            self._destination.open_for_writing()
            torch.autograd.graph.increment_version(self.loan.tensors)
            with torch.inference_mode():
                writes.apply(self.threads)
            self._wait_for_devices()

    def _through_loan(self, copy: Copy) -> Copy:
        return copy.into([self.loan.alias_of(tensor) for tensor in copy.tensors])

    def _check_ties(self, comm: Communicator, version: Checkpoint) -> None:
        """Refuse a version that has different values for weights that the destination ties."""
        TiedCopies(comm, version, self._ties, version.weights.keys())  # creating it checks

    def _wait_for_devices(self) -> None:
        for device in self._devices:
            devices.synchronize_stream(device)
