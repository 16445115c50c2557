"""`from_pretrained` on real ranks, against transformers in one process."""

import copy
import json
import warnings
from unittest import mock

import pytest
import torch

import shardload
from shardload import CheckpointError, Layout, LayoutError, open_checkpoint
from shardload.versions import has_version
from tests.support.making import COMMITTED, QUANTIZED, REFERENCES, write, write_moe
from tests.support.models import FAMILIES, TOKENS, can_build, dense_model, error_of, tiny_model
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*also quantizes activations")

UNEVEN_MAP = [[3, 0, 0], [1, 2, 3]]
LAYOUTS = {
    2: [Layout(tp=2, ep=2), Layout(tp=2), Layout(ep=2), Layout(pp=2)],
    4: [Layout(tp=4, ep=4), Layout(tp=4, ep=2), Layout(tp=2, ep=2, pp=2), Layout(tp=2, ep=2)],
}


def logits_on_rank(rank, source, layouts):
    results = []
    for layout in layouts:
        try:
            with warnings.catch_warnings(action="ignore"):
                model = shardload.from_pretrained(source, layout, dtype=torch.float32, device="cpu")
        except LayoutError as error:
            results.append(str(error))
            continue
        with torch.no_grad():
            results.append(model(TOKENS).logits)
    return results


def logits_of_each_on_rank(rank, names, layouts):
    return {name: logits_on_rank(rank, REFERENCES[name], layouts) for name in names}


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("share", range(6))
def test_logits_match_one_process(share, ranks, tmp_path):
    """Several checkpoints a job, since starting ranks takes longer than loading."""
    names = [name for name in REFERENCES if can_build(name)][share::6]
    results = on_ranks(ranks, logits_of_each_on_rank, names, LAYOUTS[ranks])
    for name in names:
        config = open_checkpoint(REFERENCES[name]).config
        with torch.no_grad():
            expected = dense_model(REFERENCES[name], tmp_path / name)(TOKENS).logits
        for layout, logits in (pair for of_rank in results for pair in zip(LAYOUTS[ranks], of_rank[name], strict=True)):
            if layout.pp > 1 and "text_config" in config:
                assert "needs a text-only model" in logits
            elif layout.pp > config.get("num_hidden_layers", 2):
                assert "is more than the model's 1 layers" in logits
            elif layout.world_size > layout.pp > 1 and not has_version("transformers", "5.18"):
                assert "needs transformers 5.18 or later" in logits
            elif config.get("num_hidden_layers", 2) % layout.pp and not has_version("transformers", "5.24"):
                assert "needs transformers 5.24 or later" in logits
            elif isinstance(logits, str) and layout.tp == 4 and not has_version("transformers", "5.25"):
                assert "KV heads needs transformers 5.25 or later" in logits
            else:
                assert not isinstance(logits, str), (name, layout, logits)
                assert error_of(logits, expected) <= 1e-4, (name, layout)


@pytest.mark.parametrize("tied", [False, True])
def test_a_vocabulary_that_tp_does_not_divide(tied, tmp_path):
    model = tiny_model("llama", vocab_size=259, tie_word_embeddings=tied)
    model.save_pretrained(tmp_path)
    for (logits,) in on_ranks(2, logits_on_rank, tmp_path, [Layout(tp=2)]):
        assert error_of(logits, model(TOKENS).logits.detach()) <= 1e-4


@torch.no_grad()
def continued(model):
    """Greedy tokens for a left-padded batch, and the logits of several tokens that follow a cached prefix."""
    mask = torch.ones_like(TOKENS)
    mask[0, :3] = 0
    keyword = "cache" if has_version("transformers", "5.24") else "past_key_values"
    cache = model(TOKENS[:, :7], use_cache=True)[keyword]
    generated = model.generate(TOKENS, attention_mask=mask, max_new_tokens=6, do_sample=False)
    return generated, model(TOKENS[:, 7:], **{keyword: cache}).logits


