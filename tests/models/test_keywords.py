"""transformers' keywords and heads in `from_pretrained`."""

import json

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForSequenceClassification

import shardload
from shardload import CheckpointError, Layout, LayoutError
from tests.support.making import edited_tensors
from tests.support.models import TOKENS, error_of, tiny_model
from tests.support.ranks import on_ranks
from tests.support.servers import COMMIT, point_hub_at, web_server
from tests.support.tuning import adam, assert_close, by_transformers, load, whole

OVERRIDES = {"num_experts_per_tok": 1, "rms_norm_eps": 1e-1}


@pytest.fixture
def folder(tmp_path):
    tiny_model("qwen3_moe").bfloat16().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize(
    "keywords",
    [
        {"attn_implementation": "eager", "experts_implementation": "eager", "torch_dtype": torch.float32},
        {"dtype": "auto", "device_map": "cpu", "low_cpu_mem_usage": True, "revision": "main", "token": None},
        {"dtype": "float32", "device_map": {"": "cpu"}, "quantization_config": None, "use_safetensors": True},
        {"use_cache": False, "output_router_logits": True, **OVERRIDES},
    ],
    ids=lambda keywords: next(iter(keywords)),
)
def test_keywords_mean_what_they_do_in_transformers(keywords, folder):
    model, expected = shardload.from_pretrained(folder, **keywords), by_transformers(folder, **keywords)
    assert torch.equal(model(TOKENS).logits, expected(TOKENS).logits)
    for key in ("_attn_implementation", "_experts_implementation", "use_cache", "output_router_logits", "dtype"):
        assert getattr(model.config, key) == getattr(expected.config, key)
    assert model.name_or_path == str(folder)


def test_a_config_a_generation_config_and_a_subfolder(folder):
    config, sampling = AutoConfig.from_pretrained(folder, **OVERRIDES), transformers.GenerationConfig(max_new_tokens=3)
    model = shardload.from_pretrained(folder.parent, subfolder="model", config=config, generation_config=sampling)
    assert torch.equal(model(TOKENS).logits, by_transformers(folder, config=config)(TOKENS).logits)
    assert model.generation_config.max_new_tokens == 3
    with pytest.warns(UserWarning, match=r"also has model.layers.1.* which this model has no place for"):
        assert len(shardload.from_pretrained(folder, num_hidden_layers=1).model.layers) == 1


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"attn_implementaton": "eager"}, "`attn_implementaton` is neither.*Did you mean `attn_implementation`"),
        ({"quantization_config": {"bits": 4}}, "`quantization_config`.*packed=True"),
        ({"device_map": {"model": "cpu", "lm_head": "disk"}}, "`device_map=.*Layout"),
        ({"device_map": "cpu", "device": "meta"}, "only one of them"),
        ({"tp_plan": "auto"}, "`tp_plan`.*Layout"),
        ({"tp": 2}, "`tp`.*Layout"),
        ({"dtype": "int8"}, "dtype must be"),
        ({"model_class": "bert"}, "`model_class` must be"),
        ({"model_class": transformers.BertModel}, "`model_class` is BertModel"),
        ({"attn_implementation": "bogus"}, "with `attn_implementation`"),
    ],
    ids=lambda argument: argument if isinstance(argument, str) else "",
)
def test_a_keyword_that_cannot_apply_is_named(keywords, message, folder):
    with pytest.raises((LayoutError, CheckpointError), match=message):
        shardload.from_pretrained(folder, **keywords)


def test_a_revision_from_the_callers_cache_while_the_hub_is_gone(folder, tmp_path, monkeypatch):
    hub = {"cache_dir": tmp_path / "own", "token": False}
    with web_server(folder) as server:
        point_hub_at(server.url, tmp_path / "usual", monkeypatch.setattr)
        with pytest.raises(CheckpointError, match="`local_files_only` is set"):
            shardload.from_pretrained("org/model", local_files_only=True, **hub)
        assert not server.asked("")
        shardload.from_pretrained("org/model", **hub)
    (tmp_path / "own/models--org--model/refs/v1").write_text(COMMIT)
    model = shardload.from_pretrained("org/model", revision="v1", local_files_only=True, **hub)
    assert torch.equal(model(TOKENS).logits, by_transformers(folder)(TOKENS).logits)
    assert model.name_or_path == "org/model"
    assert not (tmp_path / "usual").exists()


