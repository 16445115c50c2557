"""The HTTP process's half of an update."""

import asyncio
import copy
from collections.abc import Callable
from functools import cache
from typing import Any

from sglang.srt.managers.io_struct import PluginWeightUpdateReqOutput
from sglang.srt.managers.tokenizer_manager import ServerStatus
from sglang.srt.plugins.hook_registry import HookRegistry

from shardload.engines.sglang.hooks import FETCH, FRONTEND_RELOAD, FRONTEND_UPDATE, NAME, TORN, hook
from shardload.errors import RankError, ShardloadError

_IS_TORN = "shardload_is_torn"
_POLL_SECONDS = 0.05


@cache
def adapt_frontend() -> None:
    hook(FRONTEND_UPDATE, "AROUND", _pass_update_on)
    hook(FRONTEND_RELOAD, "AROUND", _reload_from_disk)
    HookRegistry.apply_hooks()


async def _pass_update_on(original: Callable[..., Any], manager: Any, update: Any, request: Any = None) -> Any:
    """SGLang's own method would refuse replicas, and wait for every running request to end."""
    if update.handler != NAME:
        return await original(manager, update, request)
    if str(manager.server_args.load_format).lower() != NAME:
        return PluginWeightUpdateReqOutput(success=False, message=f"Start SGLang with --load-format {NAME}.")
    manager.auto_create_handle_loop()
    if "store" in update.payload:
        try:
            await _fetch(manager, update)
        except ShardloadError as error:
            return PluginWeightUpdateReqOutput(success=False, message=str(error))
    replies = await manager.plugin_weight_update_communicator(update)
    failure = next((reply for reply in replies if not reply.success), None)
    if any(TORN in reply.message for reply in replies):
        _report_torn(manager)
    if failure:
        return failure
    _report_whole(manager)
    if manager.mm_processor is not None:
        manager.mm_processor.clear_preprocess_cache()
    manager._update_weight_version_if_provided(update.weight_version)
    return replies[0]


async def _reload_from_disk(original: Callable[..., Any], manager: Any, *args: Any, **options: Any) -> Any:
    reply = await original(manager, *args, **options)
    has_succeeded = reply[0]
    if has_succeeded:
        _report_whole(manager)
    return reply


def _report_torn(manager: Any) -> None:
    """With any other status, /health would take a worker's refusal for a sign of health."""
    setattr(manager, _IS_TORN, True)
    manager.server_status = ServerStatus.Starting


def _report_whole(manager: Any) -> None:
    if vars(manager).pop(_IS_TORN, False):
        manager.server_status = ServerStatus.Up


async def _fetch(manager: Any, update: Any) -> None:
    """Give the update its version, and have the workers fetch that while they generate."""
    from shardload.serving.store_receiver import with_version

    update.payload = await asyncio.to_thread(with_version, update.payload)
    update.weight_version = str(update.payload["version"])
    asking = copy.copy(update)
    asking.payload = {FETCH: update.payload}
    while True:
        replies = await manager.plugin_weight_update_communicator(asking)
        if failure := next((reply for reply in replies if not reply.success), None):
            raise RankError(failure.message)
        if not any(reply.message == FETCH for reply in replies):
            return
        await asyncio.sleep(_POLL_SECONDS)
