"""A trainer's weights go back under the names that they were loaded from. The oracle is `save_pretrained`."""

import copy
import json
import shutil
import sys

import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import save_file
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from benchmarks.families import families
from shardload import (
    CheckpointError,
    Layout,
    LayoutError,
    WeightSync,
    export_checkpoint,
    from_pretrained,
    from_tensors,
    load_into,
    load_shard,
    open_checkpoint,
    save_snapshot,
)
from shardload.checkpoint.checkpoint import resolve_dtype
from shardload.cli.main import main
from shardload.families.names import is_activation_scale
from shardload.versions import has_version
from tests.support.checking import assert_same_weights, decoded, read_all, stored_tensors
from tests.support.families import retrained, saved, tiny_of
from tests.support.making import MORE, REFERENCES, edited_json, edited_tensors, write
from tests.support.ranks import caught, on_ranks
from tests.support.syncing import assert_as_loaded

pytestmark = [
    pytest.mark.skipif(not has_version("transformers", "5.27"), reason="older ones lack these families"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]

TOWERS = "AutoModelForImageTextToText"
QUICK = {"nemotron_h", "ernie4_5_moe", "minimax_m2", "deepseek_v4", "inkling2_loop_text", "param2moe", "kimi_k25"}
MODELS = {
    **{family: {} for family in families() if not family.startswith("dots3_note")},
    **{family: {} for family in ("gpt_neox", "opt", "bert", "dory", "hrm_text", "jetmoe")},
    **{family: {"auto_class": TOWERS} for family in ("kimi_k25", "llava", "qwen2_5_vl", "qwen3_vl_moe", "step3p7")},
}
RELEASES = REFERENCES | MORE
WITHOUT_MODEL = ("mistral", "mxfp4-mimo")
NOT_EXPORTED = ("bnb",)
NOT_SYNCED = ("bnb", "mxfp4-mimo")  # MiMo's fused QKV has scales that restart in each chunk
V4 = MORE["fp4-deepseek_v4-native"]


def in_float32(tensors):
    return {name: tensor.float() for name, tensor in tensors.items()}


def without_stacks(tensors):
    return {name: tensor for name, tensor in tensors.items() if ".experts." not in name}


@pytest.mark.parametrize(
    "family", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in MODELS]
)
def test_every_family_goes_back_as_transformers_saves_it(family, tmp_path):
    twin = tiny_of(family, **MODELS[family])
    release = saved(twin, tmp_path / "release")
    model = from_pretrained(release, device="cpu")
    model.load_state_dict(retrained(twin, 1).state_dict())
    expected = stored_tensors(saved(twin, tmp_path / "trained"))

    shard = load_shard(release, Layout(), rank=0)
    WeightSync(shard, model).run()
    assert_same_weights(shard.tensors, expected)

    export_checkpoint(from_tensors(model, model.config), tmp_path / "like", release)
    assert_same_weights(stored_tensors(tmp_path / "like"), expected)

    export_checkpoint(from_tensors(twin.state_dict(), twin.config), tmp_path / "bf16", "bf16")
    reloaded = type(twin).from_pretrained(tmp_path / "bf16", config=twin.config, dtype=torch.float32)
    assert_same_weights(dict(reloaded.named_parameters()), dict(twin.named_parameters()))
    exported = stored_tensors(tmp_path / "bf16")
    if family.startswith("qwen3_5_moe"):  # its releases stack the experts
        exported, expected = without_stacks(exported), without_stacks(expected)
    assert exported.keys() == expected.keys() or family == "deepseek_v4"  # which gets its release's names


def untrained(name, dtype):
    """Return the model, or the decoded tensors where transformers has none for the checkpoint."""
    release = open_checkpoint(RELEASES[name])
    if not name.startswith(WITHOUT_MODEL):
        return from_pretrained(release, device="cpu", **{"dtype": dtype} if dtype else {})
    state = {key: release.read(key, dtype=dtype) for key in release.weights if not is_activation_scale(key)}
    config = {key: value for key, value in release.config.items() if not key.startswith("quantization")}
    return from_tensors(state, config)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("dtype", [None, torch.float32], ids=["default", "float32"])
