"""A weight as the tensors that store it."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import msgspec
import torch

from shardload.boxes import Shape
from shardload.errors import CheckpointError
from shardload.formats.encoding import GRID_ROLES, Encoding, stored_shape, unquantized
from shardload.formats.quant_state import read_state
from shardload.storage.header import StoredTensor
from shardload.storage.memory import TensorFile


class QuantizedTensor(msgspec.Struct, frozen=True, gc=False):
    """A source or a destination of copies. An unquantized tensor is one too, with the single part "weight"."""

    name: str
    shape: Shape
    """The true, dense shape."""
    encoding: Encoding
    parts: dict[str, Any]
    """By suffix. A source has StoredTensors. A destination has tensors, or TensorInfos until they are allocated."""

    @property
    def codes(self) -> Any:
        return self.parts[self.encoding.codes.part]

    @property
    def scale_offset(self) -> float:
        """What is added to each scale that is quantized itself. It differs by weight, so no encoding has it."""
        flat = self.encoding.flat
        return read_state(self.parts[flat.state_part]).nested_offset if flat and flat.nested_blocks else 0.0


def unchanged(stored: StoredTensor) -> QuantizedTensor:
    """Return a source that gives a stored tensor as it is, even if it is one part of a quantized weight."""
    return QuantizedTensor(stored.name, stored.shape, unquantized(stored.dtype), {"weight": stored})


def in_memory(name: str, shape: Shape, encoding: Encoding, parts: Mapping[str, torch.Tensor]) -> QuantizedTensor:
    """Return a source whose parts are tensors."""
    stored = {}
    for part, tensor in parts.items():
        file = TensorFile(f"{name} {part}", tensor)
        stored[part] = StoredTensor(part, tensor.dtype, tuple(tensor.shape), file, 0, tensor.nbytes)
    return QuantizedTensor(name, shape, encoding, stored)


@lru_cache(maxsize=1024)
def slice_shapes(encoding: Encoding, shape: Shape, whole: Shape) -> dict[str, Shape]:
    """Return each field's stored shape, for a slice of this `shape` from a weight whose shape is `whole`.

    Shuffled groups are scattered along their axis, so a slice keeps the scales and zero points of all of them.
    """
    sizes = encoding.oriented(shape)
    grid = list(sizes)
    if encoding.shuffled and (axis := encoding.indexed_axis) is not None:
        grid[axis - 2] = encoding.oriented(whole)[axis - 2]
    return {
        field.part: stored_shape(encoding, field, tuple(grid) if field.role in GRID_ROLES else sizes)
        for field in encoding.fields
    }


def bad_group_index(weight: QuantizedTensor) -> CheckpointError:
    scales = weight.parts[weight.encoding.fields[1].part]
    return CheckpointError(
        f"The g_idx of {weight.name} names a group that its scales, of shape {scales.shape}, do not have. "
        "The checkpoint is damaged; export or download it again."
    )
