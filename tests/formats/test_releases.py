"""Published checkpoints that mix formats or bend them, and those whose config covers unquantized weights."""

import json
import warnings
from functools import partial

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
from shardload.engines.misreadings import misreading
from shardload.engines.schemes import EngineCuts
from shardload.verify.oracle import Oracle
from tests.support.checking import assert_same_weights, read_all, stored_tensors, take
from tests.support.making import DOWN, MORE, REFERENCES, copy_of, edited_json, edited_tensors, named, write
from tests.support.models import dense_model, tiny_model
from tests.support.releases import (
    BARE_MIXED,
    BLOCK_FP8,
    block_fp8,
    experts_and_attention,
    gptq,
    mxfp8,
    nvfp4,
    write_release,
    write_w4afp8,
)

pytestmark = pytest.mark.filterwarnings("error:shardload does not know")
Q_PROJ = "model.layers.1.self_attn.q_proj"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "packing_format": "auto_round:auto_gptq"}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
MIXED = {
    "quant_method": "modelopt",
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {
        f"model.layers.{layer}.{block}": {"quant_algo": algorithm}
        for layer in range(2)
        for block, algorithm in (("self_attn", "MXFP8"), ("mlp.experts", "NVFP4"))
    },
}
NVFP4_EXPERTS = {"moe_quant_algo": "NVFP4", "group_size": 16}


def mixed(for_experts, for_attention, settings):
    return lambda folder: write_release(folder, experts_and_attention(for_experts, for_attention), settings)


def with_quantized_head(folder):
    extra = {"lm_head.input_scale": torch.tensor(0.5)}
    return write_release(folder, lambda name: nvfp4 if "_proj" in name or "lm_head" in name else None, NVFP4, extra)


RELEASES = {
    "w4afp8": write_w4afp8,
    "bare MIXED_PRECISION": partial(write_w4afp8, bare=True),
    "AutoRound and FP8": mixed(gptq, block_fp8, AUTO_ROUND),
    "GPTQ and FP8 in smaller blocks": mixed(gptq, partial(block_fp8, side=32), GPTQ),
    "MXFP8 under its own names": mixed(nvfp4, mxfp8, MIXED),
    "fp8 with NVFP4 experts": mixed(nvfp4, block_fp8, BLOCK_FP8 | NVFP4_EXPERTS),
    "mxfp8 with NVFP4 experts": mixed(
        partial(nvfp4, compressed_tensors=True),
        mxfp8,
        {"quant_method": "mxfp8", "moe_quant_format": "nvfp4-pack-quantized"} | NVFP4_EXPERTS,
    ),
    "a quantized head": with_quantized_head,
}


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    return folder, RELEASES[request.param](folder)


def assert_holds(shard, expected):
    names = expected.keys() & shard.regions.keys()
    assert names
    for name in names:
        assert torch.equal(shard.decode(name), take(expected[name], shard.regions[name])), name


def assert_reads(folder, expected):
    checkpoint = open_checkpoint(folder)
    assert [
        name for name in expected if not torch.equal(checkpoint.read(name, dtype=torch.float32), expected[name])
    ] == []


def reason_for(folder):
    return misreading(open_checkpoint(folder), EngineCuts(), lambda weight: True)


def test_a_release_loads_dense_cut_and_packed(release, kernel):
    folder, expected = release
    for layout in (Layout(), Layout(tp=2), Layout(tp=2, ep=2)):
        for packed in (False, True):
            assert_holds(load_shard(folder, layout, rank=layout.tp - 1, packed=packed, dtype=torch.float32), expected)


def test_a_release_is_sound_to_the_commands_and_survives_a_snapshot(release, tmp_path):
    folder, expected = release
    assert main(["check", str(folder), "--deep"]) == 0
    assert main(["load", str(folder), "--verify", "--packed"]) == 0
    layout, options = Layout(tp=2), {"packed": True, "dtype": torch.float32}
    save_snapshot([load_shard(folder, layout, rank=rank, **options) for rank in range(2)], tmp_path / "snapshot")
    assert_holds(load_shard(tmp_path / "snapshot", layout, rank=1, **options), expected)
    stacked = load_shard(folder, Layout(), stack_experts=True, **options)
    assert torch.equal(stacked.decode("model.layers.0.mlp.experts.down_proj")[0], expected[DOWN])
    whole = load_shard(folder, Layout(), packed=True)
    assert_reads(write(tmp_path / "shard", dict(whole.tensors), **whole.config), expected)


