"""bitsandbytes: NF4 and FP4, with or without double quantization, and LLM.int8."""

from typing import Self

import torch
from msgspec.structs import replace

from shardload.boxes import ceil_div
from shardload.errors import CheckpointError
from shardload.formats.encoding import COLUMNS, WHOLE, Encoding, Field, Flat, Grids, Parts, Role
from shardload.formats.method import Configs, ConfigSection, QuantizationMethod, unsupported
from shardload.formats.quant_state import read_state, without_offset
from shardload.storage.header import ReadTensor, TensorInfo

_STATES = {f"weight.quant_state.bitsandbytes__{number}": number for number in ("nf4", "fp4")}
_FLOAT32 = (torch.float32,)
_CODES = Field(Role.CODES, "weight", (torch.uint8,), "f1", code="book", packed_bits=4, packed_axis=COLUMNS)
_INT8 = Encoding(
    "bitsandbytes/int8-channel",
    (Field(Role.CODES, "weight", (torch.int8,)), Field(Role.SCALE, "SCB", _FLOAT32, "r", (1, WHOLE))),
    unused=("weight_format",),
    factor=1 / 127,
)


class BitsAndBytes(QuantizationMethod):
    names = ("bitsandbytes",)
    other_parts = (
        *("SCB", "weight_format", *_STATES),
        *(f"weight.{nested}{part}" for nested in ("", "nested_") for part in ("absmax", "quant_map")),
    )
    names_dense_modules = False
    read_parts = ("weight_format", *_STATES)
    # The tensors state all that these do.
    known_settings = r"_?load_in_[48]bit|llm_int8_\w+|bnb_4bit_(compute_dtype|quant_(storage|type)|use_double_quant)"

    @classmethod
    def from_config(cls, name: str, configs: Configs) -> Self | None:
        is_old = not name and configs.settings.get("load_in_8bit")
        return cls(configs.settings) if name in cls.names or is_old else None

    def scheme_for(self, name: str) -> None:
        """All weights have the same settings."""

    def as_read(self, parts: Parts) -> Parts:
        """For FSDP's sake, 4-bit codes may be stored under any dtype."""
        codes = parts.get("weight")
        if codes is None or codes.dtype == torch.uint8 or parts.keys().isdisjoint(_STATES):
            return parts
        return {**parts, "weight": TensorInfo(codes.name, torch.uint8, (codes.nbytes, 1))}

    def update_shard_settings(self, settings: ConfigSection, grids: Grids) -> None:
        if "bnb_4bit_quant_storage" in settings:
            settings["bnb_4bit_quant_storage"] = "uint8"

    def encoding(self, name: str, parts: Parts) -> Encoding:
        for part in _STATES:
            if part in parts:
                return _four_bits(name, part, parts)
        if "weight.absmax" in parts:
            raise CheckpointError(f"{name} lacks its quant_state, the only record of its shape. Save the model again.")
        if "weight" in parts and parts["weight"].dtype == torch.uint8:
            raise CheckpointError(
                f"{name} has bitsandbytes' 4-bit codes, but lacks its absmax and its quant_state, which hold its "
                "scales and its shape. Save the model again, or use another release of it."
            )
        if isinstance(layout := parts.get("weight_format"), ReadTensor) and any(layout.content):
            raise unsupported(f"LLM.int8 weights in a GPU's tiled order ({layout.name} is not 0)")
        return _INT8


def _four_bits(name: str, part: str, parts: Parts) -> Encoding:
    state = read_state(stored := parts[part])
    assert isinstance(stored, ReadTensor)
    size = state.blocksize
    nested = state.nested_blocksize or 0
    if len(state.shape) != 2 or size % 16:
        raise unsupported(f"bitsandbytes' blocks of {size} in a weight of shape {state.shape} ({name})")
    scale = Field(Role.SCALE, "weight.absmax", (torch.uint8,) if nested else _FLOAT32, "f", (1, size))
    tables = [(Role.CODEBOOK, "quant_map", 16)]
    if nested:
        count = ceil_div(state.shape[0] * state.shape[1], size * nested)
        tables += (Role.SCALE_CODEBOOK, "nested_quant_map", 256), (Role.NESTED_SCALE, "nested_absmax", count)
    fields = (
        Field(role, f"weight.{leaf}", _FLOAT32, "c", (WHOLE, WHOLE), entries=length) for role, leaf, length in tables
    )
    return Encoding(
        f"bitsandbytes/{_STATES[part]}-g{size}{'-double' if nested else ''}",
        (replace(_CODES, high_first=True), scale, *fields),
        unused=(part,),
        flat=Flat(state.shape, part, without_offset(stored.content), nested),
    )
