"""Stand-ins for those of transformers' conversions that only move values, but in ways that a `LazyTensor` lacks."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from shardload.boxes import Runs
from shardload.core.lazy import LazyTensor, cat, interleave, stack

_Inputs = dict[str, Any]
"""By pattern, a lazy tensor or a list of one."""


def as_view(operation: Any) -> Any:
    """Return an operation that does the same to lazy tensors, or the operation itself if it has no stand-in."""
    stand_in = _STAND_INS.get(type(operation).__name__)
    return operation if stand_in is None else SimpleNamespace(convert=partial(stand_in, operation))


def _interleaved(operation: Any, inputs: _Inputs, target_patterns: list[str], **_: Any) -> dict[str, LazyTensor]:
    (whole,), dim = _tensors(inputs), operation.dim
    if whole.shape[dim] % 2:
        raise ValueError(f"{whole} has no pairs to interleave along axis {dim}.")
    joined = interleave(whole.chunk(2, dim), dim) if operation.inverse else cat(_even_and_odd(whole, dim), dim)
    return {target_patterns[0]: joined}


def _permuted_for_rope(operation: Any, inputs: _Inputs, **options: Any) -> dict[str, LazyTensor]:
    """The operation itself shows the order of the rows, by permuting their numbers."""
    tensors, numbers = _tensors(inputs), {}
    for pattern, whole in zip(inputs, tensors, strict=True):
        numbers[pattern] = torch.arange(whole.shape[0], device="cpu").view(-1, *(1 for _ in whole.shape[1:]))
    orders = operation.convert({pattern: [rows] for pattern, rows in numbers.items()}, **options)
    permuted = {}
    for pattern, order, whole in zip(orders, _tensors(orders), tensors, strict=True):
        permuted[pattern] = whole.region((_stepped_runs(order.flatten().tolist()),))
    return permuted


def _stepped_runs(rows: list[int]) -> Runs:
    if rows == sorted(rows):
        return (range(len(rows)),)
    runs: list[range] = []
    for row in rows:
        first = runs.pop().start if runs and runs[-1][-1] + 2 == row else row
        runs.append(range(first, row + 1, 2))
    return tuple(runs)


def _unpadded(_: Any, inputs: _Inputs, target_patterns: list[str], config: Any, **__: Any) -> dict[str, LazyTensor]:
    (head,) = _tensors(inputs)
    rows = range(head.shape[0])[: config.get_text_config().unpadded_vocab_size]
    return {target_patterns[0]: head.take(0, rows)}


def _merged_queries(
    _: Any, inputs: _Inputs, source_patterns: list[str], target_patterns: list[str], **__: Any
) -> dict[str, LazyTensor]:
    outer, inner = _tensors({pattern: inputs[pattern] for pattern in source_patterns})
    query, mlp = _even_and_odd(outer, 0)
    return {target_patterns[0]: stack([query, *_even_and_odd(inner, 0), mlp], 1)}


def _tensors(inputs: _Inputs) -> list[Any]:
    return [given[0] if isinstance(given, list) else given for given in inputs.values()]


def _even_and_odd(whole: LazyTensor, dim: int) -> list[LazyTensor]:
    return [whole.take(dim, range(first, whole.shape[dim], 2)) for first in (0, 1)]


_STAND_INS: dict[str, Callable[..., dict[str, LazyTensor]]] = {
    "Interleave": _interleaved,
    "PermuteForRope": _permuted_for_rope,
    "Inkling2UnpadVocab": _unpadded,
    "Inkling2LoopMergeMessageQueries": _merged_queries,
}
