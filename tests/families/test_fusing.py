"""The modules that engines fuse. The groups are those of vLLM's `packed_modules_mapping` and stacked mappings."""

import re

import pytest
import torch

from shardload import export_checkpoint, open_checkpoint
from shardload.families.config import ModelConfig
from shardload.families.family import DEFAULT
from shardload.families.fusing import fused_name, split_groups
from shardload.families.table import MISTRAL_NATIVE
from tests.support.checking import stored_tensors
from tests.support.exports import warnings_of
from tests.support.making import MORE, write

# A family, a block, and the block's modules. Those that one matrix holds are joined by "+".
BLOCKS = [
    ("llama", "self_attn", "q_proj+k_proj+v_proj o_proj"),
    ("llama", "mlp", "gate_proj+up_proj down_proj"),
    ("mixtral", "block_sparse_moe.experts.3", "w1+w3 w2"),
    ("deepseek_v32", "self_attn", "q_a_proj+kv_a_proj_with_mqa q_b_proj indexer.wk+indexer.weights_proj indexer.wq_b"),
    ("qwen3_5_moe_text", "linear_attn", "in_proj_qkv+in_proj_z in_proj_b+in_proj_a out_proj"),
    ("deepseek_v4", "attn", "wq_a+wkv wq_b wo_a compressor.wkv+compressor.wgate"),
    ("deepseek_v4", "attn.indexer", "wq_b weights_proj compressor.wkv+compressor.wgate"),
    ("deepseek_v4", "ffn.shared_experts", "w1+w3 w2"),
    (MISTRAL_NATIVE, "attention", "wq_a+wkv_a_with_mqa wq_b wkv_b wo"),
    (MISTRAL_NATIVE, "attention", "wq+wk+wv wo"),
    ("minimax_m3_vl", "self_attn", "q_proj+k_proj+v_proj+index_q_proj+index_k_proj o_proj"),
    ("kimi_linear", "self_attn", "q_proj+k_proj+v_proj+b_proj+f_a_proj+g_proj f_b_proj g_a_proj o_proj"),
    ("kimi_linear", "self_attn", "q_a_proj+kv_a_proj_with_mqa+g_proj q_b_proj kv_b_proj"),
    ("glm5_next", "self_attn", "q_proj+k_proj+v_proj+b_proj+f_a_proj+g_a_proj f_b_proj g_b_proj"),
    ("bailing_hybrid", "attention", "q_proj+k_proj+v_proj+b_proj g_proj"),
    ("olmo_hybrid", "linear_attn", "q_proj+k_proj+v_proj+g_proj o_proj"),
    ("inkling", "attn", "wq_du+wk_dv+wv_dv+wr_du wo_ud"),
    ("beam", "self_attn", "q_proj+k_proj+v_proj+output_gate_proj o_proj"),
    ("muse_spark", "self_attn", "q_proj+k_proj+v_proj+gate_proj o_proj"),
    ("muse_spark", "mlp", "gate_proj+up_proj down_proj"),
    ("qwen4_exp", "ple", "key_proj+value_proj"),
    ("afmoe", "self_attn", "q_proj+k_proj+v_proj gate_proj"),
]


@pytest.mark.parametrize(("model_type", "block", "modules"), BLOCKS)
def test_modules_share_a_name_if_vllm_fuses_them(model_type, block, modules):
    family = ModelConfig({"model_type": model_type}).family
    expected = [
        [f"model.layers.{layer}.{block}.{module}.weight" for module in group.split("+")]
        for layer in (0, 1)
        for group in modules.split()
    ]
    groups = {}
    for name in (name for group in expected for name in group):
        groups.setdefault(fused_name(name, family), []).append(name)
    assert list(groups.values()) == expected


