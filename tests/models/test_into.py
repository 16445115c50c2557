"""`load_into` in one process: names, strictness, ties, and checks before writes."""

import json
import warnings

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import shardload
from shardload import CheckpointError, LayoutError, Target, from_pretrained, load_into, open_checkpoint
from tests.support.checking import assert_same_weights, read_all, same_bits, stacked_by_hand
from tests.support.making import COMMITTED, DOWN, edited_json, edited_tensors, write, write_moe
from tests.support.models import FAMILIES, TOKENS, tiny_model
from tests.support.ranks import on_ranks

EXPERTS = "model.layers.0.mlp.experts"


def nan_like(tensors):
    return {name: torch.full_like(tensor, torch.nan) for name, tensor in tensors.items()}


def addresses(model):
    return [parameter.data_ptr() for parameter in model.parameters()]


@pytest.mark.parametrize("form", ["meta", "module", "state dict"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_transformers_model_gets_back_what_it_saved(family, form, tmp_path):
    saved = tiny_model(family)
    saved.save_pretrained(tmp_path)
    with torch.device("meta" if form == "meta" else "cpu"):
        model = type(saved)(saved.config).eval()
    report = load_into(model.state_dict() if form == "state dict" else model, tmp_path)
    assert_same_weights(model.state_dict(), saved.state_dict())
    assert set(report.loaded) == open_checkpoint(tmp_path).weights.keys()
    assert torch.equal(model(TOKENS).logits, saved(TOKENS).logits)


@pytest.mark.parametrize("transposed", [False, True])
def test_experts_are_fused_into_any_models_stacks(moe, transposed):
    stacks = stacked_by_hand(read_all(open_checkpoint(moe)), EXPERTS)
    expected = {name: stack.mT.contiguous() if transposed else stack for name, stack in stacks.items()}
    state = nan_like(expected)
    load_into(state, moe, strict=False)
    assert_same_weights(state, expected)


def test_square_experts_in_either_orientation_reach_qwen3_vl(tmp_path):
    from transformers import Qwen3VLMoeConfig, Qwen3VLMoeForConditionalGeneration

    text = {"hidden_size": 32, "moe_intermediate_size": 16, "num_experts": 2, "num_experts_per_tok": 1, "vocab_size": 8}
    text |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 8}
    vision = {"depth": 1, "hidden_size": 8, "num_heads": 2, "intermediate_size": 8, "out_hidden_size": 32}
    saved = Qwen3VLMoeForConditionalGeneration(Qwen3VLMoeConfig(text_config=text, vision_config=vision))
    state, config = saved.state_dict(), saved.config.to_dict() | {"architectures": [type(saved).__name__]}
    for turn in (lambda stack: stack, lambda stack: stack.mT):
        source = write(
            tmp_path,
            {name: turn(tensor) if ".experts." in name else tensor for name, tensor in state.items()},
            **config,
        )
        assert_same_weights(from_pretrained(source, device="cpu").state_dict(), state)


@pytest.mark.parametrize("is_known", [False, True])
def test_conversions_that_are_no_views_are_computed(is_known, tmp_path, monkeypatch):
    from transformers.core_model_loading import Chunk, Interleave, PermuteForRope, WeightConverter

    from shardload.models import conversions

    saved = tiny_model("llama")
    saved.config.save_pretrained(tmp_path)
    state, layer = dict(saved.state_dict()), "model.layers.0"
    permute = PermuteForRope if is_known else type("Unknown", (PermuteForRope,), {})
    converters = [
        WeightConverter("layers.0.self_attn.wq.weight", "layers.0.self_attn.q_proj.weight", [permute()]),
        WeightConverter("w13.weight", ["gate_proj.weight", "up_proj.weight"], [Interleave(0), Chunk(0)]),
    ]
    monkeypatch.setattr(conversions, "get_model_conversion_mapping", lambda model: converters)
    queries = state.pop(f"{layer}.self_attn.q_proj.weight")
    state[f"{layer}.self_attn.wq.weight"] = queries.view(4, 2, 8, 32).transpose(1, 2).reshape(64, 32)
    halves = [state.pop(f"{layer}.mlp.{name}_proj.weight") for name in ("gate", "up")]
    state[f"{layer}.mlp.w13.weight"] = torch.stack(halves, 1).flatten(0, 1)
    model = type(saved)(saved.config)
    load_into(model, write(tmp_path, state, **saved.config.to_dict()))
    assert_same_weights(model.state_dict(), saved.state_dict())


def test_a_conversion_that_does_not_fit_the_weights_is_a_checkpoint_error(tmp_path, monkeypatch):
    from transformers.core_model_loading import Interleave, Transpose, WeightConverter

    from shardload.models import conversions

    model, name = tiny_model("llama"), "model.norm.weight"
    model.model.norm.weight.data = torch.ones(31)
    source = write(tmp_path, dict(model.state_dict()), **model.config.to_dict())
    for operation in (Transpose(0, 1), Interleave(0)):
        converters = [WeightConverter(name, name, [operation])]
        monkeypatch.setattr(conversions, "get_model_conversion_mapping", lambda model, found=converters: found)
        with pytest.raises(CheckpointError, match=f"cannot convert {name}"):
            load_into(model, source)


def test_targets_fill_views_and_boxes(moe, kernel):
    checkpoint, arena = open_checkpoint(moe), torch.zeros(2, 50, 70)
    box = (slice(3, 73), slice(41, 91))
    report = load_into((Target(DOWN, box, view.T) for view in arena), checkpoint, strict=False)
    assert same_bits(arena, checkpoint.read(DOWN, box, dtype=torch.float32).T.expand(2, -1, -1))
    assert report.loaded == (DOWN,)
    assert len(report.unexpected) == len(checkpoint.weights) - 1
    with pytest.raises(CheckpointError, match="have no place"):
        load_into([Target(DOWN, box, arena[0].T)], checkpoint)
    with pytest.raises(LayoutError, match=r"is \(70, 50\), but the tensor for it is \(50, 70\)"):
        load_into([Target(DOWN, box, arena[0])], checkpoint, strict=False)


def test_the_report_accounts_for_every_name(tmp_path):
    source = write_moe(tmp_path, num_hidden_layers=2)
    with edited_json(source / "config.json") as config, edited_tensors(source) as tensors:
        config |= {"num_hidden_layers": 1, "num_nextn_predict_layers": 1}
        tensors |= {"model.layers.0.self_attn.k_scale": torch.ones(1), "stray": torch.ones(1)}
    weights = read_all(open_checkpoint(source))
    state = nan_like(
        {name: tensor for name, tensor in weights.items() if name.endswith("weight") and "layers.1." not in name}
    )
    state["absent"] = torch.zeros(1)
    with pytest.raises(CheckpointError, match=r"nothing for 1 of the names: absent; and 1 of its weights .*: stray"):
        load_into(state, source)
    assert state[DOWN].isnan().all()
    report = load_into(state, source, strict=False)
    assert (report.missing, report.unexpected) == (("absent",), ("stray",))
    assert sorted([*report.loaded, *report.skipped, *report.unexpected]) == sorted(weights)
    assert "multi-token prediction" in report.skipped["model.layers.1.mlp.gate.weight"]
    assert "KV cache" in report.skipped["model.layers.0.self_attn.k_scale"]


def test_a_layer_that_the_config_does_not_announce_is_not_dropped(own_moe):
    with edited_json(own_moe / "config.json") as config:
        config["num_hidden_layers"] = 1
    with pytest.raises(CheckpointError, match=r"have no place: model\.layers\.1\."):
        from_pretrained(own_moe)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8, torch.int32], ids=str)
