"""Fill a hand-written MoE layer, with a fused `qkv_proj` and its own stacked experts, with no copy.

python examples/custom_engine.py CKPT
"""

import sys
from collections.abc import Iterator

import torch
from torch import nn

import shardload
from shardload import Target


class Layer(nn.Module):
    def __init__(self, config: dict, experts: range) -> None:
        super().__init__()
        hidden, width = config["hidden_size"], config["moe_intermediate_size"]
        keys = config["head_dim"] * config["num_key_value_heads"]
        self.experts, self.qkv_sizes = experts, [config["head_dim"] * config["num_attention_heads"], keys, keys]
        self.qkv_proj = nn.Parameter(torch.empty(sum(self.qkv_sizes), hidden))
        self.w13 = nn.Parameter(torch.empty(len(experts), hidden, 2 * width))  # (in, out), for bmm
        self.w2 = nn.Parameter(torch.empty(len(experts), width, hidden))

    def targets(self, prefix: str) -> Iterator[Target]:
        """Yield a view for each stored weight, in the stored shape, (out, in)."""
        for name, rows in zip("qkv", self.qkv_proj.split(self.qkv_sizes), strict=True):
            yield Target(f"{prefix}.self_attn.{name}_proj.weight", None, rows)
        for slot, expert in enumerate(self.experts):
            gate, up = self.w13[slot].T.chunk(2)
            for name, view in (("gate", gate), ("up", up), ("down", self.w2[slot].T)):
                yield Target(f"{prefix}.mlp.experts.{expert}.{name}_proj.weight", None, view)

    def run_experts(self, tokens: torch.Tensor) -> torch.Tensor:
        gate, up = (tokens @ self.w13).chunk(2, dim=-1)
        return (nn.functional.silu(gate) * up) @ self.w2


checkpoint = shardload.open_checkpoint(sys.argv[1])
layer = Layer(checkpoint.config, experts=range(2, 4))
# Not strict, because this is one layer of one rank. A whole engine would pass `group` and stay strict.
report = shardload.load_into(layer.targets("model.layers.0"), checkpoint, strict=False)

stored = checkpoint.read("model.layers.0.mlp.experts.3.down_proj.weight", dtype=torch.float32)
outputs = layer.run_experts(torch.randn(5, checkpoint.config["hidden_size"]))
print(f"Filled {len(report.loaded)} weights; w2 equals the stored one: {torch.equal(layer.w2[1].T, stored)}")
print(f"The experts' outputs are {tuple(outputs.shape)}")
