"""Megatron's keys in each family, by `model_type`. A block has the keys within a layer, with the names that they get.

A norm has several keys, since Transformer Engine fuses it into the matrix that follows it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from shardload.families.family import IN_OUT_INTERLEAVED, OUT_IN
from shardload.megatron.rules import ALTERNATING, AS_IT_IS, PADDING, Flag, KeyRule, RowOrder, RowSection

KeyRules = Mapping[str, KeyRule]
EXPERTS = "mlp.experts.experts."


@dataclass(frozen=True)
class MegatronFamily:
    outer: KeyRules
    """The keys outside the layers, with whole names."""
    attention: KeyRules
    mlp: KeyRules = field(default_factory=dict)
    moe: KeyRules = field(default_factory=dict)
    mixer: KeyRules = field(default_factory=dict)
    """What some layers have in place of attention."""
    layers: str = "model.layers."
    has_one_block: bool = False
    """Each of its layers is a single block, as each of a `HybridModel`'s is."""
    stacking: str | None = None
    """How it stacks its experts, if it does."""
    centres_norms: bool = False
    """Hugging Face's norms hold the weight less 1, but for a mixer's own."""
    prediction: KeyRules = field(default_factory=dict)
    """The keys of a multi-token prediction module. Its layers are numbered from "{first}" to "{last}"."""
    prediction_layers: str | None = None
    """How the names of those layers begin, unless they are numbered after the model's own."""


def _named(names: Mapping[str, str], only_if: Flag | None = None) -> KeyRules:
    """Return the rules of keys whose rows stay as they are."""
    return {key: KeyRule({name: AS_IT_IS}, only_if=only_if) for key, name in names.items()}


def _fused(sections: Mapping[str, RowSection], groups: str = "") -> KeyRule:
    """Return the rule of a key whose sections are weights of their own."""
    weights = {name: RowOrder((section,)) for name, section in sections.items()}
    return KeyRule(weights, RowOrder(tuple(sections.values()), groups))


def _joined(name: str, *sections: RowSection) -> KeyRule:
    """Return the rule of a weight whose sections have keys of their own."""
    return KeyRule({name: RowOrder(sections)}, RowOrder(sections))


def _biases(block: KeyRules, *modules: str, only_if: Flag | None = None) -> KeyRules:
    """Return the rules of some modules' biases, which have the rows of their weights."""
    rules = {}
    for module in modules:
        rule = block[f"{module}.weight"]
        weights = {}
        for name, order in rule.weights.items():
            weights[name.replace(".weight", ".bias") if name.endswith(".weight") else f"{name}_bias"] = order
        rules[f"{module}.bias"] = KeyRule(weights, rule.order, only_if)
    return rules


def _ends(embedding: str, norm: str) -> KeyRules:
    tokens = RowSection("tokens", ("vocab_size",))
    padded = RowOrder((tokens, PADDING))
    return {
        "embedding.word_embeddings.weight": KeyRule({embedding: RowOrder((tokens,))}, padded),
        "output_layer.weight": KeyRule({"lm_head.weight": RowOrder((tokens,))}, padded),
        **_named(dict.fromkeys(("decoder.final_layernorm.weight", "decoder.final_norm.weight"), norm)),
    }


# Attention.

_QKV, _PROJ = "self_attention.linear_qkv", "self_attention.linear_proj"
_Q, _Q_GATE = (RowSection(label, ("num_attention_heads", "head_dim")) for label in ("q", "gate"))
_K, _V = (RowSection(label, ("num_key_value_heads", "head_dim")) for label in ("k", "v"))
_BIAS, _Q_RANK = Flag("attention_bias"), Flag("q_lora_rank")


def _attention(block: str, norm: str) -> KeyRules:
    projections = {f"{block}.{section.label}_proj.weight": section for section in (_Q, _K, _V)}
    return {
        f"{_QKV}.weight": _fused(projections, "num_key_value_heads"),
        **_named({f"{_PROJ}.weight": f"{block}.o_proj.weight"}),
        **_named(dict.fromkeys(("input_layernorm.weight", f"{_QKV}.layer_norm_weight"), norm)),
    }