def run_on_rank(rank, source, layouts):
    """After a reload in place: how it continues, and a gradient that has passed back through every layer."""
    results = []
    for layout in layouts:
        model = shardload.from_pretrained(source, layout, device="cpu")
        shardload.load_into(model, source, group=torch.distributed.group.WORLD)
        if layout.pp == 1:
            model(TOKENS, labels=TOKENS).loss.backward()
        results.append(
            (*continued(model), model.model.layers[0].input_layernorm.weight.grad if layout.pp == 1 else None)
        )
    return results


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_generation_and_gradients_match_one_process(family, tmp_path):
    model = tiny_model(family, tie_word_embeddings=True, embedding_multiplier=3.0)
    model.save_pretrained(tmp_path)
    tokens, expected = continued(model)
    model(TOKENS, labels=TOKENS).loss.backward()
    layouts = [Layout(tp=2), Layout(pp=2)]
    if family == "qwen3_5_moe_text":
        with pytest.raises(LayoutError, match="known to run correctly"):
            shardload.from_pretrained(tmp_path, layouts.pop())
    if family != "llama":
        maps = (UNEVEN_MAP, [[], [0, 1, 2, 3]])
        layouts += [Layout(tp=2, ep=2), Layout(etp=2, align=12), *(Layout(ep=2, expert_map=slots) for slots in maps)]
    for results in on_ranks(2, run_on_rank, tmp_path, layouts):
        for layout, (generated, logits, gradient) in zip(layouts, results, strict=True):
            assert torch.equal(generated, tokens), layout
            assert error_of(logits, expected) <= 1e-4, layout
            if layout.pp == 1:
                assert error_of(gradient, model.model.layers[0].input_layernorm.weight.grad) <= 1e-4, layout


def test_uneven_experts_on_three_ranks(moe, tmp_path):
    expected = dense_model(moe, tmp_path)(TOKENS).logits.detach()
    for results in on_ranks(3, logits_on_rank, moe, [Layout(ep=3), Layout(etp=3, align="group")]):
        assert all(error_of(logits, expected) <= 1e-4 for logits in results)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (Layout(tp=3), "tp can be 1, 2, 4"),
        (Layout(ep=8), "more than the 4 experts"),
        (Layout(tp=2, vocab_multiple=64), "takes neither vocab_multiple"),
        (Layout(pp=2, stage_layers=[2, 0]), r"divides these layers as \(1, 1\)"),
        (Layout(tp=2), "needs 2 ranks or a multiple, but this job has 1"),
    ],
    ids=str,
)
def test_a_layout_that_cannot_run_is_refused_with_the_reason(moe, layout, message):
    with pytest.raises(LayoutError, match=message):
        shardload.from_pretrained(moe, layout)


def test_the_generation_config_comes_along(own_moe):
    (own_moe / "generation_config.json").write_text(json.dumps({"max_new_tokens": 3, "eos_token_id": [7, 8]}))
    model = shardload.from_pretrained(own_moe)
    assert (model.generation_config.eos_token_id, model.training) == ([7, 8], False)


def test_quantized_activations_are_mentioned_once(moe):
    with pytest.warns(UserWarning, match="also quantizes activations") as caught:
        shardload.from_pretrained(COMMITTED / "modelopt-gptoss-fp8_pc_pt")
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        shardload.from_pretrained(moe)


REMOTE_CODE = """
import pathlib
from transformers import PreTrainedConfig, PreTrainedModel
import torch

pathlib.Path({marker!r}).touch()

class Config(PreTrainedConfig):
    model_type = "homemade"

class Model(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.scale = torch.nn.Parameter(torch.zeros(2))
        self.register_buffer("table", torch.arange(2.0), persistent=False)
        self.post_init()
"""


