"""What the ranks agree on before they move weights: the device for messages, and each rank's threads."""

import socket

import torch

from shardload import devices
from shardload.errors import warn
from shardload.kernels.dispatch import runs_in_c
from shardload.ranks.communicator import Communicator
from shardload.ranks.process import thread_share

CPU = torch.device("cpu")


def choose_message_device(comm: Communicator, used: set[torch.device]) -> tuple[torch.device, bool]:
    """Return the device for messages, and whether any rank has a GPU. NCCL needs a different one on each rank."""
    gpus = [device for device in used if device.type == "cuda"]
    own_uuid = devices.uuid(gpus[0]) if len(gpus) == 1 else ""
    uuids = comm.gather(own_uuid, str)
    if all(uuids) and len(set(uuids)) == comm.size and (comm.has_nccl or comm.size == 1):
        return gpus[0], True
    if all(uuids) and comm.rank == 0:
        message = "Weights will pass through the host. NCCL needs a group that has it, and a GPU for each rank."
        warn(message, stacklevel=4)
    return CPU, any(uuids)


def thread_count(comm: Communicator, devices_used: set[torch.device], is_sender: bool, most: int) -> int:
    """A receiver has little to compute, so a node's cores are divided among its senders. A GPU has one stream."""
    host = socket.gethostname() if is_sender else ""
    senders_on_host = comm.gather(host, str).count(host)
    if devices_used == {CPU} and runs_in_c(torch.empty(0, device=CPU)):
        return min(most, thread_share(senders_on_host))
    return 1
