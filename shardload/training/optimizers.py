"""Saving and loading the state of optimizers whose parameters are sharded. Each rank writes and reads its own part."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

from shardload.errors import CheckpointError
from shardload.models.swapping import swapped
from shardload.ranks.dtensors import unwrapped_name

_FOLDER = "sharded_optimizer"


@contextmanager
def without_state(optimizers: Sequence[Any]) -> Iterator[None]:
    """Let a trainer save only the settings, since it would take one rank's state for the whole."""
    with ExitStack() as stack:
        for optimizer in optimizers:
            stack.enter_context(swapped(vars(_inner(optimizer)), state={}))
        yield


def save_state(optimizers: Sequence[Any], models: Sequence[nn.Module], folder: str, group: dist.ProcessGroup) -> None:
    state = {
        f"{name}/{key}": value
        for optimizer in optimizers
        for name, parameter in _named(optimizer, models).items()
        for key, value in optimizer.state.get(parameter, {}).items()
    }
    dcp.save(state, checkpoint_id=Path(folder, _FOLDER), process_group=group)  # type: ignore[attr-defined]


def load_state(optimizers: Sequence[Any], models: Sequence[nn.Module], folder: str, group: dist.ProcessGroup) -> None:
    """Call this after the trainer has loaded the settings."""
    path = Path(folder, _FOLDER)
    if not path.is_dir():
        raise CheckpointError(
            f"{path} is missing, so a sharded model did not save this. Start a new run from its weights."
        )
    parameters = {name: parameter for optimizer in optimizers for name, parameter in _named(optimizer, models).items()}
    state: dict[str, Any] = {}
    for key, stored in dcp.FileSystemReader(path).read_metadata().state_dict_metadata.items():  # type: ignore[attr-defined]
        if (parameter := parameters.get(key.rpartition("/")[0])) is None:
            raise CheckpointError(f"{path} has {key}, and no optimizer has that parameter. Train the same parameters.")
        state[key] = _room_for(stored, parameter)
    dcp.load(state, checkpoint_id=path, process_group=group)  # type: ignore[attr-defined]
    for optimizer in optimizers:
        numbers = {name: number for number, name in enumerate(_named(optimizer, models))}
        own: dict[int, dict[str, Any]] = {}
        for label, value in state.items():
            name, _, key = label.rpartition("/")
            if name in numbers:
                own.setdefault(numbers[name], {})[key] = value
        optimizer.load_state_dict(optimizer.state_dict() | {"state": own})


def _room_for(stored: Any, parameter: torch.Tensor) -> torch.Tensor | None:
    if not hasattr(stored, "size"):
        return None
    if stored.size == parameter.shape:
        return torch.empty_like(parameter, dtype=stored.properties.dtype)
    return torch.empty(stored.size, dtype=stored.properties.dtype, device="cpu")


def _named(optimizer: Any, models: Sequence[nn.Module]) -> dict[str, torch.Tensor]:
    """Return an optimizer's parameters by name. One that is in no model goes by its position."""
    names: dict[torch.Tensor, str] = {}
    for number, model in enumerate(models):
        for name, parameter in model.named_parameters():
            names[parameter] = f"{number}/{unwrapped_name(name)}"
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return {names.get(parameter, str(number)): parameter for number, parameter in enumerate(parameters)}


def _inner(optimizer: Any) -> Any:
    return _inner(optimizer.optimizer) if hasattr(optimizer, "optimizer") else optimizer
