"""Messages from rank to rank. Each pair takes its own route: NCCL between two GPUs, and else gloo."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from shardload import devices
from shardload.ranks.communicator import Communicator
from shardload.ranks.private_groups import PeerMessage, PrivateGroup
from shardload.ranks.topology import Topology


class _Posted(NamedTuple):
    """A batch of messages that is under way."""

    works: list[tuple[PrivateGroup, list[Any]]]
    uploads: list[tuple[torch.Tensor, torch.Tensor]]
    """Memory on the GPU, and the pinned memory in which gloo receives its bytes."""


class Links:
    """The other ranks of a call, which closes the links when it ends. `connect` comes before any message.

    A message is received on `device`, or from a peer without NCCL also in host memory. It may be sent from either.
    """

    def __init__(self, comm: Communicator, topology: Topology) -> None:
        self.rank = topology.rank
        self.device = topology.device
        self.check = comm.check
        self.spans_hosts = len(set(topology.hosts)) > 1
        self._comm, self._topology = comm, topology
        self._groups: list[PrivateGroup] = []
        """They are in the order of their use, with gloo's last."""
        self._nccl_routes: dict[int, PrivateGroup] = {}
        self._posted = deque[_Posted]()

    def connect(self) -> None:
        """Every rank must call this."""
        if (private_groups := self._comm.private_groups) is not None:
            gloo = private_groups.gloo()
            nccl = private_groups.nccl(self._topology)
            self._groups = [*nccl.values(), gloo]
            self._nccl_routes = {peer: nccl[key] for peer, key in self._topology.nccl_routes().items()}

    def post(self, receives: Sequence[PeerMessage], sends: Sequence[PeerMessage]) -> None:
        """Start a batch of messages, after the work on the current stream."""
        posted = _Posted([], [])
        self._posted.append(posted)
        receives_by_group, sends_by_group = self._by_group(receives), self._by_group(sends)
        moved: dict[int, torch.Tensor] = {}
        for group in self._groups:
            if group in receives_by_group or group in sends_by_group:
                incoming = _receivable(receives_by_group.get(group, []), group.device, posted.uploads)
                outgoing = _sendable(sends_by_group.get(group, []), group.device, moved)
                posted.works.append((group, group.start(incoming, outgoing)))

    def wait(self) -> None:
        """Wait for the oldest batch. Raise if a rank fails meanwhile."""
        works, uploads = self._posted.popleft()
        for group, own_works in works:
            group.finish(own_works)
        for on_gpu, pinned in uploads:
            on_gpu.copy_(pinned, non_blocking=True)

    def all_reduce(self, tensor: torch.Tensor, adds_up: bool) -> None:
        """Replace each element by its sum over all ranks, or else by its largest value. Every rank must call this."""
        if self._comm.private_groups is not None:
            on_host = tensor.cpu()
            self._comm.private_groups.gloo().all_reduce(on_host, adds_up)
            tensor.copy_(on_host)

    def _by_group(self, messages: Sequence[PeerMessage]) -> dict[PrivateGroup, list[PeerMessage]]:
        by_group: dict[PrivateGroup, list[PeerMessage]] = {}
        for tensor, peer in messages:
            by_group.setdefault(self._nccl_routes.get(peer, self._groups[-1]), []).append((tensor, peer))
        return by_group


def _receivable(
    messages: list[PeerMessage], device: torch.device, uploads: list[tuple[torch.Tensor, torch.Tensor]]
) -> list[PeerMessage]:
    """Give the messages that gloo brings for a GPU some pinned memory, and add it to `uploads`."""
    receivable = []
    for tensor, peer in messages:
        if tensor.device == device:
            receivable.append((tensor, peer))
        else:
            uploads.append((tensor, pinned := devices.pinned_like(tensor)))
            receivable.append((pinned, peer))
    return receivable


def _sendable(messages: list[PeerMessage], device: torch.device, moved: dict[int, torch.Tensor]) -> list[PeerMessage]:
    """Return the messages on `device`. A tensor for several peers crosses the bus once, and `moved` has it by `id`."""
    elsewhere = [tensor for tensor, _ in messages if tensor.device != device]
    for tensor in elsewhere:
        if id(tensor) not in moved:
            moved[id(tensor)] = devices.upload(tensor, device) if tensor.is_cpu else devices.download(tensor)
    if elsewhere:
        devices.synchronize_stream(elsewhere[0].device)
    return [(tensor if tensor.device == device else moved[id(tensor)], peer) for tensor, peer in messages]
