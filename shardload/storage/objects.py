"""A checkpoint in an object store or on a web server, through obstore."""

import asyncio
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any
from urllib.parse import unquote, urlsplit, urlunsplit

from shardload.errors import CheckpointError, masked_source, without_secrets
from shardload.storage.aws_profiles import profile_options
from shardload.storage.directories import (
    FOLDER_FILES,
    SIDE_FOLDERS,
    SNAPSHOT_MANIFEST,
    Access,
    ListedFile,
    RemoteDirectory,
)
from shardload.storage.fetching import Connections, Fetcher, RemoteFile, Retry, check_length
from shardload.storage.files import File
from shardload.storage.folder import ADAPTER_CONFIG, ADAPTER_FILE, ALL_CONFIGS, CONSOLIDATED, INDEX, SINGLE_FILE
from shardload.storage.object_clients import WEB, open_store

try:
    from obstore import exceptions as exceptions
except ImportError:
    raise CheckpointError(
        "Reading from a URL needs obstore. Install it with `pip install 'shardload[cloud]'`."
    ) from None

# A web server lists nothing, so these are asked for by name.
_CONFIGS = (*ALL_CONFIGS, ADAPTER_CONFIG, SNAPSHOT_MANIFEST)
_WEIGHTS = (INDEX, SINGLE_FILE, ADAPTER_FILE, f"{CONSOLIDATED}.safetensors", f"{CONSOLIDATED}.safetensors.index.json")
_SIDE_FILES = (
    *("generation_config.json", "preprocessor_config.json", "chat_template.jinja", "special_tokens_map.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "added_tokens.json", "vocab.json", "merges.txt"),
)
_SECRET_OPTIONS = re.compile("key|token|secret|sas|password|authorization|cookie", re.IGNORECASE)
_CHECK_KEYS = "Check the keys in storage_options."
# Asking again does not help with these. In a listing, obstore gives them all as one kind of error.
_REFUSALS = {
    "40[13] (Forbidden|Unauthorized)": _CHECK_KEYS,
    "list request.* 404 Not Found": "The bucket or container does not exist. Check its name and the endpoint.",
    "list request.* 400 Bad Request": "Check the name of the bucket or container, the region and the keys.",
    "redirect without LOCATION": "Give the bucket's `region` in storage_options.",
    "HTTP error: builder error": "Check the address. Plain HTTP needs allow_http=True in storage_options.",
}
# obstore starts its threads with the first request, and a forked child has none of them.
_process_with_threads: int | None = None


class _Refused(CheckpointError):
    """The server lacks a file or denies access to it, so asking again would not help."""


class ObjectDirectory(RemoteDirectory):
    def __init__(self, url: str, access: Access) -> None:
        options = dict(access.storage_options or {})
        self._note = ""
        self._secrets = list(_secrets_in(options))
        _check_credentials(url)
        try:
            parts = urlsplit(url)
            folder, _, last = parts.path.rpartition("/")
            chosen = unquote(last) if last.endswith((".safetensors", ".index.json")) else None
            names_file = chosen is not None or last in FOLDER_FILES
            parts = parts._replace(path=folder if names_file else parts.path.rstrip("/"))
            self.is_web = parts.scheme in WEB
            if parts.scheme in ("s3", "s3a"):
                from_profile, self._note = profile_options(options)
                options |= from_profile
            self.client = open_store(urlunsplit(parts), options)
        except Exception as error:
            raise CheckpointError(f"{masked_source(url)} cannot be opened: {self._reason(error)}.") from None
        super().__init__(masked_source(urlunsplit(parts)), chosen)
        self.is_models_own = not names_file

    def look_up(self, names: Iterable[str] | None, check: Callable[[], None]) -> dict[str, ListedFile]:
        with Fetcher(check) as fetcher:
            if names is None and not self.is_web:
                listing = fetcher.submit(lambda connections: connections.persistently(self.location, self._list))
                return fetcher.result(listing)
            if names is None:
                names = [*_CONFIGS, self.chosen] if self.chosen else [*_CONFIGS, *_WEIGHTS]
            return fetcher.result(fetcher.submit(partial(self._probe_all, list(names))))

    def side_files(self, check: Callable[[], None] = lambda: None) -> list[File]:
        if self.is_web:
            self.listing |= self.look_up(_SIDE_FILES, check)
        return super().side_files()

    def _file(self, name: str, entry: ListedFile) -> File:
        return _ObjectFile(self, name, entry)

    async def get(self, name: str, start: int, stop: int) -> tuple[ListedFile, memoryview]:
        with self.asking(self.path_of(name)):
            reply = await self.client.get_async(name, options={"range": (start, stop)})
            return self._entry(reply.meta), memoryview(await reply.bytes_async())

    async def _list(self) -> dict[str, ListedFile]:
        """List the top level and the folders of side files."""
        with self.asking(self.location):
            top = await self.client.list_with_delimiter_async()
            folders = [folder for folder in SIDE_FOLDERS if folder in top["common_prefixes"]]
            levels = [top]
            for folder in folders:
                levels.append(await self.client.list_with_delimiter_async(folder))

        # A console's "Create folder" makes an empty object, which is listed under the folder's own name.
        markers = {"", *(folder for level in levels for folder in level["common_prefixes"])}
        return {
            listed["path"]: self._entry(listed)
            for level in levels
            for listed in level["objects"]
            if listed["path"] not in markers
        }

    async def _probe_all(self, names: list[str], connections: Connections) -> dict[str, ListedFile]:
        """Ask for one byte of each file, since a signed address allows no HEAD."""
        asked = (connections.persistently(self.path_of(name), partial(self.get, name, 0, 1)) for name in names)
        replies = dict(zip(names, await asyncio.gather(*asked, return_exceptions=True), strict=True))
        found = {name: reply[0] for name, reply in replies.items() if not isinstance(reply, BaseException)}
        for reply in replies.values():
            # Some servers answer 403 for what they lack, so a refusal counts only if nothing is to be had.
            is_only_absent = isinstance(reply, _Refused) and (found or self.listing)
            if isinstance(reply, BaseException) and not is_only_absent:
                raise reply
        return found

    @contextmanager
    def asking(self, path: str) -> Iterator[None]:
        global _process_with_threads
        _process_with_threads = _process_with_threads or os.getpid()
        if _process_with_threads != os.getpid():
            raise CheckpointError(
                f"{path} cannot be read after a fork from a process that has read a URL, since obstore would hang. "
                'Start this process with "spawn" or "forkserver", or fork before the first read.'
            )
        try:
            yield
        except (FileNotFoundError, exceptions.NotFoundError):
            raise _Refused(f"{path} is missing. Check the address, or upload the file again.") from None
        except (exceptions.BaseError, OSError, ValueError, NotImplementedError) as error:
            reason = self._reason(error)
            if advice := _advice_on_refusal(error, reason):
                raise _Refused(f"{path} was refused: {reason}. {advice}{self._note}") from None
            if not isinstance(error, exceptions.GenericError | OSError):
                raise CheckpointError(f"{path} cannot be read by byte range: {reason}.") from None
            raise Retry(f"{reason}.{self._note}".rstrip(".")) from None

    def _entry(self, meta: Mapping[str, Any]) -> ListedFile:
        version = (meta["e_tag"] or str(meta["last_modified"])).strip('"')
        # A web server's ETag may be just a time and a size, which a file at another address can share.
        return ListedFile(meta["size"], f"{self.location} {version}" if self.is_web else version)

    def _reason(self, error: Exception) -> str:
        # What follows the first paragraph is a dump, and an XML reply may quote the request.
        text = re.split(r"\n\n|<\?xml|<Error", str(error))[0].strip(" :.\n")
        return without_secrets(text, [*self._secrets, *_secrets_in(os.environ)])


class _ObjectFile(RemoteFile):
    def __init__(self, directory: ObjectDirectory, name: str, entry: ListedFile) -> None:
        super().__init__(name, directory.path_of(name), entry.size, entry.version)
        self._directory = directory

    async def fetch(self, connections: Connections, offset: int, buffer: memoryview) -> None:
        entry, data = await self._directory.get(self.name, offset, offset + len(buffer))
        if (entry.size, entry.version) != (self.size, self.version):
            raise self.changed(entry.size)
        check_length(len(data), len(buffer))
        buffer[:] = data


def _advice_on_refusal(error: Exception, reason: str) -> str | None:
    """Return None if the request may succeed another time."""
    if isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError):
        return _CHECK_KEYS
    return next((advice for pattern, advice in _REFUSALS.items() if re.search(pattern, reason)), None)


def _check_credentials(url: str) -> None:
    """Refuse a password that the client would take for a host or a path, and then send there or quote."""
    scheme, _, address = url.partition("://")
    credentials = address.rpartition("@")[0]
    has_colon = ":" in credentials.partition("/")[0]
    is_a_port = scheme in WEB and re.match(r"(\[[\w:]+]|[\w.-]+):\d+/", address)
    if not has_colon or is_a_port:
        return
    if scheme not in WEB or re.search(r"[/?#\s]", credentials):
        raise CheckpointError(
            f"{masked_source(url)} was given with a password that cannot be used there. Put a bucket's keys in "
            "`storage_options` or the environment, and percent-encode a web server's password."
        )


def _secrets_in(options: Mapping[str, Any]) -> Iterator[str]:
    for key, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets_in(value)
        elif _SECRET_OPTIONS.search(str(key)):
            yield str(value)
