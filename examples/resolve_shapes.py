"""Recover true shapes for a state dict that another loader has sharded, then decode the local experts.

python examples/make_tiny_moe.py tiny
torchrun --nproc-per-node 2 examples/resolve_shapes.py tiny
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationScheme
from safetensors.torch import load_file

import shardload


def shard_like_other_loaders(folder: Path, rank: int, ranks: int) -> dict[str, torch.Tensor]:
    """Cut each expert tensor by rows. `weight_shape` is taken for a weight, and ends up on rank 0 alone."""
    return {
        name: (tensor if rank == 0 else tensor[:0]) if name.endswith("shape") else tensor.tensor_split(ranks)[rank]
        for name, tensor in load_file(folder / "model.safetensors").items()
        if ".experts." in name
    }


folder = Path(sys.argv[1])
config = json.loads((folder / "config.json").read_text())
scheme = QuantizationScheme(**config["quantization_config"]["config_groups"]["group_0"])
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
state = shard_like_other_loaders(folder, rank, ranks)

shapes = shardload.resolve_shapes(state, config, group=dist.group.WORLD)

decoded = {}
for name, (_, inputs) in shapes.items():
    packed, scale = state[f"{name}_packed"], state[f"{name}_scale"]
    # The rows are this rank's share. The width is the whole weight's, which the words do not tell.
    local_shape = torch.tensor([len(packed), inputs])
    parts = {"weight_packed": packed, "weight_scale": scale, "weight_shape": local_shape}
    decoded[name] = PackedQuantizationCompressor.decompress(parts, scheme)["weight"]

name = "model.layers.0.mlp.experts.0.down_proj.weight"
print(
    f"rank {rank}: held weight_shape {state[f'{name}_shape'].tolist()} and {tuple(state[f'{name}_packed'].shape)} "
    f"words; whole {shapes[name]}, local {tuple(decoded[name].shape)}; decoded {len(decoded)} weights\n",
    end="",  # one write, so that the ranks' lines do not mix
)
dist.destroy_process_group()
