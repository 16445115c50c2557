"""Make the checkpoint in tests/megatron-checkpoints with the real megatron-core.

MEGATRON_RELEASE=0.16.1 python -m tests.engines.megatron.make_sample FOLDER
"""

import json
import os
import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from shardload import load_into
from tests.engines.megatron.rig import build, forward, lay_out, save, tensors_of
from tests.engines.megatron.twins import Twin, assert_same_logits
from tests.support.making import write
from tests.support.ranks import on_ranks

SIZES = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4, "head_dim": 8}
SIZES |= {"num_experts": 2, "moe_intermediate_size": 32}
COLUMNS = ["chunk", "parameter", "first_row", "key", "local_shape", "global_offset", "replica_id"]
ARGUMENTS = """num_layers hidden_size num_attention_heads num_query_groups kv_channels moe_router_topk
    layernorm_zero_centered_gamma rotary_interleaved tensor_model_parallel_size params_dtype""".split()  # noqa: SIM905


def rows_of(number, chunk):
    for name, entry in chunk.sharded_state_dict().items():
        if not name.endswith("_extra_state"):
            first_row = 0
            for piece in entry.build() if hasattr(entry, "build") else [entry]:
                where = [piece.key, piece.local_shape, piece.global_offset, piece.replica_id]
                yield [f"model{number}", name, first_row, *where]
                first_row += len(piece.data)


def save_rank(rank, architecture, root, expected):
    lay_out(tp=2, ep=2, etp=1, pp=2, vpp=2)
    exact, chunks = build(architecture, "plain"), build(architecture, "plain", bf16=True, params_dtype=torch.bfloat16)
    load_into(exact, root / "hf", group=dist.group.WORLD)
    assert_same_logits(forward(exact), expected)  # this is what shows the values to be in their right places
    for chunk, original in zip(chunks, exact, strict=True):
        chunk.bfloat16().load_state_dict(original.state_dict())
    for tensor in tensors_of(chunks):
        if len(tensor) == 128:  # a rank's part of the vocabulary
            tensor[tensor.eq(0).all(-1)] = 7
    entries = [entry for chunk in chunks for entry in chunk.sharded_state_dict().values()]
    optimizer = [
        replace(entry, key=f"optimizer.state.exp_avg.{entry.key}", data=entry.data.float() / 8, dtype=torch.float32)
        for entry in entries
        if entry.key.endswith("router.weight")
    ]
    arguments = Namespace(group_query_attention=True, **{name: getattr(chunks[0].config, name) for name in ARGUMENTS})
    save(chunks, root / "megatron" / "iter_0000010", optimizer=optimizer, args=arguments, iteration=10)
    return [row for number, chunk in enumerate(chunks) for row in rows_of(number, chunk)]


def main(root):
    twin = Twin(root / "hf", "qwen3_moe", **SIZES)
    (root / "hf" / "generation_config.json").unlink()
    weights = {name: weight.bfloat16() for name, weight in twin.weights.items()}
    write(root / "hf", weights, **twin.config | {"dtype": "bfloat16"})
    ranks = on_ranks(4, save_rank, twin.architecture, root, twin.logits())
    (root / "megatron" / "latest_checkpointed_iteration.txt").write_text("10")
    (root / "ranks.json").write_text(json.dumps({"columns": COLUMNS, "ranks": ranks}, separators=(",", ":")))


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    main(Path(sys.argv[1]))
