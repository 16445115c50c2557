"""Plan every causal-LM family of the installed transformers at its default size, from headers alone.

python benchmarks/sweep.py [MODEL_TYPE ...]

Each is planned at tp=4, and at ep=4 if it has experts, under the names that transformers saves and
under those that it has in memory. The figure is what the fullest rank holds, over a quarter of the model.
"""

import json
import math
import re
import struct
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import shardload
from shardload.checkpoint.completeness import check_complete
from shardload.checkpoint.sizes import check_sizes

FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
TARGET = 1.1
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_compress_ratio": 4}
# The defaults of these configs leave something open, without which transformers cannot build the model.
OPEN = {
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 4}},
    "dots1": {"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 64},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": _INDEXER | {"indexer_budget": 2048}},
    "qwen4_exp_text": _INDEXER | {"indexer_budget": 2048},
    "reformer": {"is_decoder": True},
}


class Result(NamedTuple):
    has_experts: bool
    ratio: float | None
    """None if the layout does not suit the model's heads."""
    note: str
    """What stays whole, or why the layout is refused."""


def on_meta(family: str, **changes: Any) -> Any:
    with torch.device("meta"):
        config = CONFIG_MAPPING[family](**OPEN.get(family, {}) | changes)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def namings(model: Any) -> list[dict[str, torch.Tensor]]:
    """Return the tensors as saved and as in memory. Only those that transformers keeps in float32 are float32."""
    kept = re.compile("|".join(model._keep_in_fp32_modules_strict or ["^$"]))
    tensors = {
        name: tensor.to(torch.float32 if kept.search(name) else torch.bfloat16)
        for name, tensor in model.state_dict().items()
        if name not in model.all_tied_weights_keys
    }
    saved = revert_weight_conversion(model, dict(tensors))
    return [saved] if saved.keys() == tensors.keys() else [saved, tensors]


def write_headers(folder: Path, tensors: dict[str, torch.Tensor], config: dict[str, Any]) -> Path:
    """Write a checkpoint whose values are a hole in the file."""
    header, end = {}, 0
    for name, tensor in sorted(tensors.items(), key=lambda pair: -pair[1].itemsize):
        start, end = end, end + tensor.nbytes
        dtype = "F32" if tensor.dtype == torch.float32 else "BF16"
        header[name] = {"dtype": dtype, "shape": tuple(tensor.shape), "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def planned(folder: Path, tensors: dict[str, torch.Tensor]) -> Result:
    """Raise if the checkpoint or its config is blamed, or if a float32 weight would be rounded."""
    checkpoint = shardload.open_checkpoint(folder)
    for check in (check_sizes, check_complete):
        check(checkpoint.weights.values(), checkpoint.model_config)
    has_experts = any("expert" in name for name in tensors) or bool(checkpoint.expert_counts)
    try:
        # The first rank is the fullest, since the first ranks take what does not divide.
        plan = shardload.plan_shard(checkpoint, shardload.Layout(tp=4, ep=4 if has_experts else 1), 0)
    except shardload.LayoutError as error:
        if not str(error).startswith("tp=4 does not suit"):
            raise
        return Result(has_experts, None, str(error).partition(":")[0])
    if rounded := [name for name, info in plan.tensors.items() if info.dtype != tensors[name].dtype]:
        raise ValueError(f"{rounded[0]} would be rounded")
    total, whole = sum(tensor.nbytes for tensor in tensors.values()), Counter[str]()
    for name, info in plan.tensors.items():
        if info.shape == tensors[name].shape and checkpoint.weights[name].role.expert is None:
            whole[re.sub(r"\.\d+\.", ".*.", name).removesuffix(".weight")] += info.nbytes
    largest = (name for name, nbytes in whole.most_common(3) if nbytes > total / 400)
    return Result(has_experts, 4 * plan.bytes_resident / total, ", ".join(largest))


def sweep(model: Any) -> Result:
    """Return the worse result of a model's namings."""
    config, results = json.loads(model.config.to_json_string()), []
    for tensors in namings(model):
        with tempfile.TemporaryDirectory() as folder:
            results.append(planned(write_headers(Path(folder), tensors, config), tensors))
    return max(results, key=lambda result: result.ratio or math.inf)


if __name__ == "__main__":
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    for name in sys.argv[1:] or FAMILIES:
        try:
            built = on_meta(name)
        except Exception as error:
            print(f"| {name} | | | transformers cannot build it: {type(error).__name__} |", flush=True)
            continue
        result = sweep(built)
        figure = "" if result.ratio is None else f"{result.ratio:.3f}"
        print(f"| {name} | {'MoE' * result.has_experts} | {figure} | {result.note} |", flush=True)
