"""`WeightFollower`: keeping a destination at a version of a store."""

import os
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

from shardload.allow import Allow, allowed_now, allowing
from shardload.core.calls import logged, phase, waiting
from shardload.core.torn import whole_or_torn
from shardload.errors import CheckpointError, LayoutError, as_count, as_flag, with_note
from shardload.kernels.dispatch import default_kernel
from shardload.ranks.communicator import Communicator, Group, Timeout, as_seconds
from shardload.sharding.shard import Report
from shardload.stores.manifest import VersionManifest
from shardload.stores.store import chain_to, follows, manifest_of, manifests_of, newest_in, place_of
from shardload.sync.destination_kinds import destination_for
from shardload.versioned.binding import Binding
from shardload.versioned.mirror import Mirror

_UNTOUCHED = "Nothing was written."
_PARTLY_WRITTEN = "The destination may be partly written, and needs another update to be whole."


class _Itinerary(NamedTuple):
    """How a mirror gets to a version."""

    target: VersionManifest
    steps: list[VersionManifest] | None
    """The versions whose changes it adds, or None if it is read anew."""


class WeightFollower:
    """Gives a destination the values of a store's versions, in place.

    Every rank of `group` must create it, and make the same calls. Each keeps the stored bytes of its own share in host
    memory. Creating it reads nothing, so the store may still be empty.

    Args:
        destination: What `load_into` takes, or a `Shard`. If it is packed, it must have the store's format.
        store: A folder, or a bucket's URL.
        group: Ranks that move to the same version together.
        storage_options: For a bucket, the arguments of obstore's `from_url`, such as an endpoint and keys.
        strict: Refuse unless every name is filled and every stored weight has a place.
        timeout: How long, in seconds, a slow rank is waited for.
        allow: The names of refusals to lift. Each such refusal gives its own.
    """

    def __init__(
        self,
        destination: Any,
        store: str | os.PathLike[str],
        *,
        group: Group = None,
        storage_options: Mapping[str, Any] | None = None,
        strict: bool = True,
        timeout: Timeout = None,
        allow: Allow = (),
    ) -> None:
        self._group, self._seconds, self._strict = group, as_seconds(timeout), as_flag("strict", strict)
        with allowing(allow):
            self._allowed = allowed_now()
        self._destination, self._place = destination_for(destination), place_of(store, storage_options)
        self._binding: Binding | None = None
        self._version: int | None = None
        self._is_fetched = False
        """Its last call was a fetch. So an update to that version needs nothing of the store."""
        self._turn = threading.Lock()

    @property
    def version(self) -> int | None:
        """The version that the destination has. It is None before the first update, and after one that tore it."""
        return self._version

    def fetch(self, version: int | None = None) -> Report:
        """Read and check a version, by default the newest, and write nothing. The destination may be in use."""
        return self._move("WeightFollower.fetch", version, writes=False)

    def update(self, version: int | None = None) -> Report:
        """Give the destination a version, by default the newest. All that no `fetch` has read is read first."""
        return self._move("WeightFollower.update", version, writes=True)

    def _move(self, name: str, version: int | None, writes: bool) -> Report:
        started = time.perf_counter()
        with self._turn, logged(name) as call, call.together(self._group, self._seconds) as comm:
            try:
                with allowing(self._allowed), phase("fetching"):
                    binding, target, nbytes = self._fetch(comm, version)
            except BaseException as error:
                with_note(error, _UNTOUCHED)
                raise
            with binding.borrowing():
                with phase("comparing"):
                    binding.find_writes(comm, trusts_counters=writes)
                if writes:
                    self._write(comm, binding, target.version)
            self._is_fetched = not writes
            call.outcome = f"read {nbytes:,} bytes for version {target.version}"
        seconds = time.perf_counter() - started
        return Report(nbytes, seconds, default_kernel(), version=target.version, **binding.accounts)

    def _fetch(self, comm: Communicator, version: int | None) -> tuple[Binding, VersionManifest, int]:
        """Bring the mirror to a version. Return its binding, the version's manifest, and the bytes that were read."""
        if version is not None:
            version = as_count("`version`", version)
        held = self._binding.mirror.manifest if self._binding else None
        asked_and_held = comm.gather((version, held and held.id), tuple[int | None, str | None])
        if any(asked != version for asked, _ in asked_and_held):
            raise LayoutError("The ranks ask for different versions. Give every rank the same.")
        if len(set(asked_and_held)) > 1:  # the mirrors differ after a failure, so all are read anew
            held = None
        target, steps = comm.from_first(lambda: self._route(held, version), _Itinerary)
        if self._binding and steps is not None:
            nbytes = self._binding.advance(comm, steps)
            if nbytes is not None:
                return self._binding, target, nbytes
        self._binding = None  # its memory goes before that of the next comes
        mirror = Mirror(self._place, comm.from_first(lambda: chain_to(self._place, target), list[VersionManifest]))
        binding = Binding(comm, self._destination, mirror, self._strict)
        nbytes = mirror.fill(binding.programs, binding.threads, comm.check)
        self._binding = binding
        return binding, target, nbytes

    def _route(self, held: VersionManifest | None, version: int | None) -> _Itinerary:
        if held and version == held.version and self._is_fetched:
            return _Itinerary(held, [])
        target = manifest_of(self._place, version or newest_in(self._place, held.version if held else 0))
        if held is None or target.version <= held.version:
            is_held = held is not None and held.id == target.id
            return _Itinerary(target, [] if is_held else None)
        with suppress(CheckpointError):  # the versions between may have been deleted
            steps = [*manifests_of(self._place, range(held.version + 1, target.version)), target]
            # If a whole version lies on the way, it may be less to read than the changes that lead up to it.
            whole_bytes = next((step.whole_bytes for step in steps if step.version == target.whole), None)
            detour_bytes = sum(step.delta_bytes for step in steps if step.version <= target.whole)
            is_shorter = whole_bytes is None or detour_bytes < whole_bytes
            if is_shorter and all(follows(after, before) for before, after in pairwise([held, *steps])):
                return _Itinerary(target, steps)
        return _Itinerary(target, None)

    def _write(self, comm: Communicator, binding: Binding, version: int) -> None:
        with waiting(comm):
            comm.gather(None, None, "the start of an update")  # no rank writes unless all can
        self._version = None
        try:
            with phase("writing"), whole_or_torn(lambda: binding.loan.tensors, self._destination.module):
                binding.write()
                with waiting(comm):
                    comm.gather(None, None, "the end of an update")
        except BaseException as error:
            with_note(error, _PARTLY_WRITTEN)
            raise
        self._version = version
