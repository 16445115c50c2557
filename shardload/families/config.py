"""What config.json says about the language model, read with the keys of its family."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from shardload.errors import CheckpointError
from shardload.families.names import Kind, WeightRole, is_activation_scale
from shardload.families.table import DEFAULT, FAMILIES, LLAMA_LIKE

FLOAT_DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16", "half"), torch.float16),
    **dict.fromkeys(("float32", "fp32", "float"), torch.float32),
    **dict.fromkeys(("float64", "fp64", "double"), torch.float64),
}

_STANDARD_CLASS = re.compile(r".*(Model|ForCausalLM|ForConditionalGeneration|Classification|ForQuestionAnswering)")
# The names of each matrix's (out, in) sizes. Within a block, equal names mean equal sizes.
_AXES = {
    "q_proj": ("queries", "hidden"),
    "k_proj": ("keys", "hidden"),
    "v_proj": ("keys", "hidden"),
    "o_proj": ("hidden", "attended"),
    "q_a_proj": ("q_rank", "hidden"),
    "q_b_proj": ("queries", "q_rank"),
    "kv_a_proj_with_mqa": ("latent", "hidden"),
    "kv_b_proj": ("keys_values", "kv_rank"),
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


def axis_names(role: WeightRole) -> tuple[str, str] | None:
    """Return the names of a matrix's (out, in) sizes, or None if they are unknown."""
    if role.kind in (Kind.EMBEDDING, Kind.HEAD):
        return _AXES[role.kind.name.lower()]
    if role.kind is Kind.ATTENTION and not role.module:
        return _AXES.get(role.leaf.removesuffix(".weight")) if role.leaf.startswith("w") else None
    return _AXES.get(role.module) if role.leaf == "weight" and role.kind is not Kind.MIXER else None


class ModelConfig:
    def __init__(self, config: Mapping[str, Any]) -> None:
        text = config.get("text_config")
        self._sections = [text, config] if isinstance(text, Mapping) else [config]
        types = [str(each["model_type"]).lower() for each in self._sections if each.get("model_type")]
        rows = (FAMILIES.get(each) or FAMILIES.get(each.removesuffix("_text")) for each in types)
        family = next(filter(None, rows), None)
        self.type = types[-1] if types else "unnamed"
        self.family, self.is_listed = family or DEFAULT, family is not None
        self.known = family is not None or not types
        """Whether the config's sizes can be trusted enough to refuse a checkpoint that contradicts them."""
        names = config.get("architectures")
        self.architecture = str(names[0]) if isinstance(names, list) and names else ""
        is_usual = self.is_listed or (bool(types) and types[0].removesuffix("_text") in LLAMA_LIKE)
        self.is_usual = is_usual and (not self.architecture or bool(_STANDARD_CLASS.fullmatch(self.architecture)))
        """Whether it is known which modules a layer needs."""
        self.hidden = self.size("hidden_size")
        self.layers = self.size("num_hidden_layers")
        self.heads = self.size("num_attention_heads")
        self.kv_heads = self.implied_size("num_key_value_heads")
        self.experts = self.size("n_routed_experts", "num_local_experts", "num_experts")
        self.named_sizes = self._named_sizes()

    def size(self, *keys: str) -> int | None:
        """Return the first positive number that the config states for one of these usual keys."""
        for section in self._sections:
            for usual in keys:
                key = self.family.keys.get(usual, usual)
                value = section.get(key)
                if isinstance(value, str) or (isinstance(value, float) and not value.is_integer()):
                    raise CheckpointError(f"config.json: {key} must be a whole number, not {value!r}.")
                if isinstance(value, int | float) and value >= 2**31:
                    raise CheckpointError(f"config.json: {key} is {value!r:.40}, which no model has. Restore the file.")
                if isinstance(value, int | float) and value > 0:
                    return int(value)
        return None

    def implied_size(self, key: str) -> int | None:
        """Return `size(key)`, or what a config means by leaving the key out."""
        head = self.hidden // self.heads if self.hidden and self.heads else None
        return self.size(key) or {"num_key_value_heads": self.heads, "head_dim": head}.get(key)

    def stated(self, key: str) -> list[Any]:
        """Return what the language model's section and the top level say for a key, unchecked."""
        return [value for section in self._sections if (value := section.get(key)) is not None]

    @property
    def is_saved(self) -> bool:
        """Whether transformers wrote the config, so that it leaves nothing out."""
        return bool(self.stated("transformers_version"))

    @property
    def describes_model(self) -> bool:
        """Whether the config is a whole model's, and not a few keys that come with bare tensors."""
        return self.type != "unnamed" and (self.is_saved or bool(self.layers and self.size("vocab_size")))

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
        return router or re.search(self.family.float32, name) is not None

    def quantizes_by_default(self, name: str, role: WeightRole) -> bool:
        """Return whether an export quantizes this matrix without being asked to."""
        projection = role.layer is not None and bool(role.module or re.search(r"_proj\w*\.weight$", name))
        return projection and not re.search(self.family.unquantized, name)

    def reason_to_skip(self, name: str, role: WeightRole) -> str | None:
        """Return why a destination may lack this stored weight, or None if it should have it."""
        # A layer past the last is an MTP layer only if the config announces some.
        mtp_layers = self.size("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers") or 0
        if role.mtp or (self.layers and role.layer is not None and 0 <= role.layer - self.layers < mtp_layers):
            return "part of a multi-token prediction layer, which the destination does not have"
        if is_activation_scale(name):
            return "a scale for quantized activations or KV caches, which the destination does not have"
        return "a buffer that the model computes" if name.endswith(self.family.computed) else None

    def expected_shape(self, role: WeightRole) -> tuple[int | None, int | None]:
        """Return a matrix's (out, in), with None for a size that the config does not give."""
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
            head = self.implied_size("head_dim")
            attention = {
                "queries": _times(_times(heads, head), 2 if family.gated_queries else 1),
                "attended": _times(heads, head),
                "keys": _times(self.kv_heads, head),
            }
        expert = size("moe_intermediate_size")
        shared = size("shared_width") if "shared_width" in family.keys else _times(expert, size("n_shared_experts"))
        widths = {Kind.MLP: size("intermediate_size"), Kind.EXPERTS: expert, Kind.SHARED_EXPERT: shared}
        mlps = {kind: common | {"width": each, "fused_width": _times(each, 2)} for kind, each in widths.items()}
        return {Kind.ATTENTION: common | attention, **mlps}


def _times(first: int | None, second: int | None) -> int | None:
    return first and second and first * second


def _plus(first: int | None, second: int | None) -> int | None:
    return first and second and first + second
