"""Benchmark checkpoints: one 1.3-billion-weight MoE in each format, with random codes and scales."""

import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from make_tiny_moe import TINY, weight_shapes

CONFIG = TINY | {
    "vocab_size": 4096,
    "hidden_size": 2048,
    "num_hidden_layers": 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 768,
}
MIMO_QKV = 16 * 192 + 4 * (192 + 128)
_RANDOM = np.random.default_rng(0)
Parts = dict[str, torch.Tensor]


def noise(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    nbytes = int(np.prod(shape)) * dtype.itemsize
    raw = torch.from_numpy(_RANDOM.bit_generator.random_raw(-(-nbytes // 8)).view(np.uint8)[:nbytes])
    return raw.view(dtype).view(shape)


def fp8(*shape: int) -> torch.Tensor:
    return (noise(torch.uint8, *shape) & 0xF7).view(torch.float8_e4m3fn)  # none is NaN


def scales(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.empty(shape).uniform_(0.001, 0.01).to(dtype)


def exponents(*shape: int) -> torch.Tensor:
    return noise(torch.uint8, *shape) % 4 + 118


def bf16(*shape: int) -> torch.Tensor:
    return (noise(torch.int16, *shape) & ~0x7F00 | 0x3C00).view(torch.bfloat16)


class Format(NamedTuple):
    settings: dict[str, Any]
    parts: Callable[..., Parts]
    """Of an (out, in) weight, or for `family` of an (experts, in, out) one."""
    family: str = "qwen3_moe"
    changes: tuple[tuple[str, Any], ...] = ()


def compressed(form: str, version: str = "0.21.0", **weights: Any) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": weights, "format": f"{form}-quantized"}
    settings = {"quant_method": "compressed-tensors", "version": version, "quantization_status": "compressed"}
    return settings | {
        "format": group["format"],
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", "re:.*gate$"],
    }


def integers(bits: int, aligned: bool = False, shuffled: bool = False, symmetric: bool = True) -> Format:
    def words(count: int) -> int:
        return -(-count // (32 // bits)) if aligned else -(-count * bits // 32)

    def parts(out: int, width: int) -> Parts:
        found = {"weight_packed": noise(torch.int32, out, words(width)), "weight_shape": torch.tensor([out, width])}
        found |= {"weight_g_idx": (torch.randperm(width) // 128).int()} if shuffled else {}
        found |= {} if symmetric else {"weight_zero_point": noise(torch.int32, words(out), width // 128)}
        return found | {"weight_scale": scales(torch.bfloat16, out, width // 128)}

    scheme = {"num_bits": bits, "strategy": "group", "group_size": 128, "symmetric": symmetric}
    return Format(compressed("pack", "0.17.1" if aligned else "0.21.0", **scheme), parts)


def microscaled(bits: int) -> Format:
    def parts(out: int, width: int) -> Parts:
        codes = (
            {"weight": fp8(out, width)} if bits == 8 else {"weight_packed": noise(torch.uint8, out, width * bits // 8)}
        )
        return codes | {"weight_scale": exponents(out, width // 32)}

    form = f"mxfp{bits}{'' if bits == 8 else '-pack'}"
    return Format(compressed(form, num_bits=bits, type="float", strategy="group", group_size=32), parts)


def gptq(awq: bool = False, shuffled: bool = False) -> Format:
    def parts(out: int, width: int) -> Parts:
        found = {
            "qzeros": noise(torch.int32, width // 128, out // 8),
            "scales": scales(torch.float16, width // 128, out),
        }
        if awq:
            return found | {"qweight": noise(torch.int32, width, out // 8)}
        if not shuffled:
            found["qzeros"].fill_(0x77777777)  # the middle code, as GPTQ v1 stores it
        order = torch.randperm(width) if shuffled else torch.arange(width)
        return found | {"qweight": noise(torch.int32, width // 8, out), "g_idx": (order // 128).int()}

    method = {"quant_method": "awq"} if awq else {"quant_method": "gptq", "sym": not shuffled}
    return Format(method | {"bits": 4, "group_size": 128, "desc_act": shuffled}, parts)


def modelopt(algorithm: str, parts: Callable[..., Parts], family: str = "qwen3_moe") -> Format:
    return Format({"quant_method": "modelopt", "quant_algo": algorithm}, parts, family)


def nvfp4(out: int, width: int) -> Parts:
    local = (noise(torch.uint8, out, width // 16) % 32 + 64).view(torch.float8_e4m3fn)
    return {
        "weight_packed": noise(torch.uint8, out, width // 2),
        "weight_scale": local,
        "weight_global_scale": torch.tensor([900.0]),
    }


def fp4_experts(out: int, width: int) -> Parts:
    scale = exponents(out, width // 32).view(torch.float8_e8m0fnu)
    return {"weight": noise(torch.int8, out, width // 2), "scale": scale}


def block_fp8(settings: dict[str, Any], part: str = "weight_scale_inv") -> Format:
    return Format(
        settings, lambda out, width: {"weight": fp8(out, width), part: scales(torch.float32, out // 128, width // 128)}
    )


def mimo(out: int, width: int) -> Parts:
    """Its attention is a fused QKV of four chunks, which 128 does not divide."""
    if out != MIMO_QKV:
        return {"weight": noise(torch.uint8, out, width // 2), "weight_scale": exponents(out, width // 32)}
    return {"weight": fp8(out, width), "weight_scale_inv": scales(torch.float32, 4 * -(-out // 512), width // 128)}


def quark(scheme: dict[str, Any], parts: Callable[..., Parts]) -> Format:
    return Format({"quant_method": "quark", "global_quant_config": {"weight": scheme}}, parts)


def bitsandbytes(nested: bool) -> Format:
    def parts(out: int, width: int) -> Parts:
        blocks, state = out * width // 64, {"quant_type": "nf4", "blocksize": 64, "shape": [out, width]}
        found = {"weight": noise(torch.uint8, out * width // 2, 1), "weight.quant_map": torch.linspace(-1, 1, 16)}
        found["weight.absmax"] = noise(torch.uint8, blocks) if nested else scales(torch.float32, blocks)
        if nested:
            state |= {"nested_blocksize": 256, "nested_offset": _RANDOM.random()}
            found["weight.nested_absmax"] = scales(torch.float32, blocks // 256)
            found["weight.nested_quant_map"] = torch.linspace(-1, 1, 256)
        text = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
        return found | {"weight.quant_state.bitsandbytes__nf4": text}

    return Format({"quant_method": "bitsandbytes"}, parts)


BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
FORMATS = {
    "3-bit": integers(3),
    "4-bit": integers(4),
    "block FP8": block_fp8(BLOCKS),
    "NVFP4": Format(compressed("nvfp4-pack", num_bits=4, type="float", strategy="tensor_group", group_size=16), nvfp4),
    "MXFP4": microscaled(4),
    "GPTQ": gptq(),
    "bf16": Format({}, lambda out, width: {"weight": bf16(out, width)}),
    "8-bit": integers(8),
    "4-bit asymmetric": integers(4, symmetric=False),
    "4-bit g_idx": integers(4, shuffled=True),
    "3-bit word-aligned": integers(3, aligned=True),
    "MXFP6": microscaled(6),
    "MXFP8": microscaled(8),
    "GPTQ desc_act": gptq(shuffled=True),
    "AWQ": gptq(awq=True),
    "Model Optimizer INT4 AWQ": modelopt(
        "W4A16_AWQ",
        lambda out, width: {
            "weight": noise(torch.uint8, out // 2, width),
            "weight_scale": scales(torch.float32, out, width // 128),
            "pre_quant_scale": scales(torch.bfloat16, width),
        },
    ),
    "gpt-oss MXFP4": Format(
        {"quant_method": "mxfp4"},
        lambda count, width, out: {
            "blocks": noise(torch.uint8, count, out, width // 32, 16),
            "scales": exponents(count, out, width // 32),
        },
        "gpt_oss",
    ),
    "BMM FP8, transposed": modelopt(
        "FP8_PER_CHANNEL_PER_TOKEN",
        lambda count, width, out: {"weight": fp8(count, width, out), "weight_scale": scales(torch.float32, count, out)},
        "llama4_text",
    ),
    "BMM NVFP4, transposed": modelopt(
        "NVFP4",
        lambda count, width, out: {
            "weight": noise(torch.uint8, count, width // 2, out),
            "weight_scale": fp8(count, width // 16, out),
            "weight_scale_2": torch.tensor(0.001),
        },
        "llama4_text",
    ),
    "4-bit, 320 small experts": integers(4)._replace(
        changes=(("num_experts", 320), ("hidden_size", 1280), ("moe_intermediate_size", 128))
    ),
    "DeepSeek-V4 FP4": Format(BLOCKS | {"expert_dtype": "fp4"}, fp4_experts),
    "MiMo-V2": Format(BLOCKS | {"store_dtype": "mxfp4"}, mimo, changes=(("attention_projection_layout", "fused_qkv"),)),
    "MiniMax MXFP8": Format(
        {"quant_method": "mxfp8"},
        lambda out, width: {"weight": fp8(out, width), "weight_scale_inv": exponents(out, width // 32)},
    ),
    "Mistral FP8": block_fp8({"qformat_weight": "fp8_e4m3", "qscheme_weight": "BLOCK"}, "qscale_weight"),
    "FP8, inverse scales": block_fp8(BLOCKS | {"weight_scale_semantics": "inverse"}),
    "Quark FP8": quark(
        {"dtype": "fp8_e4m3", "qscheme": "per_channel"},
        lambda out, width: {"weight": fp8(out, width), "weight_scale": scales(torch.bfloat16, out)},
    ),
    "Quark MXFP4": quark(
        {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"},
        lambda out, width: {"weight": noise(torch.uint8, out, width // 2), "weight_scale": exponents(out, width // 32)},
    ),
    "Quark INT4": quark(
        {"dtype": "int4", "qscheme": "per_group", "group_size": 128},
        lambda out, width: {
            "weight": noise(torch.int32, width, out // 8),
            "weight_scale": scales(torch.bfloat16, width // 128, out),
            "weight_zero_point": noise(torch.int32, width // 128, out // 8),
        },
    ),
    "AutoRound": Format(
        {"quant_method": "auto-round", "bits": 4, "group_size": 128, "sym": False},
        lambda out, width: {part: tensor for part, tensor in gptq().parts(out, width).items() if part != "g_idx"},
    ),
    "bitsandbytes NF4": bitsandbytes(nested=False),
    "bitsandbytes NF4, double": bitsandbytes(nested=True),
    "bitsandbytes int8": Format(
        {"quant_method": "bitsandbytes"},
        lambda out, width: {"weight": noise(torch.int8, out, width), "SCB": scales(torch.float32, out)},
    ),
}


def tensors_of(form: Format, config: dict[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    shapes = weight_shapes(config)
    for module in [path for path in shapes if path.endswith("q_proj") and "attention_projection_layout" in config]:
        for name in "qkv":
            del shapes[module.replace("q_proj", f"{name}_proj")]
        shapes[module.replace("q_proj", "qkv_proj")] = (MIMO_QKV, config["hidden_size"])
    for module, shape in shapes.items():
        if not module.endswith("_proj") or (form.family != "qwen3_moe" and ".experts." not in module):
            yield f"{module}.weight", bf16(*shape)
        elif form.family == "qwen3_moe":
            yield from ((f"{module}.{part}", tensor) for part, tensor in form.parts(*shape).items())
        elif ".experts.0." in module and not module.endswith("up_proj"):
            name = module.replace(".0.gate", ".gate_up").replace(".0.down", ".down")
            out = shape[0] * (2 if "gate" in module else 1)
            for part, tensor in form.parts(config["num_experts"], shape[1], out).items():
                yield name if part == "weight" else f"{name}_{part}", tensor


def checkpoint_of(name: str, root: Path, **changes: Any) -> Path:
    """Return the folder of a format's checkpoint, which is written the first time. `changes` go into its config."""
    form, folder = FORMATS[name], root / name.lower().replace(",", "").replace(" ", "-")
    if not (folder / "config.json").exists():
        config = CONFIG | dict(form.changes) | changes | {"model_type": form.family}
        tensors = dict(tensors_of(form, config))
        folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        # torch's quantized reader finds scales by the index.
        index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, "model.safetensors")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        (folder / "config.json").write_text(
            json.dumps(config | ({"quantization_config": form.settings} if form.settings else {}))
        )
    return folder


def granite() -> Path:
    return Path(snapshot_download("ibm-granite/granite-3.1-1b-a400m-instruct"))


def projections(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield a view of each matrix that is quantized, under its module's name in an export."""
    for name, parameter in model.named_parameters():
        module, _, leaf = name.rpartition(".")
        if name.endswith("_proj.weight"):
            yield module, parameter
        for expert, matrix in enumerate(parameter) if leaf.endswith("_proj") else ():
            roles = leaf.removesuffix("_proj").split("_")
            for role, rows in zip(roles, matrix.chunk(len(roles)), strict=True):
                yield f"{module}.{expert}.{role}_proj", rows
