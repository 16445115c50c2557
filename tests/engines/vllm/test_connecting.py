"""Connecting a trainer changes no weight, and a worker whose weights are not whole is not ready."""

import ctypes
import mmap
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.engines.vllm.rig import OURS, EngineError, engine, forked, generate, state_of
from tests.engines.vllm.updating import SIZES, TRANSFER, assert_as_started_anew, connect, stepped, update
from tests.support.syncing import exported, trainer

EXPERTS, HEAD = "*.experts.*", "lm_head.weight"


class ProtectingBackend:
    """A stand-in for vLLM's CUDA allocator. In a sleep, any access to a parameter's pages ends the process."""

    def __init__(self, model):
        self.storages = [parameter.untyped_storage() for parameter in model.parameters()]

    def suspend(self, discardable):
        for storage in self.storages:
            if storage.data_ptr() in discardable:
                storage.fill_(0xFF)
        self.protect(0)

    def resume(self, tags):
        if tags is None or "weights" in tags:
            self.protect(mmap.PROT_READ | mmap.PROT_WRITE)

    def protect(self, access):
        for storage in self.storages:
            start = storage.data_ptr() + -storage.data_ptr() % mmap.PAGESIZE
            size = (storage.data_ptr() + storage.nbytes() - start) // mmap.PAGESIZE * mmap.PAGESIZE
            if size > 0:
                assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(start), ctypes.c_size_t(size), access) == 0


def let_sleep(wrapper):
    """Give the CPU's worker the sleep of the GPU's."""
    from vllm.v1.worker.gpu_worker import Worker

    worker = wrapper.worker
    type(worker).sleep, type(worker).wake_up = Worker.sleep, Worker.wake_up
    worker._sleep_mode_backend = ProtectingBackend(worker.get_model())
    torch.accelerator.get_memory_info = lambda: (1, 1)


def break_loader(worker):
    """Have the model's next `load_weights` fail."""
    model = worker.get_model()
    original = model.load_weights

    def fail_once(pairs):
        model.load_weights = original
        raise RuntimeError("planted fault")

    fail_once._tracks_loads = True  # or vLLM would wrap it
    model.load_weights = fail_once


def is_ready(llm):
    return llm.llm_engine.engine_core.engine_core.is_inference_ready()


def outcome_of(llm):
    return generate(llm), llm.collective_rpc(state_of)


def through_sleeps(folder, first, second, config, **options):
    with engine(folder, **TRANSFER, **options) as llm:
        llm.collective_rpc(let_sleep)
        started = outcome_of(llm)
        llm.sleep(1)
        connect(llm, [first], config)
        llm.wake_up(["kv_cache"])
        with pytest.raises(Exception, match=r"asleep, and needs its weights to update them\. Call wake_up"):
            update(llm)
        llm.wake_up(["weights"])
        assert is_ready(llm)
        assert outcome_of(llm) == started
        update(llm)  # the trainer has waited
        updated = outcome_of(llm)

        llm.sleep(1)
        with pytest.raises(Exception, match=r"asleep, and needs its weights to keep lm_head\.weight"):
            connect(llm, [second], config, EXPERTS)
        connect(llm, [second], config)
        llm.wake_up()
        assert outcome_of(llm) == updated

        llm.sleep(2)
        llm.wake_up()
        with pytest.raises(Exception, match=r"level 2 has discarded the weights, so lm_head\.weight.* cannot be kept"):
            connect(llm, [second], config, EXPERTS)
        llm.sleep(2)
        connect(llm, [second], config)
        llm.wake_up(["weights"])
        update(llm)
        llm.wake_up(["kv_cache"])
        assert is_ready(llm)
        return updated, outcome_of(llm)


@pytest.mark.both_releases
def test_a_trainer_connects_to_a_sleeping_server(tmp_path):
    state, config = trainer(**SIZES)
    first, second, old = stepped(state, 0), stepped(state, 1), exported(state, config, tmp_path / "old", "w4a16")
    (updated, last), _ = forked(through_sleeps, old, first, second, config)
    assert_as_started_anew(updated, exported(first, config, tmp_path / "first", old))
    assert_as_started_anew(last, exported(second, config, tmp_path / "second", old))


def double_the_head(worker):
    worker.get_model().lm_head.weight.data *= 2


def through_reloads(folder, other, second, config, is_in_place):
    with engine(folder, **TRANSFER, **OURS) as llm:
        llm.collective_rpc(let_sleep)
        llm.collective_rpc(double_the_head)
        changed = outcome_of(llm)
        connect(llm, [second], config, EXPERTS)
        assert outcome_of(llm) == changed

        if is_in_place:
            shutil.copytree(other, folder, dirs_exist_ok=True)
        llm.collective_rpc("reload_weights", kwargs={} if is_in_place else {"weights_path": str(other)})
        reloaded = llm.collective_rpc(state_of)
        with pytest.raises(Exception, match=r"has reloaded its weights since .* would undo that for lm_head\.weight"):
            update(llm)
        llm.sleep(1)
        with pytest.raises(Exception, match="asleep, and needs its weights to record"):
            connect(llm, [second], config, EXPERTS)
        llm.wake_up()
        connect(llm, [second], config, EXPERTS)
        assert is_ready(llm)
        assert llm.collective_rpc(state_of) == reloaded
        update(llm)
        return outcome_of(llm)