def test_a_dense_weight_is_not_cast_into_a_quantized_parameter(moe, dtype):
    into = torch.zeros(128, 96).to(dtype)
    for destination in ({DOWN: into}, [Target(DOWN, None, into)]):
        with pytest.raises(LayoutError, match="would leave any scales beside it stale"):
            load_into(destination, moe, strict=False)


def test_reloading_keeps_addresses_and_a_failure_says_how_far_it_got(moe, tmp_path):
    model = from_pretrained(moe, dtype=torch.float16, device="cpu")
    before, second = addresses(model), write_moe(tmp_path / "second", bits=8)
    load_into(model, second)
    expected = from_pretrained(second, dtype=torch.float16, device="cpu").state_dict()
    assert_same_weights(model.state_dict(), expected)
    with pytest.raises(CheckpointError, match=r"is \(4, 192, 128\), but the checkpoint makes it \(4, 128, 128\)"):
        load_into(model, write_moe(tmp_path / "narrow", moe_intermediate_size=64))
    assert_same_weights(model.state_dict(), expected)
    with edited_tensors(second) as tensors:
        tensors[f"{DOWN}_scale"].fill_(1e6)
    with pytest.raises(CheckpointError, match=r"overflows float16.*partly written"):
        load_into(model, second)
    assert addresses(model) == before


