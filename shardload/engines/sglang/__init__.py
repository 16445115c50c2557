"""SGLang's entry point. SGLang calls it in every process of every user, so the rest is imported only when asked for."""

import logging
import sys
from importlib import import_module
from itertools import pairwise
from typing import Any

from shardload.engines.sglang.hooks import (
    FRONTEND_UPDATE,
    LOAD_CONFIG,
    NAME,
    NEEDED,
    PUBLISH,
    TO_REGISTER,
    hook,
    problem_with,
)
from shardload.errors import ShardloadError


def register() -> None:
    """Add `--load-format shardload`."""
    if (problem := problem_with(TO_REGISTER)) and _is_asked_for(sys.argv):
        raise SystemExit(problem)  # SGLang would only log an Exception, and go on
    try:
        # A process may report its arguments without ever loading a model, so this is for every load format.
        arguments: Any = import_module("sglang.srt.server_args")
        arguments.SERVER_ARGS_SECRET_FIELD_NAMES |= {"model_loader_extra_config"}
        hook(LOAD_CONFIG, "BEFORE", _with_loader)
        hook(PUBLISH, "AFTER", _adapt_frontend)
        import_module("sglang.srt.arg_groups.choices").add_load_format_choices([NAME])
    except (ImportError, AttributeError):
        # A program that asks through `sglang.Engine` may have no other way to learn why it is refused.
        logging.getLogger("sglang.shardload").warning("%s", problem)


def _is_asked_for(arguments: list[str]) -> bool:
    words = (word for argument in arguments for word in argument.split("=", 1))
    return any(flag.endswith("-load-format") and value == NAME for flag, value in pairwise(words))


def _adapt_frontend(context: Any, arguments: Any, *, role: str = "", **options: Any) -> None:
    """Each process publishes its arguments as it starts. The HTTP process makes no loader, so it is hooked here."""
    if role == "tokenizer" and not problem_with([FRONTEND_UPDATE]):
        import_module("shardload.engines.sglang.frontend").adapt_frontend()


def _with_loader(*args: Any, **options: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Rewrite the arguments of `LoadConfig`. It refuses a new format's name, but takes a loader's class."""
    if "load_format" in options:
        options["load_format"] = _loader_for(options["load_format"])
    if len(args) > 1:
        config, load_format, *others = args
        args = config, _loader_for(load_format), *others
    return args, options


def _loader_for(load_format: object) -> object:
    if not isinstance(load_format, str) or load_format.lower() != NAME:
        return load_format
    if problem := problem_with(NEEDED):
        raise ShardloadError(problem)
    from shardload.engines.sglang.adapting import adapt_sglang
    from shardload.engines.sglang.loader import SglangLoader
    from shardload.engines.sglang.updating import adapt_scheduler

    adapt_sglang()
    adapt_scheduler()
    return SglangLoader
