"""FP8 as its many producers write it: GPTQModel, Mistral, DeepSeek, MiMo and MXFP8."""

import json

import pytest
import torch
from safetensors.torch import save_file

from shardload import (
    CheckpointError,
    Layout,
    export_checkpoint,
    from_pretrained,
    load_shard,
    open_checkpoint,
)
from shardload.engines.misreadings import misreading
from shardload.engines.schemes import EngineCuts
from tests.formats.helpers import (
    CODES,
    DEEPSEEK,
    MIMO,
    MISTRAL,
    decodes_to,
    refused,
)
from tests.support.checking import assert_same_weights, read_all, stored_tensors
from tests.support.making import MORE, named, write


def fp8_module(scale_name, scales, rows=256, columns=128):
    codes = (torch.randn(rows, columns, generator=torch.Generator().manual_seed(0)) * 50).to(torch.float8_e4m3fn)
    return codes.float(), named("x", {"weight": codes, scale_name: scales})


@pytest.mark.filterwarnings("ignore")
def test_a_block_fp8_export_of_mimo_restarts_its_blocks_and_mistrals_can_be_overwritten(tmp_path):
    export_checkpoint(MORE[MIMO], tmp_path / "mimo", "fp8_block")
    assert stored_tensors(tmp_path / "mimo")["model.layers.0.self_attn.qkv_proj.weight_scale_inv"].shape == (12, 1)
    export_checkpoint(MORE[MISTRAL], folder := tmp_path / "mistral", "bf16", max_file_bytes=100_000)
    assert (folder / "consolidated.safetensors.index.json").exists()
    export_checkpoint(MORE[MISTRAL], folder, "w8a16", group_size=32, overwrite=True)
    assert {path.name for path in folder.iterdir()} == {"params.json", "consolidated.safetensors"}
    assert open_checkpoint(folder).weights["layers.0.experts.0.w1.weight"].format.startswith("compressed-tensors")


def test_mxfp8(tmp_path, kernel):
    exponents = torch.arange(1024).view(256, 4) % 9 + 120
    codes, tensors = fp8_module("weight_scale_inv", exponents.to(torch.uint8))
    write(tmp_path, tensors, quantization_config={"quant_method": "mxfp8", "ignored_layers": ["x"]})
    expected = codes * 2.0 ** (exponents - 127).repeat_interleave(32, 1)
    assert torch.equal(open_checkpoint(tmp_path).read("x.weight", dtype=torch.float32), expected)