@pytest.fixture
def tied(tmp_path):
    return write_moe(tmp_path, tie_word_embeddings=True)


@pytest.mark.parametrize("head", ["absent", "equal"])
def test_tied_weights_stay_tied(tied, head):
    with edited_tensors(tied) as tensors:
        del tensors["lm_head.weight"]
        if head == "equal":
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    model = from_pretrained(tied, device="cpu")
    report = load_into(model, tied)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert same_bits(model.lm_head.weight, tensors["model.embed_tokens.weight"])
    assert list(report.skipped) == (["lm_head.weight"] if head == "equal" else [])
    head_alone = {"lm_head.weight": torch.empty(259, 128, device="meta")}
    load_into(head_alone, tied, strict=False)
    assert torch.equal(head_alone["lm_head.weight"], model.lm_head.weight.float())


def test_a_different_stored_head_is_never_lost_to_a_tie(tied):
    with pytest.warns(UserWarning, match="no longer tied"):
        model = from_pretrained(tied, device="cpu")
    assert same_bits(model.lm_head.weight, open_checkpoint(tied).read("lm_head.weight"))
    assert not model.config.tie_word_embeddings
    load_into(model, tied)
    model.lm_head.weight = model.model.embed_tokens.weight
    with pytest.raises(CheckpointError, match="stores different values"):
        load_into(model, tied)


def test_a_plain_module_on_meta_keeps_its_attributes_and_reports_unstored_buffers(tmp_path):
    stored = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    source = write(tmp_path, stored.state_dict())
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
        model.register_buffer("table", torch.ones(2), persistent=False)
    model[0].weight.requires_grad_(False).loader = "mine"
    with pytest.raises(CheckpointError, match="table"):
        load_into(model, source)
    load_into(model, source, strict=False)
    assert_same_weights(model.state_dict(), stored.state_dict())
    assert (model[0].weight.loader, model[0].weight.requires_grad, model[0].bias.requires_grad) == ("mine", False, True)


def test_modules_that_a_model_keeps_in_float32():
    model = from_pretrained(COMMITTED / "ct-glm_moe_dsa-w3a16-g32-asym", device="cpu")
    kept = {name for name, tensor in model.state_dict().items() if tensor.dtype == torch.float32}
    assert kept == {"model.layers.1.mlp.gate.weight", "model.layers.1.mlp.gate.e_score_correction_bias"}
    assert model(TOKENS).logits.isfinite().all()


def tied_on_node(rank, root):
    with warnings.catch_warnings(action="ignore"):
        model = shardload.from_pretrained(root / str(rank), device="cpu")
    shardload.load_into(model, root / str(rank), group=torch.distributed.group.WORLD)
    return model.lm_head.weight is model.model.embed_tokens.weight, model.lm_head.weight.detach()


@pytest.mark.parametrize("shift", [0, 1])
def test_a_tied_head_is_compared_with_an_embedding_on_another_node(shift, tmp_path):
    model = tiny_model("llama", tie_word_embeddings=True)
    body = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    files = [body, {"lm_head.weight": body.pop("lm_head.weight") + shift}]
    index = {"weight_map": {name: f"{rank}.safetensors" for rank, file in enumerate(files) for name in file}}
    for rank, tensors in enumerate(files):
        model.config.save_pretrained(tmp_path / str(rank))
        save_file(tensors, tmp_path / f"{rank}/{rank}.safetensors")
        (tmp_path / f"{rank}/model.safetensors.index.json").write_text(json.dumps(index))
    for is_tied, head in on_ranks(2, tied_on_node, tmp_path):
        assert is_tied == (shift == 0)
        assert torch.equal(head, files[1]["lm_head.weight"])
