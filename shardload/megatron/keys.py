"""Reading one of Megatron's keys. It has a layer's and an expert's number, or else its tensor has an axis for each."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from shardload.megatron.table import EXPERTS

_NUMBER = r"\d{1,9}"
_KEY = re.compile(
    r"(?:module\.|language_model\.)*"
    rf"(?:(?P<stack>decoder|mtp)\.layers\.(?:(?P<layer>{_NUMBER})\.)?"
    rf"(?P<inner>(?:transformer|mtp_model)_layer\.(?:layers\.(?P<half>{_NUMBER})\.)?)?)?"
    rf"(?:(?P<experts>{re.escape(EXPERTS)})(?:(?P<expert>{_NUMBER})\.)?)?"
    r"(?P<rest>.*?)(?:(?:(?<=\.weight)|(?<=\.bias))[._](?P<label>\w+))?",
    re.DOTALL,
)
_NO_WEIGHT = re.compile(r"^(chained_\d+\.)*optimizer\.|(^|\.)_extra_state\d*$")
_ONLY_MEGATRONS = re.compile(r"(^|\.)decoder\.layers\..*\.linear_(proj|fc2)\.weight")


class MegatronKey(NamedTuple):
    stack: str
    """Which layers it is in: "decoder", "mtp", or none."""
    layer: int | None
    is_inner: bool
    """It is in the transformer layer of a prediction module."""
    half: int | None
    """If that is a `HybridModel`'s, it is two layers."""
    tail: str
    """What the table calls it."""
    expert: int | None
    label: str
    """The section that it holds, if not all."""

    @property
    def stacks_layers(self) -> bool:
        return bool(self.stack) and self.layer is None

    @property
    def is_experts(self) -> bool:
        return self.tail.startswith(EXPERTS)

    @property
    def stacks_experts(self) -> bool:
        return self.is_experts and self.expert is None


def parse_key(key: str) -> MegatronKey:
    match = _KEY.fullmatch(key)
    assert match is not None  # all that is not understood is `rest`
    layer, half, expert = (int(match[name]) if match[name] else None for name in ("layer", "half", "expert"))
    tail = (match["experts"] or "") + match["rest"]
    return MegatronKey(match["stack"] or "", layer, bool(match["inner"]), half, tail, expert, match["label"] or "")


def is_weights_key(key: str) -> bool:
    """Return False for the optimizer's state, and for Transformer Engine's."""
    return _NO_WEIGHT.search(key) is None


def first_megatron_name(names: Iterable[str]) -> str | None:
    """Return a name that only a Megatron model has, if there is one."""
    return next((name for name in names if "linear_" in name and _ONLY_MEGATRONS.search(name)), None)
