"""Which weights stay float32 if they are stored so, whatever dtype is asked for."""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import cached_property

import torch

from shardload.checkpoint.weight import Weight
from shardload.families.config import ModelConfig
from shardload.families.names import Kind

_IN_EVERY_FAMILY = r"\.(e_score_correction_bias|expert_bias|router_bias|A_log|dt_bias)$"
_ROUTING = re.compile(r"\.(gate|router)\.|\.moe_statics\.")


class Float32:
    def __init__(self, model: ModelConfig, weights: Collection[Weight]) -> None:
        self._model = model
        self._weights = weights

    def keeps(self, weight: Weight) -> bool:
        role, model = weight.role, self._model
        if role.kind is Kind.ROUTER and (role.leaf != "weight" or model.family.float32_router):
            return True
        if self._pattern.search(weight.name):
            return True
        # No row says what an unlisted family's router needs, so the choice of whoever stored it stands.
        return not model.is_listed and _ROUTING.search(weight.name) is not None and self._has_16_bit_weights

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        patterns = [pattern for row in self._model.rows for pattern in row.float32]
        return re.compile("|".join((_IN_EVERY_FAMILY, *patterns)))

    @cached_property
    def _has_16_bit_weights(self) -> bool:
        """Whether the checkpoint stores other unquantized weights in 16 bits."""
        return any(weight.encoding.codes.dtype in (torch.bfloat16, torch.float16) for weight in self._weights)
