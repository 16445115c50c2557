"""Refresh a running model's weights without moving them, as RL and serving loops do.

python examples/reload_in_place.py CKPT NEWER_CKPT
"""

import sys

import torch

import shardload

first, second = sys.argv[1:]
model = shardload.from_pretrained(first)
tokens = torch.arange(8, device=model.device)[None]
before, addresses = model(tokens).logits, [parameter.data_ptr() for parameter in model.parameters()]

report = shardload.load_into(model, second)

kept = addresses == [parameter.data_ptr() for parameter in model.parameters()]
changed = not torch.equal(before, model(tokens).logits)
print(f"Reloaded {len(report.loaded)} weights in {report.seconds:.2f} s")
print(f"Addresses kept: {kept}; logits changed: {changed}")
