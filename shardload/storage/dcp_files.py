"""Reading a tensor of a torch.distributed.checkpoint folder as one file of its row-major bytes."""

import hashlib
import io
import json
import math
import struct
import zipfile
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import torch

from shardload.boxes import Shape, as_region, ceil_div, shape_of, volume
from shardload.errors import CheckpointError
from shardload.storage.dcp_metadata import Chunk, ChunkedTensor, ChunkForm
from shardload.storage.directories import sha256_of
from shardload.storage.fetching import Fetcher
from shardload.storage.files import File
from shardload.storage.header import StoredTensor, read_headers
from shardload.storage.header_parser import parse_header
from shardload.storage.memory import ScatteredFile, TensorFile

_ZIP_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the member's name and extra field


class ChunkedFile(File):
    visible = True

    def __init__(self, name: str, tensor: ChunkedTensor, data: "DataFiles") -> None:
        file_names = sorted({chunk.file for chunk in tensor.chunks})
        self._files = [data.files[file_name] for file_name in file_names]
        size = math.prod(tensor.shape) * tensor.dtype.itemsize
        version = _digest(file.version for file in self._files)
        super().__init__(name, self._files[0].path if self._files else name, size, version)
        self._itemsize = tensor.dtype.itemsize
        self._row_bytes = math.prod(tensor.shape[1:]) * self._itemsize
        self._chunks = []
        for chunk in tensor.chunks:
            saved = data.values(chunk, tensor.dtype)
            self._chunks.append(ScatteredFile(name, tensor.shape, tensor.dtype, as_region(chunk.box), saved))

    @property
    def distant(self) -> bool:
        return any(file.distant for file in self._files)

    def stamp(self) -> str:
        return _digest(file.stamp() for file in self._files)

    def read_into(self, requests: Iterable[tuple[int, memoryview]]) -> None:
        for offset, buffer in requests:
            skipped = offset % self._itemsize
            if skipped or len(buffer) % self._itemsize:
                wider = memoryview(bytearray(ceil_div(skipped + len(buffer), self._itemsize) * self._itemsize))
                self._read(offset - skipped, wider)
                buffer[:] = wider[skipped : skipped + len(buffer)]
            else:
                self._read(offset, buffer)

    def _read(self, offset: int, buffer: memoryview) -> None:
        for chunk in self._chunks:
            rows = chunk.region[0][0] if chunk.shape else range(1)
            start = max(offset, rows.start * self._row_bytes)
            part = buffer[start - offset : max(0, rows.stop * self._row_bytes - offset)]
            if len(part) and chunk.local.size == len(rows) * self._row_bytes:
                chunk.local.read_into([(start - rows.start * self._row_bytes, part)])
            elif len(part):
                first, stop = self._bytes_before(chunk, start), self._bytes_before(chunk, start + len(part))
                data = memoryview(bytearray(stop - first))
                chunk.local.read_into([(first, data)])
                chunk.scatter(chunk.region, data, start, part)

    def _bytes_before(self, chunk: ScatteredFile, offset: int) -> int:
        return chunk.local.size if offset == self.size else chunk.bytes_before(chunk.region, offset)


class DataFiles:
    """The .distcp files of a folder."""

    def __init__(self, files: Mapping[str, File]) -> None:
        self.files = files
        self._headers: dict[tuple[str, int], tuple[Mapping[str, StoredTensor], dict[str, Shape]]] = {}

    def values(self, chunk: Chunk, dtype: torch.dtype) -> File:
        """Return a chunk as a file of its row-major bytes."""
        file = self.files[chunk.file]
        if not 0 <= chunk.offset <= file.size - chunk.length or chunk.length < volume(chunk.box) * dtype.itemsize:
            raise CheckpointError(
                f"{file.path} has {file.size} bytes, too few for its .metadata. Copy the folder again."
            )
        if chunk.form is ChunkForm.TORCH_SAVE:
            return _Saved(file, chunk, dtype)
        start = self._start_in_safetensors(chunk, dtype) if chunk.form is ChunkForm.SAFETENSORS else 0
        return _ByteRange(file, chunk.offset + start, chunk.length)

    def are_equal(self, first: Chunk, second: Chunk, dtype: torch.dtype) -> bool:
        """Return whether two chunks have the same values. Equal checksums in their archives save reading them."""
        one, other = self.values(first, dtype), self.values(second, dtype)
        if isinstance(one, _Saved) and isinstance(other, _Saved) and one.crc() == other.crc() != 0:
            return True
        return sha256_of(one) == sha256_of(other)

    def _start_in_safetensors(self, chunk: Chunk, dtype: torch.dtype) -> int:
        file, place = self.files[chunk.file], (chunk.file, chunk.offset)
        if place not in self._headers:
            self._headers[place] = _read_header(_ByteRange(file, chunk.offset, file.size - chunk.offset))
        tensors, corners = self._headers[place]
        stored, corner = tensors.get(chunk.key), tuple(run.start for run in chunk.box)
        is_alike = stored is not None and (stored.dtype, stored.shape) == (dtype, shape_of(chunk.box))
        if stored is None or not is_alike or corners.get(chunk.key) != corner:
            raise CheckpointError(
                f"{file.path} lacks the part of {chunk.key} at {corner}. The files may be from different saves. Or a "
                "rank held several parts, and `serialization_format=SAFETENSORS` kept only one: save without it."
            )
        return stored.offset


