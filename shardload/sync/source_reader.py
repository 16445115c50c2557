"""Reading the current values of what this rank holds of the source, from its memory or from files."""

from collections.abc import Mapping
from functools import partial

import torch

from shardload.boxes import Box, Region, as_region, as_slices, located, whole
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.tensors import LiveCheckpoint
from shardload.checkpoint.weight import Weight
from shardload.core.compile import Copy, compile_copies
from shardload.core.lazy import lazy
from shardload.core.run import Runner
from shardload.errors import CheckpointError
from shardload.formats.encoding import WHOLE
from shardload.kernels.rounding import extremes, runs_in_c
from shardload.ranks.dtensors import local_region, local_tensor
from shardload.sync.actions import Action


class SourceReader:
    """A weight is a plain tensor in memory, or is computed by merging adapters, or is read as a load would read it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._live = checkpoint if isinstance(checkpoint, LiveCheckpoint) else None
        self._computed = self._live.computed if self._live else {}
        current = self.current_tensors()
        self.tensors = {name: local_tensor(tensor) for name, tensor in current.items() if name in checkpoint.files}
        """This rank's part of each tensor that it has in memory."""
        self._regions: dict[str, Region] = {}
        """What this rank holds of each plain or computed weight."""
        for weight in checkpoint.weights.values():
            if weight.name in self.tensors and not weight.encoding.quantized:
                self._regions[weight.name] = local_region(weight.name, current[weight.name])
        for name, computed in self._computed.items():
            self._regions[name] = computed.region
        self.bytes_read = 0
        """The bytes that one run reads from files."""

    def current_tensors(self) -> Mapping[str, torch.Tensor]:
        """Return the tensors that the trainer has under the source's names now."""
        return self._live.current() if self._live else {}

    def gather_adapters(self) -> None:
        if self._live:
            self._live.gather_adapters()

    def held_region(self, weight: Weight) -> Region | None:
        """Return what this rank can read of a weight, if anything."""
        if weight.name in self._regions:
            return self._regions[weight.name]
        is_visible = all(part.file.visible for part in weight.parts.values())
        return whole(weight.shape) if is_visible else None

    def view(self, weight: Weight, box: Box) -> torch.Tensor | None:
        """Return the source's own memory for a box, or None if its values have to be read, decoded or merged."""
        is_plain = weight.name in self._regions and weight.name not in self._computed
        return self._plain_view(weight, box) if is_plain else None

    def read_action(self, dst: torch.Tensor, weight: Weight, box: Box, staging_bytes: int) -> Action:
        """Return an action that puts a box's current values into `dst`."""
        if weight.name not in self._regions:
            return self.copy_action(Copy(dst, lazy(weight, as_region(box))), staging_bytes)
        if computed := self._computed.get(weight.name):
            local_box = located(box, computed.region)
            return lambda: cast_into(dst, computed.values(local_box), weight.name)
        return partial(cast_into, dst, self._plain_view(weight, box), weight.name)

    def copy_action(self, copy: Copy, staging_bytes: int) -> Action:
        """Return an action that runs a copy from the source, as a load would."""
        program = compile_copies([copy], staging_bytes)
        if not self.tensors:
            self.bytes_read += program.bytes_read
        return Runner(program).run

    def check_finite(self, weight: Weight) -> None:
        """Check what this rank has in memory of a weight. A file's values are checked only as they are quantized."""
        tensors = []
        if weight.name in self._regions and weight.name in self.tensors:
            tensors.append(self.tensors[weight.name])
        if weight.name in self._computed:
            for factors in self._computed[weight.name].factors:
                tensors += factors.left, factors.right
        for tensor in tensors:
            if tensor.numel() and not _is_finite(tensor):
                raise not_finite(weight.name)

    def _plain_view(self, weight: Weight, box: Box) -> torch.Tensor:
        local_box = located(box, self._regions[weight.name])
        return self.tensors[weight.name][as_slices(local_box)]


def cast_into(dst: torch.Tensor, values: torch.Tensor, name: str) -> None:
    """Copy values of the weight `name` into `dst`, and raise if one overflows float16."""
    dst.copy_(values)
    may_overflow = dst.dtype == torch.float16 and values.dtype != torch.float16
    if may_overflow and (dst.isinf() & values.to(dst.device).isfinite()).any():
        raise CheckpointError(
            f"{name} has a finite value that overflows float16, whose largest is 65504. Serve it in bfloat16."
        )


def not_finite(name: str) -> CheckpointError:
    return CheckpointError(f"{name} has a NaN or an infinity, so it cannot be quantized. Fix the source.")


def _is_finite(tensor: torch.Tensor) -> bool:
    if runs_in_c(tensor) and tensor.dtype in (torch.bfloat16, torch.float32) and tensor.is_contiguous():
        low, high = extremes(tensor.view(-1, tensor.shape[-1]), (WHOLE, WHOLE))
    else:
        low, high = tensor.aminmax()
    return bool(low.isfinite() and high.isfinite())
