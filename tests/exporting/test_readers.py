"""Each export either loads correctly in transformers, or comes with a warning that names it. Never both."""

import warnings

import pytest
import torch

from shardload import from_pretrained, open_checkpoint
from tests.support.exports import FORMS, built, warnings_of
from tests.support.models import COMMON, GQA, TOKENS, error_of, tiny_model
from tests.support.ranks import caught

pytestmark = pytest.mark.filterwarnings("ignore:.*also quantizes activations")
SIZES = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 128, "intermediate_size_mlp": 128}
SIZES |= {"moe_intermediate_size": 128, "num_hidden_layers": 1, "layer_types": ["full_attention"]}
DENSE_EXPERTS = {f"{name} without experts": (name, {"ignore": ["*.experts"]}) for name in ("w4a16", "fp8_block")}
# The table in docs/export.md: for each family, the exports that transformers does not load correctly.
UNREAD = {
    "llama": set(),
    **dict.fromkeys(("qwen3_moe", "mixtral"), frozenset(("zero points", "nvfp4", "mxfp8", "w4a16 without experts"))),
    "llama4_text": {"fp8_block", "fp8_block without experts"},
    "granitemoe": frozenset(FORMS),
    "gpt_oss": set(),
}


@torch.no_grad()
def loads_correctly(folder, model_class, is_plain_too, **inputs):
    from transformers import CompressedTensorsConfig, FineGrainedFP8Config

    is_block = open_checkpoint(folder).config["quantization_config"]["quant_method"] == "fp8"
    dequantize = (FineGrainedFP8Config if is_block else CompressedTensorsConfig)(dequantize=True)
    ways = [{"quantization_config": dequantize}, *[{}] * is_plain_too]
    expected = from_pretrained(folder, device="cpu")(TOKENS, **inputs).logits
    try:
        for options in ways:
            with warnings.catch_warnings(action="ignore"):
                model = model_class.from_pretrained(folder, **options)
                for module in model.modules():
                    module.quantization_enabled = False  # compressed-tensors would round the activations
                if not error_of(model(TOKENS, **inputs).logits.float(), expected.float()) < 0.01:
                    return False
    except Exception:
        return False
    return True


def outcome(model, tmp_path, form, inputs=None, **options):
    model.bfloat16().save_pretrained(tmp_path / "in")
    said = warnings_of(tmp_path / "in", tmp_path / "out", form, **options)
    is_read = loads_correctly(tmp_path / "out", type(model), form != "fp8_block", **inputs or {})
    assert ("transformers" in said) != is_read, said
    return is_read


@pytest.mark.parametrize(
    ("family", "name"),
    [(family, name) for family in UNREAD for name in FORMS | (DENSE_EXPERTS if family != "llama" else {})],
)
def test_the_table_of_what_transformers_reads(family, name, tmp_path):
    form, options = (FORMS | DENSE_EXPERTS)[name]
    assert outcome(tiny_model(family, **SIZES), tmp_path, form, **options) == (name not in UNREAD[family])


@pytest.mark.parametrize("form", ["fp8_dynamic", "w4a16", "fp8_block"])
def test_modules_that_transformers_renames_are_ignored_under_both_names(form, tmp_path):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    tower |= {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 8}
    text = COMMON | GQA | SIZES | {"model_type": "llama"}
    model = built("llava", "AutoModelForImageTextToText", text_config=text, vision_config=tower, image_token_id=63)
    assert outcome(model, tmp_path, form)
    settings = open_checkpoint(tmp_path / "out").config["quantization_config"]
    assert {"lm_head", "language_model.lm_head"} <= {*settings.get("ignore", settings.get("modules_to_not_convert"))}


@pytest.mark.parametrize(
    ("kind", "config", "include", "is_read"),
    [
        ("gpt2", {"n_embd": 32, "n_layer": 1, "n_head": 2, "vocab_size": 64}, ["*.c_attn", "*.c_fc"], False),
        ("gpt_neox", COMMON | {"intermediate_size": 32}, ["*.dense*"], True),
        ("olmoe", COMMON | {"intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}, [], True),
        ("qwen3_moe", COMMON | GQA | {"num_experts": 8, "moe_intermediate_size": 32}, ["*.mlp.gate"], False),
        ("llama", COMMON | GQA, ["lm_head"], True),
    ],
)
def test_only_linear_modules_can_be_quantized_for_transformers(kind, config, include, is_read, tmp_path):
    assert outcome(built(kind, **config), tmp_path, "fp8_dynamic", include=include) == is_read


@pytest.mark.parametrize("name", [name for name in FORMS if name != "fp8_block"])
def test_a_quantized_embedding_is_among_the_targets(name, tmp_path):
    form, options = FORMS[name]
    is_read = outcome(tiny_model("llama", **SIZES), tmp_path, form, include=["*.embed_tokens"], **options)
    assert is_read == ("fp8" in name)


def test_blocks_that_do_not_divide_a_matrix_get_a_warning(tmp_path):
    assert not outcome(tiny_model("llama", **SIZES | {"intermediate_size": 192}), tmp_path, "fp8_block")


def test_llama_4s_reordered_projections_stay_unquantized_unless_asked_for(tmp_path):
    tiny_model("llama4_text", **SIZES).bfloat16().save_pretrained(tmp_path / "in")
    assert not warnings_of(tmp_path / "in", tmp_path / "usual", "w4a16")
    weights = open_checkpoint(tmp_path / "usual").weights
    formats = [weights[f"model.layers.0.self_attn.{letter}_proj.weight"].format for letter in "qkvo"]
    assert [label == "bfloat16" for label in formats] == [True, True, True, False]
    assert "vLLM and SGLang reorder" in warnings_of(tmp_path / "in", tmp_path / "all", "w4a16", include=["*.self_attn"])


@pytest.mark.parametrize("form", ["w4a16", "fp8_dynamic", "fp8_block", "mxfp4"])
def test_experts_that_engines_would_skip_stay_stacked_unless_asked_for(form, tmp_path):
    tiny_model("gpt_oss", **SIZES).bfloat16().save_pretrained(tmp_path / "in")
    assert "experts of gpt_oss stay unquantized" in warnings_of(tmp_path / "in", tmp_path / "usual", form)
    said = warnings_of(tmp_path / "in", tmp_path / "out", form, include=["*.experts"])
    assert "vLLM and SGLang will skip" in said
    assert "transformers will not load" in said
    assert not warnings_of(tmp_path / "in", tmp_path / "stacked", form, ignore=["*.experts"])


@pytest.mark.parametrize(
    ("form", "stack", "generates"),
    [
        ("w8a16", "*coder", False),
        ("w8a16", "decoder", False),
        ("fp8_dynamic", "*coder", False),
        ("fp8_dynamic", "decoder", True),
    ],
)
def test_an_encoder_decoder_that_cannot_generate_gets_a_warning(form, stack, generates, tmp_path):
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    model = built("t5", "AutoModelForSeq2SeqLM", vocab_size=64, **sizes)
    said = warnings_of(model, tmp_path, form, include=[f"{stack}.*Attention.[qkvo]"])
    outcome = caught(lambda: type(model).from_pretrained(tmp_path).generate(TOKENS, max_new_tokens=2))
    assert isinstance(outcome, Exception) != generates
    assert ("transformers will not load" in said) != generates
