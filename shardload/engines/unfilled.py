"""Finding the parameters, and the experts within them, that an engine's loader never wrote."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from itertools import accumulate

import torch

from shardload.allow import refuse
from shardload.deferred.queue import has_plain_memory, plain_torch
from shardload.deferred.writes import addresses_of
from shardload.engines.storages import storage_bytes
from shardload.errors import LayoutError, listing

# Other parameters have defaults, as the scales of activations do, or are computed after the load.
_VALUES = ("weight", "weight_packed", ".bias", "correction_bias")
_SCALES = ("weight_scale", "weight_scale_inv", "scales")
_FIRST_BYTES = 64


class FillCheck:
    """Make it before a load. A parameter is filled if the lazy block saw a copy into it, or else if it has changed."""

    def __init__(self, model: torch.nn.Module, is_quantized: bool) -> None:
        """Unless the checkpoint `is_quantized`, any scales are the engine's to compute."""
        self._model, self._before = model, {}
        with plain_torch():
            for name, parameter in model.named_parameters():
                is_stored = name.endswith(_VALUES) or (is_quantized and parameter.ndim > 1 and name.endswith(_SCALES))
                if is_stored and parameter.numel() and not parameter.is_meta and has_plain_memory(parameter):
                    self._before[name] = parameter.data_ptr(), _first_bytes(parameter)

    def unfilled(self, written: Iterable[tuple[int, int]]) -> dict[str, list[int]]:
        """Return each such parameter's name, and its unfilled slots if it holds experts of which others are filled."""
        spans = _Spans(written)
        found: dict[str, list[int]] = {}
        for name, parameter in self._model.named_parameters():
            address, first_bytes = self._before.get(name, (None, None))
            if first_bytes is None or parameter.data_ptr() != address:
                continue
            if not spans.meet(*addresses_of(parameter)):
                if _first_bytes(parameter).equal(first_bytes):
                    found[name] = []
            elif parameter.ndim == 3 and "expert" in name and (slots := _empty_slots(parameter, spans)):
                found[name] = slots
        return found


def refuse_unfilled(unfilled: Mapping[str, list[int]], engine: str, model: object, source: str, advice: str) -> None:
    if unfilled:
        names = [f"{name}[{listing(slots, 3)}]" if slots else name for name, slots in unfilled.items()]
        message = (
            f"{engine} found no values for {listing(names, 3)} in {source}. The checkpoint lacks them, or stores them "
            f"in a way that {type(model).__name__} does not read. {advice}"
        )
        refuse("unfilled_parameters", LayoutError(message))


class _Spans:
    """Ranges of addresses, which may overlap."""

    def __init__(self, spans: Iterable[tuple[int, int]]) -> None:
        ordered = sorted(spans)
        self._starts = [start for start, _ in ordered]
        self._furthest = [0, *accumulate((stop for _, stop in ordered), max)]

    def meet(self, start: int, stop: int) -> bool:
        return self._furthest[bisect_right(self._starts, stop - 1)] > start


def _empty_slots(stack: torch.Tensor, spans: _Spans) -> list[int]:
    step = stack.stride(0) * stack.element_size()
    starts = (stack.data_ptr() + slot * step for slot in range(len(stack)))
    return [slot for slot, start in enumerate(starts) if not spans.meet(start, start + step)]


def _first_bytes(parameter: torch.Tensor) -> torch.Tensor:
    start = int(parameter.storage_offset()) * parameter.element_size()
    return storage_bytes(parameter)[start : start + min(_FIRST_BYTES, parameter.nbytes)].clone()
