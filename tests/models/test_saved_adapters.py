"""Folders that peft saved. peft itself, in one process, is the oracle."""

import os
import shutil

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from shardload import (
    CheckpointError,
    Layout,
    LayoutError,
    export_checkpoint,
    from_pretrained,
    load_shard,
    open_checkpoint,
)
from shardload.cli.main import main
from shardload.training.twins import frozen_twin
from tests.support.checking import assert_same_weights, read_all, stored_tensors
from tests.support.making import edited_json
from tests.support.models import TOKENS, dense_model, error_of, tiny_model
from tests.support.ranks import on_ranks
from tests.support.servers import COMMIT, point_hub_at, web_server

ATTENTION = {"target_modules": ["q_proj", "o_proj"]}
EXPERTS = ATTENTION | {"target_parameters": ["gate_up_proj", "down_proj"]}
TIED = {"tie_word_embeddings": True}
TUNINGS = {
    "attention": ("qwen3_moe", {}, ATTENTION | {"use_rslora": True, "rank_pattern": {"o_proj": 2}}),
    "experts stored one by one": ("qwen3_moe", {}, EXPERTS),
    "renamed experts": ("mixtral", {}, EXPERTS),
    "interleaved experts": ("gpt_oss", {}, EXPERTS),
    "square experts": ("llama4_text", {}, EXPERTS),
    "saved modules": ("llama", {}, ATTENTION | {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "biases": ("llama", {"attention_bias": True}, ATTENTION | {"bias": "all"}),
    "a copy of a tied head": ("llama", TIED, ATTENTION | {"modules_to_save": ["lm_head"]}),
    "a tied embedding": ("llama", TIED, {"target_modules": ["embed_tokens"]}),
}


def save_adapter(model, folder, **settings):
    """Return the logits of the tuned model."""
    tuned = get_peft_model(model, LoraConfig(r=4, **settings)).eval()
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(0, 0.2)
    tuned.save_pretrained(folder)
    return tuned(TOKENS).logits.detach()


def save_both(folder, family="qwen3_moe", changes=None, settings=EXPERTS):
    tiny_model(family, **changes or {}).save_pretrained(folder / "base")
    return save_adapter(AutoModelForCausalLM.from_pretrained(folder / "base"), folder / "adapter", **settings)


def logits_in(folder):
    model, keys = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(keys.values())
    return model(TOKENS).logits.detach()


@pytest.mark.parametrize("tuning", TUNINGS)
def test_an_export_merges_the_adapter(tuning, tmp_path):
    expected = save_both(tmp_path, *TUNINGS[tuning])
    assert error_of(logits_in(tmp_path / "base"), expected) > 0.01
    export_checkpoint(tmp_path / "adapter", tmp_path / "merged", format=tmp_path / "base")
    assert error_of(logits_in(tmp_path / "merged"), expected) < 1e-5
    assert not list((tmp_path / "merged").glob("adapter*"))
    assert stored_tensors(tmp_path / "merged").keys() - stored_tensors(tmp_path / "base").keys() <= {"lm_head.weight"}


@pytest.mark.parametrize("tuning", TUNINGS)
def test_from_pretrained_applies_the_adapter(tuning, tmp_path):
    expected = save_both(tmp_path, *TUNINGS[tuning])
    model = from_pretrained(tmp_path / "adapter", device="cpu")
    assert error_of(model(TOKENS).logits, expected) < 1e-5
    model.save_pretrained(tmp_path / "again")
    assert error_of(from_pretrained(tmp_path / "again", device="cpu")(TOKENS).logits, expected) < 1e-5


def load_and_export(rank, folder):
    layouts = (Layout(tp=2), Layout(ep=2), Layout(tp=2, ep=2))
    export_checkpoint(folder / "adapter", folder / "merged", format=folder / "base", group=dist.group.WORLD)
    return [from_pretrained(folder / "adapter", layout, device="cpu")(TOKENS).logits.detach() for layout in layouts]


def test_ranks_load_and_merge_an_adapter(tmp_path):
    expected = save_both(tmp_path, settings=EXPERTS | {"modules_to_save": ["lm_head"]})
    for results in on_ranks(2, load_and_export, tmp_path):
        assert [error_of(logits, expected) < 1e-5 for logits in results] == [True] * 3
    assert error_of(logits_in(tmp_path / "merged"), expected) < 1e-5


def test_an_adapter_of_a_quantized_model(moe, tmp_path, capsys):
    model = dense_model(moe, tmp_path / "dense")
    model.name_or_path = str(moe)
    expected = save_adapter(model, tmp_path / "adapter", **EXPERTS)
    for packed in (False, True):
        loaded = from_pretrained(tmp_path / "adapter", dtype="float32", device="cpu", packed=packed)
        assert error_of(loaded(TOKENS).logits, expected) < 1e-4
    (tmp_path / "adapter" / "chat_template.jinja").write_text("the tuned template")
    (tmp_path / "adapter" / "trainer_state.json").write_text("{}")
    assert main(["export", str(tmp_path / "adapter"), str(tmp_path / "merged"), "--format", "bfloat16"]) == 0
    merged = model.state_dict()["model.layers.0.self_attn.q_proj.base_layer.weight"]
    merged = merged + model.model.layers[0].self_attn.q_proj.get_delta_weight("default")
    assert error_of(stored_tensors(tmp_path / "merged")["model.layers.0.self_attn.q_proj.weight"], merged) < 0.01
    assert (tmp_path / "merged" / "chat_template.jinja").read_text() == "the tuned template"
    assert not (tmp_path / "merged" / "trainer_state.json").exists()
    assert main(["diff", str(tmp_path / "adapter"), str(tmp_path / "merged")]) == 0, capsys.readouterr().out


def test_an_adapter_beside_its_model_is_applied_or_refused(tmp_path):
    expected, base = save_both(tmp_path), tmp_path / "base"
    untuned, stored = logits_in(base), read_all(open_checkpoint(base))
    shutil.copy(tmp_path / "adapter" / "adapter_config.json", base)
    assert_same_weights(read_all(open_checkpoint(base)), stored)  # a merged model may keep the config
    shutil.copy(tmp_path / "adapter" / "adapter_model.safetensors", base)
    with edited_json(base / "adapter_config.json") as settings:
        settings["base_model_name_or_path"] = "nowhere/else"

    assert error_of(from_pretrained(base, device="cpu")(TOKENS).logits, expected) < 1e-5
    export_checkpoint(base, tmp_path / "merged", "bf16")
    assert error_of(logits_in(tmp_path / "merged").float(), expected) < 0.05
    with pytest.raises(CheckpointError, match=r'adapter beside its model.* allow=\["ignored_adapter"\]'):
        load_shard(base, Layout())

    allow = ["ignored_adapter"]
    assert_same_weights(load_shard(base, Layout(), allow=allow).tensors, stored)
    assert error_of(from_pretrained(base, device="cpu", allow=allow)(TOKENS).logits, untuned) < 1e-5
    export_checkpoint(base, tmp_path / "plain", "bf16", allow=allow)
    assert not list((tmp_path / "plain").glob("adapter*"))


def test_an_adapter_on_the_hub_or_a_web_server(tmp_path, monkeypatch):
    expected = save_both(tmp_path)
    with web_server(tmp_path / "adapter") as server:
        point_hub_at(server.url, tmp_path / "cache", monkeypatch.setattr)
        for source, options in (("org/model", {}), ("org/model", {"cache": True}), (f"{server.url}/files", {})):
            assert error_of(from_pretrained(source, device="cpu", **options)(TOKENS).logits, expected) < 1e-5


def edit_tensors(change):
    def edit(folder):
        save_file(change(load_file(folder / "adapter_model.safetensors")), folder / "adapter_model.safetensors")

    return edit


def edit_settings(**changes):
    def edit(folder):
        with edited_json(folder / "adapter_config.json") as settings:
            settings.update(changes)

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_tensors(lambda tensors: dict(list(tensors.items())[1:])), "gets no values for .*lora_A"),
        (edit_tensors(lambda tensors: tensors | {"base_model.model.score.weight": torch.ones(2)}), "no place for"),
        (edit_settings(r=2), "peft cannot put the adapter .* size mismatch"),
        (edit_settings(base_model_name_or_path="/no/such/model"), "/no/such/model does not exist"),
        (edit_settings(base_model_name_or_path=None), "does not name its model"),
        (lambda folder: (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin"), "unpickles"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(damage, message, tmp_path):
    save_both(tmp_path, settings=ATTENTION)
    damage(tmp_path / "adapter")
    with pytest.raises(CheckpointError, match=message):
        export_checkpoint(tmp_path / "adapter", tmp_path / "merged", "bf16")
    with pytest.raises(CheckpointError, match=message):
        from_pretrained(tmp_path / "adapter")
    assert not (tmp_path / "merged").exists()


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"init_lora_weights": "pissa"}])
def test_what_is_no_plain_lora_loads_and_is_not_merged_wrongly(settings, tmp_path, capsys):
    expected = save_both(tmp_path, "llama", settings=ATTENTION | settings)
    assert error_of(from_pretrained(tmp_path / "adapter", device="cpu")(TOKENS).logits, expected) < 1e-4
    assert main(["export", str(tmp_path / "adapter"), str(tmp_path / "merged"), "--format", "bf16"]) == 2
    assert "merge" in capsys.readouterr().err


