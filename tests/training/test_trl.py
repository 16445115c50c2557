"""TRL's trainers, unchanged, on models from `from_pretrained`."""

import math
import sys
from importlib.util import find_spec

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import fully_shard

from shardload import Layout, LayoutError, export_checkpoint, from_tensors
from shardload.training.twins import frozen_twin
from tests.support.making import COMMITTED
from tests.support.models import TOKENS, dense_model, error_of, tiny_model
from tests.support.ranks import caught, on_ranks
from tests.support.trl_trainers import trainer_of
from tests.support.tuning import as_torchrun_would, assert_close, by_transformers, load, whole

pytestmark = pytest.mark.skipif(find_spec("trl") is None, reason="needs TRL")

LAYOUTS = [Layout(tp=2), Layout(ep=2), Layout(tp=2, ep=2)]
RUNS = {
    "SFT": ("SFT", {}),
    "SFT of the head alone": ("SFT", {"gradient_checkpointing": False}),
    "SFT by Adafactor, resumed": ("SFT", {"optim": "adafactor", "save_strategy": "steps", "save_steps": 1}),
    "SFT with a copy of the head": ("SFT", {}),
    "DPO": ("DPO", {}),
    "DPO with a precomputed reference": ("DPO", {"precompute_ref_log_probs": True}),
    "DPO with a reference that follows": ("DPO", {"sync_ref_model": True, "ref_model_sync_steps": 1}),
}
TWINS = [
    ("deepseek_v3", Layout(tp=2, ep=2)),
    ("gpt_oss", Layout(etp=2)),
    ("llama4_text", Layout(tp=2, ep=2)),
    ("granitemoe", Layout(ep=2, expert_map=[[3, 0, 0], [1, 2, 3]])),
    ("llama", None),  # under FSDP2
]


def logged(trainer, *keys):
    return torch.tensor([[entry[key] for key in keys] for entry in trainer.state.log_history if "loss" in entry])


def tuned(name, make_model, folder, rows, resumes=True):
    kind, settings = RUNS[name]
    model = make_model()
    if "head alone" in name:
        model.requires_grad_(False).lm_head.requires_grad_(True)
    if "copy of the head" in name:
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]))
    trainer = trainer_of(kind, model, folder, rows, **settings)
    trainer.train()
    if "resumed" in name and resumes:
        trainer = trainer_of(kind, model := make_model(), folder / "again", rows, **settings)
        trainer.train(str(folder / "checkpoint-1"))
    if name == "DPO":
        shapes = [[type(weight) for weight in network.parameters()] for network in (model, trainer.ref_model)]
        assert shapes[0] == shapes[1]
    results = whole(model.state_dict() | {"logits": model.eval()(TOKENS).logits})
    return logged(trainer, "loss", "grad_norm"), logged(trainer, "num_tokens")[0], results


def tuned_alone(rank, root):
    """The oracle does not resume, since transformers' Trainer would lose the trained experts."""
    expected = {name: tuned(name, lambda: by_transformers(root / "start"), root / name, 4, False) for name in RUNS}
    names = ("SFT by Adafactor, resumed", "DPO")
    return expected, {
        (name, None): tuned(name, lambda: load(root / "start"), root / f"{name} alone", 4) for name in names
    }


def tuned_on_rank(rank, root):
    as_torchrun_would(rank)
    found = {}
    for number, layout in enumerate(LAYOUTS):
        names = ("SFT", "DPO") if layout.world_size < layout.tp * layout.ep else RUNS
        for name in names:
            folder = root / f"{name} {number}"
            found[name, layout] = tuned(name, lambda: load(root / "start", layout), folder, 2 * layout.tp)  # noqa: B023
    return found


