"""What config.json says about the language model, whichever way it spells it."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from shardload.errors import CheckpointError
from shardload.families.names import Kind, WeightRole
from shardload.families.table import FAMILIES, Family

FLOAT_DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16", "half"), torch.float16),
    **dict.fromkeys(("float32", "fp32", "float"), torch.float32),
    **dict.fromkeys(("float64", "fp64", "double"), torch.float64),
}

# The (out, in) of each projection, by the names of the sizes. Equal names in a block are equal sizes.
_AXES = {
    "q": ("queries", "hidden"),
    "k": ("keys", "hidden"),
    "v": ("keys", "hidden"),
    "o": ("hidden", "attended"),
    "q_a": ("q_rank", "hidden"),
    "q_b": ("queries", "q_rank"),
    "kv_a": ("latent", "hidden"),
    "kv_b": ("keys_values", "kv_rank"),
    "gate": ("width", "hidden"),
    "up": ("width", "hidden"),
    "gate_up": ("fused_width", "hidden"),
    "down": ("hidden", "width"),
    "embedding": ("vocabulary", "hidden"),
    "head": ("vocabulary", "hidden"),
    "wq_b": ("index_queries", "q_rank"),
    "wk": ("index_keys", "hidden"),
    "weights_proj": ("index_heads", "hidden"),
}
_ACTIVATION_SCALE = re.compile(r"(^|[._])((in|out)put(_global)?|[qkv]|kv|prob)_(scale|zero_point)$")
_FLOAT32 = re.compile(r"\.(e_score_correction_bias|expert_bias|A_log|dt_bias)$")


def is_activation_scale(name: str) -> bool:
    return name.endswith(("scale", "point")) and _ACTIVATION_SCALE.search(name) is not None


def axis_names(role: WeightRole) -> tuple[str, str] | None:
    """The names of the sizes of a projection's (out, in)."""
    if role.kind in (Kind.EMBEDDING, Kind.HEAD):
        return _AXES[role.kind.name.lower()]
    if role.kind is Kind.ATTENTION and not role.module:
        return _AXES.get(role.leaf.removesuffix(".weight")) if role.leaf.startswith("w") else None
    return _AXES.get(role.module) if role.leaf == "weight" else None


class ModelConfig:
    def __init__(self, config: Mapping[str, Any]) -> None:
        text = config.get("text_config")
        self._sections = [text, config] if isinstance(text, Mapping) else [config]
        types = [str(each["model_type"]).lower() for each in self._sections if each.get("model_type")]
        family = next(filter(None, (FAMILIES.get(each.removesuffix("_text")) for each in types)), None)
        self.type = types[-1] if types else "unnamed"
        self.family, self.is_listed = family or Family(), family is not None
        self.known = family is not None or not types
        """Whether its sizes are sure enough to refuse a checkpoint over."""
        self.hidden = self.size("hidden_size")
        self.layers = self.size("num_hidden_layers")
        self.heads = self.size("num_attention_heads")
        self.kv_heads = self.size("num_key_value_heads") or self.heads
        self.experts = self.size("n_routed_experts", "num_local_experts", "num_experts")
        self.named_sizes = self._named_sizes()

    def size(self, *keys: str) -> int | None:
        """A positive figure that the config states under any of `keys`."""
        for section in self._sections:
            for key in keys:
                value = section.get(key)
                if isinstance(value, str) or (isinstance(value, float) and not value.is_integer()):
                    raise CheckpointError(f"config.json: {key} must be a whole number, not {value!r}.")
                if isinstance(value, int | float) and value >= 2**31:
                    raise CheckpointError(f"config.json: {key} is {value!r:.40}, which no model has. Restore the file.")
                if isinstance(value, int | float) and value > 0:
                    return int(value)
        return None

    @property
    def dtype(self) -> torch.dtype | None:
        for section in reversed(self._sections):
            stated = str(section.get("dtype") or section.get("torch_dtype")).lower().removeprefix("torch.")
            if stated in FLOAT_DTYPES:
                return FLOAT_DTYPES[stated]
        return None

    @property
    def ties_head(self) -> bool | None:
        stated = (section.get("tie_word_embeddings") for section in reversed(self._sections))
        return next((bool(value) for value in stated if value is not None), None)

    def keeps_float32(self, name: str, role: WeightRole) -> bool:
        router = role.kind is Kind.ROUTER and (role.leaf != "weight" or self.family.float32_router)
        return router or _FLOAT32.search(name) is not None

    def expected_shape(self, role: WeightRole) -> tuple[int | None, int | None]:
        """A projection's (out, in), as far as the config tells."""
        names = axis_names(role)
        if names is None:
            return None, None
        sizes = self.named_sizes.get(role.kind, self.named_sizes[Kind.ATTENTION])
        return sizes.get(names[0]), sizes.get(names[1])

    def _named_sizes(self) -> dict[Kind, dict[str, int | None]]:
        size, family, heads = self.size, self.family, self.heads
        common = {"hidden": self.hidden, "vocabulary": size("vocab_size")}
        if kv_rank := size("kv_lora_rank"):
            plain, rotary, value = size("qk_nope_head_dim"), size("qk_rope_head_dim"), size("v_head_dim")
            attention = {
                "queries": _times(heads, _plus(plain, rotary)),
                "attended": _times(heads, value),
                "keys_values": _times(heads, _plus(plain, value)),
                "latent": _plus(kv_rank, rotary),
                "kv_rank": kv_rank,
                "q_rank": size("q_lora_rank"),
                "index_heads": size("index_n_heads"),
                "index_keys": size("index_head_dim"),
                "index_queries": _times(size("index_n_heads"), size("index_head_dim")),
            }
        else:
            head = size("head_dim") or (self.hidden // heads if self.hidden and heads else None)
            attention = {
                "queries": _times(_times(heads, head), 2 if family.gated_queries else 1),
                "attended": _times(heads, head),
                "keys": _times(self.kv_heads, head),
            }
        expert = size(family.expert_width_key)
        shared_key = family.shared_width_key
        widths = {
            Kind.MLP: size(family.dense_width_key),
            Kind.EXPERTS: expert,
            Kind.SHARED_EXPERT: size(shared_key) if shared_key else _times(expert, size("n_shared_experts")),
        }
        mlps = {kind: common | {"width": each, "fused_width": _times(each, 2)} for kind, each in widths.items()}
        return {Kind.ATTENTION: common | attention, **mlps}


def _times(first: int | None, second: int | None) -> int | None:
    return first and second and first * second


def _plus(first: int | None, second: int | None) -> int | None:
    return first and second and first + second
