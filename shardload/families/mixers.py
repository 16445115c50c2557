"""The cuts of each kind of attention and mixer, by module. The rows of the family table are put together from these."""

from dataclasses import replace

from shardload.families.cuts import (
    CHANNELS,
    KV,
    Apart,
    BlockDiagonal,
    Column,
    Convolution,
    Cut,
    FusedColumn,
    Norm,
    PaddedColumn,
    Partner,
    Q,
    Row,
    Scale,
    Units,
    Whole,
)

Cuts = dict[str, Cut]


def same_cut(modules: str, cut: Cut) -> Cuts:
    """Give one cut to several modules, whose names are separated by spaces."""
    return dict.fromkeys(modules.split(), cut)


SELF_ATTN: Cuts = {
    "q_proj": Column(Q),
    "k_proj": Column(KV),
    "v_proj": Column(KV),
    "o_proj": Row(Q),
    "sinks": Column(Q),
    **same_cut("q_norm q_layernorm query_layernorm", Norm(Q, after="q_proj")),
    **same_cut("k_norm k_layernorm key_layernorm", Norm(KV, after="k_proj")),
    **same_cut("q_scale q_zero_point", Scale(Q)),
    **same_cut("k_scale k_zero_point *.k_scale v_scale v_zero_point *.v_scale", Scale(KV)),
    # Multi-head latent attention has a KV head for each query head.
    "q_b_proj": Column(Q),
    "kv_b_proj": Column(replace(KV, count=Q.count)),
    **same_cut("q_a_proj q_a_layernorm kv_a_proj_with_mqa kv_a_layernorm k_rope_only_layernorm rotary_emb", Whole),
    **same_cut("g_proj gate_proj linear_gate output_gate gate_bias s_gate sqk attn_sub_norm", Partner(Q)),
    **same_cut("attention_sink_bias attn_sink learnable_sink_param softmax_offset", Partner(Q)),
    **same_cut("ssmax_scaling.s ssmax_scaling.b softmax_scaling.scale softmax_scaling.bias", Partner(Q)),
    **same_cut("indexer index_q_proj index_k_proj index_q_norm index_k_norm", Apart),
}
BESIDE_MLP: Cuts = {**same_cut("ffn_sub_norm suv_gate suv_up", Partner(CHANNELS)), "post_norm": Apart}
"""What an MLP may have besides its projections."""

# A fused QKV projection has all queries first. With `by=KV`, each KV head follows its own queries.
FUSED = Column(Q, KV, KV)
_MASKS = same_cut("bias masked_bias attention_bias", Apart)
NEOX: Cuts = {"query_key_value": Column(Q, KV, KV, by=KV), "dense": Row(Q), "dense_bias": Whole, **_MASKS}
GPT_OSS: Cuts = {"qkv": FUSED, "out": Row(Q), "norm": Whole}
MPT: Cuts = {"Wqkv": FUSED, "out_proj": Row(Q)}
GPT_J: Cuts = {"out_proj": Row(Q), **_MASKS}
_ANY_Q = replace(Q, uneven=True)
MULTI_QUERY: Cuts = {
    **same_cut("query_key_value c_attn", Column(_ANY_Q, KV, KV, by=KV)),
    **same_cut("dense c_proj", Row(_ANY_Q)),
}
# GPT-2's Conv1D is stored as (in, out).
CONV1D_ATTN: Cuts = {"c_attn": Column(Q, Q, Q, axis=1), "c_proj": Row(Q, axis=0), **_MASKS}
CONV1D_MLP: Cuts = {"c_fc": Column(CHANNELS, axis=1), "c_proj": Row(CHANNELS, axis=0)}
PLAIN_MLP: Cuts = {**same_cut("gate_proj up_proj", Column(CHANNELS)), "down_proj": Row(CHANNELS)}
MIMO: Cuts = {"qkv_proj": FusedColumn(Units("qkv_chunks", name="chunks of qkv_proj"))}

_OUTPUT_GROUPS = Units("o_groups", repeat=True, name="output groups")
DEEPSEEK_V4: Cuts = {
    **same_cut("wo_a o_a_proj", BlockDiagonal(_OUTPUT_GROUPS)),
    **same_cut("wo_b o_b_proj", Row(_OUTPUT_GROUPS)),
    **same_cut("wkv kv_proj kv_norm norm q_norm q_a_norm", Whole),
    "compressor": Apart,
}

