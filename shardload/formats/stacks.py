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
    expert_shapes = {part: tensor.shape[1:] for part, tensor in parts.items() if tensor.shape[:1] == (count,)}
    # Gate and up were quantized apart, so each may have a scale for all of itself.
    is_fused = "gate_up" in name and rows > 2 and rows % 2 == 0
    halved = {part for part, shape in expert_shapes.items() if is_fused and shape == (2,)}
    shapes = expert_shapes | dict.fromkeys(halved, (1,))
    expert_parts = {
        part: TensorInfo(tensor.name, tensor.dtype, shapes.get(part, tensor.shape)) for part, tensor in parts.items()
    }
    expert = describe(expert_parts)
    halved &= {field.part for field in expert.fields if field.cell == (WHOLE, WHOLE)}
    if not all(field.part in expert_shapes and field.packed_axis != ROWS for field in expert.fields):
        halved = set()
    fields = []
    for field in expert.fields:
        if field.part in halved:
            fields.append(replace(field, axes="er"))
        elif field.part in expert_shapes:
            fields.append(replace(field, axes=f"e{field.axes}"))
        else:
            fields.append(field)
    return replace(expert, fields=tuple(fields), chunk_rows=rows // 2 if halved else 0)
