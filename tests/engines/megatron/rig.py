"""Building and running the real megatron-core on a CPU, from a transformers config."""

import logging
import math

from tests.engines.megatron.cpu_shim import HAS_TRITON, RELEASE  # isort: skip (it makes Megatron importable)
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.activations import squared_relu
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_decoder_block_spec,
    get_gpt_decoder_layer_specs,
    get_gpt_mtp_block_spec,
)
from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from torch.nn.functional import silu

from tests.engines.megatron.twins import TOKENS, epsilon_of

IS_OLDER = RELEASE == "0.16.1"
if HAS_TRITON and not IS_OLDER:  # otherwise only the plain modules can be built
    import tests.engines.megatron.stand_ins  # isort: skip  # noqa: F401
    from megatron.core.models.gpt.experimental_attention_variant_module_specs import (
        get_transformer_block_with_experimental_attention_variant_spec as get_delta_net_block_spec,
    )
    from megatron.core.models.hybrid.hybrid_model import HybridModel

logging.getLogger("megatron").setLevel(logging.ERROR)
_QK_NORMS = ("qwen3", "qwen3_moe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "deepseek_v3")
_MAMBA_SYMBOLS = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}


def lay_out(tp=1, ep=1, etp=None, pp=1, vpp=None):
    """Make Megatron's process groups. Models are then built for them."""
    parallel_state.initialize_model_parallel(
        tp, pp, vpp, expert_model_parallel_size=ep, expert_tensor_parallel_size=etp, create_gloo_process_groups=False
    )


def build(config, spec="fused", mtp=False, pattern=None, **changes):
    """Return this rank's chunks of the model that a transformers config describes. Every weight is NaN.

    `spec` is "plain" for Megatron's own modules, "fused" for Transformer Engine's spec, or "hybrid" for a HybridModel.
    A HybridModel's `pattern` may be given, to cut its stages by hand. `changes` are for Megatron's config.
    """
    settings = _common(config) | _layout() | _attention(config) | _experts(config) | _particular(config)
    settings |= {"transformer_impl": "local" if spec == "plain" else "transformer_engine"}
    settings |= {"moe_grouped_gemm": spec != "plain", "mtp_num_layers": 1 if mtp else None}
    if spec == "hybrid":
        pattern = pattern or _hybrid_pattern(config, settings, mtp)
        settings |= {"num_layers": len(pattern.partition("/")[0].replace("|", "")), "moe_layer_freq": 1}
        settings |= {"experimental_attention_variant": None, "linear_attention_freq": None}
        if "window_size" in settings:  # it now counts the MLPs too
            settings["window_attn_skip_freq"] = [flag for flag in settings["window_attn_skip_freq"] for _ in range(2)]
    kind = MLATransformerConfig if settings.get("multi_latent_attention") else TransformerConfig
    megatron_config = kind(**settings | changes)
    if config.model_type == "gpt_oss":
        vars(megatron_config).update(_yarn(config.rope_parameters))
    count = megatron_config.virtual_pipeline_model_parallel_size
    chunks = [_chunk(config, megatron_config, pattern, stage) for stage in (range(count) if count else [None])]
    for tensor in tensors_of(chunks):
        tensor.fill_(torch.nan)
    return chunks


def tensors_of(chunks):
    states = [chunk.state_dict() for chunk in chunks]
    return [value for state in states for value in state.values() if torch.is_tensor(value) and value.numel()]


