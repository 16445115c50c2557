"""One expert is described for those that are stored like it. Any that differs must still get its own values."""

import json
import pickle
import random

import pytest
import torch
from safetensors.torch import save_file

from shardload import CheckpointError, Layout, load_shard, open_checkpoint, plan_shard
from shardload.checkpoint.checkpoint import table_of
from shardload.storage import header_parser
from tests.support.checking import take
from tests.support.making import edited_tensors, named, packed_config, random_packed, split_in_two, write

EXPERTS, HIDDEN, MODULE = 13, 64, "model.layers.0.mlp.experts"


def write_experts(folder, bits_of=lambda expert: 4, width_of=lambda expert: 64):
    """Return the weights as compressed-tensors decodes them. With None bits, an expert stays unquantized."""
    generator, tensors, expected, groups = torch.Generator().manual_seed(0), {}, {}, {}
    for expert in range(EXPERTS):
        bits, width = bits_of(expert), width_of(expert)
        for projection in ("gate_proj", "up_proj", "down_proj"):
            module = f"{MODULE}.{expert}.{projection}"
            shape = (HIDDEN, width) if projection == "down_proj" else (width, HIDDEN)
            parts, settings, values = random_packed(generator, shape, bits or 4, "group", 16)
            tensors |= named(module, parts if bits else {"weight": values})
            tensors[f"{module}.input_scale"] = expected[f"{module}.input_scale"] = torch.tensor(expert + 1.0)
            expected[f"{module}.weight"] = values
            if bits:
                group = groups.setdefault(f"group_{bits}", {"targets": [], "weights": settings})
                group["targets"].append(module)
    if len(groups) == 1:
        next(iter(groups.values()))["targets"] = ["Linear"]
    write(folder, tensors, quantization_config=packed_config() | {"config_groups": groups})
    return expected


def assert_right_shards(folder, expected, layout):
    for rank in range(layout.world_size):
        for packed in (False, True):
            shard = load_shard(folder, layout, rank=rank, dtype=torch.float32, packed=packed)
            own = tuple(f"{MODULE}.{expert}." for expert in shard.experts[MODULE])
            assert shard.regions.keys() == {name for name in expected if name.startswith(own) or "input" in name}
            for name, region in shard.regions.items():
                assert torch.equal(shard.decode(name), take(expected[name], region)), name


@pytest.mark.parametrize("seed", range(6))
def test_experts_of_mixed_forms_each_get_their_own_values(seed, tmp_path):
    rng = random.Random(seed)
    bits = rng.choices([None, 4, 4, 8] if seed % 2 else [None, 4], k=EXPERTS)
    widths = rng.choices([32, 64], k=EXPERTS)
    expected = write_experts(tmp_path, bits.__getitem__, widths.__getitem__)
    if seed % 3:
        split_in_two(tmp_path, index=seed % 3 == 1)
    checkpoint = open_checkpoint(tmp_path)
    assert len(table_of(checkpoint).samples) == 6 * len(set(zip(bits, widths, strict=True)))
    assert list(checkpoint.weights) == sorted(expected)
    assert_right_shards(tmp_path, expected, Layout(tp=2, ep=3, etp=2))


def test_stacks_take_any_experts_in_any_order(tmp_path):
    expected = write_experts(tmp_path, lambda expert: None if expert in (0, 5, 6) else 4)
    slots = [[12, 5, 1, 1, 2, 3, 0], [4, 6, 7, 8, 9, 10, 11]]
    for rank, own in enumerate(slots):
        shard = load_shard(tmp_path, Layout(ep=2, expert_map=slots), rank=rank, dtype=torch.float32, stack_experts=True)
        downs = [expected[f"{MODULE}.{expert}.down_proj.weight"] for expert in own]
        assert torch.equal(shard.tensors[f"{MODULE}.down_proj"], torch.stack(downs))


def test_an_expert_that_only_its_weight_shape_tells_apart_keeps_that_shape(tmp_path):
    expected = write_experts(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        tensors[f"{MODULE}.11.up_proj.weight_shape"][1] = HIDDEN - 2
    name = f"{MODULE}.11.up_proj.weight"
    assert torch.equal(open_checkpoint(tmp_path).read(name, dtype=torch.float32), expected[name][:, :-2])


@pytest.mark.parametrize("ignored", [f"{MODULE}.7.up_proj", r"re:.*\.7\.up_proj", r"re:.*experts\.\d\d\.up_proj"])
def test_a_config_that_sets_one_expert_apart_is_heard(ignored, tmp_path):
    write_experts(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["ignore"] = [ignored]
    with pytest.raises(CheckpointError, match=r"experts\.(7|10)\.up_proj"):
        open_checkpoint(tmp_path, config=config)


def test_a_pickled_plan_and_shard_still_know_every_expert(tmp_path):
    expected = write_experts(tmp_path)
    plan = plan_shard(open_checkpoint(tmp_path), Layout(ep=2), 1, packed=True)
    assert pickle.loads(pickle.dumps(plan)).bytes_read == plan.bytes_read
    shard = pickle.loads(pickle.dumps(load_shard(tmp_path, Layout(ep=2), rank=1, dtype=torch.float32, packed=True)))
    name = f"{MODULE}.12.down_proj.weight"
    assert torch.equal(shard.decode(name), expected[name])


def test_numbers_that_are_no_routed_experts_stay_apart(tmp_path):
    names = [f"visual.experts.{number}.w" for number in (0, 1, "01")] + [f"{MODULE}.{number}" for number in (0, 1)]
    tensors = {name: torch.full((2,), float(number)) for number, name in enumerate(names)}
    save_file(tensors, tmp_path / "weights.safetensors")
    shard = load_shard(tmp_path / "weights.safetensors", Layout())
    assert {name: tensor.tolist() for name, tensor in shard.tensors.items()} == {
        name: tensor.tolist() for name, tensor in tensors.items()
    }


def test_headers_open_without_the_parser_in_c(tmp_path, monkeypatch):
    expected = write_experts(tmp_path)
    monkeypatch.setattr(header_parser, "_parse_in_c", lambda text: None)
    assert len(table_of(open_checkpoint(tmp_path)).samples) == 6
    assert_right_shards(tmp_path, expected, Layout(ep=2))
