"""Choosing the device of a rank's part of a model, such that the ranks' group can run it."""

import torch

from shardload import devices
from shardload.core.destinations import Device, resolve_device
from shardload.errors import LayoutError
from shardload.ranks.communicator import Communicator
from shardload.ranks.groups import backends_of
from shardload.ranks.process import default_device, passed_over_device, rank_device
from shardload.sharding.layout import Layout


def select_device(comm: Communicator, layout: Layout, device: Device) -> torch.device:
    """Return the model's device, and make it the current one, as NCCL and DTensors expect. All ranks must call this."""
    comm.agree({"the layout": layout.world_size}, LayoutError)  # or only some ranks would compare their GPUs
    if _needs_nccl(comm, layout):
        device = _own_gpu_if_shared(comm, device)
    selected = resolve_device(rank_device(device))
    devices.select(selected)
    return selected


def check_device(comm: Communicator, layout: Layout, device: torch.device) -> None:
    """Refuse devices on which the ranks could load the model, but not run it. All ranks must call this."""
    if layout.world_size == 1 or comm.group is None:
        return
    comm.agree({"the type of device": device.type}, LayoutError)
    backend = backends_of(comm.group).get(device.type)
    if backend is None:
        raise LayoutError(
            f"The process group has no backend for {device.type} tensors, so {layout} cannot run there. Start the "
            'group with gloo, as in init_process_group("cpu:gloo,cuda:nccl"), or load onto another device.'
        )
    if backend != "nccl":
        return
    first_users: dict[tuple[int, str], int] = {}
    for rank, seat in enumerate(comm.topology([device]).seats):
        first = first_users.setdefault((rank // layout.world_size, seat.gpu), rank)
        if first != rank:
            raise LayoutError(
                f"Ranks {first} and {rank} would share a GPU on {seat.host}, and NCCL cannot run {layout} so. Start "
                "one rank for each GPU, and leave out `device` or give each its own. To share a GPU, start the group "
                'with init_process_group("gloo").'
            )


def _needs_nccl(comm: Communicator, layout: Layout) -> bool:
    """Whole models on a group that has gloo too may never use NCCL."""
    backends = {} if comm.group is None else backends_of(comm.group)
    return backends.get("cuda") == "nccl" and (layout.world_size > 1 or "cpu" not in backends)


def _own_gpu_if_shared(comm: Communicator, device: Device) -> Device:
    """Any use of GPU 0 looks like choosing it. It was no choice if fewer ranks would share a GPU without it."""
    passed_over = passed_over_device(device)
    chosen = default_device() if passed_over else resolve_device(rank_device(device))
    own = passed_over or chosen
    gpus_if_kept = comm.gather(_name_of(chosen), str, "a list of chosen GPUs")
    gpus_if_moved = comm.gather(_name_of(own), str, "a list of the ranks' own GPUs")
    return own if len(set(gpus_if_moved)) > len(set(gpus_if_kept)) else device


def _name_of(device: torch.device) -> str:
    return devices.uuid(device) if device.type == "cuda" else device.type
