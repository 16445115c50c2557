"""One row for each model family, by its `model_type`. A family that has none gets the default row."""

from dataclasses import replace

from shardload.families import mixers, spellings
from shardload.families.cuts import KV, Column, Q, Row, Stack
from shardload.families.family import (
    DEFAULT,
    FLAT,
    IN_OUT,
    IN_OUT_INTERLEAVED,
    LINEARS,
    OUT_IN,
    OUT_IN_INTERLEAVED,
    SKIPPED,
    Family,
)
from shardload.families.mixers import FUSED, SELF_ATTN

MISTRAL_NATIVE, GPT_OSS_NATIVE = "mistral (native)", "gpt_oss (native)"
"""The rows of configs that have no `model_type`."""


def _unquantized(pattern: str) -> str:
    """Return the pattern of what no export quantizes by default, with a family's own additions."""
    return f"{DEFAULT.unquantized}|{pattern}"


def _fused(*patterns: str) -> tuple[str, ...]:
    """Return the sets of modules that engines fuse, with a family's own before the usual ones."""
    return *patterns, *DEFAULT.fused


# What the complete rows share.

_ONE_WIDTH = {"moe_intermediate_size": "intermediate_size"}
_NORMS = {r"self_attn\.|linear_attn\.": "input_layernorm", r"mlp\.": "post_attention_layernorm"}
_ROUTER = r"mlp\.(gate|router)\.weight"

_LLAMA = Family(keys=_ONE_WIDTH, needs=_NORMS)
_QWEN2 = Family(
    keys={"shared_width": "shared_expert_intermediate_size"},
    needs=_NORMS | {r"mlp\.shared_expert\.": "mlp.shared_expert_gate"},
)
_QWEN3 = replace(_QWEN2, needs={**_QWEN2.needs, r"self_attn\.": "self_attn.q_norm"})
_QWEN3_NEXT = replace(_QWEN3, gated_queries=True, cuts={"linear_attn": mixers.GATED_DELTA})
_DEEPSEEK3 = Family(float32_router=True, needs=_NORMS | {_ROUTER: "mlp.gate.e_score_correction_bias"})
_GPT_OSS_NATIVE = Family(
    complete=False,
    aliases=spellings.GPT_OSS,
    cuts={"self_attn": mixers.GPT_OSS},
    unquantized=_unquantized(r"attn\.(qkv|out)\."),
)
_LLAMA4 = Family(
    keys=_ONE_WIDTH | {"intermediate_size": "intermediate_size_mlp", "shared_width": "intermediate_size"},
    stacking=IN_OUT,
    needs=_NORMS | {_ROUTER: "mlp.shared_expert"},
    reordered=r"layers\.\d+\.self_attn\.[qk]_proj\.weight$",
    # Engines fuse v_proj with those two, and need all three in one format.
    unquantized=_unquantized(r"self_attn\.[qkv]_proj"),
    published_stacking=IN_OUT,
    transformers_experts=LINEARS,
    experts_class="Llama4TextExperts",
    in_place_moe_class="Llama4TextMoe",
)
_GRANITE_MOE = Family(
    keys=_ONE_WIDTH | {"shared_width": "shared_intermediate_size"},
    stacking=OUT_IN,
    needs=_NORMS,
    published_stacking=OUT_IN,
    transformers_experts=SKIPPED,
    renames={
        r"\.router\.weight$": ".router.layer.weight",
        r"\.experts\.gate_up_proj$": ".input_linear.weight",
        r"\.experts\.down_proj$": ".output_linear.weight",
    },
)

# What the other rows share.

_GATE = r"gate\.weight"
_SINKS = "sink|softmax_offset"
_DELTA_INPUTS = r"([qkvb]|(forget_gate\.)?f_a)_proj"
_HYPER_CONNECTIONS = r"(^|\.)hc_|_hc\."

