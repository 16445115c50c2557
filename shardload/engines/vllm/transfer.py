"""vLLM's weight transfer backend `shardload`: each worker is a receiving rank of a `WeightSync`."""

import copy
import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from vllm.config import set_current_vllm_config
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.model_loader.reload.direct import reloads_directly

from shardload import devices
from shardload.allow import Allow, allowing
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.engines.forms import ShownTensor
from shardload.engines.syncing import EngineModel
from shardload.engines.vllm.condition import Condition
from shardload.engines.vllm.hooks import NAME
from shardload.engines.vllm.loader import VllmLoader, logger
from shardload.engines.vllm.placement import check_experts_stay
from shardload.engines.vllm.reloading import DirectReload
from shardload.errors import LayoutError, as_flag, listing
from shardload.models.accounting import Claims
from shardload.ranks.communicator import Communicator
from shardload.ranks.joining import join_group
from shardload.serving.receiver import UpdateReceiver
from shardload.sync.destinations import SyncDestination
from shardload.sync.sync import WeightSync

_LOAD_FORMATS = (
    NAME,
    "auto",
    "dummy",
    "fastsafetensors",
    "hf",
    "instanttensor",
    "mistral",
    "runai_streamer",
    "safetensors",
)
"""After these, a load from the checkpoint loses nothing."""


@dataclasses.dataclass
class InitInfo(WeightTransferInitInfo):  # type: ignore[misc]
    address: str
    rank_offset: int
    """The rank of this server's first worker in the joined group."""
    world_size: int
    backend: str | None = None
    strict: bool = True
    timeout: float | None = None
    key: str | None = dataclasses.field(default=None, repr=False)
    allow: Allow = ()
    reset_prefix_cache: bool = True
    """The engine core reads it, in `core.py`."""


@dataclasses.dataclass
class UpdateInfo(WeightTransferUpdateInfo):  # type: ignore[misc]
    """After `init_weight_transfer_engine`, the schedule is fixed and an update needs nothing."""

    invitation: dict[str, Any] | None = dataclasses.field(default=None, repr=False)
    """From `Servers` or the trainer engine, which need no other call to connect."""
    following: dict[str, Any] | None = dataclasses.field(default=None, repr=False)
    """A request to follow a store."""
    version: str | None = None
    """The engine core reads it, in `core.py`."""
    engines: int = 1
    """How many data-parallel engines get this call. The frontend sets it."""


