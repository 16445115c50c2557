"""What calibration gave a reference, and no export or sync changes: its order of groups, and its smoothing."""

from collections.abc import Iterator, Sequence

import torch

from shardload.core.quantized import QuantizedTensor
from shardload.core.tiles import batches
from shardload.errors import CheckpointError, LayoutError
from shardload.formats.encoding import COLUMNS, Encoding, Field, Role
from shardload.quantize.axes import with_row_groups
from shardload.storage.fetching import read_ranges
from shardload.storage.header import StoredTensor

CALIBRATED_ROLES = (Role.GROUP_INDEX, Role.CHANNEL_SCALE)
Calibration = tuple[tuple[str, bytes], ...]
"""The stored bytes of a weight's group index and channel scales, by part."""
_BATCH_WEIGHTS = 256


def calibrated_fields(weight: QuantizedTensor) -> list[Field]:
    return [field for field in weight.encoding.fields if field.role in CALIBRATED_ROLES]


def sent_fields(encoding: Encoding) -> list[Field]:
    """Return the fields that depend on the values. Only those are quantized and sent."""
    return [field for field in encoding.fields if field.role not in CALIBRATED_ROLES]


def read_calibrations(weights: Sequence[QuantizedTensor]) -> Iterator[Calibration]:
    """Read each weight's calibrated parts. A group index that only counts the groups is left out."""
    for batch in batches(weights, lambda _: 1, _BATCH_WEIGHTS):
        parts = [_stored_part(weight, field) for weight in batch for field in calibrated_fields(weight)]
        contents = iter(read_ranges([(part.file, part.offset, part.nbytes) for part in parts]) if parts else ())
        for weight in batch:
            read = [(field, next(contents)) for field in calibrated_fields(weight)]
            yield tuple([(field.part, data) for field, data in read if _changes_values(weight, field, data)])


def _stored_part(weight: QuantizedTensor, field: Field) -> StoredTensor:
    stored = weight.parts[field.part]
    if not isinstance(stored, StoredTensor):
        raise LayoutError(
            f"Quantizing {weight.name} needs all of its {field.part}, which a snapshot does not have. Load the "
            "destination from the checkpoint itself."
        )
    return stored


def _changes_values(weight: QuantizedTensor, field: Field, data: bytes) -> bool:
    if field.role is not Role.GROUP_INDEX:
        return True
    indices = torch.frombuffer(bytearray(data), dtype=field.dtype).view(-1, weight.parts[field.part].shape[-1])
    size = with_row_groups(weight.encoding).fields[1].cell[COLUMNS]
    ordinary = torch.arange(indices.shape[1], device="cpu").int() // size
    for index in indices:
        if index.min() != -1 and not torch.equal(index.sort().values, ordinary):
            raise CheckpointError(
                f"The g_idx of {weight.name} does not give each group its {size} columns. Its checkpoint is damaged; "
                "download it again."
            )
    return weight.encoding.shuffled or not bool((indices.diff() >= 0).all())
