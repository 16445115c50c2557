"""Train with FSDP2, and send the weights to sync_server.py after every step. launch/sync.sh runs both.

torchrun --nproc-per-node 2 examples/sync_trainer.py CKPT ADDRESS SERVERS STEPS
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

import shardload

folder, address, servers, steps = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
dist.init_process_group("gloo")

config = AutoConfig.from_pretrained(folder)
vars(config).pop("quantization_config", None)  # the model to train is dense
with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
for module in (*model.model.layers, model):
    fully_shard(module, mesh=mesh)
shardload.load_into(model, folder, group=dist.group.WORLD)

# The trainer's ranks come first in the joined group, and the servers' follow.
group = shardload.join_group(address, dist.get_rank(), dist.get_world_size() + servers)
sync = shardload.WeightSync(None, shardload.from_tensors(model.state_dict(), config, group=group), group=group)

optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
batch = torch.randint(config.vocab_size, (2, 32), generator=torch.manual_seed(0))
for step in range(steps):
    report = sync.run()
    loss = model(batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: trainer's loss {loss.item():.3f}, after sending {report.bytes_sent:,} bytes", flush=True)
dist.destroy_process_group()
