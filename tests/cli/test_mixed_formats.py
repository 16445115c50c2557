"""Checkpoints whose weights differ from each other in their scales or widths."""

import pytest
import torch

from shardload import Layout, LayoutError, load_shard, open_checkpoint
from tests.support.checking import assert_same_weights, same_bits
from tests.support.making import EXPERT, write

EXPERTS = EXPERT.removesuffix(".0")


def test_fused_projections_keep_their_own_scales(tmp_path):
    codes, scales = torch.ones(4, 8).to(torch.float8_e4m3fn), {"gate": 0.001, "up": 300.0, "down": 1.0}
    tensors = {f"{EXPERT}.{role}_proj.weight": (codes.T if role == "down" else codes).clone() for role in scales}
    tensors |= {f"{EXPERT}.{role}_proj.weight_scale": torch.tensor(scale) for role, scale in scales.items()}
    source = write(tmp_path, tensors, quantization_config={"quant_method": "modelopt", "quant_algo": "FP8"})
    dense, packed = (
        load_shard(source, Layout(), stack_experts=True, packed=is_packed, dtype=torch.float32)
        for is_packed in (False, True)
    )
    assert same_bits(dense.tensors[f"{EXPERTS}.gate_up_proj"][0, :, 0], torch.tensor([0.001] * 4 + [300.0] * 4))
    assert {role: packed.tensors[f"{EXPERTS}.{role}_proj.weight_scale"].item() for role in scales} == pytest.approx(
        scales
    )


def packed_by_hand(codes, bits):
    """Python's integers as the stream, along the last axis."""
    rows = [sum(code << at * bits for at, code in enumerate(row)) for row in codes.tolist()]
    data = b"".join(row.to_bytes(codes.shape[1] * bits // 8, "little") for row in rows)
    return torch.frombuffer(bytearray(data), dtype=torch.int32).view(len(rows), -1)


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
def test_gptq_of_every_width_with_overrides_and_a_short_group(version, kernel, tmp_path):
    generator, tensors, expected = torch.Generator().manual_seed(0), {}, {}
    for bits, size in ((2, 32), (3, 64), (4, 128), (8, 704)):
        groups = torch.arange(704) // size
        codes, zeros = (torch.randint(1 << bits, (rows, 64), generator=generator) for rows in (704, groups[-1] + 1))
        scales = torch.rand(zeros.shape, generator=generator).half()
        stored = packed_by_hand(zeros, bits)
        if version == "gptq":  # less one: from each value at 3 bits, and else from the whole word
            stored = (
                packed_by_hand((zeros - 1) % 8, 3)
                if bits == 3
                else stored - packed_by_hand(torch.ones_like(zeros), bits)
            )
        parts = {"qweight": packed_by_hand(codes.T, bits).T, "qzeros": stored, "scales": scales, "g_idx": groups.int()}
        tensors |= {f"x{bits}.{part}": tensor for part, tensor in parts.items()}
        expected[f"x{bits}.weight"] = ((codes - zeros[groups]) * scales.float()[groups]).T
    dynamic = {
        "+:x2": {"bits": 2, "group_size": 32},
        "+:.*3": {"bits": 3, "group_size": 64},
        "x8": {"bits": 8, "group_size": -1},
    }
    settings = {"quant_method": "gptq", "checkpoint_format": version, "bits": 4, "group_size": 128, "dynamic": dynamic}
    checkpoint = open_checkpoint(write(tmp_path, tensors, dtype="float32", quantization_config=settings))
    assert_same_weights(load_shard(checkpoint, Layout()).tensors, expected)

    layout = Layout(tp=2, rules={"x*": "rowwise"})
    with pytest.raises(LayoutError, match="inside a group"):
        load_shard(checkpoint, layout, rank=1, packed=True)
    shard = load_shard(checkpoint, layout, rank=1, packed=True, regrid=True)
    again = open_checkpoint(write(tmp_path / "shard", shard.tensors, **shard.config))
    assert_same_weights(
        load_shard(again, Layout()).tensors, {name: tensor[:, 352:] for name, tensor in expected.items()}
    )
