"""Exports, against the producers' own files, compressed-tensors, transformers and plain torch."""

import json
import os
import re
import signal
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from shardload import CheckpointError, LayoutError, export_checkpoint, from_pretrained, from_tensors, open_checkpoint
from shardload.cli.main import main
from shardload.storage.writer import TensorWriter
from shardload.verify.oracle import Oracle
from tests.support.checking import assert_same_weights, read_all, same_bits, stored_tensors
from tests.support.making import COMMITTED, DOWN, REFERENCES, copy_of, edited_json, edited_tensors, write
from tests.support.models import FAMILIES, error_of, tiny_model
from tests.support.ranks import on_ranks, outcomes
from tests.support.running import TORCHRUN, run

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(requantizing|quantizes activations|scales for activations|You passed|transformers will not|vLLM and)"
)

LLAMA4, FORCED = COMMITTED / "bf16-llama4-modelopt-source", COMMITTED / "modelopt-llama4-fp8_pc_pt_forced2d"


@pytest.fixture(scope="module")
def dense(moe, tmp_path_factory):
    """A bf16 Qwen3-MoE whose values lie on no grid."""
    generator, config = torch.Generator().manual_seed(0), open_checkpoint(moe).config
    config.pop("quantization_config")
    noisy = {
        name: (tensor + 0.01 * torch.randn(tensor.shape, generator=generator)).bfloat16()
        for name, tensor in read_all(open_checkpoint(moe)).items()
    }
    return write(tmp_path_factory.mktemp("dense"), noisy, **config)


def export_on_rank(rank, source, destination, form, options):
    return export_checkpoint(source, destination, form, group=dist.group.WORLD, **options)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_fp8_pc_pt_equals_model_optimizers_own(ranks, tmp_path):
    reports = on_ranks(ranks, export_on_rank, LLAMA4, tmp_path, "fp8_pc_pt", {"include": ["*.self_attn"]})
    assert_same_weights(stored_tensors(tmp_path), stored_tensors(FORCED))
    assert [len(report.files) for report in reports] == [ranks] * ranks
    ours, theirs = (open_checkpoint(folder) for folder in (tmp_path, FORCED))
    assert ours.config["quantization_config"] == theirs.config["quantization_config"]
    assert ours.modelopt_config["quantization"] == theirs.modelopt_config["quantization"]


@pytest.mark.parametrize("name", ["modelopt-llama4sq-fp8_pc_pt", "mxfp4-gptoss"])
def test_bmm_experts_get_a_scale_for_each_output_channel(name, tmp_path):
    release = open_checkpoint(COMMITTED / name)
    source = read_all(release, dtype=torch.float32)  # decoded, since FP8 would be copied
    export_checkpoint(from_tensors(source, release.config | {"quantization_config": None}), tmp_path, "fp8_pc_pt")
    exported = read_all(open_checkpoint(tmp_path), dtype=torch.float32)
    stacks = [key for key in source if key.endswith("_proj")]
    assert stacks
    for key in stacks:
        peaks = source[key].abs().amax(1)
        assert torch.equal(stored_tensors(tmp_path)[f"{key}_weight_scale"], peaks / 448)
        assert ((exported[key] - source[key]).abs() <= source[key].abs() / 16 + peaks[:, None] / 448 / 1024).all()


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("bits", range(2, 9))
def test_integers_equal_compressed_tensors_own_rounding(bits, symmetric, kernel, dense, tmp_path):
    from quantizing import quantize, weight_only_scheme

    source = copy_of(dense, tmp_path)
    with edited_json(source / "config.json") as config:
        config["dtype"] = "float32"  # the library computes in the scales' dtype
    report = export_checkpoint(
        source, tmp_path / "out", f"w{bits}a16", group_size=32, symmetric=symmetric, search_scales=False
    )
    weight, ours = load_file(dense / "model.safetensors")[DOWN].float(), stored_tensors(tmp_path / "out")
    theirs = quantize(weight, weight_only_scheme(bits, 32, symmetric))
    assert_same_weights({part: ours[DOWN.replace("weight", part)] for part in theirs}, theirs)
    decoded = Oracle(str(tmp_path / "out")).decode(DOWN, weight.shape, torch.float32)[0]
    assert report.errors[DOWN] == pytest.approx(float((decoded - weight).norm() / weight.norm()), rel=1e-4)
    assert list(report.errors.values()) == sorted(report.errors.values(), reverse=True)


