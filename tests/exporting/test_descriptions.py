"""An export has all that its config announces, and describes the model as transformers' own save would."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.fsdp import fully_shard

from shardload import CheckpointError, LayoutError, export_checkpoint, from_pretrained, from_tensors, open_checkpoint
from shardload.cli.main import main
from tests.support.checking import assert_same_weights, stored_tensors
from tests.support.exports import built, static_release, warnings_of
from tests.support.making import REFERENCES, ROOT, edited_json, edited_tensors, split_in_two
from tests.support.models import TOKENS, error_of, tiny_model
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*(not in the index|quantizes activations|You passed|has no model\\.)")

WIDE = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 128, "moe_intermediate_size": 128}
MTP = {"mtp.fc.weight": torch.arange(2048.0).view(32, 64).bfloat16(), "mtp.norm.weight": torch.ones(32).bfloat16()}
TEXT_FILES = {"tokenizer.json": "{}", "tokenizer_config.json": "{}", "chat_template.jinja": "{{ messages }}"}


def loaded(folder, **options):
    """transformers' own load, which must find a place for every weight, and a weight for every place."""
    from transformers import AutoModelForCausalLM

    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not info["missing_keys"]
    return model


def dequantized(folder):
    from transformers import CompressedTensorsConfig, FineGrainedFP8Config

    is_block = json_in(folder)["quantization_config"]["quant_method"] == "fp8"
    settings = (FineGrainedFP8Config if is_block else CompressedTensorsConfig)(dequantize=True)
    return loaded(folder, quantization_config=settings)


