"""An action is a call whose arguments were bound beforehand. A sync's run only calls lists of them."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor

import torch

from shardload.core.program import Program
from shardload.core.run import Runner
from shardload.storage.memory import TensorFile

Action = Callable[[], object]


class ProgramAction:
    """Runs a program. A runner is bound to addresses, so there is a new one whenever the memory has moved."""

    def __init__(self, program: Program, run: Callable[[Runner], None] = Runner.run) -> None:
        self._program, self._run = program, run
        self._tensors = program.destinations + [file.tensor for file in program.files if isinstance(file, TensorFile)]
        self._addresses = list(map(torch.Tensor.data_ptr, self._tensors))
        self._runner = Runner(program)

    def __call__(self) -> None:
        addresses = list(map(torch.Tensor.data_ptr, self._tensors))
        if addresses != self._addresses:
            self._addresses, self._runner = addresses, Runner(self._program)
        self._run(self._runner)


class ParallelRun:
    """Each thread runs its own actions, and then takes from `shared`. The pool's threads begin at once."""

    def __init__(
        self, pool: Executor, actions_by_thread: Sequence[Sequence[Action]], shared: Sequence[Action] = ()
    ) -> None:
        self._waiting = deque(shared)
        lists = [actions for thread, actions in enumerate(actions_by_thread) if actions or thread < len(shared)]
        self._own = lists[:1]
        self._futures = [pool.submit(_run_in_order, actions, self._waiting) for actions in lists[1:]]

    def finish(self) -> None:
        """Run the first list of actions on this thread, and wait for the others."""
        for actions in self._own:
            _run_in_order(actions, self._waiting)
        for future in self._futures:
            future.result()


def run_in_parallel(
    pool: Executor, actions_by_thread: Sequence[Sequence[Action]], shared: Sequence[Action] = ()
) -> None:
    ParallelRun(pool, actions_by_thread, shared).finish()


@torch.inference_mode()
def _run_in_order(actions: Sequence[Action], waiting: deque[Action]) -> None:
    try:
        for action in actions:
            action()
        while next_action := _take(waiting):
            next_action()
    finally:
        waiting.clear()  # after a failure, the other threads stop too


def _take(waiting: deque[Action]) -> Action | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None