_ATTENTION = _attention("self_attn", "input_layernorm.weight")
_BIASED_ATTENTION = {**_ATTENTION, **_biases(_ATTENTION, _QKV, _PROJ, only_if=_BIAS)}
_QK_NORMS = {f"self_attention.{head}_layernorm.weight": f"self_attn.{head}_norm.weight" for head in "qk"}
_QWEN2_ATTENTION = {**_ATTENTION, **_biases(_ATTENTION, _QKV, only_if=Flag("qkv_bias", default=True))}
_QWEN3_ATTENTION = {**_BIASED_ATTENTION, **_named(_QK_NORMS)}
_GLM_ATTENTION = {**_ATTENTION, **_biases(_ATTENTION, _QKV, only_if=_BIAS), **_named(_QK_NORMS, Flag("use_qk_norm"))}
_GPT_OSS_ATTENTION = {
    **_ATTENTION,
    **_biases(_ATTENTION, _QKV, _PROJ, only_if=Flag("attention_bias", default=True)),
    **_named({"self_attention.core_attention.softmax_offset": "self_attn.sinks"}),
}
_GATED_ATTENTION = {
    **_ATTENTION,
    **_named(_QK_NORMS),
    f"{_QKV}.weight": KeyRule(
        {
            "self_attn.q_proj.weight": RowOrder((_Q, _Q_GATE), "num_attention_heads"),
            "self_attn.k_proj.weight": RowOrder((_K,)),
            "self_attn.v_proj.weight": RowOrder((_V,)),
        },
        RowOrder((_Q, _Q_GATE, _K, _V), "num_key_value_heads"),
    ),
}
_LATENT_ATTENTION = {
    **_named({"self_attention.linear_q_proj.weight": "self_attn.q_proj.weight"}, _Q_RANK._replace(wanted=False)),
    **_named(
        {
            "self_attention.linear_q_down_proj.weight": "self_attn.q_a_proj.weight",
            "self_attention.linear_q_up_proj.weight": "self_attn.q_b_proj.weight",
            "self_attention.linear_q_up_proj.layer_norm_weight": "self_attn.q_a_layernorm.weight",
            "self_attention.q_layernorm.weight": "self_attn.q_a_layernorm.weight",
        },
        _Q_RANK,
    ),
    **_named(
        {
            "input_layernorm.weight": "input_layernorm.weight",
            "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
            "self_attention.linear_kv_down_proj.weight": "self_attn.kv_a_proj_with_mqa.weight",
            "self_attention.linear_kv_up_proj.weight": "self_attn.kv_b_proj.weight",
            "self_attention.linear_kv_up_proj.layer_norm_weight": "self_attn.kv_a_layernorm.weight",
            "self_attention.kv_layernorm.weight": "self_attn.kv_a_layernorm.weight",
            f"{_PROJ}.weight": "self_attn.o_proj.weight",
        }
    ),
}

# Mixers.

_QUERY, _KEY = (RowSection(label, ("linear_num_key_heads", "linear_key_head_dim")) for label in ("query", "key"))
_VALUE, _Z = (RowSection(label, ("linear_num_value_heads", "linear_value_head_dim")) for label in ("value", "z"))
_BETA, _ALPHA = (RowSection(label, ("linear_num_value_heads",)) for label in ("beta", "alpha"))


def _delta_net(inputs: Mapping[str, RowOrder]) -> KeyRules:
    return {
        "self_attention.in_proj.weight": KeyRule(inputs, RowOrder((_QUERY, _KEY, _VALUE, _Z, _BETA, _ALPHA))),
        "self_attention.conv1d.weight": _joined("linear_attn.conv1d.weight", _QUERY, _KEY, _VALUE),
        **_named({f"self_attention.{name}": f"linear_attn.{name}" for name in ("A_log", "dt_bias", "out_proj.weight")}),
        **_named(
            {
                "input_layernorm.weight": "input_layernorm.weight",
                "self_attention.in_proj.layer_norm_weight": "input_layernorm.weight",
                "self_attention.out_norm.weight": "linear_attn.norm.weight",
            }
        ),
    }


