"""Checkpoints that vLLM's own loader would serve wrongly, and W4AFP8 against vLLM's own unpacking."""

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from vllm.model_executor.layers.quantization import get_quantization_config

from shardload import open_checkpoint
from tests.engines.vllm.rig import BOTH, OURS, EngineError, agreement, forked, generated
from tests.support.checking import stored_tensors
from tests.support.making import edited_json, edited_tensors
from tests.support.models import dense_model
from tests.support.releases import BLOCK_FP8, block_fp8, experts_and_attention, gptq, write_release, write_w4afp8

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
V_PROJ = "model.layers.1.self_attn.v_proj"


def test_w4afp8_decodes_as_vllm_unpacks_it(tmp_path):
    """vLLM turns the experts into compressed-tensors' words, which that library unpacks."""
    write_w4afp8(tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    config = get_quantization_config("w4afp8").from_config(checkpoint.config["quantization_config"])
    theirs = dict(config.get_checkpoint_weight_mapper().apply(stored_tensors(tmp_path).items()))
    modules = [name.removesuffix(".weight_packed") for name in theirs if name.endswith(".weight_packed")]
    assert len(modules) == 24
    for module in modules:
        ours = checkpoint.read(f"{module}.weight", dtype=torch.float32)
        codes = unpack_from_int32(theirs[f"{module}.weight_packed"], 4, ours.shape)
        scales = theirs[f"{module}.weight_scale"].repeat_interleave(config.weight_quant.group_size, 1)
        assert (codes.min(), codes.max()) == (-8, 7)
        assert torch.equal(ours, codes * scales)


def write_hybrid(folder):
    write_release(folder, experts_and_attention(gptq, block_fp8), GPTQ | {"quant_method": "auto-round"})


def write_partly_dense(folder):
    write_release(folder, lambda name: block_fp8 if "_proj" in name and "1.self_attn" not in name else None, BLOCK_FP8)


def write_falsely_symmetric(folder):
    write_release(folder, experts_and_attention(gptq, gptq), GPTQ)
    with edited_tensors(folder) as tensors:
        for name in [name for name in tensors if name.endswith("qzeros")]:
            tensors[name][0] -= 0x1203


@pytest.mark.filterwarnings("ignore:The config says")
@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (write_w4afp8, None),
        (lambda folder: write_w4afp8(folder, bare=True), None),
        (write_hybrid, "would drop its scales"),
        (write_partly_dense, "scales absent"),
        (write_falsely_symmetric, "mislabels"),
    ],
    ids=["w4afp8", "bare w4afp8", "hybrid", "partly dense", "falsely symmetric"],
)
def test_it_is_refused_as_stored_and_served_in_another_form(write, reason, tmp_path):
    write(folder := tmp_path / "in")
    if reason:
        with pytest.raises(EngineError, match=reason):
            forked(generated, folder, **OURS)
    generations, _ = forked(generated, folder, **BOTH)
    tolerance = 0.1 if reason == "scales absent" else 0.02  # FP8 weights run with FP8 activations
    assert agreement(generations, dense_model(folder, tmp_path / "dense"), tolerance) > 0.9


def test_bf16_weights_under_an_fp8_config_are_refused_or_served_as_bf16(tmp_path):
    write_release(folder := tmp_path / "in", lambda name: None, BLOCK_FP8)
    with pytest.raises(EngineError, match="scales absent"):
        forked(generated, folder, **OURS)
    generations, _ = forked(generated, folder, **BOTH)
    with edited_json(folder / "config.json") as config:
        del config["quantization_config"]
    assert agreement(generations, dense_model(folder, tmp_path / "dense")) > 0.9


def test_zero_points_that_vllm_skips_are_checked(tmp_path):
    write_release(tmp_path, experts_and_attention(gptq, gptq), GPTQ, num_experts=24, moe_intermediate_size=64)
    with edited_tensors(tmp_path) as tensors:
        tensors[f"{V_PROJ}.qzeros"].view(torch.uint8).fill_(0x88)
    with pytest.raises(EngineError, match=f"{V_PROJ}.qzeros are one step off"):
        forked(generated, tmp_path, **OURS)
