"""A worker's half of an update from a store. It fetches on a thread, so only the writes fall in its engine's pause."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import msgspec

from shardload.errors import LayoutError
from shardload.ranks.background import Background
from shardload.sharding.shard import Report
from shardload.stores.store import newest_in, place_of, version_named
from shardload.versioned.follower import WeightFollower

_WAIT_SECONDS = 1.0


class StoreRequest(msgspec.Struct, forbid_unknown_fields=True):
    """What a server is asked to follow."""

    store: str
    version: int | str | None = None
    storage_options: dict[str, Any] | None = None
    strict: bool = True
    allow: list[str] = []

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "StoreRequest":
        try:
            return msgspec.convert(fields, cls)
        except msgspec.ValidationError as error:
            raise LayoutError(
                f"A request to follow a store takes {', '.join(cls.__struct_fields__)}. {error}."
            ) from None


def with_version(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return a request that names its version. One process finds the newest, so that all workers take the same."""
    request = StoreRequest.of(fields)
    version = version_named(None if request.version is None else str(request.version))
    return {**fields, "version": version or newest_in(place_of(request.store, request.storage_options))}


class StoreReceiver:
    """It serves one destination, with requests that have been through `with_version`."""

    def __init__(self, destination: Any, log: Callable[[str], None]) -> None:
        self._destination, self._log = destination, log
        self._request: StoreRequest | None = None
        self._follower: WeightFollower | None = None
        self._fetching: Background[Report] | None = None

    def fetch(self, fields: Mapping[str, Any], waits: bool) -> bool:
        """Start fetching, unless that has begun. Return whether it has ended, or raise its error."""
        request = StoreRequest.of(fields)
        if request != self._request or self._fetching is None:
            self._start(request)
        assert self._fetching is not None
        if waits:
            self.wait()
        if self._fetching.running:
            return False
        try:
            self._fetching.result()
        except BaseException:
            self._fetching = None  # so that the next call tries again
            raise
        return True

    def write(self, fields: Mapping[str, Any]) -> None:
        self.fetch(fields, waits=True)
        assert self._follower is not None
        self._fetching = None
        self._follower.update(fields["version"])
        self._destination.load_delivered()
        self._log(f"shardload: now at version {self._follower.version} of its store.")

    def wait(self) -> None:
        while self._fetching and self._fetching.running:
            self._fetching.wait(_WAIT_SECONDS)

    def _start(self, request: StoreRequest) -> None:
        self.wait()
        is_same_store = self._request and msgspec.structs.replace(self._request, version=request.version) == request
        if self._follower is None or not is_same_store:
            self._follower = WeightFollower(
                self._destination,
                request.store,
                storage_options=request.storage_options,
                strict=request.strict,
                allow=request.allow,
            )
        self._request = request
        self._fetching = Background("fetching", partial(self._follower.fetch, int(request.version or 0)))
        self._fetching.start()
