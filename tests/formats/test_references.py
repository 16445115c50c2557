"""Real producers' files: their values, and their shards under every layout."""

import hashlib
import json
from collections import defaultdict
from itertools import product

import pytest
import torch

from shardload import Layout, load_shard, open_checkpoint, plan_shard
from shardload.verify.oracle import Oracle
from tests.support.checking import assert_same_weights, indices, read_all, same_bits, stacked_by_hand, take
from tests.support.making import MORE, QUANTIZED, REFERENCES

ALL = REFERENCES | MORE

LAYOUTS = [
    Layout(tp=tp, ep=ep, etp=etp, pp=pp) for tp, ep, etp, pp in product((1, 2, 4), range(1, 5), range(1, 5), (1, 2))
]


@pytest.mark.parametrize("name", [*QUANTIZED, *MORE])
def test_decodes_to_the_producers_values(name, kernel):
    checkpoint = open_checkpoint(ALL[name])
    expected = json.loads(ALL[name].with_name(f"{name}.expected.json").read_text())
    assert {weight.name for weight in checkpoint.weights.values() if "/" in weight.format} == expected.keys()
    dtype = torch.float16 if name.startswith(("gptq", "awq", "autoround")) else torch.bfloat16
    for weight, facts in expected.items():
        values = checkpoint.read(weight, dtype=dtype).bfloat16() + 0.0
        digest = hashlib.sha256(values.view(torch.uint8).numpy().tobytes()).hexdigest()[:16]
        assert {"shape": list(values.shape), "sha256": digest, "head": values.flatten()[:4].tolist()} == facts, weight


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ALL)
def test_agrees_with_the_independent_decoders(name, dtype):
    oracle = Oracle(str(ALL[name]))
    for weight, values in read_all(open_checkpoint(ALL[name]), dtype=dtype).items():
        assert torch.equal(values, oracle.decode(weight, values.shape, values.dtype)[0]), weight


@pytest.mark.parametrize("name", [*QUANTIZED, *MORE])
def test_any_box_equals_that_box_of_the_whole(name, kernel):
    checkpoint, generator = open_checkpoint(ALL[name]), torch.Generator().manual_seed(1)

    def pick(low, high):
        return int(torch.randint(low, high, (), generator=generator))

    for weight, whole in read_all(checkpoint).items():
        starts = [pick(0, size) for size in whole.shape]
        box = [slice(at, pick(at, size) + 1, max(1, pick(-3, 4))) for at, size in zip(starts, whole.shape, strict=True)]
        assert same_bits(checkpoint.read(weight, box), whole[tuple(box)]), (weight, box)


def check_layouts(checkpoint, whole, layouts, **options):
    """Plans every rank, and loads each rank that has a region not yet seen."""
    checked, covering = set(), set()
    for layout in layouts:
        regions = defaultdict(set)
        for rank in range(layout.world_size):
            plan = plan_shard(checkpoint, layout, rank, **options)
            for name, region in plan.regions.items():
                regions[name].add(region)
            if fresh := plan.regions.items() - checked:
                shard = load_shard(checkpoint, layout, rank=rank, **options)
                assert (shard.regions, shard.report.bytes_read) == (plan.regions, plan.bytes_read)
                for name, region in fresh:
                    assert same_bits(shard.tensors[name], take(whole[name], region)), (layout, rank, name)
                checked |= fresh
        assert regions.keys() == whole.keys(), layout
        for name, parts in {(name, frozenset(parts)) for name, parts in regions.items()} - covering:
            holders = torch.zeros(whole[name].shape, dtype=torch.int)
            for region in parts:
                holders[torch.meshgrid(*map(indices, region), indexing="ij") if region else ()] += 1
            assert (holders == 1).all(), (layout, name)
            covering.add((name, parts))


@pytest.mark.parametrize("name", REFERENCES)
def test_shards_are_boxes_of_the_whole_and_tile_it(name):
    checkpoint = open_checkpoint(REFERENCES[name])
    layers = checkpoint.config.get("text_config", checkpoint.config)["num_hidden_layers"]
    check_layouts(checkpoint, read_all(checkpoint), [layout for layout in LAYOUTS if layout.pp <= layers])


@pytest.mark.parametrize("name", REFERENCES)
def test_stacked_experts_are_boxes_of_the_stacked_layer(name):
    checkpoint = open_checkpoint(REFERENCES[name])
    stored, family = read_all(checkpoint), checkpoint.config["model_type"]
    routed = (".experts.", "put_linear.")
    whole = {
        key: tensor
        for key, tensor in stored.items()
        if "input_scale" in key or "input_global" in key or not any(map(key.count, routed))
    }
    for module in plan_shard(checkpoint, Layout(), 0).experts:
        whole |= stacked_by_hand(stored, module, family == "gpt_oss", family.startswith(("gpt_oss", "llama4")))
    check_layouts(checkpoint, whole, [layout for layout in LAYOUTS if layout.tp == layout.pp == 1], stack_experts=True)


@pytest.mark.parametrize("name", [*QUANTIZED, *MORE])
def test_a_tiny_staging_budget_changes_no_value(name):
    expected = load_shard(ALL[name], Layout(), stack_experts=True).tensors
    assert_same_weights(load_shard(ALL[name], Layout(), stack_experts=True, staging_bytes=1500).tensors, expected)