@pytest.mark.parametrize("name", RELEASES)
def test_an_untrained_trainer_changes_no_value_of_its_reference(name, dtype, tmp_path):
    """A trainer of 16 bits has rounded what is stored in float32, so there only the bits that it holds are compared."""
    release, trainer = RELEASES[name], untrained(name, dtype)
    checkpoint = open_checkpoint(release)
    weights = {key: weight for key, weight in checkpoint.weights.items() if not is_activation_scale(key)}
    wide, held_dtype = [key for key in weights if weights[key].format == "float32"], resolve_dtype(checkpoint, dtype)

    def assert_unchanged(*both):
        assert_same_weights(*(values | {key: values[key].to(held_dtype) for key in wide} for values in both))

    dense = load_shard(release, Layout(), rank=0, dtype=dtype)
    before = {key: tensor.clone() for key, tensor in dense.tensors.items()}
    torch._foreach_zero_([dense.tensors[key] for key in weights])
    WeightSync(dense, trainer).run()
    assert_unchanged(dict(dense.tensors), before)

    expected = decoded(release)
    if name.startswith(NOT_EXPORTED):
        with pytest.raises(LayoutError, match="reads but does not write"):
            export_checkpoint(trainer, tmp_path / "like", release)
    else:
        export_checkpoint(trainer, tmp_path / "like", release)
        assert stored_tensors(tmp_path / "like").keys() == stored_tensors(release).keys()
        assert_unchanged(decoded(tmp_path / "like"), expected)

    packed = load_shard(release, Layout(), rank=0, packed=True, dtype=dtype)
    if name.startswith(NOT_SYNCED):
        with pytest.raises(LayoutError, match="which a sync cannot write"):
            WeightSync(packed, trainer)
    else:
        sync = WeightSync(packed, trainer)
        for weight in weights.values():
            packed.tensors[weight.codes.name].view(-1).view(torch.uint8).zero_()
        sync.run()
        assert_unchanged(decoded(as_checkpoint(packed, release, tmp_path / "synced")), expected)


def as_checkpoint(shard, release, folder):
    """Write a whole packed shard beside the configs of its release."""
    shutil.copytree(release, folder, ignore=shutil.ignore_patterns("*.safetensors*"), copy_function=shutil.copyfile)
    stem = "consolidated" if (release / "params.json").exists() else "model"
    save_file({key: tensor.clone() for key, tensor in shard.tensors.items()}, folder / f"{stem}.safetensors")
    return folder


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_deepseek_v4_gets_the_names_of_its_release_which_save_pretrained_does_not_give(tmp_path):
    model = from_pretrained(V4, device="cpu")
    export_checkpoint(from_tensors(model, model.config), tmp_path, "bf16")
    assert_same_weights(in_float32(stored_tensors(tmp_path)), in_float32(read_all(open_checkpoint(V4))))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("family", "form"), [("nemotron_h", "fp8_pc_pt"), ("minimax_m2", "nvfp4")])
def test_a_quantized_release_keeps_its_names_and_formats(family, form, tmp_path):
    twin = tiny_of(family)
    export_checkpoint(saved(twin, tmp_path / "dense"), tmp_path / "release", form, include=["*.o_proj"])
    export_checkpoint(from_tensors(twin, twin.config), tmp_path / "preset", form, include=["*.o_proj"])
    expected = stored_tensors(tmp_path / "release")
    assert_same_weights(stored_tensors(tmp_path / "preset"), expected)
    model = from_pretrained(tmp_path / "release", device="cpu")
    export_checkpoint(from_tensors(model, model.config), tmp_path / "like", tmp_path / "release")
    assert_same_weights(stored_tensors(tmp_path / "like"), expected)

    packed = from_pretrained(tmp_path / "release", device="cpu", packed=True)
    WeightSync(packed, retrained(twin, 1)).run()
    held = from_tensors(packed, packed.config)
    for name, tensor in twin.named_parameters():
        assert (held.read(name, dtype=torch.float32) - tensor).norm() <= 0.15 * tensor.norm(), name


