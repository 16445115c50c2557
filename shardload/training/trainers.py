"""What transformers' Trainer must do differently for a loaded model, and the three methods that find out about one.

Neither the Trainer nor accelerate lets a model say how it is sharded. So `watch_trainers` wraps the methods that are
given the model. They change only the object that gets such a model, by giving it a subclass.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch import nn
from transformers import Trainer

from shardload.models.entries import base_model_of
from shardload.models.load import fill
from shardload.models.private_names import require_names
from shardload.models.swapping import swapped
from shardload.training import optimizers
from shardload.training.accelerators import adapt_accelerator
from shardload.training.checkpoint_folders import check_complete, check_shared
from shardload.training.loaded import ARGUMENTS
from shardload.training.lockstep import lockstep_of
from shardload.training.lora import check_replicable
from shardload.training.subclasses import override
from shardload.training.trl_trainers import adapt_trl_trainer
from shardload.versions import has_version

Method = Callable[..., Any]
_LOADING_METHODS = ("_load_from_checkpoint", "_load_best_model", "_wrap_model")
_SHARDING_METHODS = (
    *("create_accelerator_and_postprocess", "get_tp_size", "_save"),
    *("_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"),
)
_SYNCS_PARAMETERS = "5.27"
"""A version of transformers that is known to have `_sync_replicated_trainable_parameters`. The oldest does not."""


class _LoadingTrainer(Trainer):  # type: ignore[misc]
    """Reads its checkpoints with shardload. transformers would drop every weight that it renamed on saving."""

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not self._fill_from(resume_from_checkpoint):
            with self._adapters_read_on_cpu():
                super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if not self._fill_from(self.state.best_model_checkpoint):
            with self._adapters_read_on_cpu():
                super()._load_best_model()

    def _adapters_read_on_cpu(self) -> AbstractContextManager[None]:
        """peft would read an adapter onto GPU 0, where every rank would then keep a context."""
        model: Any = self.model
        if base_model_of(model) is model or not hasattr(model, "peft_config"):
            return nullcontext()
        return swapped(vars(model), load_adapter=partial(model.load_adapter, torch_device="cpu"))

    def _wrap_model(self, *args: Any, **options: Any) -> Any:
        wrapped = super()._wrap_model(*args, **options)
        if isinstance(wrapped, nn.DataParallel):
            check_replicable(wrapped)
        return wrapped

    def _fill_from(self, folder: str) -> bool:
        """Return False for a checkpoint of adapters, FSDP or DeepSpeed, which the Trainer reads correctly."""
        if base_model_of(self.model) is not self.model or self.is_fsdp_enabled or self.is_deepspeed_enabled:
            return False
        if not Path(folder, "config.json").exists() or not any(Path(folder).glob("model*.safetensors")):
            return False
        lockstep = lockstep_of(self.model)
        fill(self.model, folder, None if lockstep is None else lockstep.group)
        return True


class _ShardedTrainer(_LoadingTrainer):
    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        _adapt_own_accelerator(self)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        group = self.accelerator.lockstep.group
        if resume_from_checkpoint is True or self._needs_shared_folder():
            check_shared(self.args.output_dir, group)
        if isinstance(resume_from_checkpoint, str | os.PathLike):
            check_complete(resume_from_checkpoint, group)
        return super().train(resume_from_checkpoint, *args, **options)

    def _needs_shared_folder(self) -> bool:
        """Only the first rank writes a model's weights, while peft writes an adapter on each node that saves."""
        settings = self.args
        if settings.save_on_each_node and base_model_of(self.model) is self.model:
            return True
        return settings.save_strategy != "no" and (settings.load_best_model_at_end or not settings.save_only_model)

    def get_tp_size(self) -> int:
        return int(self.accelerator.ranks_per_batch)

    def _sync_replicated_trainable_parameters(self, model: nn.Module) -> None:
        """The model averages its own gradients."""

    def save_model(self, output_dir: str | None = None, *args: Any, **options: Any) -> None:
        """Older versions of transformers save on the first rank alone, which would wait for the others' weights."""
        self._has_saved = False
        super().save_model(output_dir, *args, **options)
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        if not self._has_saved and hasattr(model, "save_pretrained"):
            model.save_pretrained(output_dir or self.args.output_dir, is_main_process=False)

    def _save(self, *args: Any, **options: Any) -> None:
        super()._save(*args, **options)
        self._has_saved = True

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        check_shared(output_dir, self.accelerator.lockstep.group)  # a callback may ask for a save that was not planned
        optimizers.save_state([self.optimizer], [self.model], output_dir, self.accelerator.lockstep.group)
        with optimizers.without_state([self.optimizer]):
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None and Path(checkpoint, "optimizer.pt").exists():
            optimizers.load_state([self.optimizer], [self.model], checkpoint, self.accelerator.lockstep.group)


