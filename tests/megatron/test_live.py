"""Stand-ins for a live trainer's ranks, as a source and as a destination. tests/engines/megatron has the real thing."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist

from shardload import (
    CheckpointError,
    Layout,
    LayoutError,
    Servers,
    WeightPublisher,
    WeightSync,
    export_checkpoint,
    from_tensors,
    load_into,
    load_shard,
    open_checkpoint,
)
from tests.megatron.samples import (
    SAMPLE,
    SAMPLES,
    chunks_of,
    config_of,
    expected_of,
    parameters_of,
    state_dicts_of,
    twin_with,
)
from tests.support.checking import assert_same_weights, decoded, on_cpu, read_all, stored_tensors
from tests.support.clusters import GLOO_AND_NCCL, Cluster, several_hosts
from tests.support.ranks import caught, on_ranks
from tests.support.served_state import ServedState, serving

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:torch.distributed is disabled")
LAYOUT, PACKED = Layout(tp=2, ep=2), {"packed": True, "regrid": True}


def step(tensor):
    """A change that depends on no layout, and that a mix-up of rows would not survive."""
    return tensor * 1.5 + tensor.square()


@torch.no_grad()
def train(chunks):
    for parameter in parameters_of(chunks).values():
        parameter.copy_(step(parameter))


def prepared(sample, root):
    """An int4 release of the twin, and what the twin exports like that after a step."""
    export_checkpoint(sample / "hf", root / "release", "w4a16")
    export_checkpoint(twin_with(sample, step, root / "twin"), root / "stepped", root / "release")
    return root


def move(chunks, device):
    """Give every parameter new memory, and return whether all of the old is free."""
    old = [weakref.ref(parameter.untyped_storage()) for parameter in parameters_of(chunks).values()]
    for parameter in parameters_of(chunks).values():
        parameter.data = parameter.data.to(device, copy=True)
    gc.collect()
    return all(storage() is None for storage in old)


def export_sync_and_publish(rank, sample, root, device, as_state_dicts):
    group, chunks = dist.group.WORLD, [chunk.to(device) for chunk in chunks_of(sample, rank)]
    chunks[0].register_buffer("cache", torch.zeros(1, device=device))  # it grows, as rotary tables do
    source = from_tensors(state_dicts_of(chunks) if as_state_dicts else chunks, root / "release", group=group)
    assert_same_weights(load_shard(source, Layout(), rank=0, group=group).tensors, expected_of(sample))
    shard = load_shard(root / "release", LAYOUT, rank=rank % 2, device=device, **PACKED)
    sync = WeightSync(shard, source, group=group)
    publisher = WeightPublisher(source, root / "store", root / "release", group=group)
    publisher.publish()
    chunks[0].cache = torch.zeros(2, device=device)
    assert move(chunks, device)
    train(chunks)
    sync.run()
    assert_same_weights(on_cpu(shard.tensors), load_shard(root / "stepped", LAYOUT, rank=rank % 2, **PACKED).tensors)
    publisher.publish()
    export_checkpoint(source, root / "out", root / "release", group=group)
    return True


def assert_stepped(root):
    assert_same_weights(stored_tensors(root / "out"), stored_tensors(root / "stepped"))
    assert_same_weights(dict(open_checkpoint(root / "store").stream()), stored_tensors(root / "stepped"))


@pytest.mark.parametrize(("name", "as_state_dicts"), [*((name, False) for name in SAMPLES), ("qwen3_moe", True)])
def test_a_live_sample_is_its_twin_after_it_has_moved_and_trained(name, as_state_dicts, tmp_path):
    on_ranks(4, export_sync_and_publish, SAMPLES[name], prepared(SAMPLES[name], tmp_path), "cpu", as_state_dicts)
    assert_stepped(tmp_path)


def fill_and_send(rank, root):
    chunks = [chunk.to("cuda") for chunk in chunks_of(SAMPLE, rank)]
    expected = {name: tensor.detach().to("cpu", copy=True) for name, tensor in parameters_of(chunks).items()}
    train(chunks)
    load_into(chunks, SAMPLE / "hf", group=dist.group.WORLD)
    assert_filled(chunks, expected)
    return export_sync_and_publish(rank, SAMPLE, root, "cuda", False)


@pytest.mark.slow
def test_on_gpus_of_two_hosts(tmp_path):
    with several_hosts() as hosts:
        Cluster([0, 0, 1, 1], hosts, gpus=2, backend=GLOO_AND_NCCL).run(fill_and_send, prepared(SAMPLE, tmp_path))
    assert_stepped(tmp_path)


def update_a_server(rank, url):
    chunks, group = chunks_of(SAMPLE, rank), dist.group.WORLD
    with Servers(from_tensors(chunks, config_of(SAMPLE), group=group), url, timeout=120) as servers:
        servers.update()
        assert move(chunks, "cpu")
        train(chunks)
        return servers.update().version


def test_servers_take_it():
    state = ServedState(expected_of(SAMPLE), config_of(SAMPLE))
    with serving(state) as url:
        on_ranks(4, update_a_server, url)
    assert_same_weights(state, {name: step(tensor) for name, tensor in expected_of(SAMPLE).items()})


def assert_filled(chunks, expected, vocabulary=None):
    """The padding of the vocabulary is zeros, whatever the folder has there."""
    vocabulary = vocabulary or config_of(SAMPLE)["vocab_size"]
    for number, chunk in enumerate(chunks):
        for name, entry in chunk.module.module.sharded_state_dict().items():
            if entry.key in ("embedding.word_embeddings.weight", "output_layer.weight"):
                expected[f"{number}.module.module.{name}"][max(0, vocabulary - entry.global_offset[0]) :] = 0
    assert_same_weights({name: tensor.detach().cpu() for name, tensor in parameters_of(chunks).items()}, expected)


@pytest.mark.parametrize("name", SAMPLES)
def test_each_rank_is_filled_without_a_group_and_reads_its_share(name):
    sample = SAMPLES[name]
    for rank in range(4):
        chunks = chunks_of(sample, rank)
        expected = {key: tensor.detach().clone() for key, tensor in parameters_of(chunks).items()}
        for destination, source in ((chunks, sample / "hf"), (state_dicts_of(chunks), sample / "hf")):
            train(chunks)
            report = load_into(destination, source)
            assert_filled(chunks, expected, config_of(sample)["vocab_size"])
        assert report.bytes_read < 0.6 * sum(tensor.nbytes for tensor in expected_of(sample).values())
        assert not report.unexpected


def fill_and_give_back(rank, release):
    chunks, group = [chunk.float() for chunk in chunks_of(SAMPLE, rank)], dist.group.WORLD
    for chunk in chunks:
        chunk.module.module.config.layernorm_zero_centered_gamma = True
    load_into(chunks, release, group=group)
    norms = [tensor for name, tensor in parameters_of(chunks).items() if "norm" in name]
    assert abs(torch.cat(norms).detach().mean()) < 0.2
    source = from_tensors(state_dicts_of(chunks), release, group=group)
    return load_shard(source, Layout(), rank=0, group=group, dtype=torch.float32).tensors


def test_a_zero_centred_model_is_filled_from_int4_and_gives_it_back(tmp_path):
    export_checkpoint(SAMPLE / "hf", tmp_path / "release", "w4a16")
    assert_same_weights(on_ranks(4, fill_and_give_back, tmp_path / "release")[0], decoded(tmp_path / "release"))


def test_a_source_of_another_model_writes_nothing(moe):
    chunks = chunks_of(SAMPLE, 0)
    before = {name: tensor.detach().clone() for name, tensor in parameters_of(chunks).items()}
    tensors = read_all(open_checkpoint(SAMPLE / "hf"))
    del tensors["model.layers.0.self_attn.k_norm.weight"]
    for source in (moe, from_tensors(tensors, config_of(SAMPLE))):
        with pytest.raises(CheckpointError, match=r"the config|nothing for 1 of the names"):
            load_into(chunks, source)
    assert_same_weights(parameters_of(chunks), before)


@pytest.mark.parametrize("setting", ["rotary_interleaved", "moe_mlp_glu_interleave_size", "attention_output_gate"])
def test_a_trap_is_refused_by_name_even_behind_a_state_dict(setting):
    chunks = chunks_of(SAMPLE, 0)
    for chunk in chunks:
        setattr(chunk.module.module.config, setting, 32)
    for state in (chunks, state_dicts_of(chunks)):
        with pytest.raises(CheckpointError, match=f"has {setting}=32"):
            from_tensors(state, config_of(SAMPLE))
        with pytest.raises(CheckpointError, match=f"has {setting}=32"):
            load_into(state, SAMPLE / "hf")


def test_what_is_no_plain_view_or_not_gathered_is_refused():
    def edited(**changes):
        state = state_dicts_of(chunks_of(SAMPLE, 0))
        factory = next(entry for entry in state["model0"].values() if hasattr(entry, "build"))
        piece = factory.build()[0]
        for key, change in changes.items():
            setattr(piece, key, change(piece.data))
        return state

    for state, message in (
        (edited(data=torch.clone), "as a copy"),
        (edited(data=lambda data: data.to(torch.float8_e4m3fn)), "fp8_param"),
        (edited(flattened_range=lambda data: slice(0, 1)), "flattened_range"),
    ):
        with pytest.raises(LayoutError, match=message):
            load_into(state, SAMPLE / "hf")
    chunks = chunks_of(SAMPLE, 0)
    chunks[0].remove_forward_pre_hook_handles = {"a module": "its hook"}
    for state in (chunks, [chunk.module.module for chunk in chunks], state_dicts_of(chunks)):
        with pytest.raises(LayoutError, match="disable_forward_pre_hook"):
            from_tensors(state, config_of(SAMPLE))


def fill_once_frozen(rank):
    chunks = chunks_of(SAMPLE, rank)
    gc.freeze()
    assert load_into(chunks, SAMPLE / "hf").loaded
    return str(caught(load_into, state_dicts_of(chunks), SAMPLE / "hf"))


def test_a_state_dict_whose_settings_cannot_be_found_is_refused():
    assert "Pass the model itself" in on_ranks(1, fill_once_frozen)[0]


def test_a_model_in_the_wrong_place_is_told_the_right_one(tmp_path):
    chunk, *_ = chunks = chunks_of(SAMPLE, 0)
    plain = {name.replace("/", "."): tensor for name, tensor in chunk.module.module.state_dict().items()}
    for call, message in (
        (lambda: export_checkpoint(chunk.module.module, tmp_path / "out", "bf16"), "from_tensors"),
        (lambda: export_checkpoint(chunks, tmp_path / "out", "bf16"), "from_tensors"),
        (lambda: WeightSync({}, chunks), "from_tensors"),
        (lambda: from_tensors(plain, config_of(SAMPLE)), "local numbers"),
        (lambda: WeightSync(chunks, SAMPLE / "hf"), "load_into"),
    ):
        with pytest.raises((CheckpointError, LayoutError), match=message):
            call()
