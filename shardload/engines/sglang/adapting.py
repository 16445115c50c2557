"""The hooks that are applied only once a process has asked for shardload."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry

from shardload.engines.sglang.hooks import (
    DEFAULT_LOADER,
    DRAFT_EMBEDDING,
    IPC_UPDATE,
    NAME,
    ORIGIN,
    UNPACK,
    USES_THREADS,
    hook,
)

_keeps_to_thread = ContextVar("keeps_to_thread", default=False)


@cache
def adapt_sglang() -> None:
    hook(USES_THREADS, "AROUND", _uses_threads)
    # LoRA adapters, and a pipelined draft model's embedding, are read by SGLang's loader with the server's config.
    hook(DEFAULT_LOADER, "AROUND", lambda original, loader, load_config: original(loader, usual_config(load_config)))
    hook(DRAFT_EMBEDDING, "AROUND", _draft_embedding_files)
    # Each of SGLang's own updates begins with one of these.
    hook(UNPACK, "BEFORE", lambda model, device: _note_overwriting(model))
    hook(IPC_UPDATE, "BEFORE", lambda updater, request: _note_overwriting(updater.get_model()))
    HookRegistry.apply_hooks()


def usual_config(load_config: Any) -> Any:
    """Return a config that SGLang's own loader accepts, in place of one that asks for shardload's."""
    if getattr(load_config.load_format, "format_name", None) != NAME:
        return load_config
    return dataclasses.replace(load_config, load_format="auto", model_loader_extra_config={})


@contextmanager
def on_this_thread() -> Iterator[None]:
    """Keep DeepSeek's and LongCat's loaders from using their thread pools, whose copies would not be batched."""
    token = _keeps_to_thread.set(True)
    try:
        yield
    finally:
        _keeps_to_thread.reset(token)


def _note_overwriting(model: Any) -> None:
    if origin := getattr(model, ORIGIN, None):
        origin.is_overwritten = True


def _uses_threads(original: Callable[[Any], bool], weight: Any) -> bool:
    return not _keeps_to_thread.get() and original(weight)


def _draft_embedding_files(original: Callable[..., Any], *args: Any, load_config: Any, **options: Any) -> Any:
    return original(*args, load_config=usual_config(load_config), **options)
