"""TRL's GRPO and RLOO trainers, which update their vLLM server through `Servers`, in whatever format it serves.

TRL has no hook for that. So some names in its modules are swapped while a trainer is made, and are then put back.
"""

from collections.abc import Callable
from contextlib import nullcontext
from types import ModuleType
from typing import Any

from shardload.errors import LayoutError, RankError, warn
from shardload.models.private_names import require_names
from shardload.models.swapping import swapped
from shardload.serving.servers import Servers
from shardload.versions import require

require("trl", "shardload.trl", oldest="1.21")

from accelerate.utils import broadcast_object_list, gather_object  # noqa: E402
from transformers import Trainer  # noqa: E402
from trl.distributed import DistributedBackend  # noqa: E402
from trl.generation import vllm_client, vllm_generation  # noqa: E402
from trl.trainer import grpo_trainer, rloo_trainer  # noqa: E402

from shardload.training.trainers import read_checkpoints_with_shardload  # noqa: E402

__all__ = ["GRPOTrainer", "RLOOTrainer"]

_PRIVATE_NAMES = {
    grpo_trainer: ["VLLMGeneration"],
    rloo_trainer: ["VLLMGeneration"],
    vllm_client: ["VLLMClient", "is_vllm_available", "_HAS_GENERATE_LOGPROBS"],
    vllm_generation.VLLMGeneration: ["_init_vllm", "sync_weights", "generate"],
    vllm_client.VLLMClient: ["_get", "check_server", "generate"],
}
_STORE_OPTIONS = ("store", "like", "full_every", "keep", "storage_options")
_RATIO_METRIC, _LEAST_RATIO = "sampling/importance_sampling_ratio/mean", 0.1  # it is near 1 in a sound run

for _owner, _names in _PRIVATE_NAMES.items():
    require_names("trl", _owner, _names)


def _server_has_vllm(min_version: str | None = None) -> bool:
    """TRL asks for the vLLM of its own process. Only the server's matters here, and the plugin needs a recent one."""
    return True


class _PatientClient(vllm_client.VLLMClient):  # type: ignore[misc]
    """TRL's client, which needs no vLLM in this process, and waits for a server that restarts."""

    def __init__(self, url: str, timeout: float) -> None:
        self._timeout = timeout
        with swapped(vars(vllm_client), is_vllm_available=_server_has_vllm):
            super().__init__(url, connection_timeout=timeout)

    def weight_version(self) -> str:
        return str(self._patiently(self._get, f"{self.base_url}/weight_info")["weight_version"])

    def generate(self, *args: Any, **options: Any) -> Any:
        with swapped(vars(vllm_client), _HAS_GENERATE_LOGPROBS=True):
            return self._patiently(super().generate, *args, **options)

    def _patiently(self, request: Callable[..., Any], *args: Any, **options: Any) -> Any:
        try:
            return request(*args, **options)
        except OSError:
            self.check_server(self._timeout)
            return request(*args, **options)


class _ServerGeneration(vllm_generation.VLLMGeneration):  # type: ignore[misc]
    """Gives a trainer only completions that its own latest update has generated."""

    def __init__(self, ranks_per_batch: int, store_options: dict[str, Any], **options: Any) -> None:
        self._ranks_per_batch, self._store_options = ranks_per_batch, store_options
        self._version = 0
        self._servers: Servers | None = None
        super().__init__(**options)

    def _init_vllm(self) -> None:
        _check_readable(self.model, self.accelerator)
        self._url = (self.server_base_url or f"http://{self.server_host}:{self.server_port}").rstrip("/")
        self._on_first_rank(self._make_client)

    def _make_client(self) -> None:
        self.vllm_client = _PatientClient(self._url, self.server_timeout)

    def sync_weights(self) -> None:
        if self._servers is None:
            self._servers = Servers(self.model, [self._url], **self._store_options)
        try:
            self._update(self._servers)
        except RankError as error:
            if error.rank is not None:  # a rank of the trainer has failed, and not the server
                raise
            self._update(self._servers)

    def _update(self, servers: Servers) -> None:
        """It waits for a server that restarts. Versions go on from the server's, so no two trainers use the same."""
        served = self._on_first_rank(lambda: self.vllm_client.weight_version())
        following = 1 + max(self._version, int(served) if served.isdecimal() else 0)
        self._version = servers.update(None if self._store_options else following).version or 0

    def disconnect(self) -> None:
        if self._servers is not None:
            self._servers.close()
        self._servers = None

    def generate(self, *args: Any, **options: Any) -> Any:
        """A server that has restarted since the update answers from its checkpoint, and TRL would not notice."""
        for _ in range(2):
            completions = self._generate_for_each_batch(*args, **options)
            served = self._on_first_rank(lambda: self.vllm_client.weight_version())
            if served == str(self._version):
                return completions
            self.sync_weights()
        raise RankError(
            f"Twice in a row, the server at {self._url} lost this trainer's weights while it generated. See whether it "
            "keeps restarting, and that no other trainer uses it."
        )

    def _generate_for_each_batch(self, prompts: list[Any], images: list[Any] | None, *args: Any, **options: Any) -> Any:
        """Ranks that share a batch must get the same completions, and TRL would sample for each of them."""
        if self._ranks_per_batch == 1:
            return super().generate(prompts, images, *args, **options)
        rank = self.accelerator.process_index
        first = rank - rank % self._ranks_per_batch
        if rank != first:
            prompts, images = [], None
        return gather_object([super().generate(prompts, images, *args, **options)])[first]

    def _on_first_rank(self, call: Callable[[], Any]) -> Any:
        """Only that rank has a client. Every rank returns the call's result, or raises."""
        result, failure = None, None
        if self.accelerator.is_main_process:
            try:
                result = call()
            except Exception as error:
                failure = error
        result, message = broadcast_object_list([result, None if failure is None else str(failure)])
        if message is not None:
            raise failure or RankError(f"Rank 0 failed: {message}", 0)
        return result


