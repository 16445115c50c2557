"""Checkpoints for tests: finding the producers' own, making others with compressed-tensors, and editing them."""

import json
import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).parents[2]
COMMITTED = ROOT / "tests" / "checkpoints"


def _checkpoints_in(committed, variable):
    folders = [committed, *map(Path, filter(None, [os.environ.get(variable)]))]
    return {path.name: path for folder in folders for path in sorted(folder.iterdir()) if path.is_dir()}


REFERENCES = _checkpoints_in(COMMITTED, "SHARDLOAD_REFERENCE_CHECKPOINTS")
# These are only read, so the tests of training and of writing like a reference leave them out.
MORE = _checkpoints_in(ROOT / "tests" / "more-checkpoints", "SHARDLOAD_MORE_CHECKPOINTS")
QUANTIZED = [name for name, path in REFERENCES.items() if path.with_name(f"{name}.expected.json").exists()]

EXPERT = "model.layers.0.mlp.experts.0"
DOWN = f"{EXPERT}.down_proj.weight"
SMALL_MOE = {"vocab_size": 259, "hidden_size": 128, "head_dim": 32, "num_experts": 4, "moe_intermediate_size": 96}

sys.path.append(str(ROOT / "examples"))


def write_moe(folder, bits=3, group_size=32, symmetric=False, **changes):
    from make_tiny_moe import TINY, random_weights
    from quantizing import save_quantized, weight_only_scheme

    config = TINY | SMALL_MOE | changes
    save_quantized(folder, config, random_weights(config), weight_only_scheme(bits, group_size, symmetric))
    return folder


def write(folder, tensors, **config):
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def packed_config(version="0.21.0", **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "version": version,
        "config_groups": groups,
    }


def random_packed(generator, shape, bits, strategy, group_size=None, symmetric=True, scale_dtype=torch.bfloat16):
    """Random parts, packed by compressed-tensors; its settings; and what it decodes them to in float32."""
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
    from compressed_tensors.quantization import QuantizationScheme

    def codes(size):
        return torch.randint(-(1 << bits - 1), 1 << bits - 1, size, generator=generator, dtype=torch.int8)

    rows, columns = shape
    groups = -(-columns // (group_size or columns))
    grid = (1,) if strategy == "tensor" else (rows, groups)
    values = codes((rows, groups * (group_size or columns)))
    parts = {"weight_scale": torch.randn(grid, generator=generator).to(scale_dtype)}
    if not symmetric:
        parts["weight_zero_point"] = codes(grid) if strategy == "tensor" else pack_to_int32(codes(grid), bits, 0)
    settings = {"num_bits": bits, "strategy": strategy, "group_size": group_size, "symmetric": symmetric}
    # The library decodes only full groups, so it gets the last one filled up.
    full = parts | {"weight_packed": pack_to_int32(values, bits), "weight_shape": torch.tensor(values.shape)}
    full["weight_scale"] = full["weight_scale"].float()
    scheme = QuantizationScheme(targets=["Linear"], weights=settings)
    expected = PackedQuantizationCompressor.decompress(full, scheme)["weight"][:, :columns]
    parts |= {"weight_packed": pack_to_int32(values[:, :columns], bits), "weight_shape": torch.tensor(shape)}
    return parts, settings, expected


def named(module, parts):
    return {f"{module}.{part}": tensor for part, tensor in parts.items()}


def copy_of(source, tmp_path):
    return Path(shutil.copytree(source, tmp_path / "copy", copy_function=shutil.copyfile))


@contextmanager
def edited_json(path):
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content))


@contextmanager
def edited_tensors(folder):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    yield tensors
    save_file(tensors, path)


def split_in_two(folder, index=True):
    """Every other tensor goes to each file, so that weights are parted from their scales."""
    tensors = load_file(folder / "model.safetensors")
    weight_map = {name: f"model-0000{1 + at % 2}-of-00002.safetensors" for at, name in enumerate(sorted(tensors))}
    for file in set(weight_map.values()):
        save_file({name: tensors[name] for name in tensors if weight_map[name] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    if index:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder
