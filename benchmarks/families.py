"""Load a tiny model of every causal-LM family that has an expert-parallel plan, under TP=2 with EP=2.

torchrun --nproc-per-node 2 benchmarks/families.py [MODEL_TYPE ...]

Each is saved by transformers and compared, in float32, with what transformers itself loads in one process.
"""

import sys
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import shardload

SMALL = {
    **{"vocab_size": 128, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16},
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "moe_topk", "top_k_experts", "zero_expert_num"), 2),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "num_dense_layers", "n_shared_experts"), 1),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
    **{"q_lora_rank": 32, "kv_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16},
    **{"num_hidden_layers": 4, "num_layers": 2, "enable_moe_block": True, "vocab_size_per_layer_input": 128},
    **dict.fromkeys(("moe_intermediate_size", "expert_ffn_hidden_size", "ffn_hidden_size"), 32),
}
# Families whose defaults leave something open, or do not suit the settings above.
SPECIAL = {
    "zaya": {"num_experts_per_tok": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "inkling2": {"unpadded_vocab_size": 120},
    "qwen4": {f"indexer_{key}": 2 for key in ("n_heads", "compress_ratio")}
    | {"indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 8},
    "kolibri1": {"sliding_window": 8, "index_num_heads": 2},
}
MOST_PARAMETERS = 60_000_000
TOKENS = torch.arange(1, 13).view(2, 6)


def families() -> Iterator[str]:
    for family in sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        config = CONFIG_MAPPING[family]
        if any(
            getattr(section, "base_model_ep_plan", None) for section in (config, config.sub_configs.get("text_config"))
        ):
            yield family


def small_settings(config: Any, changes: dict[str, Any]) -> dict[str, Any]:
    """The settings of a default config that make it small."""
    stated = config.to_dict()
    settings = {key: 32 for key, value in stated.items() if key.endswith("intermediate_size") and value}
    settings |= {key: value for key, value in (SMALL | changes).items() if key in stated}
    settings |= {key: settings[key[4:]] for key in stated if key.startswith("swa_") and key[4:] in settings}
    if stated.get("kv_lora_rank") and "num_key_value_heads" in stated:
        settings["num_key_value_heads"] = 4
    for key in config.sub_configs:
        if (inner := getattr(config, key, None)) is not None:
            settings[key] = small_settings(inner, changes) | {"model_type": inner.model_type}
    return settings


def saved_and_reloaded(family: str, folder: str) -> Any:
    """Prefers a model that also runs. Some configs only build with their own number of layers."""
    default, problem, fallback = CONFIG_MAPPING[family](), None, None
    own_depth = {"num_hidden_layers": getattr(default.get_text_config(), "num_hidden_layers", 4)}
    for changes in ({}, {"head_dim": 32}, own_depth):
        try:
            config = CONFIG_MAPPING[family](**small_settings(default, SPECIAL.get(family.split("_")[0], {}) | changes))
            with torch.device("meta"):
                if AutoModelForCausalLM.from_config(config).num_parameters() > MOST_PARAMETERS:
                    raise ValueError("it could not be made small")
            torch.manual_seed(0)
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
            for parameter in model.parameters():
                parameter.data.add_(0.02 * torch.randn_like(parameter))
            dist.barrier()  # only the first rank writes, and the other must not read meanwhile
            model.save_pretrained(folder)
            dist.barrier()
            reloaded, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
            if info["missing_keys"] or info["unexpected_keys"]:
                raise ValueError("it does not reload what it saved")
            fallback = reloaded
            reloaded(TOKENS, use_cache=False)
            break
        except Exception as error:
            problem = problem or error
    if fallback is None:
        raise ValueError(problem)
    return fallback


def result_for(family: str, folder: str) -> str:
    try:
        expected = saved_and_reloaded(family, folder)
    except Exception as error:
        return f"not tried: found no tiny config that transformers can reload ({' '.join(str(error).split())[:160]})"
    try:
        model = shardload.from_pretrained(folder, shardload.Layout(tp=2, ep=2), device="cpu")
    except shardload.ShardloadError as error:
        return f"refused: {str(error).replace(folder, 'the checkpoint')}"
    ours = {
        name: tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        for name, tensor in model.state_dict().items()
    }
    theirs = expected.state_dict()
    if ours.keys() != theirs.keys() or not all(torch.equal(ours[name], theirs[name]) for name in ours):
        return "WRONG parameters"
    try:
        logits = expected(TOKENS, use_cache=False).logits
    except Exception:
        return "equal parameters; this tiny config does not run in transformers"
    try:
        error = (model(TOKENS, use_cache=False).logits - logits).abs().max() / logits.abs().max()
    except Exception as failure:
        return f"equal parameters; transformers' parallel code raises {type(failure).__name__}: {str(failure)[:80]}"
    return "equal parameters and logits" if error <= 1e-4 else f"WRONG logits, by {error:.1e}"


if __name__ == "__main__":
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo")
    wrong = False
    with torch.no_grad(), tempfile.TemporaryDirectory() as root:
        for name in sys.argv[1:] or families():
            # transformers saves on the first rank only, so that one's folder is used by both.
            shared = [f"{root}/{name}"]
            dist.broadcast_object_list(shared)
            result = result_for(name, shared[0])
            wrong |= "WRONG" in result
            if dist.get_rank() == 0:
                print(f"| {name} | {result} |", flush=True)
        dist.barrier()
    dist.destroy_process_group()
    sys.exit(wrong)
