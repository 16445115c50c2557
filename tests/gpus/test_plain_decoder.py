"""Without Triton, a GPU keeps its findings of bad values until a load has ended. The errors are those of the CPU."""

import torch

from shardload import Layout, load_shard
from tests.support.clusters import needs_simulator, with_gpus
from tests.support.making import REFERENCES, copy_of, edited_tensors
from tests.support.ranks import caught

pytestmark = needs_simulator
MODULE = "model.layers.0.self_attn.o_proj"


def outcomes(rank, folders):
    found = []
    for folder in folders:
        for options in ({"dtype": torch.float16}, {"packed": True}):
            errors = [caught(load_shard, folder, Layout(), rank=0, device=on, **options) for on in ("cpu", "cuda")]
            found.append([str(error) if isinstance(error, Exception) else None for error in errors])
    return found


def test_a_bad_group_index_and_an_overflow_are_named(tmp_path):
    release = REFERENCES["ct-qwen3_moe-w4a16-g32-asym-gidx-old"]
    folders = [copy_of(release, tmp_path / name) for name in ("index", "scale")]
    with edited_tensors(folders[0]) as tensors:
        tensors[f"{MODULE}.weight_g_idx"][3] = 1 << 20
    with edited_tensors(folders[1]) as tensors:
        tensors[f"{MODULE}.weight_scale"][3] = 60000
    (found,) = with_gpus(1).run(outcomes, folders)
    assert [on_gpu for _, on_gpu in found] == [on_cpu for on_cpu, _ in found]
    assert f"The g_idx of {MODULE}.weight names a group" in found[0][1]
    assert f"{MODULE}.weight has a finite value that overflows float16" in found[2][1]