def test_a_lost_weight_is_never_taken_for_a_new_head(folder):
    assert not any(shardload.from_pretrained(folder, output_loading_info=True)[1].values())
    with edited_tensors(folder) as tensors:
        del tensors["lm_head.weight"]
    with pytest.raises(CheckpointError, match=r"nothing for 1 of the names: lm_head.weight"):
        shardload.from_pretrained(folder, output_loading_info=True, model_class=transformers.AutoModelForCausalLM)
    with torch.device("meta"):
        model = tiny_model("qwen3_moe")
    with pytest.warns(UserWarning, match="nothing for lm_head.weight, so that stays on the meta device"):
        shardload.load_into(model, folder, strict=False)


def classifier_on_rank(rank, folder, layout):
    torch.manual_seed(rank)
    options = {"model_class": AutoModelForSequenceClassification, "num_labels": 3, "output_loading_info": True}
    model, info = load(folder, layout, pad_token_id=0, **options, **OVERRIDES)
    before = {name: tensor.clone() for name, tensor in whole(model.state_dict()).items()}
    output, optimizer = model(TOKENS, labels=torch.tensor([0, 2])), adam(model)
    output.loss.backward()
    optimizer.step()
    return info, before, output.logits.detach(), model.score.weight.detach()


def test_a_new_head_is_the_same_on_every_rank_and_trains(folder):
    (info, before, logits, after), second = on_ranks(2, classifier_on_rank, folder, Layout(tp=2, ep=2))
    assert (info["missing_keys"], info["unexpected_keys"]) == ({"score.weight"}, {"lm_head.weight"})
    assert torch.equal(after, second[3])
    assert not torch.equal(after, before["score.weight"])
    assert 0.01 < before["score.weight"].std() < 0.03
    expected = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3, dtype="float32", **OVERRIDES)
    expected.score.weight.data = before["score.weight"]
    assert_close(before, expected.state_dict(), tolerance=0)
    assert error_of(logits, expected(TOKENS).logits.detach()) <= 1e-4


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("head", [None, "AutoModel", "AutoModelForSequenceClassification", "BertForQuestionAnswering"])
def test_bert_as_published_loads_with_any_head(head, tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertForPreTraining(transformers.BertConfig(intermediate_size=8, **sizes)).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"architectures": ["BertForMaskedLM"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model, info = load(tmp_path, model_class=head and getattr(transformers, head), output_loading_info=True)
    expected, theirs = getattr(transformers, head or "BertForMaskedLM").from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert (type(model), info["missing_keys"]) == (type(expected), theirs["missing_keys"])
    stored = [
        {name: tensor for name, tensor in m.state_dict().items() if name not in info["missing_keys"]}
        for m in (model, expected)
    ]
    assert_close(*stored, tolerance=0)
    with edited_tensors(tmp_path) as tensors:
        tensors["bert.stranger.weight"] = torch.ones(2)
    with pytest.raises(CheckpointError, match=r"no place: bert.stranger.weight"):
        load(tmp_path, model_class=head and getattr(transformers, head))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_head_of_another_size_starts_afresh_only_on_request(folder, tmp_path):
    load(folder, model_class=AutoModelForSequenceClassification, num_labels=2).save_pretrained(tmp_path / "two")
    with pytest.raises(CheckpointError, match=r"score.weight is \(5, 32\)"):
        load(tmp_path / "two", num_labels=5)
    model, info = load(tmp_path / "two", num_labels=5, ignore_mismatched_sizes=True, output_loading_info=True)
    assert info["mismatched_keys"] == {("score.weight", (2, 32), (5, 32))}
    assert model(TOKENS).logits.shape == (2, 5)
