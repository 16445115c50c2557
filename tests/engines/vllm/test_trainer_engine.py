"""The trainer engine, through vLLM's own factory and clients."""

from functools import cached_property

import pytest

from tests.engines.vllm.rig import engine, forked  # isort: skip (it sets vLLM's environment)
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM
from vllm.distributed.weight_transfer import clients
from vllm.distributed.weight_transfer.base import ModuleSource, ParamMeta, Shard, WeightSource
from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

from shardload import CheckpointError, LayoutError, RankError
from shardload.vllm import ShardloadInitInfo
from tests.engines.vllm.following import answer_of
from tests.engines.vllm.serving import Server
from tests.engines.vllm.updating import TRANSFER
from tests.support.clusters import Cluster


class OnePass(WeightSource):
    """It yields whole tensors through one buffer, as a source that gathers may."""

    def __init__(self, state, rank=0):
        self._state, self._rank, self.passes = state, rank, 0
        self._buffer = torch.empty(max(tensor.numel() for tensor in state.values()), dtype=torch.bfloat16)

    @cached_property
    def metadata(self):
        return [ParamMeta(name, tensor.dtype, tensor.shape) for name, tensor in self._state.items()]

    def iter_full(self):
        self.passes += 1
        for name in self.owned_names(self._rank):
            yield name, self._through_buffer(self._state[name])

    def _through_buffer(self, tensor):
        return self._buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)


class Stages(OnePass):
    """Each rank owns some of the tensors, as in a pipeline."""

    @cached_property
    def metadata(self):
        tensors = enumerate(self._state.items())
        return [ParamMeta(name, own.dtype, own.shape, owners=(number % 2,)) for number, (name, own) in tensors]


class Columns(OnePass):
    """It yields local shards, cut along the last axis, of which rank 1 has the first."""

    iter_full = WeightSource.iter_full

    @cached_property
    def metadata(self):
        return [
            ParamMeta(name, tensor.dtype, tensor.shape, owners=(1, 0), placements=(Shard(tensor.ndim - 1),))
            for name, tensor in self._state.items()
        ]

    def iter_local(self):
        self.passes += 1
        for name, tensor in self._state.items():
            yield name, self._through_buffer(tensor.chunk(2, -1)[1 - self._rank])


def under_fsdp(state, config):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.load_state_dict(state)
    return ModuleSource(fully_shard(model, mesh=init_device_mesh("cpu", (2,))))


def trainer_engine(client, source, rank=0, **options):
    info = ShardloadInitInfo(rank=rank, timeout=60, **options)
    return WeightTransferTrainerFactory.trainer_init(info, client=client, source=source)


def send_from_each_kind(rank, training, server):
    client, seen = HTTPVLLMWeightSyncClient(server.url), []
    for kind in (OnePass, Stages, Columns):
        state = training.live_state()
        source = kind(state, rank)
        sender = trainer_engine(client, source, rank)
        for step in (1, 2):
            training.go_to(state, step)
            sender.send_weights()
            seen.append((step, server.checksums()))
        assert source.passes == 2
        assert server.ask("/weight_info") == {"weight_version": "2"}
        sender.shutdown()
    trainer_engine(client, under_fsdp(training.states[1], training.config), rank).send_weights()
    return [*seen, (1, server.checksums())]


@pytest.mark.both_releases
def test_two_ranks_send_whole_tensors_or_local_shards(training):
    with training.server("w4a16") as server:
        seen, _ = Cluster([0, 0], forks=True).run(send_from_each_kind, training, server)
    assert len(seen) == 7
    for step, checksums in seen:
        assert checksums == training.checksums("w4a16", step)


def into_an_llm(training):
    with engine(training.release("fp8_block"), **TRANSFER) as llm:
        client = clients.LLMWeightSyncClient(llm)
        trainer_engine(client, OnePass(training.states[1]), config=training.config).send_weights()
        return llm.collective_rpc("compute_weight_checksums")


@pytest.mark.skipif(not hasattr(clients, "LLMWeightSyncClient"), reason="needs vLLM 0.36")
def test_an_llm_in_the_trainers_own_process(training):
    assert forked(into_an_llm, training)[0] == training.checksums("fp8_block", 1)


def test_what_is_refused_leaves_the_server_answering(training, tmp_path):
    other_backend = ("--skip-tokenizer-init", "--weight-transfer-config", '{"backend": "sparse_disk"}')
    state = training.live_state(1)
    with (
        training.server("w4a16") as server,
        Server(training.release("bf16"), tmp_path / "log", *other_backend) as other,
    ):
        client, before = HTTPVLLMWeightSyncClient(server.url), [answer_of(server), answer_of(other)]
        with pytest.raises(RankError, match="Start vLLM with --weight-transfer-config"):
            trainer_engine(HTTPVLLMWeightSyncClient(other.url), OnePass(state))
        with pytest.raises(LayoutError, match="`rank` is 1, but this process is rank 0 of 1"):
            trainer_engine(client, OnePass(state), rank=1)
        with pytest.raises(LayoutError, match=r"Rank 1 owns .* has 1 rank"):
            trainer_engine(client, Stages(state))

        source = OnePass(state)
        sender = trainer_engine(client, source)
        state["lm_head.weight"][-1, -1] = torch.inf  # the last that is yielded
        with pytest.raises(CheckpointError, match=r"lm_head.weight has a NaN or an infinity"):
            sender.send_weights()
        source.owned_names = lambda rank: list(state)[:-1]
        with pytest.raises(LayoutError, match=r"lm_head.weight, which it does not yield"):
            sender.send_weights()
        assert [answer_of(server), answer_of(other)] == before
