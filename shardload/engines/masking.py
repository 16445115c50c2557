"""Keeping the secrets of `--model-loader-extra-config` out of what an engine logs and reports."""

from collections.abc import Mapping
from typing import Any

from shardload.errors import masked

MASK = "***"
_HARMLESS = ("exchange", "timeout", "repeat_experts", "allow")


class Concealed:
    """A value that is pickled whole, for the workers, and is printed or turned into JSON as `shown`."""

    def __init__(self, value: object, shown: str) -> None:
        self.value, self._shown = value, shown

    def __repr__(self) -> str:
        return self._shown


def concealed(options: Mapping[str, Any]) -> dict[str, Any]:
    """Conceal all that may be secret. That includes an unknown key's value, since the key may only be misspelt."""
    hidden = revealed(options)
    for name, value in hidden.items():
        shown = masked(value) if name == "source" and isinstance(value, str) else MASK
        if name not in _HARMLESS and value is not None and shown != value:
            hidden[name] = Concealed(value, shown)
    return hidden


def revealed(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.value if isinstance(value, Concealed) else value for name, value in options.items()}
