"""What a follower reads and writes, and that it takes nothing on trust."""

import copy
import gc
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from shardload import (
    CheckpointError,
    Layout,
    LayoutError,
    RankError,
    WeightFollower,
    WeightPublisher,
    from_pretrained,
    from_tensors,
    load_shard,
)
from tests.support.checking import assert_same_weights, stored_tensors
from tests.support.clusters import needs_simulator, with_gpus
from tests.support.gpu_syncing import on_device
from tests.support.publishing import Run, files_in, nudge, tensors_in
from tests.support.ranks import caught, fault_at, on_ranks
from tests.support.syncing import addresses, assert_as_loaded, exported, trainer

WHOLE = {"rank": 0, "packed": True}
NORM, CODES = "model.norm.weight", "model.layers.0.self_attn.q_proj.weight_packed"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Versions 1 and 4 are whole."""
    run = Run(tmp_path_factory.mktemp("published"), full_every=3)
    run.publish(5)
    return run


@pytest.fixture
def run(published, tmp_path):
    """A copy of its store to damage."""
    run = copy.copy(published)
    run.store = shutil.copytree(published.store, tmp_path / "store")
    return run


def following(run):
    shard = load_shard(run.like, Layout(), **WHOLE)
    return shard, WeightFollower(shard, run.store)


def assert_at(shard, run, version):
    assert_as_loaded(shard, run.exports[version], Layout(), **WHOLE)


def counters(shard):
    return [tensor._version for tensor in shard.tensors.values()]


def test_it_goes_to_any_version_in_place_and_reads_only_what_it_lacks(run):
    shard, follower = following(run)
    places, whole_bytes = addresses(shard.tensors), run.file(1, "*.safetensors").stat().st_size
    assert follower.version is None
    for version, is_near in ((1, False), (2, True), (None, True), (3, False), (4, True)):
        report = follower.update(version)
        assert report.version == follower.version == (version or 5)
        assert (report.bytes_read < whole_bytes / 2) == is_near
        assert_at(shard, run, report.version)
    before = counters(shard)
    assert follower.update(4).bytes_read == 0
    assert (counters(shard), addresses(shard.tensors)) == (before, places)


def test_a_fetch_writes_nothing_and_its_update_reads_nothing(run):
    shard, follower = following(run)
    follower.update(1)
    assert follower.fetch(3).bytes_read > 0
    assert follower.version == 1
    assert_at(shard, run, 1)
    shutil.rmtree(run.store)
    with mock.patch("shardload.versioned.patches.Comparison.writes", side_effect=AssertionError):
        assert follower.update(3).bytes_read == 0
    assert_at(shard, run, 3)


def test_a_rank_reads_about_its_share_of_a_delta(tmp_path):
    run = Run(tmp_path, "bf16", trainer(hidden_size=128, moe_intermediate_size=256))
    run.publish()
    follower = WeightFollower(load_shard(run.like, Layout(tp=2, ep=2), rank=1), run.store)
    follower.update()
    nbytes = run.publish().bytes_written
    assert 0.45 * nbytes < follower.update().bytes_read < 0.6 * nbytes


def test_whatever_else_has_changed_the_destination_is_undone(run):
    shard, follower = following(run)
    follower.update(1)
    shard.tensors[CODES].data[0, 0] ^= 1  # torch does not count this
    follower.update(1)
    assert_at(shard, run, 1)
    shard.tensors[NORM].data.zero_()
    follower.fetch(2)
    shard.tensors[CODES].zero_()
    follower.update(2)
    assert_at(shard, run, 2)
    follower.fetch(3)
    shard.tensors[CODES] = torch.zeros_like(shard.tensors[CODES])  # as after offloading
    follower.update(3)
    assert_at(shard, run, 3)


def flip(path, share):
    contents = bytearray(path.read_bytes())
    contents[int(len(contents) * share)] ^= 4
    path.write_bytes(contents)


DAMAGES = {
    "missing": lambda path: path.unlink(),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-2]),
    "emptied": lambda path: path.write_bytes(b""),
    **{f"flipped at {share}": lambda path, share=share: flip(path, share) for share in (0, 0.003, 0.1, 0.5, 0.97)},
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_named_or_does_no_harm(damage, run):
    refused = set()
    for path in files_in(run.store):
        if path.parent == run.store or "00000004" in str(path) or "00000005" in str(path):
            continue
        contents, (shard, follower) = path.read_bytes(), following(run)
        follower.update(1)
        DAMAGES[damage](path)
        updated, read = caught(follower.update, 3), caught(tensors_in, run.store, 3)
        path.write_bytes(contents)
        if isinstance(updated, Exception):
            assert isinstance(updated, CheckpointError)
            assert str(path) in str(updated)
        assert follower.version == (1 if isinstance(updated, Exception) else 3)
        assert_at(shard, run, follower.version)
        if isinstance(read, Exception):
            assert isinstance(read, CheckpointError)
            assert str(path) in str(read)
            refused.add(path)
        else:
            assert_same_weights(read, stored_tensors(run.exports[3]))
    assert len(refused) >= 5  # the manifests, the config and the weights are always read


@pytest.mark.parametrize("mix", ["a repeated delta", "a repeated manifest", "another store's version"])
def test_changes_are_never_added_to_another_base(mix, run, tmp_path):
    shard, follower = following(run)
    follower.update(2)
    manifest = run.store / "versions/00000003.json"
    if mix == "a repeated delta":  # with the size that the manifest states
        size = run.file(3).stat().st_size
        run.file(3).write_bytes(run.file(2).read_bytes()[:size].ljust(size, b"\0"))
    elif mix == "a repeated manifest":
        shutil.copy(manifest.with_name("00000002.json"), manifest)
    else:
        other = Run(tmp_path / "other")
        nudge(other.state, 99)
        other.publish(3)
        shutil.copytree(other.store / "data", run.store / "data", dirs_exist_ok=True)
        shutil.copy(other.store / "versions" / manifest.name, manifest)
    with pytest.raises(CheckpointError, match=r"00000003.*Nothing was written"):
        follower.update(3)
    assert_at(shard, run, 2)
    follower.update()  # version 4 is whole
    assert_at(shard, run, 5)


def test_a_store_that_was_begun_again_is_read_anew(run, tmp_path):
    shard, follower = following(run)
    follower.update(2)
    other = Run(tmp_path / "other")
    nudge(other.state, 99)
    other.publish(2)
    shutil.rmtree(run.store)
    shutil.move(other.store, run.store)
    follower.update(2)
    assert_at(shard, other, 2)


def test_what_does_not_fit_is_refused(run, tmp_path):
    fp8 = load_shard(exported(run.state, run.config, tmp_path / "fp8", "fp8_dynamic"), Layout(), **WHOLE)
    with pytest.raises(LayoutError, match=r"fp8.* in the destination, but .*int4.*Load the destination from the store"):
        WeightFollower(fp8, run.store).update()
    deeper = load_shard(exported(*trainer(), tmp_path / "deeper", "w4a16"), Layout(), **WHOLE)
    with pytest.raises(CheckpointError, match="num_hidden_layers=1"):
        WeightFollower(deeper, run.store).update()
    shard, follower = following(run)
    with pytest.raises(CheckpointError, match="has no version yet"):
        WeightFollower(shard, tmp_path / "empty").update()
    with pytest.raises(CheckpointError, match="Its versions are 1 to 5"):
        follower.update(6)


def test_a_head_that_is_trained_apart_is_not_lost_to_a_tie(tmp_path):
    state, config = trainer(num_hidden_layers=1)
    state["lm_head.weight"].copy_(state["model.embed_tokens.weight"])
    like = exported(state, config, tmp_path / "like", "bf16")
    model, publisher = from_pretrained(like), WeightPublisher(from_tensors(state, config), tmp_path / "store", like)
    model.lm_head.weight = model.model.embed_tokens.weight
    follower = WeightFollower(model, tmp_path / "store")
    publisher.publish()
    follower.update()
    state["lm_head.weight"] += 1
    publisher.publish()
    with pytest.raises(CheckpointError, match=r"lm_head\.weight"):
        follower.update()


def test_an_interrupted_update_tears_a_model_until_the_next(run):
    model, tokens = from_pretrained(run.like), torch.arange(8)[None]
    follower = WeightFollower(model, run.store)
    follower.update(1)
    interrupt = mock.Mock(side_effect=KeyboardInterrupt)
    writes = ["shardload.versioned.patches._Patch.apply"]
    with fault_at(writes, 3, "after", interrupt), pytest.raises(KeyboardInterrupt):
        follower.update(2)
    assert follower.version is None
    with pytest.raises(LayoutError, match="partly written"):
        model(tokens)
    follower.update(2)
    assert model(tokens).logits.equal(from_pretrained(run.exports[2])(tokens).logits)


def one_rank_fails(rank, run):
    options = {"rank": rank, "packed": True}
    shard = load_shard(run.like, Layout(ep=2), **options)
    follower = WeightFollower(shard, run.store, group=dist.group.WORLD)
    follower.update(1)
    differing = caught(follower.update, 2 + rank)
    whole = shard.tensors[NORM]
    shard.tensors[NORM] = whole[: len(whole) - rank]
    failure = caught(follower.update, 2)
    shard.tensors[NORM] = whole
    assert_as_loaded(shard, run.exports[1], Layout(ep=2), **options)
    follower.update(3)
    assert_as_loaded(shard, run.exports[3], Layout(ep=2), **options)
    return differing, failure


def test_ranks_move_together_or_not_at_all(run):
    run.publisher = None
    for rank, (differing, failure) in enumerate(on_ranks(2, one_rank_fails, run)):
        assert "different versions" in str(differing)
        assert isinstance(failure, LayoutError if rank else RankError)
        assert NORM in str(failure)


def on_a_gpu(rank, root):
    state, config = trainer(num_hidden_layers=1)
    like = exported(state, config, root / "like", "w4a16")
    held, model = on_device(state, "cuda"), from_pretrained(like, device="cuda")
    shard = load_shard(like, Layout(), device="cuda", **WHOLE)
    publisher = WeightPublisher(from_tensors(held, config), root / "store", like)
    followers = [WeightFollower(destination, root / "store") for destination in (shard, model)]
    for step in range(2):
        nudge(state, step, share=0.01 if step else 1)
        held.update(on_device(state, "cuda"))
        publisher.publish()
        model.cuda()
        for follower in followers:
            follower.update()
        gc.collect()
        before = torch.cuda.memory_allocated()
        model.cpu()
        assert before - torch.cuda.memory_allocated() >= sum(weight.nbytes for weight in model.parameters())
    export = exported(state, config, root / "export", like)
    assert_same_weights(on_device(shard.tensors, "cpu"), load_shard(export, Layout(), device="cpu", **WHOLE).tensors)
    assert_same_weights(model.state_dict(), from_pretrained(export, device="cpu").state_dict())
    return True


@needs_simulator
def test_from_a_gpu_into_a_gpu_that_is_left_between_updates(tmp_path):
    assert with_gpus(1).run(on_a_gpu, tmp_path) == [True]
