"""The parts of vLLM that the plugin relies on, beyond its public registries. docs/architecture.md has them."""

from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from typing import Any

from shardload.errors import LayoutError, listing

NAME = "shardload"
TESTED = ("0.35.0", "0.36.0")

FORM = "shardload_form"
"""An attribute of the model's config, which reaches the workers. It is "" until one of them has chosen a form."""
KV_CACHE = "shardload_kv_cache_dtype"
"""Another such attribute: the dtype that the user gave, and not one that vLLM took from the checkpoint."""

FETCH = "shardload_fetch"
"""A call to the workers that is the plugin's own. It takes a store's request, and whether to wait."""
TORN = (
    "The weights are not whole, since an update has failed halfway. This engine answers again after one that succeeds."
)

# The methods that are replaced. vLLM has no hook for any of them.
PARSER_ERROR = "vllm.utils.argparse_utils.FlexibleArgumentParser.error"
CREATE_CONFIG = "vllm.engine.arg_utils.EngineArgs.create_engine_config"
CALL_WORKERS = "vllm.v1.engine.core.EngineCore.collective_rpc"
# These are replaced only in a process that uses the weight transfer backend.
UPDATE_WEIGHTS = "vllm.v1.engine.async_llm.AsyncLLM.update_weights"
STEP = "vllm.v1.engine.llm_engine.LLMEngine.step"

# The loggers that print vLLM's arguments, and get a filter.
STARTUP_LOGGER = "vllm.entrypoints.common.startup"
FRONTEND_LOGGER = "vllm.v1.utils"

_DEFAULT_LOADER = "vllm.model_executor.model_loader.default_loader.DefaultModelLoader"
NEEDED = (
    f"{STARTUP_LOGGER}.log_non_default_args",
    f"{FRONTEND_LOGGER}.RustFrontendProcessManager",
    f"{_DEFAULT_LOADER}.on_sleep",
    f"{_DEFAULT_LOADER}.on_wake_up",
    f"{_DEFAULT_LOADER}._prepare_weights",
    f"{_DEFAULT_LOADER}._get_weights_iterator",
    "vllm.model_executor.layers.fused_moe.RoutedExperts._map_global_expert_id_to_local_expert_id",
)
"""The functions that write those log lines or tell of a sleep, and the private methods that are called."""

# Private attributes of single objects. They exist only at run time, so `check_attributes` is called before their use.
WORKER_ATTRIBUTES = ("_weight_update_active", "_incomplete_weight_updates")
CORE_ATTRIBUTES = ("step_fn", "execute_dummy_batch")
SOURCE_ATTRIBUTES = ("_module",)
MODEL_ATTRIBUTES = ("_ckpt_modules",)


def info_in(args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Any:
    """Return the one argument of a call to the workers, or None."""
    return next(iter(args or (kwargs or {}).values()), None)


def is_invitation(info: object) -> bool:
    """Return whether a call comes from `Servers` or the trainer engine."""
    return isinstance(info, Mapping) and "invitation" in info


def names_store(info: object) -> bool:
    """Return whether a call asks to follow a version store."""
    return isinstance(info, Mapping) and "store" in info


def check_attributes(owner: Any, names: Iterable[str]) -> None:
    refuse_absent([f"{type(owner).__name__}.{name}" for name in names if not hasattr(owner, name)])


def refuse_absent(absent: list[str]) -> None:
    if absent:
        installed = getattr(import_module("vllm"), "__version__", "an unknown version")
        raise LayoutError(
            f"shardload's plugin is for vLLM {' and '.join(TESTED)}, and {installed} is installed. This vLLM lacks "
            f"{listing(absent)}. Install vllm=={TESTED[-1]}, or upgrade shardload."
        )
