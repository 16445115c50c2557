"""Reaching a server over HTTP. An update is one request, so a trainer that dies leaves no server paused."""

import json
import re
from collections.abc import Callable
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlsplit

from shardload.errors import LayoutError, RankError, masked_source, without_secrets

_LONGEST_REPLY_BYTES, _QUOTED_CHARACTERS = 1 << 20, 2000
_CONNECTIONS = {"http": HTTPConnection, "https": HTTPSConnection}
_VLLM_FLAGS = """VLLM_SERVER_DEV_MODE=1 and --weight-transfer-config '{"backend": "shardload"}'"""


class Endpoint(Protocol):
    """A way to make a server's workers take an invitation, or follow a store. Both calls raise if that fails."""

    replicas: int
    """How many engines of one size take it."""

    def probe(self, seconds: float) -> str:
        """See that the server answers. Return the address of this host that leads to it."""

    def update(self, request: dict[str, Any], version: str, seconds: float) -> None: ...


class _Dialect(NamedTuple):
    probe_path: str
    """Only this engine answers there."""
    update_path: str
    body: Callable[[dict[str, Any], str], dict[str, Any]]
    """It takes the request and the version."""


_DIALECTS = (
    _Dialect(
        "/is_paused",
        "/update_weights",
        lambda request, version: {"update_info": {"version": version, **request}},
    ),
    _Dialect(
        "/hicache/storage-backend",  # it is cheap, and takes the same key as an update
        "/plugin_weight_update",
        lambda request, version: {"handler": "shardload", "payload": request, "weight_version": version},
    ),
)


class HttpEndpoint:
    """A server's URL. Proxies are not used, since its workers must reach the trainer directly anyway."""

    replicas = 1

    def __init__(self, url: str, api_key: str | None) -> None:
        if not _is_plain_url(url):
            raise LayoutError(
                f"A server's URL must be like 'http://host:8000', not {masked_source(str(url))!r}. Any key goes in "
                "`api_key`."
            )
        self._parts = urlsplit(url)
        self._prefix = self._parts.path.rstrip("/").removesuffix("/v1")
        self._api_key = api_key
        self._dialect = _DIALECTS[0]

    def probe(self, seconds: float) -> str:
        """A server that is started again may be of the other engine. One engine may refuse another's path."""
        refusal = RankError(f"It takes no weights. If it is vLLM, start it with {_VLLM_FLAGS}.")
        for dialect in sorted(_DIALECTS, key=lambda other: other is not self._dialect):
            status, reply, own_address = self._request(dialect.probe_path, None, seconds)
            if status == HTTPStatus.OK:
                self._dialect = dialect
                return own_address
            if status != HTTPStatus.NOT_FOUND:
                refusal = refusal_of(status, reply, self._api_key)
        raise refusal

    def update(self, request: dict[str, Any], version: str, seconds: float) -> None:
        status, reply, _ = self._request(self._dialect.update_path, self._dialect.body(request, version), seconds)
        if status != HTTPStatus.OK:
            raise refusal_of(status, reply, self._api_key)

    def _request(self, path: str, body: object, seconds: float) -> tuple[int, str, str]:
        """Return the status, the reply, and this host's end of the connection."""
        headers = {"Content-Type": "application/json"}
        if self._api_key:
            headers["Authorization"] = f"Bearer {self._api_key}"
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        try:
            with closing(_CONNECTIONS[self._parts.scheme](self._parts.netloc, timeout=seconds)) as connection:
                connection.request(method, self._prefix + path, content, headers)
                own_address = connection.sock.getsockname()[0]
                response = connection.getresponse()
                return response.status, response.read(_LONGEST_REPLY_BYTES).decode(errors="replace"), own_address
        except (OSError, HTTPException) as error:
            raise RankError(f"It does not answer: {error}.") from error


def _is_plain_url(url: object) -> bool:
    if not isinstance(url, str) or not re.fullmatch(r"[!-~]+", url):
        return False
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return has_address and parts.scheme in _CONNECTIONS and parts.username is None and not parts.query


def refusal_of(status: int, reply: str, api_key: str | None = None) -> RankError:
    if status == HTTPStatus.UNAUTHORIZED:
        return RankError(f"The server answered {status}. Pass its key as `api_key`.")
    quoted = without_secrets(_message_in(reply), [api_key])[:_QUOTED_CHARACTERS]
    return RankError(f"The server answered {status}: {quoted}")


def _message_in(reply: str) -> str:
    try:
        content = json.loads(reply)
        return str(content.get("error", content)["message"])
    except (ValueError, LookupError, AttributeError, TypeError):
        return reply
