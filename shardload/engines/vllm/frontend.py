"""An update as vLLM's frontends see it: the server holds its requests, and an `LLM` with torn weights raises."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from shardload.engines.vllm.hooks import FETCH, TORN, is_invitation, names_store
from shardload.errors import LayoutError

_TURN = "shardload_turn"
_POLL_SECONDS = 0.05


async def update_while_paused(original: Callable[..., Any], engine: Any, request: Any) -> None:
    """The server pauses and resumes itself, so that it goes on even if the trainer dies."""
    follows_store = names_store(request.update_info)
    if not (follows_store or is_invitation(request.update_info)):
        return await original(engine, request)  # type: ignore[no-any-return]

    async def update() -> None:
        async with vars(engine).setdefault(_TURN, asyncio.Lock()):
            if follows_store:
                info = await _fetched(engine, request.update_info)
            else:
                info = request.update_info | {"engines": len(engine.engine_core.core_engines)}
            async with _paused(engine):
                if follows_store:  # only the first of its data-parallel engines has said that it is ready
                    await engine.collective_rpc(FETCH, args=(info, True))
                await original(engine, dataclasses.replace(request, update_info=info))

    await asyncio.shield(update())


async def _fetched(engine: Any, request: dict[str, Any]) -> dict[str, Any]:
    """Have the workers fetch a store's version while they generate. Return the request for that version."""
    from shardload.serving.store_receiver import with_version

    request = await asyncio.to_thread(with_version, request)
    while not all(await engine.collective_rpc(FETCH, args=(request, False))):
        await asyncio.sleep(_POLL_SECONDS)
    return request


@asynccontextmanager
async def _paused(engine: Any) -> AsyncIterator[None]:
    was_paused = await engine.is_paused()
    try:
        if not was_paused:
            await engine.pause_generation(mode="keep")
        yield
    finally:
        if not was_paused:
            await engine.resume_generation()


def step_unless_torn(original: Callable[..., Any], engine: Any) -> Any:
    """vLLM would return such a request as a completion with no tokens."""
    outputs = original(engine)
    for output in outputs:
        completions = output.outputs if isinstance(output.outputs, list) else []  # a pooling model has none
        if any(completion.stop_reason == TORN for completion in completions):
            engine.abort_request(list(engine.output_processor.request_states), internal=True)
            raise LayoutError(TORN)
    return outputs