def _chunk(config, megatron_config, pattern, stage):
    rope = getattr(config, "rope_parameters", None) or {"rope_type": "none", "rope_theta": 0}
    multiple = 128 * megatron_config.tensor_model_parallel_size
    options = {
        "vocab_size": math.ceil(config.vocab_size / multiple) * multiple,
        "max_sequence_length": TOKENS.shape[1],
        "pre_process": parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
        "post_process": parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
        "share_embeddings_and_output_weights": config.tie_word_embeddings,
        "position_embedding_type": rope["rope_type"].replace("default", "rope"),
        "rotary_base": rope["rope_theta"],
        "rotary_percent": rope.get("partial_rotary_factor", 1.0),
        "vp_stage": stage,
    }
    if pattern:
        return HybridModel(megatron_config, hybrid_layer_pattern=pattern, **options).eval()
    is_fused = megatron_config.transformer_impl != "local"
    if megatron_config.experimental_attention_variant:
        block = get_delta_net_block_spec(megatron_config, vp_stage=stage)
    else:
        block = get_gpt_decoder_block_spec(megatron_config, is_fused, normalization="RMSNorm", vp_stage=stage)
    if megatron_config.mtp_num_layers:
        # A stage may have no other layer, from which to take the prediction layer's spec.
        like = block if block.layer_specs else get_gpt_decoder_layer_specs(megatron_config, is_fused)[-1]
        options["mtp_block_spec"] = get_gpt_mtp_block_spec(megatron_config, like, is_fused, vp_stage=stage)
    return GPTModel(megatron_config, block, **options).eval()


def _common(config):
    return {
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": getattr(config, "intermediate_size", None),
        "normalization": "RMSNorm",
        "layernorm_epsilon": epsilon_of(config),
        "gated_linear_unit": True,
        "activation_func": silu,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "use_cpu_initialization": True,
        "perform_initialization": False,
    }


def _layout():
    return {
        "tensor_model_parallel_size": parallel_state.get_tensor_model_parallel_world_size(),
        "expert_model_parallel_size": parallel_state.get_expert_model_parallel_world_size(),
        "expert_tensor_parallel_size": parallel_state.get_expert_tensor_parallel_world_size(),
        "pipeline_model_parallel_size": parallel_state.get_pipeline_model_parallel_world_size(),
        "virtual_pipeline_model_parallel_size": parallel_state.get_virtual_pipeline_model_parallel_world_size(),
        "pipeline_dtype": torch.float32,
    }


def _attention(config):
    settings = {
        "num_attention_heads": config.num_attention_heads,
        "qk_layernorm": config.model_type in _QK_NORMS or getattr(config, "use_qk_norm", False),
    }
    if config.model_type != "deepseek_v3":
        return settings | {
            "num_query_groups": config.num_key_value_heads,
            "kv_channels": config.head_dim,
            "add_qkv_bias": getattr(config, "attention_bias", config.model_type.startswith("qwen2")),
        }
    return settings | {
        "multi_latent_attention": True,
        "q_lora_rank": config.q_lora_rank,
        "kv_lora_rank": config.kv_lora_rank,
        "qk_head_dim": config.qk_nope_head_dim,
        "qk_pos_emb_head_dim": config.qk_rope_head_dim,
        "v_head_dim": config.v_head_dim,
        "rope_type": "rope",
        "rotary_scaling_factor": 1.0,
        "rotary_base": config.rope_parameters["rope_theta"],
    }


