"""Trainers in other processes, and the calls with which vLLM takes their updates."""

import gc
import multiprocessing
from contextlib import suppress

import torch

from shardload import ShardloadError, WeightSync, from_tensors, join_group
from tests.engines.vllm.rig import assert_same_parameters, engine, forked, generate, state_of
from tests.support.servers import free_ports
from tests.support.syncing import train

TRANSFER = {"weight_transfer_config": {"backend": "shardload"}}
SIZES = {"vocab_size": 256, "hidden_size": 128, "head_dim": 64, "moe_intermediate_size": 256, "num_hidden_layers": 1}
KEY = "planted-join-key"


def started(folder, **options):
    with engine(folder, **TRANSFER, **options) as llm:
        return generate(llm), llm.collective_rpc(state_of)


def assert_as_started_anew(outcome, folder, **options):
    expected, _ = forked(started, folder, **options)
    assert_same_parameters(outcome[1], expected[1])
    assert outcome[0] == expected[0]


def sending(address, size, states, config, select):
    group = join_group(address, 0, size, key=KEY, timeout=60)
    held = {name: tensor.clone() for name, tensor in states[0].items()}
    with suppress(ShardloadError):
        sync = WeightSync(None, from_tensors(held, config, group=group), group=group, timeout=60, select=select)
        for state in states:
            torch._foreach_copy_(list(held.values()), list(state.values()))
            with suppress(ShardloadError):
                sync.run()


def connect(llm, states, config, select=None, **info):
    """Start a new trainer, which sends each of the states in turn."""
    address, size = free_address(), 1 + llm.llm_engine.vllm_config.parallel_config.world_size
    gc.collect()  # a fork that collected an earlier sync's group would wait for threads that it does not have
    multiprocessing.get_context("fork").Process(target=sending, args=(address, size, states, config, select)).start()
    info |= {"address": address, "rank_offset": 1, "world_size": size, "key": KEY}
    llm.init_weight_transfer_engine({"init_info": info})


def update(llm):
    llm.start_weight_update()
    llm.update_weights({"update_info": {}})
    llm.finish_weight_update()


def stepped(state, step):
    state = {name: tensor.clone() for name, tensor in state.items()}
    train(state, step)
    return state


def send_once(address, size, state, config, device="cpu"):
    """Be the trainer of `on_vllm_ranks`. Return the message of any refusal."""
    group = join_group(address, 0, size, timeout=60)
    held = {name: tensor.to(device) for name, tensor in state.items()}
    try:
        WeightSync(None, from_tensors(held, config, group=group), group=group, timeout=60).run()
    except ShardloadError as error:
        return str(error)
    return None


def transfer_for(config, model):
    """Make the transfer engine as a worker does."""
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory

    device = next(model.parameters()).device
    return WeightTransferEngineFactory.create_engine(config.weight_transfer_config, config, device, model)


def receive_once(transfer, address, size):
    transfer.init_transfer_engine(transfer.parse_init_info({"address": address, "rank_offset": 1, "world_size": size}))
    transfer.start_weight_update()
    transfer.update_weights({})
    transfer.finish_weight_update()


def free_address():
    return f"tcp://127.0.0.1:{free_ports(1)[0]}"
