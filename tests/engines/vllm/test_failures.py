"""A trainer or a server dies during an update. No request is ever answered from a mix of two versions."""

import multiprocessing
import os
import signal
from unittest import mock

import pytest

from shardload import LayoutError, Servers, from_tensors
from shardload.serving import fleet
from tests.engines.vllm.following import answer_of, asked_all_along
from tests.engines.vllm.rig import LAYOUTS, engine, forked, generate, generated
from tests.engines.vllm.serving import DATA_PARALLEL, ServerError
from tests.engines.vllm.updating import TRANSFER, connect, sending, update
from tests.support.ranks import caught, fault_at

SMALL_STEPS = {"staging_bytes": 300_000, "timeout": 60}
STEP = "shardload.sync.pipeline.FilledStep"
# The trainer is killed at this call, and the server then has the old weights, the new, or neither.
STAGES = {
    "inviting": (("shardload.serving.session.Session._accept", 0, "before"), "old"),
    "paused": (("shardload.serving.session.Session.order", 0, "before"), "old"),
    "meeting": (("shardload.serving.fleet.group_in", 0, "after"), "old"),
    "building": (("shardload.sync.build.find_routes", 0, "before"), "old"),
    "checking": (("shardload.sync.sync.WeightSync._check_values", 0, "before"), "old"),
    "measuring": (("shardload.quantize.encoder.Encoder.settle", 0, "after"), "old"),
    "sending": ((STEP, 4, "after"), "torn"),
    "all is sent": (("shardload.sync.pipeline.Pipeline.run", 0, "after"), "torn"),
    "run has ended": (("shardload.sync.sync.WeightSync.run", 0, "after"), "new"),
}


def update_to(training, step, url):
    Servers(from_tensors(training.states[step], training.config), [url], **SMALL_STEPS).update()


def dying(target, number, when, work, *args):
    with fault_at([target], number, when, lambda: os.kill(os.getpid(), signal.SIGKILL)):
        work(*args)


def is_refusal(answer):
    return isinstance(answer, ServerError) and str(answer).startswith("503") and "not whole" in str(answer)


@pytest.mark.parametrize(
    "flags", [pytest.param(("-tp", "2"), marks=pytest.mark.both_releases), (*DATA_PARALLEL, "-ep")]
)
def test_a_trainer_that_is_killed_at_any_stage_leaves_one_version_or_a_refusal(flags, training):
    stages = STAGES if "-tp" in flags else {"sending": STAGES["sending"]}
    with training.server("w4a16", *flags) as server:
        whole = {"old": answer_of(server)}
        for stage, (moment, expected) in stages.items():
            trainer = multiprocessing.get_context("fork").Process(
                target=dying, args=(*moment, update_to, training, 1, server.url)
            )
            with asked_all_along(server) as answers:
                trainer.start()
                trainer.join()
                after = caught(answer_of, server)
            assert trainer.exitcode == -signal.SIGKILL, stage
            if expected == "torn":
                assert is_refusal(after), (stage, after)
                assert all(answer == whole["old"] or is_refusal(answer) for answer in answers), (stage, answers)
                update_to(training, 0, server.url)
                assert answer_of(server) == whole["old"], stage
            else:
                assert after == whole.setdefault(expected, after), stage
                assert set(answers) <= set(whole.values()), (stage, answers)
        if "new" in whole:
            assert server.checksums() == training.checksums("w4a16", 1, **LAYOUTS["tp2"])
            assert whole["new"] != whole["old"]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_one_of_two_servers_dies_in_an_update_and_comes_back(fault, training):
    state = training.live_state(1)
    victim, survivor = training.server("w4a16"), training.server("w4a16")
    options = SMALL_STEPS | ({"timeout": 6} if fault == signal.SIGSTOP else {})
    with victim, survivor, asked_all_along(survivor) as answers:
        servers = Servers(from_tensors(state, training.config), [victim.url, survivor.url], **options)
        whole = [answer_of(survivor)]
        with fault_at([STEP], 4, "after", lambda: victim.send_signal(fault)):
            assert list(servers.update().failed) == [victim.url]
        whole.append(answer_of(survivor))
        assert survivor.checksums() == training.checksums("w4a16", 1)

        victim.kill()
        victim.start().wait()
        training.go_to(state, 2)
        report = servers.update()
        whole.append(answer_of(survivor))
        assert (report.version, report.failed) == (2, {})
        assert victim.checksums() == survivor.checksums() == training.checksums("w4a16", 2)
        assert answer_of(victim) == whole[2]
        answers = list(answers)
    assert answers
    assert set(answers) <= set(whole)


def test_a_server_that_dies_before_the_ranks_meet_is_not_waited_for(training):
    victim, survivor = training.server("w4a16", prepare=die_on_an_order), training.server("w4a16")
    with victim, survivor:
        servers = Servers(from_tensors(training.states[1], training.config), [victim.url, survivor.url], timeout=1000)
        with mock.patch.object(fleet, "WeightSync", wraps=fleet.WeightSync) as builds:
            assert list(servers.update().failed) == [victim.url]
        assert builds.call_count <= 2
        assert survivor.checksums() == training.checksums("w4a16", 1)


def die_on_an_order():
    mock.patch("shardload.serving.receiver.group_in", side_effect=lambda *args: os._exit(1)).start()


def torn_and_mended(training):
    with engine(training.release("w4a16"), **TRANSFER) as llm:
        with mock.patch("tests.engines.vllm.updating.sending", dying_sender):
            connect(llm, [training.states[1]], training.config)
        failure, refusals = caught(update, llm), [caught(generate, llm), caught(generate, llm)]
        connect(llm, [training.states[1]], training.config)
        update(llm)
        return failure, refusals, generate(llm)


def dying_sender(*args):
    dying("shardload.sync.pipeline.Pipeline.run", 0, "after", sending, *args)


@pytest.mark.both_releases
def test_a_torn_llm_raises_until_an_update_completes(training):
    (failure, refusals, generations), _ = forked(torn_and_mended, training)
    assert "partly written" in str(failure)
    assert all(isinstance(refusal, LayoutError) and "not whole" in str(refusal) for refusal in refusals), refusals
    assert generations == forked(generated, training.release("w4a16", 1))[0]
