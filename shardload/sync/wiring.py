"""What the ranks agree on before they move weights: their routes, and each rank's threads."""

import torch

from shardload.errors import warn
from shardload.kernels.dispatch import runs_in_c
from shardload.ranks.communicator import Communicator
from shardload.ranks.process import thread_share
from shardload.ranks.topology import CPU, Topology


def find_routes(comm: Communicator, used: set[torch.device]) -> Topology:
    """Return the topology. Rank 0 warns if different GPUs cannot use NCCL between them."""
    topology = comm.topology(used)
    on_gpus = [seat for seat in topology.seats if seat.gpu]
    versions = {seat.nccl for seat in on_gpus}
    if comm.rank or len({seat.gpu for seat in on_gpus}) < 2:
        return topology
    if versions == {""}:
        warn("Weights will pass through the host. NCCL needs a group that has it.", stacklevel=4)
    elif len(versions) > 1:
        listed = " and ".join(sorted(versions))
        warn(f"Weights will pass through the host between ranks with NCCL {listed}. Use one torch.", stacklevel=4)
    return topology


def thread_count(
    comm: Communicator, topology: Topology, source: torch.device, is_sender: bool, limits: tuple[int, int]
) -> int:
    """Return how many threads quantize. A node's cores are divided among its senders, and a GPU has one stream."""
    senders = [rank for rank, sends in enumerate(comm.gather(is_sender, bool)) if sends]
    if source == topology.device == CPU and runs_in_c(torch.empty(0, device=CPU)):
        least, most = limits
        cores = thread_share(len(topology.by_host(senders).get(topology.hosts[comm.rank], ())))
        return max(least, min(cores, most))
    return 1
