"""A trainer's own head is never lost to a destination, or to a reference, that ties it to the embedding."""

import json

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from shardload import CheckpointError, Layout, WeightSync, export_checkpoint, from_pretrained, from_tensors, load_shard
from tests.support.checking import assert_same_weights, stored_tensors
from tests.support.families import saved
from tests.support.making import write
from tests.support.models import TOKENS, tiny_model
from tests.support.ranks import caught, on_ranks
from tests.support.syncing import SIZES, exported

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
LOST = "ties lm_head.weight to model.embed_tokens.weight"


def tied(family="qwen3_moe"):
    return tiny_model(family, **SIZES, tie_word_embeddings=True)


def with_own_head(model):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    return model


def tensors_of(destination):
    tensors = destination.state_dict() if isinstance(destination, torch.nn.Module) else destination.tensors
    return {name: tensor.clone() for name, tensor in tensors.items()}


DESTINATIONS = {
    "shard": lambda folder: load_shard(folder, Layout(tp=2, align="group"), rank=1),
    "packed shard": lambda folder: load_shard(folder, Layout(), rank=0, packed=True),
    "module": lambda folder: from_pretrained(folder, device="cpu"),
    "packed model": lambda folder: from_pretrained(folder, device="cpu", packed=True),
}


@pytest.mark.parametrize("kind", DESTINATIONS)
def test_a_head_is_refused_from_the_run_at_which_it_differs(kind, tmp_path):
    model = tied()
    destination = DESTINATIONS[kind](exported(model.state_dict(), model.config, tmp_path, "w4a16", group_size=32))
    sync = WeightSync(destination, with_own_head(model))
    assert HEAD in sync.run().skipped
    before = tensors_of(destination)
    model.model.norm.weight.data += 1
    model.lm_head.weight.data[[3, 4]] = model.lm_head.weight.data[[4, 3]]
    with pytest.raises(CheckpointError, match=LOST):
        sync.run()
    with pytest.raises(CheckpointError, match="different values"):
        WeightSync(destination, model, strict=False)
    assert_same_weights(tensors_of(destination), before)
    model.model.embed_tokens.weight.data.copy_(model.lm_head.weight)
    sync.run()
    assert not tensors_of(destination)["model.norm.weight"].equal(before["model.norm.weight"])


@pytest.mark.parametrize("keeps_tie", [False, True])
def test_copies_that_peft_trains(keeps_tie, tmp_path):
    model = tied("qwen2")
    shard = load_shard(release := saved(model, tmp_path / "release"), Layout(), rank=0)
    options = {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": keeps_tie}
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], **options))
    sync = WeightSync(shard, model)
    model(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert isinstance(caught(sync.run), CheckpointError) != keeps_tie

    export_checkpoint(from_tensors(model, model.config), tmp_path / "like", release)
    assert json.loads((tmp_path / "like" / "config.json").read_text())["tie_word_embeddings"] == keeps_tie
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "like")
    torch.testing.assert_close(reloaded(TOKENS).logits, model(TOKENS).logits, atol=1e-4, rtol=1e-4)


def test_a_head_that_is_not_selected_may_differ(tmp_path):
    model = tied()
    shard = load_shard(saved(model, tmp_path), Layout(), rank=0)
    with_own_head(model).model.embed_tokens.weight.data += 1
    WeightSync(shard, model, select="model.*").run()
    assert shard.tensors[EMBEDDING].equal(model.model.embed_tokens.weight)


def test_a_head_in_the_same_buffer_as_the_embedding_is_not_tied_to_it(tmp_path):
    model = tied()
    shard = load_shard(saved(model, tmp_path), Layout(), rank=0)
    state = dict(model.state_dict())
    state[EMBEDDING], state[HEAD] = torch.randn(2, *state[HEAD].shape)
    with pytest.raises(CheckpointError, match=LOST):
        WeightSync(shard, from_tensors(state, model.config))


def test_a_family_whose_embedding_only_transformers_can_tell(tmp_path):
    model = tiny_model("opt", ffn_dim=32)
    sync = WeightSync(load_shard(saved(model, tmp_path), Layout(), rank=0), with_own_head(model))
    sync.run()
    model.lm_head.weight.data += 1
    with pytest.raises(CheckpointError, match=r"ties lm_head\.weight to model\.decoder\.embed_tokens"):
        sync.run()


def test_an_export_has_a_copy_of_the_embedding_only_if_its_reference_has(tmp_path):
    model = tied("qwen2")
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for release in (saved(model, tmp_path / "once"), write(tmp_path / "twice", state, **model.config.to_dict())):
        for source in (model, state):
            export_checkpoint(from_tensors(source, model.config), tmp_path / "like", release, overwrite=True)
            assert_same_weights(stored_tensors(tmp_path / "like"), stored_tensors(release))


def across_stages(rank):
    """Ranks 0 and 1 divide the head by columns. Rank 2 has the rest, and rank 3 serves."""
    mesh, model, state = DeviceMesh("cpu", [0, 1]), tied(), {}
    if rank < 2:
        state = {HEAD: distribute_tensor(model.lm_head.weight.detach().clone(), mesh, [Shard(1)])}
    elif rank == 2:
        state = {name: tensor for name, tensor in model.state_dict().items() if name != HEAD}
    source = from_tensors(state, model.config, group=dist.group.WORLD)
    sync = WeightSync(model if rank == 3 else None, source, group=dist.group.WORLD)
    sync.run()
    if rank == 1:
        state[HEAD].to_local()[5, 7] *= -1
    return str(caught(sync.run))


def test_a_head_is_compared_with_an_embedding_that_other_ranks_hold():
    for message in on_ranks(4, across_stages):
        assert LOST in message
        assert "This run wrote nothing" in message
