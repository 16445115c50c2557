"""`Servers` against vLLM's real HTTP server."""

import os
from contextlib import ExitStack
from unittest import mock

import pytest
import torch

from shardload import CheckpointError, RankError, Servers, from_tensors
from shardload.serving import fleet
from tests.engines.vllm.following import Training, answer_of, asked_all_along
from tests.engines.vllm.rig import LAYOUTS
from tests.engines.vllm.serving import BACKEND, DATA_PARALLEL, Server
from tests.engines.vllm.updating import SIZES
from tests.support.servers import free_ports
from tests.support.syncing import exported, trainer

TP_EP = ("-tp", "2", "--enable-expert-parallel")


def counting_builds():
    return mock.patch.object(fleet, "WeightSync", wraps=fleet.WeightSync)


@pytest.mark.both_releases
def test_servers_of_different_formats_and_layouts_share_one_sync(training):
    state = training.live_state()
    int4, fp8 = training.server("w4a16", *TP_EP), training.server("fp8_block")
    with int4, fp8, counting_builds() as builds:
        servers = Servers(from_tensors(state, training.config), [int4.url, f"{fp8.url}/v1/"], timeout=60)
        for step in (1, 2):
            answer_of(fp8)
            training.go_to(state, step)
            report = servers.update()
            assert (report.version, report.failed) == (step, {})
            assert int4.checksums() == training.checksums("w4a16", step, **LAYOUTS["tp2-ep"])
            assert fp8.checksums() == training.checksums("fp8_block", step)
            for server in (int4, fp8):
                assert server.ask("/weight_info") == {"weight_version": str(step)}
                assert server.ask("/is_paused") == {"is_paused": False}
        assert builds.call_count == 1
        stored = sum((training.release(form) / "model.safetensors").stat().st_size for form in ("w4a16", "fp8_block"))
        assert 0.7 * stored < report.bytes_sent < 1.1 * stored
        with training.server("fp8_block", step=2) as fresh:
            assert answer_of(fp8) == answer_of(fresh)


def test_servers_come_and_go_and_a_replica_costs_the_trainer_nothing(training):
    state = training.live_state(1)
    first, second = training.server("w4a16"), training.server("w4a16")
    with first, second, Servers(from_tensors(state, training.config), first.url, timeout=60) as servers:
        alone = servers.update()
        assert second.checksums() == training.checksums("w4a16", 0)
        servers.add(second.url)
        assert servers.update(version=70).bytes_sent == alone.bytes_sent
        assert second.ask("/weight_info") == {"weight_version": "70"}
        servers.remove(first.url)
        training.go_to(state, 2)
        assert servers.update().version == 71
        assert first.checksums() == training.checksums("w4a16", 1)
        assert second.checksums() == training.checksums("w4a16", 2)

        # Another trainer comes between two updates, with a stored checkpoint.
        Servers(training.release("bf16", 1), [first.url, second.url], timeout=60).update()
        assert second.checksums() == training.checksums("w4a16", 1)
        servers.update()
        assert second.checksums() == training.checksums("w4a16", 2)


def test_servers_that_cannot_take_an_update_harm_no_other(training, tmp_path):
    other_model = exported(*trainer(**SIZES | {"num_hidden_layers": 2}), tmp_path / "other", "bf16")
    release, flag = training.release("bf16"), "--skip-tokenizer-init"
    good, state = training.server("w4a16"), training.live_state(1)
    unfit = {
        "num_hidden_layers=1": Server(other_model, tmp_path / "1", flag, *BACKEND),
        "Start vLLM with --weight-transfer-config": Server(release, tmp_path / "2", flag),
        "VLLM_SERVER_DEV_MODE=1": training.server("bf16", prepare=lambda: os.environ.pop("VLLM_SERVER_DEV_MODE")),
    }
    absent = f"http://127.0.0.1:{free_ports(1)[0]}"
    with good, ExitStack() as stack, counting_builds() as builds:
        answers = [answer_of(stack.enter_context(server)) for server in unfit.values()]
        reasons = {server.url: reason for reason, server in unfit.items()} | {absent: "refused"}
        servers = Servers(from_tensors(state, training.config), [*reasons, good.url], timeout=60)
        for step in (1, 2):
            builds.reset_mock()
            training.go_to(state, step)
            failed = servers.update().failed
            assert failed.keys() == reasons.keys()
            assert all(reason in failed[url] for url, reason in reasons.items()), failed
            assert good.checksums() == training.checksums("w4a16", step)
        assert builds.call_count == 1  # only the other model is tried again, and alone
        assert [answer_of(server) for server in unfit.values()] == answers
        servers.remove(good.url)
        with pytest.raises(RankError, match=r"No server took the update.*num_hidden_layers=1"):
            servers.update()


def test_a_refused_update_leaves_a_server_as_it_was(training):
    state = training.live_state(1)
    with training.server("w4a16") as server:
        servers, before = Servers(from_tensors(state, training.config), [server.url], timeout=60), answer_of(server)
        state["model.norm.weight"][3] = torch.nan
        with pytest.raises(CheckpointError, match=r"model.norm.weight has a NaN.*wrote nothing"):
            servers.update()
        assert answer_of(server) == before
        assert server.ask("/weight_info") == {"weight_version": "default"}

        training.go_to(state, 1)
        server.ask("/pause?mode=keep", _=None)
        assert servers.update().version == 1
        assert server.ask("/is_paused") == {"is_paused": True}  # its user's pause stays
        only_selected = from_tensors({"model.norm.weight": state["model.norm.weight"]}, training.config)
        Servers(only_selected, [server.url], select="model.norm.*", timeout=60).update()
        assert server.checksums() == training.checksums("w4a16", 1)


@pytest.mark.parametrize(("family", "flags"), [("qwen3_moe", ["--enable-expert-parallel"]), ("llama", [])])
def test_data_parallel_engines_are_updated_while_they_answer(family, flags, tmp_path):
    training = Training(tmp_path, family)
    server, fresh = (training.server("w4a16", *DATA_PARALLEL, *flags, step=step) for step in (0, 1))
    with server, fresh:
        whole = {answer_of(server), answer_of(fresh)}
        with asked_all_along(server) as answers:
            Servers(from_tensors(training.states[1], training.config), [server.url], timeout=60).update()
            assert answer_of(server) == answer_of(fresh)
        assert set(answers) <= whole
        assert server.ask("/weight_checker", action="checksum") == fresh.ask("/weight_checker", action="checksum")


@pytest.mark.parametrize("form", [pytest.param("w4a16", marks=pytest.mark.both_releases), "fp8_block"])
def test_dummy_weights_leave_no_random_scale_behind(form, training):
    with training.server(form, "--load-format", "dummy") as server:
        Servers(from_tensors(training.states[1], training.config), server.url, timeout=60).update()
        assert server.checksums() == training.checksums(form, 1)


def test_an_update_does_not_undo_a_reload_of_what_it_leaves_out(training):
    source = from_tensors(training.states[1], training.config)
    with training.server("w4a16") as server:
        experts = Servers(source, server.url, select="*.experts.*", timeout=60)
        experts.update()
        expected = server.checksums()
        Servers(source, server.url, timeout=60).update()
        experts.update()
        assert server.checksums() == training.checksums("w4a16", 1) != expected
        server.ask("/collective_rpc", method="reload_weights")
        experts.update()
        assert server.checksums() == expected