@cache
def watch_trainers() -> None:
    """Wrap three methods for the whole process. They run unchanged for a model that `from_pretrained` did not load."""
    Trainer.__init__ = _wrap_init(Trainer.__init__)
    Accelerator.prepare = _wrap_prepare(Accelerator.prepare)
    Accelerator.prepare_model = _wrap_prepare_model(Accelerator.prepare_model)


def read_checkpoints_with_shardload(trainer: Any) -> None:
    require_names("transformers", Trainer, _LOADING_METHODS)
    override(trainer, _LoadingTrainer)


def _wrap_init(original: Method) -> Method:
    @wraps(original)
    def __init__(trainer: Any, model: Any = None, *args: Any, **options: Any) -> None:
        if (lockstep := lockstep_of(model)) is None:
            original(trainer, model, *args, **options)
        else:
            _override_trainer(trainer)
            # The Trainer would refuse to save checkpoints, and on a CPU to run at all.
            with swapped(vars(lockstep.model), _tp_size=None, _is_distributed_loading_by_transformers=False):
                original(trainer, model, *args, **options)
        if model is None and lockstep_of(trainer.model) is not None:  # `model_init` has made it
            _override_trainer(trainer)
            _adapt_own_accelerator(trainer)
        if isinstance(trainer, _ShardedTrainer):
            trainer.is_distributed_loading_by_transformers = True
        if _is_loaded(trainer.model):
            read_checkpoints_with_shardload(trainer)
            adapt_trl_trainer(trainer)

    return __init__


def _wrap_prepare(original: Method) -> Method:
    @wraps(original)
    def prepare(accelerator: Any, *args: Any, **options: Any) -> Any:
        for lockstep in filter(None, map(lockstep_of, args)):
            adapt_accelerator(accelerator, lockstep)
        return original(accelerator, *args, **options)

    return prepare


def _wrap_prepare_model(original: Method) -> Method:
    @wraps(original)
    def prepare_model(accelerator: Any, model: Any, *args: Any, **options: Any) -> Any:
        if (lockstep := lockstep_of(model)) is None:
            return original(accelerator, model, *args, **options)
        adapt_accelerator(accelerator, lockstep)
        if lockstep.replicas is not None:
            lockstep.replicas.root = model
        # The model averages its own gradients, so DDP is left out.
        return original(accelerator, model, device_placement=True, evaluation_mode=True)

    return prepare_model


def _is_loaded(model: object) -> bool:
    """Return whether this is a model from `from_pretrained`, by itself or within the wrappers of peft or torch."""
    if not isinstance(model, nn.Module) or not any(ARGUMENTS in vars(module) for module in model.modules()):
        return False
    return ARGUMENTS in vars(base_model_of(model))


def _override_trainer(trainer: Any) -> None:
    require_names("transformers", Trainer, [*_LOADING_METHODS, *_SHARDING_METHODS])
    if has_version("transformers", _SYNCS_PARAMETERS):
        require_names("transformers", Trainer, ["_sync_replicated_trainable_parameters"])
    override(trainer, _ShardedTrainer)


def _adapt_own_accelerator(trainer: Any) -> None:
    lockstep = lockstep_of(trainer.model)
    assert lockstep is not None
    adapt_accelerator(trainer.accelerator, lockstep)
    # The Trainer has bound this before the accelerator got its subclass.
    gather = trainer.accelerator.gather_for_metrics
    trainer.gather_function = partial(gather, use_gather_object=trainer.args.eval_use_gather_object)
