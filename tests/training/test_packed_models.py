"""A model with packed experts: refilling it from other formats, and copying it."""

import copy
import io
import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.multiprocessing.reductions import StorageWeakRef

from shardload import Layout, LayoutError, WeightSync, export_checkpoint, load_into, open_checkpoint
from tests.support.making import write_moe
from tests.support.models import TOKENS, dense_model, error_of, tiny_model
from tests.support.ranks import caught, on_ranks
from tests.support.tuning import load

pytestmark = pytest.mark.filterwarnings("ignore:.*requantizing adds")


def packed_size(model):
    return sum(parameter.nbytes for parameter in model.parameters() if parameter.dtype == torch.uint8)


def logits_of(model):
    return model(TOKENS).logits.detach()


@pytest.fixture(scope="module")
def four_bits(tmp_path_factory):
    return write_moe(tmp_path_factory.mktemp("four"), bits=4)


@pytest.mark.parametrize("form", ["8 bits", "smaller groups", "fp8"])
def test_a_source_with_larger_experts_is_refused_rounded_or_allowed(form, four_bits, tmp_path):
    source = tmp_path / "source"
    if form == "fp8":
        export_checkpoint(four_bits, source, "fp8_dynamic")
    else:
        write_moe(source, **{"bits": 8} if form == "8 bits" else {"bits": 4, "group_size": 16})
    model = load(four_bits, packed=True)
    size, before = packed_size(model), logits_of(model)
    with pytest.raises(LayoutError, match=r'would take [\d,]+\. Nothing was written.*allow=\["larger_experts"\]'):
        load_into(model, source)
    assert torch.equal(logits_of(model), before)

    WeightSync(model, source).run()
    decoded = dense_model(source, tmp_path / "dense")
    load_into(from_dense := load(four_bits, packed=True), tmp_path / "dense")
    assert packed_size(model) == size
    assert error_of(logits_of(model), logits_of(from_dense)) <= 1e-4

    load_into(model, source, allow="larger_experts")
    assert packed_size(model) > size
    assert error_of(logits_of(model), logits_of(decoded)) <= 1e-4


@pytest.mark.parametrize("settings", [{"bits": 4}, {"bits": 3}, {"bits": 4, "symmetric": True}], ids=str)
def test_experts_that_are_no_larger_load_exactly(settings, four_bits, tmp_path):
    model, source = load(four_bits, packed=True), write_moe(tmp_path / "source", **settings)
    size = packed_size(model)
    load_into(model, open_checkpoint(source))
    assert packed_size(model) <= size
    assert error_of(logits_of(model), logits_of(dense_model(source, tmp_path / "dense"))) <= 1e-4


def refilled_on_rank(rank, small, large):
    model = load(small, Layout(ep=2, expert_map=[[], [0, 1, 2, 3]]), packed=True)
    return str(caught(load_into, model, large, group=torch.distributed.group.WORLD))


def test_a_rank_without_experts_refuses_too(four_bits, tmp_path):
    for refusal in on_ranks(2, refilled_on_rank, four_bits, write_moe(tmp_path, bits=8)):
        assert "larger_experts" in refusal


def unpickled_on_rank(rank, pickled):
    model = torch.load(io.BytesIO(pickled), weights_only=False)
    adapted = get_peft_model(model, LoraConfig(target_modules=[], target_parameters=["experts.down_proj"]))
    return logits_of(adapted)


def test_it_keeps_its_class_name_and_its_methods_when_copied_or_pickled(moe, tmp_path):
    from transformers import Qwen3MoeForCausalLM

    model, file = load(moe, packed=True), io.BytesIO()
    torch.save(model, file)
    for twin in (model, copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert isinstance(twin, Qwen3MoeForCausalLM)
        assert repr(type(twin)) == repr(Qwen3MoeForCausalLM)
        assert torch.equal(logits_of(twin), logits_of(model))
        assert len(twin(TOKENS, output_hidden_states=True).hidden_states) == model.config.num_hidden_layers + 1
        with pytest.raises(LayoutError, match="saving would lose them"):
            twin.save_pretrained(tmp_path)
    assert error_of(on_ranks(1, unpickled_on_rank, file.getvalue())[0], logits_of(model)) <= 1e-6
    type(model)(tiny_model("qwen3_moe").config).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == ["Qwen3MoeForCausalLM"]
    assert type(load(moe)) is Qwen3MoeForCausalLM


def test_a_moved_model_keeps_none_of_its_old_bytes(four_bits):
    model = load(four_bits, packed=True)
    logits_of(model)
    storages = [StorageWeakRef(parameter.untyped_storage()) for parameter in model.parameters()]
    model.to("meta")
    assert all(storage.expired() for storage in storages)
