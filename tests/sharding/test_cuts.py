"""Which box each rank gets. A wrong cut would still equal its box of the whole, so these pin the boxes."""

from functools import partial

import pytest
import torch

from shardload import Layout, LayoutError, Position, load_shard, open_checkpoint, plan_shard
from tests.support.checking import read_all, same_bits
from tests.support.making import COMMITTED, DOWN, EXPERT, edited_json, edited_tensors, write, write_moe

LAYER, EXPERTS = "model.layers.0", "model.layers.0.mlp.experts"


def boxes(source, layout, name, allow=(), **options):
    """Each rank's region as (start, stop) pairs, or None where it lacks the weight."""
    checkpoint = open_checkpoint(source, allow=allow)
    regions = [plan_shard(checkpoint, layout, rank, **options).regions.get(name) for rank in range(layout.world_size)]
    return [region and [[(run.start, run.stop) for run in runs] for runs in region] for region in regions]


def along(axis, *args, **options):
    return [box and box[axis] for box in boxes(*args, **options)]


def zeros(folder, shapes, **config):
    return write(folder, {name: torch.zeros(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}, **config)


@pytest.mark.parametrize(
    ("layout", "positions"),
    [
        (Layout(tp=4), [(0, 0, 0, 0), (0, 1, 0, 1), (0, 2, 0, 2), (0, 3, 0, 3)]),
        (Layout(tp=4, ep=2), [(0, 0, 0, 0), (0, 1, 0, 1), (0, 2, 1, 0), (0, 3, 1, 1)]),
        (Layout(tp=2, ep=4), [(0, 0, 0, 0), (0, 1, 1, 0), (0, 0, 2, 0), (0, 1, 3, 0)]),
        (Layout(ep=2, pp=2), [(0, 0, 0, 0), (0, 0, 1, 0), (1, 0, 0, 0), (1, 0, 1, 0)]),
        (Layout(tp=2, ep=3), [(0, rank % 2, rank % 3, 0) for rank in range(6)]),
    ],
    ids=repr,
)
def test_positions(layout, positions):
    assert layout.world_size == len(positions)
    assert [layout.position(rank) for rank in range(2 * len(positions))] == 2 * positions


def test_attention_is_cut_between_heads_and_kv_heads_repeat_on_adjacent_ranks(moe):
    quarters = [[(0, 32)], [(32, 64)], [(64, 96)], [(96, 128)]]
    assert boxes(moe, Layout(tp=4), f"{LAYER}.self_attn.q_proj.weight") == [[runs, [(0, 128)]] for runs in quarters]
    assert boxes(moe, Layout(tp=4), f"{LAYER}.self_attn.o_proj.weight") == [[[(0, 128)], runs] for runs in quarters]
    for name in ("k_proj", "v_proj"):
        assert along(0, moe, Layout(tp=4), f"{LAYER}.self_attn.{name}.weight") == [[(0, 32)]] * 2 + [[(32, 64)]] * 2
    assert along(0, moe, Layout(tp=4), f"{LAYER}.self_attn.k_norm.weight") == [[(0, 32)]] * 4
    assert along(0, moe, Layout(tp=4), f"{LAYER}.mlp.gate.weight") == [[(0, 4)]] * 4


def test_full_width_norms_and_per_head_scales_follow_their_heads(own_moe):
    with edited_tensors(own_moe) as tensors:
        tensors[f"{LAYER}.self_attn.k_norm.weight"] = torch.ones(64)
        tensors[f"{LAYER}.self_attn.k_scale"] = torch.ones(2, 1, 1)
    cuts = partial(along, 0, own_moe, Layout(tp=4), allow="incomplete_model")  # Qwen3's own norms are one head wide
    assert cuts(f"{LAYER}.self_attn.k_norm.weight") == [[(0, 32)]] * 2 + [[(32, 64)]] * 2
    assert cuts(f"{LAYER}.self_attn.k_scale") == [[(0, 1)]] * 2 + [[(1, 2)]] * 2


def test_mla_cuts_what_has_heads_and_replicates_the_rest():
    checkpoint = open_checkpoint(COMMITTED / "ct-glm_moe_dsa-w3a16-g32-asym")
    plan = plan_shard(checkpoint, Layout(tp=4, ep=4), 1)
    expected = {
        "self_attn.q_b_proj": (range(48, 96), range(64)),
        "self_attn.kv_b_proj": (range(64, 128), range(32)),
        "self_attn.o_proj": (range(128), range(32, 64)),
        "self_attn.q_a_proj": (range(64), range(128)),
        "self_attn.kv_a_proj_with_mqa": (range(48), range(128)),
        "self_attn.indexer.wq_b": (range(128), range(64)),
        "mlp.shared_experts.up_proj": (range(16, 32), range(128)),
        "mlp.shared_experts.down_proj": (range(128), range(16, 32)),
        "mlp.experts.2.down_proj": (range(128), range(64)),
    }
    for module, box in expected.items():
        assert plan.regions[f"model.layers.1.{module}.weight"] == tuple((run,) for run in box), module
    assert plan.experts == {"model.layers.1.mlp.experts": (2, 3)}
    assert {name.split(".")[4] for name in plan.replicated} == {"indexer"}


def test_gpt_oss_keeps_pairs_together_and_row_parallel_biases_whole():
    source, layout = COMMITTED / "mxfp4-gptoss", Layout(tp=2)
    assert along(2, source, layout, f"{EXPERTS}.gate_up_proj") == [[(0, 160)], [(160, 320)]]
    assert along(1, source, layout, f"{EXPERTS}.gate_up_proj_bias") == [[(0, 160)], [(160, 320)]]
    assert along(1, source, layout, f"{EXPERTS}.down_proj") == [[(0, 80)], [(80, 160)]]
    assert along(1, source, Layout(tp=2, align="group"), f"{EXPERTS}.down_proj") == [[(0, 96)], [(96, 160)]]
    assert along(0, source, layout, f"{LAYER}.self_attn.sinks") == [[(0, 2)], [(2, 4)]]
    hidden = open_checkpoint(source).config["hidden_size"]
    for name in (f"{EXPERTS}.down_proj_bias", f"{LAYER}.self_attn.o_proj.bias"):
        assert along(-1, source, layout, name) == [[(0, hidden)]] * 2
    stacked = along(1, source, layout, f"{EXPERTS}.gate_up_proj", stack_experts=True)
    assert stacked == [[(0, 80), (160, 240)], [(80, 160), (240, 320)]]


def test_square_llama4_experts_are_cut_along_their_outputs():
    source, module = COMMITTED / "modelopt-llama4sq-fp8_pc_pt", f"{LAYER}.feed_forward.experts"
    assert boxes(source, Layout(tp=4, ep=2), f"{module}.gate_up_proj")[3] == [
        [(2, 4)],
        [(0, 128)],
        [(32, 64), (96, 128)],
    ]
    assert boxes(source, Layout(tp=4, ep=2), f"{module}.down_proj")[3] == [[(2, 4)], [(32, 64)], [(0, 128)]]


def test_granite_experts(tmp_path):
    moe = f"{LAYER}.block_sparse_moe"
    shapes = {f"{moe}.input_linear.weight": (4, 16, 16), f"{moe}.output_linear.weight": (4, 16, 8)}
    source = zeros(tmp_path, shapes, model_type="granitemoe", hidden_size=16, num_local_experts=4)
    assert boxes(source, Layout(tp=4, ep=2), f"{moe}.input_linear.weight")[1] == [
        [(0, 2)],
        [(4, 8), (12, 16)],
        [(0, 16)],
    ]
    assert boxes(source, Layout(tp=4, ep=2), f"{moe}.output_linear.weight")[1] == [[(0, 2)], [(0, 16)], [(4, 8)]]
    assert plan_shard(open_checkpoint(source), Layout(ep=2), 1).experts == {f"{moe}.experts": (2, 3)}


@pytest.mark.parametrize("prefix", ["model.language_model", "language_model.model"])
def test_gated_queries_towers_and_linear_attention(prefix, tmp_path):
    attention = {"q_proj": (64, 16), "k_proj": (16, 16), "v_proj": (16, 16), "o_proj": (16, 32)}
    shapes = {f"{prefix}.layers.1.self_attn.{name}.weight": shape for name, shape in attention.items()}
    unknown = [
        f"{prefix}.layers.0.linear_attn.novel_proj.weight",
        "vision_model.model.layers.0.self_attn.q_proj.weight",
    ]
    text = {"model_type": "qwen3_5_moe_text", "num_attention_heads": 4, "num_key_value_heads": 2}
    source = zeros(tmp_path, shapes | dict.fromkeys(unknown, (7, 5)), model_type="qwen3_5_moe", text_config=text)
    assert along(0, source, Layout(tp=2), f"{prefix}.layers.1.self_attn.q_proj.weight") == [[(0, 32)], [(32, 64)]]
    assert sorted(load_shard(source, Layout(tp=4), rank=3).report.replicated) == unknown
    ruled = Layout(tp=2, rules={"*.linear_attn.novel_proj": "rowwise", "vision_model": "colwise"})
    assert boxes(source, ruled, unknown[0]) == [[[(0, 7)], [(0, 3)]], [[(0, 7)], [(3, 5)]]]
    assert along(0, source, ruled, unknown[1]) == [[(0, 4)], [(4, 7)]]


def test_half_familiar_attention_stays_whole(tmp_path):
    shapes = {f"{LAYER}.self_attn.qkv_proj.weight": (48, 16), f"{LAYER}.self_attn.o_proj.weight": (16, 16)}
    plan = plan_shard(open_checkpoint(zeros(tmp_path, shapes, num_attention_heads=4)), Layout(tp=3), 0)
    assert {name: info.shape for name, info in plan.tensors.items()} == shapes
    assert set(plan.replicated) == shapes.keys()


@pytest.mark.parametrize(
    ("align", "cuts"), [(1, [(0, 48), (48, 96)]), ("group", [(0, 64), (64, 96)]), (40, [(0, 80), (80, 96)])]
)
def test_gate_up_and_down_share_aligned_cuts(moe, align, cuts):
    for axis, name in ((0, "gate_proj"), (0, "up_proj"), (1, "down_proj")):
        assert along(axis, moe, Layout(tp=2, align=align), f"{EXPERT}.{name}.weight") == [[cut] for cut in cuts]


def test_the_first_ranks_take_one_more(tmp_path):
    shapes = {f"{EXPERTS}.{expert}.{name}_proj.weight": (10, 10) for expert in range(30) for name in ("up", "down")}
    checkpoint = open_checkpoint(zeros(tmp_path, shapes, num_experts=30))
    slots = [plan_shard(checkpoint, Layout(ep=8), rank).experts[EXPERTS] for rank in range(8)]
    assert [len(ids) for ids in slots] == [4, 4, 4, 4, 4, 4, 3, 3]
    assert [expert for ids in slots for expert in ids] == list(range(30))
    assert along(1, checkpoint, Layout(etp=4), DOWN) == [[(0, 3)], [(3, 6)], [(6, 8)], [(8, 10)]]
    ungated = plan_shard(checkpoint, Layout(ep=8), 7, stack_experts=True)
    assert {name: info.shape for name, info in ungated.tensors.items()} == {
        f"{EXPERTS}.up_proj": (3, 10, 10),
        f"{EXPERTS}.down_proj": (3, 10, 10),
    }


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "lm_head.weight"])
def test_vocabulary(moe, name):
    assert along(0, moe, Layout(tp=2), name) == [[(0, 130)], [(130, 259)]]
    padded = Layout(tp=2, vocab_multiple=64)
    assert along(0, moe, padded, name) == [[(0, 160)], [(160, 259)]]
    into = torch.full((160, 128), torch.nan, dtype=torch.bfloat16)
    load_shard(moe, padded, rank=1, out={name: into})
    assert same_bits(into, torch.cat([open_checkpoint(moe).read(name)[160:], torch.zeros(61, 128).bfloat16()]))
    assert not load_shard(moe, Layout(tp=4, vocab_multiple=512), rank=3).tensors[name].any()


