"""WeightSync's sources and destinations, its traffic, and what it refuses."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from shardload import (
    CheckpointError,
    Layout,
    LayoutError,
    RankError,
    Target,
    WeightSync,
    from_pretrained,
    from_tensors,
    load_shard,
    open_checkpoint,
    save_snapshot,
)
from tests.support.checking import assert_same_weights, own_threads, read_all, same_bits, stored_tensors
from tests.support.making import REFERENCES
from tests.support.models import TOKENS, tiny_model
from tests.support.ranks import caught, on_ranks
from tests.support.syncing import SIZES, addresses, assert_as_loaded, exported, train, trainer

PACKED = {"rank": 0, "packed": True}
Q, DOWN = "model.layers.0.self_attn.q_proj.weight", "model.layers.0.mlp.experts.down_proj"
WIDE = {"hidden_size": 256, "moe_intermediate_size": 256, "head_dim": 64}


def int4(state, config, folder):
    return exported(state, config, folder, "w4a16", group_size=32)


def like_old(state, config, root):
    return exported(state, config, root / "new", root / "old")


@pytest.fixture
def pair(tmp_path):
    """A trainer's state and config, and a packed shard of its export."""
    state, config = trainer()
    return state, config, load_shard(int4(state, config, tmp_path / "old"), Layout(), **PACKED)


def cloned(tensors):
    return {name: tensor.clone() for name, tensor in tensors.items()}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "granitemoe", "llama4_text", "deepseek_v3"])
def test_a_pretrained_model(family, packed, tmp_path):
    state, config = trainer(
        family, **{"q_lora_rank": 32, "kv_lora_rank": 32, "v_head_dim": 8} if "seek" in family else {}
    )
    model = copy.deepcopy(from_pretrained(int4(state, config, tmp_path / "old"), packed=packed, device="cpu"))
    model(TOKENS)
    sync, before = WeightSync(model, from_tensors(state, config)), addresses(dict(model.named_buffers()))
    for step in range(2):
        train(state, step)
        sync.run()
    new = like_old(state, config, tmp_path) if packed else exported(state, config, tmp_path / "new", "bf16")
    expected = from_pretrained(new, packed=packed, device="cpu")
    assert_same_weights(model.state_dict(), expected.state_dict())
    assert same_bits(model(TOKENS).logits, expected(TOKENS).logits)
    assert addresses(dict(model.named_buffers())) == before


def test_a_state_dict_and_targets():
    state, config = trainer(dtype=torch.float32)
    source, into = (
        from_tensors(state, config),
        {name: torch.empty_like(tensor).bfloat16() for name, tensor in state.items()},
    )
    fused = torch.zeros(64, 48, dtype=torch.float16)
    targets = (Target(Q, (slice(half, 48, 2),), fused[:, 24 * half :][:, :24].T) for half in range(2))
    syncs = WeightSync(into, source), WeightSync(targets, source, strict=False)
    train(state, 0)
    whole, partial = (sync.run() for sync in syncs)
    assert_same_weights(into, {name: tensor.bfloat16() for name, tensor in state.items()})
    assert same_bits(fused, torch.cat([state[Q][0:48:2], state[Q][1:48:2]]).T.half())
    assert (set(whole.loaded), partial.loaded, len(partial.unexpected)) == (set(state), (Q,), len(state) - 1)


def test_packed_targets_take_a_packed_source(pair, tmp_path):
    shard, name = pair[2], Q.removesuffix("weight")
    parts = {part: torch.zeros_like(shard.tensors[name + part][:32]) for part in ("weight_packed", "weight_scale")}
    WeightSync([Target(Q, (slice(32),), parts)], tmp_path / "old", strict=False).run()
    assert_same_weights(parts, {part: shard.tensors[name + part][:32] for part in parts})


@pytest.mark.parametrize(
    "options", [{"packed": True}, {"packed": True, "stack_experts": True}, {"stack_experts": True}]
)
def test_a_shard_from_a_snapshot_or_a_pickle(options, pair, tmp_path):
    (state, config, _), layout = pair, Layout(ep=2)
    shards = [load_shard(tmp_path / "old", layout, rank=rank, **options) for rank in range(2)]
    save_snapshot(shards, tmp_path / "snapshot")
    train(state, 0)
    new = (
        like_old(state, config, tmp_path) if "packed" in options else exported(state, config, tmp_path / "new", "bf16")
    )
    for shard in (load_shard(tmp_path / "snapshot", layout, rank=1, **options), pickle.loads(pickle.dumps(shards[1]))):
        WeightSync(shard, from_tensors(state, config)).run()
        assert_as_loaded(shard, new, layout, rank=1, **options)


