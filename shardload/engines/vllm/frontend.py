"""An update as vLLM's frontends see it: the server holds its requests, and an `LLM` with torn weights raises."""

import asyncio
import dataclasses
from collections.abc import Callable
from typing import Any

from shardload.engines.vllm.hooks import TORN, is_invitation
from shardload.errors import LayoutError

_TURN = "shardload_turn"


async def update_while_paused(original: Callable[..., Any], engine: Any, request: Any) -> None:
    """The server pauses and resumes itself, so that it goes on even if the trainer dies."""
    if not is_invitation(request.update_info):
        return await original(engine, request)  # type: ignore[no-any-return]
    info = request.update_info | {"engines": len(engine.engine_core.core_engines)}

    async def update() -> None:
        async with vars(engine).setdefault(_TURN, asyncio.Lock()):
            was_paused = await engine.is_paused()
            try:
                if not was_paused:
                    await engine.pause_generation(mode="keep")
                await original(engine, dataclasses.replace(request, update_info=info))
            finally:
                if not was_paused:
                    await engine.resume_generation()

    await asyncio.shield(update())


def step_unless_torn(original: Callable[..., Any], engine: Any) -> Any:
    """vLLM would return such a request as a completion with no tokens."""
    outputs = original(engine)
    for output in outputs:
        completions = output.outputs if isinstance(output.outputs, list) else []  # a pooling model has none
        if any(completion.stop_reason == TORN for completion in completions):
            engine.abort_request(list(engine.output_processor.request_states), internal=True)
            raise LayoutError(TORN)
    return outputs
