"""`shardload plan` gives what `from_pretrained` holds."""

import json

import pytest
import torch

from shardload import Layout
from shardload.cli.main import main
from shardload.ranks.dtensors import local_tensor
from tests.support.making import COMMITTED
from tests.support.models import tiny_model
from tests.support.ranks import on_ranks
from tests.support.tuning import load

LAYOUTS = [
    {"tp": 4},
    {"tp": 4, "ep": 4},
    {"tp": 2, "ep": 2, "pp": 2},
    {"ep": 2, "etp": 2, "expert_map": [[3, 0, 0], [1, 2]]},
]


def held_on_rank(rank, cases):
    models = (load(source, Layout(**sizes), packed=packed, dtype=None) for source, sizes, packed in cases)
    return [sum(local_tensor(tensor).nbytes for tensor in (*model.parameters(), *model.buffers())) for model in models]


def test_the_plan_is_within_a_hundredth(moe, tmp_path, capsys):
    tiny_model("deepseek_v3", tie_word_embeddings=True, vocab_size=61).to(torch.bfloat16).save_pretrained(tmp_path)
    cases = [(tmp_path, sizes, False) for sizes in LAYOUTS]
    cases += [(moe, sizes, packed) for sizes in LAYOUTS for packed in (False, True)]
    cases += [(COMMITTED / "mxfp4-gptoss", {"tp": 2, "ep": 4}, packed) for packed in (False, True)]
    for (source, sizes, packed), *held in zip(cases, *on_ranks(4, held_on_rank, cases), strict=True):
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in sizes.items()]
        assert main(["plan", str(source), "--json", *flags, *["--packed", "--regrid"] * packed]) == 0
        planned = [rank["bytes_from_pretrained"] for rank in json.loads(capsys.readouterr().out)["ranks"]]
        assert planned == pytest.approx(held, rel=0.01), (source, sizes, packed)


def test_a_layout_that_only_load_shard_takes_has_no_figure(moe, capsys):
    assert main(["plan", str(moe), "--tp=2", "--vocab-multiple=64", "--as-model"]) == 0
    assert "from_pretrained would refuse this" in capsys.readouterr().out
