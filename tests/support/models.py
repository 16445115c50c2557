"""transformers models to compare with: tiny ones of each family, and dense twins of quantized checkpoints."""

import json
import re

import torch

from shardload import open_checkpoint
from shardload.verify.oracle import Oracle
from shardload.versions import has_version
from tests.support.checking import stacked_by_hand
from tests.support.making import write

TOKENS = torch.randint(1, 60, (2, 11), generator=torch.Generator().manual_seed(0))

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


def can_build(reference):
    """Older versions of transformers reject the layer types in the GlmMoeDsa checkpoint's config."""
    return "glm_moe_dsa" not in reference or has_version("transformers", "5.18")


def tiny_model(family, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **COMMON | FAMILIES.get(family, GQA) | changes)
    ).eval()
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.2)
    return model


def dense_model(source, folder):
    """transformers' own load of the float32 weights that the independent decoders give."""
    import transformers

    checkpoint, oracle = open_checkpoint(source), Oracle(str(source))
    names = [name for name in checkpoint.weights if not name.endswith("_scale")]
    weights = {name: oracle.decode(name, checkpoint.weights[name].shape, torch.float32)[0] for name in names}
    config = json.loads((source / "config.json").read_text())
    config.pop("quantization_config", None)
    if config["model_type"].startswith(("llama4", "qwen3_vl_moe", "granitemoe")):
        # transformers does not know llm-compressor's per-expert names for these.
        for module in {match[1] for name in names if (match := re.match(r"(.*\.experts)\.\d", name))}:
            stacks = stacked_by_hand(weights, module)
            weights = {name: weight for name, weight in weights.items() if not name.startswith(module)}
            weights |= {name: stack.mT if "llama4" in config["model_type"] else stack for name, stack in stacks.items()}
    model_class = getattr(transformers, config["architectures"][0])
    model, info = model_class.from_pretrained(
        write(folder, weights, **config), dtype=torch.float32, output_loading_info=True, experts_implementation="eager"
    )
    assert not info["missing_keys"]
    assert not info["unexpected_keys"]
    return model


def error_of(actual, expected):
    """The largest difference, over the largest value."""
    return float((actual - expected).abs().max() / expected.abs().max())


def wide_moe():
    """A bf16 MoE of 30 MB. Eight ranks cut it on whole groups, and its weights dwarf its headers."""
    sizes = {"vocab_size": 2048, "hidden_size": 512, "moe_intermediate_size": 512, "num_experts": 8}
    return tiny_model("qwen3_moe", **sizes, num_attention_heads=8, num_key_value_heads=4, head_dim=64).bfloat16()
