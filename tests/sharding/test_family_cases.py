"""Checkpoints that other loaders cut wrongly: partners of heads, odd experts, float32, and layers that differ."""

import warnings

import pytest
import torch

from shardload import (
    CheckpointError,
    Layout,
    LayoutError,
    export_checkpoint,
    load_shard,
    open_checkpoint,
    plan_shard,
    save_snapshot,
)
from shardload.families.config import is_mistral_native
from tests.support.checking import read_all
from tests.support.making import named, packed_config, random_packed, write

pytestmark = pytest.mark.filterwarnings("ignore:.*cut_all")

SIZES = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
CONFIG = SIZES | {"model_type": "llama", "vocab_size": 16, "intermediate_size": 96, "dtype": "bfloat16"}
LAYER, ATTN = "model.layers.1", "model.layers.1.self_attn"
TP, EP, ALL = Layout(tp=2), Layout(ep=2), Layout(tp=2, cut_all=True)


def attention(heads=4, kv_heads=2, size=32, prefix=ATTN):
    rows = {"q_proj.weight": heads * size, "k_proj.weight": kv_heads * size, "v_proj.weight": kv_heads * size}
    return named(prefix, {name: (each, 128) for name, each in rows.items()} | {"o_proj.weight": (128, heads * size)})


def mlp(prefix, width=96, names=("gate_proj", "up_proj", "down_proj")):
    return {f"{prefix}.{x}.weight": (128, width) if x == names[-1] else (width, 128) for x in names}


def experts(prefix, width=48, names=("gate_proj", "up_proj", "down_proj")):
    return {name: shape for expert in range(4) for name, shape in mlp(f"{prefix}.{expert}", width, names).items()}


DENSE = {"model.embed_tokens.weight": (16, 128), "model.norm.weight": (128,), "lm_head.weight": (16, 128)}
for layer in ("model.layers.0", LAYER):
    DENSE |= attention(prefix=f"{layer}.self_attn") | mlp(f"{layer}.mlp") | {f"{layer}.input_layernorm.weight": (128,)}


def without(shapes, part):
    return {name: shape for name, shape in shapes.items() if part not in name}


def made(folder, shapes, float32=(), base=CONFIG, allow="incomplete_model", **config):
    """Most cases have only the weights that they are about."""
    generator = torch.Generator().manual_seed(0)
    tensors = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    tensors = {name: each if name in float32 else each.bfloat16() for name, each in tensors.items()}
    return open_checkpoint(write(folder, tensors, **base | config), allow=allow)


def assert_halved(checkpoint, layout, name, axis=0):
    for rank, half in enumerate(checkpoint.read(name).chunk(2, axis)):
        assert torch.equal(load_shard(checkpoint, layout, rank=rank).tensors[name], half), name


@pytest.mark.parametrize(
    ("family", "name", "shape"),
    [
        ("laguna", "self_attn.g_proj.weight", (4, 128)),
        ("step3p5", "self_attn.g_proj.weight", (4, 128)),
        ("afmoe", "self_attn.gate_proj.weight", (128, 128)),
        ("afmoe", "self_attn.gate_proj.bias", (128,)),
        ("mimo_v2_flash", "self_attn.attention_sink_bias", (4,)),
        ("bitnet", "self_attn.attn_sub_norm.weight", (128,)),
        ("bitnet", "mlp.ffn_sub_norm.weight", (96,)),
    ],
)
def test_a_partner_is_cut_with_its_block(family, name, shape, tmp_path):
    checkpoint = made(tmp_path, DENSE | {f"{LAYER}.{name}": shape}, model_type=family)
    assert_halved(checkpoint, TP, f"{LAYER}.{name}")
    assert_halved(checkpoint, TP, f"{ATTN}.q_proj.weight")
    assert plan_shard(checkpoint, TP, 0).replicated == ()


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("self_attn.novel_proj.weight", (128, 128)),
        ("self_attn.temperature", (4,)),
        ("self_attn.novel_norm.weight", (64,)),
        ("self_attn.g_proj.weight", (32, 128)),
        ("self_attn.k_proj.offset", (64,)),
        ("self_attn.o_proj.input_scale", (128,)),
        ("mlp.novel_norm.weight", (96,)),
        ("mlp.down_proj.smoothing", (96,)),
        ("mlp.novel_proj.weight", (96, 128)),
    ],
)
def test_a_stranger_keeps_its_block_whole(name, shape, tmp_path):
    shapes = DENSE | {f"{LAYER}.{name}": shape}
    plan, block = plan_shard(made(tmp_path, shapes), TP, 1), f"{LAYER}.{name.partition('.')[0]}."
    assert {name: plan.tensors[name].shape for name in plan.replicated} == {x: shapes[x] for x in shapes if block in x}


