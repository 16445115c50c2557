"""A Megatron trainer's rank for the test in vLLM's environment, whose own process must not import Megatron."""

import re

import torch

import shardload
from tests.engines.megatron.twins import STEP
from tests.support.making import ROOT


def train_and_update(rank, architecture, release, url):
    """Run the manual's own code, with a step in the middle."""
    from tests.engines.megatron.rig import build, lay_out, tensors_of

    lay_out(tp=2, ep=2, etp=1)
    model = build(architecture, "plain")
    names = {"shardload": shardload, "torch": torch, "model": model, "RELEASE": str(release), "urls": [url]}
    fill, send = re.findall(r"```python\n(# Needs .*?)```", (ROOT / "docs/megatron.md").read_text(), re.DOTALL)
    exec(fill, names)
    exec(send, names)
    for tensor in tensors_of(model):
        tensor += STEP
    return names["servers"].update().failed
