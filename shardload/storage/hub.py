"""Requests to the Hugging Face Hub. They run in a `Fetcher`, so every wait can be ended."""

import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import cached_property, partial
from typing import Any, TypeVar
from urllib.parse import quote

import huggingface_hub as hub
import msgspec
from huggingface_hub import constants, errors, utils
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from shardload.errors import CheckpointError, without_secrets
from shardload.storage.directories import ListedFile, SignedAddress
from shardload.storage.fetching import Connections, Fetcher, RemoteFile, Retry, check_length

COMMIT_PATTERN = "[0-9a-f]{40}"
_SILENCE_SECONDS = 30
_LONGEST_WAIT_SECONDS = 300  # the Hub counts requests in windows of five minutes
_MOST_REDIRECTS = 10
_LOG_IN = "If it is private or gated, get access and pass `token`, or run `hf auth login`."
# huggingface_hub exports its HTTP library, which differs between its major versions.
_http = utils.httpx  # type: ignore[attr-defined]

Body = TypeVar("Body")


class NoSuchRevision(CheckpointError):
    """The Hub knows the model, but not the revision."""


class _Revision(msgspec.Struct):
    sha: str


class _LargeFile(msgspec.Struct):
    oid: str


class _TreeItem(msgspec.Struct):
    type: str
    path: str
    oid: str = ""
    size: int = 0
    lfs: _LargeFile | None = None


class HubClient:
    """Asks the Hub about one model. With `retry=False`, a question fails at the first fault."""

    def __init__(self, repository: str, token: str | bool | None) -> None:
        self.repository, self.token = repository, token
        self.addresses: dict[str, SignedAddress] = {}
        """For each /resolve/ URL, where its bytes are. The Hub limits how often it is asked, so these are kept."""

    def commit_of(self, revision: str, check: Callable[[], None], retry: bool) -> str:
        route = "" if revision == constants.DEFAULT_REVISION else f"/revision/{quote(revision, safe='')}"
        try:
            commit = self._ask(route, _Revision, check, retry)[0].sha
        except NoSuchRevision:
            raise NoSuchRevision(f"{self.repository} has no revision {revision!r} on the Hub.") from None
        if not re.fullmatch(COMMIT_PATTERN, commit):
            raise CheckpointError(f"The Hub gave {commit!r:.80} as a commit of {self.repository}. Check HF_ENDPOINT.")
        return commit

    def listing_of(self, commit: str, check: Callable[[], None], retry: bool) -> dict[str, ListedFile]:
        pages = self._ask(f"/tree/{commit}?recursive=true", list[_TreeItem], check, retry)
        listing = {}
        for page in pages:
            for node in page:
                if node.type == "file":
                    listing[node.path] = entry_of(node.size, node.oid, node.lfs.oid if node.lfs else None)
        return listing

    async def address_of(self, connections: Connections, url: str, path: str) -> SignedAddress:
        """Return where a file's bytes are. Requests that need the address at the same time share one question."""
        if url not in self.addresses:
            sign = partial(self._sign, connections, url, path)
            return await connections.once(url, partial(connections.retrying, path, sign))
        return self.addresses[url]

    @asynccontextmanager
    async def request(
        self,
        connections: Connections,
        method: str,
        address: SignedAddress,
        span: str = "",
        seconds: float = _SILENCE_SECONDS,
    ) -> AsyncIterator[Any]:
        """Yield the reply. A GET follows redirects, and the client drops the token when one leaves the host."""
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={span}"} if span else {})
        if connections.client is None:
            connections.client = hub.get_async_session()
            connections.push_async_callback(connections.client.aclose)
        options = {"headers": headers | (self._headers if address.takes_token else {}), "timeout": seconds}
        try:
            async with connections.client.stream(
                method, address.url, follow_redirects=method == "GET", **options
            ) as reply:
                yield reply
        except errors.OfflineModeIsEnabled:
            raise CheckpointError(
                f"{without_secrets(address.url)} is not in the local cache, and HF_HUB_OFFLINE is set."
            ) from None
        except (_http.InvalidURL, _http.UnsupportedProtocol) as error:
            raise CheckpointError(f"The Hub cannot be asked: {self.redacted(error)} Check HF_ENDPOINT.") from None
        except (_http.HTTPError, OSError) as error:
            raise Retry(self.redacted(f"{type(error).__name__}: {error}".strip(": "))) from None

    def failure(self, reply: Any, path: str) -> Retry | CheckpointError:
        """Return what to raise for an unwanted reply, with the Hub's own reason."""
        status = reply.status_code
        code = reply.headers.get("X-Error-Code")
        stated = (reply.headers.get(header) for header in ("X-Error-Code", "X-Error-Message", "Content-Range"))
        reason = self.redacted(" ".join([f"the server answered {status}", *filter(None, stated)])).rstrip(".")
        if status == 429:
            return Retry(f"{reason}, which is its rate limit", _seconds_to_wait(reply.headers))
        if status in (206, 408) or status >= 500:
            return Retry(reason, _seconds_to_wait({"Retry-After": reply.headers.get("Retry-After")}))
        if code == "RepoNotFound":
            return CheckpointError(f"{path} does not exist, as a folder here or on the Hub: {reason}. {_LOG_IN}")
        if status in (401, 403):
            return CheckpointError(f"{path} is no folder here, and cannot be fetched from the Hub: {reason}. {_LOG_IN}")
        advice = "It ignores byte ranges, so use `hf download`." if status == 200 else ""
        kind = NoSuchRevision if code == "RevisionNotFound" else CheckpointError
        return kind(f"{path} cannot be fetched from the Hub: {reason}. {advice}".strip())

    def check_token(self) -> None:
        """Refuse a token that cannot be sent. An HTTP library's error would show it."""
        _ = self._headers

    @cached_property
    def _headers(self) -> dict[str, str]:
        try:
            headers: dict[str, str] = build_hf_headers(token=self.token, library_name="shardload")
        except OSError as error:
            raise CheckpointError(f"`token` cannot be found: {error}") from None
        if not re.fullmatch(r"Bearer [!-~]+", headers.get("authorization", "Bearer none")):
            raise CheckpointError("`token` is empty, or has a space or a character that no token has. Copy it again.")
        return headers

    def _ask(self, route: str, kind: type[Body], check: Callable[[], None], retry: bool) -> list[Body]:
        """Return each page of the API's answer."""
        first = f"{constants.ENDPOINT}/api/models/{self.repository}{route}"
        seconds = _SILENCE_SECONDS if retry else constants.HF_HUB_ETAG_TIMEOUT

        async def page(connections: Connections, url: str) -> tuple[Body, str | None]:
            address = SignedAddress(url, _http.URL(url).netloc == _http.URL(first).netloc)
            async with self.request(connections, "GET", address, seconds=seconds) as reply:
                if reply.status_code != 200:
                    raise self.failure(reply, self.repository)
                try:
                    body = msgspec.json.decode(await reply.aread(), type=kind)
                except msgspec.DecodeError as error:
                    raise Retry(f"the reply is not the Hub's ({error})") from None
                if "next" not in reply.links:
                    return body, None
                return body, str(reply.url.join(reply.links["next"]["url"]))

        async def pages(connections: Connections) -> list[Body]:
            found: dict[str, Body] = {}
            url: str | None = first
            while url and url not in found:
                request = partial(page, connections, url)
                body, following = await connections.retrying(self.repository, request, retry)
                found[url], url = body, following
            return list(found.values())

        with Fetcher(check) as fetcher:
            return fetcher.result(fetcher.submit(pages))

    async def _sign(self, connections: Connections, url: str, path: str) -> SignedAddress:
        """Ask with no Range, since an address that is signed for one range serves no other."""
        address = SignedAddress(url, takes_token=True)
        for _ in range(_MOST_REDIRECTS):
            async with self.request(connections, "HEAD", address) as reply:
                await reply.aread()  # so that the connection is kept
            if (target := reply.next_request) is None:
                # The host serves the file itself. A mirror may know no HEAD.
                if reply.status_code not in (200, 405, 501):
                    raise self.failure(reply, path)
                break
            address = SignedAddress(str(target.url), "Authorization" in target.headers)
            if target.url.netloc != reply.url.netloc and "/resolve/" not in target.url.path:
                break
        self.addresses[url] = address
        return address

    def redacted(self, text: object) -> str:
        return without_secrets(str(text), [self._headers.get("authorization", "").removeprefix("Bearer ")])


