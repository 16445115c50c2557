"""The base class of the quantization methods, and their helpers for reading a config."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from typing import Annotated, Any, ClassVar, NamedTuple, Self, TypeVar

import msgspec

from shardload.errors import CheckpointError
from shardload.formats.encoding import Encoding, Grids, Parts

Positive = Annotated[int, msgspec.Meta(ge=1, le=2**31)]
SettingsStruct = TypeVar("SettingsStruct")

ConfigSection = dict[str, Any]
STATED_LAYOUT = "stated_layout"
"""The setting that marks a config which shardload has corrected. It keeps what config.json states."""
_DENSE_LISTS = (
    *("ignore", "ignored_layers", "ignored_modules", "exclude", "exclude_modules", "excluded_modules"),
    *("modules_to_not_convert", "llm_int8_skip_modules"),
)


class Configs(NamedTuple):
    settings: ConfigSection
    """The quantization_config."""
    modelopt: ConfigSection
    """hf_quant_config.json, or empty."""
    model: ConfigSection
    """The language model's section of the config, over its top level."""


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
    read_parts: ClassVar[tuple[str, ...]] = ()  # the small parts whose `content` `encoding` needs
    known_settings: ClassVar[str] = ".*"  # a pattern of the settings that it reads, or knows to change no value
    can_regrid: ClassVar[bool] = False  # whether `update_shard_settings` can state smaller groups or blocks
    names_dense_modules: ClassVar[bool] = True  # whether its configs list all projections that stay unquantized
    writes_aligned_words: bool | None = False  # whether `padded` rows keep each value in one word; None if unknown
    tells_experts_apart = True  # whether `scheme_for` may depend on the digits of an expert's number

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings

    @classmethod
    def from_config(cls, name: str, configs: Configs) -> Self | None:
        """Return the method for a quantization_config whose quant_method is `name`, or None if it is another's."""
        return cls(configs.settings) if name in cls.names else None

    @abstractmethod
    def encoding(self, name: str, parts: Parts) -> Encoding:
        """Return how a weight is stored. The caller checks the parts' names, dtypes and shapes against it."""

    def scheme_for(self, name: str) -> Hashable:
        """Return the settings for a weight. To open faster, weights with equal ones and like parts share `encoding`."""
        return name

    def in_chunks(self, name: str, encoding: Encoding, rows: int) -> Encoding:
        """Return the encoding with its blocks restarting, if they do in this weight of the model."""
        return encoding

    def as_read(self, parts: Parts) -> Parts:
        """Return the parts with the dtypes and shapes that their bytes really have."""
        return parts

    def sections(self) -> Iterator[tuple[str, object, str]]:
        """Yield each section of the settings, between its path and the pattern of the keys that are known in it."""
        yield "", self.settings, self.known_settings

    def relabelled(self, less_one: bool) -> ConfigSection | None:
        """Return the settings that say whether zero points are stored `less_one`, if the format has such a label."""
        return None

    def asymmetric(self) -> ConfigSection | None:
        """Return the settings that let zero points have any value, if the format stores them though it is symmetric."""
        return None

    def quantizes(self, name: str) -> bool:
        """Return whether a projection has a scheme. Its `dense_modules` may still leave it out."""
        return True

    def dense_modules(self) -> list[str]:
        """Return the names, globs and `re:` patterns of the modules that the config leaves unquantized."""
        found: list[str] = []
        for _, section, _ in self.sections():
            for key in _DENSE_LISTS:
                listed = section.get(key) if isinstance(section, dict) else None
                if isinstance(listed, list):
                    found += map(str, listed)
        return found

    def limits(self, name: str) -> Limits:
        """Return what an export like this checkpoint must keep to, for one weight."""
        return Limits()

    def update_shard_settings(self, settings: dict[str, Any], grids: Grids) -> None:
        """Edit a copy of the quantization_config to describe a packed shard whose scales are on `grids`."""
        if grids:
            raise NotImplementedError(f"{type(self).__name__} sets can_regrid, so it needs update_shard_settings.")


def read_settings(raw: Any, kind: type[SettingsStruct], where: str = "quantization_config") -> SettingsStruct:
    """Convert a section of the config to `kind`. A null counts as absent, as it does for the quantizers."""
    try:
        return msgspec.convert(_without_nulls(raw), kind, strict=False)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"The config's {where} is malformed: {error}.") from None


def keys_of(kind: type[msgspec.Struct], *others: str) -> str:
    """Return the pattern of a struct's keys and some others."""
    return "|".join([*kind.__struct_fields__, *others])


def unsupported(what: str, reason: str = "shardload does not read") -> CheckpointError:
    return CheckpointError(
        f"This checkpoint uses {what}, which {reason}. Use another release of the model, or quantize it "
        "to a format that shardload's docs/formats.md lists."
    )


def _without_nulls(raw: Any) -> Any:
    if not isinstance(raw, dict):
        return raw
    return {key: _without_nulls(value) for key, value in raw.items() if value is not None}
