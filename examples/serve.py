"""Generate with tensor and expert parallelism over all ranks.

torchrun --nproc-per-node 2 examples/serve.py CKPT "A prompt"
"""

import os
import sys

import torch.distributed as dist
from transformers import AutoTokenizer

import shardload

folder, prompt = sys.argv[1:]
ranks = int(os.environ["WORLD_SIZE"])
model = shardload.from_pretrained(folder, shardload.Layout(tp=ranks, ep=ranks))

# Every rank passes the same batch, and gets the same tokens.
tokenizer = AutoTokenizer.from_pretrained(folder)
batch = tokenizer(prompt, return_tensors="pt").to(model.device)
tokens = model.generate(**batch, max_new_tokens=16, do_sample=False)
if os.environ["RANK"] == "0":
    print(tokenizer.decode(tokens[0]))
if dist.is_initialized():
    dist.destroy_process_group()
