"""The HTTP process's half of an update."""

from collections.abc import Callable
from functools import cache
from typing import Any

from sglang.srt.managers.io_struct import PluginWeightUpdateReqOutput
from sglang.srt.plugins.hook_registry import HookRegistry

from shardload.engines.sglang.hooks import FRONTEND_UPDATE, NAME, hook


@cache
def adapt_frontend() -> None:
    hook(FRONTEND_UPDATE, "AROUND", _pass_update_on)
    HookRegistry.apply_hooks()


async def _pass_update_on(original: Callable[..., Any], manager: Any, update: Any, request: Any = None) -> Any:
    """SGLang's own method would refuse replicas, and wait for every running request to end."""
    if update.handler != NAME:
        return await original(manager, update, request)
    if str(manager.server_args.load_format).lower() != NAME:
        return PluginWeightUpdateReqOutput(success=False, message=f"Start SGLang with --load-format {NAME}.")
    manager.auto_create_handle_loop()
    replies = await manager.plugin_weight_update_communicator(update)
    if failure := next((reply for reply in replies if not reply.success), None):
        return failure
    if manager.mm_processor is not None:
        manager.mm_processor.clear_preprocess_cache()
    manager._update_weight_version_if_provided(update.weight_version)
    return replies[0]