@pytest.mark.parametrize("family", ["nemotron_h", "inkling2_text"])
@pytest.mark.parametrize("is_snapshot", [False, True])
def test_a_rank_of_a_layout_with_stacked_experts(family, is_snapshot, tmp_path):
    model, layout, options = tiny_of(family), Layout(), {"rank": 0, "stack_experts": True}
    release = saved(model, tmp_path / "release")
    if is_snapshot:
        save_snapshot(load_shard(release, layout, **options), release := tmp_path / "snapshot")
    else:
        layout, options["rank"] = Layout(tp=2, ep=2), 1
    shard = load_shard(release, layout, **options)
    WeightSync(shard, retrained(model, 1)).run()
    assert_as_loaded(shard, saved(model, tmp_path / "trained"), layout, **options)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_quantized_head_with_padding_is_refused(tmp_path):
    model = tiny_of("inkling2_text")
    export_checkpoint(saved(model, tmp_path / "dense"), tmp_path / "fp8", "fp8_dynamic", include=["*.unembed"])
    with pytest.raises(LayoutError, match=r"unembed\.weight is quantized with rows of padding"):
        WeightSync(load_shard(tmp_path / "fp8", Layout(), rank=0, packed=True), model)


def test_a_dcp_folder_and_the_diff_of_its_export(tmp_path):
    model = tiny_of("nemotron_h")
    shard = load_shard(saved(model, tmp_path / "release"), Layout(), rank=0)
    expected = stored_tensors(saved(retrained(model, 1), tmp_path / "trained"))
    dcp.save(model.state_dict(), checkpoint_id=tmp_path / "dcp")
    model.config.save_pretrained(tmp_path / "dcp")
    WeightSync(shard, tmp_path / "dcp").run()
    assert_same_weights(shard.tensors, expected)
    export_checkpoint(tmp_path / "dcp", tmp_path / "bf16", "bf16")
    assert_same_weights(in_float32(stored_tensors(tmp_path / "bf16")), expected)
    assert main(["diff", str(tmp_path / "dcp"), str(tmp_path / "trained")]) == 0
    assert main(["diff", str(tmp_path / "release"), str(tmp_path / "dcp")]) == 1


def test_adapters_on_a_weight_that_the_release_fuses(tmp_path):
    model = tiny_of("param2moe")
    shard = load_shard(saved(model, tmp_path / "release"), Layout(), rank=0)
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False))
    WeightSync(shard, tuned).run()
    torch.testing.assert_close(shard.tensors, stored_tensors(saved(tuned.merge_and_unload(), tmp_path / "merged")))


def test_a_fused_weight_is_not_made_up_from_some_of_its_parts(tmp_path):
    model = tiny_of("param2moe")
    shard = load_shard(saved(model, tmp_path), Layout(), rank=0)
    state = {name: tensor for name, tensor in model.state_dict().items() if "v_proj" not in name}
    with pytest.raises(CheckpointError, match=r"nothing for .*query_key_value"):
        WeightSync(shard, from_tensors(state, model.config))


def test_a_source_with_more_tokens_and_experts_than_the_reference(tmp_path):
    release = saved(tiny_of("minimax_m2"), tmp_path / "release")
    grown = tiny_of("minimax_m2", vocab_size=130, num_local_experts=6)
    with pytest.warns(UserWarning, match=r"has no .*experts\.4\.w1"):
        export_checkpoint(from_tensors(grown, grown.config), tmp_path / "like", release)
    assert_same_weights(stored_tensors(tmp_path / "like"), stored_tensors(saved(grown, tmp_path / "grown")))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", ["nemotron_h", "minimax_m2", "param2moe", "ernie4_5_moe"])
