"""Each example, run as its docstring says."""

import json
import os
import re
import shutil
import socket

import pytest

from shardload import open_checkpoint
from shardload.cli.main import main
from tests.support.clusters import with_gpus
from tests.support.making import write_moe
from tests.support.manual import blocks_of, commands_in
from tests.support.running import TORCHRUN, output_of
from tests.support.servers import free_ports

TWO_RANKS = (*TORCHRUN, "--nproc-per-node=2")


def assert_falls(printed):
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", printed)]
    assert len(losses) == 5
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.slow
def test_make_tiny_moe_and_serve(tmp_path):
    output_of("python", "examples/make_tiny_moe.py", tmp_path)
    assert re.search("^Hello.{16}", output_of(*TWO_RANKS, "examples/serve.py", tmp_path, "Hello"), re.DOTALL)


@pytest.mark.slow
def test_resolve_shapes(demo_moe):
    printed = output_of(*TWO_RANKS, "examples/resolve_shapes.py", demo_moe)
    assert "rank 1: held weight_shape [] and (128, 12) words; whole (256, 128), local (128, 128)" in printed


def test_finetune_fsdp2(demo_moe):
    assert_falls(output_of(*TWO_RANKS, "examples/finetune_fsdp2.py", demo_moe))


@pytest.mark.slow
def test_finetune_accelerate(demo_moe):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ("accelerate", "launch", "--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1")
    printed = output_of(
        "env",
        "ACCELERATE_USE_CPU=1",
        *launch,
        f"--main_process_port={port}",
        "examples/finetune_accelerate.py",
        demo_moe,
    )
    assert "on 2 ranks" in printed
    assert_falls(printed)


def test_the_fine_tuning_page_on_two_ranks(demo_moe, tmp_path, monkeypatch):
    code, trl_code, _ = blocks_of("docs/finetuning.md")
    (tmp_path / "page.py").write_text(code)
    shutil.copytree(demo_moe, tmp_path / "build/tiny-w3a16")
    output_of(*TWO_RANKS, "page.py", cwd=tmp_path)
    saved = tmp_path / "build/run/checkpoint-20"
    assert (saved / "adapter_model.safetensors").exists()
    assert json.loads((saved / "trainer_state.json").read_text())["epoch"] == 20 * 2 / 16  # a batch for each rank
    (tmp_path / "page.py").write_text(trl_code)
    output_of(*TWO_RANKS, "page.py", cwd=tmp_path)
    assert (tmp_path / "build/tiny-dpo/model.safetensors").exists()

    monkeypatch.chdir(tmp_path)
    ((_, *merge),) = commands_in(*blocks_of("docs/export.md", "Merging an adapter"))
    assert main(merge) == 0
    assert_changed("build/merged", demo_moe)


def assert_changed(tuned, release):
    name = "model.layers.0.self_attn.q_proj.weight"
    before, after = (open_checkpoint(folder).read(name).float() for folder in (release, tuned))
    assert 0 < (after - before).norm() < before.norm() / 5


def run_in_folder(rank, code, folder):
    os.chdir(folder)
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    names = {}
    exec(code, names)
    return names["model"].lm_head.weight.to_local().shape


def test_the_fine_tuning_pages_trainer_under_fsdp2(demo_moe, tmp_path):
    shutil.copytree(demo_moe, tmp_path / "build/tiny-w3a16")
    (code,) = blocks_of("docs/finetuning.md", "A model that no rank can hold")
    assert with_gpus(2, backend="nccl").run(run_in_folder, code, tmp_path) == [(256, 256)] * 2
    assert_changed(tmp_path / "build/tiny-tuned", demo_moe)


@pytest.mark.slow
def test_lora_granite(demo_moe, tmp_path):
    printed = output_of(*TWO_RANKS, "examples/lora_granite.py", demo_moe, tmp_path / "tuned", "--steps=5", "--lr=0.02")
    assert_falls(printed)
    assert "rank 1: 'The people of Shardland eat" in printed


def test_custom_engine(demo_moe):
    assert "Filled 9 weights; w2 equals the stored one: True" in output_of(
        "python", "examples/custom_engine.py", demo_moe
    )


@pytest.mark.slow
def test_reload_in_place(moe, tmp_path):
    printed = output_of("python", "examples/reload_in_place.py", moe, write_moe(tmp_path, bits=8))
    assert "Addresses kept: True; logits changed: True" in printed


def test_packed_engine(demo_moe):
    assert "Read 76800 bytes into 76800\nThe second half of w13 is the stored up_proj: True" in output_of(
        "python", "examples/packed_engine.py", demo_moe
    )


@pytest.mark.slow
def test_the_served_loss_follows_the_trainers(tmp_path):
    printed = output_of("launch/sync.sh", tmp_path, *free_ports(1))
    trained, served = ([float(x) for x in re.findall(rf"{label} loss ([\d.]+)", printed)] for label in ("'s", "served"))
    assert len(trained) == 5
    assert trained[-1] < trained[0] - 0.5
    # Rounding to 4 bits costs less than one step gains.
    assert served[0] == pytest.approx(trained[0], abs=0.05)
    assert all(now < before for now, before in zip(served[1:], trained[:-1], strict=True))
