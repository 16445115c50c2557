"""Each family in one process. The oracle is Megatron's own forward pass against transformers'."""

import pytest
import torch
from megatron.core.transformer.module import Float16Module
from transformers import AutoConfig, AutoModelForImageTextToText

from shardload import CheckpointError, export_checkpoint, from_tensors, load_into, open_checkpoint
from tests.engines.megatron.rig import IS_OLDER, build, forward, save, tensors_of
from tests.engines.megatron.twins import (
    FAMILIES,
    STEP,
    Twin,
    as_megatron_gives,
    assert_same_logits,
    logits_of,
    with_stacked_experts,
)
from tests.support.checking import assert_same_weights, decoded, read_all, stored_tensors
from tests.support.making import write
from tests.support.models import error_of

pytestmark = pytest.mark.usefixtures("one_rank")

DELTA_NETS = ["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"]
TRANSFORMERS = [family for family in FAMILIES if family not in (*DELTA_NETS, "nemotron_h")]
WITH_MTP = ["deepseek_v3", "glm4_moe", *DELTA_NETS]


def assert_all_three_jobs(twin, spec, root, metadata=None):
    """Fill a model, and read it back both live and from the folder that Megatron saves."""
    chunks = build(twin.architecture, spec, twin.mtp)
    report = load_into(chunks[0], twin.folder)
    assert set(report.loaded) == twin.weights.keys()
    assert_same_logits(forward(chunks), twin.logits())
    expected = as_megatron_gives(twin.weights, twin.architecture)
    assert_same_weights(read_all(from_tensors(chunks[0], twin.config)), expected)
    folder = save(chunks, root / "megatron", metadata)
    assert_same_weights(read_all(open_checkpoint(folder, config=twin.folder)), expected)


@pytest.mark.both_releases
@pytest.mark.parametrize("family", TRANSFORMERS)
def test_megatrons_plain_modules(family, tmp_path):
    assert_all_three_jobs(Twin(tmp_path / "twin", family), "plain", tmp_path)