def test_remote_code_runs_only_on_request(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    marker, classes = tmp_path / "ran", {"AutoConfig": "code_.Config", "AutoModel": "code_.Model"}
    source = write(tmp_path / "model", {"scale": torch.tensor([3.0, 4.0])}, model_type="homemade", auto_map=classes)
    (source / "code_.py").write_text(REMOTE_CODE.format(marker=str(marker)))
    with pytest.raises(CheckpointError, match="pass trust_remote_code=True"):
        shardload.from_pretrained(source)
    assert not marker.exists()
    model = shardload.from_pretrained(source, trust_remote_code=True)
    assert (model.scale * model.table).tolist() == [0, 4]


@pytest.mark.parametrize("name", QUANTIZED)
def test_packed_experts_give_the_dense_models_logits(name):
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        dense, packed = (
            shardload.from_pretrained(REFERENCES[name], device="cpu", packed=is_packed) for is_packed in (False, True)
        )
        # transformers' eager experts round after each term of the sum.
        tolerance = 0.02 if "in100" in name else 0
        assert error_of(packed(TOKENS).logits, dense(TOKENS).logits) <= tolerance
    if open_checkpoint(REFERENCES[name]).expert_counts:
        assert not [key for key, parameter in packed.named_parameters() if ".experts." in key and parameter.ndim == 3]


def packed_logits_on_rank(rank, sources, layouts):
    with warnings.catch_warnings(action="ignore"):
        options = {"dtype": torch.float32, "device": "cpu", "packed": True}
        return [
            [shardload.from_pretrained(source, layout, **options)(TOKENS).logits for layout in layouts]
            for source in sources
        ]


def test_packed_experts_need_no_aligned_cuts(tmp_path):
    sources = [path for path in sorted(COMMITTED.iterdir()) if path.is_dir() and not path.name.startswith("bf16")]
    sources = [path for path in sources if can_build(path.name)]
    layouts = [Layout(etp=3), Layout(ep=3)]
    for source, results in zip(sources, on_ranks(3, packed_logits_on_rank, sources, layouts)[2], strict=True):
        expected = dense_model(source, tmp_path / source.name)(TOKENS).logits.detach()
        assert all(error_of(logits, expected) <= 1e-4 for logits in results), source.name


def test_only_routed_experts_are_decoded_and_the_buffer_harms_no_gradient(moe, tmp_path):
    from shardload.kernels import _native

    dense, packed = (
        shardload.from_pretrained(moe, dtype=torch.float32, device="cpu", packed=is_packed)
        for is_packed in (False, True)
    )
    with mock.patch.object(_native, "run", wraps=_native.run) as decode, torch.inference_mode():
        packed(TOKENS[:1, :1])
    assert decode.call_count == 2 * 2 * 2  # layers, experts a token, stacks
    inputs = torch.randn(1, 5, 128, requires_grad=True)
    gradients = [
        torch.autograd.grad(model(inputs_embeds=inputs).logits.square().sum(), inputs)[0] for model in (packed, dense)
    ]
    assert error_of(*gradients) <= 1e-4

    other = write_moe(tmp_path / "other", bits=5)
    for model in (dense, packed):
        shardload.load_into(model, other, allow="larger_experts")
    assert torch.equal(copy.deepcopy(packed)(TOKENS).logits, dense(TOKENS).logits)
    with pytest.raises(LayoutError, match="saving would lose them"):
        packed.save_pretrained(tmp_path / "saved")
    with pytest.warns(UserWarning, match="nothing stays packed"):
        shardload.from_pretrained(COMMITTED / "bf16-llama4-modelopt-source", device="cpu", packed=True)


@pytest.mark.skipif(not has_version("transformers", "5.25"), reason="repeating KV heads needs transformers 5.25")
def test_gemma4s_layers_repeat_their_own_kv_heads(tmp_path):
    """Its global layers have one wide KV head, and its last layers reuse the keys and values of others."""
    sizes = {
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "global_head_dim": 32,
        "num_kv_shared_layers": 2,
    }
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    model = tiny_model("gemma4_text", **sizes, **layers, hidden_size_per_layer_input=0)
    model.save_pretrained(tmp_path)
    for by_layout in on_ranks(2, logits_on_rank, tmp_path, [Layout(tp=2), Layout(tp=2, cut_all=False)]):
        for logits in by_layout:
            assert not isinstance(logits, str), logits
            assert error_of(logits, model(TOKENS).logits.detach()) <= 1e-4