@pytest.mark.parametrize(
    ("name", "shape"),
    [("self_attn.scale", (1,)), ("self_attn.head_norm.weight", (32,)), ("mlp.output_norm.weight", (128,))],
)
def test_a_stranger_that_no_cut_concerns_is_only_listed(name, shape, tmp_path):
    assert plan_shard(made(tmp_path, DENSE | {f"{LAYER}.{name}": shape}), TP, 1).replicated == (f"{LAYER}.{name}",)


def test_a_stranger_among_an_experts_weights_forbids_only_etp(tmp_path):
    strangers = {f"{LAYER}.mlp.experts.{expert}.novel_norm.weight": (48,) for expert in range(4)}
    checkpoint = made(tmp_path, experts(f"{LAYER}.mlp.experts") | strangers, model_type="new")
    assert strangers.keys() & plan_shard(checkpoint, EP, 0).tensors.keys() == set(list(strangers)[:2])
    with pytest.raises(LayoutError, match=r"experts\.0\.novel_norm\.weight \(48,\)\. Use etp=1"):
        plan_shard(checkpoint, TP, 0)


@pytest.mark.parametrize(
    ("family", "prefix", "names"),
    [
        ("nemotron_h", "backbone.layers.1.mixer.experts", ("up_proj", "down_proj")),
        ("deepseek_v4", "mtp.0.ffn.experts", ("w1", "w3", "w2")),
        ("new", "transformer.h.1.moe.local_experts", ("linear", "linear_1")),
    ],
)
def test_ep_splits_experts_under_other_prefixes(family, prefix, names, tmp_path):
    checkpoint = made(tmp_path, experts(prefix, names=names), model_type=family, n_routed_experts=4)
    for rank, own in enumerate(("01", "23")):
        assert {name.split(".")[-3] for name in plan_shard(checkpoint, EP, rank).tensors} == set(own)


