"""gpt-oss's MXFP4 experts, whose blocks are (out, in) although the unquantized weights are (in, out)."""

import torch

from shardload.formats.encoding import COLUMNS, EXPONENT_DTYPES, Encoding, Field, Parts, Role
from shardload.formats.method import QuantizationMethod

_ENCODING = Encoding(
    "mxfp4/mxfp4-g32",
    (
        Field(Role.CODES, "blocks", (torch.uint8,), "erb", code="e2m1", packed_bits=4, packed_axis=COLUMNS),
        Field(Role.SCALE, "scales", EXPONENT_DTYPES, "erc", (1, 32), "e8m0"),
    ),
    transposed=True,
)


class MXFP4(QuantizationMethod):
    names = ("mxfp4",)
    stacked_parts = ("blocks", "scales")

    def scheme_for(self, name: str) -> None:
        """All weights have the same settings."""

    def encoding(self, name: str, parts: Parts) -> Encoding:
        return _ENCODING
