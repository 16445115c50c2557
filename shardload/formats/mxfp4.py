"""gpt-oss's MXFP4 experts, whose blocks are (out, in) although transformers' unquantized weights are (in, out)."""

import torch
from msgspec.structs import replace

from shardload.formats.encoding import COLUMNS, EXPONENT_DTYPES, Encoding, Field, Parts, Role
from shardload.formats.method import QuantizationMethod

FP4_CODES = Field(Role.CODES, "weight", (torch.uint8, torch.int8), code="e2m1", packed_bits=4, packed_axis=COLUMNS)
MX_SCALES = Field(Role.SCALE, "weight_scale", EXPONENT_DTYPES, cell=(1, 32), code="e8m0")
_FIELDS = (
    replace(FP4_CODES, part="blocks", dtypes=(torch.uint8,), axes="erb"),
    replace(MX_SCALES, part="scales", axes="erc"),
)
ORIGINAL_NAMES = (".mlp1_weight", ".mlp2_weight")
"""The experts' names in OpenAI's own files. Those have no quantization_config, and keep them as (out, in)."""


class MXFP4(QuantizationMethod):
    names = ("mxfp4",)
    known_settings = ""
    stacked_parts = ("blocks", "scales")
    tells_experts_apart = False

    def scheme_for(self, name: str) -> bool:
        return name.endswith(ORIGINAL_NAMES)

    def quantizes(self, name: str) -> bool:
        return ".experts." in name or name.endswith(ORIGINAL_NAMES)

    def encoding(self, name: str, parts: Parts) -> Encoding:
        return Encoding("mxfp4/mxfp4-g32", _FIELDS, transposed=not self.scheme_for(name))
