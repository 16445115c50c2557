"""The formats that shardload only reads: cut, packed, in snapshots, and as the source of exports and engines."""

import json
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardload import (
    CheckpointError,
    Layout,
    LayoutError,
    WeightSync,
    export_checkpoint,
    from_pretrained,
    from_tensors,
    load_shard,
    open_checkpoint,
    save_snapshot,
)
from shardload.cli.main import main
from shardload.verify.oracle import Oracle
from tests.support.checking import assert_same_weights, read_all, same_bits, stored_tensors, take
from tests.support.making import MORE, copy_of, edited_json, edited_tensors, named, write

DEEPSEEK, MIMO, MISTRAL = "fp4-deepseek_v4-native", "mxfp4-mimo_v2-fused-qkv", "mistral-moe-fp8-tensor"
FP4, NF4, INT8 = (f"bnb-qwen3_moe-{each}" for each in ("fp4", "nf4-double", "int8"))
QUARK, AUTO_ROUND = "quark-qwen3_moe-int4-g32", "autoround-qwen3_moe-w4-sym-mixed"
DOWN = "model.layers.0.mlp.experts.0.down_proj"


def saved(shard, folder):
    """A packed shard as a checkpoint of its own."""
    return write(folder, dict(shard.tensors), **shard.config)


@pytest.mark.parametrize("name", MORE)
def test_no_setting_is_unknown_and_every_command_takes_it(name, capsys):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        open_checkpoint(MORE[name])
    assert main(["check", str(MORE[name]), "--deep"]) == 0, capsys.readouterr().out
    assert main(["load", str(MORE[name]), "--verify", "--device=cpu"]) == 0


@pytest.mark.parametrize(
    "layout", [Layout(tp=2), Layout(ep=2), Layout(tp=2, ep=2, cut_all=True), Layout(etp=3)], ids=str
)
@pytest.mark.parametrize("name", MORE)
def test_dense_shards_are_boxes_of_the_whole(name, layout):
    whole, rank = read_all(checkpoint := open_checkpoint(MORE[name])), layout.world_size - 1
    shard = load_shard(checkpoint, layout, rank=rank)
    assert_same_weights(shard.tensors, {key: take(whole[key], each) for key, each in shard.regions.items()})
    matrices = [key for key in whole if ".experts." in key and key.endswith("weight")]
    held, total = (sum(each[key].numel() for key in matrices if key in each) for each in (shard.tensors, whole))
    assert held <= total / 2
    attention = [key for key in whole if key.endswith(("o_proj.weight", "wo.weight", "wo_b.weight"))]
    assert not layout.cut_all or all(shard.tensors[key].numel() < whole[key].numel() for key in attention)


@pytest.mark.parametrize("name", MORE)
def test_a_whole_packed_shard_has_the_stored_bytes(name):
    shard, stored = load_shard(MORE[name], Layout(), packed=True), stored_tensors(MORE[name])
    quantized = [each for each in open_checkpoint(MORE[name]).weights.values() if "/" in each.format]
    assert shard.tensors.keys() == stored.keys()
    assert all(same_bits(shard.tensors[x.name], stored[x.name]) for each in quantized for x in each.parts.values())
    assert shard.config == open_checkpoint(MORE[name]).config


@pytest.mark.parametrize("stack", [False, True])
@pytest.mark.parametrize("name", MORE)
def test_packed_shards_and_their_snapshots_decode_to_the_dense_ones(name, stack, tmp_path):
    is_cuttable = name not in (NF4, FP4)  # their experts are one block wide, or their blocks run across rows
    align = "group" if name.startswith("mxfp8") else 1
    layout = Layout(tp=2, cut_all=True, align=align) if is_cuttable and not stack else Layout(ep=2)
    options = {"packed": True, "regrid": True, "stack_experts": stack and "sym-mixed" not in name}
    shards = [load_shard(MORE[name], layout, rank=rank, **options) for rank in range(2)]
    save_snapshot(shards, tmp_path / "snapshot")
    dense = load_shard(MORE[name], layout, rank=1, stack_experts=options["stack_experts"]).tensors
    for shard in (shards[1], load_shard(tmp_path / "snapshot", layout, rank=1, **options)):
        assert_same_weights({key: shard.decode(key) for key in dense}, dense)
    if not stack and name != MIMO:  # the independent decoders read the shard by its own config
        oracle = Oracle(str(saved(shards[1], tmp_path / "shard")))
        for key, values in dense.items():
            assert torch.equal(oracle.decode(key, values.shape, values.dtype)[0], values), key