@pytest.mark.parametrize("is_in_place", [False, True], ids=["another folder", "the same folder"])
def test_connecting_keeps_weights_that_came_in_another_way(is_in_place, tmp_path):
    state, config = trainer(**SIZES)
    first, second, old = stepped(state, 0), stepped(state, 1), exported(state, config, tmp_path / "old", "bf16")
    other = exported(first, config, tmp_path / "other", "bf16")
    outcome, _ = forked(through_reloads, old, other, second, config, is_in_place)
    mixed = first | {name: tensor for name, tensor in second.items() if ".experts." in name}
    assert_as_started_anew(outcome, exported(mixed, config, tmp_path / "mixed", "bf16"))


def compute_on_the_head(worker):
    """Have the loader compute on the head, so that a sync delivers it to a buffer."""
    model = worker.get_model()
    original = model.load_weights

    def load_weights(pairs):
        return original((name, tensor * 1 if name == HEAD else tensor) for name, tensor in pairs)

    load_weights._tracks_loads = True
    model.load_weights = load_weights


def through_both_kinds_of_reload(folder, other, first, second, config):
    with engine(folder, **TRANSFER) as llm:
        llm.collective_rpc(compute_on_the_head)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": f"{folder}/."})  # it is then recorded again
        pairs = list(load_file(other / "model.safetensors").items())
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": pairs})
        given = llm.collective_rpc(state_of)
        with pytest.raises(Exception, match="would replace the tensors that reload_weights"):
            connect(llm, [first], config)
        assert llm.collective_rpc(state_of) == given

        llm.collective_rpc("reload_weights")
        connect(llm, [first], config)
        update(llm)
        llm.collective_rpc("reload_weights")
        connect(llm, [second], config, EXPERTS)
        update(llm)
        after_files = outcome_of(llm)

        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": pairs})
        with pytest.raises(Exception, match="this update would undo that"):
            update(llm)
        with pytest.raises(Exception, match=f"computes on {HEAD} as it loads, so that cannot be kept"):
            connect(llm, [second], config, EXPERTS)
        connect(llm, [second], config, [EXPERTS, HEAD])
        update(llm)
        return after_files, outcome_of(llm)


def test_an_update_keeps_what_a_reload_from_files_or_from_tensors_has_brought(tmp_path):
    state, config = trainer(**SIZES)
    first, second, old = stepped(state, 0), stepped(state, 1), exported(state, config, tmp_path / "old", "bf16")
    other = exported(first, config, tmp_path / "other", "bf16")
    (after_files, after_tensors), _ = forked(through_both_kinds_of_reload, old, other, first, second, config)
    experts = {name: tensor for name, tensor in second.items() if ".experts." in name}
    assert_as_started_anew(after_files, exported(state | experts, config, tmp_path / "files", "bf16"))
    mixed = first | experts | {HEAD: second[HEAD]}
    assert_as_started_anew(after_tensors, exported(mixed, config, tmp_path / "tensors", "bf16"))


def through_failures(folder, first, config):
    with engine(folder, **TRANSFER) as llm:
        with pytest.raises(Exception, match="Call init_weight_transfer_engine first"):
            update(llm)
        assert is_ready(llm)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": f"{folder}/."})
        llm.collective_rpc(break_loader)
        with pytest.raises(Exception, match="planted fault"):
            connect(llm, [first], config)
        assert not is_ready(llm)
        connect(llm, [first], config)
        assert not is_ready(llm)
        update(llm)
        assert is_ready(llm)

        connect(llm, [first], config)
        llm.collective_rpc(break_loader)
        with pytest.raises(Exception, match="planted fault"):
            update(llm)
        connect(llm, [first], config)
        llm.start_weight_update()
        with pytest.raises(Exception, match="failed halfway"):
            llm.finish_weight_update()
        assert not is_ready(llm)  # or it would serve the checkpoint
        update(llm)
        assert is_ready(llm)
        return outcome_of(llm)


@pytest.mark.both_releases
def test_after_a_failed_load_only_an_update_makes_the_server_ready(tmp_path):
    state, config = trainer(**SIZES)
    first, old = stepped(state, 0), exported(state, config, tmp_path / "old", "w4a16")
    outcome, _ = forked(through_failures, old, first, config)
    assert_as_started_anew(outcome, exported(first, config, tmp_path / "first", old))


def test_a_recording_that_fails_stops_the_start(tmp_path):
    def started(folder):
        from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

        def fail(model, pairs):
            raise RuntimeError("planted fault")

        Qwen3MoeForCausalLM.load_weights = fail
        with engine(folder, load_format="dummy", **TRANSFER):
            pass

    with pytest.raises(EngineError, match="planted fault"):
        forked(started, exported(*trainer(**SIZES), tmp_path, "bf16"))


@pytest.mark.parametrize(
    ("mode", "load_format", "reason"),
    [("layerwise", "auto", "needs vLLM's direct reloads"), ("auto", "elsewhere", "may have given it other weights")],
)
def test_a_server_that_cannot_be_updated_serves_and_refuses_trainers(mode, load_format, reason, tmp_path):
    def refusing(folder, state, config):
        from vllm.model_executor.model_loader import DummyModelLoader, register_model_loader

        register_model_loader("elsewhere")(DummyModelLoader)
        os.environ["VLLM_RELOAD_MODE"] = mode
        with engine(folder, load_format=load_format, **TRANSFER) as llm:
            before = outcome_of(llm)
            with pytest.raises(Exception, match=reason):
                connect(llm, [state], config)
            return is_ready(llm) and outcome_of(llm) == before

    state, config = trainer(**SIZES)
    is_unharmed, log = forked(refusing, exported(state, config, tmp_path, "bf16"), state, config)
    assert is_unharmed
    assert "no trainer can connect" in log
