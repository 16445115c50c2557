"""Settings that change what the weights mean and leave their shapes alone. Each is handled, or refused by name."""

from argparse import Namespace

import pytest
import torch
import yaml
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

from shardload import CheckpointError, LayoutError, from_tensors, load_into, open_checkpoint
from tests.engines.megatron import rig
from tests.engines.megatron.rig import build, forward, save, tensors_of
from tests.engines.megatron.twins import STEP, Twin, assert_same_logits
from tests.support.checking import assert_same_weights, read_all

pytestmark = pytest.mark.usefixtures("one_rank")

BF16 = {"bf16": True, "params_dtype": torch.bfloat16}
CENTRED = {"layernorm_zero_centered_gamma": True}


def assert_refused(chunks, twin, folder, reason, **arguments):
    """As a destination, which stays as it was, as a source, and as a folder with these arguments."""
    for model in (chunks, chunks[0].sharded_state_dict()):
        with pytest.raises(CheckpointError, match=reason):
            load_into(model, twin.folder)
        with pytest.raises(CheckpointError, match=reason):
            from_tensors(model, twin.config)
    assert all(tensor.isnan().all() for tensor in tensors_of(chunks))
    with pytest.raises(CheckpointError, match=reason):
        open_checkpoint(save(chunks, folder, args=Namespace(**arguments)), config=twin.folder)


@pytest.mark.parametrize(
    ("family", "spec", "argument"),
    [
        ("qwen3_moe", "fused", "apply_layernorm_1p"),
        ("deepseek_v3", "fused", "layernorm_zero_centered_gamma"),
        ("nemotron_h", "hybrid", "layernorm_zero_centered_gamma"),  # Mamba's own norm is never centred
    ],
)
def test_zero_centred_norms(family, spec, argument, tmp_path):
    twin = Twin(tmp_path / "twin", family, mtp=family == "deepseek_v3")
    chunks = build(twin.architecture, spec, twin.mtp, **CENTRED)
    load_into(chunks, twin.folder)
    assert_same_logits(forward(chunks), twin.logits())
    for model in (chunks, chunks[0].sharded_state_dict()):
        assert_same_weights(read_all(from_tensors(model, twin.config)), twin.weights)
    folder = save(chunks, tmp_path / "megatron", args=Namespace(**{argument: True}))
    assert_same_weights(read_all(open_checkpoint(folder, config=twin.folder)), twin.weights)


def test_the_arguments_that_megatron_lms_own_parser_makes(tmp_path, monkeypatch):
    from megatron.training.arguments import parse_args

    flags = "--num-layers 2 --num-attention-heads 8 --group-query-attention --num-query-groups 2 --apply-layernorm-1p"
    monkeypatch.setattr("sys.argv", ["pretrain_gpt.py", *flags.split()])
    twin = Twin(tmp_path / "twin", "llama")
    chunks = build(twin.architecture, **CENTRED)
    load_into(chunks, twin.folder)
    folder = save(chunks, tmp_path / "megatron", args=parse_args())
    assert_same_weights(read_all(open_checkpoint(folder, config=twin.folder)), twin.weights)


@pytest.mark.parametrize("is_nested", [False, True])
def test_settings_that_only_a_run_config_has(is_nested, tmp_path):
    """Megatron-Bridge saves no arguments. Its model's config is a `TransformerConfig`, or else has one."""
    from megatron.training.config.yaml_utils import safe_yaml_representers
    from megatron.training.models.gpt import GPTModelConfig

    twin = Twin(tmp_path / "twin", "llama")
    chunks = build(twin.architecture, **CENTRED)
    load_into(chunks, twin.folder)
    folder, model = save(chunks, tmp_path / "megatron"), GPTModelConfig(transformer=chunks[0].config).as_dict()
    with safe_yaml_representers():
        (folder / "run_config.yaml").write_text(yaml.safe_dump({"model": model if is_nested else model["transformer"]}))
    assert_same_weights(read_all(open_checkpoint(folder, config=twin.folder)), twin.weights)


def test_interleaved_experts_that_megatron_lm_put_in_order_as_it_saved(tmp_path):
    from megatron.training.ckpt.glu_checkpointing import (
        prepare_glu_checkpoint_for_load,
        prepare_glu_checkpoint_for_save,
    )

    twin, interleaved = Twin(tmp_path / "twin", "qwen3_moe"), {"moe_mlp_glu_interleave_size": 32}
    ordered, (chunk,) = build(twin.architecture), build(twin.architecture)
    vars(chunk.config).update(interleaved)  # Megatron would not build this in float32
    load_into(ordered, twin.folder)
    arguments = Namespace(swiglu=True, **interleaved)
    state = {name: tensor for name, tensor in ordered[0].state_dict().items() if torch.is_tensor(tensor)}
    chunk.load_state_dict(prepare_glu_checkpoint_for_load({"model": state}, arguments)["model"], strict=False)
    assert_same_logits(forward([chunk]), twin.logits())

    (folder := tmp_path / "megatron").mkdir()
    saved = prepare_glu_checkpoint_for_save({"model": chunk.sharded_state_dict(), "args": arguments}, arguments)
    rig.dist_checkpointing.save(saved, str(folder))
    (folder / "run_config.yaml").write_text(yaml.safe_dump({"model": {"transformer": interleaved}}))
    assert_same_weights(read_all(open_checkpoint(folder, config=twin.folder)), twin.weights)