def test_further_layers_get_the_names_and_formats_of_the_release(family, tmp_path):
    kinds = ["mamba", "moe", "attention"]
    small, grown = (
        tiny_of(family, **{"layers_block_type": kinds * n} if family == "nemotron_h" else {"num_hidden_layers": 2 * n})
        for n in (1, 2)
    )
    export_checkpoint(saved(small, tmp_path / "small"), tmp_path / "release", "fp8_dynamic")
    export_checkpoint(saved(grown, tmp_path / "grown"), tmp_path / "preset", "fp8_dynamic")
    export_checkpoint(grown, tmp_path / "dense", tmp_path / "small")
    assert_same_weights(stored_tensors(tmp_path / "dense"), stored_tensors(tmp_path / "grown"))
    export_checkpoint(grown, tmp_path / "like", tmp_path / "release")
    assert stored_tensors(tmp_path / "like").keys() == stored_tensors(tmp_path / "preset").keys()
    loaded = from_pretrained(tmp_path / "like", device="cpu")
    for name, tensor in grown.named_parameters():
        assert (loaded.get_parameter(name) - tensor).norm() <= 0.05 * tensor.norm(), name


def test_a_renamed_source_that_lacks_a_matrix_is_refused(tmp_path):
    model = tiny_of("nemotron_h")
    state = {name: tensor for name, tensor in model.state_dict().items() if "in_proj" not in name}
    with pytest.raises(CheckpointError, match=r"lacks .*in_proj"):
        export_checkpoint(from_tensors(state, model.config), tmp_path / "like", saved(model, tmp_path / "release"))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("is_like", [False, True])
@pytest.mark.parametrize("family", ["nemotron_h", "param2moe"])
def test_a_renamed_model_keeps_its_prediction_layers_its_files_and_a_head_that_was_untied(family, is_like, tmp_path):
    release = saved(tiny_of(family, tie_word_embeddings=True), tmp_path / "release")
    predicting = {"mtp.layers.0.eh_proj.weight": torch.arange(128.0).view(2, 64)}
    with edited_tensors(release) as tensors:
        tensors.update(predicting)
    with edited_json(release / "config.json") as config:
        config["num_nextn_predict_layers"] = 1
    (release / "tokenizer.json").write_text("{}")
    model = from_pretrained(release, device="cpu")
    trained = torch.full_like(model.lm_head.weight, 0.5)
    model.lm_head.weight = torch.nn.Parameter(trained)

    export_checkpoint(model, tmp_path / "out", release if is_like else "bf16")
    expected = stored_tensors(release) | {"lm_head.weight": trained}
    assert_same_weights(in_float32(stored_tensors(tmp_path / "out")), expected)
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert (config["tie_word_embeddings"], config["num_nextn_predict_layers"]) == (False, 1)
    assert (tmp_path / "out" / "tokenizer.json").exists()


@pytest.mark.parametrize("way", ["sync", "load"])
def test_a_language_model_fills_its_part_of_a_multimodal_one(way, tmp_path):
    server = tiny_of("qwen3_5_moe", TOWERS)
    model = retrained(transformers.AutoModelForCausalLM.from_pretrained(saved(server, tmp_path / "release")), 1)
    if way == "sync":
        report = WeightSync(server, model, strict=False).run()
    else:
        report = load_into(server, from_tensors(model, model.config), strict=False)
    assert_same_weights(server.model.language_model.state_dict(), model.model.state_dict())
    assert server.lm_head.weight.equal(model.lm_head.weight)
    assert not report.unexpected
    assert all(".visual." in name for name in report.missing)


def test_a_module_whose_release_reorders_its_weights():
    server, model = tiny_of("kimi_k25", TOWERS), retrained(tiny_of("kimi_k25", TOWERS), 1)
    WeightSync(server, model).run()
    assert_same_weights(server.state_dict(), model.state_dict())