class _Refusal(SyncDestination):
    """It stands in for a model that cannot be updated, so that every rank of the sync learns why."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def match(self, source: Checkpoint) -> Claims:
        raise self._error


class ShardloadTransfer(WeightTransferEngine):  # type: ignore[misc]
    """A worker makes it straight after its load. Its loader is recorded then, when a reload changes no weight."""

    init_info_cls, update_info_cls = InitInfo, UpdateInfo
    supports_draft_weight_update = False

    def __init__(self, config: Any, vllm_config: Any, device: torch.device, model: torch.nn.Module) -> None:
        super().__init__(config, vllm_config, device, model)
        self.guard: Callable[[], AbstractContextManager[None]] = nullcontext
        """It makes a block one of the worker's updates. `core.py` sets it once the worker serves."""
        self._condition = Condition(model, vllm_config.load_config)
        self._reload = DirectReload(model, vllm_config, device, self._condition)
        self._destination: EngineModel | None = None
        self._stamps: list[str] = []
        """Those of the destination's files, when the model was last loaded."""
        self._origin = self._current_origin()
        """The checkpoint for which the destination was made. A reload from disk may replace it."""
        self._sync: WeightSync | None = None
        self._outdated: set[str] = set()
        """The sync would undo a reload of these tensors."""
        self._was_given_tensors = False
        """Its last reload was from tensors, and not from its files."""
        self._group: Any = None
        self._receiver = UpdateReceiver(logger.info)
        if vllm_config.load_config.load_format == "dummy":
            _reset_attention_scales(model)
        try:
            self._record()
        except Exception as error:
            if not self.is_whole:
                raise
            logger.warning("shardload: no trainer can connect. %s", error)

    @property
    def is_whole(self) -> bool:
        return self._reload.damage is None

    def note_reload(self, weights_iterator: object = None, *args: object, **options: object) -> None:
        """vLLM has loaded all of the weights itself. The arguments are those of its `reload_weights`."""
        self._condition.damage, self._was_given_tensors = None, weights_iterator is not None
        self._receiver.disconnect()  # its sync would put back the earlier values of what it leaves out
        if self._destination is not None:
            self._stamps = self._destination.file_stamps()
            self._outdated |= self._destination.kept
            self._destination.note_reload(is_from_checkpoint=not self._was_given_tensors)
            self._outdated |= self._destination.kept

    def init_transfer_engine(self, info: InitInfo) -> None:
        as_flag("reset_prefix_cache", info.reset_prefix_cache)
        self.shutdown()
        try:
            destination: SyncDestination = self._current_destination()
        except Exception as error:
            destination = _Refusal(error)
        rank = info.rank_offset + self._worker
        with allowing(info.allow):
            self._group = join_group(
                info.address, rank, info.world_size, key=info.key, backend=info.backend, timeout=info.timeout
            )
            self._sync = WeightSync(destination, {}, group=self._group, strict=info.strict, timeout=info.timeout)

    def start_weight_update(self) -> None:
        """The reload waits for the sync's checks, so that a refused update leaves the model as it is."""

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(self.parse_update_info(update_info))
        devices.synchronize(self.device)  # vLLM's own method would raise on a CPU

    def fetch(self, request: dict[str, Any], waits: bool) -> bool:
        """Fetch a store's version in the background. Return whether that has ended."""
        self._leave_group()
        return self._receiver.from_store(self._current_destination()).fetch(request, waits)

    def receive_weights(self, update_info: UpdateInfo) -> None:
        if update_info.invitation is None and update_info.following is None:
            self._run_own_sync()
            return
        self._condition.check_awake("to update them")
        self._leave_group()
        destination = self._current_destination()
        if update_info.invitation is not None:
            workers = update_info.engines * self.parallel_config.world_size
            self._receiver.take(update_info.invitation, destination, self._worker, workers)
        elif update_info.following is not None:
            self._receiver.from_store(destination).write(update_info.following)

    def _run_own_sync(self) -> None:
        if self._sync is None or self._destination is None:
            raise LayoutError("Call init_weight_transfer_engine first, while the trainer builds its WeightSync.")
        self._condition.check_awake("to update them")
        origin = self._current_origin()
        undone = self._outdated if origin == self._origin else self._destination.left_out
        if undone:
            raise LayoutError(
                "vLLM has reloaded its weights since the trainer connected, and this update would undo that for "
                f"{listing(sorted(undone), 3)}, which the trainer leaves out. Connect again."
            )
        report = self._sync.run()
        self._origin = origin  # nothing is left of any other checkpoint
        self._destination.load_delivered()
        logger.info("shardload: received %s bytes in %.2f seconds.", f"{report.bytes_received:,}", report.seconds)

    def finish_weight_update(self) -> None:
        if not self.is_whole:
            raise LayoutError(
                f"{self._reload.damage}. Send an update that succeeds. After a failure, connect again first."
            )

    def shutdown(self) -> None:
        self._receiver.disconnect()
        self._leave_group()

    @property
    def _worker(self) -> int:
        parallel = self.parallel_config
        return int(parallel.data_parallel_index * parallel.world_size + parallel.rank)

    def _leave_group(self) -> None:
        group, self._group, self._sync, self._outdated = self._group, None, None, set()
        if group in dist.distributed_c10d._world.pg_map:  # destroying the default group destroys all
            dist.destroy_process_group(group)

    def _current_origin(self) -> tuple[str, str | None, list[str]]:
        return self.vllm_config.model_config.model, self.vllm_config.model_config.revision, self._stamps

    def _current_destination(self) -> EngineModel:
        """Only a reload from another checkpoint, or a loader that has failed, calls for a new recording."""
        if self._destination and self._destination.can_replay and self._origin == self._current_origin():
            return self._destination
        return self._record()

    def _check_settings(self) -> None:
        check_experts_stay(self.parallel_config)
        if not reloads_directly(self.model):
            raise LayoutError(
                f"The {NAME} backend needs vLLM's direct reloads. Leave VLLM_RELOAD_MODE at auto, and serve without "
                "LoRA, offloading or online quantization."
            )
        if (load_format := self.vllm_config.load_config.load_format) not in _LOAD_FORMATS:
            raise LayoutError(
                f"The {NAME} backend loads the model's safetensors files, and --load-format {load_format} may have "
                f"given it other weights. Use one of {', '.join(_LOAD_FORMATS)}."
            )

    def _record(self) -> EngineModel:
        self._check_settings()
        path = self.vllm_config.model_config.model
        self._condition.check_awake(f"to record how it loads {path}")
        if self._was_given_tensors and self.is_whole:
            raise LayoutError(
                f"Connecting must load {path} once more, which would replace the tensors that reload_weights has "
                "since been given. Call reload_weights with no arguments first."
            )
        self._destination, damage = None, self._reload.damage
        with self.guard(), set_current_vllm_config(self.vllm_config):
            self._destination = EngineModel(self.model, self._shown, self._reload)
            self._condition.damage = damage  # the checkpoint's values are no substitute for an update that was lost
        self._stamps = self._destination.file_stamps()
        self._origin = self._current_origin()
        return self._destination

    def _shown(self) -> tuple[Checkpoint, list[ShownTensor]]:
        config, model_config = self.vllm_config.load_config, self.vllm_config.model_config
        options = config.model_loader_extra_config if config.load_format == NAME else {}
        loader = VllmLoader(dataclasses.replace(config, load_format=NAME, model_loader_extra_config=options))
        checkpoints, tensors, _ = loader.gather(Communicator(), self.model, model_config)
        if not checkpoints:
            raise LayoutError(f"{model_config.model} has no safetensors files, which the {NAME} backend needs.")
        return checkpoints[0], tensors


def _reset_attention_scales(model: torch.nn.Module) -> None:
    """A dummy load makes them random, and most checkpoints have none to replace them."""
    for layer in model.modules():
        if isinstance(method := getattr(layer, "quant_method", None), BaseKVCacheMethod):
            blank = copy.copy(layer)
            blank._parameters = {}
            method.create_weights(blank)
            defaults = dict(blank.named_parameters(recurse=False))
            for name, scale in layer.named_parameters(recurse=False):
                if name in defaults:
                    scale.data.copy_(defaults[name])
