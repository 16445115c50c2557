"""Typed reading of a quantization config, and the one way to refuse a format."""

from typing import Annotated, Any, TypeVar

import msgspec

from shardload.errors import CheckpointError

Positive = Annotated[int, msgspec.Meta(ge=1, le=2**31)]
Settings = TypeVar("Settings")


def read_settings(raw: Any, kind: type[Settings], where: str = "quantization_config") -> Settings:
    """A null counts as absent, as it does for the producers."""
    try:
        return msgspec.convert(_without_nulls(raw), kind, strict=False)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"The config's {where} is malformed: {error}.") from None


def unsupported(what: str, reason: str = "shardload does not read") -> CheckpointError:
    return CheckpointError(
        f"This checkpoint uses {what}, which {reason}. Use another release of the model, or have its "
        "producer write it in a format that shardload's docs/formats.md lists."
    )


def _without_nulls(raw: Any) -> Any:
    if not isinstance(raw, dict):
        return raw
    return {key: _without_nulls(value) for key, value in raw.items() if value is not None}