@pytest.mark.filterwarnings("ignore:.*(scales for activations|Calibration)")
def test_a_release_exports_dense_and_like_itself(release, tmp_path):
    folder, expected = release
    export_checkpoint(folder, tmp_path / "bf16", "bf16")
    assert_same_weights(
        stored_tensors(tmp_path / "bf16"), {name: values.bfloat16() for name, values in expected.items()}
    )
    export_checkpoint(folder, tmp_path / "like", folder)
    assert stored_tensors(tmp_path / "like").keys() == stored_tensors(folder).keys()
    assert_reads(tmp_path / "like", expected)
    assert main(["check", str(tmp_path / "like")]) == 0


@pytest.mark.parametrize("packed", [False, True])
def test_a_release_fills_a_transformers_model(release, packed, tmp_path):
    folder, expected = release
    tokens = torch.arange(12)[None]
    model = from_pretrained(folder, dtype=torch.float32, packed=packed)
    assert torch.equal(model.get_parameter(f"{Q_PROJ}.weight"), expected[f"{Q_PROJ}.weight"])
    torch.testing.assert_close(model(tokens).logits, dense_model(folder, tmp_path / "dense")(tokens).logits)


@pytest.mark.parametrize("name", ["bare MIXED_PRECISION", "AutoRound and FP8"])
def test_a_shard_on_a_finer_grid_states_it(name, kernel, tmp_path):
    expected = RELEASES[name](tmp_path / "in")
    shard = load_shard(
        tmp_path / "in",
        Layout(tp=4, rules={"*.o_proj": "colwise"}),
        rank=3,
        packed=True,
        regrid=True,
        dtype=torch.float32,
    )
    assert_holds(shard, expected)
    settings = shard.config["quantization_config"]
    assert settings["weight_block_size"] == [64, 64]
    alone = open_checkpoint(write(tmp_path / "shard", dict(shard.tensors), quantization_config=settings))
    for weight in (DOWN, "model.layers.0.self_attn.o_proj.weight"):
        assert torch.equal(alone.read(weight, dtype=torch.float32), shard.decode(weight))


def test_triton_decodes_w4afp8(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    expected, device = write_w4afp8(tmp_path), "cuda" if torch.cuda.is_available() else "cpu"
    monkeypatch.setenv("SHARDLOAD_KERNEL", "triton")
    values = open_checkpoint(tmp_path).read(DOWN, [slice(3, 9), slice(101, 170)], dtype=torch.float32, device=device)
    assert torch.equal(values.cpu(), expected[DOWN][3:9, 101:170])


def test_a_sync_writes_w4afp8(tmp_path):
    """Negated values lie on the release's grid. Only 8 steps do not fit, and become 7."""
    (release := tmp_path / "release").mkdir()
    trained = {name: -values for name, values in write_w4afp8(release).items()}
    source = from_tensors(trained, load_shard(release, Layout()).config)
    options = {"rank": 1, "packed": True, "dtype": torch.float32}
    shard = load_shard(release, Layout(tp=2), **options)
    WeightSync(shard, source).run()
    synced, wanted = shard.decode(DOWN), take(trained[DOWN], shard.regions[DOWN])
    is_clipped = synced != wanted
    assert is_clipped.float().mean() < 0.1
    torch.testing.assert_close(synced[is_clipped], wanted[is_clipped] * 7 / 8)
    export_checkpoint(source, tmp_path / "like", release)
    assert load_shard(tmp_path / "like", Layout(tp=2), **options).decode(DOWN).equal(synced)


def test_model_optimizers_own_weights_are_not_taken_for_w4afp8(tmp_path):
    write_release(tmp_path, experts_and_attention(nvfp4, None))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(BARE_MIXED))
    with pytest.raises(CheckpointError, match="quantized_layers"):
        open_checkpoint(tmp_path)


def test_engines_are_not_shown_a_hybrid_as_it_is_stored(tmp_path):
    RELEASES["AutoRound and FP8"](tmp_path)
    assert "would drop its scales" in reason_for(tmp_path)


