"""The parts of SGLang that the plugin relies on. Several are private, so only the tested release is accepted."""

from collections.abc import Callable, Iterable
from importlib import import_module
from pkgutil import resolve_name
from typing import Any

from shardload.engines import exists
from shardload.errors import listing
from shardload.versions import release_of

NAME = "shardload"
TESTED = "1.0.1"
ORIGIN = "shardload_origin"
"""The attribute in which a model keeps its `CompleteLoad`."""
TORN = "The last weight update failed halfway, so this server answers nothing until an update completes."

_REGISTRY, _LOADER = "sglang.srt.plugins.hook_registry", "sglang.srt.model_loader.loader"
LOAD_CONFIG = "sglang.srt.configs.load_config.LoadConfig.__init__"
DEFAULT_LOADER = f"{_LOADER}.DefaultModelLoader.__init__"
USES_THREADS = "sglang.srt.model_loader.utils.should_async_load"
DRAFT_EMBEDDING = "sglang.srt.speculative.pp_draft_embedding.prepare_checkpoint_files"
SECRET_FIELDS = "sglang.srt.server_args.SERVER_ARGS_SECRET_FIELD_NAMES"
PUBLISH = "sglang.srt.runtime_context.publish"
FETCH = "fetch"
"""The key of a request only to fetch from a store, and the reply's message while that goes on."""
FRONTEND_UPDATE = "sglang.srt.managers.tokenizer_control_mixin.TokenizerControlMixin.plugin_weight_update"
FRONTEND_RELOAD = "sglang.srt.managers.tokenizer_manager.TokenizerManager.update_weights_from_disk"
_UPDATES = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
SCHEDULER_UPDATE, RELEASE = f"{_UPDATES}.plugin_weight_update", f"{_UPDATES}.release_memory_occupation"
_UPDATER = "sglang.srt.model_executor.model_runner_components.weight_updater"
UNPACK = f"{_LOADER}.DefaultModelLoader.restore_weights_before_loading"
IPC_UPDATE = f"{_UPDATER}.WeightUpdater.update_weights_from_ipc"
_METHODS = (
    "Source.init_new _get_all_weights _get_weights_iterator _prepare_weights _filter_mtp_weights "
    "model_quant_config construct_model load_weights_and_postprocess load_weights_only postprocess_weights"
)

TO_REGISTER = (
    LOAD_CONFIG,
    SECRET_FIELDS,
    PUBLISH,
    "sglang.srt.arg_groups.choices.add_load_format_choices",
    f"{_REGISTRY}.HookRegistry.register",
    f"{_REGISTRY}.HookType",
)
"""SGLang has imported nearly all of these by the time it calls its plugins."""
NEEDED = (
    *TO_REGISTER,
    USES_THREADS,
    DRAFT_EMBEDDING,
    SCHEDULER_UPDATE,
    RELEASE,
    UNPACK,
    IPC_UPDATE,
    f"{_UPDATER}._discard_pending_weight_halves",
    "sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE._weight_loader_impl",
    "sglang.srt.configs.load_config.LoadConfig._verify_load_format",
    *(f"{_LOADER}.DefaultModelLoader.{method}" for method in _METHODS.split()),
    *(f"{_LOADER}.{name}" for name in ("TRIE_OUTPUT_HEAD_FILENAME", "get_model_loader")),
    *(f"sglang.srt.runtime_context.{name}" for name in ("get_exec", "get_model", "get_parallel")),
    *(
        f"sglang.srt.model_loader.weight_utils.{name}"
        for name in ("download_weights_from_hf", "maybe_add_mtp_safetensors")
    ),
)


def problem_with(names: Iterable[str]) -> str | None:
    """Return why the plugin cannot run on the installed SGLang, or None."""
    found = str(getattr(import_module("sglang"), "__version__", "of an unknown version"))
    is_tested = release_of(found) == release_of(TESTED)
    moved = [name for name in names if not exists(name)] if is_tested else []
    if is_tested and not moved:
        return None
    lacks = f", which lacks {listing(moved, 3)}" if moved else ""
    return (
        f"--load-format {NAME} relies on private parts of SGLang, and was tested with SGLang {TESTED}. This is SGLang "
        f"{found}{lacks}. Install the release sglang=={TESTED}, upgrade shardload, or use another --load-format."
    )


def hook(target: str, kind: str, function: Callable[..., Any]) -> None:
    """Ask SGLang to wrap one of its functions. Raise now if that is absent, where SGLang would log a traceback."""
    resolve_name(target)
    registry = import_module(_REGISTRY)
    registry.HookRegistry.register(target, function, getattr(registry.HookType, kind))
