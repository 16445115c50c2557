"""What an Accelerator must do differently once it is given a sharded model."""

import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator, DistributedType
from accelerate.state import PartialState
from accelerate.utils import recursively_apply
from torch.distributed.device_mesh import DeviceMesh

from shardload.errors import LayoutError
from shardload.models.private_names import require_names
from shardload.models.swapping import swapped
from shardload.ranks.process import default_group
from shardload.training import optimizers
from shardload.training.checkpoint_folders import check_complete, check_shared
from shardload.training.lockstep import Lockstep, lockstep_of
from shardload.training.subclasses import override

_MODEL_FOLDER = "sharded_model"


class _ShardedAccelerator(Accelerator):  # type: ignore[misc]
    """Divides the data by batch and not by rank, and saves each rank's part of the state."""

    lockstep: Lockstep

    @property
    def ranks_per_batch(self) -> int:
        return 1 if self.num_processes == 1 else self.lockstep.batches.size(1)

    def _prepare_device_mesh(self) -> Any:
        """accelerate reads only the names and sizes of this mesh."""
        if self.ranks_per_batch == 1:
            return super()._prepare_device_mesh()
        ranks = self.lockstep.batches
        mesh = DeviceMesh(ranks.device_type, ranks.mesh, mesh_dim_names=("dp_replicate", "tp"), _init_backend=False)
        mesh._dim_group_names = ranks._dim_group_names
        return mesh

    def prepare_data_loader(self, *args: Any, **options: Any) -> Any:
        _count_ranks(self, self.lockstep)  # each new TrainingArguments makes accelerate count them again
        return super().prepare_data_loader(*args, **options)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        _step_once_for_each_batch(self, prepared)
        return prepared

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Ranks that share a batch give its results once."""
        if use_gather_object or not all(map(torch.is_tensor, _leaves_of(input_data))):
            is_first = self.process_index % self.ranks_per_batch == 0
            return super().gather_for_metrics(input_data if is_first else [], use_gather_object=True)

        def once(gathered: torch.Tensor) -> torch.Tensor:
            return torch.cat(gathered.chunk(self.num_processes)[:: self.ranks_per_batch])

        gather = self.gather
        with swapped(self.__dict__, gather=lambda tensors: recursively_apply(once, gather(tensors))):
            return super().gather_for_metrics(input_data)

    def save_state(self, output_dir: Any = None, *args: Any, **options: Any) -> Any:
        group = self.lockstep.group
        check_shared(self._folder_of_states(output_dir), group)  # before accelerate deletes older states
        with swapped(self.__dict__, _models=self._whole_models()), optimizers.without_state(self._optimizers):
            folder = super().save_state(output_dir, *args, **options)
        dcp.save(self._sharded_states(), checkpoint_id=Path(folder, _MODEL_FOLDER), process_group=group)  # type: ignore[attr-defined]
        optimizers.save_state(self._optimizers, self._models, folder, group)
        return folder

    def load_state(self, input_dir: Any = None, *args: Any, **options: Any) -> None:
        group, folders = self.lockstep.group, []
        check_complete(os.path.expanduser(input_dir or self._folder_of_states(None)), group)
        with (
            swapped(self.__dict__, _models=self._whole_models()),
            self.register_load_state_pre_hook(lambda _, folder: folders.append(folder)),
        ):
            super().load_state(input_dir, *args, **options)
        dcp.load(self._sharded_states(), checkpoint_id=Path(folders[0], _MODEL_FOLDER), process_group=group)  # type: ignore[attr-defined]
        optimizers.load_state(self._optimizers, self._models, folders[0], group)

    def _folder_of_states(self, given: Any) -> Path:
        if self.project_configuration.automatic_checkpoint_naming:
            return Path(self.project_dir, "checkpoints")
        if given is None:
            raise ValueError("Pass the state's folder, or set automatic_checkpoint_naming.")
        return Path(given)

    def _whole_models(self) -> list[Any]:
        return [model for model in self._models if lockstep_of(model) is None]

    def _sharded_states(self) -> dict[str, Any]:
        sharded = filter(lockstep_of, self._models)
        return {f"model{number or ''}": model.state_dict() for number, model in enumerate(sharded)}


def adapt_accelerator(accelerator: Any, lockstep: Lockstep) -> None:
    """The batches are divided as the model with the most ranks to a batch needs, since any model can run on those."""
    require_names("accelerate", accelerator, ["_prepare_device_mesh", "_models", "_optimizers", "_schedulers"])
    _refuse_other_parallelism(accelerator, lockstep)
    _count_ranks(accelerator, lockstep)
    if isinstance(accelerator, _ShardedAccelerator) and accelerator.lockstep.layout.tp >= lockstep.layout.tp:
        return
    override(accelerator, _ShardedAccelerator)
    accelerator.lockstep = lockstep
    for scheduler in accelerator._schedulers:
        _step_once_for_each_batch(accelerator, scheduler)


def _refuse_other_parallelism(accelerator: Any, lockstep: Lockstep) -> None:
    settings = {
        "parallelism_config": getattr(accelerator.parallelism_config, "total_size", 1) > 1,
        "fsdp": accelerator.distributed_type == DistributedType.FSDP,
        "deepspeed": accelerator.distributed_type == DistributedType.DEEPSPEED,
    }
    for name, is_given in settings.items():
        if is_given:
            raise LayoutError(
                f"{lockstep.layout} has divided the model, and `{name}` would divide it again. Leave out `{name}`, or "
                "load the model without a layout."
            )


def _count_ranks(accelerator: Any, lockstep: Lockstep) -> None:
    """On CPUs accelerate takes each rank for the only process, unless it is told otherwise. This tells it."""
    ranks = lockstep.group.size()
    if accelerator.num_processes == ranks:
        return
    if accelerator.num_processes == 1 and lockstep.group is not default_group() and lockstep.batches.size(0) == 1:
        return  # it cannot be told of a subgroup, and all of this one's ranks do share a batch
    if accelerator.num_processes > 1 or lockstep.group is not default_group():
        raise LayoutError(
            f"accelerate has {accelerator.num_processes} processes, and the model's group has {ranks}. "
            "Leave out from_pretrained's `group`."
        )
    require_names("accelerate", accelerator, ["_dataloaders"])
    if accelerator.device.type != "cpu" or accelerator._dataloaders:
        raise LayoutError(
            f"accelerate takes each of the {ranks} ranks for the only process, so all would train on the same batches. "
            "Start the job with torchrun. On CPUs, pass use_cpu=True to TrainingArguments or cpu=True to Accelerator."
        )
    job = {
        "distributed_type": DistributedType.MULTI_CPU,
        "backend": "gloo",
        "num_processes": ranks,
        "process_index": dist.get_rank(),
        "local_process_index": int(os.environ.get("LOCAL_RANK", dist.get_rank())),
    }
    for state in (PartialState(), accelerator.state):
        require_names("accelerate", state, job)
        vars(state).update(job)


def _step_once_for_each_batch(accelerator: Any, scheduler: Any) -> None:
    """accelerate steps a scheduler once for each rank, where it means once for each batch."""
    if not scheduler.step_with_optimizer or scheduler.split_batches or accelerator.ranks_per_batch == 1:
        return
    step, batches = scheduler.step, accelerator.lockstep.batches.size(0)

    def step_for_each_batch(*args: Any, **options: Any) -> None:
        for _ in range(batches):
            step(*args, **options)

    scheduler.step, scheduler.split_batches = step_for_each_batch, True


def _leaves_of(data: Any) -> list[Any]:
    """Return what accelerate finds within lists, tuples and mappings."""
    leaves: list[Any] = []
    recursively_apply(leaves.append, data, test_type=lambda _: True)
    return leaves