def test_sft_and_dpo_match_transformers_in_one_process(tmp_path):
    tiny_model("qwen3_moe", vocab_size=66).save_pretrained(tmp_path / "start")
    ((expected, alone),) = on_ranks(1, tuned_alone, tmp_path)
    for found in (alone, *on_ranks(2, tuned_on_rank, tmp_path)):
        for (name, layout), (figures, tokens, weights) in found.items():
            assert error_of(figures, expected[name][0]) <= 1e-3, (name, layout)
            assert tokens == expected[name][1], (name, layout)
            assert_close(weights, expected[name][2], (name, layout), 1e-3)


def sampled(kind, model, folder, **settings):
    """Return this rank's completions, the first step's distance from the reference, and the tuned weights."""
    completions = []

    def reward(completion_ids, **_):
        completions.extend(completion_ids)
        return [sum(tokens) / 100 for tokens in completion_ids]

    settings = {"num_generations": 4, "max_completion_length": 6, "beta": 0.1} | settings
    trainer = trainer_of(kind, model, folder, settings.pop("rows", 4), {"reward_funcs": reward}, **settings)
    trainer.train()
    return completions, logged(trainer, "kl", "grad_norm"), whole(model.state_dict())


def sampled_by_ddp(rank, root):
    as_torchrun_would(rank)
    found = {kind: sampled(kind, by_transformers(root / "start"), root / kind) for kind in ("GRPO", "RLOO")}
    ours = {kind: sampled(kind, load(root / "start", Layout(ep=2)), root / f"ep {kind}") for kind in found}
    halves = sampled("GRPO", load(root / "start", Layout(ep=2)), root / "halves", rows=1, num_generations=2)
    return found, ours, halves, caught(sampled, "GRPO", load(root / "start", Layout(ep=2)), root / "x", use_cpu=False)


def sampled_under_tp(rank, root):
    as_torchrun_would(rank)
    refusal = caught(sampled, "GRPO", load(root / "start", Layout(tp=2)), root / "cast", cast_lm_head_to_fp32=True)
    assert isinstance(refusal, LayoutError)
    assert "cast_lm_head_to_fp32" in str(refusal)
    runs = [("GRPO", Layout(tp=2)), ("GRPO", Layout(tp=2, ep=4)), ("RLOO", Layout(tp=2, ep=2))]
    return [(kind, sampled(kind, load(root / "start", layout), root / f"{kind} {layout.ep}")) for kind, layout in runs]


def assert_same_run(found, expected, case):
    assert found[0] == expected[0], case
    assert abs(found[1][0, 0]) <= 1e-6 < found[1][0, 1], case
    assert error_of(found[1], expected[1]) <= 1e-3, case
    assert_close(found[2], expected[2], case, 1e-3)


