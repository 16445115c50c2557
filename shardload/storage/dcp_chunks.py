"""Finding the values of each chunk within the data files of a torch.distributed.checkpoint folder."""

import io
import json
import struct
import threading
import zipfile
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from shardload.boxes import Shape, shape_of, volume
from shardload.errors import CheckpointError
from shardload.storage.dcp_metadata import Chunk, ChunkForm
from shardload.storage.directories import sha256_of
from shardload.storage.fetching import Fetcher, read_ranges
from shardload.storage.files import File
from shardload.storage.header import StoredTensor, read_headers
from shardload.storage.header_parser import parse_header
from shardload.storage.memory import TensorFile

_ZIP_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the member's name and extra field
_LONGEST_PREAMBLE = 4096
_assembling = threading.Lock()


class DataFiles:
    """The .distcp files of a folder."""

    def __init__(self, files: Mapping[str, File]) -> None:
        self.files = files
        self._headers: dict[tuple[str, int], tuple[Mapping[str, StoredTensor], dict[str, Shape]]] = {}
        self._starts: dict[tuple[str, int], int | None] = {}
        """Where the values start in each archive that has been looked at, if they are row-major."""
        self._preambles: dict[tuple[Shape, torch.dtype, int], bytes] = {}
        """What comes before the values in an archive of each shape, dtype and length."""
        self._recent: dict[object, np.ndarray] = {}

    def check_fits(self, chunk: Chunk, dtype: torch.dtype) -> None:
        file = self.files[chunk.file]
        if not 0 <= chunk.offset <= file.size - chunk.length or chunk.length < volume(chunk.box) * dtype.itemsize:
            raise CheckpointError(
                f"{file.path} has {file.size} bytes, too few for its .metadata. Copy the folder again."
            )
        if chunk.form is ChunkForm.SAFETENSORS:
            self._start_in_safetensors(chunk, dtype)

    def bytes_of(self, chunk: Chunk) -> File:
        """Return a pickled object as a file."""
        self.check_fits(chunk, torch.uint8)
        return _ByteRange(self.files[chunk.file], chunk.offset, chunk.length)

    def values(self, chunk: Chunk, dtype: torch.dtype) -> tuple[File, int]:
        """Return a file that has a chunk's row-major bytes, and where they start."""
        file = self.files[chunk.file]
        if chunk.form is not ChunkForm.TORCH_SAVE:
            header_bytes = self._start_in_safetensors(chunk, dtype) if chunk.form is ChunkForm.SAFETENSORS else 0
            return file, chunk.offset + header_bytes
        if (chunk.file, chunk.offset) not in self._starts:
            self._starts[chunk.file, chunk.offset] = self._start_in_archive(chunk, dtype)
        if (start := self._starts[chunk.file, chunk.offset]) is None:
            return TensorFile(file.name, _Archive(file, chunk, dtype).load("cpu")), 0
        return file, chunk.offset + start

    def recent(self, key: object, assemble: Callable[[], np.ndarray]) -> np.ndarray:
        """Return a matrix that was assembled lately, or assemble it. Threads that want the same one wait for it."""
        with _assembling:
            if key not in self._recent:
                self._recent = dict(list(self._recent.items())[-1:])
                self._recent[key] = assemble()
            return self._recent[key]

    def are_equal(self, first: Chunk, second: Chunk, dtype: torch.dtype) -> bool:
        """Return whether two chunks have the same values. Equal checksums in their archives save reading them."""
        pair, checksums = (first, second), set()
        for chunk in pair:
            self.check_fits(chunk, dtype)
            is_archive = chunk.form is ChunkForm.TORCH_SAVE
            checksums.add(_Archive(self.files[chunk.file], chunk, dtype).crc() if is_archive else 0)
        if len(checksums) == 1 and all(checksums):
            return True
        files = (
            _ByteRange(*self.values(chunk, dtype), volume(chunk.box) * dtype.itemsize) for chunk in (first, second)
        )
        return len(set(map(sha256_of, files))) == 1

    def _start_in_archive(self, chunk: Chunk, dtype: torch.dtype) -> int | None:
        """Parsing an archive takes a millisecond. One with the preamble of a parsed one has the same layout."""
        file, form = self.files[chunk.file], (shape_of(chunk.box), dtype, chunk.length)
        known = self._preambles.get(form)
        if known is not None and read_ranges([(file, chunk.offset, len(known))]) == [known]:
            return len(known)
        start = _Archive(file, chunk, dtype).start()
        if start is not None and start <= _LONGEST_PREAMBLE:
            (self._preambles[form],) = read_ranges([(file, chunk.offset, start)])
        return start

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


class _Archive:
    """One chunk as `torch.save` wrote it: a zip archive, in which its values lie uncompressed."""

    def __init__(self, file: File, chunk: Chunk, dtype: torch.dtype) -> None:
        self._file, self._chunk, self._shape, self._dtype = file, chunk, shape_of(chunk.box), dtype

    def crc(self) -> int:
        """Return the checksum that the archive has for the values, or 0 if it has none."""
        try:
            return self._member().CRC
        except (zipfile.BadZipFile, ValueError):
            return 0

    def start(self) -> int | None:
        """Return where its values start, or None if they are not row-major."""
        tensor, stream = self.load("meta"), _ChunkStream(self._file, self._chunk)
        member, skipped = self._member(), int(tensor.storage_offset()) * tensor.itemsize
        if not tensor.is_contiguous() or member.compress_size < skipped + tensor.nbytes or member.compress_type:
            return None
        stream.seek(member.header_offset)
        lengths: tuple[int, ...] = _ZIP_HEADER.unpack(stream.read(_ZIP_HEADER.size))
        return member.header_offset + _ZIP_HEADER.size + sum(lengths) + skipped

    def _member(self) -> zipfile.ZipInfo:
        with zipfile.ZipFile(_ChunkStream(self._file, self._chunk)) as archive:
            (member,) = (member for member in archive.infolist() if "/data/" in member.filename)
        return member

    def load(self, device: str) -> torch.Tensor:
        problem = f"{self._file.path} has no {self._shape} tensor at byte {self._chunk.offset}, as its .metadata says"
        try:
            tensor: torch.Tensor = torch.load(_ChunkStream(self._file, self._chunk), device, weights_only=True)  # type: ignore[arg-type]
        except CheckpointError:
            raise
        except Exception as error:
            raise CheckpointError(f"{problem} ({type(error).__name__}). Copy the folder again.") from None
        is_plain = type(tensor) is torch.Tensor and tensor.dtype == self._dtype
        # Megatron may leave out the axes for layers and experts.
        if not is_plain or (1,) * (len(self._shape) - tensor.ndim) + tensor.shape != self._shape:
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
