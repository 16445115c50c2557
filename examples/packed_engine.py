"""Fill an engine's preallocated, fused, packed parameters straight from the files, with no second copy.

python examples/packed_engine.py CKPT
"""

import sys
from collections.abc import Iterator

import torch
from torch import nn

import shardload
from shardload import Target


class PackedExperts(nn.Module):
    """Holds experts as serving engines do: gate and up are one tensor, `w13`, and each part has its own stack."""

    def __init__(self, config: dict, experts: range) -> None:
        super().__init__()
        scheme = config["quantization_config"]["config_groups"]["group_0"]["weights"]
        hidden, width, self.experts = config["hidden_size"], config["moe_intermediate_size"], experts
        for name, (rows, columns) in {"w13": (2 * width, hidden), "w2": (hidden, width)}.items():
            words, groups = columns * scheme["num_bits"] // 32, columns // scheme["group_size"]
            self.register_buffer(f"{name}_packed", torch.empty(len(experts), rows, words, dtype=torch.int32))
            self.register_buffer(f"{name}_scale", torch.empty(len(experts), rows, groups, dtype=torch.bfloat16))

    def targets(self, prefix: str) -> Iterator[Target]:
        for slot, expert in enumerate(self.experts):
            codes = (*self.w13_packed[slot].chunk(2), self.w2_packed[slot])
            scales = (*self.w13_scale[slot].chunk(2), self.w2_scale[slot])
            for name, packed, scale in zip(("gate", "up", "down"), codes, scales, strict=True):
                parts = {"weight_packed": packed, "weight_scale": scale}
                yield Target(f"{prefix}.{expert}.{name}_proj.weight", None, parts)


checkpoint, prefix = shardload.open_checkpoint(sys.argv[1]), "model.layers.0.mlp.experts"
experts = PackedExperts(checkpoint.config, range(2, 4))
# Not strict, because this is one module of one rank.
report = shardload.load_into(experts.targets(prefix), checkpoint, strict=False)

((_, stored),) = checkpoint.stream(f"{prefix}.3.up_proj.weight_packed")
print(f"Read {report.bytes_read} bytes into {sum(buffer.nbytes for buffer in experts.buffers())}")
print(f"The second half of w13 is the stored up_proj: {torch.equal(experts.w13_packed[1].chunk(2)[1], stored)}")