@pytest.mark.parametrize("select", ["*.experts.*", [DOWN], lambda name: "layers.1" in name])
def test_weights_that_are_not_selected_are_not_touched(select, pair, tmp_path):
    state, config, shard = pair
    old, sync = cloned(state), WeightSync(shard, from_tensors(state, config), select=select)
    train(state, 0)
    report = sync.run()
    assert 0 < len(report.loaded) == len(state) - len(report.skipped) < len(state)
    expected = like_old(old | {name: state[name] for name in report.loaded}, config, tmp_path)
    assert_as_loaded(shard, expected, Layout(), **PACKED)


def test_a_source_may_lack_what_is_not_selected(pair):
    state, config, shard = pair
    source = from_tensors({name: tensor for name, tensor in state.items() if ".self_attn." in name}, config)
    assert Q in WeightSync(shard, source, select="*.self_attn.*").run().loaded
    with pytest.raises(CheckpointError, match=r"nothing for \d+ of the names"):
        WeightSync(shard, source)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state, config: state.pop(Q), f"nothing for 1 of the names: {Q}"),
        (lambda state, config: state.update(extra=torch.ones(2)), "1 of its weights have no place: extra"),
        (lambda state, config: state.update({Q: state[Q][:32]}), r"\(64, 64\) in the destination's .* \(32, 64\)"),
        (lambda state, config: setattr(config, "num_experts_per_tok", 3), "num_experts_per_tok=3.* has 2"),
        (lambda state, config: config.rope_parameters.update(rope_theta=5.0), "rope_theta=5"),
    ],
)
def test_mismatches_are_refused(change, message, pair):
    state, config, shard = pair
    change(state, config)
    with pytest.raises(CheckpointError, match=message):
        WeightSync(shard, from_tensors(state, config))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"source": {Q: torch.ones(1)}}, "from_tensors"),
        ({"staging_bytes": 0}, "staging_bytes"),
        ({"strict": "no"}, "strict"),
        ({"destination": 3}, "destination is a module"),
        ({"destination": None}, "No rank has a destination"),
    ],
)
def test_bad_arguments(arguments, message, pair):
    with pytest.raises(LayoutError, match=message):
        WeightSync(**{"destination": pair[2], "source": from_tensors(*pair[:2])} | arguments)


def test_a_destination_may_not_overlap_its_source():
    state, config = trainer()
    WeightSync(dict(state), from_tensors(state, config)).run()
    with pytest.raises(LayoutError, match="shares memory"):
        WeightSync(state | {Q: state[Q].T}, from_tensors(state, config))


def test_another_group_order_is_refused(tmp_path):
    folder = REFERENCES["ct-qwen3_moe-w4a16-g32-asym-gidx-old"]
    tensors = dict(open_checkpoint(folder).stream())
    tensors |= {name: tensor.flip(0) for name, tensor in tensors.items() if name.endswith("g_idx")}
    with pytest.raises(LayoutError, match="another group order"):
        WeightSync(load_shard(folder, Layout(), **PACKED), from_tensors(tensors, open_checkpoint(folder).config))


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_value_that_is_not_finite_is_named_and_nothing_is_written(value, pair, tmp_path):
    state, config, shard = pair
    sync, before = WeightSync(shard, from_tensors(state, config)), cloned(shard.tensors)
    train(state, 0)
    state[DOWN][3, 5, 7] = value
    with pytest.raises(CheckpointError, match=f"{DOWN} has a NaN or an infinity.* wrote nothing"):
        sync.run()
    assert_same_weights(shard.tensors, before)
    state[DOWN][3, 5, 7] = 0
    sync.run()
    assert_as_loaded(shard, like_old(state, config, tmp_path), Layout(), **PACKED)


def test_a_value_that_overflows_float16():
    state, config = trainer()
    sync = WeightSync({name: tensor.half() for name, tensor in state.items()}, from_tensors(state, config))
    state[Q][0, 0] = 1e6
    with pytest.raises(CheckpointError, match=f"{Q} has a finite value that overflows float16.*partly written"):
        sync.run()
    with pytest.raises(RankError, match="Build a new one"):
        sync.run()


MOVES = {
    "to another dtype": lambda model, state: model.half(),
    "new data": lambda model, state: setattr(model.lm_head.weight, "data", model.lm_head.weight.data.clone()),
    "freed": lambda model, state: model.lm_head.weight.untyped_storage().resize_(0),
    "another entry": lambda model, state: state.update({Q: state[Q].clone()}),
    "reshaped": lambda model, state: state[Q].resize_(2, 2048),
}


