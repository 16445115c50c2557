"""A model on the Hugging Face Hub, at one commit. Files in the local cache are read there, and the rest by range."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import httpx2
import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from shardload.errors import CheckpointError, without_secrets
from shardload.storage.directories import Access, Entry, RemoteDirectory
from shardload.storage.fetching import Connections, RemoteFile, Retry
from shardload.storage.files import File, LocalFile

_SILENCE_SECONDS = 30
_LONGEST_WAIT_SECONDS = 300  # the Hub counts requests in windows of five minutes
_LOG_IN = "If it is private or gated, get access and pass `token`, or run `hf auth login`."


def pin_revision(repository: str, access: Access) -> str:
    """The commit that the revision names now, or last did if the Hub is out of reach."""
    with _asking(repository, access):
        return hub.HfApi().resolve_revision(repository, revision=access.revision, token=access.token).resolved


class HubDirectory(RemoteDirectory):
    def __init__(self, repository: str, commit: str, access: Access) -> None:
        super().__init__(f"{repository}@{commit[:12]}")
        self._repository, self._commit, self._access = repository, commit, access
        self.cache = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}", "snapshots", commit)

    def look_up(self, names: Iterable[str] | None = None) -> dict[str, Entry]:
        """Nothing, if only the cache can be reached."""
        if names is not None:
            return {}  # the first listing was complete
        with _asking(self._repository, self._access):
            try:
                options = {"recursive": True, "revision": self._commit, "token": self._access.token}
                tree = list(hub.list_repo_tree(self._repository, **options))  # type: ignore[arg-type]
            except (errors.OfflineModeIsEnabled, httpx2.TransportError):
                if not self.cache.is_dir():
                    raise
                return {}
        files = (each for each in tree if isinstance(each, hub.RepoFile))
        return {each.path: Entry(each.size, each.blob_id, each.lfs.sha256 if each.lfs else None) for each in files}

    def _file(self, name: str, entry: Entry) -> File:
        if (self.cache / name).is_file() and (cached := LocalFile(self.cache / name, name)).size == entry.size:
            cached.version, cached.sha256 = entry.version, entry.sha256
            return cached
        url = hub.hf_hub_url(self._repository, name, revision=self._commit)
        return _HubFile(name, self.path_of(name), entry, url, self._access)

    @cached_property
    def local_folder(self) -> Path:
        with _asking(self._repository, self._access):
            for file in self.side_files():
                hub.hf_hub_download(self._repository, file.name, revision=self._commit, token=self._access.token)
        return self.cache


class _HubFile(RemoteFile):
    def __init__(self, name: str, path: str, entry: Entry, url: str, access: Access) -> None:
        super().__init__(name, path, entry.size, entry.version, entry.sha256)
        self._url, self._access = url, access
        # The Hub redirects to a signed address and limits how often it is asked, so that one is kept until it expires.
        self._signed_url: httpx2.URL | None = None

    async def fetch(self, connections: Connections, offset: int, buffer: memoryview) -> None:
        if connections.client is None:
            connections.client = hub.get_async_session()
            connections.push_async_callback(connections.client.aclose)
        span, signed = f"{offset}-{offset + len(buffer) - 1}", self._signed_url
        headers = {} if signed else build_hf_headers(token=self._access.token, library_name="shardload")
        headers |= {"Range": f"bytes={span}", "Accept-Encoding": "identity"}
        request = {"headers": headers, "timeout": _SILENCE_SECONDS, "follow_redirects": True}
        try:
            async with connections.client.stream("GET", signed or self._url, **request) as reply:
                self._check(reply, span, signed is not None)
                filled = 0
                async for chunk in reply.aiter_raw():
                    if (filled := filled + len(chunk)) > len(buffer):
                        break
                    buffer[filled - len(chunk) : filled] = chunk
        except (httpx2.HTTPError, OSError) as error:
            raise Retry(_reason(error, self._access)) from None
        if filled != len(buffer):
            raise Retry(f"a reply had {filled} bytes, not {len(buffer)}")
        if reply.url.netloc != httpx2.URL(self._url).netloc:
            self._signed_url = reply.url

    def _check(self, reply: httpx2.Response, span: str, signed: bool) -> None:
        status, stated = reply.status_code, reply.headers.get("Content-Range", "")
        if status == 206 and (size := stated.rpartition("/")[2]).isdecimal() and int(size) != self.size:
            raise self.changed(int(size))
        if stated.startswith(f"bytes {span}/") if status == 206 else (status, span) == (200, f"0-{self.size - 1}"):
            return
        if status in (206, 408, 429) or status >= 500 or (signed and status != 200):
            self._signed_url = None if 400 <= status < 408 else self._signed_url
            wait = re.search(r"t=(\d+)", f"t={reply.headers.get('Retry-After')} {reply.headers.get('RateLimit')}")
            seconds = min(int(wait[1]), _LONGEST_WAIT_SECONDS) if wait and status == 429 else 0
            raise Retry(f"the server answered {status} {stated}".strip(), seconds)
        advice = "It ignores byte ranges, so use `hf download`." if status == 200 else _LOG_IN
        raise CheckpointError(f"{self.path} cannot be fetched: the server answered {status}. {advice}")


@contextmanager
def _asking(repository: str, access: Access) -> Iterator[None]:
    try:
        yield
    except errors.RevisionNotFoundError:
        raise CheckpointError(f"{repository} has no revision {access.revision!r} on the Hub.") from None
    except errors.RepositoryNotFoundError:
        raise CheckpointError(f"{repository} does not exist, as a folder here or on the Hub. {_LOG_IN}") from None
    except (httpx2.HTTPError, OSError, ValueError, errors.RevisionResolutionError) as error:
        raise CheckpointError(
            f"{repository} does not exist as a folder here, and the Hub did not give it ({_reason(error, access)}). "
            "Check the name and the network; offline, it must be in the local cache."
        ) from None


def _reason(error: Exception, access: Access) -> str:
    return without_secrets(f"{type(error).__name__}: {error}".strip(": "), [access.token, hub.get_token()])