_QWEN3_NEXT_MIXER = _delta_net(
    {
        "linear_attn.in_proj_qkvz.weight": RowOrder((_QUERY, _KEY, _VALUE, _Z), "linear_num_key_heads"),
        "linear_attn.in_proj_ba.weight": RowOrder((_BETA, _ALPHA), "linear_num_key_heads"),
    }
)
_QWEN3_5_MIXER = _delta_net(
    {
        "linear_attn.in_proj_qkv.weight": RowOrder((_QUERY, _KEY, _VALUE)),
        "linear_attn.in_proj_z.weight": RowOrder((_Z,)),
        "linear_attn.in_proj_b.weight": RowOrder((_BETA,)),
        "linear_attn.in_proj_a.weight": RowOrder((_ALPHA,)),
    }
)
_MAMBA_Z, _X = (RowSection(label, ("mamba_num_heads", "mamba_head_dim")) for label in "zx")
_B, _C = (RowSection(label, ("n_groups", "ssm_state_size")) for label in "BC")
_MAMBA = {
    "mixer.in_proj.weight": _joined(
        "mixer.in_proj.weight", _MAMBA_Z, _X, _B, _C, RowSection("dt", ("mamba_num_heads",))
    ),
    **{name: _joined(name, _X, _B, _C) for name in ("mixer.conv1d.weight", "mixer.conv1d.bias")},
    **_named(
        {f"mixer.{name}": f"mixer.{name}" for name in ("A_log", "D", "dt_bias", "norm.weight", "out_proj.weight")}
    ),
    **_named(dict.fromkeys(("norm.weight", "mixer.in_proj.layer_norm_weight"), "norm.weight")),
}

# MLPs and experts.

_GATE, _UP = RowSection("w"), RowSection("v")
_MLP_NORMS = ("pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight")
_MLP_NORM = _named(dict.fromkeys(_MLP_NORMS, "post_attention_layernorm.weight"))
_SHARED, _HAS_SHARED = "mlp.shared_experts.", Flag("n_shared_experts")


def _gated(key: str, name: str, modules: str = "gate_proj up_proj down_proj", only_if: Flag | None = None) -> KeyRules:
    gate, up, down = (f"{name}.{module}.weight" for module in modules.split())
    return {
        f"{key}linear_fc1.weight": replace(_fused({gate: _GATE, up: _UP}), only_if=only_if),
        **_named({f"{key}linear_fc2.weight": down}, only_if),
    }


def _ungated(key: str, name: str) -> KeyRules:
    return _named(
        {f"{key}linear_fc1.weight": f"{name}.up_proj.weight", f"{key}linear_fc2.weight": f"{name}.down_proj.weight"}
    )


def _stacked(groups: str = "") -> KeyRules:
    gate_up = {"mlp.experts.gate_up_proj": RowOrder((_GATE, _UP), groups)}
    return {
        f"{EXPERTS}linear_fc1.weight": KeyRule(gate_up, RowOrder((_GATE, _UP))),
        **_named({f"{EXPERTS}linear_fc2.weight": "mlp.experts.down_proj"}),
    }


def _router(name: str) -> KeyRules:
    return _named({"mlp.router.weight": f"{name}.weight"})


def _router_bias(name: str) -> KeyRules:
    return _named({"mlp.router.expert_bias": f"{name}.e_score_correction_bias"})


_MLP = {**_MLP_NORM, **_gated("mlp.", "mlp")}
_LLAMA_MLP = {**_MLP, **_biases(_MLP, "mlp.linear_fc1", "mlp.linear_fc2", only_if=Flag("mlp_bias"))}
_MOE = {**_MLP_NORM, **_router("mlp.gate"), **_gated(EXPERTS, "mlp.experts.{expert}")}
_MIXTRAL_MOE = {
    **_MLP_NORM,
    **_router("block_sparse_moe.gate"),
    **_gated(EXPERTS, "block_sparse_moe.experts.{expert}", "w1 w3 w2"),
}
_QWEN2_MOE = {
    **_MOE,
    **_gated(_SHARED, "mlp.shared_expert"),
    **_named({f"{_SHARED}gate_weight": "mlp.shared_expert_gate.weight"}),
}
_DEEPSEEK_MOE = {**_MOE, **_router_bias("mlp.gate"), **_gated(_SHARED, "mlp.shared_experts", only_if=_HAS_SHARED)}
_GPT_OSS_MATRICES = {**_router("mlp.router"), **_stacked(ALTERNATING)}
_GPT_OSS_MOE = {
    **_MLP_NORM,
    **_GPT_OSS_MATRICES,
    **_biases(_GPT_OSS_MATRICES, "mlp.router", f"{EXPERTS}linear_fc1", f"{EXPERTS}linear_fc2"),
}
_NEMOTRON_NORM = _named(dict.fromkeys(_MLP_NORMS, "norm.weight"))
_NEMOTRON_MOE = {
    **_NEMOTRON_NORM,
    **_router("mixer.gate"),
    **_router_bias("mixer.gate"),
    **_ungated(EXPERTS, "mixer.experts.{expert}"),
    **_ungated(_SHARED, "mixer.shared_experts"),
    **_named(
        {f"mlp.fc{number}_latent_proj.weight": f"mixer.fc{number}_latent_proj.weight" for number in (1, 2)},
        Flag("moe_latent_size"),
    ),
}