@pytest.mark.parametrize("style", ["colwise", "rowwise"])
@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16, torch.float32], ids=str)
def test_a_slice_of_bitsandbytes_states_its_own_shape(storage, style, kernel, tmp_path):
    module = "model.layers.0.self_attn.q_proj"
    tensors = {key: each for key, each in stored_tensors(MORE[FP4]).items() if key.startswith(module)}
    tensors[f"{module}.weight"] = tensors[f"{module}.weight"].flatten().view(storage)[:, None]
    settings = {"quant_method": "bitsandbytes", "bnb_4bit_quant_storage": str(storage).removeprefix("torch.")}
    folder = write(tmp_path / "one", tensors, dtype="bfloat16", quantization_config=settings)
    expected = open_checkpoint(MORE[FP4]).read(f"{module}.weight").chunk(2, int(style == "rowwise"))[1]
    shard = load_shard(folder, Layout(tp=2, rules={module: style}), rank=1, packed=True)
    state = json.loads(bytes(shard.tensors[f"{module}.weight.quant_state.bitsandbytes__fp4"].tolist()))
    assert state["shape"] == list(expected.shape)
    assert shard.config["quantization_config"]["bnb_4bit_quant_storage"] == "uint8"
    alone = Oracle(str(saved(shard, tmp_path / "shard")))
    assert torch.equal(alone.decode(f"{module}.weight", expected.shape, torch.bfloat16)[0], expected)


@pytest.mark.parametrize(
    ("name", "layout", "message"),
    [
        (NF4, Layout(tp=2), "run across its rows"),
        (FP4, Layout(etp=2), "inside a group of 64"),
        (DEEPSEEK, Layout(etp=3), "inside a group of 32"),
        (MIMO, Layout(tp=8, ep=4, rules={"*.qkv_proj": "colwise", "*.o_proj": "replicate"}), "restart every 264 rows"),
    ],
)
def test_a_cut_that_the_format_cannot_express_is_refused(name, layout, message):
    with pytest.raises(LayoutError, match=message):
        load_shard(MORE[name], layout, rank=0, packed=True, regrid=True)


@pytest.mark.parametrize("name", MORE)
def test_it_is_a_source_for_exports(name, tmp_path):
    export_checkpoint(MORE[name], tmp_path, "bf16")
    exported, oracle = open_checkpoint(tmp_path), Oracle(str(MORE[name]))
    assert not {"quantization", "quantization_config", "expert_dtype"} & exported.config.keys()
    assert (tmp_path / "params.json").exists() == name.startswith("mistral") != (tmp_path / "config.json").exists()
    assert main(["diff", str(tmp_path), str(MORE[name]), "--tolerance=0.004"]) == 0
    for key, values in stored_tensors(tmp_path).items():
        if "att" in key:
            assert torch.equal(values, oracle.decode(key, values.shape, values.dtype)[0]), key


@pytest.mark.parametrize("name", [name for name in MORE if not name.startswith("bnb")])
@pytest.mark.filterwarnings("ignore:The export takes")
def test_an_export_like_itself_keeps_its_values_and_its_config(name, tmp_path):
    source = open_checkpoint(MORE[name])
    export_checkpoint(source, tmp_path, source)
    again = open_checkpoint(tmp_path)
    assert {key: x.format for key, x in again.weights.items()} == {key: x.format for key, x in source.weights.items()}
    assert again.config.get("expert_dtype") == source.config.get("expert_dtype")
    for key, values in read_all(source, dtype=torch.float32).items():
        assert torch.equal(again.read(key, dtype=torch.float32), values), key


