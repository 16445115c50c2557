"""Asking many servers at once, and finding those that answer."""

from collections.abc import Callable, Mapping
from functools import partial

from shardload.errors import RankError, Result
from shardload.ranks.background import Background
from shardload.serving.endpoints import Endpoint

_PROBE_SECONDS, _ABSENTEE_PROBE_SECONDS = 30.0, 3.0
_SIGNAL_SECONDS = 0.1


class Prober:
    """A server that did not answer the last time is not waited for as long."""

    def __init__(self) -> None:
        self._absentees: set[str] = set()

    def probe(self, endpoints: Mapping[str, Endpoint], seconds: float) -> tuple[dict[str, str], dict[str, str]]:
        """Return the address of this host that leads to each server that answers, and the reason for each other."""
        probes = {}
        for url, endpoint in endpoints.items():
            limit = _ABSENTEE_PROBE_SECONDS if url in self._absentees else _PROBE_SECONDS
            probes[url] = partial(endpoint.probe, min(limit, seconds))
        hosts, failed = on_each(probes)
        self._absentees = set(failed)
        return hosts, failed


def on_each(requests: Mapping[str, Callable[[], Result]]) -> tuple[dict[str, Result], dict[str, str]]:
    """Make requests at once. Return the results and the reasons for failures, both by URL."""
    threads = {url: Background("request", request) for url, request in requests.items()}
    for thread in threads.values():
        thread.start()
    results, failed = {}, {}
    for url, thread in threads.items():
        while thread.running:
            thread.wait(_SIGNAL_SECONDS)
        try:
            results[url] = thread.result()
        except RankError as error:
            failed[url] = str(error)
    return results, failed
