"""Where a format's settings may be, and which of them are refused or reported."""

import json

import pytest
import torch

from shardload import (
    CheckpointError,
    Layout,
    load_shard,
    open_checkpoint,
)
from shardload.cli.main import main
from tests.formats.helpers import (
    AUTO_ROUND,
    AWQ,
    GPTQ,
    decodes_to,
    quietly,
    refused,
)
from tests.support.checking import assert_same_weights, read_all, stored_tensors
from tests.support.making import (
    MORE,
    REFERENCES,
    copy_of,
    edited_json,
    named,
    write,
)


def with_settings(source, **changes):
    config = open_checkpoint(source).config
    return config | {"quantization_config": config["quantization_config"] | changes}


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


def test_mlx_is_refused_by_name(tmp_path):
    parts = {"weight": torch.zeros(8, 8, dtype=torch.uint32), "scales": torch.ones(8, 1), "biases": torch.ones(8, 1)}
    settings = {"bits": 4, "group_size": 64, "mode": "affine"}
    with pytest.raises(CheckpointError, match="MLX"):
        open_checkpoint(write(tmp_path, named("x", parts), quantization=settings, quantization_config=settings))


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


@pytest.mark.parametrize("path", [["llm_config"], ["language_config"], ["thinker_config", "text_config"]], ids=str)
def test_the_settings_may_be_in_the_language_models_section(path, tmp_path):
    config = (source := open_checkpoint(AWQ)).config
    for key in reversed(path):
        config = {"model_type": "internvl_chat", key: config}
    write(tmp_path, {f"language_model.{name}": tensor for name, tensor in stored_tensors(AWQ).items()}, **config)
    decodes_to(tmp_path, {f"language_model.{name}": tensor for name, tensor in read_all(source).items()})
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
