"""peft's options that need more than plain LoRA's hooks, against peft on transformers' own model."""

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from safetensors.torch import load_file

from shardload import Layout, LayoutError
from shardload.versions import has_version
from tests.support.models import TOKENS, error_of, tiny_model
from tests.support.ranks import caught, on_ranks
from tests.support.tuning import BATCHES, adam, assert_close, by_transformers, load, own_texts, step

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.skipif(
        not has_version("transformers", "5.25"), reason="older ones lack LoRA or repeated heads under tp"
    ),
]
LAYOUTS = [Layout(tp=2, ep=2), Layout(ep=2)]
CASES = {
    "a copy of the head": ("untied", {"modules_to_save": ["lm_head"]}),
    "copies of norms and layers": ("untied", {"modules_to_save": ["q_norm", "v_proj", "gate", "embed_tokens"]}),
    "tied copies": ("tied", {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}),
    "untied copies": ("tied", {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "a copy of the experts": ("untied", {"modules_to_save": ["experts"]}),
    "DoRA": ("untied", {"use_dora": True, "target_modules": ["q_proj", "o_proj", "lm_head"]}),
    "PiSSA": ("untied", {"init_lora_weights": "pissa"}),
    "fast PiSSA": ("untied", {"init_lora_weights": "pissa_niter_2"}),
    "OLoRA with DoRA": ("untied", {"init_lora_weights": "olora", "use_dora": True}),
    "orthogonal": ("untied", {"init_lora_weights": "orthogonal"}),
    "latent attention": ("latent", {"target_modules": ["q_a_proj", "kv_a_proj_with_mqa", "kv_b_proj"]}),
    "repeated heads": ("one head", {"target_modules": ["q_proj", "v_proj"]}),
    "DoRA on repeated heads": ("one head", {"target_modules": ["k_proj"], "use_dora": True}),
}
LAYOUTS_OF = {"copies of norms and layers": [0, 1], "DoRA": [0, 1], "fast PiSSA": [0, 1], "a copy of the experts": [1]}


def tuned(model, options, folder, rank=0, ranks=1, tp=1):
    """Return the logits before training, after it, and after merging."""
    torch.manual_seed(rank if "niter" in options.get("init_lora_weights", "") else 0)
    model = get_peft_model(model, LoraConfig(**{"r": 4, "target_modules": ["q_proj", "o_proj"]} | options))
    logits, optimizer = [model(TOKENS).logits.detach()], adam(model)
    for batch in BATCHES[:3]:
        step(model, optimizer, own_texts(batch, rank, ranks, tp))
    model.save_pretrained(folder, is_main_process=rank == 0)
    with torch.no_grad():
        logits.append(model(TOKENS).logits)
        logits.append(model.merge_and_unload()(TOKENS).logits)
    return torch.stack(logits)


def tuned_on_rank(rank, root):
    found = {}
    for name, (source, options) in CASES.items():
        for number in LAYOUTS_OF.get(name, [0]):
            layout = LAYOUTS[number]
            model = load(root / source, layout)
            found[name, number] = tuned(model, options, root / f"{name} {number}", rank, 2, layout.tp)
    experts = CASES["a copy of the experts"][1]
    refusals = [("modules_to_save", caught(tuned, load(root / "untied", LAYOUTS[0]), experts, root / "refused"))]
    refused = [
        ("ia3", "tied", IA3Config(target_modules=["k_proj"], feedforward_modules=[])),
        ("use_dora", "tied", LoraConfig(target_modules=["embed_tokens"], use_dora=True)),
        ("use_dora", "latent", LoraConfig(target_modules=["kv_a_proj_with_mqa"], use_dora=True)),
    ]
    return found, refusals + [
        (word, caught(get_peft_model, load(root / name, LAYOUTS[0]), config)) for word, name, config in refused
    ]


def test_they_train_save_and_merge_as_in_one_process(tmp_path):
    for name in ("tied", "untied"):
        tiny_model("qwen3_moe", tie_word_embeddings=name == "tied", attention_bias=True).save_pretrained(
            tmp_path / name
        )
    tiny_model("deepseek_v3").save_pretrained(tmp_path / "latent")
    tiny_model("qwen3_moe", num_key_value_heads=1).save_pretrained(tmp_path / "one head")
    expected = {
        name: tuned(by_transformers(tmp_path / source), options, tmp_path / name)
        for name, (source, options) in CASES.items()
    }
    for found, refusals in on_ranks(2, tuned_on_rank, tmp_path):
        for (name, number), logits in found.items():
            assert error_of(logits, expected[name]) <= 2e-4, (name, LAYOUTS[number])
            saved = (
                load_file(tmp_path / folder / "adapter_model.safetensors") for folder in (f"{name} {number}", name)
            )
            assert_close(*saved, (name, LAYOUTS[number]), 1e-3)
        for word, refusal in refusals:
            assert isinstance(refusal, LayoutError)
            assert word in str(refusal)
