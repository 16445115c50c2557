"""The formats that shardload only reads: cut, packed, in snapshots, and as the source of exports and engines."""

import warnings

import pytest
import torch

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
from tests.formats.helpers import (
    AUTO_ROUND,
    DEEPSEEK,
    FP4,
    INT8,
    MIMO,
    NF4,
    QUARK,
    saved,
)
from tests.support.checking import assert_same_weights, read_all, same_bits, stored_tensors, take
from tests.support.making import MORE


def quark_weight(**changes):
    return {"global_quant_config": {"weight": {"dtype": "int4", "qscheme": "per_group", "group_size": 32} | changes}}


@pytest.mark.parametrize("name", MORE)
def test_no_setting_is_unknown_and_every_command_takes_it(name, capsys):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        open_checkpoint(MORE[name])
    assert main(["check", str(MORE[name]), "--deep"]) == 0, capsys.readouterr().out
    assert main(["load", str(MORE[name]), "--verify", "--device=cpu"]) == 0


@pytest.mark.parametrize("layout", [Layout(tp=2), Layout(ep=2), Layout(tp=2, ep=2), Layout(etp=3)], ids=str)
@pytest.mark.parametrize("name", MORE)
def test_dense_shards_are_boxes_of_the_whole(name, layout):
    whole, rank = read_all(checkpoint := open_checkpoint(MORE[name])), layout.world_size - 1
    shard = load_shard(checkpoint, layout, rank=rank)
    assert_same_weights(shard.tensors, {key: take(whole[key], region) for key, region in shard.regions.items()})
    matrices = [key for key in whole if ".experts." in key and key.endswith("weight")]
    held, total = (
        sum(tensors[key].numel() for key in matrices if key in tensors) for tensors in (shard.tensors, whole)
    )
    assert held <= total / 2
    attention = [key for key in whole if key.endswith(("o_proj.weight", "wo.weight", "wo_b.weight"))]
    assert layout.tp == 1 or all(shard.tensors[key].numel() < whole[key].numel() for key in attention)


@pytest.mark.parametrize("name", MORE)
def test_a_whole_packed_shard_has_the_stored_bytes(name):
    shard, stored = load_shard(MORE[name], Layout(), packed=True), stored_tensors(MORE[name])
    quantized = [weight for weight in open_checkpoint(MORE[name]).weights.values() if "/" in weight.format]
    assert shard.tensors.keys() == stored.keys()
    assert all(
        same_bits(shard.tensors[part.name], stored[part.name]) for weight in quantized for part in weight.parts.values()
    )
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
    assert {key: weight.format for key, weight in again.weights.items()} == {
        key: weight.format for key, weight in source.weights.items()
    }
    assert again.config.get("expert_dtype") == source.config.get("expert_dtype")
    for key, values in read_all(source, dtype=torch.float32).items():
        assert torch.equal(again.read(key, dtype=torch.float32), values), key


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
    dense, packed = (from_pretrained(MORE[name], device="cpu", packed=packed) for packed in (False, True))
    tokens = torch.arange(12)[None]
    torch.testing.assert_close(packed(tokens).logits, dense(tokens).logits, atol=0.02, rtol=0.02)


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