def test_calls_that_deliver_stored_weights_say_that_it_is_an_adapter(tmp_path, capsys):
    save_both(tmp_path)
    with pytest.raises(CheckpointError, match=r"is a peft adapter for .*base, and no model.*shardload export"):
        load_shard(tmp_path / "adapter", Layout())
    assert main(["check", str(tmp_path / "adapter")]) == 1
    (problem,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("- ")]
    assert "is a peft adapter" in problem


def test_an_export_is_not_written_beside_an_adapter_that_loaders_would_apply_to_it(tmp_path):
    save_both(tmp_path)
    with pytest.raises(LayoutError, match=r"holds adapter_config\.json"):
        export_checkpoint(tmp_path / "base", tmp_path / "adapter", "bf16", overwrite=True)


def test_a_reference_model_that_would_lack_the_adapter_is_refused(tmp_path):
    save_both(tmp_path)
    with pytest.raises(LayoutError, match=r"adapter of its own.*`ref_model`"):
        frozen_twin(from_pretrained(tmp_path / "adapter", device="cpu"))


def test_a_merged_model_that_was_saved_beside_its_adapter_does_not_get_it_twice(tmp_path):
    expected, folder = save_both(tmp_path, settings=ATTENTION), tmp_path / "adapter"
    os.utime(folder / "adapter_model.safetensors", (1, 1))
    PeftModel.from_pretrained(from_pretrained(tmp_path / "base"), folder).merge_and_unload().save_pretrained(folder)
    for load in (from_pretrained, lambda source: export_checkpoint(source, tmp_path / "out", "bf16")):
        with pytest.raises(CheckpointError, match=r"newer than the adapter.*ignored_adapter"):
            load(folder)
    assert error_of(from_pretrained(folder, allow="ignored_adapter")(TOKENS).logits, expected) < 1e-5


