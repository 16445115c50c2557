"""What accelerate and transformers' Trainer must do differently for a sharded model.

Neither lets a model say so, so importing this wraps some of their methods. For any other model they run unchanged.
"""

from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from accelerate.utils import recursively_apply
from torch.distributed.device_mesh import DeviceMesh
from transformers import Trainer

from shardload.errors import LayoutError, warn
from shardload.integrations.entries import base_model_of
from shardload.integrations.into import fill
from shardload.integrations.transformers import optimizers
from shardload.integrations.transformers.lockstep import Lockstep, lockstep_of
from shardload.integrations.transformers.swapping import swapped

Method = Callable[..., Any]


def _wraps(owner: Any, name: str, models: Method) -> Callable[[Method], Method]:
    """The function runs in the method's place if `models`, given the call's arguments, has a sharded one.

    It takes the model's `Lockstep`, the bound original, and the arguments.
    """

    def install(function: Method) -> Method:
        if (original := getattr(owner, name, None)) is None:
            return function

        @wraps(original)
        def method(self: Any, *args: Any, **options: Any) -> Any:
            lockstep = next(filter(None, map(lockstep_of, models(self, *args, *options.values()))), None)
            call = (
                partial(original, self)
                if lockstep is None
                else partial(function, lockstep, partial(original, self), self)
            )
            return call(*args, **options)

        setattr(owner, name, method)
        return function

    return install


_given_one = partial(_wraps, models=lambda self, *args: args)
_accelerator_with_one = partial(_wraps, Accelerator, models=lambda self, *args: self._models)
_trainer_with_one = partial(_wraps, Trainer, models=lambda self, *args: [self.model])


def _ranks_a_batch(lockstep: Lockstep, accelerator: Any) -> int:
    """Return how many of accelerate's processes share a batch. With no launcher, each takes itself for the only one."""
    if accelerator.num_processes not in (1, lockstep.group.size()):
        raise LayoutError(
            f"accelerate has {accelerator.num_processes} processes, and the model's group has {lockstep.group.size()}. "
            "Leave out from_pretrained's `group`."
        )
    return 1 if accelerator.num_processes == 1 else lockstep.batches.size(1)


def _divide_batches(lockstep: Lockstep, accelerator: Any) -> None:
    """accelerate reads only the names and sizes of this mesh."""
    ranks = lockstep.batches
    if accelerator.num_processes == 1 and ranks.size(0) > 1:
        warn(
            f"accelerate takes each rank for the only process, so {ranks.size(0)} ranks that should have their own "
            "batches get the same ones. On CPUs, pass use_cpu=True, or set ACCELERATE_USE_CPU=1.",
            stacklevel=2,
        )
    if _ranks_a_batch(lockstep, accelerator) > 1:
        mesh = DeviceMesh(ranks.device_type, ranks.mesh, mesh_dim_names=("dp_replicate", "tp"), _init_backend=False)
        mesh._dim_group_names = ranks._dim_group_names
        accelerator._prepare_device_mesh = lambda: mesh


@_given_one(Accelerator, "prepare")
def _prepare(lockstep: Lockstep, original: Method, accelerator: Any, *args: Any, **options: Any) -> Any:
    _divide_batches(lockstep, accelerator)
    return original(*args, **options)


@_given_one(Accelerator, "prepare_model")
def _prepare_model(lockstep: Lockstep, original: Method, accelerator: Any, model: Any, *_: Any, **__: Any) -> Any:
    """The model averages its own gradients, so DDP is left out."""
    _divide_batches(lockstep, accelerator)
    if lockstep.replicas is not None:
        lockstep.replicas.root = model
    return original(model, device_placement=True, evaluation_mode=True)


@_accelerator_with_one("prepare_scheduler")
def _prepare_scheduler(lockstep: Lockstep, original: Method, accelerator: Any, scheduler: Any) -> Any:
    """accelerate steps a scheduler once for each rank, where it means once for each batch."""
    prepared = original(scheduler)
    if prepared.step_with_optimizer and not prepared.split_batches and _ranks_a_batch(lockstep, accelerator) > 1:
        step, prepared.split_batches = prepared.step, True

        def step_for_each_batch(*args: Any, **options: Any) -> None:
            for _ in range(lockstep.batches.size(0)):
                step(*args, **options)

        prepared.step = step_for_each_batch
    return prepared


