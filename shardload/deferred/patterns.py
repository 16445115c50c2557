"""What an engine does with one kind of expert tensor, worked out from a few experts so that it can be done for all."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import torch

from shardload.deferred.views import StridedView

ELSEWHERE = -1
"""The slot of an expert that another rank holds."""


@dataclass
class Trace:
    """What an engine did while it had one tensor."""

    copies: list[tuple[torch.Tensor, StridedView]] = field(default_factory=list)
    """The destination of each copy that was queued from the tensor, and the view, counted from the tensor's start."""
    did_more: bool = False
    """It also wrote to a tensor in another way, or needed some values."""

    @property
    def did_nothing(self) -> bool:
        return not (self.copies or self.did_more)


class Pattern:
    """Copying one view of an expert's tensor to one place in the expert's slot of a parameter."""

    def __init__(self, view: StridedView, places: torch.Tensor) -> None:
        self.view = view
        """It counts from the start of the expert's tensor."""
        self.places = places
        """The place in each slot, along the first axis."""
        self.form = view, places.shape, places.stride(), places.storage_offset()
        """It is equal for the patterns of like parameters."""
        self.slot_count = len(places)
        self.slot_bytes = places.nbytes // self.slot_count

    @classmethod
    def of(cls, traces: Mapping[int, Trace], parameter: torch.Tensor) -> Self | None:
        """Return the one pattern that explains the traces of some slots, or None."""
        with torch._C.DisableTorchFunction():  # or looking at a destination would wait for its copy
            found = {_copy_in_slot(trace, parameter, slot) for slot, trace in traces.items()}
            if len(found) > 1 or (copy := found.pop()) is None:
                return None
            view, place = copy
            shape, strides = (len(parameter), *place.shape), (parameter.stride(0), *place.strides)
            return cls(view, parameter.data.as_strided(shape, strides, parameter.storage_offset() + place.offset))


def _copy_in_slot(trace: Trace, parameter: torch.Tensor, slot: int) -> tuple[StridedView, StridedView] | None:
    """Return the view that was copied and its place in the slot, if the engine did nothing else."""
    if trace.did_more or len(trace.copies) != 1:
        return None
    ((dst, view),) = trace.copies
    if dst.untyped_storage().data_ptr() != parameter.untyped_storage().data_ptr() or dst.dtype != parameter.dtype:
        return None
    offset = int(dst.storage_offset() - parameter.storage_offset()) - slot * parameter.stride(0)
    place = StridedView(dst.dtype, offset, tuple(dst.shape), dst.stride())
    return (view, place) if 0 <= offset <= parameter.stride(0) - place.span else None
