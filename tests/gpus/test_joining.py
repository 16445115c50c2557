"""The backend that ranks with GPUs agree on, when a group forms."""

import os
import warnings

import torch
import torch.distributed as dist

from shardload import RankError, WeightSync, from_tensors, join_group
from shardload.ranks.groups import backends_of
from shardload.ranks.launched import join_launched_job
from tests.support.checking import assert_same_weights
from tests.support.clusters import GLOO_AND_NCCL, needs_simulator, with_gpus
from tests.support.ranks import caught
from tests.support.servers import free_ports
from tests.support.syncing import trainer


def join_and_sync(rank, ports):
    """Return the backends for GPUs of a joined and a launched group, the warnings, and the results of naming NCCL."""
    addresses = [f"tcp://127.0.0.1:{port}" for port in ports]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(ports[3]), RANK=str(rank), WORLD_SIZE="2")
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"  # so that the store listens only on loopback
    named = [caught(join_group, addresses[1], rank, 2, backend="nccl", timeout=60)]
    named.append(caught(join_group, addresses[2], rank, 2, backend=GLOO_AND_NCCL, timeout=60))
    with warnings.catch_warnings(record=True, action="always") as warned:
        with_a_store = join_group(addresses[3], rank, 2, backend="gloo", timeout=60)
        groups = [join_group(addresses[0], rank, 2, timeout=60), join_launched_job(60)]
    dist.barrier(with_a_store)
    state, config = trainer()
    state = {name: tensor.cuda() for name, tensor in state.items()}
    copy = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    source = from_tensors({} if rank else state, config, group=groups[0])
    WeightSync(copy if rank else None, source, group=groups[0], timeout=60).run()
    if rank:
        assert_same_weights(copy, state)
    backends = [backends_of(group)["cuda"] for group in groups]
    refusals = [str(result) for result in named if isinstance(result, RankError)]
    return backends, [str(warning.message) for warning in warned if "NCCL" in str(warning.message)], refusals


def test_ranks_with_one_version_of_nccl_use_it():
    assert with_gpus(2, backend=None).run(join_and_sync, free_ports(4)) == [(["nccl"] * 2, [], [])] * 2


@needs_simulator
def test_ranks_with_two_versions_of_nccl_use_gloo_or_are_refused():
    cluster = with_gpus(2, backend=None, simulated_by_rank={1: {"nccl_version": (2, 28, 9)}})
    for backends, warned, refusals in cluster.run(join_and_sync, free_ports(4)):
        assert (backends, len(warned), len(refusals)) == (["gloo"] * 2, 2, 2)
        assert all("2.29.7 on rank 0; 2.28.9 on rank 1" in message for message in warned + refusals)
        assert all('Pass backend="gloo"' in message for message in refusals)
