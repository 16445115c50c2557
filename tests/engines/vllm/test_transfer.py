"""A running vLLM, updated by a trainer in another process, holds what it would load from the trainer's export."""

import multiprocessing
import re
from fnmatch import fnmatchcase

import pytest
import torch

from shardload import WeightSync, from_tensors, join_group, open_checkpoint
from tests.engines.vllm.rig import (
    BOTH,
    LAYOUTS,
    PROMPTS,
    EngineError,
    SamplingParams,
    engine,
    forked,
    generate,
    state_of,
)
from tests.engines.vllm.updating import (
    KEY,
    SIZES,
    TRANSFER,
    assert_as_started_anew,
    connect,
    free_address,
    stepped,
    update,
)
from tests.support.checking import read_all
from tests.support.making import REFERENCES, write
from tests.support.syncing import exported, train, trainer

STEPS = 2


def training(address, size, state, config, options):
    group = join_group(address, 0, size, timeout=60)
    sync = WeightSync(None, from_tensors(state, config), group=group, timeout=60, **options)
    for step in range(STEPS):
        train(state, step)
        sync.run()


def updated(folder, state, config, sync_options=None, **options):
    address, size = free_address(), 1 + options.get("tensor_parallel_size", 1)
    arguments = (address, size, state, config, sync_options or {})
    with engine(folder, **TRANSFER, **options) as llm:
        multiprocessing.get_context("fork").Process(target=training, args=arguments).start()
        before = generate(llm)
        llm.init_weight_transfer_engine({"init_info": {"address": address, "rank_offset": 1, "world_size": size}})
        assert generate(llm) == before
        for _ in range(STEPS):
            llm.start_weight_update()
            llm.update_weights({"update_info": {}})
            llm.finish_weight_update()
        after = generate(llm)
        assert after != before
        return after, llm.collective_rpc(state_of)


@pytest.mark.parametrize(
    ("form", "layout", "flags"),
    [
        ("bf16", "tp2", {}),
        ("w4a16", "tp2-ep", {}),
        pytest.param("fp8_block", "tp1", {}, marks=pytest.mark.both_releases),
        ("w3a16", "tp2", BOTH),
        ("nvfp4", "tp1", BOTH),
    ],
)
@pytest.mark.slow
def test_an_update_gives_the_trainers_new_outputs(form, layout, flags, tmp_path):
    (state, config), options = trainer(**SIZES), LAYOUTS[layout] | flags
    settings = {"group_size": 32} if form.startswith("w") else {}
    outcome, log = forked(
        updated, exported(state, config, tmp_path / "old", form, **settings), state, config, **options
    )
    for step in range(STEPS):
        train(state, step)
    assert_as_started_anew(outcome, exported(state, config, tmp_path / "new", tmp_path / "old"), **options)
    received = [int(count.replace(",", "")) for count in re.findall(r"shardload: received ([\d,]+) bytes", log)]
    held = [sum(len(data) for _, _, data in worker.values()) for worker in outcome[1]]
    assert len(received) == STEPS * len(held)
    assert max(received) <= 1.1 * min(held)


@pytest.mark.parametrize("name", [name for name in REFERENCES if re.match("awq-|mxfp4-|bf16-llama4_text", name)])
@pytest.mark.slow
def test_other_formats_and_loaders(name, tmp_path):
    """AWQ and MXFP4 are stored otherwise, and Llama 4's loader computes on the values of q_proj."""
    checkpoint = open_checkpoint(REFERENCES[name])
    config = {key: setting for key, setting in checkpoint.config.items() if key != "quantization_config"}
    outcome, _ = forked(updated, REFERENCES[name], state := read_all(checkpoint), config, **LAYOUTS["tp2-ep"])
    for step in range(STEPS):
        train(state, step)
    assert_as_started_anew(outcome, exported(state, config, tmp_path, checkpoint), **LAYOUTS["tp2-ep"])


def test_weights_that_the_trainer_leaves_out_stay(tmp_path):
    state, config = trainer(**SIZES)
    old = exported(state, config, tmp_path / "old", "w4a16")
    outcome, _ = forked(updated, old, state, config, {"select": "*.experts.*"})
    new = {name: tensor.clone() for name, tensor in state.items()}
    for step in range(STEPS):
        train(new, step)
    state |= {name: tensor for name, tensor in new.items() if ".experts." in name}
    assert_as_started_anew(outcome, exported(state, config, tmp_path / "new", old))


