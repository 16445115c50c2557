"""The README's recipes on the real model, and the guides' programs that need vLLM.

The servers get a free port, and a short context. tests/installs.sh runs the first recipe with its own flags alone.
"""

import os
import re
import shutil
import subprocess

from tests.engines.vllm.rig import forked  # isort: skip (it sets vLLM's environment)
import pytest
from huggingface_hub import constants

from shardload import open_checkpoint
from shardload.cli.main import main
from tests.engines.vllm.serving import Server
from tests.support.manual import blocks_of, commands_in

ADDRESS = "127.0.0.1:8000"


def recipe(heading):
    return blocks_of("README.md", heading)


def run_commands(code):
    """Return what some `shardload` commands printed."""

    def run():
        constants.HF_HUB_OFFLINE = False
        for program, *argv in commands_in(code):
            assert (program, main(argv)) == ("shardload", 0)

    return forked(run)[1]


def run_python(code, server=None):
    """Return what a program printed."""
    return forked(exec, aimed_at(server, code) if server else code, {"__name__": "__main__"})[1]


def run_curl(code, server):
    code = aimed_at(server, code).replace("curl ", "curl --silent --fail-with-body ")
    return subprocess.check_output(["bash", "-c", code], text=True, env=os.environ | {"no_proxy": "127.0.0.1"})


def aimed_at(server, code):
    assert ADDRESS in code
    return code.replace(ADDRESS, server.url.removeprefix("http://"))


def served(code, log):
    (words,) = commands_in(code)
    model, *flags = words[words.index("serve") + 1 :]
    return Server(model, log, *flags)


@pytest.mark.slow
def test_the_readmes_recipes_in_their_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_commands(*recipe("Five jobs"))

    serve, ask = recipe("Serve")
    with served(serve, tmp_path / "log") as server:
        assert "Paris" in run_curl(ask, server)
    assert "shardload: rank 0 read" in server.log.read_text()

    tune, generate = recipe("Fine-tune and release")
    run_python(tune)
    assert "Tensorville" in run_commands(generate)
    assert "int4" in open_checkpoint("build/smol-tuned").weights["model.layers.0.mlp.up_proj.weight"].format

    publish, export, follow = recipe("Publish versions")
    whole, step = (int(size.replace(",", "")) for size in re.findall(r"([\d,]+) bytes", run_python(publish)))
    assert step < whole / 1000
    run_commands(export)
    first, second = (open_checkpoint(f"build/{name}").read("model.norm.weight") for name in ("smol-int4", "step-2"))
    assert (second.norm() / first.norm()).item() == pytest.approx(1.02, abs=0.01)

    serve, grpo = recipe("Run RL")
    assert "VLLM_SERVER_DEV_MODE=1 vllm" in serve  # `Server` sets it anyway
    with served(serve, tmp_path / "log") as server:
        start = server.checksums()
        run_python(grpo, server)
        trained = server.checksums()
        run_curl(follow, server)
        followed = server.checksums()
        printed = run_python(*blocks_of("docs/rl.md", "In a loop of your own"), server)
    assert "shardload: received" in server.log.read_text()
    assert "shardload: now at version 2" in server.log.read_text()
    assert start != trained != followed != start
    assert re.search(r"version 2: sent [\d,]+ bytes, failed: {}", printed)


def test_the_serving_pages_program(demo_moe, tmp_path, monkeypatch):
    shutil.copytree(demo_moe, tmp_path / "build/tiny-w3a16")
    monkeypatch.chdir(tmp_path)
    assert "shardload: rank 0 read" in run_python(blocks_of("docs/engines.md")[0])
