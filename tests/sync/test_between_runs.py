"""What may happen between two runs of a sync: tensors move, and other threads call it."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from shardload import Layout, LayoutError, WeightSync, from_pretrained, from_tensors, load_shard, open_checkpoint
from tests.support.checking import assert_same_weights
from tests.support.gpu_syncing import assert_like, assert_model_like, new_model, on_device, release_of
from tests.support.ranks import on_ranks
from tests.support.syncing import exported, train

BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


def move(model):
    """Give every parameter and buffer new memory, as offloading does. Return weak references to the old."""
    old = [weakref.ref(tensor.untyped_storage()) for tensor in (*model.parameters(), *model.buffers())]
    model._apply(torch.clone)
    return old


def with_a_buffer():
    model = new_model("glm4_moe")
    assert BIAS in dict(model.named_buffers())
    return model


@pytest.mark.parametrize(
    "source_of", [lambda model: model, lambda model: from_tensors(model.state_dict(), model.config)]
)
@pytest.mark.parametrize("packed", [False, True])
def test_models_that_move_are_followed_and_their_old_memory_is_free(source_of, packed, tmp_path):
    trainer = with_a_buffer()
    server = from_pretrained(release_of(trainer, tmp_path / "old", "w4a16"), packed=packed, device="cpu")
    sync = WeightSync(server, source_of(trainer))
    for step in range(2):
        assert not any(storage() is not None for storage in move(trainer) + move(server))
        train(trainer.state_dict(), step)
        sync.run()
    new = exported(trainer.state_dict(), trainer.config, tmp_path / "new", tmp_path / "old" if packed else "bf16")
    assert_model_like(server, new, packed)


@pytest.mark.parametrize("kept", ["the state dict", "one with the parameters themselves", "a plain dict", "a tensor"])
def test_a_state_dict_that_stays_behind_is_refused(kept):
    trainer = with_a_buffer()
    state = trainer.state_dict(keep_vars="parameters" in kept)
    state, into = dict(state) if kept == "a plain dict" else state, on_device(state, "cpu")
    sync, before = WeightSync(into, from_tensors(state, trainer.config)), on_device(into, "cpu")
    if kept == "a tensor":
        state = {BIAS: state[BIAS]}
    move(trainer)
    train(trainer.state_dict(), 0)
    with pytest.raises(LayoutError, match=r"moved apart.* state.update\(model.state_dict\(\)\).* wrote nothing"):
        sync.run()
    assert_same_weights(into, before)
    state.update(trainer.state_dict())
    sync.run()
    assert_same_weights(into, trainer.state_dict())


def test_a_checkpoint_of_parameters_keeps_no_memory_that_they_have_left():
    trainer = new_model()
    source, into = (
        from_tensors(dict(trainer.named_parameters()), trainer.config),
        on_device(trainer.state_dict(), "cpu"),
    )
    sync = WeightSync(into, source)
    assert not any(storage() is not None for storage in move(trainer))
    train(trainer.state_dict(), 0)
    sync.run()
    assert_same_weights(into, trainer.state_dict())
    assert_same_weights({name: source.read(name) for name in into}, into)


def test_parameters_that_were_replaced_are_followed():
    trainer, other = new_model(), new_model()
    into = on_device(trainer.state_dict(), "cpu")
    sync = WeightSync(into, from_tensors(trainer.state_dict(), trainer.config))
    train(other.state_dict(), 0)
    trainer.load_state_dict(other.state_dict(), assign=True)
    sync.run()
    assert_same_weights(into, other.state_dict())


def test_views_of_one_buffer_may_part_and_freed_storage_may_come_back():
    trainer, server = new_model(), new_model()
    for model in (trainer, server):
        torch.nn.utils.vector_to_parameters(
            torch.nn.utils.parameters_to_vector(model.parameters()).detach(), model.parameters()
        )
    sync = WeightSync(server, trainer)
    move(server)
    move(trainer)
    storage = trainer.lm_head.weight.untyped_storage()
    nbytes, values = storage.nbytes(), on_device(trainer.state_dict(), "cpu")
    storage.resize_(0)
    with pytest.raises(LayoutError, match=r"has no memory.* wrote nothing"):
        sync.run()
    storage.resize_(nbytes)
    train(values, 0)
    trainer.load_state_dict(values)
    sync.run()
    assert_same_weights(server.state_dict(), values)


@pytest.mark.parametrize(("tied", "message"), [(True, "no longer shares its memory"), (False, "now shares memory")])
def test_a_destination_whose_ties_have_changed_is_refused(tied, message):
    trainer, server = (new_model(tie_word_embeddings=tied) for _ in range(2))
    sync, embedding = WeightSync(server, trainer), server.model.embed_tokens.weight
    server.lm_head.weight = torch.nn.Parameter(embedding.clone()) if tied else embedding
    with pytest.raises(LayoutError, match=f"{message}.* wrote nothing"):
        sync.run()


def test_packed_tensors_in_a_source_are_followed(tmp_path):
    model = new_model()
    old = open_checkpoint(release_of(model, tmp_path / "old", "w4a16"))
    train(model.state_dict(), 0)
    state, shard = dict(old.stream()), load_shard(old, Layout(), rank=0, packed=True)
    sync = WeightSync(shard, from_tensors(state, old.config))
    sync.run()
    state.update(open_checkpoint(release_of(model, tmp_path / "new", "w4a16")).stream())
    sync.run()
    assert_like(shard, tmp_path / "new")


def from_two_threads(rank):
    """On rank 0 the calls overlap, and on rank 1 they do not."""
    model, is_inside, has_called = new_model(), threading.Event(), threading.Event()
    sync = WeightSync(*((model, {}) if rank else (None, model)), group=dist.group.WORLD)
    train(model.state_dict(), rank)

    def second():
        assert is_inside.wait(60)
        has_called.set()
        return sync.run()

    def progress(*_):
        is_inside.set()
        assert has_called.wait(60)
        with pytest.raises(LayoutError, match="running already"):
            sync.run()

    if rank:
        sync.run()
        sync.run()
    else:
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(second)
            sync.run(progress=progress)
            waiting.result()
    sync.run()
    return on_device(model.state_dict(), "cpu")


def test_a_second_thread_waits_for_its_turn():
    assert_same_weights(*on_ranks(2, from_two_threads))
