"""`shardload plan --ranks --memory`, against trying every layout with `plan_shard`."""

import json
import re
from contextlib import suppress
from itertools import product

import pytest
import torch

from shardload import Layout, LayoutError, open_checkpoint, plan_shard
from tests.support.commands import call
from tests.support.making import COMMITTED, DOWN, edited_tensors, write, write_moe


def search(capsys, *argv):
    status, printed, _ = call(capsys, "plan", *argv, "--json")
    found = json.loads(printed)
    assert status == (0 if found["layouts"] else 1)
    return found


def every_layout(source, ranks, cut_all=True, **options):
    """For each (tp, ep, etp, pp) that works: the most that a rank holds, the most that one reads, and all reading."""
    checkpoint, found = open_checkpoint(source), {}
    for tp, ep, etp, pp in product(range(1, ranks + 1), repeat=4):
        layout = Layout(tp=tp, ep=ep, etp=etp, pp=pp, cut_all=cut_all)
        if layout.world_size == ep * etp * pp == ranks and tp % etp == 0:
            with suppress(LayoutError):
                plans = [plan_shard(checkpoint, layout, rank, **options) for rank in range(ranks)]
                reads = [plan.bytes_read for plan in plans]
                found[tp, ep, etp, pp] = max(plan.bytes_resident for plan in plans), max(reads), sum(reads)
    return found


def listed(found):
    return {
        (fit["tp"], fit["ep"], fit["etp"], fit["pp"]): (
            fit["bytes_resident"],
            fit["bytes_read"],
            fit["total_bytes_read"],
        )
        for fit in found["layouts"]
    }


@pytest.mark.parametrize(
    ("name", "ranks", "options"),
    [
        ("ct-glm_moe_dsa-w3a16-g32-asym", 6, ["stack_experts"]),
        ("ct-glm_moe_dsa-w3a16-g32-asym", 4, ["packed", "regrid", "cut_all"]),
        ("mxfp4-gptoss", 4, ["packed"]),
    ],
    ids=str,
)
def test_it_lists_exactly_the_layouts_that_fit_and_the_best_first(name, ranks, options, capsys):
    argv = [COMMITTED / name, f"--ranks={ranks}", *(f"--{option.replace('_', '-')}" for option in options)]
    expected = every_layout(COMMITTED / name, ranks, **dict.fromkeys(options, True))
    assert listed(search(capsys, *argv)) == expected
    limit = sorted({held for held, _, _ in expected.values()})[-2]
    found = listed(search(capsys, *argv, f"--memory={limit}B"))
    assert found == {sizes: totals for sizes, totals in expected.items() if totals[0] <= limit}
    assert list(found.values()) == sorted(found.values())


def test_the_largest_rank_need_not_be_the_first(tmp_path, capsys):
    write_moe(tmp_path)
    with edited_tensors(tmp_path) as tensors:  # the last expert is stored unquantized
        module = "model.layers.1.mlp.experts.3.down_proj"
        for name in [name for name in tensors if name.startswith(module)]:
            del tensors[name]
        tensors[f"{module}.weight"] = tensors["lm_head.weight"][:128, :96].clone()
    assert listed(search(capsys, tmp_path, "--ranks=4", "--packed")) == every_layout(tmp_path, 4, packed=True)


def test_if_none_fits_it_says_what_would(moe, capsys):
    least = {ranks: min(every_layout(moe, ranks).values())[0] for ranks in (2, 3, 4)}
    memory = f"--memory={least[4]}B"
    assert least[4] < min(least[2], least[3])
    found = search(capsys, moe, "--ranks=2", memory)
    assert (found["layouts"], found["ranks_needed"], found["fits_with"]) == ([], 4, ["--packed"])
    status, printed, _ = call(capsys, "plan", moe, "--ranks=2", memory)
    assert status == 1
    assert re.search(r"No layout of 2 rank.*\n4 rank\(s\) would do: under --tp.*\n2 rank.* with --packed", printed)
    assert search(capsys, moe, memory)["ranks"] == 4


def test_where_no_number_of_ranks_would_do(moe, capsys):
    assert search(capsys, moe, "--ranks=2", "--memory=2KB")["ranks_needed"] is None
    assert "No layout of up to" in call(capsys, "plan", moe, "--memory=2KB")[1]


def test_a_number_of_ranks_that_no_layout_suits(moe, capsys):
    status, printed, _ = call(capsys, "plan", moe, "--ranks=7", "--memory=1GB")
    assert status == 1
    assert re.search(r"No layout of 7 rank\(s\) suits it. .*7.*\n1 rank\(s\) would do", printed)


def test_the_flags_that_it_prints_give_that_layout_and_given_sizes_stay(moe, capsys):
    found = search(capsys, moe, "--ranks=8", "--tp=2", "--pp=1")["layouts"]
    assert {(fit["tp"], fit["pp"]) for fit in found} == {(2, 1)}
    for fit in found:
        ranks = json.loads(call(capsys, "plan", moe, *fit["flags"].split(), "--shards-only", "--json")[1])["ranks"]
        assert (len(ranks), max(rank["bytes_resident"] for rank in ranks)) == (8, fit["bytes_resident"])
    assert found[0]["flags"] in call(capsys, "plan", moe, "--ranks=8", "--tp=2", "--pp=1")[1]


@pytest.mark.parametrize(("text", "nbytes"), [("80GB", 80 * 10**9), ("1.5 gib", 3 << 29), ("2T", 2 * 10**12)])
def test_units(text, nbytes, moe, capsys):
    assert search(capsys, moe, f"--memory={text}")["memory"] == nbytes


def test_cut_all_is_advised_where_it_would_help(tmp_path, capsys):
    attention = {"qkv_proj": torch.ones(96, 32), "o_proj": torch.ones(32, 32)}
    tensors = {f"model.layers.0.self_attn.{name}.weight": tensor for name, tensor in attention.items()}
    write(tmp_path, tensors, model_type="phi3", hidden_size=32, num_attention_heads=4, num_hidden_layers=1)
    half = sum(tensor.nbytes for tensor in tensors.values()) // 2
    asked = (capsys, tmp_path, "--ranks=2", f"--memory={half}B")
    assert search(*asked, "--no-cut-all")["fits_with"] == ["--cut-all"]
    assert list(listed(search(*asked))) == list(listed(search(*asked, "--cut-all"))) == [(2, 1, 2, 1)]


def test_a_damaged_checkpoint_is_an_error(own_moe, capsys):
    with edited_tensors(own_moe) as tensors:
        del tensors[f"{DOWN}_scale"]
    status, printed, complaint = call(capsys, "plan", own_moe, "--ranks=2", "--memory=1GB")
    assert (status, printed, DOWN in complaint) == (2, "", True)
