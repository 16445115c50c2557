"""A store in S3, Google Cloud Storage or Azure, through obstore."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from shardload.errors import CheckpointError, Result
from shardload.storage.directories import Access
from shardload.storage.fetching import Connections, Fetcher, RemoteFile, check_length
from shardload.storage.files import File
from shardload.storage.objects import ObjectDirectory, exceptions
from shardload.stores.manifest import MOST_MANIFEST_BYTES, wrong_size
from shardload.stores.places import StorePlace

_PART_BYTES = 16 << 20
_MOST_PARTS = 10_000
_PARTS_AT_ONCE = 8


class BucketPlace(StorePlace):
    def __init__(self, url: str, storage_options: Mapping[str, Any] | None) -> None:
        self._directory = ObjectDirectory(url, Access(storage_options=storage_options))
        if self._directory.is_web:
            raise CheckpointError(f"{self._directory.location} is a web address. A store needs a folder or a bucket.")
        self.location = self._directory.location
        self._client = self._directory.client

    def file(self, name: str, size: int) -> File:
        return _BucketFile(self, name, size)

    async def get(self, name: str, start: int, stop: int) -> tuple[int, memoryview]:
        """Return a file's size, and those of some bytes that it has."""
        with self._directory.asking(self.path_of(name)):
            try:
                reply = await self._client.get_async(name, options={"range": (start, stop)})
            except FileNotFoundError:
                raise self.missing(name) from None
            except exceptions.GenericError:  # servers refuse a range past the end in many ways
                if (size := (await self._client.head_async(name))["size"]) > start:
                    raise
                return size, memoryview(b"")
            return reply.meta["size"], memoryview(await reply.bytes_async())

    def read(self, names: Sequence[str]) -> list[bytes]:
        replies = self._ask({name: partial(self.get, name, 0, MOST_MANIFEST_BYTES) for name in names})
        return [bytes(data) for _, data in replies]

    def entries(self, folder: str = "", after: str = "") -> list[str]:
        async def listed() -> list[str]:
            if after:
                return await self._files_under(folder, f"{folder}/{after}")
            level = await self._client.list_with_delimiter_async(folder or None)
            return [*level["common_prefixes"], *(file["path"] for file in level["objects"])]

        (paths,) = self._ask({folder: listed})
        return [path.removeprefix(f"{folder}/") for path in paths if path != folder]

    def write(self, name: str, data: memoryview) -> None:
        part_bytes = max(_PART_BYTES, len(data) // _MOST_PARTS + 1)
        options = {"use_multipart": len(data) > part_bytes, "chunk_size": part_bytes, "max_concurrency": _PARTS_AT_ONCE}
        self._ask({name: partial(self._client.put_async, name, data, **options)}, "written")

    def create(self, name: str, data: bytes) -> bool:
        async def put() -> bool:
            try:
                await self._client.put_async(name, data, mode="create", use_multipart=False)
            except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
                return False
            return True

        return self._ask({name: put}, "written")[0]

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            self._ask({name: partial(self._delete, name)}, "deleted")

    def delete_folder(self, folder: str) -> None:
        (names,) = self._ask({folder: partial(self._files_under, folder)})
        self._ask({name: partial(self._delete, name) for name in names}, "deleted")

    async def _delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            await self._client.delete_async(name)

    async def _files_under(self, folder: str, offset: str | None = None) -> list[str]:
        return [file["path"] for file in await self._client.list(folder, offset=offset).collect_async()]

    def _ask(self, requests: Mapping[str, Callable[[], Awaitable[Result]]], verb: str = "fetched") -> list[Result]:
        """Make some requests at once, each with retries. They are keyed by the name that an error gives."""

        async def attempt(name: str) -> Result:
            with self._directory.asking(self.path_of(name)):
                return await requests[name]()

        async def ask_all(connections: Connections) -> list[Result]:
            return await asyncio.gather(
                *(connections.persistently(self.path_of(name), partial(attempt, name), verb) for name in requests)
            )

        with Fetcher() as fetcher:
            return fetcher.result(fetcher.submit(ask_all))


class _BucketFile(RemoteFile):
    """Its readers check its bytes, so it needs no ETag."""

    def __init__(self, place: BucketPlace, name: str, size: int) -> None:
        super().__init__(name, place.path_of(name), size)
        self._place = place

    async def fetch(self, connections: Connections, offset: int, buffer: memoryview) -> None:
        size, data = await self._place.get(self.name, offset, offset + len(buffer))
        if size != self.size:
            raise wrong_size(self.path, size, self.size)
        check_length(len(data), len(buffer))
        buffer[:] = data
