"""What config.json says about the language model, read with the keys of its family."""

import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from shardload.choices import DTYPE_SPELLINGS
from shardload.errors import CheckpointError
from shardload.families.family import DEFAULT, Family
from shardload.families.layers import sizes_of_layer
from shardload.families.names import Kind, WeightRole, is_activation_scale
from shardload.families.table import FAMILIES, GPT_OSS_NATIVE, MISTRAL_NATIVE

FLOAT_DTYPES: dict[str, torch.dtype] = {
    spelling: getattr(torch, name) for name, spellings in DTYPE_SPELLINGS.items() for spelling in spellings
}

MTP_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
"""The keys under which a config announces multi-token prediction layers."""
_NESTINGS = ("text_config", "llm_config", "language_config", "language_model_config", "lm_config", "thinker_config")
"""The keys under which a multimodal model's config may have its language model's."""
_MOST_NESTED = 4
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
        return _AXES[role.kind.name.lower()] if role.leaf == "weight" else None
    if role.kind is Kind.ATTENTION and not role.module:
        return _AXES.get(role.leaf.removesuffix(".weight")) if role.leaf.startswith("w") else None
    return _AXES.get(role.module) if role.leaf == "weight" and role.kind is not Kind.MIXER else None


def is_mistral_native(config: Mapping[str, Any]) -> bool:
    """Return whether a config is the params.json of Mistral's own files."""
    return not config.get("model_type") and all(key in config for key in ("dim", "n_layers", "n_heads"))


