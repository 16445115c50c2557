"""Whole updates, into a state dict behind a small HTTP server."""

import copy
from unittest import mock

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from shardload import RankError, Servers, from_tensors
from shardload.serving import dispatch
from tests.support.checking import assert_same_weights
from tests.support.ranks import caught, fault_at, on_ranks
from tests.support.served_state import ServedState, answering, serving
from tests.support.syncing import SIZES, tiny_model, train


def test_adapters_that_come_after_the_first_update_are_sent():
    peft, model = pytest.importorskip("peft"), tiny_model("llama", **SIZES)
    state = ServedState.of(model)
    with serving(state) as url, Servers(model, url, timeout=60) as servers:
        servers.update()
        adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
        servers.update()
        assert_same_weights(state, copy.deepcopy(adapted).merge_and_unload().state_dict())
        adapted.unload()
        servers.update()
        assert_same_weights(state, model.state_dict())


def test_a_slow_server_does_not_stay_paused_for_one_that_has_failed_before():
    model = tiny_model("llama", **SIZES)
    quick, slow, found_updated = ServedState.of(model), ServedState.of(model), []

    def fail(request, body):
        if body:
            found_updated.append(slow.loads.acquire(blocking=False))
        return 500 if body else 200, ""

    with (
        serving(quick) as quick_url,
        serving(slow, quick.loads.acquire) as slow_url,
        answering(fail) as failing_url,
        mock.patch.object(dispatch, "_STRAGGLER_SECONDS", 0),
    ):
        servers = Servers(from_tensors(model, model.config), failing_url, timeout=60)
        with pytest.raises(RankError):
            servers.update()
        servers.add(quick_url)
        servers.add(slow_url)
        assert list(servers.update().failed) == [failing_url]
    assert found_updated == [False, True]


def interrupt():
    raise KeyboardInterrupt


def update_under_ddp(rank):
    model = tiny_model("llama", **SIZES)
    state = ServedState.of(model)
    with serving(state) as url:
        urls = [url]
        torch.distributed.broadcast_object_list(urls)
        servers = Servers(DistributedDataParallel(model), urls, timeout=60)
        servers.update()
        with fault_at(["shardload.serving.probing.Prober.probe"], 0, "before", interrupt):
            assert isinstance(caught(servers.update), RankError if rank else KeyboardInterrupt)
        train(model.state_dict(), 0)
        version = servers.update().version
    if rank == 0:
        assert_same_weights(state, model.state_dict())
    return version


def test_a_model_under_ddp_is_sent_even_after_one_rank_was_interrupted():
    assert on_ranks(2, update_under_ddp) == [2, 2]
