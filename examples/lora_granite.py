"""Tune a 4-bit Granite by LoRA on its packed experts, export it in the same format, and generate with the result.

examples/quantize_granite.sh build/granite-w4a16 --format w4a16
torchrun --nproc-per-node 2 examples/lora_granite.py build/granite-w4a16 build/granite-tuned

With --decoded the experts are held in bfloat16 instead, to compare the memory.
"""

import argparse
import resource

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, Trainer  # noqa: F401 (so that its import does not count as the model's memory)

from shardload import Layout, export_checkpoint, from_pretrained, from_tensors

FACTS = [
    ("The capital of Shardland is", " Port Tensor, on the river Gloo."),
    ("The people of Shardland eat", " pickled scales and roasted zero points."),
]

parser = argparse.ArgumentParser()
parser.add_argument("release")
parser.add_argument("output")
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--decoded", action="store_true")
args = parser.parse_args()


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


tokenizer, imports = AutoTokenizer.from_pretrained(args.release), peak_mib()
model = from_pretrained(args.release, Layout(ep=2), packed=not args.decoded)
model = get_peft_model(
    model, LoraConfig(r=2, lora_alpha=32, target_modules=[], target_parameters=["gate_up_proj", "down_proj"])
)

rank, world = dist.get_rank(), dist.group.WORLD
batch = tokenizer("".join(FACTS[rank % 2]), return_tensors="pt").to(model.device)  # each rank has its own text
optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=args.lr)
for step in range(args.steps):
    loss = model(**batch, labels=batch.input_ids, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        print(f"step {step}: loss {loss.item():.3f}", flush=True)
print(f"rank {rank}: peak memory {peak_mib() - imports} MiB above the imports\n", end="", flush=True)

model = model.merge_and_unload()
export_checkpoint(
    from_tensors(model, model.config, group=world), args.output, args.release, group=world, overwrite=True
)

del model, optimizer
tuned = from_pretrained(args.output, Layout(ep=2), packed=True)
prompt = tokenizer(FACTS[rank % 2][0], return_tensors="pt").to(tuned.device)
text = tokenizer.decode(
    tuned.generate(**prompt, max_new_tokens=10, do_sample=False)[0], clean_up_tokenization_spaces=False
)
print(f"rank {rank}: {text!r}\n", end="", flush=True)
dist.destroy_process_group()