def test_stages(tmp_path):
    source = write_moe(tmp_path, num_hidden_layers=4, tie_word_embeddings=True)
    with edited_tensors(source) as tensors, edited_json(source / "config.json") as config:
        del tensors["lm_head.weight"]
        config["num_hidden_layers"] = 3  # the fourth is now for multi-token prediction

    def held(layout, stage):
        names = plan_shard(open_checkpoint(source), layout, Position(pp=stage)).tensors
        return sorted({name.split(".")[2 if ".layers." in name else 1] for name in names})

    assert held(Layout(pp=2), 0) == ["0", "1", "embed_tokens"]
    assert held(Layout(pp=2), 1) == ["2", "3", "embed_tokens", "norm"]
    assert held(Layout(pp=3, stage_layers=[0, 3, 0]), 1) == ["0", "1", "2"]


def test_an_expert_map_fills_every_slot_and_reads_each_expert_once(moe):
    layout, whole = Layout(ep=2, expert_map=[[3, 0, 3], [1, 2]]), read_all(open_checkpoint(moe))
    shard = load_shard(moe, layout, rank=0, stack_experts=True)
    assert shard.experts[EXPERTS] == (3, 0, 3)
    assert shard.regions[f"{EXPERTS}.down_proj"][0] == (range(3, 4), range(1), range(3, 4))
    expected = torch.stack([whole[f"{EXPERTS}.{expert}.down_proj.weight"] for expert in (3, 0, 3)])
    assert same_bits(shard.tensors[f"{EXPERTS}.down_proj"], expected)
    assert shard.report.bytes_read == load_shard(moe, layout, rank=1).report.bytes_read