def test_deepseek_v4_with_nvfp4_experts(tmp_path):
    """Its other weights, and their exponents for scales, stay as DeepSeek published them."""
    folder = copy_of(MORE["fp4-deepseek_v4-native"], tmp_path)
    expected = read_all(open_checkpoint(folder), dtype=torch.float32)
    with edited_tensors(folder) as tensors, edited_json(folder / "config.json") as config:
        experts = [name for name in expected if ".ffn.experts." in name]
        for name in experts[3:]:  # as in its prediction layer, some stay MXFP4
            module = name.removesuffix(".weight")
            parts, expected[name] = nvfp4(expected[name])
            del tensors[f"{module}.scale"]
            tensors |= named(module, parts | {"input_scale": torch.tensor(0.5)})
        layers = {"layers.0.ffn.experts": {"group_size": 16, "quant_algo": "NVFP4"}}
        config["quantization_config"] |= NVFP4_EXPERTS | {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    expected = {name: values for name, values in expected.items() if values.is_floating_point()}
    assert_reads(folder, expected)
    assert (main(["check", str(folder)]), main(["load", str(folder), "--verify"])) == (0, 0)
    assert_holds(load_shard(folder, Layout(ep=2), rank=1, packed=True, dtype=torch.float32), expected)
    with warnings.catch_warnings(action="ignore"):
        export_checkpoint(folder, tmp_path / "like", folder)
    assert_reads(tmp_path / "like", expected)


@pytest.mark.parametrize(("packer", "settings"), [(block_fp8, BLOCK_FP8), (nvfp4, NVFP4)], ids=["fp8", "nvfp4"])
def test_the_shards_of_a_table_of_ngrams_share_one_scale(packer, settings, kernel, tmp_path):
    table, folder = "model.layers.1.ple.ple_embedding.ngram_embedding", tmp_path / "in"
    codes = torch.randn(3, 200, 16, generator=torch.Generator().manual_seed(0)).to(torch.float8_e4m3fn)
    shards = {f"{table}.shard_{number}.weight": rows.clone() for number, rows in enumerate(codes)}
    scale = {f"{table}.weight_scale": torch.tensor([0.37], dtype=torch.bfloat16)}
    expected = write_release(
        folder, experts_and_attention(packer, packer), settings, shards | scale, model_type="qwen4_exp"
    )
    expected |= {name: rows.float() * scale[f"{table}.weight_scale"].float() for name, rows in shards.items()}
    assert_reads(folder, expected)
    assert (main(["check", str(folder), "--deep"]), main(["load", str(folder), "--verify"])) == (0, 0)
    options = {"packed": True, "dtype": torch.float32}
    shard = load_shard(folder, Layout(), **options)
    assert_same_weights(
        dict(shard.tensors),
        stored_tensors(folder)
        | {
            name: values
            for name, values in expected.items()
            if "norm" in name or name.endswith(("gate.weight", "head.weight", "tokens.weight"))
        },
    )
    save_snapshot([shard], tmp_path / "snapshot")
    assert_holds(load_shard(tmp_path / "snapshot", Layout(), **options), expected)
    export_checkpoint(folder, tmp_path / "out", "bf16")
    assert_same_weights(
        stored_tensors(tmp_path / "out"), {name: values.bfloat16() for name, values in expected.items()}
    )
    with pytest.raises(LayoutError, match="reads but does not write"):
        export_checkpoint(folder, tmp_path / "like", folder)


def test_a_table_of_ngrams_fills_transformers_own_qwen4(tmp_path):
    pytest.importorskip("transformers.models.qwen4_exp")
    sizes = {"indexer_n_heads": 2, "indexer_compress_ratio": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    sizes |= {"indexer_budget": 8, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    sizes |= {"ple_layer_ids": [1], "ngram_vocab_size_base": 50, "split_ngram_parts": 4, "ple_embed_dim": 64}
    model = tiny_model("qwen4_exp_text", **sizes, layer_types=["linear_attention", "full_attention"], eos_token_id=0)
    name = "model.layers.0.ple.ple_embedding.ngram_embedding.weight"
    table = model.get_parameter(name).data
    table.copy_((table * 64).to(torch.float8_e4m3fn).float() / 64)
    model.save_pretrained(tmp_path)
    with edited_tensors(tmp_path) as tensors, edited_json(tmp_path / "config.json") as config:
        shards = [stored for stored in tensors if ".ngram_embedding.shard_" in stored]
        tensors |= {shard: (tensors[shard] * 64).to(torch.float8_e4m3fn) for shard in shards}
        tensors[f"{name}_scale"] = torch.tensor([1 / 64])
        config["quantization_config"] = BLOCK_FP8 | {"modules_to_not_convert": ["self_attn", "mlp"]}
    assert (len(shards), main(["check", str(tmp_path)])) == (4, 0)
    assert torch.equal(from_pretrained(tmp_path, dtype=torch.float32).get_parameter(name), table)


@pytest.mark.parametrize("length", [6, 8, 12])
def test_a_rank_gets_its_own_heads_entries_of_a_padded_decay(length, tmp_path):
    block, decay = "model.layers.0.self_attn", torch.arange(1.0, length + 1) * (torch.arange(length) < 6)
    tensors = {f"{block}.{name}_proj.weight": torch.ones(48, 48) for name in "qkvo"} | {f"{block}.A_log": decay}
    write(tmp_path, tensors, model_type="kimi_linear", num_attention_heads=6, num_key_value_heads=6, hidden_size=48)
    for rank in range(3):
        shard = load_shard(tmp_path, Layout(tp=3, cut_all=True), rank=rank)
        assert shard.tensors[f"{block}.A_log"].tolist() == [2 * rank + 1, 2 * rank + 2]


def test_4_bit_codes_without_their_scales_are_refused_for_that(tmp_path):
    folder = copy_of(MORE["bnb-qwen3_moe-fp4"], tmp_path)
    with edited_tensors(folder) as tensors:
        for name in [name for name in tensors if name.startswith("model.layers.0.self_attn.q_proj.weight.")]:
            del tensors[name]
    with pytest.raises(CheckpointError, match=r"q_proj.weight .* lacks its absmax and its quant_state"):
        open_checkpoint(folder)


DENSE = ["fp4-deepseek_v4-native", "mistral-moe-fp8-tensor", "quark-qwen3_moe-int4-g32", "bnb-qwen3_moe-int8"]
DENSE += ["awq-qwen3_moe-w4-g32-asym", "gptq-qwen3_moe-w3-g32-asym-v1-gptqmodel", "autoround-qwen3_moe-w4-sym-mixed"]
DENSE += ["ct-glm_moe_dsa-w3a16-g32-asym", "modelopt-llama4-nvfp4", "mxfp4-gptoss"]


@pytest.mark.parametrize("name", DENSE)
def test_a_config_that_is_left_over_decoded_weights_is_reported(name, tmp_path, capsys):
    folder = copy_of((REFERENCES | MORE)[name], tmp_path)
    assert (main(["check", str(folder)]), reason_for(folder)) == (0, None)
    decoded = read_all(open_checkpoint(folder))
    stem = "consolidated" if "mistral" in name else "model"
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    save_file({key: values.clone() for key, values in decoded.items()}, folder / f"{stem}.safetensors")
    assert main(["check", str(folder)]) == 1
    assert "scales absent" in capsys.readouterr().out
    assert "scales absent, so remove it" in reason_for(folder)
    assert_same_weights(read_all(open_checkpoint(folder)), decoded)


@pytest.mark.parametrize(
    ("packer", "settings", "listed"),
    [
        (block_fp8, BLOCK_FP8, {"modules_to_not_convert": [Q_PROJ]}),
        (block_fp8, BLOCK_FP8, {"ignored_layers": ["layers.1.self_attn.qkv_proj"]}),
        (nvfp4, NVFP4, {"ignore": ["model.layers.1.self_attn*"]}),
        (gptq, GPTQ, {"dynamic": {r"-:.*\.1\..*q_proj": {}}}),
        (gptq, AUTO_ROUND, {"extra_config": {Q_PROJ: {"bits": 16, "data_type": "float"}}}),
    ],
)
def test_one_unquantized_projection_is_reported_unless_the_config_lists_it(packer, settings, listed, tmp_path, capsys):
    def packer_for(name):
        return packer if "_proj" in name and Q_PROJ not in name else None

    others = {"modules_to_not_convert": ["lm_head", "model.layers.1.mlp.gate", "model.layers.11"]}
    expected = write_release(tmp_path / "in", packer_for, settings | others)
    assert main(["check", str(tmp_path / "in")]) == 1
    assert Q_PROJ in capsys.readouterr().out
    assert packer is gptq or Q_PROJ in reason_for(tmp_path / "in")
    export_checkpoint(tmp_path / "in", tmp_path / "out", "bf16")
    assert_reads(tmp_path / "out", {name: values.bfloat16().float() for name, values in expected.items()})
    write_release(tmp_path / "in", packer_for, settings | listed)
    assert (main(["check", str(tmp_path / "in")]), reason_for(tmp_path / "in")) == (0, None)


def test_a_config_that_quantizes_only_the_cache_is_sound(tmp_path):
    settings = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8, "type": "float"}}
    write_release(tmp_path, lambda name: None, settings)
    assert (main(["check", str(tmp_path)]), reason_for(tmp_path)) == (0, None)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz], ids=str)
