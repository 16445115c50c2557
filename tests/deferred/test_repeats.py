"""Repeating what an engine does with a few experts, against letting it load them all from real tensors."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

from shardload import open_checkpoint
from shardload.deferred.patterns import ELSEWHERE
from shardload.engines.repeating import Repeater
from tests.support.checking import own_threads, same_bits
from tests.support.counting import all_calls
from tests.support.making import write

EXPERTS, ROWS, COLUMNS = 12, 16, 24


def stacks(folder, experts=EXPERTS):
    generator = torch.Generator().manual_seed(0)
    tensors = {name: torch.randn(experts, ROWS, COLUMNS, generator=generator) * 4e4 for name in ("first", "second")}
    return write(folder, tensors | {f"apart.{expert}": -tensors["first"][expert] for expert in range(experts)})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return stacks(tmp_path_factory.mktemp("stacks"))


def halves(place, tensor, shard, slot):
    place.chunk(2)[shard].copy_(tensor[8:])


def turned(place, tensor, shard, slot):
    place.view(COLUMNS, ROWS)[:, shard::2] = tensor.t().contiguous()[:, 4:12]


def overlapping(place, tensor, shard, slot):
    place[4 * shard :][:8, :12].copy_(tensor[:8, 12:])


def left_half(place, tensor, shard, slot):
    place[:, :12].copy_(tensor[:, :12])


def as_words(place, tensor, shard, slot):
    place[shard, :12].copy_(tensor.view(torch.float64)[3].view(torch.float32)[2:14])


def computed(place, tensor, shard, slot):
    place.copy_(tensor * 2)


def changed_afterwards(place, tensor, shard, slot):
    place.copy_(tensor).neg_()


def by_slot(place, tensor, shard, slot):
    place[slot].copy_(tensor[shard])


REPEATED = [halves, turned, overlapping, as_words]


class Layer:
    def __init__(self, way, dtype, slots):
        self.way, self.slots, self.calls = way, slots, 0
        self.parameter = torch.nn.Parameter(torch.zeros(len(slots), ROWS, COLUMNS, dtype=dtype), False)

    def load(self, param, loaded_weight, weight_name, shard_id, expert_id):
        self.calls += 1
        slot = self.slots[expert_id]
        if slot != ELSEWHERE:
            self.way(param.data[slot], loaded_weight, int(shard_id), slot)
        return slot != ELSEWHERE


def load_at_random(tensors, layer, load, seed, looks):
    """Any tensor goes to any expert, again and again. With `looks`, the parameter is also used in between."""
    draw, seen = random.Random(seed), []
    for _ in range(150):
        expert = draw.randrange(EXPERTS)
        tensor = draw.choice([tensors["first"][expert], tensors["second"][expert], tensors[f"apart.{expert}"]])
        seen.append(load(layer.parameter, tensor, "weight", draw.choice("01"), draw.randrange(EXPERTS)))
        if looks and draw.random() < 0.1:
            seen.append(layer.parameter.data[expert].view(torch.uint8).tolist())
        if looks and draw.random() < 0.1:
            layer.parameter.data[expert, 2:].copy_(tensors["second"][0, 2:])
    return seen


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    """With one, nothing would be read in the background."""
    monkeypatch.setenv("SHARDLOAD_THREADS", "2")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("way", [*REPEATED, computed, changed_afterwards, by_slot])
def test_the_engine_sees_what_it_would_have(way, dtype, folder, monkeypatch):
    for seed in range(4):
        monkeypatch.setattr("shardload.deferred.queue._FIRST_BATCH_BYTES", 500 * 10**seed)
        monkeypatch.setattr("shardload.deferred.queue._MOST_CAST_BYTES", 3000 * 10 ** (seed // 2))
        slots = dict(enumerate(random.Random(seed).sample([*range(9), *[ELSEWHERE] * 3], EXPERTS)))
        ours, theirs = Layer(way, dtype, slots), Layer(way, dtype, slots)
        expected = load_at_random(load_file(folder / "model.safetensors"), theirs, theirs.load, seed, seed % 2)
        with open_checkpoint(folder).lazy_tensors() as tensors:
            load = Repeater(tensors).stand_in(ours.load, slots)
            assert load_at_random(dict(tensors), ours, load, seed, seed % 2) == expected
        assert same_bits(ours.parameter.data, theirs.parameter.data)
        assert ours.calls < 12 if way in REPEATED else ours.calls > 90
    assert not own_threads()


@pytest.mark.parametrize("way", REPEATED)
@pytest.mark.parametrize("threads", ["1", "2"])
def test_a_stack_in_order(way, threads, folder, monkeypatch):
    monkeypatch.setenv("SHARDLOAD_THREADS", threads)
    monkeypatch.setattr("shardload.deferred.queue._FIRST_BATCH_BYTES", 3000)
    slots = {expert: max(ELSEWHERE, expert - 3) for expert in range(EXPERTS)}
    ours, theirs = (Layer(way, torch.float32, slots) for _ in range(2))
    load_stack(theirs, theirs.load, load_file(folder / "model.safetensors")["second"])
    with open_checkpoint(folder).lazy_tensors() as tensors:
        load_stack(ours, Repeater(tensors).stand_in(ours.load, slots), dict(tensors)["second"])
    assert same_bits(ours.parameter.data, theirs.parameter.data)
    assert ours.calls == 3


def test_a_layer_that_loads_otherwise_has_a_pattern_of_its_own(folder):
    slots = {slot: slot for slot in range(EXPERTS)}
    ours, theirs = ([Layer(way, torch.float32, slots) for way in (halves, halves, by_slot, turned)] for _ in range(2))
    with open_checkpoint(folder).lazy_tensors() as tensors:
        repeater, stack = Repeater(tensors), dict(tensors)["first"]
        for layer in ours:
            load_stack(layer, repeater.stand_in(layer.load, slots), stack)
    for layer, expected in zip(ours, theirs, strict=True):
        load_stack(expected, expected.load, load_file(folder / "model.safetensors")["first"])
        assert same_bits(layer.parameter.data, expected.parameter.data)
    assert [layer.calls for layer in ours] == [2, 1, EXPERTS, 2]


def load_stack(layer, load, stack):
    for expert, tensor in enumerate(stack.unbind()):
        load(layer.parameter, tensor, "weight", "0", expert)


def test_another_thread_or_new_data_or_a_closed_block_gets_the_engines_own_call(folder):
    slots = {slot: slot for slot in range(EXPERTS)}
    layer, expected = Layer(halves, torch.float32, slots), load_file(folder / "model.safetensors")
    with open_checkpoint(folder).lazy_tensors() as tensors, ThreadPoolExecutor(1) as pool:
        load, found = Repeater(tensors).stand_in(layer.load, slots), dict(tensors)
        load_stack(layer, load, found["first"])
        pool.submit(load_stack, layer, load, found["second"]).result()
        assert pool.submit(lambda: torch.equal(layer.parameter[:, :8], expected["second"][:, 8:])).result()
        old, layer.parameter.data = layer.parameter.data, torch.zeros_like(layer.parameter)
        load_stack(layer, load, found["first"])
    assert torch.equal(old[:, :8], expected["second"][:, 8:])
    assert torch.equal(layer.parameter[:, :8], expected["first"][:, 8:])
    load_stack(layer, load, found["second"])
    assert torch.equal(layer.parameter, old)


def test_experts_whose_views_are_not_all_like_boxes(folder):
    """Each begins further along a row, and the last ones run over its end."""

    def load_all(layer, load, tensors):
        for expert in range(EXPERTS):
            tensor = tensors["second"].view(-1)[3 * expert :][: ROWS * COLUMNS].view(ROWS, COLUMNS)
            load(layer.parameter, tensor, "weight", "0", expert)

    slots = {slot: slot for slot in range(EXPERTS)}
    ours, theirs = (Layer(left_half, torch.float32, slots) for _ in range(2))
    load_all(theirs, theirs.load, load_file(folder / "model.safetensors"))
    with open_checkpoint(folder).lazy_tensors() as tensors:
        load_all(ours, Repeater(tensors).stand_in(ours.load, slots), dict(tensors))
    assert same_bits(ours.parameter.data, theirs.parameter.data)
    assert ours.calls == 2


def test_each_further_expert_costs_few_calls(tmp_path):
    def load_all(checkpoint, layer):
        with checkpoint.lazy_tensors("first") as tensors:
            load_stack(layer, Repeater(tensors).stand_in(layer.load, layer.slots), next(tensors)[1])

    counts = []
    for experts in (8, 8, 208):
        layer = Layer(halves, torch.float32, {slot: slot for slot in range(experts)})
        checkpoint = open_checkpoint(stacks(tmp_path / str(len(counts)), experts))
        with all_calls() as calls:
            load_all(checkpoint, layer)
        counts.append(len(calls))
    assert (counts[2] - counts[1]) / 200 < 32
