"""A preset that can hold a source's codes and scales gives exactly its values, by the independent decoders."""

import pytest
import torch
import torch.distributed as dist

from shardload import CheckpointError, export_checkpoint, from_pretrained, open_checkpoint
from shardload.verify.oracle import Oracle
from tests.support.checking import assert_same_weights, stored_tensors
from tests.support.exports import warnings_of
from tests.support.making import DOWN, MORE, REFERENCES, copy_of, edited_tensors, write_moe
from tests.support.models import TOKENS, error_of, tiny_model
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*(quantizes activations|scales for activations|transformers will not)")

SOURCES = REFERENCES | MORE
GPTQ, AWQ = "gptq-qwen3_moe-w3-g32-asym-v1-gptqmodel", "awq-qwen3_moe-w4-g32-asym"
GLM, SYMMETRIC_GPTQ = "ct-glm_moe_dsa-w3a16-g32-asym", "autoround-qwen3_moe-w4-sym-mixed"
ZEROS = {"symmetric": False}


def decoded(folder):
    """Each quantized weight in float32."""
    oracle, weights = Oracle(str(folder)), open_checkpoint(folder).weights
    names = [name for name, weight in weights.items() if weight.encoding.quantized]
    return {name: oracle.decode(name, weights[name].shape, torch.float32)[0] for name in names}


def assert_equal_values(first, second):
    assert first
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


@pytest.mark.parametrize(
    ("name", "form", "options"),
    [
        (AWQ, "w4a16", {"group_size": 32} | ZEROS),
        (AWQ, "w5a16", {"group_size": 16}),
        (GPTQ, "w3a16", {"group_size": 32} | ZEROS),
        (GPTQ, "w4a16", {"group_size": 32}),
        (GLM, "w4a16", {"group_size": 32, "include": ["*.indexer.wq_b", "*.indexer.wk"]} | ZEROS),
        ("ct-qwen3_moe-w3a16-g32-asym-aligned-old", "w7a16", {"group_size": 8} | ZEROS),
        (SYMMETRIC_GPTQ, "w8a16", {"group_size": 32}),
        ("quark-qwen3_moe-int4-g32", "w4a16", {"group_size": 32}),
        ("mistral-moe-fp8-tensor", "fp8_block", {}),
        ("mistral-moe-fp8-tensor", "fp8_dynamic", {}),
        ("modelopt-gptoss-fp8_pc_pt", "fp8_pc_pt", {}),
    ],
)
def test_other_producers_weights_are_copied(name, form, options, kernel, tmp_path):
    assert "requantizing" not in warnings_of(SOURCES[name], tmp_path, form, **options)
    assert_equal_values(decoded(SOURCES[name]), decoded(tmp_path))


@pytest.mark.parametrize(
    ("first", "second", "options"),
    [
        ("w4a16", "w4a16", {}),
        ("w4a16", "w6a16", {"group_size": 32} | ZEROS),
        ("fp8_dynamic", "fp8_pc_pt", {}),
        ("fp8_pc_pt", "fp8_dynamic", {}),
        ("fp8_block", "fp8_block", {}),
        ("nvfp4", "nvfp4", {}),
        ("mxfp4", "mxfp4", {}),
        ("mxfp4", "mxfp8", {}),
        ("mxfp8", "mxfp8", {}),
    ],
)
def test_searched_scales_survive_a_second_export(first, second, options, tmp_path):
    tiny_model("llama", hidden_size=256, head_dim=32, intermediate_size=384).bfloat16().save_pretrained(tmp_path / "in")
    export_checkpoint(tmp_path / "in", tmp_path / "first", first, search_scales=True)
    assert not warnings_of(tmp_path / "first", tmp_path / "second", second, search_scales=True, **options)
    assert_equal_values(decoded(tmp_path / "first"), decoded(tmp_path / "second"))