@pytest.mark.parametrize("side", ["source", "destination"])
@pytest.mark.parametrize("move", MOVES)
def test_tensors_that_have_moved_are_refused(side, move):
    models = {role: tiny_model("qwen3_moe", **SIZES) for role in ("source", "destination")}
    states = {role: model.state_dict() for role, model in models.items()}
    sync = WeightSync(states["destination"], from_tensors(states["source"], models["source"].config))
    sync.run()
    MOVES[move](models[side], states[side])
    with pytest.raises(LayoutError, match=f"The {side}'s .* moved.* wrote nothing"):
        sync.run()


def adapted(family="qwen3_moe", **options):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny_model(family, **SIZES).bfloat16(), peft.LoraConfig(r=4, lora_alpha=12, **options))
    model.config.dtype = torch.bfloat16
    train({name: parameter.data for name, parameter in model.named_parameters() if parameter.requires_grad}, 0)
    return model


def merged_export(model, root, export):
    merged = copy.deepcopy(model).merge_and_unload()
    return export(merged.state_dict(), merged.config, root)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"target_modules": ["q_proj", "o_proj", "embed_tokens"], "modules_to_save": ["lm_head"]}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
        ("gpt_oss", {"target_modules": ["v_proj"], "target_parameters": ["experts.down_proj"], "use_rslora": True}),
    ],
)
def test_adapters_are_merged_as_peft_merges_them(family, options, tmp_path):
    model = adapted(family, **options)
    shard = load_shard(merged_export(model, tmp_path / "old", int4), Layout(tp=2, align="group"), **PACKED)
    sync = WeightSync(shard, model)
    train({name: parameter.data for name, parameter in model.named_parameters() if parameter.requires_grad}, 1)
    sync.run()
    assert_as_loaded(shard, merged_export(model, tmp_path, like_old), Layout(tp=2, align="group"), **PACKED)


def test_adapters_are_never_dropped(pair, tmp_path):
    model = adapted(target_modules=["q_proj"])
    with pytest.raises(CheckpointError, match="Pass the peft model itself"):
        WeightSync(pair[2], from_tensors(model.state_dict(), model.config))
    with pytest.raises(LayoutError, match="DoRA"):
        WeightSync(pair[2], adapted(target_modules=["q_proj"], use_dora=True))


