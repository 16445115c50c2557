"""Bringing tokens and experts together, where the ranks share out a layer's experts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardload.boxes import share
from shardload.training.autograd import AllToAll, FanIn, FanOut, ScaleGradient

Compute = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Given rows and the slot of each, returns this rank's part of their experts' outputs."""


@dataclass(frozen=True)
class ExpertRanks:
    """The ranks that hold one copy of a layer's experts."""

    mesh: DeviceMesh
    """Its axes are those of "ep" and "etp" that have several ranks."""
    group: dist.ProcessGroup
    same_batch: dist.ProcessGroup
    """The ranks that are given this rank's batch."""

    def __deepcopy__(self, memo: object) -> "ExpertRanks":
        """peft copies `modules_to_save`, and a copy of the experts runs on the same ranks."""
        return self

    @property
    def sends_tokens(self) -> bool:
        return self.same_batch.size() % self.group.size() != 0

    def averaged(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a trained tensor, whose gradient is then the mean over the batches that reach it, and not the sum."""
        batches = self.group.size() / self.same_batch.size()
        return ScaleGradient.apply(tensor, 1 / batches) if self.sends_tokens else tensor


class Routing:
    """`placed` has the expert in each slot of each EP rank. The copies of an expert take its tokens in turns."""

    def __init__(self, placed: Sequence[Sequence[int]], count: int, ep: int, ranks: ExpertRanks | None) -> None:
        self._ranks, self._ep = ranks, ep
        self._etp = ranks.group.size() // len(placed) if ranks else 1
        self._stride = max(map(len, placed))
        places: list[list[int]] = [[] for _ in range(count)]
        for rank, experts in enumerate(placed):
            for slot, expert in enumerate(experts):
                places[expert].append(rank * self._stride + slot)
        places.append([-1])  # some routers give an id beyond the experts for a choice that is dropped
        most = max(map(len, places))
        self._places = torch.tensor([[len(holders), *(holders * most)[:most]] for holders in places], device="cpu")
        self._places_by_device: dict[torch.device, torch.Tensor] = {}

    def release(self) -> None:
        """Give up the copies of the table of places."""
        self._places_by_device.clear()

    def __call__(
        self, tokens: torch.Tensor, experts: torch.Tensor, weights: torch.Tensor, compute: Compute
    ) -> torch.Tensor:
        """Return each token's sum of its experts' outputs, with these weights, in float32."""
        ranks = self._ranks
        if ranks is None:
            return self._run_own(tokens, experts, weights, compute)
        group = ranks.same_batch if ranks.sends_tokens else ranks.group
        if group.size() == 1:
            return self._send(tokens, experts, weights, compute, ranks.group)
        tokens, weights = FanOut.apply(group, tokens, weights)
        if ranks.sends_tokens:  # the ranks that have one batch each send a share of it
            own = share(len(tokens), group.size(), group.rank())
            rows = slice(own.start, own.stop)
            sums = self._send(tokens[rows], experts[rows], weights[rows], compute, ranks.group)
            partial = torch.nn.functional.pad(sums, (0, 0, own.start, len(tokens) - own.stop))
        else:
            partial = self._run_own(tokens, experts, weights, compute)
        return FanIn.apply(group, partial)  # type: ignore[no-any-return]

    def _run_own(
        self, tokens: torch.Tensor, experts: torch.Tensor, weights: torch.Tensor, compute: Compute
    ) -> torch.Tensor:
        places = self._places_of(experts)
        (choices,) = torch.where(places // self._stride == self._ep)
        outputs = compute(tokens[choices // experts.shape[1]], places[choices] % self._stride)
        return _weighted_sums(outputs, choices, weights)

    def _send(
        self,
        tokens: torch.Tensor,
        experts: torch.Tensor,
        weights: torch.Tensor,
        compute: Compute,
        group: dist.ProcessGroup,
    ) -> torch.Tensor:
        """Send each choice's token to every rank that has a part of its expert, and get their outputs back."""
        places = self._places_of(experts)
        (choices,) = torch.where(places >= 0)
        parts = torch.arange(self._etp, device=places.device)
        receivers, order = (places[choices, None] // self._stride * self._etp + parts).flatten().sort(stable=True)
        choices, counts = choices[order // self._etp], receivers.bincount(minlength=group.size())
        ones = [1] * group.size()
        sent, received = counts.tolist(), AllToAll.apply(group, counts, ones, ones).tolist()
        slots = AllToAll.apply(group, places[choices] % self._stride, sent, received)
        rows = AllToAll.apply(group, tokens[choices // experts.shape[1]], sent, received)
        return _weighted_sums(AllToAll.apply(group, compute(rows, slots), received, sent), choices, weights)

    def _places_of(self, experts: torch.Tensor) -> torch.Tensor:
        """Return each choice's rank and slot as one number, or -1."""
        if experts.device not in self._places_by_device:
            self._places_by_device[experts.device] = self._places.to(experts.device)
        rows = self._places_by_device[experts.device][experts.flatten().clamp(max=len(self._places) - 1)]
        turns = torch.arange(len(rows), device=rows.device) // experts.shape[1] % rows[:, 0]
        return rows.gather(1, 1 + turns[:, None])[:, 0]


def _weighted_sums(outputs: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """A token's terms are kept apart and summed at the end, as transformers does, so that one rank gives its bits."""
    weighted = outputs * weights.flatten()[choices, None]
    terms = weighted.new_zeros(weights.numel(), outputs.shape[1]).index_add(0, choices, weighted)
    return terms.view(*weights.shape, outputs.shape[1]).sum(1, dtype=torch.float32)
