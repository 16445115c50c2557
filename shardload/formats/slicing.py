"""Which slices of a weight its own format can hold, where that takes more than whole groups."""

from msgspec.structs import replace

from shardload.boxes import Region, Shape, in_chunks, joined, region_shape, whole
from shardload.formats.encoding import COLUMNS, ROWS, WHOLE, Encoding, densely_packed


def is_indivisible(encoding: Encoding, shape: Shape) -> bool:
    """Return whether scales are shared across rows in a way that no slice can restate."""
    return encoding.flat is not None and bool(encoding.flat.nested_blocks or shape[-1] % encoding.cell[COLUMNS])


def why_not_sliceable(encoding: Encoding, shape: Shape, region: Region) -> str | None:
    if is_indivisible(encoding, shape) and all(region_shape(region)) and tuple(map(joined, region)) != whole(shape):
        return "its blocks of scales run across its rows"
    lengths = _chunk_lengths(encoding, region)
    if encoding.chunk_rows and encoding.cell[ROWS] not in (1, WHOLE) and lengths - {encoding.chunk_rows}:
        return f"its blocks restart every {encoding.chunk_rows} rows, and the cut is not between two such chunks"
    return "its gate and up would differ in size" if len(lengths) > 1 else None


def sliced(encoding: Encoding, region: Region, cell: tuple[int, int] | None = None) -> Encoding:
    """Return the encoding of a region that can stay packed, with the block shape `cell` if that is given."""
    encoding = densely_packed(encoding, cell)
    lengths = _chunk_lengths(encoding, region)
    return replace(encoding, chunk_rows=max(lengths)) if lengths else encoding


def _chunk_lengths(encoding: Encoding, region: Region) -> set[int]:
    if not encoding.chunk_rows:
        return set()
    runs = joined(region[-2])
    return {len(own) for run in runs for _, _, own in in_chunks(run, encoding.chunk_rows)}