class HubFile(RemoteFile):
    def __init__(self, client: HubClient, commit: str, name: str, path: str, entry: ListedFile) -> None:
        super().__init__(name, path, entry.size, entry.version, entry.sha256)
        self._client = client
        self._url = hub.hf_hub_url(client.repository, name, revision=commit)

    async def fetch(self, connections: Connections, offset: int, buffer: memoryview) -> None:
        client = self._client
        span = f"{offset}-{offset + len(buffer) - 1}"
        whole = len(buffer) == self.size  # then one request is all that the file needs
        if whole:
            address = SignedAddress(self._url, takes_token=True)
        else:
            address = await client.address_of(connections, self._url, self.path)
        async with client.request(connections, "GET", address, "" if whole else span) as reply:
            status = reply.status_code
            stated = reply.headers.get("Content-Range", "")
            size = stated.rpartition("/")[2]
            if status == 206 and size.isdecimal() and int(size) != self.size:
                raise self.changed(int(size))
            is_the_range = status == 206 and stated.startswith(f"bytes {span}/")
            if not (is_the_range or (status == 200 and whole)):
                raise self._failure(reply, address)
            filled = 0
            async for chunk in reply.aiter_bytes():
                filled += len(chunk)
                if filled > len(buffer):
                    break
                buffer[filled - len(chunk) : filled] = chunk
        check_length(filled, len(buffer))

    def _failure(self, reply: Any, address: SignedAddress) -> Retry | CheckpointError:
        client, status = self._client, reply.status_code
        signed = address.url != self._url or reply.history
        if signed and status in (400, 401, 403, 404, 410) and "X-Error-Code" not in reply.headers:
            # The address has expired. Another request may have replaced it already.
            if client.addresses.get(self._url) is address:
                del client.addresses[self._url]
            return Retry(f"the server answered {status} to the Hub's signed address")
        return client.failure(reply, self.path)


def entry_of(size: int, git_id: str, sha256: str | None) -> ListedFile:
    """Return a file's entry. Its version is the hash of its content, which also names it in the cache."""
    return ListedFile(size, sha256 or git_id, sha256)


def _seconds_to_wait(headers: Any) -> int:
    """Read `Retry-After: 4`, or the `RateLimit: "api";r=0;t=4` of each limit that is used up."""
    stated = re.findall(r"^\d+$", headers.get("Retry-After") or "")
    stated += re.findall(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit") or "")
    stated = stated or re.findall(r"\bt=(\d+)", headers.get("RateLimit") or "")
    return min(max(map(int, stated), default=0), _LONGEST_WAIT_SECONDS)
