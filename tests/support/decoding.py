"""Inputs that every kernel is tested on."""

import torch

from shardload import open_checkpoint
from tests.support.making import write

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def random_slice(rng, size):
    start, stop = sorted(rng.randint(0, size) for _ in range(2))
    return slice(start, stop, rng.choice([1, 1, 1, 2, 3]))


def fp8_checkpoint(folder, codes, scale):
    tensors = {"x.weight": codes.view(torch.float8_e4m3fn), "x.weight_scale": torch.tensor(scale)}
    return open_checkpoint(
        write(folder, tensors, quantization_config={"quant_method": "modelopt", "quant_algo": "FP8"})
    )
