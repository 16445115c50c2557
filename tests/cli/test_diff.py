"""`shardload diff`, against torch's own arithmetic on tensors that the tests wrote or the independent decoders gave."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from shardload import export_checkpoint, open_checkpoint
from shardload.cli import differences
from shardload.core.loader import run_copies
from shardload.verify.oracle import Oracle
from tests.support.commands import call
from tests.support.making import COMMITTED, DOWN, edited_json, edited_tensors, write

EXPERTS, HIDDEN, WIDTH = 3, 8, 6
CONFIG = {"hidden_size": HIDDEN, "num_local_experts": EXPERTS, "num_hidden_layers": 1}
LAYER = "model.layers.0"


def diff(capsys, *argv):
    status, printed, _ = call(capsys, "diff", *argv, "--json")
    found = json.loads(printed, parse_constant=pytest.fail)
    assert status == (0 if found["agree"] else 1)
    return found


def relative(first, second):
    first, second = (
        torch.cat([tensor.double().flatten() for tensor in first]),
        torch.cat([tensor.double().flatten() for tensor in second]),
    )
    return float((second - first).norm() / first.norm())


def independent_values(folder, dtype):
    oracle = Oracle(str(folder))
    return {
        name: oracle.decode(name, weight.shape, dtype)[0] for name, weight in open_checkpoint(folder).weights.items()
    }


def each_apart(gate, up, down, block="mlp", names=("gate_proj", "up_proj", "down_proj")):
    stacks = dict(zip(names, (gate, up, down), strict=True))
    return {
        f"{LAYER}.{block}.experts.{e}.{module}.weight": stacks[module][e].clone()
        for module in names
        for e in range(EXPERTS)
    }


def stacks(block, gate_up, down):
    return {f"{LAYER}.{block}.experts.gate_up_proj": gate_up, f"{LAYER}.{block}.experts.down_proj": down}


def fused_apart(gate, up, down):
    tensors = each_apart(torch.cat([gate, up], 1), up, down, names=("gate_up_proj", "up_proj", "down_proj"))
    return {name: tensor for name, tensor in tensors.items() if ".up_proj" not in name}


STORAGES = {
    "qwen3_moe": each_apart,
    "mixtral": lambda *matrices: each_apart(*matrices, "block_sparse_moe", ("w1", "w3", "w2")),
    "phimoe": fused_apart,
    "qwen3_vl_moe": lambda gate, up, down: stacks("mlp", torch.cat([gate, up], 1), down),
    "llama4_text": lambda gate, up, down: stacks("feed_forward", torch.cat([gate, up], 1).mT, down.mT),
    "gpt_oss": lambda gate, up, down: stacks("mlp", torch.stack([gate, up], 2).flatten(1, 2).mT, down.mT),
    "granitemoe": lambda gate, up, down: {
        f"{LAYER}.block_sparse_moe.input_linear.weight": torch.cat([gate, up], 1),
        f"{LAYER}.block_sparse_moe.output_linear.weight": down,
    },
}


@pytest.fixture
def matrices():
    gate, up, down = torch.randn(3, EXPERTS, WIDTH, HIDDEN, generator=torch.Generator().manual_seed(0))
    return gate, up, down.mT


@pytest.mark.parametrize("family", STORAGES)
def test_experts_are_compared_one_by_one_however_they_are_stored(family, matrices, tmp_path, capsys):
    apart = write(tmp_path / "a", each_apart(*matrices), model_type="qwen3_moe", **CONFIG)
    other = write(tmp_path / "b", STORAGES[family](*matrices), model_type=family, **CONFIG)
    assert (diff(capsys, other, apart)["agree"], diff(capsys, apart, other)["compared"]) == (True, 3 * EXPERTS)

    gate, up, down = matrices
    changed = up.clone()
    changed[2, 4, 1] += 0.5
    write(other, STORAGES[family](gate, changed, down), model_type=family, **CONFIG)
    ((name, found),) = diff(capsys, apart, other)["weights"].items()
    assert name == f"{LAYER}.mlp.experts.2.up_proj.weight"
    assert (found["error"], found["largest_difference"]) == pytest.approx((relative([up[2]], [changed[2]]), 0.5))


def test_stacks_whose_axes_are_unknown_need_a_rule_unless_both_are_stored_alike(matrices, tmp_path, capsys):
    gate, up, down = (stack[:, :4, :4] for stack in matrices)
    tensors = stacks("mlp", torch.cat([gate, up], 1).mT, down.mT) | {
        f"{LAYER}.mlp.experts.gate_up_proj_bias": torch.zeros(EXPERTS, 8)
    }
    biases = {
        f"{LAYER}.mlp.experts.{e}.{module}_proj.bias": torch.zeros(4)
        for e in range(EXPERTS)
        for module in ("gate", "up")
    }
    stacked = write(tmp_path / "a", tensors, model_type="novel")
    apart = write(tmp_path / "b", each_apart(gate, up, down) | biases, model_type="novel")
    assert diff(capsys, stacked, stacked)["agree"]
    status, _, complaint = call(capsys, "diff", stacked, apart)
    assert (status, "--rule" in complaint) == (2, True)
    assert diff(capsys, stacked, apart, "--rule=*.experts=in_out")["agree"]
    assert not diff(capsys, stacked, apart, "--rule=*.experts=in_out_interleaved")["agree"]


@pytest.mark.parametrize("name", ["gptq-qwen3_moe-w3-g32-asym-v1-gptqmodel", "mxfp4-gptoss", "modelopt-llama4-nvfp4"])
def test_a_checkpoint_equals_what_the_independent_decoder_makes_of_it(name, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(differences, "_BATCH_BYTES", 20032)  # tiles then cut weights, groups and words
    config = json.loads((COMMITTED / name / "config.json").read_text())
    del config["quantization_config"]
    values = independent_values(COMMITTED / name, torch.bfloat16)
    dense = write(
        tmp_path, {name: tensor for name, tensor in values.items() if not name.endswith("input_scale")}, **config
    )
    assert diff(capsys, COMMITTED / name, dense)["agree"]


def test_the_errors_of_weights_kinds_and_layers_and_the_tolerance(moe, tmp_path, capsys):
    with pytest.warns(UserWarning, match="already quantized"):
        export_checkpoint(moe, tmp_path, "fp8_dynamic")
    ours, theirs = (independent_values(folder, torch.float32) for folder in (moe, tmp_path))

    def expected(part):
        names = [name for name in ours if part in name]
        return pytest.approx(relative([ours[name] for name in names], [theirs[name] for name in names]), rel=1e-4)

    found = diff(capsys, moe, tmp_path)
    errors = {name: weight["error"] for name, weight in found["weights"].items()}
    assert errors == {name: expected(name) for name in ours if not ours[name].equal(theirs[name])}
    worst, second, *_ = ranked = list(errors.values())
    assert ranked == sorted(ranked, reverse=True)
    assert {summary["kind"]: summary["error"] for summary in found["kinds"]}["experts"] == expected(".experts.")
    assert {summary["layer"]: summary["error"] for summary in found["layers"]}["1"] == expected(".layers.1.")
    assert diff(capsys, moe, tmp_path, f"--tolerance={worst}")["agree"]
    assert diff(capsys, moe, tmp_path, f"--tolerance={second}")["beyond_tolerance"] == 1

    status, printed, _ = call(capsys, "diff", moe, tmp_path)
    assert status == 1
    assert re.search(rf"experts +24 +24 .*{re.escape(next(iter(errors)))} +{worst:.3g} .*They differ", printed, re.S)


def test_weights_that_one_lacks_or_has_in_another_shape(moe, own_moe, capsys):
    with edited_tensors(own_moe) as tensors:
        tensors["extra"], tensors["lm_head.weight"] = tensors.pop("model.norm.weight"), tensors["lm_head.weight"][:9]
    found = diff(capsys, moe, own_moe, "--tolerance=9")
    assert (found["only_in_a"], found["only_in_b"], found["agree"]) == (["model.norm.weight"], ["extra"], False)
    assert found["shapes"] == {"lm_head.weight": [[259, 128], [9, 128]]}
    printed = call(capsys, "diff", moe, own_moe)[1]
    assert "Only in A (1): model.norm.weight.\nOnly in B (1): extra.\nOf different shapes (1): lm_head" in printed


def test_a_tied_head_is_its_embedding(tmp_path, capsys):
    embedding = {"model.embed_tokens.weight": torch.ones(4, 2)}
    tied = write(tmp_path / "tied", embedding, tie_word_embeddings=True)
    for value in (1.0, 2.0):
        stored = write(tmp_path / "stored", embedding | {"lm_head.weight": torch.full((4, 2), value)})
        assert diff(capsys, tied, stored)["agree"] == diff(capsys, stored, tied)["agree"] == (value == 1)


def test_scales_for_activations_count_only_if_both_have_some(tmp_path, capsys):
    weight, scales = (
        {"x.weight": torch.ones(2, 2)},
        {f"{LAYER}.self_attn.{letter}_scale": torch.ones(()) for letter in "kv"},
    )
    both, neither = write(tmp_path / "a", weight | scales), write(tmp_path / "b", weight)
    found = diff(capsys, both, neither)
    assert (found["agree"], found["left_out"]) == (True, list(scales))
    name, _ = scales.popitem()
    assert diff(capsys, both, write(tmp_path / "c", weight | scales))["only_in_a"] == [name]


NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize(
    ("first", "second", "dtype", "error"),
    [
        ([1, NAN, INF], [1, NAN, INF], torch.bfloat16, 0),
        ([3, NAN, 4], [3, NAN, 5], torch.float32, 0.2),
        ([1, 2], [1, NAN], torch.float16, None),
        ([1, INF], [1, -INF], torch.float32, None),
        ([0, 0], [0, 1], torch.float32, None),
        ([0.0, 0], [-0.0, 0], torch.float32, 0),
        ([1e-30], [2e-30], torch.float32, 1),
        ([1e30], [-1e30], torch.float32, 2),
        ([1], [1 + 2**-40], torch.float64, 2**-40),
        ([2**60], [2**60 + 1], torch.int64, 2**-60),
        ([True, True], [True, False], torch.bool, 0.5**0.5),
        (2, 3, torch.float32, 0.5),
        ([], [], torch.float32, 0),
    ],
    ids=str,
)
def test_unusual_values(first, second, dtype, error, tmp_path, capsys):
    pair = (
        write(tmp_path / side, {"t": torch.tensor(numbers, dtype=dtype)})
        for side, numbers in (("a", first), ("b", second))
    )
    found = diff(capsys, *pair, "--tolerance=0" if error is not None else "--tolerance=1e9")
    assert found["agree"] == (error == 0)
    assert found["weights"].get("t", {"error": 0})["error"] == (error and pytest.approx(error, rel=1e-6, abs=0))


@pytest.mark.parametrize("shape", [(3000,), (2, 1500), (100, 30), (2, 3, 500)], ids=str)
def test_a_huge_weight_is_read_once_in_small_tiles(shape, tmp_path, capsys, monkeypatch):
    programs = []
    monkeypatch.setattr(differences, "_BATCH_BYTES", 1024)
    monkeypatch.setattr(differences, "run_copies", lambda *a, **k: programs.append(run_copies(*a, **k)))
    first, second = torch.randn(2, *shape)
    found = diff(capsys, write(tmp_path / "a", {"t": first}), write(tmp_path / "b", {"t": second}))
    assert found["weights"]["t"]["error"] == pytest.approx(relative([first], [second]))
    assert max(sum(tensor.nbytes for tensor in program.destinations) for program in programs) <= 2 * 1024
    assert sum(program.bytes_read for program in programs) == 2 * first.nbytes


def test_one_flipped_code_is_found(moe, own_moe, capsys):
    assert call(capsys, "diff", moe, own_moe)[0] == 0
    with edited_tensors(own_moe) as tensors:
        tensors[f"{DOWN}_packed"][7, 2] ^= 1
    assert list(diff(capsys, moe, own_moe)["weights"]) == [DOWN]


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])


def drop_a_scale(folder):
    with edited_tensors(folder) as tensors:
        del tensors[f"{DOWN}_scale"]


def change_the_method(folder):
    with edited_json(folder / "config.json") as config:
        config["quantization_config"]["quant_method"] = "abacus"


@pytest.mark.parametrize(
    ("damage", "named"), [(truncate, "model.safetensors"), (drop_a_scale, DOWN), (change_the_method, "abacus")]
)
def test_a_damaged_checkpoint_is_an_error_and_no_verdict(damage, named, moe, own_moe, capsys):
    damage(own_moe)
    for pair in ((moe, own_moe), (own_moe, moe)):
        status, printed, complaint = call(capsys, "diff", *pair)
        assert (status, printed, complaint.count("\n")) == (2, "", 1)
        assert named in complaint
        assert f"In {'AB'[pair.index(own_moe)]}: " in complaint


def test_each_side_may_be_given_its_config(moe, tmp_path, capsys):
    bare = write(tmp_path, load_file(moe / "model.safetensors"))
    assert diff(capsys, moe, bare, "--config-b", moe)["agree"]
    assert diff(capsys, bare, moe, "--config", moe)["agree"]