def test_mistrals_blocks_in_several_files_beside_the_other_copy(tmp_path):
    codes, tensors = fp8_module("qscale_weight", scales := torch.tensor([[0.3], [0.7]]))
    files = {name: f"consolidated-0000{at + 1}-of-00002.safetensors" for at, name in enumerate(tensors)}
    for name, file in files.items():
        save_file({name: tensors[name]}, tmp_path / file)
    save_file({"other.weight": torch.ones(1)}, tmp_path / "model.safetensors")
    (tmp_path / "consolidated.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    settings = {"qformat_weight": "fp8_e4m3", "qscheme_weight": "BLOCK", "block_size_out": 128, "block_size_in": 128}
    (tmp_path / "params.json").write_text(json.dumps({"dim": 128, "quantization": settings}))
    assert torch.equal(open_checkpoint(tmp_path).read("x.weight"), codes * scales.repeat_interleave(128, 0))
    (tmp_path / "config.json").write_text("{}")
    assert list(open_checkpoint(tmp_path).weights) == ["other.weight"]


def test_deepseek_v41_keeps_float32_and_may_nest_its_config():
    config = (source := open_checkpoint(MORE[DEEPSEEK])).config | {"model_type": "deepseek_v41"}
    nested = open_checkpoint(MORE[DEEPSEEK], config={"text_config": config})
    assert_same_weights(read_all(nested), read_all(source))
    assert load_shard(nested, Layout(), packed=True).config["text_config"]["expert_dtype"] == "fp4"


def test_what_mistrals_own_files_cannot_do_is_said():
    with pytest.raises(CheckpointError, match=r"described by Mistral's params\.json"):
        from_pretrained(MORE[MISTRAL])
    with pytest.raises(CheckpointError, match=r"params\.json: n_heads must be a whole number"):
        open_checkpoint(MORE[MISTRAL], config=open_checkpoint(MORE[MISTRAL]).config | {"n_heads": "4x"})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("method", "semantics", "cell"),
    [
        ("block", "inverse", (128, 128)),
        ("block", "multiplier", (128, 128)),
        ("row", "inverse", (1, 256)),
        ("row", None, (1, 256)),
        ("tensor", "inverse", (384, 256)),
        (None, None, (1, 256)),
    ],
)
def test_gptqmodels_fp8_scales_may_divide(method, semantics, cell, dtype, kernel, tmp_path):
    grid = torch.rand(384 // cell[0], 256 // cell[1], generator=torch.Generator().manual_seed(1)) * 3000 + 1000
    settings = {"quant_method": "fp8", "format": "float8_e4m3fn", "bits": 8, "group_size": -1, "sym": True}
    settings |= {"weight_scale_method": method, "weight_scale_semantics": semantics}
    settings |= {"weight_block_size": cell if method == "block" else None}
    write(tmp_path, named("x", {"weight": CODES, "weight_scale_inv": grid.squeeze()}), quantization_config=settings)
    scales = grid.repeat_interleave(cell[0], 0).repeat_interleave(cell[1], 1)
    divides = method is not None and semantics != "multiplier"
    expected = CODES.float() / scales if divides else CODES.float() * scales
    decodes_to(tmp_path, {"x.weight": expected.to(dtype)}, Layout(tp=4, rules={"x": "rowwise"}), regrid=True)
    assert bool(misreading(open_checkpoint(tmp_path), EngineCuts(), lambda weight: True)) == divides


def test_fp8_settings_may_differ_by_module_and_must_say_which_way_scales_go(tmp_path):
    tensors = named("x", {"weight": CODES, "weight_scale_inv": torch.full((3, 2), 4.0)})
    tensors |= named("y", {"weight": CODES.clone(), "weight_scale_inv": torch.full((384,), 4.0)})
    settings = {
        "quant_method": "fp8",
        "weight_block_size": [128, 128],
        "dynamic": {"+:y": {"weight_scale_method": "row"}},
    }
    write(tmp_path, tensors, quantization_config=settings)
    decodes_to(tmp_path, {"x.weight": CODES.float() * 4, "y.weight": CODES.float() / 4})
    refused(
        tmp_path, "weight_scale_semantics", config={"quantization_config": settings | {"weight_scale_method": "block"}}
    )
    refused(tmp_path, "float8_e5m2", config={"quantization_config": settings | {"format": "float8_e5m2"}})


@pytest.mark.parametrize("fmt", ["float8_e4m3fn", "torch.float8_e4m3fn", "E4M3"])
def test_fp8_has_several_spellings(fmt, tmp_path):
    settings = {"quant_method": "fp8", "fmt": fmt, "weight_block_size": [128, 128]}
    write(tmp_path, named("x", {"weight": CODES, "weight_scale_inv": torch.ones(3, 2)}), quantization_config=settings)
    decodes_to(tmp_path, {"x.weight": CODES.float()})


def test_one_ranks_file_of_mistrals_own_is_refused(tmp_path):
    shapes = {"w1": (32, 16), "w2": (16, 32), "w3": (32, 16)}
    tensors = {f"layers.0.feed_forward.{name}.weight": torch.ones(shape) for name, shape in shapes.items()}
    save_file(tensors, tmp_path / "consolidated.00.safetensors")
    params = {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 64, "vocab_size": 8}
    (tmp_path / "params.json").write_text(json.dumps(params))
    refused(tmp_path, "is 32 wide, but the config makes it 64")


def test_mimos_blocks_restart_in_each_chunk(kernel, tmp_path):
    name, grid = "model.layers.0.self_attn.qkv_proj", torch.arange(1.0, 9).view(4, 2)
    config = {"model_type": "mimo_v2", "num_key_value_heads": 2}
    config |= {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    write(tmp_path, named(name, {"weight": CODES, "weight_scale_inv": grid}), **config)
    scales = grid.repeat_interleave(torch.tensor([128, 64, 128, 64]), 0).repeat_interleave(128, 1)
    decodes_to(tmp_path, {f"{name}.weight": CODES.float() * scales}, Layout(tp=2, rules={name: "colwise"}))
    refused(tmp_path, r"qkv_proj.weight is \(384, 256\).* a layout that", config=config | {"model_type": "other"})