_PLAIN = Family(complete=False)
_LLAMA_LIKE = Family(complete=False, llama_like=True)
_FLOAT32_GATE = Family(complete=False, float32=(_GATE,))
_PHI3 = Family(complete=False, cuts={"self_attn": {"qkv_proj": FUSED}})
_PER_LAYER_EMBEDDINGS = Family(complete=False, aliases={"embed_tokens_per_layer": "layer_embedding"})
_GATED_QUERIES = replace(_FLOAT32_GATE, cuts={"self_attn": {"q_gate_proj": Column(Q)}})
_GATE_BESIDE_QKV = _fused(r"self_attn\.([qkv]|gate|o_gate|output_gate)_proj")
_STEP = Family(complete=False, keys=spellings.STEP_KEYS, aliases={"share_expert": "shared_expert"})
_MIMO = replace(_FLOAT32_GATE, keys=spellings.MIMO_KEYS, cuts={"self_attn": mixers.MIMO})
_BAILING = Family(
    complete=False,
    aliases=spellings.BAILING,
    cuts={"self_attn": {"query_key_value": FUSED, **mixers.KIMI_DELTA}},
    unquantized=_unquantized(r"query_key_value|\.dense\."),
    fused=_fused("[qkvb]_proj"),
)
_DEEPSEEK4 = Family(
    complete=False,
    aliases=spellings.DEEPSEEK_V4,
    cuts={"self_attn": mixers.DEEPSEEK_V4},
    float32=(_SINKS, _HYPER_CONNECTIONS, r"norm|position_bias|\.ape$"),
    fused=_fused(r"self_attn\.(q_a_proj|wkv|kv_proj)", r"(compressor|indexer)\.(wkv|wgate|kv_proj|gate_proj)"),
)
_HY4 = Family(
    complete=False,
    aliases={"linear_gate": "gate_proj"},
    float32=(_GATE, _SINKS, _HYPER_CONNECTIONS, "fn|scale|base|weights_proj|k_norm|lm_head"),
)
_INKLING = Family(
    complete=False,
    aliases=spellings.INKLING,
    cuts={"self_attn": mixers.INKLING, "mlp": mixers.INKLING_MLP, "mlp.shared_experts": mixers.INKLING_SHARED},
    stacks={
        "mlp.experts.w13_weight": Stack("gate_up", OUT_IN_INTERLEAVED),
        "mlp.experts.w2_weight": Stack("down", OUT_IN_INTERLEAVED),
    },
    float32=("_sconv|global_scale",),
    unquantized=_unquantized(r"\.w\w+_(du|dv|ud|dn|md)\.|_bias\.(linear|proj)\.|gate_attn"),
    fused=_fused("[qkvr]_proj"),
)
_INKLING2 = replace(
    _INKLING, float32=(_GATE, r"sconv\.(conv1d|weight$)|_convolution|(attention|mlp|final|message)_input|attn_res\.")
)

_GPT = Family(
    complete=False,
    keys=spellings.GPT_KEYS,
    aliases=spellings.GPT | spellings.UP_DOWN,
    unquantized=_unquantized(r"(^|\.)(h|blocks)\.\d|query_key_value|\.(dense\w*|c_fc|fc[12])\."),
)
_GPT2 = replace(_GPT, aliases=spellings.GPT, cuts={"self_attn": mixers.CONV1D_ATTN, "mlp": mixers.CONV1D_MLP})
_GPT_NEO = replace(_GPT, cuts={"self_attn.self_attn": SELF_ATTN | mixers.GPT_J})
_GPT_J = replace(_GPT, cuts={"self_attn": mixers.GPT_J | mixers.MPT})
_NEOX = replace(_GPT, cuts={"self_attn": mixers.NEOX})
_FALCON = replace(_GPT, keys=spellings.FALCON_KEYS, cuts={"self_attn": mixers.MULTI_QUERY})

_GATED_DELTA = Family(complete=False, cuts={"linear_attn": mixers.GATED_DELTA})
_KIMI_DELTA = replace(_FLOAT32_GATE, aliases={"block_sparse_moe": "mlp"}, cuts={"self_attn": mixers.KIMI_DELTA})
_LIGHTNING = Family(complete=False, cuts={"self_attn": mixers.LIGHTNING}, unquantized=_unquantized("output_gate"))
_LFM = Family(complete=False, cuts={"self_attn": {"out_proj": Row(Q)}, "conv": mixers.SHORT_CONV})
_MAMBA = Family(
    complete=False,
    aliases=spellings.BACKBONE,
    cuts={"mixer": mixers.MAMBA},
    unquantized=_unquantized(r"backbone\.(?!.*\.experts\.)"),
)
_MAMBA2 = replace(
    _MAMBA, keys=spellings.MAMBA2_KEYS, cuts={"mixer": SELF_ATTN | mixers.PLAIN_MLP | mixers.MAMBA2}, stacking=OUT_IN
)
_MAMBA2_HYBRID = Family(complete=False, cuts={"mamba": mixers.MAMBA2})