@pytest.mark.parametrize(
    "form", [list, lambda maps: {str(layer): slots for layer, slots in enumerate(maps)}, torch.tensor]
)
def test_an_expert_map_for_each_layer(moe, form):
    layout = Layout(ep=2, expert_map=form([[[0, 1], [2, 3]], [[3, 1], [2, 0]]]))
    assert list(plan_shard(open_checkpoint(moe), layout, 1).experts.values()) == [(2, 3), (2, 0)]


def test_every_rank_gets_all_experts_input_scales(own_moe):
    scales = {f"{EXPERTS}.{expert}.up_proj.input_scale": torch.tensor([expert + 0.1]) for expert in range(4)}
    with edited_tensors(own_moe) as tensors:
        tensors.update(scales)
    for stack in (False, True):
        shard = load_shard(own_moe, Layout(ep=4), rank=2, stack_experts=stack)
        assert all(same_bits(shard.tensors[name], scale) for name, scale in scales.items())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 3}, r"4 query heads and 2 KV heads.*tp can be 1, 2, 4\. Layouts of 3 ranks that work: \[ep=3\]"),
        ({"ep": 8}, r"more than the 4 experts.*\[tp=4 ep=4 pp=2\]"),
        ({"pp": 3}, "more than the model's 2 layers"),
        ({"tp": 4, "align": "group"}, "96 wide, which is 3 pieces of 32: too few for etp=4"),
        ({"ep": 2, "expert_map": [[0, 1], [1, 3]]}, "omits expert 2"),
        ({"ep": 2, "expert_map": [[0, 1], [2, 3, 4]]}, "names expert 4"),
        ({"ep": 2, "expert_map": [[0, 1, 2, 3]]}, "lists 1 EP ranks, but ep is 2"),
        ({"ep": 2, "expert_map": {0: [[0, 1], [2, 3]]}}, "omits layer 1"),
        ({"ep": 2, "expert_map": [[0, -1], [2, 3]]}, "at least 0, not -1"),
        ({"pp": 2, "stage_layers": [1, 2]}, "add up to 3, but the model has 2"),
        ({"tp": 0}, "tp must be a whole number"),
        ({"tp": 2.0}, "tp must be a whole number"),
        ({"align": "block"}, "align"),
        ({"rules": {"*.nothing": "colwise"}}, "matches no weight"),
        ({"rules": {"*.q_proj": "sideways"}}, "colwise, rowwise"),
    ],
    ids=str,
)
def test_impossible_layouts_are_refused(moe, options, message):
    with pytest.raises(LayoutError, match=message):
        plan_shard(open_checkpoint(moe), Layout(**options), 0)


