"""A version of a store, read as the manual describes its format, one tile and one version at a time."""

import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import zstandard
from xxhash import xxh3_64_intdigest

from shardload.errors import CheckpointError

_ENTRY = struct.Struct("<QQIIBBB")


class StoredVersion:
    def __init__(self, store: Path, version: int) -> None:
        self._store = store
        self._manifests = list(map(self._manifest, range(self._manifest(version)["whole"], version + 1)))
        whole = self._manifests[0]
        self.folder = self._folder(whole)
        """The last whole version, which is an ordinary checkpoint."""
        self._tile_bytes, self._first_tiles, tile = whole["tile_bytes"], {}, 0
        for path in (self.folder / file["name"] for file in whole["files"] if file["tiles"]):
            for start, stop, name in _spans_in(path):
                self._first_tiles[name] = tile
                tile += -(-(stop - start) // self._tile_bytes)

    def brought_forward(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Return a tensor of `folder` with all changes since."""
        if not tensor.numel():
            return tensor
        tensor = tensor.clone()
        data = tensor.reshape(-1).view(torch.uint8).numpy()
        for number, start in enumerate(range(0, len(data), self._tile_bytes), self._first_tiles[name]):
            tile = data[start : start + self._tile_bytes]
            for manifest in self._manifests:
                path, row = next(self._places_of(manifest, number))
                checksum, offset, size, count, *widths = _ENTRY.unpack(_read(path, row * _ENTRY.size, _ENTRY.size))
                if count and not manifest["files"]:
                    _add_changes(tile, _read(path, offset, size), count, *widths)
            if xxh3_64_intdigest(tile.data) != checksum:
                raise CheckpointError(f"--verify finds that {name} does not have the checksum that {path} gives.")
        return tensor

    def _manifest(self, version: int) -> Any:
        return json.loads((self._store / "versions" / f"{version:08}.json").read_bytes())["manifest"]

    def _folder(self, manifest: Any) -> Path:
        return self._store / "data" / f"{manifest['version']:08}-{manifest['id']}"

    def _places_of(self, manifest: Any, tile: int) -> Iterator[tuple[Path, int]]:
        """Yield the delta file that has a tile's entry, and the number of entries before it."""
        for delta in manifest["deltas"]:
            row = 0
            for first, stop in delta["runs"]:
                if first <= tile < stop:
                    yield self._folder(manifest) / delta["name"], row + tile - first
                row += stop - first


def _read(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def _spans_in(path: Path) -> list[tuple[int, int, str]]:
    header = json.loads(_read(path, 8, int.from_bytes(_read(path, 0, 8), "little")))
    header.pop("__metadata__", None)
    return sorted((*tensor["data_offsets"], name) for name, tensor in header.items())


def _add_changes(
    tile: np.ndarray, frame: bytes, count: int, word_bytes: int, gap_bytes: int, difference_bytes: int
) -> None:
    expanded = zstandard.ZstdDecompressor().decompress(frame, max_output_size=count * (gap_bytes + difference_bytes))
    planes = np.frombuffer(expanded, np.uint8).reshape(-1, count).astype(np.int64)
    gaps, folded = (
        sum(plane << 8 * place for place, plane in enumerate(own)) for own in (planes[:gap_bytes], planes[gap_bytes:])
    )
    differences = np.where(folded % 2, -(folded + 1) // 2, folded // 2)
    words, places = tile.view(f"<u{word_bytes}"), np.cumsum(gaps) + np.arange(count)
    words[places] = (words[places] + differences) % 256**word_bytes