def json_in(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def predicting(folder):
    return {name: tensor for name, tensor in stored_tensors(folder).items() if re.match(r"mtp|model.layers.2", name)}


@pytest.fixture
def release(tmp_path):
    """A Llama with a tokenizer, two stop tokens and an `mtp` module, in a folder that has a project's files too."""
    model, folder = tiny_model("llama", mtp_num_hidden_layers=1).bfloat16(), tmp_path / "release"
    model.generation_config.eos_token_id = [2, 7]
    model.save_pretrained(folder)
    with edited_tensors(folder) as tensors:
        tensors.update(MTP)
    for name, text in (TEXT_FILES | {"train.py": "", "customers.jsonl": ""}).items():
        (folder / name).write_text(text)
    return folder


def set_apart(folder):
    """Move the `mtp` module to a file that the index omits."""
    with edited_tensors(folder) as tensors:
        apart = {name: tensors.pop(name) for name in MTP}
    save_file(apart, split_in_two(folder) / "mtp.safetensors")
    with edited_json(folder / "model.safetensors.index.json") as index:
        index["metadata"] = {}
    save_file({"model.norm.weight": torch.zeros(32), **MTP}, folder / "older.safetensors")
    (folder / "broken.safetensors").write_text("?")


@pytest.mark.parametrize("way", ["stored", "like", "loaded by transformers", "loaded by shardload", "state dict"])
@pytest.mark.parametrize("is_apart", [False, True])
def test_prediction_layers_come_from_the_release(way, is_apart, release, tmp_path):
    if is_apart:
        set_apart(release)
    model = from_pretrained(release, device="cpu") if way == "loaded by shardload" else loaded(release)
    model.save_pretrained(tmp_path / "saved")
    sources = {
        "stored": release,
        "like": tmp_path / "saved",
        "state dict": from_tensors(model.state_dict(), model.config),
    }
    export_checkpoint(sources.get(way, model), tmp_path / "out", release if way == "like" else "bf16")
    assert_same_weights(predicting(tmp_path / "out"), MTP)
    assert json_in(tmp_path / "out")["mtp_num_hidden_layers"] == 1
    assert_same_weights(loaded(tmp_path / "out").state_dict(), model.state_dict())


def test_a_quantized_layer_after_the_last_comes_back_bit_for_bit(tmp_path):
    tiny_model("deepseek_v3", num_hidden_layers=3).bfloat16().save_pretrained(tmp_path / "in")
    with edited_json(tmp_path / "in" / "config.json") as config:
        config.update(num_hidden_layers=2, num_nextn_predict_layers=1)
        config.pop("num_mtp_layers", None)
    export_checkpoint(tmp_path / "in", tmp_path / "release", "w4a16", group_size=4)
    model, expected = from_pretrained(tmp_path / "release", device="cpu"), predicting(tmp_path / "release")
    assert len(model.model.layers) == 2
    assert any(name.endswith("experts.3.down_proj.weight_packed") for name in expected)
    export_checkpoint(model, tmp_path / "like", tmp_path / "release")
    export_checkpoint(model, tmp_path / "preset", "w4a16", group_size=4)
    for folder in ("like", "preset"):
        assert_same_weights(predicting(tmp_path / folder), expected)


@pytest.mark.parametrize("cause", ["saved", "gone", "pruned", "not wanted"])
def test_a_prediction_layer_that_cannot_be_had_is_not_announced(cause, release, tmp_path):
    source = model = loaded(release, **{"num_hidden_layers": 1} if cause == "pruned" else {})
    if cause == "saved":
        model.save_pretrained(source := tmp_path / "saved")
    elif cause == "gone":
        shutil.rmtree(release)
    elif cause == "not wanted":
        model.config.mtp_num_hidden_layers = 0
    assert ("has no tokenizer" in warnings_of(source, tmp_path / "out", "bf16")) == (cause == "gone")
    assert not predicting(tmp_path / "out")
    assert loaded(tmp_path / "out").config.mtp_num_hidden_layers == 0


@pytest.mark.parametrize("is_like", [False, True])
@pytest.mark.parametrize("way", ["model", "from_tensors", "peft"])
def test_a_model_brings_its_generation_config_and_its_tokenizer(way, is_like, release, tmp_path):
    from peft import LoraConfig, get_peft_model

    model, out = loaded(release), tmp_path / "out"
    model.generation_config.eos_token_id = [9, 2, 7]
    model.config.architectures = None
    if way == "peft":
        model = get_peft_model(model, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    source = from_tensors(model, model.config) if way == "from_tensors" else model
    assert not warnings_of(source, out, release if is_like else "bf16")
    theirs = loaded(out)
    assert theirs.generation_config.eos_token_id == [9, 2, 7]
    assert theirs.config.architectures == ["LlamaForCausalLM"]
    assert error_of(theirs(TOKENS).logits.detach(), model(TOKENS).logits.detach()) < 0.03
    assert {name: (out / name).read_text() for name in TEXT_FILES} == TEXT_FILES
    assert is_like or not {"train.py", "customers.jsonl"} & set(os.listdir(out))


def test_a_model_that_was_built_from_a_config_keeps_the_releases_stop_tokens(release, tmp_path):
    from transformers import AutoConfig, LlamaForCausalLM

    class Mine(LlamaForCausalLM):
        pass

    export_checkpoint(Mine(AutoConfig.from_pretrained(release)), tmp_path / "out", "bf16")
    assert json_in(tmp_path / "out", "generation_config.json")["eos_token_id"] == [2, 7]
    assert json_in(tmp_path / "out")["architectures"] == ["LlamaForCausalLM"]


def test_a_models_tokenizer_replaces_all_of_the_references(release, tmp_path):
    like = shutil.copytree(release, tmp_path / "like")
    (release / "chat_template.jinja").unlink()
    (release / "tokenizer_config.json").write_text('{"chat_template": "newer"}')
    model = loaded(release)
    assert not warnings_of(model, tmp_path / "out", like)
    assert json_in(tmp_path / "out", "tokenizer_config.json") == {"chat_template": "newer"}
    assert not (tmp_path / "out" / "chat_template.jinja").exists()


def test_a_folder_that_now_holds_another_model_gives_nothing(release, tmp_path):
    model = loaded(release)
    tiny_model("mixtral").save_pretrained(release)
    assert "now holds another model" in warnings_of(model, tmp_path / "out", "bf16")
    names = ["config.json", "generation_config.json", "model.safetensors", "tokenizer_config.json"]
    assert sorted(os.listdir(tmp_path / "out")) == names
    assert list(json_in(tmp_path / "out", "tokenizer_config.json")) == ["added_tokens_decoder"]


def test_a_model_may_replace_the_folder_that_it_came_from(release):
    model = from_pretrained(release, device="cpu")
    for _ in range(2):
        model.model.norm.weight.data += 1
        export_checkpoint(model, release, "bf16", overwrite=True)
    assert_same_weights(stored_tensors(release), model.state_dict() | MTP)


def export_on_rank(rank, release, out):
    warnings.simplefilter("ignore")
    model = loaded(release)
    model.generation_config.eos_token_id = [9]
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    return export_checkpoint(fully_shard(model, mesh=mesh), out, "bf16", group=dist.group.WORLD)


def test_a_sharded_model_is_exported_by_its_group(release, tmp_path):
    set_apart(release)
    on_ranks(2, export_on_rank, release, tmp_path / "out")
    assert_same_weights(stored_tensors(tmp_path / "out"), loaded(release).state_dict() | MTP)
    assert json_in(tmp_path / "out", "generation_config.json")["eos_token_id"] == [9]
    assert json_in(tmp_path / "out")["architectures"] == ["LlamaForCausalLM"]


@pytest.mark.parametrize("source", [torch.nn.Linear(2, 2), {"weight": torch.ones(2)}])
def test_a_source_without_a_config_is_refused(source, tmp_path):
    with pytest.raises(CheckpointError, match=r"has no config. Pass from_tensors"):
        export_checkpoint(source, tmp_path / "out", "bf16")


@pytest.mark.parametrize("form", ["w8a16", "fp8_block"])
@pytest.mark.parametrize(
    ("family", "smaller"),
    [
        ("qwen3_moe", {"num_hidden_layers": 1}),
        ("qwen3_moe", {"num_experts": 2}),
        ("mixtral", {"num_hidden_layers": 1}),
        ("llama", {"tie_word_embeddings": True}),
    ],
)
def test_what_a_reference_lacks_is_stored_as_its_config_says(family, smaller, form, tmp_path):
    export_checkpoint(tiny_model(family, **WIDE | smaller).bfloat16(), tmp_path / "like", form)
    model = tiny_model(family, **WIDE).bfloat16()
    export_checkpoint(model, tmp_path / "preset", form)
    assert "has no " in warnings_of(model, tmp_path / "out", tmp_path / "like")
    assert stored_tensors(tmp_path / "out").keys() == stored_tensors(tmp_path / "preset").keys()
    expected = model.state_dict()
    for name, tensor in dequantized(tmp_path / "out").state_dict().items():
        assert (tensor - expected[name]).float().norm() < 0.04 * expected[name].float().norm(), name


@pytest.mark.parametrize("name", ["awq-qwen3_moe-w4-g32-asym", "gptq-qwen3_moe-w3-g32-asym-v1-gptqmodel"])
def test_further_layers_get_another_producers_format(name, tmp_path):
    reference = open_checkpoint(REFERENCES[name])
    state = {key: reference.read(key) for key in reference.weights}
    state |= {key.replace("layers.1.", "layers.2."): state[key].clone() for key in list(state) if "layers.1." in key}
    config = {
        key: value for key, value in reference.config.items() if key not in ("quantization_config", "layer_types")
    }
    export_checkpoint(from_tensors(state, config | {"num_hidden_layers": 3}), tmp_path, reference)
    stored = {key: (tensor.dtype, tensor.shape) for key, tensor in stored_tensors(tmp_path).items()}
    second, third = ({key[14:]: spec for key, spec in stored.items() if f"layers.{n}." in key} for n in (1, 2))
    assert third == second
    assert main(["check", str(tmp_path)]) == 0


def test_further_layers_that_nothing_has_calibrated_are_listed_or_refused(tmp_path):
    like = static_release(tiny_model("llama", num_hidden_layers=1).bfloat16(), tmp_path / "like")
    model = tiny_model("llama").bfloat16()
    export_checkpoint(model, tmp_path / "out", like, allow="stale_scales")
    name = "model.layers.1.mlp.up_proj.weight"
    assert dequantized(tmp_path / "out").get_parameter(name).equal(model.get_parameter(name))
    with_cache = static_release(tiny_model("qwen3_moe", num_hidden_layers=1).bfloat16(), tmp_path / "cache")
    with pytest.raises(LayoutError, match=r"KV cache.* none for the source's layer 1.*stale_scales"):
        export_checkpoint(tiny_model("qwen3_moe").bfloat16(), tmp_path / "moe", with_cache)


def test_a_config_that_cannot_list_unquantized_modules_is_refused(tmp_path):
    reference = open_checkpoint(REFERENCES["gptq-qwen3_moe-w3-g32-asym-v1-gptqmodel"])
    state = {key: reference.read(key) for key in reference.weights}
    state["model.layers.0.self_attn.new_proj.weight"] = torch.ones(32, 32)
    source = from_tensors(
        state, {key: value for key, value in reference.config.items() if key != "quantization_config"}
    )
    with pytest.raises(LayoutError, match=r"new_proj.weight, and its config has no list.*unlisted_modules"):
        export_checkpoint(source, tmp_path, reference)
    export_checkpoint(source, tmp_path, reference, allow="unlisted_modules")
    assert "model.layers.0.self_attn.new_proj.weight" in stored_tensors(tmp_path)


@pytest.mark.parametrize(("width", "size"), [(256, 128), (192, 64), (96, 32)])
def test_the_default_group_is_the_largest_that_fits(width, size, tmp_path, capsys):
    tiny_model("llama", **WIDE | {"intermediate_size": width}).bfloat16().save_pretrained(tmp_path / "in")
    capsys.readouterr()
    assert main(["export", str(tmp_path / "in"), str(tmp_path / "out"), "--format=w4a16"]) == 0
    assert (f"groups of {size}" in capsys.readouterr().err) == (size != 128)
    export_checkpoint(tmp_path / "in", tmp_path / "given", "w4a16", group_size=size)
    assert json_in(tmp_path / "out") == json_in(tmp_path / "given")
    assert_same_weights(stored_tensors(tmp_path / "out"), stored_tensors(tmp_path / "given"))


@pytest.mark.parametrize(
    ("kind", "auto", "config", "count"),
    [
        ("gpt2", "AutoModelForCausalLM", {"n_embd": 32, "n_layer": 2, "n_head": 2}, 8),
        ("t5", "AutoModelForSeq2SeqLM", {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}, 16),
    ],
)
def test_an_unknown_family_is_told_the_flags_that_would_do(kind, auto, config, count, tmp_path, capsys):
    built(kind, auto, vocab_size=64, **config).save_pretrained(tmp_path / "in")
    command = ["export", str(tmp_path / "in"), str(tmp_path / "out"), "--format=fp8_dynamic", "--json"]
    assert main(command) == 2
    message = " ".join(capsys.readouterr().err.split())
    assert f"the family {kind} are unknown" in message
    assert main([*command, *shlex.split(message[message.index("--include") :])]) == 0
    assert len(json.loads(capsys.readouterr().out)["errors"]) == count


@pytest.mark.parametrize(("given", "meant"), [("int4", "w4a16"), ("FP8", "fp8_dynamic"), ("mxpf4", "mxfp4")])
def test_a_wrong_format_gets_a_suggestion_before_torch_is_imported(given, meant, release):
    script = "import sys; from shardload.cli.main import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"
    command = [sys.executable, "-c", script, "export", "in", "out", "--format", given]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert result.stdout.split() == ["2", "False"]
    assert f"Did you mean {meant}?" in " ".join(result.stderr.split())
    with pytest.raises(CheckpointError, match=f"Did you mean {meant}"):
        export_checkpoint(release, release.parent / "out", given)
