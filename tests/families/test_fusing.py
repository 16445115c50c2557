"""The modules that engines fuse. The groups are those of vLLM's `packed_modules_mapping` and stacked mappings."""

import pytest

from shardload.families.config import ModelConfig
from shardload.families.family import DEFAULT
from shardload.families.fusing import fused_name, split_groups
from shardload.families.table import MISTRAL_NATIVE

# A family, a block, and the block's modules. Those that one matrix holds are joined by "+".
BLOCKS = [
    ("llama", "self_attn", "q_proj+k_proj+v_proj o_proj"),
    ("llama", "mlp", "gate_proj+up_proj down_proj"),
    ("mixtral", "block_sparse_moe.experts.3", "w1+w3 w2"),
    ("deepseek_v32", "self_attn", "q_a_proj+kv_a_proj_with_mqa q_b_proj indexer.wk+indexer.weights_proj indexer.wq_b"),
    ("qwen3_5_moe_text", "linear_attn", "in_proj_qkv+in_proj_z in_proj_b+in_proj_a out_proj"),
    ("deepseek_v4", "attn", "wq_a+wkv wq_b wo_a compressor.wkv+compressor.wgate"),
    ("deepseek_v4", "attn.indexer", "wq_b weights_proj compressor.wkv+compressor.wgate"),
    ("deepseek_v4", "ffn.shared_experts", "w1+w3 w2"),
    (MISTRAL_NATIVE, "attention", "wq_a+wkv_a_with_mqa wq_b wkv_b wo"),
    (MISTRAL_NATIVE, "attention", "wq+wk+wv wo"),
    ("minimax_m3_vl", "self_attn", "q_proj+k_proj+v_proj+index_q_proj+index_k_proj o_proj"),
    ("kimi_linear", "self_attn", "q_proj+k_proj+v_proj+b_proj+f_a_proj+g_proj f_b_proj g_a_proj o_proj"),
    ("kimi_linear", "self_attn", "q_a_proj+kv_a_proj_with_mqa+g_proj q_b_proj kv_b_proj"),
    ("glm5_next", "self_attn", "q_proj+k_proj+v_proj+b_proj+f_a_proj+g_a_proj f_b_proj g_b_proj"),
    ("bailing_hybrid", "attention", "q_proj+k_proj+v_proj+b_proj g_proj"),
    ("olmo_hybrid", "linear_attn", "q_proj+k_proj+v_proj+g_proj o_proj"),
    ("inkling", "attn", "wq_du+wk_dv+wv_dv+wr_du wo_ud"),
    ("beam", "self_attn", "q_proj+k_proj+v_proj+output_gate_proj o_proj"),
    ("muse_spark", "self_attn", "q_proj+k_proj+v_proj+gate_proj o_proj"),
    ("muse_spark", "mlp", "gate_proj+up_proj down_proj"),
    ("qwen4_exp", "ple", "key_proj+value_proj"),
    ("afmoe", "self_attn", "q_proj+k_proj+v_proj gate_proj"),
]


@pytest.mark.parametrize(("model_type", "block", "modules"), BLOCKS)
def test_modules_share_a_name_if_vllm_fuses_them(model_type, block, modules):
    family = ModelConfig({"model_type": model_type}).family
    expected = [
        [f"model.layers.{layer}.{block}.{module}.weight" for module in group.split("+")]
        for layer in (0, 1)
        for group in modules.split()
    ]
    groups = {}
    for name in (name for group in expected for name in group):
        groups.setdefault(fused_name(name, family), []).append(name)
    assert list(groups.values()) == expected


def test_a_group_is_split_if_only_some_of_it_is_chosen():
    attention = [f"layers.0.self_attn.{module}_proj.weight" for module in "qkv"]
    mlp = [f"layers.0.mlp.{module}_proj.weight" for module in ("gate", "up", "down")]
    names = [*attention, "layers.0.self_attn.q_proj.bias", *mlp]
    assert split_groups({attention[0], *mlp[:2]}, names, DEFAULT) == [attention]
    assert split_groups({*attention, mlp[2]}, names, DEFAULT) == []