def test_a_group_is_split_if_only_some_of_it_is_chosen():
    attention = [f"layers.0.self_attn.{module}_proj.weight" for module in "qkv"]
    mlp = [f"layers.0.mlp.{module}_proj.weight" for module in ("gate", "up", "down")]
    names = [*attention, "layers.0.self_attn.q_proj.bias", *mlp]
    assert split_groups({attention[0], *mlp[:2]}, names, DEFAULT) == [attention]
    assert split_groups({*attention, mlp[2]}, names, DEFAULT) == []


def of_modules(folder, model_type, block, modules):
    """Write a checkpoint of one block, whose modules each have another range."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for size, module in enumerate(modules, start=1):
        tensors[f"model.layers.0.{block}.{module}.weight"] = torch.randn(32, 32, generator=generator).bfloat16() * size
    return write(folder, tensors, model_type=model_type)


def assert_one_global_scale(source, groups, folder):
    """compressed-tensors makes it of the group's largest magnitude, and those of FP8 and of FP4."""
    export_checkpoint(source, folder, "nvfp4")
    stored, weights = stored_tensors(folder), open_checkpoint(source)
    for group in groups:
        first, *others = group.split("+")
        blocks = [name.removesuffix(f"{first}.weight") for name in weights.weights if name.endswith(f".{first}.weight")]
        assert blocks
        for block in blocks:
            modules = [block + module for module in (first, *others) if f"{block}{module}.weight" in weights.weights]
            peaks = [float(weights.read(f"{module}.weight", dtype=torch.float32).abs().max()) for module in modules]
            assert len(set(peaks)) > 1
            (scale,) = {float(stored[f"{module}.weight_global_scale"]) for module in modules}
            assert scale == pytest.approx(448 * 6 / max(peaks), rel=0.01)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "group"), [("fp4-deepseek_v4-native", "wq_a+wkv"), ("mistral-moe-fp8-tensor", "wq_a+wkv_a_with_mqa")]
)
def test_an_export_of_a_release_has_one_global_scale_for_fused_modules(name, group, tmp_path):
    assert_one_global_scale(MORE[name], [group, "w1+w3"], tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("model_type", "block", "groups"),
    [
        ("qwen3_5_text", "linear_attn", "in_proj_qkv+in_proj_z in_proj_b+in_proj_a"),
        ("minimax_m3_vl", "self_attn", "q_proj+k_proj+v_proj+index_q_proj+index_k_proj"),
        ("kimi_linear", "self_attn", "q_proj+k_proj+v_proj+b_proj+f_a_proj+g_proj"),
    ],
)
def test_an_export_of_a_block_has_one_global_scale_for_fused_modules(model_type, block, groups, tmp_path):
    source = of_modules(tmp_path / "in", model_type, block, re.split("[+ ]", groups))
    assert_one_global_scale(source, groups.split(), tmp_path / "out")


@pytest.mark.parametrize(
    ("model_type", "options", "quantized", "is_split"),
    [
        ("qwen3", {}, "q k v index_q o", False),
        ("qwen3", {"ignore": ["*.k_proj"]}, "q v index_q o", True),
        ("qwen3", {"ignore": ["*.[qkv]_proj", "*.index_q_proj"]}, "o", False),
        ("llama4", {}, "o", False),  # its q, k and v stay unquantized, and so does what is fused with them
        ("llama4", {"ignore": ["*.k_proj"]}, "o", False),
        ("llama4", {"include": ["*.v_proj"]}, "v o", True),
        ("llama4", {"include": ["*.[qkv]_proj"]}, "q k v index_q o", False),
    ],
)
def test_fused_modules_are_quantized_together_or_with_a_warning(model_type, options, quantized, is_split, tmp_path):
    modules = [f"{name}_proj" for name in ("q", "k", "v", "index_q", "o")]
    source = of_modules(tmp_path / "in", model_type, "self_attn", modules)
    assert ("into one matrix" in warnings_of(source, tmp_path / "out", "fp8_dynamic", **options)) == is_split
    scaled = {name.split(".")[-2] for name in stored_tensors(tmp_path / "out") if name.endswith("_scale")}
    assert scaled == {f"{name}_proj" for name in quantized.split()}