@pytest.mark.parametrize(
    ("name", "forms", "tolerance"),
    [
        ("modelopt-llama4-fp8_pc_pt_forced2d", ["fp8_dynamic", "fp8_pc_pt"], 0),
        ("modelopt-llama4-nvfp4", ["nvfp4"], 2**-22),  # its global scales are inverted
    ],
)
def test_experts_are_copied_out_of_stacks_and_into_them(name, forms, tolerance, tmp_path):
    source = SOURCES[name]
    for form in forms:
        assert "requantizing" not in warnings_of(source, tmp_path / form, form, include=["*.self_attn"])
        source = tmp_path / form
    before, after = (
        from_pretrained(folder, dtype=torch.float32, device="cpu").state_dict() for folder in (SOURCES[name], source)
    )
    torch.testing.assert_close(after, before, rtol=tolerance, atol=0)


@pytest.mark.parametrize(
    ("name", "form", "options"),
    [
        (AWQ, "w4a16", {"group_size": 32}),
        (AWQ, "w3a16", {"group_size": 32} | ZEROS),
        (AWQ, "w8a16", {"group_size": -1} | ZEROS),
        (AWQ, "mxfp4", {}),
        ("ct-qwen3_moe-w4a16-g32-asym-gidx-old", "w4a16", {"group_size": 32} | ZEROS),
    ],
)
def test_a_conversion_that_must_round_warns(name, form, options, tmp_path):
    assert "requantizing adds a second error" in warnings_of(SOURCES[name], tmp_path, form, **options)


def test_transformers_reads_scales_that_keep_the_sources_dtype(tmp_path):
    from transformers import AutoModelForCausalLM, CompressedTensorsConfig

    export_checkpoint(SOURCES[GPTQ], tmp_path, "w4a16", group_size=32)
    assert stored_tensors(tmp_path)[f"{DOWN}_scale"].dtype == torch.float16
    theirs = AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=CompressedTensorsConfig(dequantize=True)
    )
    ours = from_pretrained(SOURCES[GPTQ], dtype=torch.float32, device="cpu").state_dict()
    assert all(error_of(tensor.float(), ours[name]) < 2**-7 for name, tensor in theirs.state_dict().items())
    assert theirs(TOKENS).logits.isfinite().all()


def export_on_rank(rank, source, destination):
    return export_checkpoint(source, destination, "w5a16", group_size=16, group=dist.group.WORLD, **ZEROS)


def test_the_copy_depends_on_neither_tiles_nor_ranks(tmp_path, monkeypatch):
    (report, _) = on_ranks(2, export_on_rank, SOURCES[GPTQ], tmp_path / "ranks")
    assert set(report.errors.values()) == {0}
    monkeypatch.setattr("shardload.exporting.write.STAGING_BYTES", 64_000)
    export_checkpoint(SOURCES[GPTQ], tmp_path / "tiles", "w5a16", group_size=16, **ZEROS)
    assert_same_weights(stored_tensors(tmp_path / "tiles"), stored_tensors(tmp_path / "ranks"))
    assert_equal_values(decoded(SOURCES[GPTQ]), decoded(tmp_path / "tiles"))


@pytest.mark.parametrize(("form", "part"), [("w4a16", "_scale"), ("fp8_dynamic", "_scale"), ("fp8_dynamic", "")])
def test_a_nan_is_not_copied(form, part, tmp_path):
    source, options = tmp_path / "first", {"group_size": 32} if form == "w4a16" else {}
    warnings_of(write_moe(tmp_path / "in"), source, form, **options)
    with edited_tensors(source) as tensors:
        tensors[DOWN + part][3, 0] = torch.nan
    with pytest.raises(CheckpointError, match=f"{DOWN} has a NaN"):
        export_checkpoint(source, tmp_path / "second", form, **options)


@pytest.mark.parametrize(
    ("name", "part", "message"),
    [(GPTQ, "g_idx", "shuffles its groups"), ("quark-qwen3_moe-int4-g32", "weight_zero_point", "zero points are not")],
)
def test_parts_that_contradict_the_config_are_not_dropped(name, part, message, tmp_path):
    source = copy_of(SOURCES[name], tmp_path)
    with edited_tensors(source) as tensors:
        tensors[f"model.layers.0.self_attn.q_proj.{part}"].view(-1)[0] = 1
    with pytest.raises(CheckpointError, match=f"q_proj.weight .*{message}"):
        export_checkpoint(source, tmp_path / "out", "w4a16", group_size=32)
