"""A family that shardload has never seen takes one row of the table, and its shards equal tensors cut by hand."""

import pytest
import torch

from shardload import Layout, LayoutError, export_checkpoint, load_shard, open_checkpoint, plan_shard
from shardload.families.cuts import KV, Column, Q, Row, Units, Whole
from shardload.families.family import Family
from shardload.families.table import FAMILIES
from tests.support.making import edited_json, named, packed_config, random_packed, write

X, G = Units("ssm_heads", "ssm_head_dim"), Units("ssm_groups", "ssm_state", repeat=True)
TOY = Family(
    uniform_layers=False,
    keys={
        "hidden_size": "d_model",
        "num_hidden_layers": "depth",
        "num_attention_heads": "n_q",
        "num_key_value_heads": "n_kv",
        "num_experts": "n_pool",
    },
    aliases={
        **{"trunk": "model", "h": "layers", "tokens": "embed_tokens", "last": "norm", "logits": "lm_head"},
        **{"attn": "self_attn", "pre": "norm", "sparse": "mlp", "pool": "experts", "pick": "gate"},
        **{"fc_in": "gate_up_proj", "fc_out": "down_proj"},
    },
    cuts={
        "self_attn": {"qkv": Column(Q, KV, KV), "out": Row(Q), "temperature": Whole},
        "ssm": {"enter": Column(X, G, Units("ssm_heads")), "conv1d": Column(X, G), "A_log": Column(X), "leave": Row(X)},
    },
    float32=(r"\.temperature$",),
)
CONFIG = {"model_type": "toy", "d_model": 32, "depth": 2, "n_q": 4, "n_kv": 2, "n_pool": 4}
CONFIG |= {"ssm_heads": 8, "ssm_head_dim": 2, "ssm_groups": 2, "ssm_state": 3}
ATTN, SSM, POOL = "trunk.h.0.attn", "trunk.h.1.ssm", "trunk.h.0.sparse.pool"
SHAPES = {
    **{"trunk.tokens.weight": (12, 32), "trunk.last.weight": (32,), "logits.weight": (12, 32)},
    **{"trunk.h.0.pre.weight": (32,), "trunk.h.0.sparse.pick.weight": (4, 32)},
    **named(ATTN, {"qkv.weight": (64, 32), "qkv.bias": (64,), "out.weight": (32, 32), "out.bias": (32,)}),
    **named(ATTN, {"temperature": (4,)}),
    **named(SSM, {"enter.weight": (30, 32), "conv1d.weight": (22, 1, 4), "A_log": (8,), "leave.weight": (32, 16)}),
    **{f"{POOL}.{expert}.fc_in.weight": (20, 32) for expert in range(4)},
    **{f"{POOL}.{expert}.fc_out.weight": (32, 10) for expert in range(4)},
}
STORED = {name: torch.randperm(torch.Size(shape).numel()).float().view(shape) for name, shape in SHAPES.items()}
LAYOUT = Layout(tp=4, ep=2)


@pytest.fixture
def toy(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "toy", TOY)
    return write(tmp_path, STORED, **CONFIG)