@_accelerator_with_one("gather_for_metrics")
def _gather_for_metrics(lockstep: Lockstep, original: Method, accelerator: Any, *args: Any, **options: Any) -> Any:
    """Ranks that share a batch give its results once."""

    def once(gathered: torch.Tensor) -> torch.Tensor:
        return torch.cat(gathered.chunk(accelerator.num_processes)[:: _ranks_a_batch(lockstep, accelerator)])

    gather = accelerator.gather
    with swapped(vars(accelerator), gather=lambda tensors: recursively_apply(once, gather(tensors))):
        return original(*args, **options)


@_accelerator_with_one("save_state")
def _save_state(lockstep: Lockstep, original: Method, accelerator: Any, *args: Any, **options: Any) -> Any:
    models, own = accelerator._models, accelerator._optimizers
    others = [each for each in models if not lockstep_of(each)]
    with swapped(vars(accelerator), _models=others), optimizers.without_state(own):
        folder = original(*args, **options)
    dcp.save(_states(models), checkpoint_id=Path(folder, "sharded_model"), process_group=lockstep.group)  # type: ignore[attr-defined]
    optimizers.save_state(own, models, folder, lockstep.group)
    return folder


@_accelerator_with_one("load_state")
def _load_state(lockstep: Lockstep, original: Method, accelerator: Any, *args: Any, **options: Any) -> None:
    models, folders = accelerator._models, []
    with (
        swapped(vars(accelerator), _models=[each for each in models if not lockstep_of(each)]),
        accelerator.register_load_state_pre_hook(lambda _, folder: folders.append(folder)),
    ):
        original(*args, **options)
    dcp.load(_states(models), checkpoint_id=Path(folders[0], "sharded_model"), process_group=lockstep.group)  # type: ignore[attr-defined]
    optimizers.load_state(accelerator._optimizers, models, folders[0], lockstep.group)


def _states(models: list[Any]) -> dict[str, Any]:
    return {f"model{number or ''}": each.state_dict() for number, each in enumerate(filter(lockstep_of, models))}


@_given_one(Trainer, "__init__")
def _init(lockstep: Lockstep, original: Method, trainer: Any, *args: Any, **options: Any) -> None:
    """The Trainer would refuse to save checkpoints, and on a CPU to run at all."""
    with swapped(vars(lockstep.model), _tp_size=None, _is_distributed_loading_by_transformers=False):
        original(*args, **options)
    trainer.is_distributed_loading_by_transformers = True
    trainer.get_tp_size = partial(_ranks_a_batch, lockstep, trainer.accelerator)
    _divide_batches(lockstep, trainer.accelerator)


@_trainer_with_one("_sync_replicated_trainable_parameters")
def _leave_gradients_to_the_model(*_: Any) -> None:
    pass


@_trainer_with_one("_save_optimizer_and_scheduler")
def _save_optimizer(lockstep: Lockstep, original: Method, trainer: Any, output_dir: str) -> None:
    optimizers.save_state([trainer.optimizer], [trainer.model], output_dir, lockstep.group)
    with optimizers.without_state([trainer.optimizer]):
        original(output_dir)


@_trainer_with_one("_load_optimizer_and_scheduler")
def _load_optimizer(lockstep: Lockstep, original: Method, trainer: Any, checkpoint: str | None) -> None:
    original(checkpoint)
    if checkpoint is not None and Path(checkpoint, "optimizer.pt").exists():
        optimizers.load_state([trainer.optimizer], [trainer.model], checkpoint, lockstep.group)


@_trainer_with_one("_load_from_checkpoint")
def _load_weights(
    lockstep: Lockstep, original: Method, trainer: Any, resume_from_checkpoint: str, model: Any = None
) -> None:
    if base_model_of(trainer.model) is trainer.model and Path(resume_from_checkpoint, "config.json").exists():
        fill(trainer.model, resume_from_checkpoint, lockstep.group)
    else:
        original(resume_from_checkpoint, model)


@_trainer_with_one("_load_best_model")
def _load_best_weights(lockstep: Lockstep, original: Method, trainer: Any) -> None:
    _load_weights(lockstep, lambda *_: original(), trainer, trainer.state.best_model_checkpoint)
