"""What the plugin changes in vLLM: two log filters and some methods. They act only for those who use shardload."""

import json
import logging
from collections.abc import Callable, Mapping
from functools import cache, wraps
from pkgutil import resolve_name
from typing import Any

from shardload.engines import exists
from shardload.engines.masking import MASK, concealed
from shardload.engines.vllm.hooks import (
    CALL_WORKERS,
    CREATE_CONFIG,
    FETCH,
    FORM,
    FRONTEND_LOGGER,
    KV_CACHE,
    NAME,
    NEEDED,
    PARSER_ERROR,
    STARTUP_LOGGER,
    STEP,
    UPDATE_WEIGHTS,
    info_in,
    is_invitation,
    names_store,
    refuse_absent,
)
from shardload.errors import LayoutError

_EXTRA = "model_loader_extra_config"
_EXTRA_FLAG = "--model-loader-extra-config"
_FRONTEND_FLAG = " --args-json "
_OWN_KEYS = ("source", "storage_options")
_TRANSFER_CALLS = (
    "init_weight_transfer_engine",
    "start_weight_update",
    "update_weights",
    "finish_weight_update",
    "reload_weights",
    FETCH,
)


@cache
def adapt_vllm() -> list[str]:
    """Return the methods that this release of vLLM lacks. That must not stop those who do not use shardload."""
    logging.getLogger(STARTUP_LOGGER).addFilter(_mask_startup_line)
    logging.getLogger(FRONTEND_LOGGER).addFilter(_mask_frontend_line)
    return _wrap_all(_WRAPPERS)


def check_adapted() -> None:
    """Raise if vLLM lacks a method that is replaced, or a private one that is called."""
    refuse_absent([*adapt_vllm(), *(name for name in NEEDED if not exists(name))])


def _wrap_all(wrappers: Mapping[str, Callable[..., Any]]) -> list[str]:
    absent = []
    for target, wrapper in wrappers.items():
        owner, _, name = target.rpartition(".")
        try:
            _wrap(resolve_name(owner), name, wrapper)
        except (ImportError, AttributeError):
            absent.append(target)
    return absent


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def wrapped(*args: Any, **options: Any) -> Any:
        return wrapper(original, *args, **options)

    setattr(owner, name, wrapped)


def _mask_startup_line(record: logging.LogRecord) -> bool:
    """vLLM logs its arguments as one dict."""
    if isinstance(record.args, Mapping):
        record.args = _printable(record.args)
    return True


def _mask_frontend_line(record: logging.LogRecord) -> bool:
    """vLLM logs the command that starts its Rust frontend, which ends with its arguments as JSON."""
    if isinstance(record.args, tuple) and len(record.args) == 1 and _FRONTEND_FLAG in str(record.args[0]):
        command, _, arguments = str(record.args[0]).partition(_FRONTEND_FLAG)
        try:
            shown = json.dumps(_printable(json.loads(arguments)), sort_keys=True)
        except ValueError:
            shown = MASK
        record.args = (command + _FRONTEND_FLAG + shown,)
    return True


def _printable(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Mask the loader's options, also a draft model's, and also if the load format was forgotten."""
    shown = {name: _printable(value) if isinstance(value, dict) else value for name, value in arguments.items()}
    extra = arguments.get(_EXTRA)
    if extra and (arguments.get("load_format") == NAME or any(key in str(extra) for key in _OWN_KEYS)):
        shown[_EXTRA] = str(concealed(extra)) if isinstance(extra, Mapping) else MASK
    return shown


def _report_bad_flag(original: Callable[..., Any], parser: Any, message: str) -> Any:
    """vLLM quotes JSON that it cannot parse."""
    if _EXTRA_FLAG in message and any(key in message for key in _OWN_KEYS):
        message = f"{_EXTRA_FLAG} takes one valid JSON object. Its value may hold secrets, so it is not shown."
    return original(parser, message)


def _create_config(original: Callable[..., Any], arguments: Any, *args: Any, **options: Any) -> Any:
    if arguments.load_format == NAME:
        extra = getattr(arguments, _EXTRA)
        if not isinstance(extra, Mapping):
            raise LayoutError(f"{_EXTRA} must be a dict, and is of type {type(extra).__name__}.")
        setattr(arguments, _EXTRA, concealed(extra))
    config = original(arguments, *args, **options)
    draft = getattr(config.speculative_config, "draft_load_config", None)
    if draft is not None and draft.load_format == NAME:
        setattr(draft, _EXTRA, concealed(getattr(draft, _EXTRA)))
    if hasattr(config.model_config.hf_config, FORM):
        setattr(config.model_config.hf_config, KV_CACHE, arguments.kv_cache_dtype)
    if _takes_syncs(config):
        _adapt_frontends()
    return config


@cache
def _adapt_frontends() -> None:
    from shardload.engines.vllm.frontend import step_unless_torn, update_while_paused

    refuse_absent(_wrap_all({UPDATE_WEIGHTS: update_while_paused, STEP: step_unless_torn}))


def _call_workers(
    original: Callable[..., Any], core: Any, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None
) -> Any:
    """Every way to update weights passes here."""
    if method in _TRANSFER_CALLS and _takes_syncs(core.vllm_config):
        from shardload.engines.vllm.core import call_workers

        return call_workers(original, core, method, timeout, args, kwargs)
    info = info_in(args, kwargs)
    if method in _TRANSFER_CALLS and (is_invitation(info) or names_store(info)):
        raise LayoutError(f"""Start vLLM with --weight-transfer-config '{{"backend": "{NAME}"}}'.""")
    return original(core, method, timeout, args, kwargs)


def _takes_syncs(config: Any) -> bool:
    return getattr(config.weight_transfer_config, "backend", None) == NAME


_WRAPPERS: dict[str, Callable[..., Any]] = {
    PARSER_ERROR: _report_bad_flag,
    CREATE_CONFIG: _create_config,
    CALL_WORKERS: _call_workers,
}