def sections_of(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return the language model's section of a config, and each one around it, out to the top level."""
    sections = [config]
    for _ in range(_MOST_NESTED):
        nested = (sections[0].get(key) for key in _NESTINGS)
        inner = next((section for section in nested if isinstance(section, Mapping)), None)
        if inner is None:
            break
        sections.insert(0, inner)
    return sections


def _native_types(config: Mapping[str, Any]) -> list[str]:
    """Return the family of a config that has no `model_type`, if its keys show it."""
    if is_mistral_native(config):
        return [MISTRAL_NATIVE]
    return [GPT_OSS_NATIVE] if "experts_per_token" in config and "swiglu_limit" in config else []


def _row_of(model_type: str) -> Family | None:
    return FAMILIES.get(model_type) or FAMILIES.get(model_type.removesuffix("_text"))


class ModelConfig:
    def __init__(self, config: Mapping[str, Any], layer_sizes: Mapping[str, Any] | None = None) -> None:
        self._config = config
        self._sections = sections_of(config)
        if layer_sizes:
            self._sections.insert(0, layer_sizes)
        self._file = "params.json" if is_mistral_native(config) else "config.json"
        self._is_layers = bool(layer_sizes)
        self._sizes: dict[tuple[str, ...], int | None] = {}
        self._by_layer: dict[int, ModelConfig] = {}
        self._by_sizes: dict[str, ModelConfig] = {}
        types = [str(section["model_type"]).lower() for section in self._sections if section.get("model_type")]
        self.types = types = types or _native_types(config)
        self.type = types[-1] if types else "unnamed"
        self.rows = [row for row in map(_row_of, types) if row is not None]
        """The rows of the language model and of each model around it, as far as they have one."""
        self.family = self.rows[0] if self.rows else DEFAULT
        self.is_listed = bool(self.rows) and self.family.complete
        self.known = self.is_listed or not types
        """Whether the config's sizes can be trusted enough to refuse a checkpoint that contradicts them."""
        names = config.get("architectures")
        self.architecture = str(names[0]) if isinstance(names, list) and names else ""
        own_row = _row_of(types[0]) if types else None
        is_usual = self.is_listed or (own_row is not None and own_row.llama_like)
        self.is_usual = is_usual and (not self.architecture or bool(_STANDARD_CLASS.fullmatch(self.architecture)))
        """Whether it is known which modules a layer needs."""
        self.hidden = self.size("hidden_size")
        self.layers = self.size("num_hidden_layers")
        self.heads = self.size("num_attention_heads")
        self.kv_heads = self.implied_size("num_key_value_heads")
        self.experts = self.size("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
        self.named_sizes = self._named_sizes()

    def of_layer(self, role: WeightRole) -> "ModelConfig":
        """Return the config with the sizes of a weight's own layer. Layers of equal sizes get the same object."""
        if role.layer is None or role.mtp or self._is_layers:
            return self
        if role.layer not in self._by_layer:
            keys = ChainMap(*map(dict, self._sections))
            sizes = sizes_of_layer(keys, role.layer, self.family.doubles_sliding_kv)
            if (key := repr(sizes)) not in self._by_sizes:
                self._by_sizes[key] = ModelConfig(self._config, sizes) if sizes else self
            self._by_layer[role.layer] = self._by_sizes[key]
        return self._by_layer[role.layer]

    def size(self, *keys: str) -> int | None:
        """Return the first positive number that the config states for one of these usual keys."""
        if keys not in self._sizes:
            self._sizes[keys] = self._find_size(keys)
        return self._sizes[keys]

    def _find_size(self, keys: tuple[str, ...]) -> int | None:
        for section in self._sections:
            for key, value in (found for usual in keys for found in self._values(section, usual)):
                if isinstance(value, str) or (isinstance(value, float) and not value.is_integer()):
                    raise CheckpointError(f"{self._file}: {key} must be a whole number, not {value!r}.")
                if isinstance(value, int | float) and value >= 2**31:
                    raise CheckpointError(
                        f"{self._file}: {key} is {value!r:.40}, which no model has. Restore the file."
                    )
                if isinstance(value, int | float) and value > 0:
                    return int(value)
            if keys == ("head_dim",) and "hidden_size" in section and "num_attention_heads" in section:
                break  # a head_dim further out is that of a tower
        return None

    def spelling(self, usual: str) -> str:
        """Return what this family's configs call a key."""
        own = self.family.keys.get(usual, usual)
        if callable(own):
            return usual
        return own if isinstance(own, str) else own[0]

    def _values(self, section: Mapping[str, Any], usual: str) -> Iterator[tuple[str, Any]]:
        own = self.family.keys.get(usual, usual)
        if callable(own):
            yield usual, None if self._is_layers and section is self._sections[0] else own(section)
            return
        keys = [own] if isinstance(own, str) else own
        for key in keys:
            outer, _, inner = key.rpartition(".")
            within = section.get(outer) if outer else section
            yield key, within.get(inner) if isinstance(within, Mapping) else None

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
        stated = (section.get(self.spelling("tie_word_embeddings")) for section in reversed(self._sections))
        return next((bool(value) for value in stated if value is not None), None)

    def quantizes_by_default(self, name: str, role: WeightRole) -> bool:
        """Return whether an export quantizes this matrix without being asked to."""
        projection = role.layer is not None and bool(role.module or re.search(r"_proj\w*\.weight$", name))
        return projection and role.is_portable and not re.search(self.family.unquantized, name)

    def reason_to_skip(self, name: str, role: WeightRole) -> str | None:
        """Return why a destination may lack this stored weight, or None if it should have it."""
        # A layer past the last is an MTP layer only if the config announces some.
        mtp_layers = self.size(*MTP_COUNTS) or 0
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
        by_kind = self.of_layer(role).named_sizes
        sizes = by_kind.get(role.kind, by_kind[Kind.ATTENTION])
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
        mlps = {kind: common | {"width": width, "fused_width": _times(width, 2)} for kind, width in widths.items()}
        return {Kind.ATTENTION: common | attention, **mlps}


def _times(first: int | None, second: int | None) -> int | None:
    return first and second and first * second


def _plus(first: int | None, second: int | None) -> int | None:
    return first and second and first + second
