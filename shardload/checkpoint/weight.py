"""One weight of a checkpoint."""

from typing import Literal

from shardload.core.quantized import QuantizedTensor
from shardload.families.names import WeightRole
from shardload.formats.encoding import WHOLE

ShapeSource = Literal["header", "stored", "derived"]


class Weight(QuantizedTensor, frozen=True, gc=False):
    """One weight of the model, however many tensors it is stored as."""

    role: WeightRole
    shape_source: ShapeSource = "header"
    authority: int | None = None
    """The rank that read the stored `weight_shape`, if a group opened the checkpoint."""
    signature: int = 0
    """Equal for a checkpoint's weights that differ only in their layer and expert, so that they are planned once."""

    @property
    def format(self) -> str:
        return self.encoding.label

    @property
    def stored_bytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    def group_size(self, axis: int) -> int:
        """Return how many elements along an axis share a scale. It is 1 unless there are groups or blocks."""
        if not self.encoding.quantized:
            return 1
        axis_from_end = axis % len(self.shape) - len(self.shape)
        size = self.encoding.cell[axis_from_end]
        return 1 if size == WHOLE else size

    def __repr__(self) -> str:
        return f"Weight({self.name!r}, shape={self.shape}, format={self.format!r})"
