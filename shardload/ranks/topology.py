"""Where the ranks of a call are, and which way a message takes between each two of them.

NCCL refuses a group in which two ranks share a GPU. So the ranks on one GPU are numbered, as its *turns*, and the ranks
of one turn form a group. For two different turns, the GPUs are halved again and again, and each block has a group with
one turn's ranks from its first half and the other's from its second. Any two GPUs are parted by one of the halvings.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

CPU = torch.device("cpu")


class Seat(NamedTuple):
    """Where one rank is."""

    host: str
    gpu: str = ""
    """The UUID of the GPU that has its messages, if one does."""
    nccl: str = ""
    """Its version of NCCL, if it may use that."""


class NcclGroupKey(NamedTuple):
    """Every rank uses its NCCL groups in the order of their keys, or two ranks could wait for each other."""

    version: str
    level: int
    """The group's GPUs are a block of `2 ** level`."""
    block: int
    turns: tuple[int, int]
    """The turn of the ranks in the block's first half, and in its second."""


class Topology:
    """The ranks' seats, as `rank` sees them. Its own messages are on `device`."""

    def __init__(self, seats: Sequence[Seat], rank: int, device: torch.device = CPU) -> None:
        self.seats, self.rank, self.device = seats, rank, device
        self.hosts = [seat.host for seat in seats]
        self.has_gpus = any(seat.gpu for seat in seats)
        gpu_numbers: dict[str, int] = {}
        self._gpu_of = [gpu_numbers.setdefault(seat.gpu, len(gpu_numbers)) for seat in seats]
        self._top_level = len(gpu_numbers).bit_length()
        self._turn_of = []
        taken = Counter[tuple[str, str]]()
        for seat in seats:
            self._turn_of.append(taken[seat.gpu, seat.nccl])
            taken[seat.gpu, seat.nccl] += 1

    def uses_nccl(self, rank: int, peer: int) -> bool:
        own, other = self.seats[rank], self.seats[peer]
        return bool(own.nccl) and own.nccl == other.nccl and own.gpu != other.gpu

    def distance(self, rank: int, peer: int) -> int:
        """Return 0 for one rank, and more for each slower route between two."""
        if rank == peer:
            return 0
        crosses_hosts = self.hosts[rank] != self.hosts[peer]
        return 1 + 2 * crosses_hosts + (not self.uses_nccl(rank, peer))

    def by_host(self, ranks: Sequence[int]) -> dict[str, list[int]]:
        ranks_by_host: dict[str, list[int]] = {}
        for rank in ranks:
            ranks_by_host.setdefault(self.hosts[rank], []).append(rank)
        return ranks_by_host

    def nccl_routes(self) -> dict[int, NcclGroupKey]:
        """Return the group for each peer that this rank reaches over NCCL. It reaches the others over gloo."""
        return {peer: self._key_for(peer) for peer in range(len(self.seats)) if self.uses_nccl(self.rank, peer)}

    def members(self, key: NcclGroupKey) -> list[int]:
        members = []
        for rank, (seat, gpu, turn) in enumerate(zip(self.seats, self._gpu_of, self._turn_of, strict=True)):
            half = (gpu >> (key.level - 1)) & 1
            if seat.nccl == key.version and gpu >> key.level == key.block and turn == key.turns[half]:
                members.append(rank)
        return members

    def _key_for(self, peer: int) -> NcclGroupKey:
        first, second = sorted((self.rank, peer), key=self._gpu_of.__getitem__)
        turns = self._turn_of[first], self._turn_of[second]
        level = self._top_level
        if turns[0] != turns[1]:
            level = (self._gpu_of[first] ^ self._gpu_of[second]).bit_length()
        return NcclGroupKey(self.seats[peer].nccl, level, self._gpu_of[first] >> level, turns)
