"""Standing in for an engine's function that loads one tensor of one expert, which takes longer than reading it does.

The engine still sees every tensor. Its function runs for the first expert of each kind in each layer, and what it does
is traced. If that is only to copy one box into the expert's slot, the later calls just queue the like. A pattern is
trusted once it has been seen in two slots of one layer.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import torch

from shardload.deferred.block import LazyTensors
from shardload.deferred.patterns import ELSEWHERE, Pattern, Trace


@dataclass
class _LikeCalls:
    """The calls that differ only in their expert."""

    parameter: torch.Tensor
    traces: dict[int, Trace] = field(default_factory=dict)
    result: object = None
    """What each traced call returned."""
    is_learned: bool = False
    pattern: Pattern | None = None
    skips: bool = False
    """The experts are elsewhere, and the engine does nothing for them."""


class Repeater:
    """It serves the layers of one model, during one load."""

    def __init__(self, tensors: LazyTensors) -> None:
        self._tensors = tensors
        self._trusted_forms: set[Hashable] = set()

    def stand_in(self, load: Callable[..., Any], slots: dict[int, int]) -> Callable[..., Any]:
        """Return what replaces one layer's `load`. `slots` are those of the experts that are all loaded alike."""
        known: dict[Hashable, _LikeCalls] = {}

        @wraps(load)
        def repeating(
            param: Any, loaded_weight: Any, weight_name: str, shard_id: str, expert_id: Any, *args: Any, **options: Any
        ) -> Any:
            slot = slots.get(expert_id) if type(expert_id) is int else None
            form = self._tensors._form_of(loaded_weight)
            if slot is None or form is None:
                return load(param, loaded_weight, weight_name, shard_id, expert_id, *args, **options)
            with torch._C.DisableTorchFunction():
                address = param.data_ptr()  # an engine may replace a parameter's data
            kind = id(param), address, weight_name, shard_id, slot == ELSEWHERE, form, args, *options.items()
            calls = known.get(kind) or known.setdefault(kind, _LikeCalls(param))
            if calls.skips or (calls.pattern and loaded_weight.queue_like(calls.pattern, slot)):
                return calls.result
            if calls.is_learned:
                return load(param, loaded_weight, weight_name, shard_id, expert_id, *args, **options)
            with self._tensors._tracing(loaded_weight) as trace:
                result = load(param, loaded_weight, weight_name, shard_id, expert_id, *args, **options)
            self._learn(calls, slot, trace, result)
            return result

        return repeating

    def _learn(self, calls: _LikeCalls, slot: int, trace: Trace, result: object) -> None:
        returns_alike = not calls.traces or result is calls.result
        calls.traces[slot], calls.result = trace, result
        if slot == ELSEWHERE:
            calls.is_learned, calls.skips = True, trace.did_nothing
            return
        pattern = Pattern.of(calls.traces, calls.parameter) if returns_alike else None
        if pattern and len(calls.traces) > 1:
            self._trusted_forms.add(pattern.form)
        if pattern is None or pattern.form in self._trusted_forms:
            calls.is_learned, calls.pattern = True, pattern
