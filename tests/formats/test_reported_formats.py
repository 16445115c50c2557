"""Checkpoints from other loaders' bug reports: settings, stacks and files that were let through or called damaged."""

import json
import re
import warnings

import pytest
import torch
from safetensors.torch import save_file

from shardload import CheckpointError, Layout, export_checkpoint, load_shard, open_checkpoint, save_snapshot
from shardload.cli.main import main
from shardload.engines.misreadings import misreading
from shardload.engines.schemes import EngineCuts
from shardload.verify.oracle import Oracle
from tests.support.checking import assert_same_weights, read_all, stored_tensors, take
from tests.support.making import (
    MORE,
    REFERENCES,
    copy_of,
    edited_json,
    edited_tensors,
    named,
    split_in_two,
    write,
    write_moe,
)

AWQ, GPTQ = REFERENCES["awq-qwen3_moe-w4-g32-asym"], REFERENCES["gptq-qwen3_moe-w3-g32-asym-v1-gptqmodel"]
CODES = (torch.randn(384, 256, generator=torch.Generator().manual_seed(0)) * 50).to(torch.float8_e4m3fn)
EXPERTS = "model.layers.0.mlp.experts"


def refused(source, message, **options):
    """The error must not blame the files, which are sound."""
    with pytest.raises(CheckpointError, match=message) as caught:
        open_checkpoint(source, **options)
    assert not re.search("damaged|stale|ownload", str(caught.value).replace(str(source), ""))


