"""vLLM's weight transfer backend `shardload`: each worker is a receiving rank of a `WeightSync`."""

import dataclasses
from typing import Any

import torch.distributed as dist
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo
from vllm.model_executor.model_loader.reload.direct import reloads_directly

from shardload import devices
from shardload.allow import Allow, allowing
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.tensors import from_tensors
from shardload.engines.syncing import EngineModel
from shardload.engines.vllm.hooks import NAME
from shardload.engines.vllm.loader import VllmLoader, logger
from shardload.engines.vllm.reloading import DirectReload
from shardload.errors import LayoutError, as_flag
from shardload.ranks.communicator import Communicator
from shardload.ranks.joining import join_group
from shardload.sync.sync import WeightSync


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
    """The engine core reads it, in `adapting.py`."""


@dataclasses.dataclass
class UpdateInfo(WeightTransferUpdateInfo):  # type: ignore[misc]
    """The schedule is fixed, so an update needs nothing."""


class ShardloadTransfer(WeightTransferEngine):  # type: ignore[misc]
    init_info_cls, update_info_cls = InitInfo, UpdateInfo
    supports_draft_weight_update = False
    _sync: WeightSync | None = None
    _group: Any = None
    _origin: object = None
    """The checkpoint for which the destination was made. A reload from disk may replace it."""

    @property
    def is_whole(self) -> bool:
        return self._origin is None or not self._reload.is_unfinished

    def init_transfer_engine(self, info: InitInfo) -> None:
        as_flag("reset_prefix_cache", info.reset_prefix_cache)
        self.shutdown()
        origin = self.model_config.model, self.model_config.revision
        if self._origin != origin:
            self._reload = DirectReload(self.model, self.vllm_config, self.model_config, self.device)
            self._origin = origin
            self._destination = EngineModel(self.model, self._shown, self._reload)
        parallel = self.parallel_config
        rank = info.rank_offset + parallel.data_parallel_index * parallel.world_size + parallel.rank
        with allowing(info.allow):
            self._group = join_group(
                info.address, rank, info.world_size, key=info.key, backend=info.backend, timeout=info.timeout
            )
            options = {"group": self._group, "timeout": info.timeout}
            source = from_tensors({}, None, **options)
            self._sync = WeightSync(self._destination, source, strict=info.strict, **options)

    def start_weight_update(self) -> None:
        """The reload waits for the sync's checks, so that a refused update leaves the model as it is."""
        if self._sync is None:
            raise LayoutError("Call init_weight_transfer_engine first, while the trainer builds its WeightSync.")

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(self.parse_update_info(update_info))
        devices.synchronize(self.device)  # vLLM's own method would raise on a CPU

    def receive_weights(self, update_info: UpdateInfo) -> None:
        assert self._sync is not None
        report = self._sync.run()
        self._destination.load_delivered()
        logger.info("shardload: received %s bytes in %.2f seconds.", f"{report.bytes_received:,}", report.seconds)

    def finish_weight_update(self) -> None:
        if not self.is_whole:
            raise LayoutError("The last update failed halfway. Connect again, and send one that succeeds.")

    def shutdown(self) -> None:
        group, self._group, self._sync = self._group, None, None
        if group in dist.distributed_c10d._world.pg_map:  # destroying the default group destroys all
            dist.destroy_process_group(group)

    def _shown(self) -> tuple[Checkpoint, list[Any]]:
        if not reloads_directly(self.model):
            raise LayoutError(
                f"The {NAME} backend needs vLLM's direct reloads. Leave VLLM_RELOAD_MODE at auto, and serve without "
                "LoRA, offloading or online quantization."
            )
        if self.parallel_config.enable_eplb:
            raise LayoutError(f"The {NAME} backend writes each expert to a fixed slot. Serve without --enable-eplb.")
        config = self.vllm_config.load_config
        options = config.model_loader_extra_config if config.load_format == NAME else {}
        loader = VllmLoader(dataclasses.replace(config, load_format=NAME, model_loader_extra_config=options))
        checkpoints, tensors, _ = loader.gather(Communicator(), self.model, self.model_config)
        if not checkpoints:
            raise LayoutError(f"{self.model_config.model} has no safetensors files, which the {NAME} backend needs.")
        return checkpoints[0], tensors