@pytest.mark.filterwarnings("ignore")
def test_a_block_fp8_export_of_mimo_restarts_its_blocks_and_mistrals_can_be_overwritten(tmp_path):
    export_checkpoint(MORE[MIMO], tmp_path / "mimo", "fp8_block")
    assert stored_tensors(tmp_path / "mimo")["model.layers.0.self_attn.qkv_proj.weight_scale_inv"].shape == (12, 1)
    export_checkpoint(MORE[MISTRAL], folder := tmp_path / "mistral", "bf16", max_file_bytes=100_000)
    assert (folder / "consolidated.safetensors.index.json").exists()
    export_checkpoint(MORE[MISTRAL], folder, "w8a16", group_size=32, overwrite=True)
    assert {path.name for path in folder.iterdir()} == {"params.json", "consolidated.safetensors"}
    assert open_checkpoint(folder).weights["layers.0.experts.0.w1.weight"].format.startswith("compressed-tensors")


def test_what_is_only_read_is_not_written(tmp_path):
    with pytest.raises(LayoutError, match="bitsandbytes/int8-channel, which shardload reads but does not write"):
        export_checkpoint(MORE[INT8], tmp_path / "out", MORE[INT8])
    shard, source = load_shard(MORE[FP4], Layout(), packed=True), open_checkpoint(MORE[FP4])
    with pytest.raises(LayoutError, match="which a sync cannot write"):
        WeightSync(shard, from_tensors(read_all(source), source.config))
    with pytest.raises(LayoutError, match="destination, which comes first"):
        WeightSync({}, shard)


@pytest.mark.parametrize("name", [NF4, FP4, QUARK])
def test_a_model_with_packed_experts_gives_the_dense_models_logits(name):
    dense, packed = (from_pretrained(MORE[name], device="cpu", packed=each) for each in (False, True))
    tokens = torch.arange(12)[None]
    torch.testing.assert_close(packed(tokens).logits, dense(tokens).logits, atol=0.02, rtol=0.02)


def fp8_module(scale_name, scales, rows=256, columns=128):
    codes = (torch.randn(rows, columns, generator=torch.Generator().manual_seed(0)) * 50).to(torch.float8_e4m3fn)
    return codes.float(), named("x", {"weight": codes, scale_name: scales})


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


@pytest.mark.parametrize("order", ["order", "reorder"])
def test_quarks_integers_per_channel_are_not_transposed(order, kernel, tmp_path):
    def packed(values):
        slots = [0, 2, 4, 6, 1, 3, 5, 7] if order == "reorder" else range(8)
        return sum((values[..., slot::8] & 15) << 4 * at for at, slot in enumerate(slots)).int()

    codes, zeros, scales = torch.randint(16, (16, 64)), torch.randint(16, (16,)), torch.rand(16)
    parts = {"weight": packed(codes), "weight_zero_point": packed(zeros), "weight_scale": scales}
    settings = {"global_quant_config": {"weight": {"dtype": "uint4", "qscheme": "per_channel", "ch_axis": 0}}}
    settings |= {"quant_method": "quark", "export": {"pack_method": order}}
    write(tmp_path, named("x", parts), quantization_config=settings)
    expected = (codes - zeros[:, None]) * scales[:, None]
    assert torch.equal(open_checkpoint(tmp_path).read("x.weight"), expected)
    shard = load_shard(tmp_path, Layout(tp=4, rules={"x": "colwise"}), rank=1, packed=True)
    assert torch.equal(shard.decode("x.weight"), expected[4:8])


def test_quarks_last_word_of_outputs_may_be_partly_filled(kernel, tmp_path):
    module, source = "model.layers.0.self_attn.k_proj", open_checkpoint(MORE[QUARK])
    tensors = {key: each for key, each in stored_tensors(MORE[QUARK]).items() if key.startswith(module)}
    tensors[f"{module}.weight_scale"] = tensors[f"{module}.weight_scale"][:, :60]
    write(tmp_path, tensors, quantization_config=source.config["quantization_config"])
    assert torch.equal(open_checkpoint(tmp_path).read(f"{module}.weight"), source.read(f"{module}.weight")[:60])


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


def test_an_auto_round_key_is_a_name_unless_it_has_a_sign_of_a_regex(tmp_path):
    folder = copy_of(MORE[AUTO_ROUND], tmp_path)
    with edited_json(folder / "config.json") as config:
        extra = config["quantization_config"]["extra_config"]
        for key in [key for key in extra if "attn" in key]:
            del extra[key]
        extra |= {r"attn\.[qkvo]_": {"bits": 8, "group_size": 64}, "model.layers.0.mlp.experts.0.gate": {"bits": 2}}
        extra |= {r"1\.down_proj$": {"bits": 8}}  # the exact name wins
        del config["quantization_config"]["packing_format"]
    assert_same_weights(read_all(open_checkpoint(folder)), read_all(open_checkpoint(MORE[AUTO_ROUND])))


