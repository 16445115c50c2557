"""A run that fails halfway, or whose source changes under it, leaves nothing that answers from a mix."""

import copy
import gc

import pytest
import torch

from shardload import (
    CheckpointError,
    Layout,
    LayoutError,
    WeightSync,
    from_pretrained,
    from_tensors,
    load_into,
    load_shard,
    save_snapshot,
)
from tests.support.checking import assert_same_weights
from tests.support.ranks import fault_at
from tests.support.syncing import exported, train, trainer

TOKENS, SMALL_STEPS = torch.arange(12)[None], {"staging_bytes": 100_000}
NORM = "model.norm.weight"
DESTINATIONS = {
    "a model": ({}, lambda model: model),
    "its state dict": ({}, lambda model: model.state_dict()),
    "a packed model": ({"packed": True}, lambda model: model),
}


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """The old release, the trainer's new weights, and the export of those."""
    root, (state, config) = tmp_path_factory.mktemp("versions"), trainer()
    old = exported(state, config, root / "old", "w4a16", group_size=32)
    train(state, 0)
    return old, from_tensors(state, config), exported(state, config, root / "new", old)


def interrupt_halfway(done, total):
    if done > total // 2:
        raise KeyboardInterrupt


def tear(destination, source):
    with pytest.raises(KeyboardInterrupt):
        WeightSync(destination, source, **SMALL_STEPS).run(progress=interrupt_halfway)


def assert_refuses(use, *args):
    with pytest.raises(LayoutError, match=r"is partly written.*run a new sync"):
        use(*args)


@pytest.mark.parametrize("kind", DESTINATIONS)
def test_a_torn_model_refuses_until_a_run_completes(kind, versions):
    old, source, _ = versions
    options, destination_of = DESTINATIONS[kind]
    model, expected = (from_pretrained(old, device="cpu", **options) for _ in range(2))
    WeightSync(expected, source).run()
    tear(destination_of(model), source)
    assert_refuses(model, TOKENS)
    assert_refuses(model.model.layers[0].input_layernorm, torch.ones(64))
    assert_refuses(from_tensors, model, model.config)

    WeightSync(destination_of(model), source, select="*.layers.*").run()
    assert_refuses(model, TOKENS)
    WeightSync(destination_of(model), source).run()
    assert model(TOKENS).logits.equal(expected(TOKENS).logits)
    assert not any(module._forward_pre_hooks for module in model.modules() if type(module) is torch.nn.Linear)


@pytest.mark.parametrize("mend", ["load_into", "load_state_dict"])
def test_loading_mends_a_torn_model(mend, versions):
    old, source, _ = versions
    model = from_pretrained(old, device="cpu")
    state, logits = copy.deepcopy(model.state_dict()), model(TOKENS).logits
    gc.freeze()  # as servers do, which hides the model from the collector
    tear(model, source)
    assert_refuses(model, TOKENS)
    load_into(model, old) if mend == "load_into" else model.load_state_dict(state)
    assert model(TOKENS).logits.equal(logits)


def test_a_load_that_fails_halfway_tears_a_model_too(versions):
    model, (state, config) = from_pretrained(versions[0], dtype=torch.float16, device="cpu"), trainer()
    state[NORM][0] = 1e6
    with pytest.raises(CheckpointError, match="overflows float16"):
        load_into(model, from_tensors(state, config))
    assert_refuses(model, TOKENS)


def test_a_torn_shard_is_neither_decoded_nor_saved(versions, tmp_path):
    old, source, new = versions
    shard, bystander = (load_shard(old, Layout(), rank=0, packed=True) for _ in range(2))
    tear(shard, source)
    assert_refuses(shard.decode, NORM)
    assert_refuses(save_snapshot, shard, tmp_path / "snapshot")
    assert bystander.decode(NORM).equal(load_shard(old, Layout(), rank=0).tensors[NORM])
    WeightSync(shard, source).run()
    assert shard.decode(NORM).equal(load_shard(new, Layout(), rank=0).tensors[NORM])


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("has_adapters", [False, True])
def test_a_source_that_is_stepped_during_a_run_is_refused(has_adapters, is_fused, versions):
    source, model = (from_pretrained(versions[0], device="cpu") for _ in range(2))
    if has_adapters:
        peft = pytest.importorskip("peft")
        source = peft.get_peft_model(source, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    sync, before = WeightSync(model, source, **SMALL_STEPS), copy.deepcopy(model.state_dict())

    source(TOKENS, labels=TOKENS).loss.backward()
    optimizer = torch.optim.AdamW(source.parameters(), fused=is_fused)

    def step(is_due=True):
        if is_due:
            with torch.inference_mode(False):
                optimizer.step()

    measuring = fault_at(["shardload.quantize.encoder.Encoder.settle"], 0, "after", step)
    with measuring, pytest.raises(LayoutError, match=r"written while they were being sent.*wrote nothing"):
        sync.run()
    assert_same_weights(model.state_dict(), before)
    with pytest.raises(LayoutError, match=r"written while they were being sent.*partly written"):
        sync.run(progress=lambda done, total: step(done > total // 2))
    assert_refuses(model, TOKENS)


def test_a_source_that_is_torn_between_runs_is_not_sent(versions):
    source, model = (from_pretrained(versions[0], device="cpu") for _ in range(2))
    sync = WeightSync(model, source)
    tear(source, versions[1])
    assert_refuses(sync.run)
    WeightSync(source, versions[1]).run()
    sync.run()
    assert_same_weights(model.state_dict(), source.state_dict())


def test_adapters_that_a_sync_would_miss_are_refused(versions):
    peft = pytest.importorskip("peft")
    source, model = (from_pretrained(versions[0], device="cpu") for _ in range(2))
    sync = WeightSync(model, source)
    adapted = peft.get_peft_model(source, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    with pytest.raises(LayoutError, match=r"q_proj.weight.* gained or lost an adapter.*wrote nothing"):
        sync.run()
    sync = WeightSync(model, adapted)
    adapted.add_adapter("dora", peft.LoraConfig(target_modules=["q_proj"], use_dora=True))
    with pytest.raises(LayoutError, match="DoRA"):
        sync.run()
    adapted.merge_and_unload()
    sync.run()
    assert_same_weights(model.state_dict(), source.state_dict())
