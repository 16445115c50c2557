"""What TRL's trainers must do differently for a model from `from_pretrained`. This does not import TRL."""

import hashlib
import sys
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from transformers import Trainer

from shardload.errors import LayoutError
from shardload.models.private_names import require_names
from shardload.models.swapping import swapped
from shardload.storage.writer import bytes_of
from shardload.training.lockstep import lockstep_of
from shardload.training.packed_experts import PackedExperts
from shardload.training.region_dtensor import RegionDTensor
from shardload.training.subclasses import override
from shardload.training.trl_references import start_supplying, stop_supplying


class _TrlTrainer(Trainer):  # type: ignore[misc]
    """Corrects two values that TRL sets after `Trainer.__init__` has returned, and notes when it is first run."""

    def train(self, *args: Any, **options: Any) -> Any:
        stop_supplying(self)
        return super().train(*args, **options)

    def evaluate(self, *args: Any, **options: Any) -> Any:
        stop_supplying(self)
        return super().evaluate(*args, **options)

    def predict(self, *args: Any, **options: Any) -> Any:
        stop_supplying(self)
        return super().predict(*args, **options)

    @property
    def _tp_size(self) -> int:
        """TRL would take this from accelerate, which knows of no layout.

        Trainers that generate seed their ranks and group their prompts by it. The others only divide the sums from
        `gather_for_metrics` by it, and those already have each batch once.
        """
        return int(self.get_tp_size()) if hasattr(self.args, "max_completion_length") else 1

    @_tp_size.setter
    def _tp_size(self, size: int) -> None:
        pass

    @property
    def _precompute_model_hash(self) -> str | None:
        """TRL caches the reference's log-probabilities under a hash of its state dict, which lacks packed experts."""
        return self._hash_with_experts

    @_precompute_model_hash.setter
    def _precompute_model_hash(self, digest: str | None) -> None:
        self._hash_with_experts = digest and digest + _hash_of_packed_experts(self.ref_model or self.model)


def adapt_trl_trainer(trainer: Any) -> None:
    """Call this when `Trainer.__init__` has run. It does nothing to a trainer that is not TRL's."""
    modules = [sys.modules[base.__module__] for base in type(trainer).__mro__ if base.__module__.startswith("trl.")]
    if not modules:
        return
    _check_generation_batch(trainer.args)
    if getattr(trainer.args, "cast_lm_head_to_fp32", False) and isinstance(trainer.model.lm_head.weight, RegionDTensor):
        raise LayoutError(
            "cast_lm_head_to_fp32 replaces the forward of a head that tp has cut. Leave it out, or use ep."
        )
    override(trainer, _TrlTrainer)
    start_supplying(trainer, modules)
    if getattr(trainer.args, "precompute_ref_log_probs", False):
        require_names("trl", trainer, ["_precompute_ref_logps"])
    if hasattr(trainer, "_precompute_ref_logps") and trainer.args.world_size > 1:
        trainer._precompute_ref_logps = partial(_precompute_for_all, trainer.accelerator, trainer._precompute_ref_logps)


def _precompute_for_all(
    accelerator: Any, precompute: Callable[..., Any], dataset: Any, *args: Any, **options: Any
) -> Any:
    """TRL's first rank writes a cache for all to read. They may not share its disk, so each is sent a copy."""
    from datasets.fingerprint import get_temporary_cache_files_directory  # type: ignore[import-untyped]

    path = Path(get_temporary_cache_files_directory(), f"{uuid.uuid4().hex}.arrow")
    usual_path = dataset._get_cache_file_path

    def send_cache() -> None:
        contents = [path.read_bytes() if accelerator.is_main_process and path.exists() else None]
        dist.broadcast_object_list(contents, src=0)
        if contents[0] is not None and not accelerator.is_main_process:
            path.write_bytes(contents[0])

    def own_path(fingerprint: str) -> str:
        nonlocal path
        dataset._get_cache_file_path = usual_path  # later calls are for other files
        if accelerator.is_main_process:
            path = Path(usual_path(fingerprint))
        send_cache()  # an earlier run may have left it
        return str(path)

    with (
        swapped(vars(dataset), _get_cache_file_path=own_path),
        swapped(vars(accelerator), wait_for_everyone=send_cache),
    ):
        return precompute(dataset, *args, **options)


def _check_generation_batch(args: Any) -> None:
    """The configs of the trainers that generate work this size out when they are made, from the number of processes."""
    size, steps = getattr(args, "generation_batch_size", None), getattr(args, "steps_per_generation", None)
    if size and steps and size != args.per_device_train_batch_size * steps * args.world_size:
        raise LayoutError(
            f"{type(args).__name__} has a generation_batch_size of {size}, which does not fit the job's "
            f"{args.world_size} ranks, since it took each rank for the only process. Pass it use_cpu=True."
        )


def _hash_of_packed_experts(model: Any) -> str:
    digest = hashlib.sha256()
    for module in model.modules():
        if isinstance(module, PackedExperts):
            for tensor in module.contents():
                digest.update(bytes_of(tensor))
    digests = [digest.hexdigest()]
    if (lockstep := lockstep_of(model)) is not None:
        digests *= lockstep.group.size()
        dist.all_gather_object(digests, digest.hexdigest(), lockstep.group)
    return "".join(digests)