def quietly(source, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return open_checkpoint(source, **options)


def decodes_to(folder, expected, layout=None, **packing):
    """Dense, by the independent decoders, and for the last rank of a layout also packed and from a snapshot."""
    checkpoint, oracle = quietly(folder), Oracle(str(folder))
    for name, values in expected.items():
        assert torch.equal(checkpoint.read(name, dtype=values.dtype), values), name
        assert torch.equal(oracle.decode(name, values.shape, values.dtype)[0], values), name
    if layout:
        options = {"packed": True, "dtype": values.dtype, **packing}
        shards = [load_shard(checkpoint, layout, rank=rank, **options) for rank in range(layout.world_size)]
        save_snapshot(shards, snapshot := folder.with_name(f"{folder.name}-snapshot"))
        for shard in (shards[-1], load_shard(snapshot, layout, rank=layout.world_size - 1, **options)):
            for name, values in expected.items():
                assert shard.decode(name).numel() < values.numel()
                assert torch.equal(shard.decode(name), take(values, shard.regions[name])), name


def symmetric_gptq(folder, bits, stored_zeros, **settings):
    """Modules whose codes count from 0 down each column. Returns their true values."""

    def words(values):
        stream = sum(value << bits * at for at, value in enumerate(values)).to_bytes(len(values) * bits // 8, "little")
        return torch.frombuffer(bytearray(stream), dtype=torch.int32)

    codes, tensors = [at % (1 << bits) for at in range(32)], {}
    for module, zero in stored_zeros.items():
        parts = {"qweight": words(codes)[:, None].repeat(1, 64), "qzeros": words([zero] * 64)[None]}
        tensors |= named(module, parts | {"scales": torch.full((1, 64), 0.5, dtype=torch.float16)})
    config = {"quant_method": "gptq", "bits": bits, "group_size": 32, "sym": True} | settings
    write(folder, tensors, dtype="float32", quantization_config=config)
    return ((torch.tensor(codes) - (1 << bits - 1)) * 0.5).expand(64, 32)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(
    ("less_one", "settings"),
    [
        (False, {"checkpoint_format": "gptq"}),
        (False, {}),
        (True, {"checkpoint_format": "gptq_v2"}),
        (False, {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}),
        (True, {"quant_method": "auto-round", "packing_format": "auto_round"}),
    ],
)
def test_sym_fixes_the_zero_whatever_the_label(bits, less_one, settings, tmp_path):
    expected = symmetric_gptq(tmp_path, bits, dict.fromkeys("xy", (1 << bits - 1) - less_one), **settings)
    with pytest.warns(UserWarning, match="follows `sym`"):
        checkpoint = open_checkpoint(tmp_path)
    assert torch.equal(checkpoint.read("x.weight"), expected)
    assert torch.equal(Oracle(str(tmp_path)).decode("x.weight", (64, 32), torch.float32)[0], expected)
    assert "mislabels" in misreading(checkpoint, EngineCuts(), lambda weight: True)
    shard = load_shard(checkpoint, Layout(), packed=True)
    decodes_to(write(tmp_path / "shard", dict(shard.tensors), **shard.config), {"x.weight": expected})
    save_snapshot([shard], snapshot := tmp_path.with_name(f"{tmp_path.name}-snapshot"))
    assert torch.equal(load_shard(snapshot, Layout(), packed=True).decode("x.weight"), expected)


def test_zero_points_under_both_labels_are_refused_and_asymmetric_ones_are_believed(tmp_path):
    expected = symmetric_gptq(tmp_path, 4, {"x": 7, "y": 8})
    refused(tmp_path, r"x\.qzeros holds GPTQ v1's zero points and y\.qzeros holds v2's")
    symmetric_gptq(tmp_path, 4, {"x": 7, "y": 8}, sym=False)
    decodes_to(tmp_path, {"x.weight": expected, "y.weight": expected - 0.5})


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


def with_settings(source, **changes):
    config = open_checkpoint(source).config
    return config | {"quantization_config": config["quantization_config"] | changes}


@pytest.mark.parametrize("source", [GPTQ, AWQ], ids=["gptq", "awq"])
def test_a_rotation_at_inference_is_refused(source):
    for changes in ({"rotation": "hadamard"}, {"meta": {"rotation": "random"}}, {"online_hadamard": True}):
        refused(source, "must run at inference", config=with_settings(source, **changes))
    assert quietly(source, config=with_settings(source, rotation=None)).weights


@pytest.mark.parametrize("name", [name for name in REFERENCES | MORE if not name.startswith(("bf16", "mistral"))])
def test_an_unknown_setting_is_reported_and_known_ones_are_not(name):
    source = (REFERENCES | MORE)[name]
    if "quantization_config" in quietly(source).config:
        quietly(source, config=with_settings(source, scale_power=None, damp_percent=0.1))
        with pytest.warns(UserWarning, match="does not know the setting owner"):
            open_checkpoint(source, config=with_settings(source, owner="me"))
        refused(source, "scale_power.*unknown_settings", config=with_settings(source, scale_power=2))


def test_an_unknown_setting_is_found_within_a_section(moe):
    config = open_checkpoint(moe).config
    config["quantization_config"]["config_groups"]["group_0"]["weights"]["codebook"] = "nf3"
    refused(moe, r"config_groups\.group_0\.weights\.codebook", config=config)
    with pytest.warns(UserWarning, match=r"dynamic\.x\.adapter"):
        open_checkpoint(GPTQ, config=with_settings(GPTQ, dynamic={"x": {"adapter": {"rank": 8}}}))


def stacked(folder, names, fused=True, parts=None):
    """Stack each part of the experts. Returns the values that each stack must have, from the separate modules."""
    before, expected = read_all(open_checkpoint(folder)), {}
    modules = {"gate_up": ("gate", "up"), "down": ("down",)} if fused else {x: (x,) for x in ("gate", "up", "down")}
    with edited_tensors(folder) as tensors:
        own = {name: tensors.pop(name) for name in list(tensors) if ".experts." in name}
        for layer in {name.split(".mlp.")[0] for name in own}:
            for stack, members in modules.items():

                def stack_of(source, part, layer=layer, members=members):
                    experts = ([source[f"{layer}.mlp.experts.{e}.{x}_proj.{part}"] for x in members] for e in range(4))
                    return torch.stack([torch.cat(each) if len(each) > 1 else each[0] for each in experts])

                for part in parts or {name.rpartition(".")[2] for name in own} - {"weight_shape"}:
                    tensors[names(layer, stack, part)] = stack_of(own, part)
                expected[names(layer, stack, "weight")] = stack_of(before, "weight")
    return expected


@pytest.mark.parametrize("joint", ["_", "_weight_"])
def test_stacks_of_packed_integers_with_no_shapes(joint, tmp_path):
    def names(layer, stack, part):
        return f"{layer}.mlp.experts.{stack}_proj{part.removeprefix('weight').replace('_', joint, 1)}"

    folder = write_moe(tmp_path / "in", 4, symmetric=True, moe_intermediate_size=64)
    decodes_to(folder, expected := stacked(folder, names), Layout(tp=2))
    export_checkpoint(folder, tmp_path / "out", "bf16")
    down = stored_tensors(tmp_path / "out")[f"{EXPERTS}.1.down_proj.weight"]
    assert torch.equal(down, expected[f"{EXPERTS}.down_proj"][1])
    export_checkpoint(folder, tmp_path / "like", folder)
    assert stored_tensors(tmp_path / "like").keys() == stored_tensors(folder).keys()


@pytest.fixture
def nvfp4(tmp_path):
    """Its gate and up have different global scales."""
    with warnings.catch_warnings(action="ignore"):
        export_checkpoint(write_moe(tmp_path / "in", moe_intermediate_size=64), tmp_path / "nvfp4", "nvfp4")
    with edited_tensors(tmp_path / "nvfp4") as tensors:
        tensors |= {name: each * 1.7 for name, each in tensors.items() if name.endswith("up_proj.weight_global_scale")}
    return tmp_path / "nvfp4"


def test_stacks_of_nvfp4_have_a_scale_for_each_expert_and_half(nvfp4, kernel, tmp_path):
    expected = stacked(nvfp4, lambda layer, stack, part: f"{layer}.mlp.experts.{stack}_proj.{part}")
    assert stored_tensors(nvfp4)[f"{EXPERTS}.gate_up_proj.weight_global_scale"].shape == (4, 2)
    export_checkpoint(nvfp4, tmp_path / "like", nvfp4)
    decodes_to(tmp_path / "like", expected)
    decodes_to(nvfp4, expected, Layout(tp=2))


def test_stacks_of_model_optimizers_linears(nvfp4):
    with edited_tensors(nvfp4) as tensors, edited_json(nvfp4 / "config.json") as config:
        config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
        for module in [name.removesuffix(".weight_packed") for name in tensors if name.endswith("_packed")]:
            tensors[f"{module}.weight"] = tensors.pop(f"{module}.weight_packed")
            tensors[f"{module}.weight_scale_2"] = 1 / tensors.pop(f"{module}.weight_global_scale")[0]
    expected = stacked(nvfp4, lambda layer, stack, part: f"{layer}.moe.{stack}_proj.{part}", fused=False)
    with edited_json(nvfp4 / "config.json") as config:
        config |= {"model_type": "step3p5", "moe_num_experts": config.pop("num_experts")}
    decodes_to(nvfp4, expected, Layout(ep=2))


def test_gpt_oss_under_its_original_names(tmp_path):
    source, stored = open_checkpoint(REFERENCES["mxfp4-gptoss"]), stored_tensors(REFERENCES["mxfp4-gptoss"])
    names = {"block.0.mlp.mlp1_weight": f"{EXPERTS}.gate_up_proj", "block.0.mlp.mlp2_weight": f"{EXPERTS}.down_proj"}
    tensors = {
        f"{own}.{part}": stored[f"{usual}_{part}"] for own, usual in names.items() for part in ("blocks", "scales")
    }
    decodes_to(write(tmp_path, tensors), {own: source.read(usual).mT for own, usual in names.items()})


@pytest.mark.parametrize(
    "name", ["experts.gate_up_proj_packed", "mlp.w1_codes", "q_proj.W_q", "q_proj.weight._data", "q_proj.trellis", "w2"]
)
def test_integers_where_a_weight_belongs_are_refused(name, tmp_path):
    write(tmp_path, {f"model.layers.0.{name}": torch.zeros(4, 8, 8, dtype=torch.int32)})
    refused(tmp_path, re.escape(name))
    assert main(["check", str(tmp_path)]) == 1


def test_integer_tables_pass_and_other_integers_are_reported(tmp_path):
    tables = {"layers.0.ffn.gate.tid2eid": torch.int32, "h.0.attn.bias": torch.uint8, "rope.position_ids": torch.int64}
    tensors = {name: torch.ones(4, 2, dtype=dtype) for name, dtype in tables.items()}
    assert_same_weights(read_all(quietly(write(tmp_path, tensors))), tensors)
    with pytest.warns(UserWarning, match=r"the integer tensor layers\.0\.lut"):
        open_checkpoint(write(tmp_path, {"layers.0.lut": torch.ones(4, 2, dtype=torch.uint8)}))


def test_a_file_that_the_index_omits_is_named(tmp_path):
    folder = split_in_two(copy_of(AWQ, tmp_path))
    for name in ("adapter_model", "consolidated"):
        save_file({name: torch.ones(2)}, folder / f"{name}.safetensors")
    quietly(folder)
    save_file({"mtp.fc.weight": torch.ones(2)}, folder / "mtp.safetensors")
    with pytest.warns(UserWarning, match=r": mtp\.safetensors is not in the index"):
        open_checkpoint(folder)


def test_one_of_two_copies_is_read(tmp_path):
    write(tmp_path, {"model.norm.weight": torch.ones(2)})
    save_file({"norm.weight": torch.ones(2)}, tmp_path / "consolidated.safetensors")
    assert list(quietly(tmp_path).weights) == ["model.norm.weight"]
    (tmp_path / "params.json").write_text('{"dim": 2}')
    assert (list(quietly(tmp_path).weights), quietly(tmp_path).config) == (["model.norm.weight"], {})
    assert quietly(tmp_path / "consolidated.safetensors").config == {"dim": 2}


@pytest.mark.parametrize("pattern", ["model-00001-TP-00{}", "consolidated.0{}", "model-rank-{}-part-0", "model{}-mp2"])
def test_files_that_are_split_per_rank_are_called_so(pattern, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    for rank in range(2):
        save_file({f"{EXPERTS}.0.w1.weight": torch.ones(2, 2)}, tmp_path / f"{pattern.format(rank)}.safetensors")
    refused(tmp_path, "split per rank")


@pytest.mark.parametrize("fmt", ["float8_e4m3fn", "torch.float8_e4m3fn", "E4M3"])
def test_fp8_has_several_spellings(fmt, tmp_path):
    settings = {"quant_method": "fp8", "fmt": fmt, "weight_block_size": [128, 128]}
    write(tmp_path, named("x", {"weight": CODES, "weight_scale_inv": torch.ones(3, 2)}), quantization_config=settings)
    decodes_to(tmp_path, {"x.weight": CODES.float()})


@pytest.mark.parametrize("path", [["llm_config"], ["language_config"], ["thinker_config", "text_config"]], ids=str)
def test_the_settings_may_be_in_the_language_models_section(path, tmp_path):
    config = (source := open_checkpoint(AWQ)).config
    for key in reversed(path):
        config = {"model_type": "internvl_chat", key: config}
    write(tmp_path, {f"language_model.{name}": each for name, each in stored_tensors(AWQ).items()}, **config)
    decodes_to(tmp_path, {f"language_model.{name}": each for name, each in read_all(source).items()})
    assert "quantization_config" not in json.dumps(load_shard(tmp_path, Layout()).config)


@pytest.mark.parametrize(
    ("source", "file", "settings"),
    [
        (GPTQ, "quantize_config.json", {"bits": 3, "group_size": 32, "sym": False, "damp_percent": 0.01}),
        (AWQ, "quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}),
    ],
    ids=["gptq", "awq"],
)
def test_the_settings_may_be_in_a_file_of_their_own(source, file, settings, tmp_path):
    config = open_checkpoint(source).config
    del config["quantization_config"]
    (write(tmp_path, stored_tensors(source), **config) / file).write_text(json.dumps(settings))
    decodes_to(tmp_path, read_all(open_checkpoint(source)))
    assert main(["check", str(tmp_path)]) == 0


def test_such_a_file_may_not_contradict_the_config_and_is_ignored_beside_dense_weights(tmp_path):
    side = (folder := copy_of(GPTQ, tmp_path)) / "quantize_config.json"
    for settings, message in (
        ({"checkpoint_format": "gptq_v2"}, "says gptq_v2"),
        ({"rotation": "hadamard"}, "rotation"),
    ):
        side.write_text(json.dumps(settings))
        refused(folder, message)
    dense = write(tmp_path / "dense", {"x.weight": torch.ones(2, 2)})
    (dense / side.name).write_text('{"bits": 4, "checkpoint_format": "marlin"}')
    assert quietly(dense).config == {}


def test_transformers_name_for_an_input_scale_is_known(tmp_path):
    parts = {"weight": CODES, "weight_scale_inv": torch.tensor(0.5), "activation_scale": torch.tensor(0.123)}
    write(tmp_path / "in", named("x", parts), dtype="bfloat16", quantization_config={"quant_method": "fp8"})
    assert torch.equal(open_checkpoint(tmp_path / "in").read("x.activation_scale"), parts["activation_scale"])
    with pytest.warns(UserWarning, match="1 scales for activations"):
        export_checkpoint(tmp_path / "in", tmp_path / "out", "bf16")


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
