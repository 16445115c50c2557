"""`Servers` from a trainer on simulated GPUs, and across hosts."""

import gc
import json
import os
from functools import partial
from types import SimpleNamespace

from tests.engines.vllm.ranks import on_vllm_ranks  # isort: skip (it sets vLLM's environment)
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

from shardload import Servers, from_tensors
from tests.engines.vllm.ranks import loaded
from tests.engines.vllm.rig import LAYOUTS, TORCHS_OWN, assert_same_parameters, described
from tests.engines.vllm.test_trainer_engine import OnePass, trainer_engine
from tests.engines.vllm.updating import TRANSFER, transfer_for
from tests.support.clusters import Cluster, needs_simulator, require_gpus, several_hosts, simulator
from tests.support.cues import wait_until
from tests.support.ranks import fault_at


def model_at(training, step):
    model = AutoModelForCausalLM.from_config(training.config, dtype=torch.bfloat16)
    model.load_state_dict(training.states[step])
    return model


def across_hosts(rank, training, hosts, near, far):
    model = fully_shard(model_at(training, 1), mesh=init_device_mesh("cpu", (2,)))
    servers = Servers(model, [near.url, far.url], timeout=60, staging_bytes=300_000)
    assert not servers.update().failed
    first = near.checksums(), far.checksums()
    with fault_at(["shardload.sync.pipeline.FilledStep"], 4, "after", lambda: rank or hosts.link(3, up=False)):
        failed = servers.update().failed
    second = near.checksums(), near.ask("/weight_info")
    dist.barrier()
    if rank == 0:
        hosts.link(3, up=True)
    return first, list(failed), second, servers.update().failed, far.checksums()


def test_a_trainer_on_two_hosts_outlasts_a_server_whose_cable_is_pulled(training):
    expected = training.checksums("w4a16", 1)
    with several_hosts(4) as hosts:
        near, far = (
            training.server("w4a16", host=hosts.address(host), prepare=partial(hosts.enter, host)) for host in (2, 3)
        )
        with near, far:
            results = Cluster([0, 1], hosts, forks=True).run(across_hosts, training, hosts, near, far)
    for first, failed, second, failed_at_last, last in results:
        assert first == (expected, expected)
        assert failed == [far.url]
        assert second == (expected, {"weight_version": "2"})
        assert (failed_at_last, last) == ({}, expected)


class GpuCluster(Cluster):
    def _set_up(self, *args):
        for owner, name, original in TORCHS_OWN:
            setattr(owner, name, original)
        super()._set_up(*args)


def offloaded_between_updates(rank, training, server):
    sources = (lambda model: model, lambda model: from_tensors(model.state_dict(), model.config))
    kept, seen = [], []
    for source_of in sources:
        model = model_at(training, 0).cuda()
        servers = Servers(source_of(model), [server.url], timeout=60)
        for step in (1, 2):
            model.load_state_dict(training.states[step])
            servers.update()
            seen.append((step, server.checksums()))
            model.cpu()
            gc.collect()
            kept.append(torch.cuda.memory_allocated())
            if step == 2:  # an offloaded model can be sent too
                model.load_state_dict(training.states[1])
                servers.update()
                seen.append((1, server.checksums()))
            model.cuda()
        servers.close()
        del model
    return kept, seen


@needs_simulator
def test_a_trainer_leaves_its_gpu_between_updates(training):
    with training.server("w4a16") as server:
        results = GpuCluster([0, 0], gpus=2, forks=True).run(offloaded_between_updates, training, server)
    weights_bytes = sum(tensor.nbytes for tensor in training.states[0].values())
    for kept, seen in results:
        assert max(kept) < weights_bytes / 64  # the server's scales
        assert [checksums for _, checksums in seen] == [training.checksums("w4a16", step) for step, _ in seen]


def client_through(folder):
    """It passes the update's one argument to workers that have no engine around them."""

    def update_weights(info):
        (folder / "new").write_text(json.dumps(info))
        (folder / "new").rename(folder / "info")
        wait_until(lambda: len(list(folder.glob("done-*"))) == 2)

    calls = ("init_weight_transfer_engine", "start_weight_update", "finish_weight_update")
    ignored = dict.fromkeys(calls, lambda *args: None)
    return SimpleNamespace(base_url="http://127.0.0.1", update_weights=update_weights, **ignored)


def send_from_a_gpu(training, folder):
    source = OnePass({name: tensor.cuda() for name, tensor in training.states[1].items()})
    source._buffer = source._buffer.cuda()
    before = torch.cuda.memory_allocated()
    sender = trainer_engine(client_through(folder), source)
    sender.send_weights()
    return simulator().counts().get("bytes over NCCL", 0), torch.cuda.memory_allocated() - before


def receive_on_a_gpu(config, folder):
    model = loaded(config)
    transfer = transfer_for(config, model)
    wait_until((folder / "info").exists)
    transfer.update_weights(json.loads((folder / "info").read_text()))
    (folder / f"done-{os.getpid()}").touch()
    return described(model)


@needs_simulator
def test_an_update_goes_from_gpu_to_gpu_over_nccl(training, tmp_path):
    require_gpus(3)
    old, new, options = training.release("w4a16"), training.release("w4a16", 1), LAYOUTS["tp2-ep"] | TRANSFER
    send = partial(send_from_a_gpu, training, tmp_path)
    (*ranks, (sent, kept)), _ = on_vllm_ranks(receive_on_a_gpu, old, tmp_path, trainer=send, on_gpus=True, **options)
    expected, _ = on_vllm_ranks(lambda config: described(loaded(config)), new, **options)
    assert_same_parameters(ranks, expected)
    assert sent > 0.9 * (new / "model.safetensors").stat().st_size
    assert kept < sent / 16