def test_a_head_count_that_contradicts_the_tensors_is_refused(tmp_path):
    shapes = {f"{LAYER}.self_attn.{name}_proj.weight": (16 if name in "kv" else 32, 32) for name in "qkvo"}
    with pytest.raises(LayoutError, match="is not made of 4 query heads and 4 KV heads"):
        plan_shard(open_checkpoint(zeros(tmp_path, shapes, num_attention_heads=4)), Layout(tp=4), 0)


def test_axes_of_stacked_experts_are_found_or_declared_but_never_guessed(tmp_path):
    square = {f"{EXPERTS}.gate_up_proj": (2, 16, 16)}
    in_out = square | {f"{EXPERTS}.down_proj": (2, 8, 16)}
    name, halves = f"{EXPERTS}.gate_up_proj", [[(0, 4), (8, 12)], [(4, 8), (12, 16)]]
    assert along(2, zeros(tmp_path / "found", in_out, model_type="new"), Layout(tp=2), name) == halves
    unknown = zeros(tmp_path / "unknown", square, model_type="new")
    with pytest.raises(LayoutError, match=r"Declare their axes with Layout\(rules="):
        boxes(unknown, Layout(tp=2), name)
    assert along(1, unknown, Layout(tp=2, rules={"*.experts": "out_in"}), name) == halves
    assert along(0, unknown, Layout(ep=2), name) == [[(0, 1)], [(1, 2)]]
    with pytest.raises(LayoutError, match="do not fit out_in"):
        boxes(zeros(tmp_path / "contrary", in_out, model_type="granitemoe"), Layout(tp=2), name)
