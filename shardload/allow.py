"""`allow`: the one option that lifts a refusal which protects a result."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from shardload.errors import LayoutError, ShardloadError, with_note

Allow = str | Iterable[str] | None

# Each name, and what happens once it is allowed. docs/api.md lists them too.
REFUSALS = {
    "ignored_adapter": "load the model without the adapter",
    "incomplete_model": "load the weights that are there",
    "keyless_group": "let anyone who reaches the address join",
    "larger_experts": "let the model grow",
    "other_config": "go by the config as it is",
    "stale_scales": "keep the old scales",
    "stale_snapshot": "load the snapshot",
    "unconditional_writes": "publish there with only one publisher at a time",
    "unfilled_parameters": "serve the model as it is",
    "unknown_settings": "ignore such settings",
    "unlisted_modules": "export them unquantized",
}
_allowed: ContextVar[frozenset[str]] = ContextVar("allowed", default=frozenset())


@contextmanager
def allowing(allow: Allow) -> Iterator[None]:
    """Lift the named refusals for a block on this thread, besides those that are lifted already."""
    token = _allowed.set(_allowed.get() | _names_in(allow))
    try:
        yield
    finally:
        _allowed.reset(token)


def allowed_now() -> frozenset[str]:
    return _allowed.get()


def is_allowed(name: str) -> bool:
    return name in _allowed.get()


def refuse(name: str, error: ShardloadError) -> None:
    """Raise the error, with the way to opt in, unless the caller has allowed `name`."""
    if not is_allowed(name):
        raise with_way_out(name, error)


def with_way_out(name: str, error: ShardloadError) -> ShardloadError:
    """Add to an error how to lift its refusal."""
    with_note(error, f'To {REFUSALS[name]}, pass allow=["{name}"], or --allow {name} to a command.')
    return error


def _names_in(allow: Allow) -> frozenset[str]:
    if allow is None:
        return frozenset()
    names = list(allow) if isinstance(allow, Iterable) and not isinstance(allow, str) else [allow]
    for name in names:
        if not isinstance(name, str) or name not in REFUSALS:
            raise LayoutError(f"`allow` takes any of {', '.join(REFUSALS)}, and not {name!r:.80}.")
    return frozenset(names)