INKLING: Cuts = {
    "r_proj": Column(Q),
    **same_cut("k_sconv k_sconv.conv1d v_sconv v_sconv.conv1d", Column(KV)),
    "rel_logits_proj": Whole,
    # Inkling 2 has these too.
    **same_cut("q_proj.linear q_proj.norm.scale q_l2_clip.scale o_proj.gate_proj gate_attn", Column(Q)),
    **same_cut("sink_proj attn_sink_proj rel_l2_clip.scale", Column(Q)),
    **same_cut("relative_position_bias.linear relative_position_bias.norm.scale", Column(Q)),
    **same_cut("k_proj.linear k_proj.sconv.conv1d k_proj.sconv.weight_proj k_sconv.weight_proj", Column(KV)),
    **same_cut("v_proj.linear v_proj.sconv.conv1d v_proj.sconv.weight_proj v_sconv.weight_proj", Column(KV)),
    **same_cut("k_proj.sconv.static_weight v_proj.sconv.static_weight", Column(KV, axis=1)),
    **same_cut("k_sconv.static_w v_sconv.static_w", Column(KV, axis=1)),
    "o_proj.linear": Row(Q),
    "relative_position_bias.proj": Whole,
}
_PAIRS = Units(None, 2)  # gate and up alternate
INKLING_MLP: Cuts = {"w13_dn": Column(_PAIRS), "w2_md": Row(CHANNELS), "global_scale": Whole}
INKLING_SHARED: Cuts = {"shared_w13_weight": Column(_PAIRS, axis=1), "shared_w2_weight": Row(CHANNELS, axis=2)}
ERGO_MLP: Cuts = {
    "up": Column(CHANNELS),
    "down": Row(CHANNELS),
    "shared_up_proj": Column(CHANNELS, axis=1),
    "shared_down_proj": Row(CHANNELS, axis=0),
    **same_cut("gate_kernel router_bias shared_expert_output_norm", Whole),
}

LIGHTNING: Cuts = {
    "qkv_proj": FusedColumn(Q),
    **same_cut("output_gate norm slope_rate query_decay key_decay", Column(Q)),
    "diagonal_decay": Column(Q, axis=1),
    "out_proj": Row(Q),
}
KIMI_DELTA: Cuts = {
    **{f"{name}_conv1d": Convolution(Q, after=f"{name}_proj") for name in "qkv"},
    **same_cut("b_proj g_proj g_b_proj", Column(Q)),
    **same_cut("dt_bias f_proj f_b_proj forget_gate.dt_bias forget_gate.f_proj forget_gate.f_b_proj", Column(Q)),
    **same_cut("A_log forget_gate.A_log", PaddedColumn(Q, axis=2)),
    **same_cut("f_a_proj forget_gate.f_a_proj g_a_proj o_norm", Whole),
    "conv1d": Column(Q, Q, Q),
}
_KEYS = Units("linear_num_key_heads", "linear_key_head_dim", repeat=True, name="linear key heads")
_VALUES = Units("linear_num_value_heads", "linear_value_head_dim", name="linear value heads")
_DECAYS = replace(_VALUES, size=1)
GATED_DELTA: Cuts = {
    "in_proj": Column(_KEYS, _KEYS, _VALUES, _VALUES, _DECAYS, _DECAYS),
    "in_proj_qkvz": Column(_KEYS, _KEYS, _VALUES, _VALUES, by=_KEYS),
    "in_proj_ba": Column(_DECAYS, _DECAYS, by=_KEYS),
    **same_cut("in_proj_qkv conv1d", Column(_KEYS, _KEYS, _VALUES)),
    **same_cut("q_proj k_proj", Column(_KEYS)),
    "q_conv1d": Convolution(_KEYS, after="q_proj"),
    "k_conv1d": Convolution(_KEYS, after="k_proj"),
    "v_conv1d": Convolution(_VALUES, after="v_proj"),
    **same_cut("v_proj g_proj a_proj b_proj in_proj_z in_proj_a in_proj_b A_log dt_bias", Column(_VALUES)),
    **same_cut("out_proj o_proj", Row(_VALUES)),
    **same_cut("norm out_norm o_norm", Whole),
}

SHORT_CONV: Cuts = {
    "in_proj": Column(CHANNELS, CHANNELS, CHANNELS),
    "conv": Column(CHANNELS),
    "out_proj": Row(CHANNELS),
}
MAMBA: Cuts = {
    "in_proj": Column(CHANNELS, CHANNELS),
    **same_cut("conv1d dt_proj A_log D", Column(CHANNELS)),
    **same_cut("x_proj out_proj", Row(CHANNELS)),
    **same_cut("dt_layernorm b_layernorm c_layernorm", Whole),
}
_HEADS = Units("mamba_n_heads", None, name="Mamba heads")
_STEPS = replace(_HEADS, size=1)
_GROUPS = Units("mamba_n_groups", "mamba_d_state", repeat=True, name="Mamba groups")
MAMBA2: Cuts = {
    "in_proj": Column(_HEADS, _HEADS, _GROUPS, _GROUPS, _STEPS),
    "conv1d": Column(_HEADS, _GROUPS, _GROUPS),
    "norm": Column(_HEADS),
    **same_cut("A_log D dt_bias", Column(_STEPS)),
    "out_proj": Row(_HEADS),
}
