"""A 600 GB int4 MoE of 61 layers, as sparse files: its headers, index and shapes are real, and the rest is holes."""

import json
import math
import struct
from pathlib import Path

_ELEMENT_BYTES = {"I64": 8, "I32": 4, "BF16": 2}
HIDDEN, WIDTH, HEADS, VOCABULARY = 7168, 2048, 64, 163840


def _layer(number: int, experts: int) -> tuple[dict, dict]:
    """Each tensor's dtype and shape, and the values of the `weight_shape`s."""
    mlp = {"gate_proj": (WIDTH, HIDDEN), "up_proj": (WIDTH, HIDDEN), "down_proj": (HIDDEN, WIDTH)}
    plain = {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,), "mlp.gate": (experts, HIDDEN)}
    attention = {"q_a_proj": (1536, HIDDEN), "q_b_proj": (HEADS * 192, 1536), "kv_a_proj_with_mqa": (576, HIDDEN)}
    attention |= {"kv_b_proj": (HEADS * 256, 512), "o_proj": (HIDDEN, HEADS * 128)}
    plain |= {f"self_attn.{name}": shape for name, shape in attention.items()}
    plain |= {f"mlp.shared_experts.{name}": shape for name, shape in mlp.items()}
    tensors, shapes = {f"model.layers.{number}.{name}.weight": ("BF16", shape) for name, shape in plain.items()}, {}
    for expert in range(experts):
        for name, (out, width) in mlp.items():
            stem = f"model.layers.{number}.mlp.experts.{expert}.{name}.weight"
            tensors |= {f"{stem}_packed": ("I32", (out, width // 8)), f"{stem}_scale": ("BF16", (out, width // 32))}
            tensors[f"{stem}_shape"], shapes[f"{stem}_shape"] = ("I64", (2,)), (out, width)
    return tensors, shapes


def _write(path: Path, tensors: dict, shapes: dict) -> None:
    header, end = {}, 0
    # As safetensors orders them: the widest elements first.
    for name in sorted(tensors, key=lambda name: (-_ELEMENT_BYTES[tensors[name][0]], name)):
        dtype, shape = tensors[name]
        start, end = end, end + math.prod(shape) * _ELEMENT_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    with path.open("wb") as file:
        file.write(
            struct.pack("<Q", len(text)) + text + b"".join(struct.pack("<2q", *shapes[name]) for name in sorted(shapes))
        )
        file.truncate(8 + len(text) + end)


def write_sparse(folder: Path, layers: int = 61, experts: int = 384) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    outer = {f"{name}.weight": ("BF16", (VOCABULARY, HIDDEN)) for name in ("model.embed_tokens", "lm_head")}
    index = {}
    for number in range(layers + 1):
        tensors, shapes = (
            _layer(number, experts) if number < layers else (outer | {"model.norm.weight": ("BF16", (HIDDEN,))}, {})
        )
        _write(folder / (name := f"model-{number + 1:05}-of-{layers + 1:05}.safetensors"), tensors, shapes)
        index |= dict.fromkeys(tensors, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}, indent=2))
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 32}}
    quantization = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": group},
    }
    quantization["ignore"] = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", "re:.*mlp\\.gate$"]
    config = {"model_type": "kimi_k2", "dtype": "bfloat16", "hidden_size": HIDDEN, "moe_intermediate_size": WIDTH}
    config |= {"num_hidden_layers": layers, "n_routed_experts": experts, "num_attention_heads": HEADS}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return folder
