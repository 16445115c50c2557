"""The vLLM column of the table in docs/export.md: its default loader on each export that the shim has kernels for."""

import pytest
import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import Qwen2Tokenizer

from shardload import from_pretrained
from tests.engines.vllm.rig import BOTH, EngineError, agreement, forked, generated
from tests.support.exports import FORMS, warnings_of
from tests.support.models import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:.*also quantizes activations")
SIZES = dict.fromkeys(("hidden_size", "intermediate_size", "intermediate_size_mlp", "moe_intermediate_size"), 128)
SIZES |= {"vocab_size": 256, "head_dim": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
EXPORTS = FORMS | {name: (name, {}) for name in ("bf16", "w8a16", "fp8_pc_pt")}
PER_TOKEN = ("fp8_dynamic", "fp8_pc_pt")
READ = {
    "llama": ("w4a16", "zero points", "fp8_block", *PER_TOKEN),
    "qwen3_moe": ("bf16", "w4a16", "w8a16", "zero points", "fp8_block"),
    **dict.fromkeys(("mixtral", "granitemoe", "llama4_text"), ("w4a16", "fp8_block")),
}


def exported(family, name, folder, **options):
    """Return the warnings. vLLM's Llama 4 routes each token to one expert."""
    model = tiny_model(family, **SIZES, num_experts_per_tok=1 if "llama4" in family else 2)
    for key, parameter in model.named_parameters():
        parameter.data.normal_("norm" in key, 0.05)
    model.bfloat16().save_pretrained(folder / "in")
    return warnings_of(folder / "in", folder / "out", EXPORTS[name][0], **EXPORTS[name][1] | options)


def agrees(folder, tolerance=0.02, **options):
    model = from_pretrained(folder, dtype=torch.float32, device="cpu")
    return agreement(forked(generated, folder, **options)[0], model, tolerance) >= 0.95


@pytest.mark.parametrize(("family", "name"), [(family, name) for family, names in READ.items() for name in names])
def test_vllm_reads_the_export(family, name, tmp_path):
    assert "vLLM" not in exported(family, name, tmp_path)
    # Rounding the activations to FP8 gives about 0.035, and one misread module 0.5.
    assert agrees(tmp_path / "out", 0.08 if name in PER_TOKEN else 0.02)


def test_vllm_refuses_model_optimizers_experts_with_a_scale_for_each_channel(tmp_path):
    exported("qwen3_moe", "fp8_pc_pt", tmp_path)
    with pytest.raises(EngineError, match=r"shape '\[\]' is invalid"):
        forked(generated, tmp_path / "out")


def test_an_export_that_lost_its_tokenizer_starts_only_with_another_or_with_none(tmp_path):
    exported("qwen3_moe", "bf16", tmp_path)
    model, lost = from_pretrained(tmp_path / "in", device="cpu"), tmp_path / "lost"
    (tmp_path / "in").rename(tmp_path / "moved")
    assert "has no tokenizer" in warnings_of(model, lost, "bf16")
    with pytest.raises(EngineError, match="Save its tokenizer into this folder"):
        forked(generated, lost, skip_tokenizer_init=False)
    vocabulary = {token: number for number, token in enumerate(sorted(ByteLevel.alphabet())[:255])}
    Qwen2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(tmp_path / "tokenizer")
    assert agrees(lost)
    assert agrees(lost, skip_tokenizer_init=False, tokenizer=str(tmp_path / "tokenizer"))


def test_the_advice_for_gpt_oss_works(tmp_path):
    assert "--config-format shardload" in exported("gpt_oss", "w4a16", tmp_path, include=["*.experts"])
    assert agrees(tmp_path / "out", **BOTH)
