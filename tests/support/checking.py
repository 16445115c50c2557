"""Comparisons that tests share."""

import threading

import torch
from safetensors.torch import load_file

from shardload import open_checkpoint
from shardload.verify.oracle import Oracle

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def same_bits(first, second):
    alike = (first.shape, first.dtype) == (second.shape, second.dtype)
    return alike and torch.equal(*(tensor.view(_INTEGERS[tensor.element_size()]) for tensor in (first, second)))


def own_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith(("shardload", "asyncio"))]


def indices(runs):
    return torch.tensor([index for run in runs for index in run], dtype=torch.long)


def take(whole, region):
    for axis, runs in enumerate(region):
        whole = whole.index_select(axis, indices(runs))
    return whole


def read_all(checkpoint, **options):
    return {name: checkpoint.read(name, **options) for name in checkpoint.weights}


def decoded(folder):
    """Every weight in float32, from the independent decoders."""
    oracle, weights = Oracle(str(folder)), open_checkpoint(folder).weights
    return {name: oracle.decode(name, weight.shape, torch.float32)[0] for name, weight in weights.items()}


def assert_same_weights(first, second):
    assert first.keys() == second.keys(), first.keys() ^ second.keys()
    different = [name for name in first if not same_bits(first[name], second[name])]
    assert not different, different


def stacked_by_hand(whole, module, interleaved=False, in_out=False):
    """What `stack_experts` must deliver for a whole layer, from the weights under their stored names."""
    granite = module.removesuffix("experts")
    if f"{granite}input_linear.weight" in whole:
        stacks = [whole[f"{granite}{side}put_linear.weight"] for side in ("in", "out")]
        return {f"{module}.gate_up_proj": stacks[0], f"{module}.down_proj": stacks[1]}
    if f"{module}.gate_up_proj" in whole:
        stacks = {name: stack for name, stack in whole.items() if name.startswith(module) and "scale" not in name}
        stacks = {name: stack.mT if in_out and stack.ndim == 3 else stack for name, stack in stacks.items()}
        reorder = [name for name in stacks if interleaved and "gate_up" in name]
        return stacks | {name: torch.cat([stacks[name][:, 0::2], stacks[name][:, 1::2]], 1) for name in reorder}
    names = ("w1", "w3", "w2") if f"{module}.0.w1.weight" in whole else ("gate_proj", "up_proj", "down_proj")
    count = sum(name.startswith(f"{module}.") and name.endswith(f"{names[2]}.weight") for name in whole)
    gate, up, down = (torch.stack([whole[f"{module}.{e}.{name}.weight"] for e in range(count)]) for name in names)
    return {f"{module}.gate_up_proj": torch.cat([gate, up], 1), f"{module}.down_proj": down}


def stored_tensors(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def on_cpu(tensors):
    return {name: tensor.cpu() for name, tensor in tensors.items()}
