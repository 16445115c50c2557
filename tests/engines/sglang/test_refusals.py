"""What stops SGLang's start, with shardload's message."""

import re

import pytest

from shardload import export_checkpoint
from tests.engines.sglang.rig import LAYOUTS, OURS, differing, outcomes, parameters, values
from tests.support.making import DOWN, copy_of, edited_tensors
from tests.support.models import COMMON, FAMILIES


def errors(source, *flags):
    """The last line of each rank's traceback."""
    return [(rank.error or "It started.").strip().splitlines()[-1] for rank in outcomes(parameters, source, *flags)]


def test_an_experts_missing_scale_stops_every_rank(made, tmp_path):
    folder = copy_of(made("qwen-w4a16"), tmp_path)
    with edited_tensors(folder) as tensors:
        del tensors[f"{DOWN}_scale"]
    assert errors(folder) == ["It started."]
    first, second = errors(folder, *OURS, *LAYOUTS["tp2-ep"])  # the expert is the first rank's alone
    for error in (first, second):
        assert error.startswith("shardload.errors.")
        assert DOWN.removesuffix(".weight") in error
        assert "weight_scale" in error


def test_a_parameter_that_nothing_wrote_stops_every_rank(made, tmp_path):
    """Mixtral's names for experts leave the checkpoint whole, but SGLang's Qwen3 does not read them."""
    folder = copy_of(made("qwen-bf16"), tmp_path)
    with edited_tensors(folder) as tensors:
        for name in [name for name in tensors if name.startswith("model.layers.0.mlp.experts.")]:
            tensors[name.replace("gate_proj", "w1").replace("up_proj", "w3").replace("down_proj", "w2")] = tensors.pop(
                name
            )
    assert errors(folder) == ["It started."]
    for error in errors(folder, *OURS, *LAYOUTS["tp2-ep"]):
        assert re.search(r"no values for model.layers.0.mlp.experts.w13_weight, .*unfilled_parameters", error)
    assert errors(folder, *OURS, "--model-loader-extra-config", '{"allow": ["unfilled_parameters"]}') == ["It started."]
    with edited_tensors(folder) as tensors:
        del tensors["lm_head.weight"]
    assert "lm_head.weight" in errors(folder, *OURS)[0]


def test_llama4s_reordered_rows_must_not_have_scales_of_their_own(tmp_path):
    from transformers import Llama4Config, Llama4ForConditionalGeneration

    text = COMMON | FAMILIES["llama4_text"] | {"hidden_size": 64, "intermediate_size": 32, "intermediate_size_mlp": 32}
    vision = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 128}
    vision |= {"image_size": 28, "vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32}
    dense = tmp_path / "dense"
    Llama4ForConditionalGeneration(Llama4Config(text_config=text, vision_config=vision)).bfloat16().save_pretrained(
        dense
    )
    assert differing(values(parameters, dense, *OURS), values(parameters, dense)) == []
    export_checkpoint(dense, tmp_path / "fp8", "fp8_dynamic", include=["language_model.*.self_attn.[qkv]_proj"])
    assert errors(tmp_path / "fp8") == ["It started."]
    (error,) = errors(tmp_path / "fp8", *OURS)
    assert re.search(r"reorders the rows of \S+_proj.weight, but not all .* `shardload export`", error)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--model-loader-extra-config", '{"num_threads": 2}'), "It takes source, exchange, storage_options, timeout"),
        (("--modelopt-quant", "fp8"), "with a loader of its own"),
        (("--model-loader-extra-config", '{"source": "x"}', "--model-checksum", "x"), "either it or `source`"),
    ],
)
def test_flags_that_would_have_no_effect(flags, message, made):
    (error,) = errors(made("qwen-bf16"), *OURS, *flags)
    assert message in error
