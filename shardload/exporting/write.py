"""Writing one rank's files of an export."""

import math
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from pathlib import Path

import torch

from shardload.core.loader import Loader
from shardload.errors import CheckpointError
from shardload.formats.encoding import COLUMNS, ROWS, WHOLE
from shardload.quantize.calibration import for_rows, quantizer_for
from shardload.quantize.output import Output
from shardload.quantize.quantize import FixedScales, groups_run_down, quantize
from shardload.quantize.scales import Quantizer
from shardload.quantize.shared_scales import SharedScales
from shardload.quantize.tiles import LoadedTile, Tile, read_tiles, row_multiple
from shardload.storage.header import dtype_name
from shardload.storage.writer import TensorWriter

_CHUNK_ELEMENTS = 1 << 21  # enough to hide Python's cost, and it still stays in cache
QuantizedParts = dict[str, torch.Tensor]


def write_files(
    loader: Loader, folder: Path, files: Mapping[str, list[Output]], search: bool, advance: Callable[[int], None]
) -> dict[str, float]:
    """Write the files, and return each quantized weight's relative error. `advance` is told the elements done."""
    outputs = [output for in_file in files.values() for output in in_file]
    file_of = {output.name: name for name, in_file in files.items() for output in in_file}
    unwritten = dict(files)
    with ExitStack() as stack:
        pool = ThreadPoolExecutor(max(1, loader.threads // torch.get_num_threads()), "shardload-quantizer")
        stack.callback(pool.shutdown, cancel_futures=True)
        rounded = [output for output in outputs if not output.is_carried]
        work = _TileWriter(SharedScales(loader, rounded, search), pool, search)
        tiles = (loaded for batch in read_tiles(loader, outputs) for loaded in batch)
        for name, members in groupby(tiles, lambda loaded: file_of[loaded.tile.output.name]):
            with _writer(folder / name, unwritten.pop(name)) as writer:
                for loaded in members:
                    work.write(loaded, writer)
                    advance(loaded.tile.elements)
    for name, empty in unwritten.items():  # their tensors have no elements
        with _writer(folder / name, empty):
            pass
    return {name: math.sqrt(work.errors[name] / size) if size else 0.0 for name, size in work.sizes.items()}


def _writer(path: Path, outputs: list[Output]) -> TensorWriter:
    return TensorWriter(path, [tensor for output in outputs for tensor in output.tensors()])


class _TileWriter:
    """Quantizes a tile's rows on a pool of threads, and writes them."""

    def __init__(self, shared: SharedScales, pool: ThreadPoolExecutor, search: bool) -> None:
        self._shared, self._pool, self._search = shared, pool, search
        self._held: list[QuantizedParts] = []
        """The parts so far of a matrix that is stored transposed, which can only be written whole."""
        self.errors: dict[str, float] = {}
        self.sizes: dict[str, float] = {}

    def write(self, loaded: LoadedTile, writer: TensorWriter) -> None:
        tile, values, _, carry = loaded
        output = tile.output
        if not output.encoding.quantized:
            if (
                values.is_floating_point()
                and values.numel()
                and not all(bound.isfinite() for bound in values.aminmax())
            ):
                raise tile.not_finite()
            return writer.write(output.name, values, (tile.matrix * tile.rows + tile.top) * math.prod(values.shape[1:]))
        if output.states_shape and (tile.matrix, tile.top) == (0, 0):
            writer.write(output.stored_name("weight_shape"), torch.tensor(output.source.shape, device="cpu"))
        quantizer, multiple = quantizer_for(output, self._search), row_multiple(output)
        height = max(1, _CHUNK_ELEMENTS // values.shape[1] // multiple) * multiple
        tops = range(tile.top, tile.top + len(values), height)
        if carry:
            chunks: Iterable[tuple[int, tuple[QuantizedParts, float, float]]] = [(tile.top, (carry.parts(), 0, 0))]
        else:
            work = partial(_quantized, tile, quantizer, self._shared.given_for(loaded))
            # A GPU works on the caller's stream.
            each_chunk = self._pool.map if len(tops) > 1 and values.is_cpu else map
            chunks = zip(tops, each_chunk(work, values.split(height), tops), strict=True)
        for top, (parts, error, size) in chunks:
            self.errors[output.name] = self.errors.get(output.name, 0) + error
            self.sizes[output.name] = self.sizes.get(output.name, 0) + size
            if groups_run_down(output.encoding):
                self._held.append(parts)
            else:
                _write_parts(writer, tile, top, parts)
        if self._held and tile.top + len(values) == tile.rows:
            pieces = {
                field: self._held[: 1 if field.cell[ROWS] == WHOLE else None] for field in quantizer.encoding.fields
            }
            whole = {}
            for field, held in pieces.items():
                whole[field.part] = torch.cat([piece[field.part] for piece in held]).T
            self._held = []
            _write_parts(writer, tile, 0, whole)
        return None


def _quantized(
    tile: Tile, quantizer: Quantizer, given: FixedScales, values: torch.Tensor, top: int
) -> tuple[QuantizedParts, float, float]:
    parts, error, size = quantize(values, quantizer, for_rows(given, quantizer, top, len(values)))
    if math.isfinite(error + size):
        return parts, error, size
    if not values.isfinite().all():
        raise tile.not_finite()
    raise CheckpointError(
        f"{tile.name} has a value of {values.abs().max():g}, which is too large to quantize with "
        f"{dtype_name(quantizer.scale.dtype)} scales. Fix the source, or leave it out with `ignore`."
    )


def _write_parts(writer: TensorWriter, tile: Tile, top: int, parts: QuantizedParts) -> None:
    """Write the parts of stored rows from `top` on. A part that serves other rows or matrices too is written once."""
    output = tile.output
    chunks, rows, columns = output.encoding.matrices(*output.encoding.oriented(output.source.shape)[-2:])
    for field in output.encoding.fields:
        if (top == 0 or field.cell[ROWS] != WHOLE) and (tile.matrix < chunks or "e" in field.axes):
            first = tile.matrix * field.extent(ROWS, rows) + field.extent(ROWS, top)
            writer.write(output.stored_name(field.part), parts[field.part], first * field.extent(COLUMNS, columns))