def test_values_at_and_between_all_fp8_codes_round_as_in_torch(kernel, tmp_path):
    codes = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (codes[1:] + codes[:-1]) / 2
    row = torch.cat([codes, ties, ties.nextafter(ties + 1), ties.nextafter(ties - 1)])
    name, weight = "model.layers.0.mlp.up_proj.weight", torch.cat([row, -row])[None]
    export_checkpoint(write(tmp_path / "in", {name: weight}), tmp_path / "out", "fp8_pc_pt")
    assert same_bits(stored_tensors(tmp_path / "out")[name], weight.to(torch.float8_e4m3fn))


def test_fp8_blocks_equal_plain_torch_also_where_they_are_short(kernel, tmp_path):
    name, weight = (
        "model.layers.0.mlp.up_proj.weight",
        torch.randn(300, 200, generator=torch.Generator().manual_seed(0)),
    )
    export_checkpoint(write(tmp_path / "in", {name: weight}), tmp_path / "out", "fp8_block")
    ours = stored_tensors(tmp_path / "out")
    for row, band in enumerate(weight.split(128)):
        for column, block in enumerate(band.split(128, 1)):
            assert ours[f"{name}_scale_inv"][row, column] == (scale := block.abs().max() / 448)
            codes = ours[name].split(128)[row].split(128, 1)[column]
            assert torch.equal(codes.float(), (block / scale).to(torch.float8_e4m3fn).float())


@pytest.mark.parametrize(
    ("family", "form"),
    [("qwen3_moe", preset) for preset in ("w4a16", "w3a16", "w8a16", "fp8_dynamic", "fp8_block")]
    + [("mixtral", "w4a16")],
)
def test_transformers_loads_a_quantized_export_to_our_values(family, form, tmp_path):
    from transformers import AutoModelForCausalLM, CompressedTensorsConfig, FineGrainedFP8Config

    sizes = {"hidden_size": 128, "head_dim": 64, "intermediate_size": 128, "moe_intermediate_size": 256}
    tiny_model(family, **sizes).bfloat16().save_pretrained(tmp_path / "in")
    export_checkpoint(tmp_path / "in", tmp_path / "out", form)
    dequantize = (FineGrainedFP8Config if form == "fp8_block" else CompressedTensorsConfig)(dequantize=True)
    theirs, info = AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", quantization_config=dequantize, output_loading_info=True
    )
    assert not info["missing_keys"]
    assert_same_weights(theirs.state_dict(), from_pretrained(tmp_path / "out", device="cpu").state_dict())


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_comes_back_in_the_names_that_it_is_published_in(family, tmp_path):
    from transformers import AutoModelForCausalLM

    model = tiny_model(family).bfloat16()
    model.save_pretrained(tmp_path / "in")
    export_checkpoint(tmp_path / "in", tmp_path / "w8", "w8a16", group_size=-1)
    export_checkpoint(tmp_path / "w8", tmp_path / "back", "bf16")
    theirs, info = AutoModelForCausalLM.from_pretrained(tmp_path / "back", output_loading_info=True)
    assert not info["missing_keys"] | info["unexpected_keys"]
    assert_same_weights(theirs.state_dict(), from_pretrained(tmp_path / "w8", device="cpu").state_dict())
    assert all(
        error_of(tensor.float(), model.state_dict()[name].float()) < 0.02
        for name, tensor in theirs.state_dict().items()
        if tensor.any()
    )
    if family != "qwen3_5_moe_text":  # published stacked, although transformers saves it otherwise
        assert stored_tensors(tmp_path / "back").keys() == stored_tensors(tmp_path / "in").keys()


@pytest.mark.parametrize("name", REFERENCES)
def test_any_checkpoint_exports_as_the_same_model(name, tmp_path):
    export_checkpoint(REFERENCES[name], tmp_path, "bf16")
    before, after = (
        from_pretrained(folder, dtype=torch.bfloat16, device="cpu") for folder in (REFERENCES[name], tmp_path)
    )
    assert_same_weights(after.state_dict(), before.state_dict())
    assert not any("/" in weight.format for weight in open_checkpoint(tmp_path).weights.values())


