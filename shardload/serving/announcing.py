"""One update through a store: the trainer publishes a version, and its rank 0 asks every server to follow."""

import dataclasses
import os
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from shardload.errors import LayoutError
from shardload.ranks.communicator import Group, together
from shardload.serving.endpoints import Endpoint
from shardload.serving.fleet import FleetOptions, check_some_took
from shardload.serving.probing import Prober, on_each
from shardload.sharding.shard import Report
from shardload.storage.directories import URL
from shardload.versioned.publisher import WeightPublisher


class Announcer:
    """The servers never connect to the trainer, and know nothing of each other."""

    def __init__(
        self,
        publisher: WeightPublisher,
        store: str | os.PathLike[str],
        storage_options: Mapping[str, Any] | None,
        group: Group,
        options: FleetOptions,
    ) -> None:
        self._publisher, self._group, self._seconds = publisher, group, options.seconds
        name = os.fsdecode(store)
        self._request = {
            "store": name if URL.match(name) else os.path.abspath(os.path.expanduser(name)),
            "storage_options": None if storage_options is None else dict(storage_options),
            "strict": options.strict,
            "allow": options.allow,
        }
        self._prober = Prober()

    def update(self, endpoints: Mapping[str, Endpoint], version: int | None = None) -> Report:
        """Every rank must call this. Only the first uses the endpoints."""
        started = time.perf_counter()
        if version is not None:
            raise LayoutError("A store numbers its own versions. Leave out `version`.")
        report = self._publisher.publish()
        assert report.version is not None
        with together(self._group, self._seconds) as comm:
            comm.agree({"the servers": sorted(endpoints)}, LayoutError)
            comm.wait_longer(2)
            failed = comm.from_first(partial(self._announce, endpoints, report.version), dict[str, str])
            failed = check_some_took(comm, endpoints, failed, report.version)
        return dataclasses.replace(report, seconds=time.perf_counter() - started, failed=failed)

    def disconnect(self) -> None:
        """It keeps no connection."""

    def _announce(self, endpoints: Mapping[str, Endpoint], version: int) -> dict[str, str]:
        hosts, absent = self._prober.probe(endpoints, self._seconds)
        request = self._request | {"version": version}
        _, failed = on_each(
            {url: partial(endpoints[url].update, request, str(version), self._seconds) for url in hosts}
        )
        return absent | failed
