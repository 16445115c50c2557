"""Teach a small model to answer sums by GRPO. A vLLM server generates for it, in any format that shardload can export.

    shardload export HuggingFaceTB/SmolLM2-135M-Instruct build/smol-w4a16 --format w4a16 --group-size 32
    VLLM_SERVER_DEV_MODE=1 vllm serve build/smol-w4a16 --host 127.0.0.1 \
        --weight-transfer-config '{"backend": "shardload"}' --logprobs-mode processed_logprobs &
    python examples/grpo.py HuggingFaceTB/SmolLM2-135M-Instruct

Only the trainer's import differs from a script for TRL alone, and the two arguments for a store.
"""

import argparse

import torch
from datasets import Dataset
from trl import GRPOConfig

from shardload.trl import GRPOTrainer

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--server", default="http://127.0.0.1:8000")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--lr", type=float, default=5e-6)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--output", default="build/grpo")
parser.add_argument("--store", help="a folder or a bucket, through which the server gets each step")
parser.add_argument("--like", help="for a store, the checkpoint that the server runs")
args = parser.parse_args()


def is_right(completions, total, **_):
    """A completion must give the sum, and end the sentence there."""
    return [float(completion.startswith(f"{right}.")) for completion, right in zip(completions, total, strict=True)]


sums = Dataset.from_list([{"prompt": f"So {a} plus {b} is ", "total": a + b} for a in range(10) for b in range(10)])
has_gpu = torch.cuda.is_available()
config = GRPOConfig(
    args.output,
    use_vllm=True,
    vllm_mode="server",
    vllm_server_base_url=args.server,
    max_steps=args.steps,
    learning_rate=args.lr,
    per_device_train_batch_size=32,
    num_generations=4,
    max_completion_length=3,
    logging_steps=1,
    seed=args.seed,
    activation_checkpointing=False,
    use_cpu=not has_gpu,
    bf16=has_gpu,
)
GRPOTrainer(args.model, is_right, config, sums, store=args.store, like=args.like).train()