def test_plain_norms_where_transformers_centres_them(tmp_path):
    twin, plain = Twin(tmp_path / "twin", "qwen3_next", mtp=True), {"layernorm_zero_centered_gamma": False}
    chunks = build(twin.architecture, mtp=True, **plain)
    load_into(chunks, twin.folder)
    assert_same_logits(forward(chunks), twin.logits())
    folder = save(chunks, tmp_path / "megatron", args=Namespace(**plain))
    again = build(twin.architecture, mtp=True)
    load_into(again, open_checkpoint(folder, config=twin.folder))
    assert_same_logits(forward(again), twin.logits())


@pytest.mark.parametrize(
    ("setting", "value", "spec"),
    [
        pytest.param("rotary_interleaved", True, "plain", marks=pytest.mark.both_releases),
        ("moe_mlp_glu_interleave_size", 32, "fused"),
        ("attention_output_gate", True, "fused"),
        ("use_mup", True, "fused"),
        ("qk_l2_norm", True, "fused"),
        ("apply_residual_connection_post_layernorm", True, "fused"),
    ],
)
def test_a_setting_that_transformers_lacks_is_refused_by_name(setting, value, spec, tmp_path):
    twin = Twin(tmp_path / "twin", "mixtral")
    needs = {"mup_base_hidden_size": 32} if setting == "use_mup" else {}
    chunks = build(twin.architecture, spec, **BF16, **needs, **{setting: value})
    assert_refused(chunks, twin, tmp_path / "megatron", setting, **{setting: value})


def test_heads_of_another_size_with_the_same_shapes(tmp_path):
    twin, heads = Twin(tmp_path / "twin", "llama"), {"num_attention_heads": 4, "num_query_groups": 1, "kv_channels": 32}
    chunks = build(twin.architecture, **heads)
    assert_refused(chunks, twin, tmp_path / "megatron", "num_attention_heads=4", group_query_attention=True, **heads)


def test_latent_attention_whose_rotary_rows_are_not_interleaved(tmp_path):
    twin = Twin(tmp_path / "twin", "deepseek_v3", rope_interleave=False)
    assert_refused(build(twin.architecture), twin, tmp_path / "megatron", "rope_interleave")


@pytest.mark.parametrize(
    ("built_as", "changes", "reason"),
    [
        ("qwen3", {}, "[qk]_layernorm"),
        ("qwen2", {}, r"linear_qkv\.bias"),
        ("mixtral", {}, "router|experts"),
        ("llama", {"num_hidden_layers": 3}, "3"),
        ("llama", {"num_key_value_heads": 4}, "num_query_groups|num_key_value_heads"),
    ],
)
def test_the_config_of_another_model(built_as, changes, reason, tmp_path):
    chunks = build(Twin(tmp_path / "other", built_as, **changes).architecture)
    assert_refused(chunks, Twin(tmp_path / "twin", "llama"), tmp_path / "megatron", reason)


@pytest.mark.both_releases
@pytest.mark.skipif(not rig.IS_OLDER, reason="newer releases have no such experts")
def test_legacy_grouped_experts_give_only_copies_so_only_their_folder_opens(tmp_path, monkeypatch):
    monkeypatch.setattr("megatron.core.transformer.moe.grouped_gemm_util.grouped_gemm_is_available", lambda: True)
    twin = Twin(tmp_path / "twin", "qwen3_moe")
    sequential = build(twin.architecture, "plain")
    load_into(sequential, twin.folder)
    (grouped,) = build(twin.architecture, "plain", moe_grouped_gemm=True, moe_use_legacy_grouped_gemm=True)
    with pytest.raises(LayoutError, match=r"linear_fc1\.weight as a copy"):
        load_into(grouped, twin.folder)
    for model in (grouped, grouped.sharded_state_dict()):
        with pytest.raises(LayoutError, match=r"linear_fc1\.weight as a copy"):
            from_tensors(model, twin.config)

    folder = save(sequential, tmp_path / "sequential")
    grouped.load_state_dict(rig.dist_checkpointing.load(grouped.sharded_state_dict(), str(folder)))
    stored = open_checkpoint(save([grouped], tmp_path / "grouped"), config=twin.folder)
    assert_same_weights(read_all(stored), twin.weights)


def with_distributed_optimizer(chunk, **options):
    """Megatron's wrapper moves all parameters into one buffer."""
    settings = DistributedDataParallelConfig(use_distributed_optimizer=True, **options)
    return DistributedDataParallel(chunk.config, settings, chunk)


def test_parameters_in_the_distributed_optimizers_buffer(tmp_path):
    twin = Twin(tmp_path, "qwen3_moe")
    (chunk,) = build(twin.architecture)
    wrapped = with_distributed_optimizer(chunk)
    assert len({parameter.untyped_storage().data_ptr() for parameter in chunk.parameters()}) == 1
    load_into(wrapped, twin.folder)
    assert_same_logits(forward([chunk]), twin.logits())
    source = from_tensors(wrapped, twin.config)
    for buffer in wrapped.buffers:
        buffer.param_data += STEP
    assert_same_weights(read_all(source), {name: weight + STEP for name, weight in twin.weights.items()})


def test_parameters_that_are_gathered_only_in_the_next_forward_pass(tmp_path):
    twin = Twin(tmp_path, "llama")
    (chunk,) = build(twin.architecture)
    load_into(chunk, twin.folder)
    wrapped = with_distributed_optimizer(chunk, overlap_grad_reduce=True, overlap_param_gather=True)
    with pytest.raises(LayoutError, match=r"overlap_param_gather.*disable_forward_pre_hook"):
        read_all(from_tensors(wrapped, twin.config))
    wrapped.disable_forward_pre_hook()
    assert_same_weights(read_all(from_tensors(wrapped, twin.config)), twin.weights)
