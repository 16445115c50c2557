"""Rank 0's decision on who belongs to a group that forms.

A killed process leaves its claim behind. So after each new claim, and each failure to connect, only those count that
are posted again. When other processes then make up the group, they all connect afresh, under a new name.
"""

import time
import uuid
from dataclasses import dataclass

import msgspec

from shardload.errors import listing
from shardload.ranks.addresses import INTERFACE_VARIABLE
from shardload.ranks.groups import GLOO_AND_NCCL
from shardload.ranks.mailbox import Admission, Candidate, Mailbox

OBSTACLE = "obstacle"
"""The subject under which a rank whose time runs out reads what the group was waiting for."""
_SETTLE_SECONDS = 0.3  # after the last rank has come, for a second process that claims one
_SILENT_SECONDS = 2.0


@dataclass
class _Claim:
    candidate: Candidate
    heard_at: float


class Doorkeeper:
    """Call `decide` again and again, until the group has formed or has a fault. `own` is rank 0's claim."""

    def __init__(self, mailbox: Mailbox, own: Candidate, on_loopback: bool) -> None:
        self._mailbox, self._own, self._on_loopback = mailbox, own, on_loopback
        self._claims: dict[str, _Claim] = {}
        """By their subjects."""
        self._own_error = ""
        self._changed_at = 0.0
        self._gave_up: set[int] = set()
        self._members: set[str] = set()
        """The nonces of those who are connecting."""
        self._admission = self._obstacle = Admission()

    def decide(self) -> Admission:
        """Read the claims, and tell all ranks of any new decision. Return the one that holds."""
        self._read_claims()
        if (obstacle := self._find_obstacle()) != self._obstacle:
            self._obstacle = obstacle
            self._mailbox.post(OBSTACLE, obstacle)
        present = self._heard_since(self._changed_at)
        # A second rank 0 ends the wait, since the ranks that come may then be of either job.
        suffice = len(present) >= self._own.world_size or any(candidate.rank == 0 for candidate in present[1:])
        if suffice and time.monotonic() > self._changed_at + _SETTLE_SECONDS:
            self._announce(_mismatch_among(present) or self._next_step(present))
        return self._admission

    def give_up(self) -> Admission:
        self._announce(self._find_obstacle())
        return self._admission

    def all_have_left(self) -> bool:
        """Return whether every living process has read its answer, and withdrawn its claim."""
        self._read_claims()
        return len(self._heard_since(time.monotonic() - _SILENT_SECONDS)) == 1

    def _read_claims(self) -> None:
        now = time.monotonic()
        if self._own.error != self._own_error:
            self._own_error, self._changed_at = self._own.error, now
        for number in range(self._mailbox.claim_count()):
            subject = f"claim {number + 1}"
            candidate = self._mailbox.read(subject, Candidate)
            known = self._claims.get(subject)
            if candidate is None:
                if known is not None:
                    self._gave_up.add(self._claims.pop(subject).candidate.rank)
            elif known is None or candidate != known.candidate:
                self._claims[subject] = _Claim(candidate, now)
                if known is None or candidate.error != known.candidate.error:
                    self._changed_at = now

    def _heard_since(self, moment: float) -> list[Candidate]:
        return [self._own, *(claim.candidate for claim in self._claims.values() if claim.heard_at > moment)]

    def _next_step(self, everyone: list[Candidate]) -> Admission:
        if (members := {candidate.nonce for candidate in everyone}) != self._members:
            self._members = members
            return _admit(everyone, self._on_loopback)
        finished = [candidate for candidate in everyone if candidate.tried == self._admission.name]
        if failed := [candidate for candidate in finished if candidate.error]:
            return Admission(f"rank {failed[0].rank} could not connect: {failed[0].error}", failed[0].rank)
        return msgspec.structs.replace(self._admission, is_formed=len(finished) == len(everyone))

    def _announce(self, admission: Admission) -> None:
        if admission != self._admission:
            self._admission = admission
            for claim in self._claims.values():
                if admission.fault or claim.candidate.nonce in self._members:
                    self._mailbox.post(claim.candidate.nonce, admission)

    def _find_obstacle(self) -> Admission:
        """Return why there is no group, if the time ran out now."""
        alive = self._heard_since(time.monotonic() - _SILENT_SECONDS)
        absent = set(range(self._own.world_size)) - {candidate.rank for candidate in alive}
        if mismatch := _mismatch_among(alive):
            return mismatch
        if late := sorted(absent - self._gave_up):
            advice = "See that it runs, with the same address and key. If it is only slow, raise `timeout`."
            return Admission(f"rank {listing(late)} did not join in time. {advice}", late[0])
        if absent:
            advice = "It was interrupted, or its `timeout` ended first."
            return Admission(f"rank {listing(sorted(absent))} came, and left again. {advice}", min(absent))
        return Admission(
            "all ranks came, but did not connect to each other in time. Raise `timeout`, or set "
            f"{INTERFACE_VARIABLE} on each host to an interface that the others can reach, at any port."
        )


def _mismatch_among(everyone: list[Candidate]) -> Admission | None:
    """Return why these processes, of which the first is rank 0, cannot be of one group."""
    first = everyone[0]
    claimed = set()
    for candidate in everyone:
        rank = candidate.rank
        if rank in claimed:
            advice = "Give each process its own rank, and each job its own address and key."
            return Admission(f"rank {rank} is claimed twice. {advice}", rank)
        claimed.add(rank)
        for argument in ("world_size", "backend"):
            given, expected = getattr(candidate, argument), getattr(first, argument)
            if given != expected:
                return Admission(f"rank {rank} gave {argument}={given!r}, and rank 0 gave {expected!r}.", rank)
    return None


def _admit(everyone: list[Candidate], on_loopback: bool) -> Admission:
    """Name a new group, and choose its backend."""
    ranks_by_version: dict[str, list[int]] = {}
    for candidate in sorted(everyone, key=lambda candidate: candidate.rank):
        ranks_by_version.setdefault(candidate.nccl_version, []).append(candidate.rank)
    asked = everyone[0].backend
    usual = "gloo" if "" in ranks_by_version else GLOO_AND_NCCL
    admission = Admission(name=f"shardload {uuid.uuid4().hex}", backend=asked or usual, on_loopback=on_loopback)
    if len(ranks_by_version) == 1 or "nccl" not in admission.backend:
        return admission
    versions = "; ".join(f"{version} on rank {listing(ranks)}" for version, ranks in ranks_by_version.items())
    reason = f"NCCL cannot connect ranks that have different versions of it ({versions})"
    remedy = "the same build of torch on every rank"
    if asked:
        return Admission(f'{reason}. Pass backend="gloo", or install {remedy}.')
    warning = f"{reason}, so this group uses gloo, which sends through host memory. For NCCL, install {remedy}."
    return msgspec.structs.replace(admission, backend="gloo", warning=warning)
