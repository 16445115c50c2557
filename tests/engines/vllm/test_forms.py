"""`--config-format shardload`: whatever form vLLM is shown, it computes what transformers does on decoded weights."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file

from tests.engines.vllm import rig
from tests.engines.vllm.rig import BOTH, LAYOUTS, OURS, EngineError, agreement, engine, forked, generated
from tests.support.making import MORE, REFERENCES, copy_of, edited_json, edited_tensors, write_moe
from tests.support.models import dense_model

# The shim has no vision towers and no sparse attention.
CANNOT_RUN = ("ct-llama4-fp8-dynamic", "ct-qwen3_vl_moe-w4a16-g32", "ct-glm_moe_dsa-w3a16-g32-asym")
CPU_ATTENTION = "vllm.v1.attention.backends.cpu_attn"
OPTIONS = {
    # transformers assumes these, and vLLM wants them stated.
    "ct-deepseek": {"hf_overrides": {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}},
    # Its tied head gives one large logit, which bfloat16 rounds by more than the tolerance under any loader.
    "bf16-granitemoe": {"dtype": "float32"},
}
FORMS = {
    "awq-": "as it is stored",
    "gptq-qwen3_moe-w4-g32-asym": "repacked to int4-g32-asym",
    "gptq-qwen3_moe-w3": "widened to int4-g32-asym",
    "ct-qwen3_moe-w3a16-g32-asym-aligned-old": "widened to int4-g32-asym",
    "ct-qwen3_moe-w4a16-g32-asym-gidx-old": "decoded to 16 bits",
    "modelopt-llama4-fp8": "repacked to fp8-channel, with",
    "modelopt-llama4-nvfp4": "decoded to 16 bits",
    "autoround-qwen3_moe-w4-sym": "repacked to int4-g32-asym, int8-g64-asym",
    "bnb-": "decoded to 16 bits",
    "quark-qwen3_moe-int4": "repacked to int4-g32-asym",
}


def entry_for(name, table):
    return next((entry for start, entry in table.items() if name.startswith(start)), None)


def check_agreement(source, folder, **options):
    """Return the log line about the form. Rounding breaks near ties among experts either way, so a few steps differ."""
    generations, log = forked(generated, source, **BOTH, **options)
    assert agreement(generations, dense_model(source, folder)) >= 0.95, log
    return "".join(re.findall(r"shardload: serving .*", log)[:1])


@pytest.mark.parametrize("name", [name for name in REFERENCES if name not in CANNOT_RUN])
def test_every_reference_agrees_with_transformers(name, tmp_path):
    line = check_agreement(REFERENCES[name], tmp_path, **entry_for(name, OPTIONS) or {})
    assert (entry_for(name, FORMS) or "") in line


# vLLM does not build the other tiny models here, under any loader.
@pytest.mark.parametrize("name", [name for name in MORE if "qwen3_moe" in name])
def test_the_formats_that_are_only_read_agree_too(name, tmp_path, monkeypatch):
    monkeypatch.setattr(rig, "PROMPTS", [[token % 64 for token in prompt] for prompt in rig.PROMPTS])
    assert (entry_for(name, FORMS) or "") in check_agreement(MORE[name], tmp_path)


def test_settings_that_are_only_beside_the_config(tmp_path):
    folder = copy_of(REFERENCES["awq-qwen3_moe-w4-g32-asym"], tmp_path)
    with edited_json(folder / "config.json") as config:
        (folder / "quantization_config.json").write_text(json.dumps(config.pop("quantization_config")))
    assert "repacked to int4-g32-asym" in check_agreement(folder, tmp_path / "dense")


def test_mistrals_own_files(tmp_path):
    from transformers import MistralConfig, MistralForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    model, tensors = MistralForCausalLM(MistralConfig(vocab_size=256, num_hidden_layers=1, **sizes)).eval(), {}
    names = {"model.": "", "embed_tokens": "tok_embeddings", "lm_head": "output", "input_layernorm": "attention_norm"}
    names |= {
        "post_attention_layernorm": "ffn_norm",
        "self_attn.": "attention.w",
        "mlp.": "feed_forward.w",
        "_proj": "",
    }
    for name, values in model.state_dict().items():
        if "_proj" in name:  # the model gets the values that FP8 holds
            values = values.copy_((values * 1024).to(torch.float8_e4m3fn).float() / 1024)
        if re.search("[qk]_proj", name):  # Mistral interleaves the halves of each head
            values = values.view(-1, 2, 16, 128).transpose(1, 2).reshape(-1, 128)
        for usual, own in (names | {"wgate": "w1", "wdown": "w2", "wup": "w3"}).items():
            name = name.replace(usual, own)
        tensors[name] = values.bfloat16()
        if re.search(r"\.w\w\.", name):
            tensors[name], module = (values * 1024).to(torch.float8_e4m3fn), name.removesuffix("weight")
            tensors |= {f"{module}qscale_weight": torch.tensor(2**-10), f"{module}qscale_act": torch.tensor(1.0)}
    save_file(tensors, tmp_path / "consolidated.safetensors")
    params = {"dim": 128, "n_layers": 1, "head_dim": 32, "hidden_dim": 256, "n_heads": 4, "n_kv_heads": 2}
    params |= {"vocab_size": 256, "norm_eps": 1e-6, "rope_theta": 10000.0, "max_position_embeddings": 256}
    params |= {"quantization": {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}}
    (tmp_path / "params.json").write_text(json.dumps(params))
    generations, log = forked(generated, tmp_path, **BOTH, **LAYOUTS["tp2"], dtype="bfloat16")
    assert agreement(generations, model) >= 0.95, log
    assert "shardload: serving fp8/fp8-tensor" in log


@pytest.mark.parametrize(
    ("bits", "layout", "form"),
    [(4, "tp2", "repacked to int4-g16, int4-g32"), (5, "tp2-ep", "widened to int8-g32")],
)
def test_ranks_may_cut_a_group(bits, layout, form, tmp_path):
    source = write_moe(tmp_path / "in", bits, 32, symmetric=True)  # its experts are three groups wide
    line = check_agreement(source, tmp_path / "dense", **LAYOUTS[layout])
    assert form in line
    assert re.search(r"takes [\d.]+ MiB in place of [\d.]+ MiB", line)


@pytest.mark.parametrize("name", [name for name in REFERENCES if re.search("llama4-nvfp4|gptq.*w3|w384|in72", name)])
def test_ranks_cut_other_forms_too(name, tmp_path):
    check_agreement(REFERENCES[name], tmp_path, **LAYOUTS["tp2"])


def cache_scales(folder, **options):
    def scales_in(worker):
        layers = worker.get_model().model.layers
        return [(layer.self_attn.attn._k_scale_float, layer.self_attn.attn._v_scale_float) for layer in layers]

    with engine(folder, **options) as llm:
        return llm.collective_rpc(scales_in)[0], llm.llm_engine.vllm_config.cache_config.cache_dtype


@pytest.mark.parametrize(
    ("name", "module", "form"),
    [
        ("gptq-qwen3_moe-w3-g32-asym-v1-gptqmodel", "", "widened"),
        ("ct-qwen3_moe-w4a16-g32-asym-gidx-old", "{}_proj.", "decoded"),
    ],
)
def test_an_fp8_cache_gets_the_calibrated_scales_in_any_form(name, module, form, tmp_path, monkeypatch):
    """No request is made, so the CPU need not have a kernel for such a cache."""
    monkeypatch.setattr(f"{CPU_ATTENTION}.CPUAttentionBackend.supports_kv_cache_dtype", lambda _: True)
    monkeypatch.setattr(f"{CPU_ATTENTION}._get_attn_isa", lambda *_: "vec")
    folder = copy_of(REFERENCES[name], tmp_path)
    layers = json.loads((folder / "config.json").read_text())["num_hidden_layers"]
    expected = [(0.25 + layer, 0.5 + layer) for layer in range(layers)]
    with edited_tensors(folder) as tensors:
        for layer, scales in enumerate(expected):
            for letter, scale in zip("kv", scales, strict=True):
                tensors[f"model.layers.{layer}.self_attn.{module.format(letter)}{letter}_scale"] = torch.tensor(scale)
    found, log = forked(cache_scales, folder, **BOTH, kv_cache_dtype="fp8")
    assert found == (expected, "fp8")
    assert re.search(f"{form}.* No calibrated scale for activations is used", log)
    assert forked(cache_scales, folder, **BOTH)[0] == ([(1.0, 1.0)] * layers, "auto")


@pytest.mark.both_releases
def test_each_flag_asks_for_the_other_where_it_is_needed():
    with pytest.raises(EngineError, match=r"word-aligned packing .* Add --config-format shardload"):
        forked(generated, REFERENCES["ct-qwen3_moe-w3a16-g32-asym-aligned-old"], **OURS)
    with pytest.raises(EngineError, match="needs --load-format shardload as well"):
        forked(generated, REFERENCES["gptq-qwen3_moe-w3-g32-asym-v1-gptqmodel"], config_format="shardload")
