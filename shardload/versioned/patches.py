"""The writes that give a destination the mirror's values. Comparing the two finds them, so nothing is trusted."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch

from shardload.boxes import ceil_div
from shardload.core.compile import Copy, compile_copies
from shardload.core.destinations import span_of
from shardload.core.program import Program
from shardload.core.run import Runner
from shardload.core.tiles import batches
from shardload.kernels.reference import INTEGER_OF_SIZE
from shardload.quantize.actions import run_in_parallel
from shardload.ranks.topology import CPU
from shardload.storage.writer import bytes_of
from shardload.stores.changes import differing_words

SCRATCH_BYTES = 32 << 20
_ALIGNMENT = 64
_SPARSEST_REWRITE = 16
"""Where more than one word in this many differs, the copy is made again."""
_LEAST_SHARED_WORDS = 4096


class _Patch(NamedTuple):
    """On the host its arrays are NumPy's, whose writes cost less to start. Elsewhere they are tensors."""

    words: Any
    """All of the memory that a destination spans, as integers."""
    places: Any
    values: Any

    @property
    def suits_any_thread(self) -> bool:
        """Small writes would only fight for the GIL, and a GPU's belong on the caller's stream."""
        return len(self.places) >= _LEAST_SHARED_WORDS and isinstance(self.words, np.ndarray)

    def apply(self) -> None:
        self.words[self.places] = self.values


class PendingWrites:
    def __init__(self, patches: Sequence[_Patch] = (), rewrites: Program | None = None) -> None:
        self.is_empty = not (patches or rewrites)
        self._rewrites = rewrites
        self._own = [patch.apply for patch in patches if not patch.suits_any_thread]
        self._shared = [patch.apply for patch in patches if patch.suits_any_thread]

    def apply(self, threads: int) -> None:
        if self._rewrites:
            Runner(self._rewrites, threads).run()
        with ThreadPoolExecutor(threads, "shardload-follower") as pool:
            run_in_parallel(pool, [self._own, *[()] * (threads - 1)], self._shared)


class _Trial(NamedTuple):
    """Some copies, and a program that makes them into scratch memory in place of their destinations."""

    copies: list[Copy]
    results: list[list[torch.Tensor]]
    program: Program


class Comparison:
    """The copies are made on the host, a few at a time, and their results compared with the destination's bytes."""

    def __init__(self, copies: Sequence[Copy]) -> None:
        scratch = torch.empty(max([SCRATCH_BYTES, *map(_room_for, copies)]), dtype=torch.uint8, device=CPU)
        self._trials = [_trial_of(batch, scratch) for batch in batches(copies, _room_for, len(scratch))]
        self.programs = [trial.program for trial in self._trials]

    def writes(self, threads: int, check: Callable[[], None]) -> PendingWrites:
        patches, rewritten = [], []
        for trial in self._trials:
            check()
            for copy, results in zip(trial.copies, trial.results, strict=True):
                if not torch.is_tensor(copy.dst):  # a packed copy may leave some bits as they are
                    torch._foreach_copy_(results, copy.tensors)
            Runner(trial.program, threads).run()
            for copy, results in zip(trial.copies, trial.results, strict=True):
                places_by_tensor = list(map(_differing, copy.tensors, results))
                if any(places is None for places in places_by_tensor):
                    rewritten.append(copy)
                    continue
                for tensor, result, places in zip(copy.tensors, results, places_by_tensor, strict=True):
                    if places is not None and len(places):
                        patches.append(_patch_of(tensor, result, places))
        return PendingWrites(patches, compile_copies(rewritten) if rewritten else None)


def _room_for(copy: Copy) -> int:
    return sum(map(_aligned_bytes, copy.tensors))


def _aligned_bytes(tensor: torch.Tensor) -> int:
    return ceil_div(tensor.nbytes, _ALIGNMENT) * _ALIGNMENT


def _trial_of(copies: list[Copy], scratch: torch.Tensor) -> _Trial:
    results: list[list[torch.Tensor]] = []
    for copy in copies:
        results.append([])
        for tensor in copy.tensors:
            results[-1].append(scratch[: tensor.nbytes].view(tensor.dtype).view(tensor.shape))
            scratch = scratch[_aligned_bytes(tensor) :]
    return _Trial(copies, results, compile_copies(map(Copy.into, copies, results)))


def _differing(tensor: torch.Tensor, wanted: torch.Tensor) -> np.ndarray | None:
    """Return the places of the words that differ, or None if they are too many for a patch."""
    word = INTEGER_OF_SIZE[tensor.itemsize]
    held = np.frombuffer(bytes_of(tensor.view(word)), np.uint8)
    expected = np.frombuffer(bytes_of(wanted.view(word)), np.uint8)
    return differing_words(held, expected, tensor.itemsize, max(_ALIGNMENT, tensor.numel() // _SPARSEST_REWRITE))


def _patch_of(tensor: torch.Tensor, wanted: torch.Tensor, places: np.ndarray) -> _Patch:
    word = INTEGER_OF_SIZE[tensor.itemsize]
    values = wanted.view(word).numpy().ravel()[places]
    if tensor.is_contiguous():
        places = places.copy()  # without the room that was not needed
    else:
        places = np.dot(tensor.stride(), np.unravel_index(places, tensor.shape))
    words = tensor.view(word).as_strided((span_of(tensor) // tensor.itemsize,), (1,))
    if tensor.device == CPU:
        return _Patch(words.numpy(), places, values)
    return _Patch(words, *(torch.from_numpy(array).to(tensor.device) for array in (places, values)))