def test_every_fp8_is_decoded(dtype, kernel, tmp_path):
    packer, folder = partial(block_fp8, dtype=dtype), tmp_path / "in"
    expected = write_release(folder, experts_and_attention(packer, packer), BLOCK_FP8, num_hidden_layers=1)
    layout, options = Layout(tp=2), {"packed": True, "dtype": torch.float32}
    save_snapshot([load_shard(folder, layout, rank=rank, **options) for rank in range(2)], tmp_path / "snapshot")
    assert_holds(load_shard(tmp_path / "snapshot", layout, rank=1, **options), expected)
    assert_reads(folder, expected)
    assert main(["load", str(folder), "--verify"]) == 0
    assert "round it" in reason_for(folder)
    with pytest.raises(LayoutError, match="reads but does not write"):
        export_checkpoint(folder, tmp_path / "like", folder)


def test_f4_codes_are_decoded(kernel, tmp_path):
    def as_f4(weight):
        parts, values = nvfp4(weight)
        return parts | {"weight": parts["weight"].view(torch.float4_e2m1fn_x2)}, values

    expected = write_release(folder := tmp_path / "in", experts_and_attention(as_f4, as_f4), NVFP4, num_hidden_layers=1)
    layout, options = Layout(tp=2), {"packed": True, "dtype": torch.float32}
    save_snapshot([load_shard(folder, layout, rank=rank, **options) for rank in range(2)], tmp_path / "snapshot")
    assert_holds(load_shard(tmp_path / "snapshot", layout, rank=1, **options), expected)
    assert_reads(folder, expected)
    assert torch.equal(Oracle(str(folder)).decode(DOWN, (256, 256), torch.float32)[0], expected[DOWN])
    export_checkpoint(folder, tmp_path / "like", folder)
    assert_reads(tmp_path / "like", expected)
    streamed = dict(open_checkpoint(folder).stream(DOWN))
    assert_same_weights(streamed, {DOWN: load_file(folder / "model.safetensors")[DOWN]})


