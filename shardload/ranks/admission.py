"""Who belongs to a joined group. Rank 0 posts an invitation in the store, the others claim ranks, and it answers all.

Each message is signed with the group's key, which itself is never sent.
"""

import hashlib
import hmac
import time
import uuid
from typing import TypeVar

import msgspec
from torch._C._distributed_c10d import Store

from shardload.errors import listing

KEY_VARIABLE = "SHARDLOAD_JOIN_KEY"
_INVITATION, _LAST_GROUP, _ABSENT = "shardload/invitation", "shardload/last group", "absent"
_POLL_SECONDS = 0.01
_SETTLE_SECONDS = 0.3  # after the last rank has come, for a second process that claims one
_FAREWELL_SECONDS = 1.0  # after a fault, for the others to read of it before the store ends
_STRETCHING_ROUNDS = 100_000  # so that a short key is slow to guess from a signature

Signed = TypeVar("Signed", bound=msgspec.Struct)


class Candidate(msgspec.Struct):
    """A process's claim to a rank."""

    rank: int
    world_size: int
    backend: str | None
    has_gpu: bool
    nonce: str = msgspec.field(default_factory=lambda: uuid.uuid4().hex)
    """It is new for each call, so an address can be used again, and an old message cannot."""


class Admission(msgspec.Struct):
    """Rank 0's answer, which is the same for all."""

    fault: str = ""
    name: str = ""
    backend: str | None = None
    all_have_gpus: bool = False
    on_loopback: bool = False


class _Mailbox:
    """The signed messages of one invitation."""

    def __init__(self, store: Store, key: bytes, nonce: str) -> None:
        self._store, self._nonce = store, nonce
        self._key = hashlib.pbkdf2_hmac("sha256", key, nonce.encode(), _STRETCHING_ROUNDS)

    @property
    def invitation(self) -> str:
        return f"{self._nonce} {self._signature('invitation', b'').decode()}"

    def count(self, more: int = 0) -> int:
        """Return how many claims have been announced, after adding `more`."""
        return self._store.add(f"{self._nonce}/claims", more)

    def post(self, subject: str, message: msgspec.Struct) -> None:
        body = msgspec.json.encode(message)
        self._store.set(f"{self._nonce}/{subject}", (self._signature(subject, body) + b" " + body).decode())

    def read(self, subject: str, kind: type[Signed]) -> Signed | None:
        """Return a message, or None if there is none with the right signature."""
        signature, _, body = _peek(self._store, f"{self._nonce}/{subject}").partition(b" ")
        if not hmac.compare_digest(signature, self._signature(subject, body)):
            return None
        return msgspec.json.decode(body, type=kind)

    def delete(self, subject: str) -> None:
        self._store.delete_key(f"{self._nonce}/{subject}")

    def _signature(self, subject: str, body: bytes) -> bytes:
        return hmac.new(self._key, subject.encode() + b"\n" + body, "sha256").hexdigest().encode()


def claim_rank(store: Store, key: bytes, own: Candidate, deadline: float) -> Admission:
    """Answer rank 0's invitation, and wait for its decision. A process with another key writes nothing."""
    while time.monotonic() < deadline:
        invitation = _peek(store, _INVITATION)
        if invitation == _ABSENT.encode():
            time.sleep(_POLL_SECONDS)
            continue
        mailbox = _Mailbox(store, key, invitation.decode(errors="replace").partition(" ")[0])
        if not hmac.compare_digest(invitation, mailbox.invitation.encode()):
            return Admission(
                f"rank {own.rank} and rank 0 have different keys. If they are of one job, give both the same `key` or "
                f"{KEY_VARIABLE}. If not, give each job an address of its own."
            )
        if admission := _await_answer(store, mailbox, own, deadline):
            return admission
    if store.check([_LAST_GROUP]):
        return Admission(
            f"a group has formed there without this process, so its rank {own.rank} may be claimed twice. Give each "
            "process its own rank, and each job its own address and key."
        )
    return Admission(f"rank {own.rank} got no answer from rank 0 in time. If that is only slow, raise `timeout`.")