def quark_weight(**changes):
    return {"global_quant_config": {"weight": {"dtype": "int4", "qscheme": "per_group", "group_size": 32} | changes}}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (QUARK, quark_weight(dtype="int3"), "int3"),
        (QUARK, quark_weight(ch_axis=0), "ch_axis 0"),
        (QUARK, {"global_quant_config": {"weight": [{"dtype": "fp8_e4m3"}, {"dtype": "int4"}]}}, "2 stages"),
        (QUARK, {"algo_config": [{"name": "rotation", "r1": True, "r4": True}]}, "online rotation"),
        (QUARK, {"algo_config": [{"name": "svdquant"}]}, "svdquant"),
        (QUARK, {"export": {"weight_format": "fake_quantized"}}, "fake_quantized"),
        (QUARK, {"exclude": ["*.down_proj"]}, "excludes it"),
        (AUTO_ROUND, {"data_type": "mx_fp"}, "mx_fp"),
        (AUTO_ROUND, {"packing_format": "auto_round:llm_compressor"}, "llm_compressor"),
        (AUTO_ROUND, {"rotation_config": {"hadamard_type": "random"}}, "rotation_config"),
        (AUTO_ROUND, {"packing_format": None, "backend": "auto_round:exllamav2", "sym": False}, "no packing_format"),
        (MIMO, {"store_dtype": "nvfp4"}, "store_dtype 'nvfp4'"),
        (MIMO, {"store_dtype": None}, "uint8"),
        (MIMO, {"quant_method": "mxfp8", "moe_quant_algo": "INT3"}, "moe_quant_algo"),
    ],
)
def test_what_is_not_read_is_refused_by_name(name, changes, message):
    config = open_checkpoint(MORE[name]).config
    config["quantization_config"] |= changes
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(MORE[name], config=config)


def test_quarks_folded_algorithms_load():
    config = open_checkpoint(MORE[QUARK]).config
    config["quantization_config"]["algo_config"] = [{"name": "awq"}, {"name": "rotation", "r1": True, "r2": True}]
    assert_same_weights(read_all(open_checkpoint(MORE[QUARK], config=config)), read_all(open_checkpoint(MORE[QUARK])))


def test_mlx_is_refused_by_name(tmp_path):
    parts = {"weight": torch.zeros(8, 8, dtype=torch.uint32), "scales": torch.ones(8, 1), "biases": torch.ones(8, 1)}
    settings = {"bits": 4, "group_size": 64, "mode": "affine"}
    with pytest.raises(CheckpointError, match="MLX"):
        open_checkpoint(write(tmp_path, named("x", parts), quantization=settings, quantization_config=settings))


def as_bytes(text):
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


STATE = "weight.quant_state.bitsandbytes__fp4"


@pytest.mark.parametrize(
    ("name", "part", "tensor", "message"),
    [
        (INT8, "weight_format", torch.tensor(2, dtype=torch.uint8), "tiled order"),
        (FP4, STATE, None, "lacks its quant_state"),
        (FP4, STATE, as_bytes("{"), "not bitsandbytes' JSON"),
        (FP4, STATE, as_bytes('{"blocksize": 64, "shape": [128, 128]}'), r"would be \(8192, 1\)"),
        (FP4, STATE, as_bytes(" " * 5000), "5,000 bytes"),
        (FP4, "weight.quant_map", torch.zeros(15), r"would be \(16,\)"),
        (NF4, "weight.nested_absmax", torch.zeros(1), r"would be \(2,\)"),
    ],
)
def test_bad_parts_of_bitsandbytes_are_refused(name, part, tensor, message, tmp_path):
    with edited_tensors(folder := copy_of(MORE[name], tmp_path)) as tensors:
        del tensors[f"{DOWN}.{part}"]
        tensors |= {} if tensor is None else {f"{DOWN}.{part}": tensor}
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(folder)


def test_a_state_dict_of_bitsandbytes_is_a_source():
    source = open_checkpoint(MORE[NF4])
    live = from_tensors(load_file(MORE[NF4] / "model.safetensors"), source.config)
    assert_same_weights(read_all(live), read_all(source))
