"""An action is a call whose arguments were bound beforehand. A sync's run only calls lists of them."""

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


def run_in_parallel(pool: Executor, actions_by_thread: Sequence[Sequence[Action]]) -> None:
    """Run the first list of actions on this thread, and the others on the pool's."""
    if not actions_by_thread:
        return
    futures = [pool.submit(_run_in_order, actions) for actions in actions_by_thread[1:]]
    _run_in_order(actions_by_thread[0])
    for future in futures:
        future.result()


@torch.inference_mode()
def _run_in_order(actions: Sequence[Action]) -> None:
    for action in actions:
        action()