def _experts(config):
    count = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None)
    if not count:
        return {}
    width = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
    settings = {
        "num_moe_experts": count,
        "moe_ffn_hidden_size": width,
        "moe_router_topk": config.num_experts_per_tok,
        "moe_router_pre_softmax": not getattr(config, "norm_topk_prob", True),
        "moe_router_load_balancing_type": "none",
        "moe_token_dispatcher_type": "alltoall",
    }
    if hasattr(config, "shared_expert_intermediate_size"):
        settings["moe_shared_expert_intermediate_size"] = config.shared_expert_intermediate_size
        settings["moe_shared_expert_gate"] = True
    if hasattr(config, "routed_scaling_factor"):
        settings["moe_shared_expert_intermediate_size"] = getattr(config, "moe_shared_expert_intermediate_size", width)
        settings["moe_router_topk_scaling_factor"] = config.routed_scaling_factor
        settings |= {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
    if hasattr(config, "first_k_dense_replace"):
        layers = range(config.num_hidden_layers)
        settings["moe_layer_freq"] = [int(layer >= config.first_k_dense_replace) for layer in layers]
    return settings


def _particular(config):
    if config.model_type == "gpt_oss":
        return {
            "add_bias_linear": True,
            "activation_func": quick_gelu,
            "activation_func_clamp_value": 7.0,
            "glu_linear_offset": 1.0,
            "softmax_type": "learnable",
            "window_size": (config.sliding_window - 1, 0),
            "window_attn_skip_freq": [int(kind == "sliding_attention") for kind in config.layer_types],
        }
    if config.model_type == "nemotron_h":
        return {
            "gated_linear_unit": False,
            "activation_func": squared_relu,
            "mamba_num_heads": config.mamba_num_heads,
            "mamba_head_dim": config.mamba_head_dim,
            "mamba_state_dim": config.ssm_state_size,
            "mamba_num_groups": config.n_groups,
            "moe_latent_size": config.moe_latent_size,
            "use_mamba_mem_eff_path": False,
        }
    if hasattr(config, "linear_key_head_dim"):
        sizes = ("conv_kernel_dim", "key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")
        return {f"linear_{size}": getattr(config, f"linear_{size}") for size in sizes} | {
            "layernorm_zero_centered_gamma": True,
            "attention_output_gate": True,
            "experimental_attention_variant": "gated_delta_net",
            "linear_attention_freq": [int(kind == "linear_attention") for kind in config.layer_types],
            "gdn_kernel_backend": "torch",
            "deterministic_mode": True,
        }
    return {}


def _yarn(rope):
    return {
        "yarn_rotary_scaling_factor": rope["factor"],
        "yarn_original_max_position_embeddings": rope["original_max_position_embeddings"],
        "yarn_beta_fast": rope["beta_fast"],
        "yarn_beta_slow": rope["beta_slow"],
        "yarn_correction_range_round_to_int": rope["truncate"],
        "yarn_mscale": 1.0,
        "yarn_mscale_all_dim": 0.0,
    }


def _hybrid_pattern(config, settings, mtp):
    if config.model_type == "nemotron_h":
        return "".join(_MAMBA_SYMBOLS[kind] for kind in config.layers_block_type) + "/*E" * mtp
    depth, attention = config.num_hidden_layers, "+" if settings.get("multi_latent_attention") else "*"
    are_linear = settings.get("linear_attention_freq", [0] * depth)
    are_sparse = settings.get("moe_layer_freq", ["num_moe_experts" in settings] * depth)
    layers = [
        ("G" if is_linear else attention) + ("E" if is_sparse else "-")
        for is_linear, is_sparse in zip(are_linear, are_sparse, strict=True)
    ]
    return "".join(layers) + f"/{layers[-1]}" * mtp


@torch.no_grad()
def forward(chunks):
    """Return the logits for TOKENS on every rank, with the padding's. Those of a prediction layer follow them."""
    batch, length = TOKENS.shape
    positions = torch.arange(length).expand(batch, length)
    mask = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    stages, output = parallel_state.get_pipeline_model_parallel_group(), [None]
    for chunk in chunks:
        for stage in dist.get_process_group_ranks(stages):
            if stage == dist.get_rank():
                chunk.set_input_tensor(output[0])
                output = [_run(chunk, positions, mask)]
            dist.broadcast_object_list(output, stage, stages)
    return output[0]


def _run(chunk, positions, mask):
    if not chunk.post_process:
        return chunk(TOKENS, positions, mask)
    if not chunk.mtp_process:
        return gather_from_tensor_model_parallel_region(chunk(TOKENS, positions, mask))
    outputs = []
    with chunk.mtp.register_forward_hook(lambda module, args, hidden: outputs.append(hidden)):
        chunk(TOKENS, positions, mask, labels=TOKENS)
    tied = chunk.shared_embedding_or_output_weight() if chunk.share_embeddings_and_output_weights else None
    logits, _ = chunk.output_layer(outputs[0], tied, runtime_gather_output=True)
    return logits.transpose(0, 1)


def save(chunks, folder, metadata=None, **common):
    """Write a `torch_dist` folder by Megatron's own `save`, and return it."""
    folder.mkdir(parents=True, exist_ok=True)
    models = {f"model{number}": chunk.sharded_state_dict(metadata=metadata) for number, chunk in enumerate(chunks)}
    dist_checkpointing.save(models | common, str(folder))
    return folder
