"""The names that options take. This imports nothing slow, so that a command refuses a wrong name at once."""

from typing import Literal, cast, get_args

from shardload.errors import LayoutError

Rounding = Literal["dithered", "nearest"]
ExchangeName = Literal["auto", "always", "never"]

DTYPE_SPELLINGS = {
    "bfloat16": ("bfloat16", "bf16"),
    "float16": ("float16", "fp16", "half"),
    "float32": ("float32", "fp32", "float"),
    "float64": ("float64", "fp64", "double"),
}
"""torch's name for each dtype that weights are decoded to, and what users and configs call it."""


def as_rounding(rounding: object) -> Rounding:
    for known in get_args(Rounding):
        if isinstance(rounding, str) and rounding == known:
            return cast(Rounding, known)
    raise LayoutError(f'`rounding` must be "dithered" or "nearest", not {rounding!r}.')