@pytest.mark.parametrize(
    ("source", "form"), [(LLAMA4, "fp8_pc_pt"), (LLAMA4, "w3a16"), (None, "fp8_block"), (None, "bf16")]
)
def test_the_tensors_depend_on_neither_tiles_nor_files_nor_ranks(source, form, dense, tmp_path, monkeypatch):
    source, options = source or dense, {"group_size": 16, "symmetric": False} if form == "w3a16" else {}
    export_checkpoint(source, tmp_path / "plain", form, **options)
    on_ranks(3, export_on_rank, source, tmp_path / "ranks", form, options | {"max_file_bytes": 100_000})
    monkeypatch.setattr("shardload.exporting.write.STAGING_BYTES", 64_000)
    export_checkpoint(source, tmp_path / "tiles", form, **options)
    for other in ("ranks", "tiles"):
        assert_same_weights(stored_tensors(tmp_path / other), stored_tensors(tmp_path / "plain"))
    assert (
        max(sum(tensor.nbytes for tensor in load_file(path).values()) for path in tmp_path.glob("ranks/*.safetensors"))
        <= 100_000
    )


def test_scales_that_must_be_powers_of_two_are(dense, tmp_path):
    export_checkpoint(dense, tmp_path / "like", "fp8_block")
    with edited_json(tmp_path / "like" / "config.json") as config:
        config["quantization_config"]["scale_fmt"] = "ue8m0"
    export_checkpoint(dense, tmp_path / "out", tmp_path / "like")
    exact, rounded = (stored_tensors(tmp_path / folder)[f"{DOWN}_scale_inv"] for folder in ("like", "out"))
    assert torch.equal(rounded, exact.log2().ceil().exp2())


def test_patterns_change_what_is_quantized_and_side_files_come_along(dense, tmp_path):
    source = copy_of(dense, tmp_path)
    for name in ("tokenizer.json", "recipe.yaml", "pytorch_model.bin"):
        (source / name).write_text("{}")
    usual = export_checkpoint(source, tmp_path / "usual", "fp8_dynamic").errors.keys()
    assert usual == {name for name in open_checkpoint(source).weights if name.endswith("_proj.weight")}
    changed = export_checkpoint(source, tmp_path / "out", "fp8_dynamic", include=["lm_head"], ignore=["*.self_attn"])
    assert changed.errors.keys() == {name for name in usual if "self_attn" not in name} | {"lm_head.weight"}
    assert sorted(os.listdir(tmp_path / "out")) == ["config.json", "model.safetensors", "tokenizer.json"]
    assert (
        "model.layers.1.self_attn.o_proj" in open_checkpoint(tmp_path / "out").config["quantization_config"]["ignore"]
    )


@pytest.mark.parametrize("form", ["fp8_pc_pt", "fp8_dynamic", "fp8_block", "w4a16", "bf16"])
def test_zeros_stay_zeros_and_a_nan_is_named(form, dense, tmp_path):
    source, options = copy_of(dense, tmp_path), {"group_size": 32, "symmetric": False} if form == "w4a16" else {}
    with edited_tensors(source) as tensors:
        tensors[DOWN].zero_()
    export_checkpoint(source, tmp_path / "zeros", form, **options)
    assert open_checkpoint(tmp_path / "zeros").read(DOWN).count_nonzero() == 0
    for value in (torch.nan, -torch.inf):
        with edited_tensors(source) as tensors:
            tensors[DOWN][5, 7] = value
        with pytest.raises(CheckpointError, match=f"{DOWN} has a NaN or an infinity"):
            export_checkpoint(source, tmp_path / "bad", form, **options)
    assert sorted(os.listdir(tmp_path)) == ["copy", "zeros"]


@pytest.mark.parametrize(
    ("form", "options", "message"),
    [
        ("w4a16", {"group_size": 128}, r"down_proj.weight is 96 wide, which groups of 128 do not divide.*such as 32"),
        ("w9a16", {}, "The format is none of bf16, "),
        ("w4a16", {"group_size": 0}, "group_size must be"),
        ("fp8_block", {"group_size": 64}, "are for w2a16 to w8a16"),
        ("fp8_block", {"ignore": ["*.ghost"]}, "matches no matrix"),
        ("fp8_block", {"ignore": ["*"]}, "No weight is left"),
        ("w4a16", {"ignore": [re.compile("q_proj")]}, "`ignore` takes globs"),
        ("w4a16", {"ignore": re.compile("q_proj")}, "`ignore` takes globs"),
        ("w4a16", {"include": [["lm_head"]]}, "`include` takes globs"),
        ("w4a16", {"include": 3}, "`include` takes globs"),
        ("w4a16", {"rules": ["in_out"]}, "rules must map"),
        ("w4a16", {"rules": {re.compile("experts"): "in_out"}}, "rules must map"),
        ("bf16", {"rules": {"*.experts": "sideways"}}, "rules must map"),
        ("w4a16", {"symmetric": "false"}, "`symmetric` must be True or False"),
        ("w4a16", {"symmetric": None}, "`symmetric` must be True or False"),
        ("w4a16", {"group_size": "32"}, "group_size must be"),
        ("bf16", {"group_size": torch.ones(2)}, "group_size must be"),
        ("bf16", {"max_file_bytes": 5e9}, "max_file_bytes must be"),
        ("bf16", {"max_file_bytes": 0}, "max_file_bytes must be"),
        ("bf16", {"overwrite": "false"}, "`overwrite` must be True or False"),
        (None, {}, "`format` must be"),
        (torch.bfloat16, {}, "`format` must be"),
    ],
)
def test_what_cannot_be_written_is_refused(form, options, message, dense, tmp_path):
    with pytest.raises((LayoutError, CheckpointError), match=message):
        export_checkpoint(dense, tmp_path / "out", form, **options)
    assert not os.listdir(tmp_path)