def _check_readable(model: Any, accelerator: Any) -> None:
    """Refuse a model whose parameters do not hold its weights' values."""
    backend = DistributedBackend(accelerator)
    if backend.zero_stage == 3:
        raise LayoutError("shardload.trl cannot read weights that DeepSpeed's ZeRO-3 has divided. Use FSDP2.")
    if backend.fsdp_version == 1:
        raise LayoutError("shardload.trl cannot read the flat parameters of FSDP1. Set FSDP's version to 2.")
    if getattr(model, "is_quantized", False):
        method = getattr(model.quantization_method, "value", model.quantization_method)
        raise LayoutError(
            f"shardload.trl cannot read weights that transformers keeps quantized with {method}. Load the model with "
            "shardload.from_pretrained, which decodes them, or with packed=True keeps its experts packed."
        )


class _ServerTrainer(Trainer):  # type: ignore[misc]
    """It comes before TRL's trainer among a class's bases."""

    _trl_module: ModuleType

    def __init__(self, model: Any, reward_funcs: Any = None, args: Any = None, *others: Any, **options: Any) -> None:
        self._uses_server = args is not None and args.use_vllm and args.vllm_mode == "server"
        given = {name: options.pop(name, None) for name in _STORE_OPTIONS}
        self._store_options = {name: option for name, option in given.items() if option is not None}
        if self._store_options and not (self._uses_server and {"store", "like"} <= self._store_options.keys()):
            raise LayoutError('To publish versions, pass both `store` and `like`, and set vllm_mode="server".')
        stand_ins = {"VLLMGeneration": self._make_generation, "is_vllm_available": _server_has_vllm}
        with swapped(vars(self._trl_module), **stand_ins) if self._uses_server else nullcontext():
            super().__init__(model, reward_funcs, args, *others, **options)
        if self._uses_server:
            require_names("trl", self, ["_last_loaded_step"])
            read_checkpoints_with_shardload(self)

    def _make_generation(self, **options: Any) -> _ServerGeneration:
        require_names("trl", self, ["_tp_size"])
        return _ServerGeneration(self._tp_size, self._store_options, **options)

    def train(self, *args: Any, **options: Any) -> Any:
        if self._uses_server:
            self.vllm_generation.disconnect()  # the Trainer may now shard, cast or move the model
            self._last_loaded_step = -1
        return super().train(*args, **options)

    def evaluation_loop(self, *args: Any, **options: Any) -> Any:
        """TRL updates only at a new step. But outside of `train`, as by loading the best model, weights change too."""
        if self._uses_server and not self.is_in_train:
            self._last_loaded_step = -1
        return super().evaluation_loop(*args, **options)


class GRPOTrainer(_ServerTrainer, grpo_trainer.GRPOTrainer):  # type: ignore[misc]
    """TRL's `GRPOTrainer`, with its arguments. With `vllm_mode="server"`, shardload updates the server."""

    _trl_module = grpo_trainer

    def log(self, *args: Any, **options: Any) -> None:
        super().log(*args, **options)
        ratio = self.state.log_history[-1].get(_RATIO_METRIC)
        if self._uses_server and ratio is not None and ratio < _LEAST_RATIO and self.is_world_process_zero():
            warn(
                f"The importance sampling ratios average below {_LEAST_RATIO}, so most completions hardly count. A "
                "quantized server differs from the trainer at every token, and a sequence's ratio multiplies those "
                'differences. Set vllm_importance_sampling_mode="token_truncate", or serve a finer format.'
            )


class RLOOTrainer(_ServerTrainer, rloo_trainer.RLOOTrainer):  # type: ignore[misc]
    """TRL's `RLOOTrainer`, with its arguments. With `vllm_mode="server"`, shardload updates the server."""

    _trl_module = rloo_trainer
