"""Each kind of cut, against transformers: what the ranks' shares of a block put out must add up to the block's output.

A rank's share is run as the whole block, with zeros wherever the rank holds nothing. A weight that is cut at other
points than its partners then meets those zeros, and the sum is wrong.
"""

import inspect
import re

import pytest
import torch
from safetensors.torch import load_file

from shardload import Layout, load_shard
from tests.support.models import COMMON, TOKENS, error_of

GQA = {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 24}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
GROUPED = ROUTED | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
DELTA = GQA | HYBRID | ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 16}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 8, "linear_key_head_dim": 4, "linear_value_head_dim": 6}
MLA = {"num_key_value_heads": 4, "kv_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 6}
KDA = MLA | HYBRID | {"linear_num_heads": 8, "linear_head_dim": 4, "intermediate_size": 24, "moe_intermediate_size": 16}
KDA |= {"num_experts": 4, "num_experts_per_token": 2, "num_expert_group": 1, "topk_group": 1}
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 6, "mamba_chunk_size": 4}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"]}
SWA = {"layer_types": ["hybrid_sliding", "hybrid"], "swa_num_attention_heads": 8, "swa_num_key_value_heads": 4}
SWA |= GQA | ROUTED | {"swa_head_dim": 8, "n_routed_experts": 4}
CASES = {
    # Fused QKV, in each of its orders.
    "phi3": {"num_key_value_heads": 2, "intermediate_size": 24},
    "gpt_neox": {"intermediate_size": 24},
    "bloom": {},
    "falcon with 7 heads": {"num_attention_heads": 7, "hidden_size": 56},
    "falcon in groups": {"new_decoder_architecture": True, "num_kv_heads": 2, "num_attention_heads": 8},
    "falcon by head": {"multi_query": False},
    "gpt_bigcode": {},
    "gpt_bigcode by head": {"multi_query": False},
    "mpt": {},
    "persimmon": {"intermediate_size": 24},
    "sarvam_moe": GQA | GROUPED,
    "gpt2": {"n_inner": 22},
    "gptj": {"rotary_dim": 4},
    "exaone": GQA,
    # Linear attention, convolutions and Mamba.
    "qwen3_next": DELTA,
    "qwen3_5_moe_text": DELTA,
    "lara_mini": DELTA,
    "olmo_hybrid": {key: size for key, size in DELTA.items() if "expert" not in key}
    | {"linear_num_key_heads": 8, "linear_key_head_dim": 6},
    "kimi_linear": KDA,
    "bailing_hybrid": KDA | {"mlp_layer_types": ["dense", "sparse"]},
    "minimax": GQA | HYBRID | {"num_local_experts": 4, "block_size": 4},
    "lfm2": {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"], "intermediate_size": 24},
    "jamba": GQA | {"num_experts": 4, "mamba_d_state": 4, "use_mamba_kernels": False},
    "bamba": GQA | MAMBA2 | {"mamba_n_groups": 2},
    "nemotron_h": GQA
    | GROUPED
    | {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"], "num_hidden_layers": 4}
    | {"mamba_num_heads": 8, "mamba_head_dim": 4, "n_groups": 4, "ssm_state_size": 6, "chunk_size": 4}
    | {"moe_shared_expert_intermediate_size": 16},
    # Gates, sinks and norms beside the heads, and heads that differ by layer.
    "afmoe": GQA | ROUTED | {"num_experts": 4},
    "beam": GQA | GROUPED | {"num_experts": 4},
    "bitnet": GQA,
    "laguna": GQA | ROUTED | {"num_experts": 4, "num_attention_heads_per_layer": [4, 8]},
    "mimo_v2_flash": GQA | GROUPED | SLIDING | {"head_dim": 24, "v_head_dim": 6},
    "gemma4_text": GQA
    | SLIDING
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 16}
    | {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 4},
    "inkling_text": SWA,
    "inkling2_text": SWA | {"unpadded_vocab_size": 64},
    # Native names, and experts under other names.
    "deepseek_v4": ROUTED
    | {"n_routed_experts": 4, "head_dim": 16, "q_lora_rank": 8, "o_groups": 2, "o_lora_rank": 8, "index_n_heads": 2},
    "dbrx": {"d_model": 32, "attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0}}
    | {"ffn_config": {"hidden_size": 32, "ffn_hidden_size": 12, "moe_num_experts": 4, "moe_top_k": 2}},
    "aria_text": GQA | {"moe_num_experts": 4},
    "ergo": ROUTED | {"num_key_value_heads": 2, "num_experts": 4, "first_dense_intermediate_size": 24},
    "longcat_flash": MLA
    | {"num_layers": 1, "q_lora_rank": 12, "head_dim": 4, "ffn_hidden_size": 24, "expert_ffn_hidden_size": 16}
    | {"n_routed_experts": 4, "zero_expert_num": 0, "moe_topk": 2},
}
QUICK = tuple("phi3 gpt_neox falcon gpt2 qwen3 kimi jamba nemotron_h laguna gemma4 deepseek_v4 dbrx".split())  # noqa: SIM905
"""One family for each kind of cut."""
BLOCKS = re.compile(
    r".*\.\d+\.((norm_attn_norm\.)?attn|(self_attn|mlps)(\.\d)?|(self_)?attention|linear_attn|mamba|mixer|conv"
    r"|mlp|ffn|feed_forward|mamba\.x_proj)"
)
WIDE_NORMS = re.compile(r"sub_norm|(mamba|mixer|self_attn|experts)\.norm$|expert_norm|olmo.*[qk]_norm")


def built(case):
    import transformers

    family = case.split()[0]
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **COMMON | CASES[case])
    )
    for name, parameter in model.named_parameters():
        # The bias of a block's output is whole on every rank, and is added once.
        is_added_once = name.endswith("bias") and parameter.shape == (model.config.hidden_size,)
        parameter.data.zero_() if is_added_once else parameter.data.normal_(0, 0.2)
    return model


