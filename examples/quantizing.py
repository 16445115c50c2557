"""Round-to-nearest quantization with compressed-tensors, saved as llm-compressor saves it."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from compressed_tensors import __version__
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import save_file


def weight_only_scheme(bits: int, group_size: int, symmetric: bool = True) -> QuantizationScheme:
    weights = QuantizationArgs(num_bits=bits, strategy="group", group_size=group_size, symmetric=symmetric)
    return QuantizationScheme(targets=["Linear"], weights=weights, format="pack-quantized")


def quantize(weight: torch.Tensor, scheme: QuantizationScheme) -> dict[str, torch.Tensor]:
    """Return an (out, in) weight's `weight_packed`, `weight_scale`, `weight_shape` and any zero point."""
    groups = weight.unflatten(-1, (-1, scheme.weights.group_size))
    scale, zero_point = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
    state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero_point}
    return dict(PackedQuantizationCompressor.compress(state, scheme))


def save_quantized(
    folder: Path,
    config: dict[str, Any],
    weights: Iterable[tuple[str, torch.Tensor]],
    scheme: QuantizationScheme,
) -> None:
    """Save a checkpoint with quantized projections. Embeddings, heads, routers and norms stay as they are."""
    tensors, ignore = {}, ["lm_head"]
    for name, weight in weights:
        module = name.removesuffix(".weight")
        if name.endswith("_proj.weight"):
            tensors |= {f"{module}.{part}": tensor.contiguous() for part, tensor in quantize(weight, scheme).items()}
        else:
            tensors[name] = weight.contiguous()
            if ".layers." in name and weight.ndim == 2:
                ignore.append(module)
    quantization = {
        "quant_method": "compressed-tensors",
        "version": __version__,
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme.model_dump(mode="json")},
        "ignore": ignore,
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}, indent=2))
