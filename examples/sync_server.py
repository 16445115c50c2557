"""Serve a 4-bit model under tp=2 and ep=2, and take new weights from sync_trainer.py. launch/sync.sh runs both.

torchrun --nproc-per-node 2 examples/sync_server.py CKPT ADDRESS TRAINERS STEPS
"""

import sys

import torch
import torch.distributed as dist

import shardload

folder, address, trainers, steps = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
dist.init_process_group("gloo")
model = shardload.from_pretrained(folder, shardload.Layout(tp=2, ep=2), packed=True, device="cpu")

group = shardload.join_group(address, trainers + dist.get_rank(), trainers + dist.get_world_size())
sync = shardload.WeightSync(model, shardload.from_tensors({}, None, group=group), group=group)

batch = torch.randint(model.config.vocab_size, (2, 32), generator=torch.manual_seed(0))
for step in range(steps):
    sync.run()
    loss = model(batch, labels=batch).loss
    if dist.get_rank() == 0:
        print(f"step {step}: served loss {loss.item():.3f}", flush=True)
dist.destroy_process_group()
