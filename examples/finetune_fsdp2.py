"""Fine-tune a quantized release with FSDP2. No rank ever holds the whole model.

torchrun --nproc-per-node 2 examples/finetune_fsdp2.py CKPT
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

import shardload

folder = sys.argv[1]
device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
dist.init_process_group(dist.get_default_backend_for_device(device))

config = AutoConfig.from_pretrained(folder)
vars(config).pop("quantization_config", None)  # the model to train is dense
with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
for module in (*model.model.layers, model):
    fully_shard(module)

shardload.load_into(model, folder, group=dist.group.WORLD, device=device)

optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
batch = torch.randint(config.vocab_size, (2, 32), generator=torch.manual_seed(dist.get_rank())).to(device)
for step in range(5):
    loss = model(batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")
dist.destroy_process_group()
