"""All that is known of a checkpoint without reading a weight."""

from collections import Counter
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from shardload.catalog.weights import Weight
from shardload.errors import LayoutError
from shardload.families.config import FLOAT_DTYPES, ModelConfig
from shardload.families.experts import count_experts
from shardload.families.names import is_activation_scale
from shardload.storage.directories import Directory
from shardload.storage.files import File


class Contents(NamedTuple):
    source: str
    directory: Directory | None
    """None for tensors in memory."""
    config: dict[str, Any]
    modelopt_config: dict[str, Any]
    files: dict[str, File]
    weights: dict[str, Weight]


class Catalog:
    def __init__(self, contents: Contents) -> None:
        self.source, self.directory, self.config, self.modelopt_config, self.files, self._weights = contents
        self.model_config = ModelConfig(self.config)
        self.expert_counts = count_experts(self._weights.values(), self.model_config)

    @property
    def weights(self) -> Mapping[str, Weight]:
        return MappingProxyType(self._weights)

    def resolve_dtype(self, dtype: torch.dtype | None) -> torch.dtype:
        """The dtype that was asked for, else the config's, else that of most of the stored floats."""
        if dtype is None:
            return self.model_config.dtype or self._commonest_dtype()
        if not isinstance(dtype, torch.dtype) or dtype not in FLOAT_DTYPES.values():
            raise LayoutError(f"dtype must be torch.bfloat16, float16, float32 or float64, not {dtype!r}.")
        return dtype

    def delivered_dtype(self, weight: Weight, dtype: torch.dtype) -> torch.dtype:
        """What a weight becomes when `dtype` is asked for."""
        stored = weight.encoding.codes.dtype
        if weight.encoding.quantized or stored == dtype:
            return dtype
        kept = stored == torch.float32 and self.model_config.keeps_float32(weight.name, weight.role)
        return stored if kept or not stored.is_floating_point or is_activation_scale(weight.name) else dtype

    def _commonest_dtype(self) -> torch.dtype:
        sizes: Counter[torch.dtype] = Counter()
        for weight in self._weights.values():
            for part in weight.parts.values():
                if part.dtype in FLOAT_DTYPES.values():
                    sizes[part.dtype] += part.nbytes
        return max(sizes, key=sizes.__getitem__, default=torch.bfloat16)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.source!r}, {len(self._weights)} weights)"