def _await_answer(store: Store, mailbox: _Mailbox, own: Candidate, deadline: float) -> Admission | None:
    """Return None if the time runs out, or if rank 0 decides without having seen this claim."""
    subject, invitation = f"claim {mailbox.count(1)}", mailbox.invitation.encode()
    mailbox.post(subject, own)
    try:
        while time.monotonic() < deadline:
            is_open = _peek(store, _INVITATION) == invitation
            admission = mailbox.read(own.nonce, Admission)
            if admission or not is_open:
                return admission
            time.sleep(_POLL_SECONDS)
        return None
    finally:
        mailbox.delete(own.nonce)
        mailbox.delete(subject)  # it is the last, since rank 0 may end the store once it is gone


def admit_ranks(store: Store, key: bytes, own: Candidate, deadline: float, on_loopback: bool) -> Admission:
    """Wait for the other ranks, and give them all the same answer."""
    mailbox = _Mailbox(store, key, own.nonce)
    store.set(_INVITATION, mailbox.invitation)
    try:
        claims = _await_claims(mailbox, own.world_size - 1, deadline)
        everyone = [own, *claims.values()]
        all_have_gpus = all(candidate.has_gpu for candidate in everyone)
        admission = Admission(_fault_among(everyone), f"shardload {own.nonce}", own.backend, all_have_gpus, on_loopback)
        for candidate in claims.values():
            mailbox.post(candidate.nonce, admission)
    finally:
        store.delete_key(_INVITATION)
    if not admission.fault:
        store.set(_LAST_GROUP, own.nonce)
        return admission
    deadline = time.monotonic() + _FAREWELL_SECONDS
    while any(mailbox.read(subject, Candidate) for subject in claims) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return admission


def _await_claims(mailbox: _Mailbox, expected: int, deadline: float) -> dict[str, Candidate]:
    """Return the claims by their subjects, once there are enough or the time has run out."""
    claims: dict[str, Candidate] = {}
    while not _suffice(claims, expected) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        claims = _claims_in(mailbox, claims)
        if _suffice(claims, expected):
            time.sleep(_SETTLE_SECONDS)
            claims = _claims_in(mailbox, {})  # a process that has given up has withdrawn its claim
    return claims


def _suffice(claims: dict[str, Candidate], expected: int) -> bool:
    """A second rank 0 ends the wait, since the ranks that come may then be of either job."""
    return len(claims) >= expected or any(candidate.rank == 0 for candidate in claims.values())


def _claims_in(mailbox: _Mailbox, known: dict[str, Candidate]) -> dict[str, Candidate]:
    subjects = [f"claim {number + 1}" for number in range(mailbox.count())]
    claims = {subject: known.get(subject) or mailbox.read(subject, Candidate) for subject in subjects}
    return {subject: candidate for subject, candidate in claims.items() if candidate}


def _fault_among(everyone: list[Candidate]) -> str:
    """Return why these processes, of which the first is rank 0, are no group, or "" if they are one."""
    first, claimed = everyone[0], set()
    for candidate in everyone:
        if candidate.rank in claimed:
            return (
                f"rank {candidate.rank} is claimed twice. Give each process its own rank, and each job its own address "
                "and key."
            )
        claimed.add(candidate.rank)
        for argument in ("world_size", "backend"):
            given, expected = getattr(candidate, argument), getattr(first, argument)
            if given != expected:
                return f"rank {candidate.rank} gave {argument}={given!r}, and rank 0 gave {expected!r}."
    if absent := sorted(set(range(first.world_size)) - claimed):
        return f"rank {listing(absent)} did not join in time with this key. If it is only slow, raise `timeout`."
    return ""


def _peek(store: Store, name: str) -> bytes:
    """Read a value without changing it. `get` would wait for one that is missing."""
    return store.compare_set(name, _ABSENT, _ABSENT)
