"""A version's manifest, and the names of a store's files."""

import re
from typing import Annotated

import msgspec
from msgspec import Meta
from xxhash import xxh3_64_hexdigest

from shardload.errors import CheckpointError
from shardload.storage.directories import is_inside

FORMAT_VERSION = 1
VERSIONS, DATA = "versions", "data"
LEAST_TILE_BYTES = 1 << 12
MOST_TILE_BYTES = 1 << 18
MOST_MANIFEST_BYTES = 1 << 28
MANIFEST_NAME = re.compile(r"(\d{8,18})\.json")
FOLDER_NAME = re.compile(r"(\d{8,18})-[0-9a-f]{16}")

_Natural = Annotated[int, Meta(ge=0, le=1 << 48)]
_Id = Annotated[str, Meta(pattern="^[0-9a-f]{16}$")]


class UnsoundStore(CheckpointError):
    """A file of a store is missing or damaged. The store itself could be reached."""


class WholeFile(msgspec.Struct):
    """A file of a whole version."""

    name: str
    size: _Natural
    head_bytes: _Natural
    """A safetensors file's header, or all of any other file. The rest is in tiles."""
    head_checksum: str
    tiles: _Natural


class DeltaFile(msgspec.Struct):
    """One rank's changes: an index with an entry for each of its tiles, and then their frames."""

    name: str
    size: _Natural
    runs: list[tuple[_Natural, _Natural]]
    """The first tile of each run, and the one after its last, in the order of the index."""


class VersionManifest(msgspec.Struct, kw_only=True):
    version: Annotated[int, Meta(ge=1)]
    id: _Id
    """It is random, so that no two attempts to publish share a folder."""
    time: str
    base: _Id | None
    """The version before, if the deltas have the changes from it. If not, they have only checksums."""
    whole: Annotated[int, Meta(ge=1)]
    """The last whole version up to this one. Its files say how the tiles are numbered."""
    tile_bytes: Annotated[int, Meta(ge=LEAST_TILE_BYTES, le=MOST_TILE_BYTES, multiple_of=8)]
    files: list[WholeFile]
    """Only a whole version has any."""
    deltas: list[DeltaFile]

    @property
    def folder(self) -> str:
        return folder_name(self.version, self.id)

    @property
    def delta_bytes(self) -> int:
        return sum(delta.size for delta in self.deltas)

    @property
    def whole_bytes(self) -> int:
        return sum(file.size for file in self.files)


class _Format(msgspec.Struct):
    format: int


class _Sealed(msgspec.Struct):
    format: int
    checksum: str
    manifest: msgspec.Raw


def marker_text() -> bytes:
    return msgspec.json.encode(_Format(FORMAT_VERSION)) + b"\n"


def manifest_name(version: int) -> str:
    return f"{VERSIONS}/{version:08}.json"


def folder_name(version: int, id: str) -> str:
    return f"{DATA}/{version:08}-{id}"


def sealed(manifest: VersionManifest) -> bytes:
    text = msgspec.json.encode(manifest)
    return msgspec.json.encode(_Sealed(FORMAT_VERSION, xxh3_64_hexdigest(text), msgspec.Raw(text))) + b"\n"


def unsealed(path: str, version: int, text: bytes) -> VersionManifest:
    try:
        if (found := msgspec.json.decode(text, type=_Format).format) != FORMAT_VERSION:
            raise CheckpointError(
                f"{path} has the store format {found}, and this release reads {FORMAT_VERSION}. Upgrade shardload."
            )
        envelope = msgspec.json.decode(text, type=_Sealed)
        if xxh3_64_hexdigest(envelope.manifest) != envelope.checksum:
            raise damaged(path, "it does not have its checksum")
        manifest = msgspec.json.decode(envelope.manifest, type=VersionManifest)
    except (ValueError, RecursionError) as error:
        raise damaged(path, str(error)) from None
    if manifest.version != version:
        raise damaged(path, f"it is that of version {manifest.version}")
    if not _is_sound(manifest):
        raise damaged(path, "it contradicts itself, or names a file outside its folder")
    return manifest


def _is_sound(manifest: VersionManifest) -> bool:
    names = [file.name for file in manifest.files] + [delta.name for delta in manifest.deltas]
    is_whole = manifest.whole == manifest.version
    return (
        all(map(is_inside, names))
        and manifest.whole <= manifest.version
        and is_whole == bool(manifest.files)
        and all(file.head_bytes <= file.size for file in manifest.files)
    )


def damaged(path: str, reason: str) -> UnsoundStore:
    return UnsoundStore(
        f"{path} is damaged: {reason}. Restore it, or use a version before it, or from the next whole one on."
    )


def wrong_size(path: str, size: int, written: int) -> UnsoundStore:
    return damaged(path, f"it has {size:,} bytes, and was written with {written:,}")
