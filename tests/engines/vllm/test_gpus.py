"""vLLM's own groups, models and `load_weights` on simulated GPUs. Its kernels are still those of the CPU's shim."""

from functools import partial

import pytest

from tests.engines.vllm.ranks import loaded, on_vllm_ranks  # isort: skip (it sets vLLM's environment)
from vllm.config import LoadConfig
from vllm.model_executor.model_loader import get_model_loader

from tests.engines.vllm.rig import LAYOUTS, assert_same_parameters, described
from tests.engines.vllm.updating import SIZES, TRANSFER, free_address, receive_once, send_once, stepped, transfer_for
from tests.support.clusters import needs_simulator, require_gpus, simulator
from tests.support.syncing import exported, trainer


def over_nccl():
    return simulator().counts().get("bytes over NCCL", 0)


def sent_by_trainer(*args):
    assert send_once(*args, device="cuda") is None
    return over_nccl()


def loaded_and_synced(config, address):
    loader = get_model_loader(LoadConfig(load_format="shardload", model_loader_extra_config={"exchange": "always"}))
    model = loader.load_model(config, config.model_config)
    assert {str(parameter.device) for parameter in model.parameters()} == {config.load_config.device}
    exchanged, before = over_nccl(), described(model)
    receive_once(transfer_for(config, model), address, 3)
    return exchanged, before, described(model)


def loaded_by_vllm(config, new):
    before = described(loaded(config))
    config.model_config.model = str(new)
    return before, described(loaded(config))


@needs_simulator
@pytest.mark.parametrize(
    ("form", "layout"), [pytest.param("w4a16", "tp2", marks=pytest.mark.both_releases), ("bf16", "tp2-ep")]
)
def test_an_exchange_and_a_sync_go_over_nccl(form, layout, tmp_path):
    require_gpus(3)
    (state, config), address, options = trainer(**SIZES), free_address(), LAYOUTS[layout] | TRANSFER
    new_state, old = stepped(state, 0), exported(state, config, tmp_path / "old", form)
    new = exported(new_state, config, tmp_path / "new", old)
    send = partial(sent_by_trainer, address, 3, new_state, config)
    (*ranks, sent), _ = on_vllm_ranks(loaded_and_synced, old, address, trainer=send, on_gpus=True, **options)
    exchanged, before, after = zip(*ranks, strict=True)
    expected_before, expected_after = zip(*on_vllm_ranks(loaded_by_vllm, old, new, **options)[0], strict=True)
    assert_same_parameters(before, expected_before)
    assert_same_parameters(after, expected_after)
    assert sum(exchanged) > SIZES["hidden_size"] ** 2 // 8
    assert sent > 0.9 * (new / "model.safetensors").stat().st_size
