"""The same fine-tuning under accelerate, which starts the ranks and picks their devices.

accelerate launch --multi_gpu --num_processes 2 examples/finetune_accelerate.py CKPT

On CPUs, put ACCELERATE_USE_CPU=1 before that: `--multi_gpu` is accelerate's only way to start several ranks
without MPI.
"""

import sys

import torch
import torch.distributed as dist
from accelerate import Accelerator, init_empty_weights
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

import shardload

folder = sys.argv[1]
accelerator = Accelerator()

config = AutoConfig.from_pretrained(folder)
vars(config).pop("quantization_config", None)  # the model to train is dense
with init_empty_weights():
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
model.tie_weights()  # init_empty_weights unties them
for module in (*model.model.layers, model):
    fully_shard(module)

shardload.load_into(model, folder, group=dist.group.WORLD, device=accelerator.device)

optimizer = accelerator.prepare_optimizer(torch.optim.AdamW(model.parameters(), lr=1e-3))
generator = torch.manual_seed(accelerator.process_index)
batch = torch.randint(config.vocab_size, (2, 32), generator=generator).to(accelerator.device)
for step in range(5):
    loss = model(batch, labels=batch).loss
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.print(f"step {step} on {accelerator.num_processes} ranks: loss {loss.item():.3f}")
accelerator.end_training()
