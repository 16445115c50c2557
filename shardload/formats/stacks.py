"""Experts that are quantized one by one, and whose parts are then each stacked along a first axis."""

from collections.abc import Callable

from msgspec.structs import replace

from shardload.formats.encoding import ROWS, WHOLE, Encoding, Parts
from shardload.storage.header import TensorInfo


def stackable(describe: Callable[[Parts], Encoding], name: str, parts: Parts) -> Encoding:
    """Return the encoding of a matrix or of a stack, from a function that describes only a matrix."""
    codes = parts.get("weight_packed") or parts.get("weight")
    if codes is None or len(codes.shape) != 3:
        return describe(parts)
    count, rows, _ = codes.shape
    own = {part: each.shape[1:] for part, each in parts.items() if each.shape[:1] == (count,)}
    # Gate and up were quantized apart, so each may have a scale for all of itself.
    is_fused = "gate_up" in name and rows > 2 and rows % 2 == 0
    halved = {part for part, shape in own.items() if is_fused and shape == (2,)}
    shapes = own | dict.fromkeys(halved, (1,))
    one = describe({x: TensorInfo(each.name, each.dtype, shapes.get(x, each.shape)) for x, each in parts.items()})
    halved &= {each.part for each in one.fields if each.cell == (WHOLE, WHOLE)}
    if not all(each.part in own and each.packed_axis != ROWS for each in one.fields):
        halved = set()
    fields = tuple(
        replace(each, axes="er" if each.part in halved else f"e{each.axes}") if each.part in own else each
        for each in one.fields
    )
    return replace(one, fields=fields, chunk_rows=rows // 2 if halved else 0)
