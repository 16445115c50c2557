"""Numbers that the host needs from a GPU. Each would cost a wait, so those of a whole step are fetched together."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice

import torch

from shardload.core.run import Runner
from shardload.errors import CheckpointError
from shardload.kernels import native_rounding

CHECKED_ELEMENTS = 1 << 20
_Reading = tuple[Sequence[torch.Tensor], Callable[[list[float]], None]]
"""Some scalars or vectors on one device, and the function that takes their numbers."""
_NOT_FINITE = "has a NaN or an infinity. Fix the source."


class Readings:
    """Numbers on the CPU are used at once. Those of any other device wait for `take`, and are used in their order."""

    def __init__(self) -> None:
        self._waiting: list[_Reading] = []
        self._guesses: list[_Reading] = []
        self._has_guessed_wrong = False

    def add(self, tensors: Sequence[torch.Tensor], use: Callable[[list[float]], None]) -> None:
        """`use` may raise."""
        if tensors[0].is_cpu:
            use((tensors[0] if len(tensors) == 1 and tensors[0].ndim else torch.hstack(list(tensors))).tolist())
        else:
            self._waiting.append((tensors, use))

    def guess(self, known: dict[str, bool], condition: torch.Tensor, name: str) -> bool:
        """Return whether a shortcut may be taken, which is right only if `condition` holds.

        Off the CPU, the answer is what held the last time. `known` remembers that under `name`.
        """
        if condition.is_cpu:
            return bool(condition)
        self._guesses.append(([condition], partial(self._learn, known, name)))
        return known.get(name, False)

    def require_finite(self, tensor: torch.Tensor, name: str) -> None:
        """Refuse a NaN or an infinity among some values of the weight `name`."""
        if not tensor.numel() or not tensor.is_floating_point():
            return
        if (is_finite := native_rounding.is_finite(tensor)) is not None:
            if not is_finite:
                raise not_finite(name)
        elif tensor.itemsize == 1:  # torch compares no floats of 8 bits
            for chunk in tensor.flatten().split(CHECKED_ELEMENTS):
                self.require_finite(chunk.bfloat16(), name)
        else:
            self.add(tensor.aminmax(), partial(_check_finite, name))

    def run(self, runner: Runner) -> None:
        """Run a program, and leave the bad values that a GPU finds in it for `take`."""
        runner.run(check_values=False)
        doubts = runner.doubts()
        for flag in doubts.flags():
            self.add([flag], lambda numbers: doubts.check() if numbers[0] else None)

    def take(self) -> bool:
        """Wait once for each device. Return False if a guess was wrong, and so the work since the last call is void."""
        guesses, waiting = self._guesses, self._waiting
        self._guesses, self._waiting, self._has_guessed_wrong = [], [], False
        by_device: dict[torch.device, list[torch.Tensor]] = {}
        for tensors, _ in (*guesses, *waiting):
            by_device.setdefault(tensors[0].device, []).extend(tensors)
        numbers = {device: iter(torch.hstack(tensors).tolist()) for device, tensors in by_device.items()}
        for readings in (guesses, waiting):
            for tensors, use in readings:
                use(list(islice(numbers[tensors[0].device], sum(map(torch.numel, tensors)))))
            if self._has_guessed_wrong:
                return False
        return True

    def drop(self) -> None:
        """Forget what an error has left waiting."""
        self._guesses, self._waiting = [], []

    def _learn(self, known: dict[str, bool], name: str, numbers: list[float]) -> None:
        self._has_guessed_wrong |= known.get(name, False) and not numbers[0]
        known[name] = bool(numbers[0])


def not_finite(name: str) -> CheckpointError:
    return CheckpointError(f"{name} {_NOT_FINITE}")


def tells_of_not_finite(error: Exception) -> bool:
    """Return whether an error is one from `not_finite`, or another rank's report of one."""
    return _NOT_FINITE in str(error)


def cast_into(dst: torch.Tensor, values: torch.Tensor, name: str, readings: Readings) -> None:
    """Copy values of the weight `name` into `dst`, and refuse one that overflows float16."""
    dst.copy_(values, non_blocking=dst.is_cuda)
    if dst.dtype == torch.float16 and values.dtype != torch.float16:
        overflows = dst.isinf() & values.isfinite().to(dst.device, non_blocking=dst.is_cuda)
        readings.add([overflows.any()], partial(_check_overflow, name))


def _check_finite(name: str, numbers: list[float]) -> None:
    if not all(map(math.isfinite, numbers)):
        raise not_finite(name)


def _check_overflow(name: str, numbers: list[float]) -> None:
    if numbers[0]:
        raise CheckpointError(
            f"{name} has a finite value that overflows float16, whose largest is 65504. Use bfloat16."
        )