def qkv_by_hand(fused, rank):
    q, k, v = fused.split([32, 16, 16])
    return torch.cat([q.chunk(4)[rank], k.chunk(2)[rank // 2], v.chunk(2)[rank // 2]])


def by_hand(rank):
    """Return the shard of one of `LAYOUT`'s ranks."""
    shard = {name: tensor for name, tensor in STORED.items() if not name.startswith(POOL)}
    for name in ("trunk.tokens.weight", "logits.weight", f"{SSM}.A_log"):
        shard[name] = STORED[name].chunk(4)[rank]
    for name in (f"{ATTN}.out.weight", f"{SSM}.leave.weight"):
        shard[name] = STORED[name].chunk(4, 1)[rank]
    for name in (f"{ATTN}.qkv.weight", f"{ATTN}.qkv.bias"):
        shard[name] = qkv_by_hand(STORED[name], rank)
    heads, groups, dt = STORED[f"{SSM}.enter.weight"].split([16, 6, 8])
    shard[f"{SSM}.enter.weight"] = torch.cat([heads.chunk(4)[rank], groups.chunk(2)[rank // 2], dt.chunk(4)[rank]])
    heads, groups = STORED[f"{SSM}.conv1d.weight"].split([16, 6])
    shard[f"{SSM}.conv1d.weight"] = torch.cat([heads.chunk(4)[rank], groups.chunk(2)[rank // 2]])
    for expert in ((0, 1), (2, 3))[rank // 2]:
        fc_in, fc_out = f"{POOL}.{expert}.fc_in.weight", f"{POOL}.{expert}.fc_out.weight"
        shard[fc_in] = torch.cat([half.chunk(2)[rank % 2] for half in STORED[fc_in].chunk(2)])
        shard[fc_out] = STORED[fc_out].chunk(2, 1)[rank % 2]
    return shard


@pytest.mark.parametrize("rank", range(4))
def test_a_toy_family_loads_under_tp_and_ep(toy, rank):
    shard, expected = load_shard(toy, LAYOUT, rank=rank), by_hand(rank)
    torch.testing.assert_close(dict(shard.tensors), expected, rtol=0, atol=0)
    assert not shard.report.replicated
    stacked = load_shard(toy, LAYOUT, rank=rank, stack_experts=True)
    for stack, module in (("gate_up_proj", "fc_in"), ("down_proj", "fc_out")):
        experts = [expected[f"{POOL}.{expert}.{module}.weight"] for expert in stacked.experts[POOL]]
        assert torch.equal(stacked.tensors[f"{POOL}.{stack}"], torch.stack(experts))


def test_the_rows_cuts_tell_which_blocks_are_fused(toy):
    plan = plan_shard(open_checkpoint(toy), Layout(tp=2, cut_all=False), 1)
    assert set(plan.replicated) == {name for name in STORED if name.startswith((ATTN, SSM))}
    assert all(plan.tensors[name].shape == SHAPES[name] for name in plan.replicated)


def test_its_float32_weights_stay_so_on_load_and_on_export(toy, tmp_path_factory):
    exported = tmp_path_factory.mktemp("toy") / "bf16"
    export_checkpoint(toy, exported, "bf16")
    for source in (toy, exported):
        tensors = load_shard(source, LAYOUT, rank=0, dtype=torch.bfloat16).tensors
        kept = {name for name, tensor in tensors.items() if tensor.dtype == torch.float32}
        assert kept == {f"{ATTN}.temperature", f"{SSM}.A_log"}


def test_its_own_names_decide_the_stages(toy):
    first, last = (set(plan_shard(open_checkpoint(toy), Layout(pp=2), rank).tensors) for rank in range(2))
    assert first == {name for name in STORED if name.startswith(("trunk.tokens", "trunk.h.0"))}
    assert last == STORED.keys() - first


def test_its_fused_qkv_stays_packed(toy):
    parts, settings, values = random_packed(torch.Generator().manual_seed(0), (64, 32), 4, "group", 16, symmetric=False)
    others = {name: tensor for name, tensor in STORED.items() if name != f"{ATTN}.qkv.weight"}
    kept = {"ignore": ["re:(?!.*qkv)"]}
    write(toy, others | named(f"{ATTN}.qkv", parts), **CONFIG, quantization_config=packed_config(**settings) | kept)
    for rank in range(4):
        shard = load_shard(toy, LAYOUT, rank=rank, packed=True, dtype=torch.float32)
        assert torch.equal(shard.tensors[f"{ATTN}.qkv.weight_packed"], qkv_by_hand(parts["weight_packed"], rank))
        assert torch.equal(shard.decode(f"{ATTN}.qkv.weight"), qkv_by_hand(values, rank))


def test_an_export_keeps_its_names_and_quantizes_its_projections(toy, tmp_path_factory):
    exported = tmp_path_factory.mktemp("toy") / "w8a16"
    export_checkpoint(toy, exported, "w8a16", group_size=-1)
    weights = open_checkpoint(exported).weights
    assert {name: weight.shape for name, weight in weights.items()} == SHAPES
    quantized = {name.split(".")[-2] for name, weight in weights.items() if "weight_packed" in weight.parts}
    assert quantized == {"qkv", "out", "enter", "leave", "fc_in", "fc_out"}


def test_a_block_with_a_matrix_that_the_row_lacks_stays_whole(toy):
    write(toy, STORED | {f"{SSM}.extra.weight": torch.ones(16, 32)}, **CONFIG)
    plan = plan_shard(open_checkpoint(toy), LAYOUT, 1)
    assert set(plan.replicated) == {name for name in plan.tensors if name.startswith(SSM)}
    assert plan.tensors[f"{SSM}.enter.weight"].shape == (30, 32)


@pytest.mark.parametrize(
    ("changes", "tp", "message"),
    [
        ({"n_kv": 4}, 2, r"trunk\.h\.0\.attn \(.*qkv \(64, 32\)\) is not made of 4 query heads and 4 KV heads"),
        ({"ssm_state": 4}, 2, r"trunk\.h\.1\.ssm .* is not made of 8 ssm_heads and 2 ssm_groups,"),
        ({"ssm_state": None}, 2, "config.json needs ssm_state"),
        ({"n_q": None}, 2, "config.json needs n_q"),
        ({}, 8, r"tp=8 does not suit 4 query heads and 2 KV heads.*tp can be 1, 2, 4\."),
    ],
    ids=str,
)
def test_sections_must_suit_the_tensors_and_the_layout(toy, changes, tp, message):
    with edited_json(toy / "config.json") as config:
        config.update(changes)
    with pytest.raises(LayoutError, match=message):
        plan_shard(open_checkpoint(toy), Layout(tp=tp), 0)


def test_an_alias_must_keep_the_number_of_dots():
    with pytest.raises(ValueError, match=r"ffn\.net"):
        Family(aliases={"ffn.net": "mlp"})