FAMILIES = {
    # Complete rows.
    "deepseek_v2": replace(_DEEPSEEK3, needs=_NORMS),
    "deepseek_v3": replace(_DEEPSEEK3, pipelined=True),
    "deepseek_v32": _DEEPSEEK3,
    "glm4_moe": replace(_DEEPSEEK3, pipelined=True),
    "glm4_moe_lite": _DEEPSEEK3,
    "glm4v_moe": _DEEPSEEK3,
    "glm_moe_dsa": replace(_DEEPSEEK3, pipelined=True, passes_indices=True),
    "gpt_oss": replace(
        _GPT_OSS_NATIVE,
        complete=True,
        original_names=r"(^|\.)(block|(un)?embedding)\.",
        keys=_ONE_WIDTH,
        stacking=IN_OUT_INTERLEAVED,
        needs={
            **_NORMS,
            r"self_attn\.": "self_attn.sinks",
            _ROUTER: "mlp.router.bias",
            r"mlp\.experts\.gate_up_proj$": "mlp.experts.gate_up_proj_bias",
            r"mlp\.experts\.down_proj$": "mlp.experts.down_proj_bias",
        },
        published_stacking=IN_OUT_INTERLEAVED,
        transformers_experts=SKIPPED,
        engines_need_stacks=True,
        pipelined=True,
    ),
    "granitemoe": replace(_GRANITE_MOE, pipelined=True),
    "granitemoeshared": _GRANITE_MOE,
    "kimi_k2": _DEEPSEEK3,
    "kimi_k25": _DEEPSEEK3,
    "llama": replace(_LLAMA, pipelined=True),
    "llama4": _LLAMA4,
    "llama4_text": replace(_LLAMA4, pipelined=True),
    "mistral": _LLAMA,
    "mixtral": replace(
        _LLAMA,
        renames={
            r"\.mlp\.": ".block_sparse_moe.",
            r"(?<=\d)\.gate_proj\.": ".w1.",
            r"(?<=\d)\.up_proj\.": ".w3.",
            r"(?<=\d)\.down_proj\.": ".w2.",
        },
        pipelined=True,
    ),
    "qwen2": _QWEN2,
    "qwen2_moe": replace(_QWEN2, pipelined=True),
    "qwen3": _QWEN3,
    "qwen3_5": _QWEN3_NEXT,
    "qwen3_5_moe": replace(_QWEN3_NEXT, published_stacking=OUT_IN),
    "qwen3_moe": replace(_QWEN3, pipelined=True),
    "qwen3_next": _QWEN3_NEXT,
    "qwen3_vl_moe": replace(_QWEN3, published_stacking=OUT_IN, transformers_experts=SKIPPED),
    # Configs that have no `model_type`.
    GPT_OSS_NATIVE: _GPT_OSS_NATIVE,
    MISTRAL_NATIVE: replace(_PLAIN, keys=spellings.MISTRAL_KEYS, aliases=spellings.MISTRAL),
    # Rows that are not complete.
    "alice_ai": replace(_PLAIN, fused=_fused(_DELTA_INPUTS)),
    "apertus1p5": replace(_PLAIN, float32=("vision_tokenizer|audio_tokenizer",)),
    "aria": replace(
        _PLAIN, stacks={"mlp.experts.fc1": Stack("gate_up", IN_OUT), "mlp.experts.fc2": Stack("down", IN_OUT)}
    ),
    "axk1": _FLOAT32_GATE,
    "axk2": _GATED_QUERIES,
    "bailing_hybrid": replace(_BAILING, float32=(_GATE, "conv1d")),
    "bailing_moe": _BAILING,
    "bamba": _MAMBA2_HYBRID,
    "beam": replace(_FLOAT32_GATE, fused=_GATE_BESIDE_QKV),
    "bloom": _NEOX,
    "cohere2": _LLAMA_LIKE,
    "cohere_asr_v2": replace(_PLAIN, float32=("alignment_head",)),
    "dbrx": replace(
        _GPT,
        aliases=spellings.GPT,
        cuts={"norm_attn_norm.self_attn": mixers.MPT},
        stacks={
            "ffn.experts.mlp.w1": Stack("gate", FLAT),
            "ffn.experts.mlp.v1": Stack("up", FLAT),
            "ffn.experts.mlp.w2": Stack("down", FLAT),
        },
    ),
    "deepseek_ocr2": _FLOAT32_GATE,
    "deepseek_v4": replace(
        _DEEPSEEK4,
        renames={
            r"^model\.": "",
            "^embed_tokens": "embed",
            r"^hc_head\.hc": "hc_head",
            r"\.attn\.norm\.": ".attn.kv_norm.",
        },
    ),
    "deepseek_v41": _DEEPSEEK4,
    "dory": replace(_PLAIN, looped=True),
    "dots1": replace(_LLAMA_LIKE, float32=(_GATE,)),
    "dots3_note": _FLOAT32_GATE,
    "ergo": replace(
        _PLAIN,
        aliases=spellings.ERGO | spellings.MISTRAL,
        cuts={"self_attn": {"wqkv": FUSED, "qkv_proj": FUSED}, "feed_forward": mixers.ERGO_MLP},
        stacking=IN_OUT,
        stacks={
            "feed_forward.up_proj": Stack("up", IN_OUT),
            "feed_forward.down_proj": Stack("down", IN_OUT),
            "feed_forward.expert_output_norm.scale": Stack("", None),
            "mlp.experts.post_expert_norm": Stack("", None),
        },
        float32=(_GATE, r"norm|embed_tokens|tok_embeddings|residual|gate\.linear\.weight|gate_kernel"),
        unquantized=_unquantized(r"\.(wqkv|w[qkvo]|up|down|gate_kernel)\."),
    ),
    "ernie4_5": _LLAMA_LIKE,
    "ernie4_5_moe": replace(_LLAMA_LIKE, float32=(_GATE,)),
    "ernie4_5_vl_moe": _FLOAT32_GATE,
    "esmfold2": replace(
        _PLAIN, float32=(r"fourier|norm\.(weight|bias)|norm_(mix|start|single)|boundaries|distogram_head",)
    ),
    "exaone": _GPT_NEO,
    "exaone4": _LLAMA_LIKE,
    "exaone_moe": _FLOAT32_GATE,
    "falcon": _FALCON,
    "falcon_h1": _MAMBA2_HYBRID,
    "falcon_mamba": _MAMBA,
    "flex_olmo": _LLAMA_LIKE,
    "flint": replace(_PLAIN, float32=(_GATE, _SINKS)),
    "gemma": _LLAMA_LIKE,
    "gemma2": _LLAMA_LIKE,
    "gemma3": _LLAMA_LIKE,
    "gemma3n": _PER_LAYER_EMBEDDINGS,
    "gemma4": _PER_LAYER_EMBEDDINGS,
    "gemma4_unified": _PER_LAYER_EMBEDDINGS,
    "glm": _LLAMA_LIKE,
    "glm4": _LLAMA_LIKE,
    "glm4v": _LLAMA_LIKE,
    "glm5_next": replace(
        _KIMI_DELTA, float32=(_GATE, _HYPER_CONNECTIONS, "conv1d"), fused=_fused(f"{_DELTA_INPUTS}|g_a_proj")
    ),
    "gpt-sw3": _GPT2,
    "gpt2": _GPT2,
    "gpt_bigcode": _FALCON,
    "gpt_neo": _GPT_NEO,
    "gpt_neox": _NEOX,
    "gpt_neox_japanese": _NEOX,
    "gptj": _GPT_J,
    "gradium_phonon_tts": replace(_PLAIN, float32=("latent_mean|latent_std|freqs",)),
    "granite": _LLAMA_LIKE,
    "granite_speech5": replace(_PLAIN, float32=(r"conv\.norm",)),
    "granite_speech5_ctc": replace(_PLAIN, float32=(r"conv\.norm",)),
    "granite_speech5_encoder": replace(_PLAIN, float32=(r"conv\.norm",)),
    "granitemoehybrid": _MAMBA2_HYBRID,
    "helium": _LLAMA_LIKE,
    "hrm_text": replace(_PLAIN, looped=True),
    "hunyuan_v1_dense": _LLAMA_LIKE,
    "hy_v3": _FLOAT32_GATE,
    "hy_v4": _HY4,
    "hy_v4_vl": _HY4,
    "inkling": _INKLING,
    "inkling2": _INKLING2,
    "inkling2_loop": replace(
        _INKLING2, float32=(*_INKLING2.float32, "(message|forget)_gate_proj|(gain|forget)_weight|cross_pass")
    ),
    "inkling_mm_model": _INKLING,
    "internlm2": replace(
        _PLAIN,
        aliases=spellings.MISTRAL,
        cuts={"self_attn": {"wqkv": Column(Q, KV, KV, by=KV)}},
        unquantized=_unquantized(r"\.(wqkv|wo)\."),
    ),
    "jamba": replace(_PLAIN, cuts={"mamba": mixers.MAMBA}),
    "jetmoe": replace(_PLAIN, aliases={"mlp": "block_sparse_moe"}),
    # g_proj joins the inputs of whichever attention its layer has.
    "kimi_linear": replace(_KIMI_DELTA, fused=_fused(f"{_DELTA_INPUTS}|g_proj|q_a_proj|kv_a_proj_with_mqa")),
    "kyutai_speech_to_text": replace(_PLAIN, float32=("codec_model",)),
    "lara_mini": _GATED_DELTA,
    "lfm2": _LFM,
    "lfm2_moe": _LFM,
    "lfm3": _LFM,
    "longcat_flash": replace(
        _PLAIN,
        cuts={
            "self_attn.0": SELF_ATTN,
            "self_attn.1": SELF_ATTN,
            "mlps.0": mixers.PLAIN_MLP,
            "mlps.1": mixers.PLAIN_MLP,
        },
    ),
    "mamba": _MAMBA,
    "mamba2": _MAMBA2,
    "mimo_v2": _MIMO,
    "mimo_v2_flash": replace(_MIMO, doubles_sliding_kv=True),
    "minicpm5_moe": _GATED_QUERIES,
    "minimax": _LIGHTNING,
    "minimax_m1": _LIGHTNING,
    "minimax_m2": replace(_LLAMA_LIKE, float32=(_GATE,)),
    "minimax_text_01": _LIGHTNING,
    "ministral": _LLAMA_LIKE,
    "ministral3": _LLAMA_LIKE,
    "mistral_large4": replace(_PLAIN, aliases=spellings.MISTRAL, float32=(_GATE, "rotary_emb|lerope")),
    "mpt": _GPT_J,
    "muse_spark": replace(_PLAIN, float32=(_GATE, "residual_gate"), fused=_GATE_BESIDE_QKV),
    "nemotron3_5_transcribe": replace(_PLAIN, float32=("audio_tower|multi_modal_projector",)),
    "nemotron_h": replace(_MAMBA2, keys=spellings.NEMOTRON_H_KEYS, float32=(_GATE,)),
    "olmo2": _LLAMA_LIKE,
    "olmo3": _LLAMA_LIKE,
    "olmo_hybrid": replace(_GATED_DELTA, fused=_fused(r"linear_attn\.[qkvg]_proj")),
    "olmoe": _LLAMA_LIKE,
    "openai-gpt": _GPT2,
    "openai_privacy_filter": replace(_PLAIN, float32=(_SINKS,)),
    "param2moe": _BAILING,
    "persimmon": _NEOX,
    "phi": _NEOX,
    "phi3": replace(_PHI3, llama_like=True),
    "phi3_v": _PHI3,
    "phi4_multimodal": _PHI3,
    "phi4mm": _PHI3,
    "phimoe": _LLAMA_LIKE,
    "pocket_tts": replace(_PLAIN, float32=("latent_mean|latent_std|freqs",)),
    "qwen2_5_vl": _LLAMA_LIKE,
    "qwen2_vl": _LLAMA_LIKE,
    "qwen3_vl": _LLAMA_LIKE,
    "qwen4": _GATED_DELTA,
    "qwen4_exp": replace(_GATED_DELTA, fused=_fused("(key|value)_proj", "block_inject_weight|input_mix_weight_down")),
    "qwen4_moe": _GATED_DELTA,
    "ricursive": replace(_PLAIN, fused=_fused("[qkg]_proj")),
    "sarvam_moe": _BAILING,
    "seed_oss": _LLAMA_LIKE,
    "slanext": replace(_PLAIN, float32=("structure_attention_cell|structure_generator",)),
    "smollm3": _LLAMA_LIKE,
    "solar_open": _FLOAT32_GATE,
    "starcoder2": _NEOX,
    "step3p5": _STEP,
    "step3p7": _STEP,
    "step5": _STEP,
    "unlimited_ocr": _FLOAT32_GATE,
    "vaultgemma": _LLAMA_LIKE,
    "voxtral": replace(_PLAIN, float32=("embed_positions",)),
}
