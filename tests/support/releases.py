"""Tiny checkpoints in the layouts of published releases. A packer returns its parts, and the values that they mean."""

import json

import torch

from tests.support.making import named, write

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
BARE_MIXED = {"quantization": {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": None}}


def spread(grid, rows, columns, shape):
    return grid.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: shape[0], : shape[1]]


def in_pairs(codes):
    return (codes[:, 0::2] & 15 | (codes[:, 1::2] & 15) << 4).to(torch.uint8)


def plain(weight):
    return {"weight": weight}, weight.float()


def block_fp8(weight, side=128, dtype=torch.float8_e4m3fn):
    grid = torch.nn.functional.max_pool2d(weight.float().abs()[None], side, ceil_mode=True)[0] / 224
    scales = spread(grid, side, side, weight.shape)
    codes = (weight / scales).to(dtype)
    return {"weight": codes, "weight_scale_inv": grid}, codes.float() * scales


def mxfp8(weight):
    exponents = (weight.float().abs().unflatten(1, (-1, 32)).amax(2) / 448).log2().ceil()
    scales = spread(exponents.exp2(), 1, 32, weight.shape)
    codes = (weight / scales).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": (exponents + 127).to(torch.uint8)}, codes.float() * scales


def int4_pairs(weight):
    grid = weight.float().abs().unflatten(1, (-1, 128)).amax(2) / 7.6
    scales = spread(grid, 1, 128, weight.shape)
    codes = (weight / scales).round().clamp(-8, 7).long()
    return {"weight": in_pairs(codes).view(torch.int8), "weight_scale_inv": grid}, codes * scales


def nvfp4(weight, compressed_tensors=False):
    second = weight.float().abs().max() / (6 * 448)
    grid = (weight.float().abs().unflatten(1, (-1, 16)).amax(2) / 6 / second).to(torch.float8_e4m3fn)
    scales = spread(grid.float() / (1 / second) if compressed_tensors else grid.float() * second, 1, 16, weight.shape)
    codes = ((weight / scales)[..., None] - FP4).abs().argmin(2)
    parts = {"weight": in_pairs(codes), "weight_scale": grid, "weight_scale_2": second}
    if compressed_tensors:
        parts = {"weight_packed": in_pairs(codes), "weight_scale": grid, "weight_global_scale": 1 / second[None]}
    return parts, FP4[codes] * scales


def gptq(weight, stored_zero=7):
    """Symmetric, in groups of 32. GPTQ v1 stores the middle, 8, as 7."""
    grid = (weight.float().abs().unflatten(1, (-1, 32)).amax(2) / 7).half()
    scales = spread(grid, 1, 32, weight.shape)
    codes = (weight / scales).round().clamp(-8, 7).long()
    zeros = in_pairs(torch.full(grid.T.shape, stored_zero)).view(torch.int32)
    return {"qweight": in_pairs(codes + 8).view(torch.int32).T, "qzeros": zeros, "scales": grid.T}, codes * scales


def write_release(folder, packer_for, settings=None, extra=None, **sizes):
    """A Qwen3-MoE whose matrices are stored as `packer_for` their names says. Returns every weight's values."""
    from make_tiny_moe import TINY, random_weights

    config = TINY | {"num_experts": 4, "moe_intermediate_size": 256, "head_dim": 128} | sizes
    tensors, expected = dict(extra or {}), {}
    for name, weight in random_weights(config):
        parts, expected[name] = (packer_for(name) or plain)(weight)
        tensors |= named(name.removesuffix(".weight"), parts)
    write(folder, tensors, **config, **({"quantization_config": settings} if settings else {}))
    return expected


def experts_and_attention(for_experts, for_attention):
    return lambda name: for_experts if ".experts." in name else for_attention if "_proj" in name else None


def write_w4afp8(folder, bare=False):
    """The experts' input scales have other names than their modules, as in the releases."""
    modules = [f"model.layers.{i}.mlp.experts.{e}.w{n}" for i in range(2) for e in range(4) for n in (1, 2, 3)]
    extra = {f"{module}.input_scale": torch.tensor([0.01]) for module in modules}
    settings = None if bare else {"quant_method": "w4afp8"}
    expected = write_release(folder, experts_and_attention(int4_pairs, block_fp8), settings, extra)
    if bare:
        (folder / "hf_quant_config.json").write_text(json.dumps(BARE_MIXED))
    return expected
