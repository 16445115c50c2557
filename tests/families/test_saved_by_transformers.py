"""Each family as transformers itself saves it: a module's shards must add up to the module."""

import pytest
import torch
import torch.nn.functional as F

from shardload import Layout, load_shard, open_checkpoint
from tests.support.models import FAMILIES, tiny_model


@pytest.mark.parametrize("family", FAMILIES)
def test_rules_cover_the_family_and_its_sizes_are_known(family, tmp_path):
    model = tiny_model(family)
    model.save_pretrained(tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    shard = load_shard(checkpoint, Layout(tp=2), rank=1)
    assert all(".indexer." in name for name in shard.report.replicated)
    for name, weight in checkpoint.weights.items():
        is_cut = any(
            mark in name for mark in ("_proj", ".w", "embed", "lm_head") if mark in name.removesuffix(".weight")
        )
        if len(weight.shape) == 2 and name.endswith("weight") and name not in shard.report.replicated:
            assert (
                shard.tensors[name].numel() * (2 if is_cut and "_a_proj" not in name else 1)
                == weight.shape[0] * weight.shape[1]
            ), name
            if is_cut and ".linear_attn." not in name:
                assert checkpoint.model_config.expected_shape(weight.role) == weight.shape, name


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
            own = {name[len(module) + 1 :]: stack[slot] for name, stack in shard.tensors.items() if module in name}
            gate, up = F.linear(tokens[expert], own["gate_up_proj"], own.get("gate_up_proj_bias")).chunk(2)
            inner = (up + 1) * gate * torch.sigmoid(1.702 * gate) if family == "gpt_oss" else F.silu(gate) * up
            bias = own.get("down_proj_bias") if layout.position(rank).etp == 0 else None
            total[expert] += F.linear(inner, own["down_proj"], bias)
    torch.testing.assert_close(total, expected)