@pytest.mark.parametrize("family", TRANSFORMERS + DELTA_NETS)
def test_fused_norms_and_grouped_experts(family, tmp_path):
    assert_all_three_jobs(Twin(tmp_path / "twin", family), "fused", tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_hybrid_model(family, tmp_path):
    assert_all_three_jobs(Twin(tmp_path / "twin", family), "hybrid", tmp_path)


@pytest.mark.parametrize("spec", ["fused", "hybrid"])
@pytest.mark.parametrize("family", WITH_MTP)
def test_multi_token_prediction(family, spec, tmp_path):
    assert_all_three_jobs(Twin(tmp_path / "twin", family, mtp=True), spec, tmp_path)


def test_nemotron_with_latent_experts_and_multi_token_prediction(tmp_path):
    assert_all_three_jobs(Twin(tmp_path / "twin", "nemotron_h", mtp=True, moe_latent_size=32), "hybrid", tmp_path)


@pytest.mark.both_releases
def test_a_tied_head(tmp_path):
    assert_all_three_jobs(Twin(tmp_path / "twin", "llama", tie_word_embeddings=True), "plain", tmp_path)


def test_a_tied_head_with_multi_token_prediction(tmp_path):
    twin = Twin(tmp_path / "twin", "qwen3_5_text", mtp=True, tie_word_embeddings=True)
    assert_all_three_jobs(twin, "fused", tmp_path)


@pytest.mark.parametrize("spec", [pytest.param("plain", marks=pytest.mark.both_releases), "fused"])
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
def test_singleton_local_shards(family, spec, tmp_path):
    assert_all_three_jobs(Twin(tmp_path / "twin", family), spec, tmp_path, {"singleton_local_shards": True})


@pytest.mark.both_releases
def test_latent_attention_without_a_rank_for_queries(tmp_path):
    twin = Twin(tmp_path / "twin", "deepseek_v3", q_lora_rank=None)
    if IS_OLDER:
        assert_all_three_jobs(twin, "plain", tmp_path)
        return
    # This release puts a norm before the queries' projection, which transformers' model lacks.
    with pytest.raises(CheckpointError, match=r"linear_q_proj\.layer_norm_weight"):
        from_tensors(build(twin.architecture), twin.config)


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss", "deepseek_v3", "glm4_moe", "qwen3_next", "nemotron_h"])
def test_the_logits_show_any_weight_in_another_order(family, tmp_path):
    """The control: it shows that the tests above can fail."""
    twin = Twin(tmp_path, family, mtp=family in WITH_MTP)
    chunks = build(twin.architecture, "hybrid" if family == "nemotron_h" else "fused", twin.mtp)
    load_into(chunks, twin.folder)
    right = forward(chunks)
    for tensor in tensors_of(chunks):
        tensor.copy_(tensor.roll(1, -1))
        assert error_of(forward(chunks), right) > 1e-4
        tensor.copy_(tensor.roll(-1, -1))


@pytest.mark.both_releases
def test_a_wrapped_bfloat16_model_and_its_sharded_state_dict(tmp_path):
    twin = Twin(tmp_path / "twin", "deepseek_v3")
    (chunk,) = build(twin.architecture, "plain", bf16=True, params_dtype=torch.bfloat16)
    wrapped = Float16Module(chunk.config, chunk)
    load_into(chunk.sharded_state_dict(), twin.folder)
    # Megatron keeps the router's bias in float32.
    expected = {name: weight if "correction" in name else weight.bfloat16() for name, weight in twin.weights.items()}
    for model in (wrapped, [wrapped], wrapped.sharded_state_dict()):
        assert_same_weights(read_all(from_tensors(model, twin.config | {"dtype": "bfloat16"})), expected)


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_next"])
def test_a_trainer_may_leave_out_the_prediction_layer(family, tmp_path):
    twin = Twin(tmp_path / "twin", family, mtp=True)
    chunks = build(twin.architecture)
    report = load_into(chunks, twin.folder)
    assert_same_logits(forward(chunks), twin.logits().chunk(2, 1)[0])
    assert report.skipped.keys() == {name for name in twin.weights if name.startswith(("mtp.", "model.layers.2."))}
    trained = {name: twin.weights[name] for name in report.loaded}
    assert_same_weights(read_all(from_tensors(chunks, twin.config)), trained)
    export_checkpoint(from_tensors(chunks, twin.config), tmp_path / "export", twin.folder)
    assert_same_weights(stored_tensors(tmp_path / "export"), twin.weights)


def test_a_release_whose_prediction_layer_repeats_the_embedding_and_the_head(tmp_path):
    twin = Twin(tmp_path / "twin", "deepseek_v3", mtp=True)
    copies = {"embed_tokens": "model.embed_tokens.weight", "shared_head.head": "lm_head.weight"}
    twin.weights |= {f"model.layers.2.{copy}.weight": twin.weights[name].clone() for copy, name in copies.items()}
    release, chunks = twin.int4_release(tmp_path / "int4"), build(twin.architecture, mtp=True)
    load_into(chunks, release)
    assert_same_logits(forward(chunks), twin.logits(decoded(release)))
    for tensor in tensors_of(chunks):
        tensor += STEP
    export_checkpoint(from_tensors(chunks, twin.config), tmp_path / "export", release)
    exported = stored_tensors(tmp_path / "export")
    assert exported.keys() == stored_tensors(release).keys()
    for copy, name in copies.items():
        assert exported[f"model.layers.2.{copy}.weight"].equal(exported[name])


def test_a_release_that_stacks_its_experts(tmp_path):
    """Qwen3.5's do, but for those of the prediction layer."""
    twin = Twin(tmp_path / "twin", "qwen3_5_moe_text", mtp=True)
    weights = with_stacked_experts(twin.weights, under="model.")
    release, chunks = write(tmp_path / "stacked", weights, **twin.config), build(twin.architecture, mtp=True)
    load_into(chunks, release)
    assert_same_logits(forward(chunks), twin.logits())
    export_checkpoint(from_tensors(chunks, twin.config), tmp_path / "export", release)
    assert_same_weights(decoded(tmp_path / "export"), weights)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_the_language_model_of_a_multimodal_release(family, tmp_path):
    twin = Twin(tmp_path / "twin", f"{family}_text")
    tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    config = AutoConfig.for_model(family, text_config=twin.architecture, vision_config=tower)
    model = AutoModelForImageTextToText.from_pretrained(twin.folder, config=config)
    model.save_pretrained(release := tmp_path / "release")
    chunks = build(twin.architecture)
    report = load_into(chunks, release)
    assert_same_logits(forward(chunks), logits_of(model))
    weights = stored_tensors(release)
    assert report.skipped.keys() == {name for name in weights if ".visual." in name}
    expected = as_megatron_gives({name: weights[name] for name in report.loaded}, config)
    assert_same_weights(read_all(from_tensors(chunks, config)), expected)
    assert_same_weights(read_all(open_checkpoint(save(chunks, tmp_path / "megatron"), config=release)), expected)