def scale_trainable(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.mul_(1.5)


def from_fsdp(rank, root, has_adapters):
    """Ranks 0 and 1 train, and know nothing of the servers until the sync."""
    mesh, trainers, layout = DeviceMesh("cpu", [0, 1]), dist.new_group([0, 1]), Layout(tp=2, ep=2)
    model = adapted(target_modules=["q_proj", "o_proj"]) if has_adapters else tiny_model("qwen3_moe", **SIZES)
    model.config.dtype, shard, source = torch.bfloat16, None, {}
    whole, folder = copy.deepcopy(model), root / str(rank)

    def export(how, where):
        return merged_export(whole, where, how) if has_adapters else how(whole.state_dict(), whole.config, where)

    if rank < 2:
        for module in model.modules():
            if type(module).__name__.endswith("DecoderLayer"):
                fully_shard(module, mesh=mesh)
        fully_shard(model, mesh=mesh)
        source = model if has_adapters else from_tensors(model.state_dict(), model.config, group=trainers)
    else:
        shard = load_shard(export(int4, folder / "old"), layout, rank=rank - 2, packed=True)
    sync = WeightSync(shard, source, group=dist.group.WORLD)
    for _ in range(2):
        if rank < 2:
            model(TOKENS, labels=TOKENS).loss.backward()
            model(TOKENS)  # FSDP now shows gathered copies of the outer parameters
            model.reshard()
            scale_trainable(model)
        scale_trainable(whole)
        sync.run()
        if shard is not None:
            assert_as_loaded(shard, export(like_old, folder), layout, rank=rank - 2, packed=True)
    return True


@pytest.mark.parametrize("has_adapters", [False, True])
def test_from_fsdp2_to_ranks_that_pass_no_source(has_adapters, tmp_path):
    on_ranks(4, from_fsdp, tmp_path, has_adapters)


def into_a_divided_model(rank, root, layout, packed):
    """Each rank is both a replica of the trainer and a part of the server."""
    (state, config), group, unrelated = trainer(), dist.group.WORLD, torch.nn.LazyLinear(2)
    if rank == 0:
        int4(state, config, root / "old")
    dist.barrier()
    model = from_pretrained(root / "old", layout, packed=packed, device="cpu")
    sync = WeightSync(model, from_tensors(state, config, group=group), group=group)
    train(state, 0)
    report = sync.run()
    if rank == 0:
        like_old(state, config, root) if packed else exported(state, config, root / "new", "bf16")
    dist.barrier()
    assert same_bits(
        model(TOKENS).logits, from_pretrained(root / "new", layout, packed=packed, device="cpu")(TOKENS).logits
    )
    return report.bytes_received, unrelated.out_features


@pytest.mark.parametrize(
    ("layout", "packed"), [(Layout(tp=2, ep=2), False), (Layout(pp=2), False), (Layout(tp=2), True)]
)
def test_a_divided_model_takes_what_its_own_rank_holds(layout, packed, tmp_path):
    assert [received for received, _ in on_ranks(2, into_a_divided_model, tmp_path, layout, packed)] == [0, 0]


def traffic(rank, root, senders, axis, form, layout):
    """Return the bytes that this rank holds, sent and received. The first ranks send, and the others receive."""
    (state, config), shard, held = trainer(**WIDE), None, {}
    mesh = DeviceMesh("cpu", list(range(senders)))
    if rank >= senders:
        folder, position = exported(state, config, root / str(rank), form), (rank - senders) % layout.world_size
        shard = load_shard(folder, layout, rank=position, packed=True, regrid=True)
    elif axis is None:
        held = state
    else:
        held = {
            name: distribute_tensor(tensor, mesh, [Shard(axis % tensor.ndim)], src_data_rank=None)
            for name, tensor in state.items()
        }
    source = from_tensors(held, config if held else None, group=dist.group.WORLD)
    report = WeightSync(shard, source, group=dist.group.WORLD, staging_bytes=1 << 20).run()
    assert not own_threads()
    return (
        sum(tensor.nbytes for tensor in shard.tensors.values()) if shard else 0,
        report.bytes_sent,
        report.bytes_received,
    )


@pytest.mark.parametrize(("form", "axis"), [("w4a16", -1), ("fp8_dynamic", -1), ("fp8_block", -2), ("bf16", 0)])
def test_senders_share_only_measures_and_receivers_get_what_they_hold(form, axis, tmp_path):
    held, sent, received = zip(*on_ranks(5, traffic, tmp_path, 3, axis, form, Layout(tp=2)), strict=True)
    assert sum(sent) == sum(received)
    assert all(0.98 * own <= got <= 1.1 * own for own, got in zip(held[3:], received[3:], strict=True))
    scales = sum(tensor.numel() for name, tensor in stored_tensors(tmp_path / "3").items() if "scale" in name)
    weights = open_checkpoint(tmp_path / "3").weights.values()
    rows = sum(weight.shape[0] for weight in weights if weight.encoding.quantized)
    # From each other sender come two integers for a row, and three floats and up to four integers for a scale.
    assert max(received[:3]) <= 2 * (16 * rows + 44 * scales)


def test_replicas_share_the_sending_and_pass_bytes_on(tmp_path):
    held, sent, received = zip(*on_ranks(6, traffic, tmp_path, 2, None, "w4a16", Layout()), strict=True)
    assert sent[:2] == pytest.approx([held[2] / 2] * 2, rel=0.05)
    assert received[2:] == pytest.approx(held[2:], rel=0.01)
    assert max(sent[2:]) <= held[2]


def refusals(rank, root):
    state, config = trainer()
    shard = load_shard(int4(state, config, root / str(rank)), Layout(), **PACKED) if rank else None
    group, keys = dist.group.WORLD, dist.group.WORLD.get_group_store().num_keys
    lacking = {name: tensor for name, tensor in state.items() if name != Q}
    errors = [caught(WeightSync, shard, from_tensors({} if rank else lacking, config, group=group), group=group)]
    sync = WeightSync(shard, from_tensors({} if rank else state, config, group=group), group=group)
    state[Q][0, 0] = torch.nan
    errors.append(caught(sync.run))
    state[Q][0, 0] = 0
    before = keys()
    sync.run()
    assert keys() == before
    return [f"{type(error).__name__}: {error}" for error in errors]


def test_refusals_reach_every_rank_and_the_sync_goes_on(tmp_path):
    for rank, (mismatch, nan) in enumerate(on_ranks(3, refusals, tmp_path)):
        assert f"nothing for 1 of the names on rank {rank or 1}: {Q}" in mismatch
        assert nan.startswith(f"{'RankError: Rank 0 failed' if rank else 'CheckpointError'}: {Q} has a NaN")
        assert nan.endswith("This run wrote nothing.")


def test_a_source_in_another_format_is_requantized_with_a_warning(pair, tmp_path):
    state, config, shard = pair
    source = open_checkpoint(exported(state, config, tmp_path / "fp8", "fp8_block"))
    with pytest.warns(UserWarning, match="requantizing"):
        WeightSync(shard, source).run()
    assert_as_loaded(shard, like_old(read_all(source, dtype=torch.float32), config, tmp_path), Layout(), **PACKED)
