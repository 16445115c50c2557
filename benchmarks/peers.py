"""Other loaders. Each returns bf16 tensors that own their bytes, as shardload's do."""

import json
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from safetensors import safe_open
from safetensors.torch import load_file
from torch.distributed.checkpoint import HuggingFaceStorageReader, QuantizedHuggingFaceStorageReader

Tensors = dict[str, torch.Tensor]
FILE = "model.safetensors"

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
warnings.filterwarnings("ignore", "You passed `quantization_config`|torch.distributed is|.*also quantizes activations")


def settings_of(folder: Path) -> dict:
    return json.loads((folder / "config.json").read_text()).get("quantization_config", {})


def with_transformers(folder: Path) -> Tensors:
    kinds = {"fp8": transformers.FineGrainedFP8Config, "compressed-tensors": transformers.CompressedTensorsConfig}
    kind = kinds.get(settings_of(folder).get("quant_method"))
    options = {"quantization_config": kind(dequantize=True)} if kind else {}
    state = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, **options).state_dict()
    # What it has not decoded is still a view of the file.
    return {name: tensor if kind and "_proj" in name else tensor.clone() for name, tensor in state.items()}


def with_compressed_tensors(folder: Path) -> Tensors:
    scheme = QuantizationScheme(**settings_of(folder)["config_groups"]["group_0"])
    compressor, modules = BaseCompressor.get_value_from_registry(scheme.format), {}
    for name, tensor in load_file(folder / FILE).items():
        module, _, part = name.rpartition(".")
        modules.setdefault(module, {})[part] = tensor
    return {
        f"{module}.weight": compressor.decompress(parts, scheme)["weight"]
        if len(parts) > 1
        else parts["weight"].clone()
        for module, parts in modules.items()
    }


def with_torch(folder: Path) -> Tensors:
    with safe_open(folder / FILE, "pt") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.offset_keys() if name.endswith("weight")}
    state = {name: torch.empty(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    kind = QuantizedHuggingFaceStorageReader if settings_of(folder) else HuggingFaceStorageReader
    dcp.load(state, storage_reader=kind(str(folder), thread_count=torch.get_num_threads()), no_dist=True)
    return state


def with_safetensors(folder: Path) -> Tensors:
    return {name: tensor.clone() for name, tensor in load_file(folder / FILE).items()}


def with_fastsafetensors(folder: Path, device: str = "cpu") -> Tensors:
    from fastsafetensors import fastsafe_open

    with fastsafe_open([str(folder / FILE)], nogds=True, device=device) as file:
        return {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 - it is no dict


def with_instanttensor(folder: Path) -> Tensors:
    import instanttensor

    with instanttensor.safe_open([str(folder / FILE)], framework="pt", device=0, copy=True) as file:
        return dict(file.tensors())


def with_runai(folder: Path) -> Tensors:
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_file(str(folder / FILE))
        return {name: tensor.clone() for name, tensor in streamer.get_tensors()}


_LIBRARIES = {"transformers": with_transformers, "compressed-tensors": with_compressed_tensors}
PEERS: dict[str, dict[str, Callable[[Path], Tensors]]] = {
    **dict.fromkeys(("3-bit", "4-bit", "MXFP4"), _LIBRARIES),
    # transformers 5.27 gives NVFP4 experts other values than compressed-tensors' own decoder does.
    "NVFP4": {"compressed-tensors": with_compressed_tensors},
    "block FP8": {"transformers": with_transformers, "torch's quantized reader": with_torch},
    "GPTQ": {},  # transformers needs a kernel library for it, and gives no dense weights
    "bf16": {
        "safetensors": with_safetensors,
        "fastsafetensors": with_fastsafetensors,
        "Run:ai model streamer": with_runai,
        "torch's reader": with_torch,
        "transformers": with_transformers,
    },
}