def reloaded(model, tensors):
    """A norm across heads needs a sum over the ranks. A huge epsilon leaves it only its weights."""
    model = type(model).from_pretrained(
        None, config=model.config, state_dict=tensors, attn_implementation="eager", experts_implementation="eager"
    )
    for name, module in model.named_modules():
        if WIDE_NORMS.search(f"{model.config.model_type} {name}"):
            vars(module).update({key: 1e10 for key in ("variance_epsilon", "eps") if key in vars(module)})
    return model


def spread(shard, stored):
    """The checkpoint with zeros wherever the rank holds nothing."""
    tensors = {name: torch.zeros_like(tensor) for name, tensor in stored.items()}
    for name, region in shard.regions.items():
        indices = [torch.tensor([index for run in runs for index in run]) for runs in region]
        assert all(index.diff().gt(0).all() for index in indices), f"{name} is not in its stored order"
        tensors[name][torch.meshgrid(*indices, indexing="ij") if indices else ()] = shard.tensors[name]
    return tensors


def first(output):
    return output[0] if isinstance(output, tuple) else output


@torch.no_grad()
@pytest.mark.parametrize(
    "case", [case if case.startswith(QUICK) else pytest.param(case, marks=pytest.mark.slow) for case in CASES]
)
def test_the_ranks_outputs_add_up(case, tmp_path):
    original, calls = built(case), {}
    original.save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    model = reloaded(original, dict(stored))

    def recorder(name):
        return lambda module, args, options, output: calls.update({name: (args, options, first(output).clone())})

    for name, module in model.named_modules():
        if BLOCKS.fullmatch(name):
            if "residual" in inspect.signature(module.forward).parameters:
                module.register_forward_pre_hook(lambda module, args: (args[0], torch.zeros_like(args[1])))
            module.register_forward_hook(recorder(name), with_kwargs=True)
    model(TOKENS, use_cache=False)
    assert len(calls) >= 2

    totals = dict.fromkeys(calls, 0)

    def reducer(name):
        def reduce(module, args, output):
            totals[name] += output
            return calls[name][2]

        return reduce

    for rank in range(4):
        shard = load_shard(tmp_path, Layout(tp=4, ep=2), rank=rank)
        own = reloaded(original, spread(shard, stored))
        reduced_again = [name for name in calls if name.endswith("x_proj")]  # Mamba reduces once more, in its middle
        for name in reduced_again:
            own.get_submodule(name).register_forward_hook(reducer(name))
        for name, (args, options, _) in calls.items():
            if not name.endswith("x_proj"):
                totals[name] += first(own.get_submodule(name)(*args, **options))
    for name, (*_, expected) in calls.items():
        assert error_of(totals[name], expected) <= 1e-4, name
