"""gpt-oss's MXFP4 experts, whose blocks are (out, in) although the unquantized weights are (in, out)."""

from typing import Any

import torch

from shardload.formats.encoding import COLUMNS, EXPONENT_DTYPES, Encoding, Field, Grids, Parts, Role

_ENCODING = Encoding(
    "mxfp4/mxfp4-g32",
    (
        Field(Role.CODES, "blocks", (torch.uint8,), "erb", code="e2m1", packed_bits=4, packed_axis=COLUMNS),
        Field(Role.SCALE, "scales", EXPONENT_DTYPES, "erc", (1, 32), "e8m0"),
    ),
    transposed=True,
    fixed_grid=True,
)


class MXFP4:
    def __init__(self, config: dict[str, Any]) -> None:
        """The format has no settings."""

    def rule_for(self, name: str) -> None:
        """One serves all weights."""

    def describe_shard(self, settings: dict[str, Any], grids: Grids) -> None:
        """Nor can its grid change."""

    def encoding(self, name: str, parts: Parts) -> Encoding:
        return _ENCODING