@pytest.mark.parametrize("named_by", ["revision", "name", "subfolder"])
def test_an_adapter_returns_to_the_very_weights_that_it_was_trained_on(named_by, tmp_path, monkeypatch):
    tiny_model("llama").save_pretrained(tmp_path / "old")
    for folder in (tmp_path / "new", tmp_path / "old" / "tuned"):
        tiny_model("llama", rms_norm_eps=1.0).save_pretrained(folder)
    sources = {
        "revision": ("org/model", {"revision": COMMIT}),
        "name": (f"org/model@{COMMIT}", {}),
        "subfolder": (tmp_path / "old", {"subfolder": "tuned"}),
    }
    with web_server(tmp_path / "old") as server:
        point_hub_at(server.url, tmp_path / "cache", monkeypatch.setattr)
        server.push(tmp_path / "new", "b" * 40)
        source, options = sources[named_by]
        model = from_pretrained(source, device="cpu", **options)
        assert "@" not in model.name_or_path
        expected = save_adapter(model, tmp_path / "adapter", **ATTENTION)
        assert error_of(from_pretrained(tmp_path / "adapter", device="cpu")(TOKENS).logits, expected) < 1e-5


@pytest.mark.parametrize("beside_its_model", [False, True])
def test_an_adapter_that_another_library_cached_loads_offline(beside_its_model, tmp_path, monkeypatch):
    expected = save_both(tmp_path)
    snapshot = tmp_path / "cache/models--org--model/snapshots" / COMMIT
    shutil.copytree(tmp_path / "adapter", snapshot)
    if beside_its_model:
        shutil.copytree(tmp_path / "base", snapshot, dirs_exist_ok=True, copy_function=shutil.copyfile)
    options = {"revision": COMMIT, "cache_dir": tmp_path / "cache", "local_files_only": True}
    assert error_of(from_pretrained("org/model", device="cpu", **options)(TOKENS).logits, expected) < 1e-5


def test_the_adapters_own_file_is_not_exported_as_a_model(tmp_path):
    save_both(tmp_path)
    with pytest.raises(CheckpointError, match="only a part of an adapter"):
        export_checkpoint(tmp_path / "adapter" / "adapter_model.safetensors", tmp_path / "out", "bf16")
