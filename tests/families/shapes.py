"""Small checkpoints that are made from the shapes of their weights."""

import torch

from shardload import (
    Layout,
    load_shard,
    open_checkpoint,
)
from tests.support.making import named, write

SIZES = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
CONFIG = SIZES | {"model_type": "llama", "vocab_size": 16, "intermediate_size": 96, "dtype": "bfloat16"}
LAYER, ATTN = "model.layers.1", "model.layers.1.self_attn"
TP, EP, KEEP_FUSED = Layout(tp=2), Layout(ep=2), Layout(tp=2, cut_all=False)


def attention(heads=4, kv_heads=2, size=32, prefix=ATTN):
    rows = {"q_proj.weight": heads * size, "k_proj.weight": kv_heads * size, "v_proj.weight": kv_heads * size}
    return named(prefix, {name: (count, 128) for name, count in rows.items()} | {"o_proj.weight": (128, heads * size)})


def mlp(prefix, width=96, names=("gate_proj", "up_proj", "down_proj")):
    return {f"{prefix}.{name}.weight": (128, width) if name == names[-1] else (width, 128) for name in names}


def experts(prefix, width=48, names=("gate_proj", "up_proj", "down_proj")):
    return {name: shape for expert in range(4) for name, shape in mlp(f"{prefix}.{expert}", width, names).items()}


DENSE = {"model.embed_tokens.weight": (16, 128), "model.norm.weight": (128,), "lm_head.weight": (16, 128)}
for layer in ("model.layers.0", LAYER):
    DENSE |= attention(prefix=f"{layer}.self_attn") | mlp(f"{layer}.mlp") | {f"{layer}.input_layernorm.weight": (128,)}


def without(shapes, part):
    return {name: shape for name, shape in shapes.items() if part not in name}


def made(folder, shapes, float32=(), base=CONFIG, allow="incomplete_model", **config):
    """Most cases have only the weights that they are about."""
    generator = torch.Generator().manual_seed(0)
    tensors = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    tensors = {name: tensor if name in float32 else tensor.bfloat16() for name, tensor in tensors.items()}
    return open_checkpoint(write(folder, tensors, **base | config), allow=allow)


def assert_halved(checkpoint, layout, name, axis=0):
    for rank, half in enumerate(checkpoint.read(name).chunk(2, axis)):
        assert torch.equal(load_shard(checkpoint, layout, rank=rank).tensors[name], half), name


def stacks(prefix, *names):
    return {
        f"{prefix}.{name}": (4, 128, 48) if name == names[-1] else (4, 96 // (len(names) - 1), 128) for name in names
    }


DBRX = {f"transformer.blocks.0.ffn.experts.mlp.{name}": (4 * 48, 128) for name in ("w1", "v1", "w2")}
STACKED = {
    "step3p5": stacks(f"{LAYER}.moe", "gate_proj.weight", "up_proj.weight", "down_proj.weight"),
    "new": stacks(f"{LAYER}.mlp.experts", "gate_up_proj.weight", "down_proj.weight"),
    "gpt_oss": stacks("block.1.mlp", "mlp1_weight", "mlp2_weight"),
    "dbrx": DBRX,
}