def _read_header(file: File) -> tuple[Mapping[str, StoredTensor], dict[str, Shape]]:
    """Return the tensors of a safetensors file that torch wrote, and where each starts in its whole tensor."""
    (header,) = read_headers([file])
    tensors = parse_header(file, header)
    try:
        described = json.loads(json.loads(header)["__metadata__"]["DCP_SHARDING_INFO"])
        return tensors, {key: tuple(entry["saved_offsets"]) for key, entry in described.items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise CheckpointError(f"{file.path} does not say which parts of tensors it holds. Save it again.") from None


class _ByteRange(File):
    def __init__(self, file: File, start: int, size: int) -> None:
        super().__init__(file.name, file.path, size)
        self._file, self._start = file, start

    def read_into(self, requests: Iterable[tuple[int, memoryview]]) -> None:
        with Fetcher() as fetcher:
            fetcher.read([(self._file, self._start + offset, buffer) for offset, buffer in requests])


class _Saved(File):
    """The values of one chunk. `torch.save` makes a zip archive, in which they lie uncompressed."""

    def __init__(self, file: File, chunk: Chunk, dtype: torch.dtype) -> None:
        self._file, self._chunk, self._shape, self._dtype = file, chunk, shape_of(chunk.box), dtype
        super().__init__(file.name, file.path, math.prod(self._shape) * dtype.itemsize)

    def crc(self) -> int:
        """Return the checksum that the archive has for the values, or 0 if it has none."""
        try:
            return self._member().CRC
        except (zipfile.BadZipFile, ValueError):
            return 0

    def read_into(self, requests: Iterable[tuple[int, memoryview]]) -> None:
        if self._start is None:
            return TensorFile(self.name, self._load("cpu")).read_into(requests)
        return _ByteRange(self._file, self._start, self.size).read_into(requests)

    @cached_property
    def _start(self) -> int | None:
        """Where its values start in the file, or None if they are not row-major."""
        tensor, stream = self._load("meta"), _ChunkStream(self._file, self._chunk)
        member = self._member()
        if (
            not tensor.is_contiguous()
            or tensor.storage_offset()
            or member.compress_size < self.size
            or member.compress_type
        ):
            return None
        stream.seek(member.header_offset)
        lengths: tuple[int, ...] = _ZIP_HEADER.unpack(stream.read(_ZIP_HEADER.size))
        return self._chunk.offset + member.header_offset + _ZIP_HEADER.size + sum(lengths)

    def _member(self) -> zipfile.ZipInfo:
        with zipfile.ZipFile(_ChunkStream(self._file, self._chunk)) as archive:
            (member,) = (member for member in archive.infolist() if "/data/" in member.filename)
        return member

    def _load(self, device: str) -> torch.Tensor:
        problem = f"{self.path} has no {self._shape} tensor at byte {self._chunk.offset}, as its .metadata says"
        try:
            tensor = torch.load(_ChunkStream(self._file, self._chunk), device, weights_only=True)  # type: ignore[arg-type]
        except CheckpointError:
            raise
        except Exception as error:
            raise CheckpointError(f"{problem} ({type(error).__name__}). Copy the folder again.") from None
        if type(tensor) is not torch.Tensor or (tensor.shape, tensor.dtype) != (self._shape, self._dtype):
            raise CheckpointError(f"{problem}. The files may be from different saves.")
        return tensor


class _ChunkStream(io.RawIOBase):
    def __init__(self, file: File, chunk: Chunk) -> None:
        self._file, self._chunk, self._at = file, chunk, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(0, offset + (0, self._at, self._chunk.length)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        part = memoryview(buffer).cast("B")[: max(0, self._chunk.length - self._at)]
        with Fetcher() as fetcher:
            fetcher.read([(self._file, self._chunk.offset + self._at, part)])
        self._at += len(part)
        return len(part)


def _digest(texts: Iterable[str]) -> str:
    return hashlib.blake2b(" ".join(texts).encode(), digest_size=12).hexdigest()
