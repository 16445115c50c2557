"""The entry point: what it costs those who do not ask, and what it tells those who do if SGLang has changed."""

import pkgutil
import runpy
import sys

import pytest

from shardload.engines.sglang.hooks import TESTED
from tests.engines.sglang.rig import OURS, forked, parameters, start, values_of
from tests.servers import free_ports

CHANGES = {
    "version": ("sglang.__version__", "This is SGLang 1.1.0."),
    "loader": ("sglang.srt.model_loader.utils.should_async_load", f"This is SGLang {TESTED}, which lacks"),
    "choices": ("sglang.srt.arg_groups.choices.add_load_format_choices", f"This is SGLang {TESTED}, which lacks"),
}


def change_sglang(change):
    owner, _, name = CHANGES[change][0].rpartition(".")
    if change == "version":
        setattr(pkgutil.resolve_name(owner), name, "1.1.0")
    else:
        delattr(pkgutil.resolve_name(owner), name)


def check_message(error, change):
    assert f"was tested with SGLang {TESTED}. {CHANGES[change][1]}" in error.strip().splitlines()[-1]


def test_registering_imports_nothing_heavy(made):
    folder = made("qwen-bf16")

    def imported(rank):
        for name in [each for each in sys.modules if each.partition(".")[0] == "shardload"]:
            del sys.modules[name]
        start(folder, [], rank, *free_ports(1))
        return {each.removeprefix("shardload.") for each in sys.modules if each.startswith("shardload.")}

    assert values_of(forked(imported)) == [{"engines", "engines.sglang", "engines.sglang.hooks", "errors", "versions"}]


@pytest.mark.parametrize(("change", "flags"), [("version", OURS), ("choices", ["--load-format=shardload"])])
def test_the_launcher_exits_with_the_reason(change, flags):
    def launch(rank):
        change_sglang(change)
        sys.argv = ["launch_server", "--model-path", "/absent", *flags]
        runpy.run_module("sglang.launch_server", run_name="__main__")

    (rank,) = forked(launch)
    assert "SystemExit: --load-format shardload" in rank.error
    check_message(rank.error, change)


@pytest.mark.parametrize("change", CHANGES)
def test_only_those_who_ask_are_refused(change, made):
    folder = made("qwen-bf16")

    def serve_and_ask(rank):
        from sglang.srt.configs.load_config import LoadConfig

        from shardload import ShardloadError

        change_sglang(change)
        assert parameters(start(folder, [], rank, *free_ports(1)))
        with pytest.raises(ShardloadError) as caught:
            LoadConfig(load_format="shardload")
        return str(caught.value)

    ranks = forked(serve_and_ask)
    check_message(*values_of(ranks), change)
    assert "Traceback" not in ranks[0].log