def stacks(prefix, *names):
    return {f"{prefix}.{x}": (4, 128, 48) if x == names[-1] else (4, 96 // (len(names) - 1), 128) for x in names}


DBRX = {f"transformer.blocks.0.ffn.experts.mlp.{name}": (4 * 48, 128) for name in ("w1", "v1", "w2")}
STACKED = {
    "step3p5": stacks(f"{LAYER}.moe", "gate_proj.weight", "up_proj.weight", "down_proj.weight"),
    "new": stacks(f"{LAYER}.mlp.experts", "gate_up_proj.weight", "down_proj.weight"),
    "gpt_oss": stacks("block.1.mlp", "mlp1_weight", "mlp2_weight"),
    "dbrx": DBRX,
}


@pytest.mark.parametrize("family", STACKED)
def test_ep_splits_stacks_under_other_names(family, tmp_path):
    checkpoint = made(tmp_path, STACKED[family], model_type=family, moe_num_experts=4, intermediate_size=48)
    for name in STACKED[family]:
        assert_halved(checkpoint, EP, name)
    *inputs, down = map(checkpoint.read, STACKED[family])
    if family == "dbrx":
        *inputs, down = (each.view(4, 48, 128) for each in (*inputs, down))
        down = down.mT
    if len(inputs) == 1:
        inputs = (inputs[0][:, ::2], inputs[0][:, 1::2]) if family == "gpt_oss" else inputs[0].chunk(2, 1)
    shard = load_shard(checkpoint, Layout(tp=4, ep=2), rank=3, stack_experts=True)
    (module,) = shard.experts
    assert torch.equal(shard.tensors[f"{module}.gate_up_proj"], torch.cat([each[2:, 24:] for each in inputs], 1))
    assert torch.equal(shard.tensors[f"{module}.down_proj"], down[2:, :, 24:])


@pytest.mark.parametrize(
    "shapes",
    [
        {f"{LAYER}.mlp.experts.fc1.weight": (4, 128, 96)},
        {f"{LAYER}.mlp.up_proj.weight": (4, 96, 128)},
        {f"{LAYER}.moe.gate.weight": (4, 128), f"{LAYER}.moe.kernel": (4 * 96, 128)},
        {f"net.stages.1.ffn.pool.{expert}.weight": (96, 128) for expert in range(4)},
        experts("decoder.stages.1.ffn.experts"),
        experts(f"{LAYER}.mlp.experts") | {f"{LAYER}.mlp.experts.novel.weight": (4, 128)},
    ],
    ids=lambda shapes: list(shapes)[-1],
)
def test_experts_that_cannot_be_split_are_refused(shapes, tmp_path):
    checkpoint = made(tmp_path, shapes, model_type="new", num_experts=4)
    with pytest.raises(LayoutError, match=r"seems to belong to routed experts.*Use ep=1"):
        plan_shard(checkpoint, EP, 0)
    assert plan_shard(checkpoint, Layout(), 0).tensors.keys() == shapes.keys()


def test_ep_takes_the_projections_around_latent_experts(tmp_path):
    shapes = experts(f"{LAYER}.mlp.experts") | {f"{LAYER}.mlp.routed_expert_down_proj.weight": (64, 128)}
    assert plan_shard(made(tmp_path, shapes, model_type="new"), EP, 1).replicated == (list(shapes)[-1],)


def test_ep_leaves_a_dense_model_and_a_towers_experts_alone(tmp_path):
    shapes = DENSE | experts("vision_tower.layers.0.mlp.experts")
    assert plan_shard(made(tmp_path, shapes), EP, 1).tensors.keys() == shapes.keys()


@pytest.mark.parametrize(
    ("family", "name", "shape"),
    [
        ("minimax_m2", f"{LAYER}.block_sparse_moe.gate.weight", (4, 128)),
        ("nemotron_h", "backbone.layers.1.mixer.gate.weight", (4, 128)),
        ("step3p5", f"{LAYER}.moe.router_bias", (4,)),
        ("deepseek_v4", "layers.1.attn.attn_sink", (4,)),
        ("deepseek_v4", "layers.1.hc_attn_fn", (8, 256)),
        ("new", f"{LAYER}.mlp.router.classifier.weight", (4, 128)),
    ],
)
def test_float32_stays_on_load_and_on_export(family, name, shape, tmp_path):
    shapes, base = {name: shape, "model.norm.weight": (128,)}, {"model_type": family, "dtype": "bfloat16"}
    checkpoint = made(tmp_path / "in", shapes, [name], base)
    export_checkpoint(checkpoint, tmp_path / "out", "bf16")
    stored = dict(checkpoint.stream())[name]
    for kept in (
        load_shard(checkpoint, Layout()).tensors[name],
        dict(open_checkpoint(tmp_path / "out").stream())[name],
    ):
        torch.testing.assert_close(kept, stored, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["qwen3_moe", "new"])
def test_a_router_is_converted_if_everything_is_float32(family, tmp_path):
    shapes = DENSE | {f"{LAYER}.mlp.gate.weight": (4, 128)}
    shard = load_shard(made(tmp_path, shapes, shapes, model_type=family), Layout())
    assert {each.dtype for each in shard.tensors.values()} == {torch.bfloat16}


SLIDING_LAST = {"layer_types": ["full_attention", "sliding_attention"]}
GEMMA4 = {"model_type": "gemma4_text", "layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 64}


@pytest.mark.parametrize(
    ("sizes", "config"),
    [
        ((2, 1, 32), {"per_layer_config": {"1": {"num_attention_heads": 2, "num_key_value_heads": 1}}}),
        ((4, 1, 64), {"per_layer_config": {"01": {"num_key_value_heads": 1, "head_dim": 64}}}),
        ((6, 2, 32), {"model_type": "laguna", "num_attention_heads_per_layer": [4, 6]}),
        ((4, 1, 32), {"num_key_value_heads_per_layer": [2, 1]}),
        ((4, 4, 32), {"model_type": "mimo_v2_flash", "swa_num_key_value_heads": 4, "hybrid_layer_pattern": [0, 1]}),
        (
            (6, 1, 32),
            {"model_type": "step3p5", "attention_other_setting": {"num_attention_heads": 6, "num_attention_groups": 1}}
            | SLIDING_LAST,
        ),
        ((4, 1, 64), GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
        ((4, 2, 64), GEMMA4 | {"attention_k_eq_v": False, "num_global_key_value_heads": 1}),
    ],
    ids=str,
)
def test_each_layer_is_cut_by_its_own_heads(sizes, config, tmp_path):
    (heads, kv_heads, size), shapes = sizes, DENSE | attention(*sizes)
    checkpoint = made(
        tmp_path, without(shapes, f"{ATTN}.v_proj") if config.get("attention_k_eq_v") else shapes, **config
    )
    regions = plan_shard(checkpoint, TP, 1).regions
    assert regions[f"{ATTN}.q_proj.weight"][0] == (range(heads // 2 * size, heads * size),)
    assert regions[f"{ATTN}.k_proj.weight"][0] == (range(kv_heads // 2 * size, kv_heads * size),)
    assert regions["model.layers.0.self_attn.k_proj.weight"][0] == (range(32, 64),)


def test_fewer_heads_than_the_config_says_are_not_cut_in_half(tmp_path):
    with pytest.raises(LayoutError, match=r"layers\.1\.self_attn .* is not made of 4 query heads and 2 KV heads"):
        plan_shard(made(tmp_path, DENSE | attention(2, 1)), TP, 0)


def test_an_mtp_layer_is_cut_like_the_layers_that_it_resembles(tmp_path):
    shapes = DENSE | attention(4, 4) | attention(4, 4, prefix="model.mtp.layers.0.self_attn")
    checkpoint = made(tmp_path, shapes, model_type="mimo_v2_flash", **SLIDING_LAST)
    assert plan_shard(checkpoint, Layout(tp=4), 3).regions["model.mtp.layers.0.self_attn.k_proj.weight"][0] == (
        range(96, 128),
    )


@pytest.mark.parametrize(
    ("prefix", "config"),
    [
        ("thinker.", {"thinker_config": {"text_config": CONFIG}}),
        ("language_model.", {"llm_config": CONFIG}),
        ("language_model.", {"language_config": CONFIG}),
    ],
)
def test_sizes_are_found_in_nested_configs(prefix, config, tmp_path):
    checkpoint = made(tmp_path, {prefix + name: each for name, each in DENSE.items()}, base=config, model_type="omni")
    assert_halved(checkpoint, TP, f"{prefix}{ATTN}.k_proj.weight")


@pytest.mark.parametrize("family", ["qwen3_moe", "new"])
def test_experts_of_half_the_configs_width_are_refused(family, tmp_path):
    shapes, config = experts(f"{LAYER}.mlp.experts"), {"model_type": family, "moe_intermediate_size": 96}
    with pytest.raises(CheckpointError, match=r"is 48 wide, but the config makes it 96\..*one rank's slice"):
        made(tmp_path, shapes, **config)
    for stated in ({"per_layer_config": {"1": {"moe_intermediate_size": 48}}}, {"moe_intermediate_size": [96, 48]}):
        assert len(made(tmp_path, shapes, **config | stated).weights) == len(shapes)


@pytest.mark.parametrize(
    ("shapes", "family"),
    [
        (DENSE | mlp(f"{LAYER}.mlp", 48), "llama"),
        (STACKED["new"], "olmoe"),
        (experts(f"{LAYER}.mlp.experts"), "mixtral"),
    ],
)
def test_other_mlps_of_half_the_configs_width_are_refused(shapes, family, tmp_path):
    with pytest.raises(CheckpointError, match="one rank's slice"):
        made(tmp_path, shapes, model_type=family)


def test_experts_in_a_latent_space_are_not_taken_for_slices(tmp_path):
    shapes = {
        name: tuple(32 if x == 128 else x for x in each) for name, each in experts(f"{LAYER}.mixer.experts").items()
    }
    checkpoint = made(tmp_path, shapes, model_type="nemotron_h", moe_intermediate_size=48, moe_latent_size=32)
    assert plan_shard(checkpoint, TP, 0).tensors[f"{LAYER}.mixer.experts.0.down_proj.weight"].shape == (32, 24)


def test_mistrals_own_names_and_sizes(tmp_path):
    config = {"dim": 128, "n_layers": 1, "n_heads": 4, "n_kv_heads": 2, "hidden_dim": 96, "vocab_size": 16}
    config["moe"] = {"num_experts": 4, "expert_hidden_dim": 48}
    rows = {"tok_embeddings": 16, "output": 16, "layers.0.attention.wq": 128, "layers.0.attention.wk": 64}
    shapes = {f"{name}.weight": (each, 128) for name, each in (rows | {"layers.0.gate": 4}).items()}
    shapes |= experts("layers.0.experts", names=("w1", "w3", "w2")) | {"layers.0.attention.wo.weight": (128, 128)}
    assert is_mistral_native(config)
    assert not is_mistral_native(config | {"model_type": "distilbert"})
    checkpoint, layout = made(tmp_path, shapes, base=config), Layout(tp=2, ep=2)
    for name in rows:
        assert_halved(checkpoint, layout, f"{name}.weight")
    assert_halved(checkpoint, layout, "layers.0.attention.wo.weight", 1)
    plan = plan_shard(checkpoint, layout, 1)
    assert (plan.experts, plan.replicated) == ({"layers.0.experts": (2, 3)}, ())


def test_mimos_fused_qkv_is_cut_only_between_its_chunks(tmp_path):
    """The sliding layer has 4 KV heads, but the model's 2 chunks."""
    shapes = {f"{ATTN}.qkv_proj.weight": (384, 128), f"{ATTN}.o_proj.weight": (128, 128)}
    checkpoint = made(tmp_path, shapes, model_type="mimo_v2", swa_num_key_value_heads=4, hybrid_layer_pattern=[0, 1])
    assert set(plan_shard(checkpoint, TP, 0).replicated) == shapes.keys()
    assert_halved(checkpoint, ALL, f"{ATTN}.qkv_proj.weight")
    with pytest.raises(LayoutError, match=r"tp=4 does not suit .* 2 chunks of qkv_proj"):
        plan_shard(checkpoint, Layout(tp=4, cut_all=True), 0)


QKV = f"{ATTN}.qkv_proj.weight"
FUSED = without(without(without(DENSE, f"{ATTN}.q_"), f"{ATTN}.k_"), f"{ATTN}.v_") | {QKV: (256, 128)}


def test_a_fused_qkv_is_whole_without_cut_all_and_the_plan_says_so(tmp_path):
    checkpoint = made(tmp_path, FUSED, model_type="phi3")
    with pytest.warns(UserWarning, match=r"\d\d% of this rank's bytes .* Layout\(cut_all=True\)"):
        assert set(plan_shard(checkpoint, TP, 1).replicated) == {QKV, f"{ATTN}.o_proj.weight"}
    with warnings.catch_warnings(action="error"):
        plan = plan_shard(checkpoint, ALL, 1)
        plan_shard(checkpoint, Layout(pp=2), 1)
        # The order within an unknown family's fused QKV is not guessed, so cut_all would not help.
        unknown = made(tmp_path / "unknown", FUSED, model_type="new")
        assert plan_shard(unknown, TP, 1).replicated == plan_shard(unknown, ALL, 1).replicated != ()
    assert (plan.regions[QKV][0], plan.replicated) == ((range(64, 128), range(160, 192), range(224, 256)), ())


@pytest.mark.parametrize(
    ("family", "module", "rows"),
    [
        ("phi3", "model.layers.1.self_attn.qkv_proj", [(96, 128), (160, 192), (224, 256)]),
        ("internlm2", "model.layers.1.attention.wqkv", [(160, 256)]),
    ],
)
def test_a_fused_qkv_stays_packed_and_is_saved(family, module, rows, tmp_path):
    parts, settings, values = random_packed(torch.Generator().manual_seed(0), (256, 128), 4, "group", 32, False)
    config = CONFIG | {"model_type": family, "quantization_config": packed_config(**settings)}
    source, layout = write(tmp_path / "in", named(module, parts), **config), Layout(tp=4, cut_all=True)
    options = {"packed": True, "dtype": torch.float32, "allow": "incomplete_model"}
    save_snapshot((load_shard(source, layout, rank=rank, **options) for rank in range(4)), tmp_path / "saved")
    for each in (source, tmp_path / "saved"):
        shard = load_shard(each, layout, rank=3, **options)
        assert torch.equal(shard.decode(f"{module}.weight"), torch.cat([values[slice(*run)] for run in rows]))
        words = torch.cat([parts["weight_packed"][slice(*run)] for run in rows])
        assert torch.equal(shard.tensors[f"{module}.weight_packed"], words)
    with pytest.raises(LayoutError, match=r"saved for Layout\(tp=4, cut_all=True\), not Layout\(tp=4\)"):
        load_shard(tmp_path / "saved", Layout(tp=4), rank=3, **options)


def test_a_per_layer_embedding_is_cut_by_vocabulary_on_every_stage(tmp_path):
    name = "model.embed_tokens_per_layer.weight"
    checkpoint = made(tmp_path, DENSE | {name: (16, 24)}, model_type="gemma4_text")
    assert plan_shard(checkpoint, TP, 0).replicated == (name,)
    for rank in range(4):
        shard = load_shard(checkpoint, Layout(tp=2, pp=2, cut_all=True), rank=rank)
        assert torch.equal(shard.tensors[name], read_all(checkpoint)[name].chunk(2)[rank % 2])


def test_align_applies_to_the_channels_of_a_conv1d(tmp_path):
    shapes = {"h.0.mlp.c_fc.weight": (128, 96), "h.0.mlp.c_fc.bias": (96,), "h.0.mlp.c_proj.weight": (96, 128)}
    plan = plan_shard(made(tmp_path, shapes, model_type="gpt2"), Layout(tp=2, align=32, cut_all=True), 1)
    assert [plan.tensors[name].shape for name in shapes] == [(128, 32), (32,), (32, 128)]


@pytest.mark.parametrize(
    "config", [{"model_type": "gpt_oss"}, {"model_type": None, "experts_per_token": 2, "swiglu_limit": 7}]
)
def test_gpt_oss_under_its_original_names_is_cut_and_is_whole(config, tmp_path):
    layer = {
        "attn.qkv.weight": (256, 128),
        "attn.out.weight": (128, 128),
        "attn.sinks": (4,),
        "attn.norm.scale": (128,),
    }
    layer |= stacks("mlp", "mlp1_weight", "mlp2_weight") | {"mlp.mlp1_bias": (4, 96), "mlp.gate.weight": (4, 128)}
    shapes = named("block.0", layer) | {
        "embedding.weight": (16, 128),
        "unembedding.weight": (16, 128),
        "norm.scale": (128,),
    }
    checkpoint = made(tmp_path / "in", shapes, num_hidden_layers=1, intermediate_size=48, **config)
    for name, axis in (("block.0.mlp.mlp1_bias", 1), ("block.0.attn.sinks", 0), ("unembedding.weight", 0)):
        assert_halved(checkpoint, ALL, name, axis)
    export_checkpoint(checkpoint, tmp_path / "out", "bf16")
    assert open_checkpoint(tmp_path / "out").weights.keys() == shapes.keys()