@pytest.mark.parametrize(
    ("code", "shape", "nbytes"),
    [
        ("F4", [4, 8], 16),
        ("F4", [2, 3], 3),
        ("F6_E2M3", [4, 8], 24),
        ("F6_E3M2", [4, 8], 24),
        ("F8_E4M3FNUZ", [4, 8], 32),
        ("F8_E5M2FNUZ", [4, 8], 32),
    ],
)
def test_a_weight_that_cannot_be_decoded_spoils_no_other(code, shape, nbytes, tmp_path, capsys):
    entries = {
        "norm.weight": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]},
        "bias": {"dtype": "F8_E4M3FNUZ", "shape": [1], "data_offsets": [4, 5]},
        "odd.weight": {"dtype": code, "shape": shape, "data_offsets": [5, 5 + nbytes]},
    }
    header, data = json.dumps(entries).encode(), torch.tensor([1.5]).numpy().tobytes() + b"\x48" + bytes(nbytes)
    folder = write(tmp_path / "in", {})
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)
    checkpoint = open_checkpoint(folder)
    assert (checkpoint.read("norm.weight").item(), checkpoint.read("bias").item()) == (1.5, 2)
    assert checkpoint.weights["odd.weight"].shape == tuple(shape)
    for read in (
        lambda: checkpoint.read("odd.weight"),
        lambda: load_shard(checkpoint, Layout()),
        lambda: load_shard(checkpoint, Layout(), packed=True),
        lambda: export_checkpoint(checkpoint, tmp_path / "out", "bf16"),
    ):
        with pytest.raises(CheckpointError, match=rf"odd.weight is stored as weight \({code}\)"):
            read()
    assert main(["check", str(folder)]) == 1
    assert "1 problem" in capsys.readouterr().out
