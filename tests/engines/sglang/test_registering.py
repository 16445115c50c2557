"""The entry point: what it costs those who do not ask, and what it tells those who do if SGLang has changed."""

import json
import pkgutil
import runpy
import sys

import pytest

from shardload.engines.sglang.hooks import TESTED
from tests.engines.sglang.rig import OURS, forked, outcomes, parameters, start, values_of
from tests.support.servers import free_ports, web_server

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
        for name in [name for name in sys.modules if name.partition(".")[0] == "shardload"]:
            del sys.modules[name]
        start(folder, [], rank, *free_ports(1))
        return {name.removeprefix("shardload.") for name in sys.modules if name.startswith("shardload.")}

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


def test_no_secret_is_logged_or_reported(made):
    secret, folder = "planted-secret", made("qwen-bf16")

    def reports(runner):
        from sglang.srt.observability import request_dump
        from sglang.srt.runtime_context import get_context
        from sglang.srt.server_args import redact_server_args_secrets

        arguments = runner.server_args
        shown = [redact_server_args_secrets(arguments.resolved_dict()), arguments, arguments._launch_command]
        shown += [request_dump.redact_server_args_secrets(get_context().resolved_server_args_dict())]
        assert str(shown).count("<redacted>") >= 3
        return str([*shown, vars(runner.model_config)])

    with web_server(folder) as server:
        storage = {"endpoint": server.url, "metadata_endpoint": server.url, "access_key_id": "a"}
        sound = json.dumps({"source": "s3://models/moe", "storage_options": storage | {"secret_access_key": secret}})
        signed = json.dumps({"source": f"{server.url}/absent.safetensors?signature={secret}"})
        given = [sound, signed, sound.replace("storage_options", "storage_option"), sound[:-1]]
        ranks = [outcomes(reports, folder, *OURS, "--model-loader-extra-config", text)[0] for text in given]
    assert [rank.error is None for rank in ranks] == [True, False, False, False], ranks[0].error
    assert secret not in str(ranks)
