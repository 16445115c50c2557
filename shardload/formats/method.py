"""The base class of the quantization methods, and their helpers for reading a config."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Annotated, Any, ClassVar, NamedTuple, Self, TypeVar

import msgspec

from shardload.errors import CheckpointError
from shardload.formats.encoding import Encoding, Grids, Parts

Positive = Annotated[int, msgspec.Meta(ge=1, le=2**31)]
Settings = TypeVar("Settings")


class Limits(NamedTuple):
    """What a config demands of new codes, beyond what their encoding can hold."""

    symmetric: bool = False
    """Any zero points stay in the middle of their range."""
    bits: int | None = None
    """Integers have only this many bits, though each is stored in a byte."""


class QuantizationMethod(ABC):
    """How one `quant_method` stores weights. A subclass needs `names`, its part names and `encoding`."""

    names: ClassVar[tuple[str, ...]] = ()  # its quant_methods, in lower case and with "-" for "_"
    code_parts: ClassVar[tuple[str, ...]] = ("weight",)  # the tensors, `<module>.<part>`, that may hold the codes
    other_parts: ClassVar[tuple[str, ...]] = ()  # a weight's other tensors, such as its scales
    ambiguous_parts: ClassVar[tuple[str, ...]] = ()  # the same, where ordinary parameters have that name too
    stacked_parts: ClassVar[tuple[str, ...]] = ()  # the tensors of stacked experts, `<name>_proj_<part>`
    can_regrid: ClassVar[bool] = False  # whether `update_shard_settings` can state smaller groups or blocks
    writes_aligned_words: bool | None = False  # whether `padded` rows keep each value in one word; None if unknown

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings

    @classmethod
    def from_config(cls, name: str, settings: dict[str, Any], modelopt_config: dict[str, Any]) -> Self | None:
        """Return the method for a quantization_config whose quant_method is `name`, or None if it is another's."""
        return cls(settings) if name in cls.names else None

    @abstractmethod
    def encoding(self, name: str, parts: Parts) -> Encoding:
        """Return how a weight is stored. The caller checks the parts' names, dtypes and shapes against it."""

    def scheme_for(self, name: str) -> Hashable:
        """Return the settings for a weight. To open faster, weights with equal ones and like parts share `encoding`."""
        return name

    def limits(self, name: str) -> Limits:
        """Return what an export like this checkpoint must keep to, for one weight."""
        return Limits()

    def update_shard_settings(self, settings: dict[str, Any], grids: Grids) -> None:
        """Edit a copy of the quantization_config to describe a packed shard whose scales are on `grids`."""
        if grids:
            raise NotImplementedError(f"{type(self).__name__} sets can_regrid, so it needs update_shard_settings.")


def read_settings(raw: Any, kind: type[Settings], where: str = "quantization_config") -> Settings:
    """Convert a section of the config to `kind`. A null counts as absent, as it does for the quantizers."""
    try:
        return msgspec.convert(_without_nulls(raw), kind, strict=False)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"The config's {where} is malformed: {error}.") from None


def unsupported(what: str, reason: str = "shardload does not read") -> CheckpointError:
    return CheckpointError(
        f"This checkpoint uses {what}, which {reason}. Use another release of the model, or quantize it "
        "to a format that shardload's docs/formats.md lists."
    )


def _without_nulls(raw: Any) -> Any:
    if not isinstance(raw, dict):
        return raw
    return {key: _without_nulls(value) for key, value in raw.items() if value is not None}