def test_grpo_and_rloo_sample_and_learn_as_under_ddp(tmp_path):
    tiny_model("qwen3_moe", vocab_size=66).save_pretrained(tmp_path / "start")
    results = on_ranks(2, sampled_by_ddp, tmp_path)
    for expected, ours, halves, refusal in results:
        for kind, found in ours.items():
            assert_same_run(found, expected[kind], kind)
        assert (halves[1][:, 1] > 0).all()
        assert isinstance(refusal, LayoutError)
        assert "use_cpu=True" in str(refusal)
    assert all(first != second for first, second in zip(results[0][2][0], results[1][2][0], strict=True))
    for rank, runs in enumerate(on_ranks(4, sampled_under_tp, tmp_path)):
        for kind, found in runs:
            assert_same_run(found, results[rank // 2][0][kind], (kind, rank))


def reference_of(kind, model, folder):
    """Return the first loss, and the reference's logits and size once the policy has moved."""
    trainer = trainer_of(kind, model, folder, 2, max_steps=1)
    trainer.train()
    trl_modules = [sys.modules[f"trl.trainer.{name}"] for name in (f"{kind.lower()}_trainer", "utils")]
    assert trl_modules[0].create_model_from_path is trl_modules[1].create_model_from_path
    sizes = [
        sum(getattr(weight, "to_local", weight.detach)().nbytes for weight in network.parameters())
        for network in (model, trainer.ref_model)
    ]
    assert sizes[0] == sizes[1]
    with torch.no_grad():
        logits = trainer.ref_model(TOKENS).logits
        assert error_of(model(TOKENS).logits, logits) > 1e-3
    return float(logged(trainer, "loss")), logits


def references_on_rank(rank, root, sources, layout):
    as_torchrun_would(rank)
    found = []
    for number, source in enumerate(sources):
        for kind, packed in (("DPO", False), ("KTO", True)):
            model = load(source, layout, packed=packed)
            model.lm_head.requires_grad_(True)
            found.append((source, kind, *reference_of(kind, model, root / f"{kind} {number}")))
    return found


@pytest.mark.parametrize("layout", [None, Layout(ep=2)], ids=["alone", "ep"])
def test_the_reference_of_a_quantized_source_is_the_policy_as_it_began(layout, moe, tmp_path):
    sources = [moe] if layout else [moe, COMMITTED / "modelopt-gptoss-fp8_pc_pt"]
    expected = {source: dense_model(source, tmp_path / source.name)(TOKENS).logits.detach() for source in sources}
    for source, kind, loss, logits in on_ranks(2 if layout else 1, references_on_rank, tmp_path, sources, layout)[-1]:
        assert loss == pytest.approx({"DPO": math.log(2), "KTO": 0.5}[kind], abs=1e-4)
        assert error_of(logits, expected[source]) <= 1e-4


def changed_policies(rank, root, moe):
    from transformers import AutoModelForCausalLM

    model = load(from_tensors(tiny_model("llama").state_dict(), tiny_model("llama").config))
    model.resize_token_embeddings(72)
    trainer_of("SFT", model, root / "sft", 2).train()
    with torch.no_grad():
        began = model(TOKENS).logits
    loss, logits = reference_of("DPO", model, root / "dpo")
    assert loss == pytest.approx(math.log(2), abs=1e-4)
    assert torch.equal(logits, began)

    trainer_of("DPO", load(root / "start"), root / "ours", 2)
    other = trainer_of("DPO", str(root / "start"), root / "theirs", 2)
    assert type(other.ref_model) is type(AutoModelForCausalLM.from_pretrained(root / "start"))

    hashes = []
    for source in (moe, moe, root / "other experts"):
        trainer = trainer_of(
            "DPO", load(source, packed=True), root / f"hash{len(hashes)}", 2, precompute_ref_log_probs=True
        )
        hashes.append(trainer._precompute_model_hash)
    assert hashes[0] == hashes[1] != hashes[2]
    return True


def test_the_reference_follows_changes_made_before_training_and_so_does_its_cache(moe, tmp_path):
    tiny_model("llama", vocab_size=66).save_pretrained(tmp_path / "start")
    model = load(moe)
    model.model.layers[-1].mlp.experts.down_proj.data.neg_()
    export_checkpoint(from_tensors(model, model.config), tmp_path / "other experts", format=moe)
    on_ranks(1, changed_policies, tmp_path, moe)


def twins_on_rank(rank, root):
    found = []
    for family, layout in TWINS:
        model = load(root / family, layout, dtype=torch.bfloat16)
        if not layout:
            for module in (*model.model.layers, model):
                fully_shard(module)
        twin = frozen_twin(model)
        with torch.no_grad():
            logits = model(TOKENS).logits
            for parameter in model.state_dict().values():
                parameter.zero_()
            found.append(torch.equal(twin(TOKENS).logits, logits))
        assert twin.lm_head.weight is twin.model.embed_tokens.weight
        assert not any(parameter.requires_grad for parameter in twin.parameters())
    return found


def test_the_reference_is_a_copy_for_other_families_and_layouts(tmp_path):
    for family in dict(TWINS):
        tiny_model(family, tie_word_embeddings=True).save_pretrained(tmp_path / family)
    assert on_ranks(2, twins_on_rank, tmp_path) == [[True] * len(TWINS)] * 2
