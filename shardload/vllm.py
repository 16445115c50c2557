"""vLLM's trainer engine `shardload`: `Servers` for a framework that has a client and a `WeightSource` of vLLM's."""

import dataclasses
from typing import Any, ClassVar, Self
from urllib.parse import urlsplit

from vllm.distributed.weight_transfer.base import TrainerInitInfo, TrainerWeightTransferEngine

from shardload.allow import Allow
from shardload.checkpoint.stream import Selection
from shardload.choices import Rounding
from shardload.engines.vllm import register_trainer_engine
from shardload.engines.vllm.hooks import NAME
from shardload.engines.vllm.weight_sources import weights_in
from shardload.errors import LayoutError, RankError
from shardload.ranks.addresses import own_address_towards
from shardload.ranks.communicator import Group, Timeout, together
from shardload.serving.endpoints import refusal_of
from shardload.serving.fleet import Fleet, FleetOptions, or_whole_job
from shardload.sharding.shard import Report

__all__ = ["ShardloadInitInfo"]


@dataclasses.dataclass
class ShardloadInitInfo(TrainerInitInfo):  # type: ignore[misc]
    """But for `config`, the fields are as for `Servers`."""

    backend: ClassVar[str] = NAME

    config: Any = None
    """The trained model's. By default that of a `ModuleSource`'s module, or else the server's own."""
    group: Group = None
    select: Selection = None
    timeout: Timeout = None
    strict: bool = True
    staging_bytes: int | None = None
    rounding: Rounding = "dithered"
    allow: Allow = ()


class ShardloadTrainerEngine(TrainerWeightTransferEngine):  # type: ignore[misc]
    """Every rank of the trainer makes its calls."""

    init_info_cls = ShardloadInitInfo
    _fleet: Fleet

    @classmethod
    def trainer_init(cls, init_info: ShardloadInitInfo, *, client: Any, source: Any = None) -> Self:
        info, group = init_info, or_whole_job(init_info.group)
        with together(group, info.timeout) as comm:
            if source is None:
                raise LayoutError(f"The {NAME} trainer engine needs a `source`, such as ModuleSource(model).")
            if info.rank != comm.rank:
                raise LayoutError(
                    f"`rank` is {info.rank}, but this process is rank {comm.rank} of {comm.size} in the trainer's "
                    "group. Pass the process group that these ranks count in, as `group`."
                )
            options = FleetOptions.of(
                info.select, info.timeout, info.strict, info.staging_bytes, info.rounding, info.allow
            )
            weights = weights_in(comm, source, info.config)
            if comm.rank == 0:
                _ClientEndpoint(client).greet()
        engine = cls(client=client, source=source, is_sender=info.is_sender, rank=info.rank)
        engine._fleet = Fleet(weights, group, options)
        return engine

    def send_weights(self) -> Report:
        return self._fleet.update({"vLLM": _ClientEndpoint(self.client)})

    def shutdown(self) -> None:
        self._fleet.disconnect()


class _ClientEndpoint:
    """A client of vLLM's, over HTTP, over Ray or in this process."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self.replicas = len(getattr(client, "handles", [client]))

    def greet(self) -> None:
        """A server with another backend refuses this, and might be harmed by the start of an update."""
        self._call("init_weight_transfer_engine", {"invitation": None})

    def probe(self, seconds: float) -> str:
        return own_address_towards(urlsplit(getattr(self._client, "base_url", "")).hostname)

    def update(self, request: dict[str, Any], version: str, seconds: float) -> None:
        self._call("start_weight_update")
        self._call("update_weights", request)
        self._call("finish_weight_update", version)

    def _call(self, method: str, *args: Any) -> None:
        try:
            getattr(self._client, method)(*args)
        except Exception as error:
            if (response := getattr(error, "response", None)) is not None:
                raise refusal_of(response.status_code, response.text) from error
            raise RankError(f"vLLM's {method} failed: {error}") from error


register_trainer_engine()  # a trainer's process has not loaded vLLM's plugins