def cached_tokens(llm):
    (result,) = llm.generate({"prompt_token_ids": PROMPTS[-1]}, SamplingParams(max_tokens=1, detokenize=False))
    return result.num_cached_tokens


def through_several_trainers(folder, first, second, config, select, **options):
    with engine(folder, **TRANSFER, **options) as llm:
        generate(llm)
        spoilt = first | {name: tensor * torch.nan for name, tensor in first.items() if "o_proj" in name}
        connect(llm, [first, spoilt], config)
        assert cached_tokens(llm) > 0
        update(llm)
        assert cached_tokens(llm) == 0
        whole = generate(llm), llm.collective_rpc(state_of)
        if folder.name == "w4a16":  # here vLLM repacks the experts
            with pytest.raises(Exception, match="This run wrote nothing"):
                update(llm)
            assert llm.collective_rpc("has_incomplete_weight_update") == [False, False]
            assert (generate(llm), llm.collective_rpc(state_of)) == whole
            with pytest.raises(Exception, match=r"experts.*Select all of such a layer, or none"):
                connect(llm, [second], config, "*.experts.down_proj")
        connect(llm, [first, second], config, select, reset_prefix_cache=False)
        assert (generate(llm), llm.collective_rpc(state_of)) == whole
        update(llm)
        assert (generate(llm), llm.collective_rpc(state_of)) == whole
        update(llm)
        assert cached_tokens(llm) > 0
        llm.reset_prefix_cache()
        selected = generate(llm), llm.collective_rpc(state_of)
        llm.collective_rpc("reload_weights")
        with pytest.raises(Exception, match="this update would undo that"):
            update(llm)
        connect(llm, [second], config)
        update(llm)
        return selected, (generate(llm), llm.collective_rpc(state_of))


@pytest.mark.parametrize(
    ("form", "select", "layout"),
    [pytest.param("w4a16", "*.q_proj.*", "tp2", marks=pytest.mark.both_releases), ("bf16", "*.experts.*", "tp1")],
)
def test_only_an_update_changes_a_weight_and_only_one_that_it_selects(form, select, layout, tmp_path):
    """The cache is reset unless that is turned off, and a refused update leaves the answers as they were."""
    state, config = trainer(**SIZES)
    first, second, options = stepped(state, 0), stepped(state, 1), LAYOUTS[layout]
    old = exported(state, config, tmp_path / form, form)
    (selected, last), log = forked(through_several_trainers, old, first, second, config, select, **options)
    mixed = first | {name: tensor for name, tensor in second.items() if fnmatchcase(name, select)}
    assert_as_started_anew(selected, exported(mixed, config, tmp_path / "mixed", old), **options)
    assert_as_started_anew(last, exported(second, config, tmp_path / "last", old), **options)
    assert KEY not in log


def test_another_model_is_refused_on_both_sides(tmp_path):
    old = exported(*trainer(**SIZES), tmp_path, "bf16")
    with pytest.raises(
        EngineError, match=r"(?s)config has vocab_size=300.*Rank 1 failed|Rank 1 failed.*vocab_size=300"
    ):
        forked(updated, old, *trainer(**SIZES | {"vocab_size": 300}))


def with_a_head_that_comes_apart(folder, state, config):
    equal = stepped(state, 0)
    equal["lm_head.weight"] = equal["model.embed_tokens.weight"].clone()
    with engine(folder, **TRANSFER) as llm:
        before = generate(llm)
        connect(llm, [equal, stepped(equal, 1)], config)
        update(llm)
        after = generate(llm)
        with pytest.raises(Exception, match=r"ties lm_head\.weight to"):
            update(llm)
        return before != after == generate(llm)


@pytest.mark.parametrize("stores_head", [False, True])
def test_a_trained_head_is_not_lost_to_a_tie(stores_head, tmp_path):
    """vLLM ties a stored head again if it equals the embedding."""
    state, config = trainer(**SIZES, tie_word_embeddings=True)
    stored = {name: tensor.clone() for name, tensor in state.items() if stores_head or name != "lm_head.weight"}
    folder = write(tmp_path, stored, **config.to_dict())
    assert forked(with_a_head_that_comes_apart, folder, state, config)[0]
