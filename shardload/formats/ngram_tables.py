"""Qwen4's tables of n-grams. They are FP8 with one scale for all shards, whatever the config's format is."""

import re
from typing import TypeVar

import torch

from shardload.formats.encoding import WHOLE, Encoding, Field, Parts, Role, scale_field

AnyPart = TypeVar("AnyPart")
TABLE = "ngram_embedding"
_WEIGHT = re.compile(rf"(.*\b{TABLE})(\.shard_\d+)?\.weight")
_SCALE = "weight_scale"
_CODES = Field(Role.CODES, "weight", (torch.float8_e4m3fn,))


def share_table_scales(weights: dict[str, dict[str, AnyPart]]) -> None:
    """Make a table's lone scale a part of each of its shards."""
    shared = set()
    for name in [name for name in weights if TABLE in name]:
        match = _WEIGHT.fullmatch(name)
        if match is None or not match[2]:
            continue
        table = f"{match[1]}.weight"
        if weights.get(table, {}).keys() == {_SCALE} and _SCALE not in weights[name]:
            weights[name][_SCALE] = weights[table][_SCALE]
            shared.add(table)
    for table in shared:
        del weights[table]


def table_encoding(name: str, parts: Parts) -> Encoding | None:
    """Return the encoding of such a table or of one shard, or None for any other weight."""
    match = _WEIGHT.fullmatch(name)
    if match is None or parts.keys() != {_CODES.part, _SCALE} or parts[_CODES.part].dtype != _CODES.dtype:
        return None
    scale = scale_field(parts, _SCALE)
    if scale.cell != (WHOLE, WHOLE):
        return None
    return Encoding("fp8/fp8-tensor", (_CODES, scale), shares_scale=bool(match[2]))
