"""No load or sync puts an expert where vLLM's router does not look for it."""

from functools import partial

import pytest
import torch

from tests.engines.vllm.ranks import loaded, loader_for, on_vllm_ranks  # isort: skip (it sets vLLM's environment)
from vllm.config import EPLBConfig, ParallelConfig
from vllm.distributed import get_ep_group
from vllm.distributed.eplb.eplb_state import EplbState
from vllm.distributed.eplb.rebalance_execute import rearrange_expert_weights_inplace

from shardload import LayoutError
from shardload.engines.vllm.placement import check_experts_stay
from tests.engines.vllm.rig import LAYOUTS, assert_same_parameters, described
from tests.engines.vllm.updating import SIZES, TRANSFER, free_address, receive_once, send_once, stepped, transfer_for
from tests.support.models import tiny_model
from tests.support.syncing import exported, trainer

pytestmark = pytest.mark.both_releases
EP = LAYOUTS["tp2-ep"] | TRANSFER
needs_static_placement = pytest.mark.skipif(not hasattr(EPLBConfig, "rebalance"), reason="needs vLLM 0.36")


def balanced(**settings):
    eplb_config = EPLBConfig(num_redundant_experts=2, use_async=False, communicator="torch_gloo", **settings)
    return EP | {"eplb_config": eplb_config}


def under_a_balancer(config, address):
    theirs, model = described(loaded(config)), loaded(config, "shardload")
    assert described(model) == theirs
    state = EplbState(config.parallel_config, torch.device("cpu"))
    state.add_model(model, config.model_config)
    reload = partial(loader_for("shardload").reload_model, config, config.model_config, model)
    transfer = transfer_for(config, model)
    reload()
    assert described(model) == theirs

    (held,) = state.model_states.values()
    first, second = held.physical_to_logical_map, held.physical_to_logical_map.flip(1)
    group = get_ep_group().device_group
    rearrange_expert_weights_inplace(first, second, model.expert_weights, held.expert_buffer, group, held.communicator)
    state.update_mapping(config.model_config, second)
    moved = described(model)
    assert moved != theirs
    with pytest.raises(LayoutError, match="--enable-eplb moves experts"):
        receive_once(transfer, address, 3)
    with pytest.raises(LayoutError, match=r"EPLB has put expert 0 of model\.layers\.0\.mlp\.experts.* in slot 1"):
        reload()
    return transfer.is_whole and described(model) == moved


def test_experts_that_move_are_refused_and_left_alone(tmp_path):
    (state, config), address = trainer(**SIZES), free_address()
    send = partial(send_once, address, 3, stepped(state, 0), config)
    folder = exported(state, config, tmp_path, "bf16")
    (*are_unharmed, refusal), _ = on_vllm_ranks(under_a_balancer, folder, address, trainer=send, **balanced())
    assert are_unharmed == [True, True]
    assert "--enable-eplb moves experts" in refusal


@pytest.mark.parametrize(
    "flag", ["enable_elastic_ep", pytest.param("enable_fault_tolerance", marks=needs_static_placement)]
)
def test_other_flags_that_move_experts(flag):
    """They are set afterwards, since vLLM asks for several engines with either."""
    parallel = ParallelConfig()
    parallel.enable_eplb, parallel.eplb_config.rebalance = True, False
    check_experts_stay(parallel)
    setattr(parallel, flag, True)
    with pytest.raises(LayoutError, match=f"--{flag.replace('_', '-')} moves experts"):
        check_experts_stay(parallel)


def synced(config, address, new):
    """Return the experts of this rank's slots, and the parameters after a sync and after vLLM's own load of `new`."""
    theirs, model = described(loaded(config)), loaded(config, "shardload")
    assert described(model) == theirs
    receive_once(transfer_for(config, model), address, 3)
    config.model_config.model = str(new)
    expert_map = next(layer.expert_map for layer in model.modules() if hasattr(layer, "w2_weight"))
    return torch.where(expert_map >= 0)[0].tolist(), described(model), described(loaded(config))


def assert_synced(state, config, tmp_path, **options):
    """Return the physical experts of each rank."""
    new_state, address = stepped(state, 0), free_address()
    old, new = exported(state, config, tmp_path / "old", "bf16"), exported(new_state, config, tmp_path / "new", "bf16")
    send = partial(send_once, address, 3, new_state, config)
    (*ranks, refusal), _ = on_vllm_ranks(synced, old, address, new, trainer=send, **options)
    assert refusal is None
    experts, ours, theirs = zip(*ranks, strict=True)
    assert_same_parameters(ours, theirs)
    return experts


@needs_static_placement
def test_a_static_placement_gets_its_redundant_experts(tmp_path):
    state, config = trainer(**SIZES)
    experts = assert_synced(state, config, tmp_path, **balanced(rebalance=False))
    assert sum(map(len, experts)) == config.num_experts + 2


def test_experts_that_are_dealt_round_robin(tmp_path):
    model = tiny_model("deepseek_v3", n_routed_experts=8, n_group=2, topk_group=1).bfloat16()
    overrides = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    options = EP | {"expert_placement_strategy": "round_robin", "hf_overrides": overrides}
    assert assert_synced(model.state_dict(), model.config, tmp_path, **options) == ([0, 2, 4, 6], [1, 3, 5, 7])