# Multi-token prediction.

_PREDICTION_INPUTS = ("enorm.weight", "hnorm.weight", "eh_proj.weight")
_DEEPSEEK_PREDICTION = _named(
    {key: f"model.layers.{{first}}.{key}" for key in _PREDICTION_INPUTS}
    | {"final_layernorm.weight": "model.layers.{last}.shared_head.norm.weight"}
)
_NEMOTRON_PREDICTION = _named(
    {key: f"mtp.layers.{{first}}.{key}" for key in _PREDICTION_INPUTS}
    | {"final_layernorm.weight": "mtp.layers.{last}.final_layernorm.weight"}
)
_QWEN_PREDICTION = _named(
    {
        "enorm.weight": "mtp.pre_fc_norm_embedding.weight",
        "hnorm.weight": "mtp.pre_fc_norm_hidden.weight",
        "eh_proj.weight": "mtp.fc.weight",
        "final_layernorm.weight": "mtp.norm.weight",
    }
)

# The families.

_ENDS = _ends("model.embed_tokens.weight", "model.norm.weight")
_LLAMA = MegatronFamily(_ENDS, _BIASED_ATTENTION, _LLAMA_MLP)
_QWEN3 = MegatronFamily(_ENDS, _QWEN3_ATTENTION, _MLP, prediction=_QWEN_PREDICTION, prediction_layers="mtp.layers.")
_DEEPSEEK3 = MegatronFamily(_ENDS, _LATENT_ATTENTION, _MLP, _DEEPSEEK_MOE, prediction=_DEEPSEEK_PREDICTION)
_QWEN3_5 = replace(_QWEN3, attention=_GATED_ATTENTION, mixer=_QWEN3_5_MIXER, centres_norms=True)
_QWEN3_5_MOE = replace(_QWEN3_5, moe={**_QWEN2_MOE, **_stacked()}, stacking=OUT_IN)


def _beside_towers(family: MegatronFamily) -> MegatronFamily:
    """Return the names that a language model has within a multimodal one."""
    outer = _ends("model.language_model.embed_tokens.weight", "model.language_model.norm.weight")
    return replace(family, outer=outer, layers="model.language_model.layers.")


MEGATRON_FAMILIES = {
    "deepseek_v3": _DEEPSEEK3,
    "glm4_moe": replace(_DEEPSEEK3, attention=_GLM_ATTENTION),
    "gpt_oss": MegatronFamily(_ENDS, _GPT_OSS_ATTENTION, moe=_GPT_OSS_MOE, stacking=IN_OUT_INTERLEAVED),
    "kimi_k2": _DEEPSEEK3,
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": MegatronFamily(_ENDS, _ATTENTION, moe=_MIXTRAL_MOE),
    "nemotron_h": MegatronFamily(
        _ends("backbone.embeddings.weight", "backbone.norm_f.weight"),
        _attention("mixer", "norm.weight"),
        {**_NEMOTRON_NORM, **_ungated("mlp.", "mixer")},
        _NEMOTRON_MOE,
        _MAMBA,
        layers="backbone.layers.",
        has_one_block=True,
        prediction=_NEMOTRON_PREDICTION,
        prediction_layers="mtp.layers.",
    ),
    "qwen2": MegatronFamily(_ENDS, _QWEN2_ATTENTION, _MLP),
    "qwen2_moe": MegatronFamily(_ENDS, _QWEN2_ATTENTION, _MLP, _QWEN2_MOE),
    "qwen3": _QWEN3,
    "qwen3_5": _beside_towers(_QWEN3_5),
    "qwen3_5_moe": _beside_towers(_QWEN3_5_MOE),
    "qwen3_5_moe_text": _QWEN3_5_MOE,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_moe": replace(_QWEN3, moe=_MOE),
    "qwen3_next": replace(_QWEN3_5, moe=_QWEN2_MOE, mixer=_QWEN3_NEXT_MIXER),
}
