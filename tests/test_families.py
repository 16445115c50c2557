"""Each family as transformers itself saves it: a module's shards must add up to the module."""

import pytest
import torch
import torch.nn.functional as F

from shardload import Layout, load_shard, open_checkpoint

COMMON = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
GQA = {"num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 24}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
QWEN = GQA | ROUTED | {"num_experts": 4}
STACKED = GQA | {"num_local_experts": 4, "num_experts_per_tok": 2}
GROUPED = ROUTED | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
MLA = GROUPED | {"num_key_value_heads": 4, "intermediate_size": 24, "q_lora_rank": 12, "kv_lora_rank": 8}
MLA |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 6}
FAMILIES = {
    "llama": GQA,
    "mixtral": STACKED,
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": 20},
    "qwen3_moe": QWEN,
    "qwen3_5_moe_text": QWEN
    | {"shared_expert_intermediate_size": 20, "layer_types": ["linear_attention", "full_attention"]},
    "deepseek_v3": MLA,
    "glm4_moe": GQA | GROUPED,
    "glm_moe_dsa": MLA | {"index_n_heads": 2, "index_head_dim": 8},
    "llama4_text": STACKED | {"intermediate_size": 16, "intermediate_size_mlp": 24},
    "gpt_oss": STACKED,
    "granitemoe": STACKED | {"head_dim": 8},
}


def tiny_model(family):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **COMMON, **FAMILIES[family])).eval()
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.2)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_rules_cover_the_family_and_its_sizes_are_known(family, tmp_path):
    model = tiny_model(family)
    model.save_pretrained(tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    shard = load_shard(checkpoint, Layout(tp=2), rank=1)
    assert all(".indexer." in name or ".linear_attn." in name for name in shard.report.replicated)
    for name, weight in checkpoint.weights.items():
        is_cut = any(
            mark in name for mark in ("_proj", ".w", "embed", "lm_head") if mark in name.removesuffix(".weight")
        )
        if len(weight.shape) == 2 and name.endswith("weight") and name not in shard.report.replicated:
            assert (
                shard.tensors[name].numel() * (2 if is_cut and "_a_proj" not in name else 1)
                == weight.shape[0] * weight.shape[1]
            ), name
            assert not is_cut or checkpoint.model.expected_shape(weight.place) == weight.shape, name


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "llama"])
def test_partial_results_of_stacked_experts_sum_to_transformers(family, tmp_path):
    model = tiny_model(family)
    model.save_pretrained(tmp_path)
    experts = [module for name, module in model.named_modules() if name.endswith(".experts")][-1]
    tokens = torch.randn(4, 32)  # token e goes to expert e
    routing = () if family == "llama4_text" else (torch.arange(4)[:, None], torch.ones(4, 1))
    expected, total = experts(tokens, *routing).detach(), torch.zeros(4, 32)
    layout = Layout(ep=2, etp=2)
    for rank in range(4):
        shard = load_shard(tmp_path, layout, rank=rank, stack_experts=True)
        module, slots = max(shard.experts.items())
        for slot, expert in enumerate(slots):
            own = {name[len(module) + 1 :]: each[slot] for name, each in shard.tensors.items() if module in name}
            gate, up = F.linear(tokens[expert], own["gate_up_proj"], own.get("gate_up_proj_bias")).chunk(2)
            inner = (up + 1) * gate * torch.sigmoid(1.702 * gate) if family == "gpt_oss" else F.silu(gate) * up
            bias = own.get("down_proj_bias") if layout.position(rank).etp == 0 else None
            total[expert] += F.linear(inner, own["down_proj"], bias)
    torch.testing.assert_close(total, expected)