def test_a_name_that_is_only_spelt_alike_never_displaces_the_right_one(tmp_path):
    model = tiny_of("llama")
    stray = {"text_model.norm.weight": torch.zeros(64)}
    server = retrained(tiny_of("llama"), 1)
    report = load_into(server, write(tmp_path, model.state_dict() | stray, **model.config.to_dict()), strict=False)
    assert report.unexpected == tuple(stray)
    assert_same_weights(server.state_dict(), model.state_dict())


def test_a_models_own_state_is_not_converted_again(tmp_path, monkeypatch):
    """Some conversions reorder a weight and keep its name."""
    from transformers.core_model_loading import PermuteForRope, WeightConverter

    from shardload.models import conversions

    converters = [WeightConverter("q_proj.weight", "q_proj.weight", [PermuteForRope()])]
    monkeypatch.setattr(conversions, "get_model_conversion_mapping", lambda model: converters)
    release = saved(server := tiny_of("olmo2"), tmp_path / "release")
    model = from_pretrained(release, device="cpu")
    WeightSync(server, model).run()
    assert_same_weights(server.state_dict(), model.state_dict())
    export_checkpoint(from_tensors(model, model.config), tmp_path / "like", release)
    assert_same_weights(stored_tensors(tmp_path / "like"), stored_tensors(release))


def from_stages_to_a_server_without_transformers(rank, root):
    """Ranks 0 and 1 divide the first layer, and rank 2 has the rest."""
    mesh, layout, shard = DeviceMesh("cpu", [0, 1]), Layout(), None
    state, config = {}, None
    if rank < 3:
        model = retrained(tiny_of("inkling2_loop_text"), 1)
        state = {name: tensor for name, tensor in model.state_dict().items() if (".layers.0." in name) == (rank < 2)}
        config = model.config
    else:
        sys.modules["transformers"] = None
        shard = load_shard(root / "release", layout, rank=0)
    if rank < 2:
        state = {name: distribute_tensor(tensor, mesh, [Shard(0)]) for name, tensor in state.items()}
    source = from_tensors(state, config, group=dist.group.WORLD)
    WeightSync(shard, source, group=dist.group.WORLD).run()
    if shard is None:
        return True
    assert_same_weights(shard.tensors, stored_tensors(root / "trained"))
    dcp_folder = open_checkpoint(root / "dcp")
    with pytest.warns(UserWarning, match="keeps the names of"):
        export_checkpoint(dcp_folder, root / "bf16", "bf16")
    return str(caught(WeightSync, shard, dcp_folder))


def test_a_trainer_translates_for_a_server_that_has_no_transformers(tmp_path):
    model = tiny_of("inkling2_loop_text")
    saved(model, tmp_path / "release")
    saved(retrained(model, 1), tmp_path / "trained")
    dcp.save(model.state_dict(), checkpoint_id=tmp_path / "dcp")
    model.config.save_pretrained(tmp_path / "dcp")
    alone = on_ranks(4, from_stages_to_a_server_without_transformers, tmp_path)[3]
    assert "install accelerate and a transformers that can build this model" in alone


@pytest.mark.parametrize(
    ("family", "auto_class", "stated"),
    [("glm_moe_dsa", "AutoModelForCausalLM", {"head_dim": 192}), ("kimi_k25", TOWERS, {"model_type": "kimi_k2"})],
)
def test_two_configs_are_the_same_if_transformers_makes_the_same_of_both(family, auto_class, stated, tmp_path):
    path = saved(tiny_of(family, auto_class), tmp_path / "release") / "config.json"
    config = json.loads(path.read_text())
    config.get("text_config", config).update(stated)
    path.write_text(json.dumps(config))
    model = retrained(getattr(transformers, auto_class).from_pretrained(path.parent), 1)
    shard = load_shard(path.parent, Layout(), rank=0)
    WeightSync(shard, model).run()
    assert_same_weights(shard.tensors, stored_tensors(saved(model, tmp_path / "trained")))
    other = copy.deepcopy(model.config)
    other.get_text_config().routed_scaling_factor = 7.0
    with pytest.raises(CheckpointError, match=r"routed_scaling_factor=7\.0"):
        WeightSync(shard, from_tensors(model, other))
