"""`Servers`: the trainer's half of an RL loop."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Self

from shardload.allow import Allow, allowing
from shardload.checkpoint.open import Source
from shardload.checkpoint.stream import Selection
from shardload.choices import Rounding
from shardload.errors import LayoutError, as_count, masked_source
from shardload.ranks.communicator import Group, Timeout, together
from shardload.serving.announcing import Announcer
from shardload.serving.endpoints import HttpEndpoint
from shardload.serving.fleet import Fleet, FleetOptions, or_whole_job
from shardload.sharding.shard import Report
from shardload.sync.open_source import AnySource
from shardload.sync.trainer_weights import TrainerWeights
from shardload.versioned.publisher import WeightPublisher


class Servers:
    """Keeps vLLM and SGLang servers at a trainer's weights, each in the format and layout that it serves.

    Every rank of `group` must create it, and make the same calls. Creating it contacts no server.

    Args:
        source: A transformers or peft model, `from_tensors(...)`, or a checkpoint's path.
        urls: The servers, such as "http://gen-0:8000".
        group: The trainer's ranks. By default they are all of the job's.
        select: As for `stream`, on the source's names. The weights that it leaves out are neither sent nor touched.
        timeout: How long, in seconds, a slow rank or server is waited for.
        api_key: The servers' key, if they ask for one.
        strict: Refuse unless every name is filled and every selected weight has a place.
        staging_bytes: The most extra memory for an update. By default 64 MiB, or 512 MiB with GPUs.
        rounding: "dithered" keeps a small change to a quantized weight on average. "nearest" turns that off.
        store: If given, each update is published there, and the servers read it. They then never reach the trainer.
        like, full_every, keep, storage_options: For a `store`, as for `WeightPublisher`.
        allow: The names of refusals to lift. Each such refusal gives its own.
    """

    def __init__(
        self,
        source: AnySource,
        urls: str | Iterable[str],
        *,
        group: Group = None,
        select: Selection = None,
        timeout: Timeout = None,
        api_key: str | None = None,
        strict: bool = True,
        staging_bytes: int | None = None,
        rounding: Rounding = "dithered",
        store: str | os.PathLike[str] | None = None,
        like: Source | None = None,
        full_every: int = 100,
        keep: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        allow: Allow = (),
    ) -> None:
        group = or_whole_job(group)
        self._api_key = api_key
        self._fleet: Fleet | Announcer | None
        self._endpoints: dict[str, HttpEndpoint] = {}
        with together(group, timeout) as comm, allowing(allow):
            if api_key is not None and not (isinstance(api_key, str) and api_key.isascii() and api_key.isprintable()):
                raise LayoutError("`api_key` must be a string of printable ASCII characters.")
            for url in [urls] if isinstance(urls, str) else urls:
                self.add(url)
            options = FleetOptions.of(select, timeout, strict, staging_bytes, rounding, allow)
            if store is None and (like, keep, storage_options) != (None, None, None):
                raise LayoutError(
                    "`like`, `keep` and `storage_options` are for a `store`. Give one, or leave them out."
                )
            if store is not None and (like is None or select is not None):
                raise LayoutError("A `store` needs `like`, the checkpoint that the servers run, and takes no `select`.")
            if store is None:
                self._fleet = Fleet(TrainerWeights.of(comm, source), group, options)
        if store is not None and like is not None:
            publisher = WeightPublisher(
                source,
                store,
                like,
                group=group,
                full_every=full_every,
                keep=keep,
                storage_options=storage_options,
                rounding=rounding,
                timeout=timeout,
                allow=options.allow,
            )
            self._fleet = Announcer(publisher, store, storage_options, group, options)

    def update(self, version: int | None = None) -> Report:
        """Give every server the source's current values. Each holds its requests meanwhile, and drops its caches.

        The report's `failed` has the reason for each server that lacks the update. Such a server is tried again at the
        next. It raises if no server took the update. `version` is by default one more than the last, from 1.
        """
        if self._fleet is None:
            raise LayoutError("These Servers are closed. Make new ones.")
        if version is not None:
            version = as_count("`version`", version, least=0)
        return self._fleet.update(dict(self._endpoints), version)

    def add(self, url: str) -> None:
        """Include a server from the next update on. It need not be running yet."""
        endpoint = HttpEndpoint(url, self._api_key)
        self._endpoints.setdefault(url, endpoint)

    def remove(self, url: str) -> None:
        """Leave a server out from the next update on. It goes on with the weights that it has."""
        if self._endpoints.pop(url, None) is None:
            raise LayoutError(f"{masked_source(str(url))!r} is not among the servers.")

    def close(self) -> None:
        """End the connections, and let go of the source. The servers go on with the weights that they have."""
        fleet, self._fleet = self._fleet, None
        if fleet is not None:
            fleet.disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
