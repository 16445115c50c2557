"""An action is a call whose arguments were bound beforehand. A sync's run only calls lists of them."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor

import torch

Action = Callable[[], object]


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