def test_options_may_be_none_generators_or_numpy_values(dense, tmp_path):
    plain = {"group_size": 32, "symmetric": False, "ignore": ["*.q_proj"]}
    export_checkpoint(dense, tmp_path / "plain", "w4a16", **plain)
    for options in (
        {"group_size": np.int64(32), "symmetric": np.False_, "ignore": iter(["*.q_proj"]), "include": None},
        {"symmetric": 0, "ignore": "*.q_proj", "rules": [], "max_file_bytes": np.int64(10**9)},
    ):
        export_checkpoint(dense, tmp_path / "out", "w4a16", overwrite=1, **plain | options)
        assert_same_weights(stored_tensors(tmp_path / "out"), stored_tensors(tmp_path / "plain"))
    assert any("q_proj" in name for name in export_checkpoint(dense, tmp_path / "all", "fp8_block", ignore=None).errors)


def die_while_writing(rank, *args):
    write_piece, calls = TensorWriter.write, iter(range(10**6))

    def write_or_die(*piece):
        if next(calls) == 20:
            # The ranks meet first, or a slower one would raise at the other's death and never reach its own.
            store = dist.group.WORLD.get_group_store()
            store.set(f"dying {rank}", "")
            store.wait([f"dying {peer}" for peer in range(dist.get_world_size())])
            os.kill(os.getpid(), signal.SIGKILL)
        write_piece(*piece)

    with mock.patch.object(TensorWriter, "write", write_or_die):
        return export_on_rank(rank, *args)


def test_a_killed_export_leaves_nothing_loadable_and_can_run_again(dense, tmp_path):
    out = tmp_path / "out"
    assert outcomes(2, die_while_writing, dense, out, "fp8_block", {}) == [None, None]
    assert list(tmp_path.rglob("*.safetensors"))
    with pytest.raises(CheckpointError):
        open_checkpoint(out)
    on_ranks(2, export_on_rank, dense, out, "fp8_block", {})
    export_checkpoint(dense, tmp_path / "calm", "fp8_block")
    assert_same_weights(stored_tensors(out), stored_tensors(tmp_path / "calm"))
    assert sorted(os.listdir(tmp_path)) == ["calm", "out"]

    assert outcomes(1, die_while_writing, dense, out, "bf16", {"overwrite": True}) == [None]
    full = mock.patch.object(os, "pwrite", side_effect=OSError(28, "No space left on device"))
    with full, pytest.raises(CheckpointError, match="No space left"):
        export_checkpoint(dense, out, "bf16", overwrite=True)
    with pytest.raises(LayoutError, match="is not empty"):
        export_checkpoint(dense, out, "bf16")
    with pytest.raises(LayoutError, match="overlaps"):
        export_checkpoint(out, out, "bf16", overwrite=True)
    assert_same_weights(stored_tensors(out), stored_tensors(tmp_path / "calm"))
    export_checkpoint(dense, out, "bf16", overwrite=True)
    assert_same_weights(stored_tensors(out), stored_tensors(dense))


def test_the_command(moe, tmp_path, capsys):
    result = run(
        *TORCHRUN, "--nproc-per-node=2", "-m", "shardload.export", moe, tmp_path / "out", "--format=fp8_dynamic"
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("requantizing adds a second error") == 1
    assert all(phrase in result.stdout for phrase in ("KiB in 2 file(s)", "worst of 32 quantized weights", "%"))
    assert main(["export", str(moe), str(tmp_path / "like"), f"--like={tmp_path / 'out'}", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["errors"]) == 32
    assert_same_weights(stored_tensors(tmp_path / "like"), stored_tensors(tmp_path / "out"))
    assert main(["export", str(moe), str(tmp_path / "x"), "--format=int4"]) == 2
    assert "--format must be one of bf16" in capsys.readouterr().err
