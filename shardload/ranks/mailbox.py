"""The messages by which a group forms, in its store. Each is signed with the group's key, which is never sent."""

import hashlib
import hmac
import uuid
from typing import TypeVar

import msgspec
from torch._C._distributed_c10d import Store

from shardload.ranks.tcp_store import peek

KEY_VARIABLE = "SHARDLOAD_JOIN_KEY"
_INVITATION = "shardload/invitation"
_LAST_GROUP = "shardload/last group"
_STRETCHING_ROUNDS = 100_000  # so that a short key is slow to guess from a signature

Signed = TypeVar("Signed", bound=msgspec.Struct)


class Candidate(msgspec.Struct):
    """A process's claim to a rank. It is posted again and again, which shows that the process is alive."""

    rank: int
    world_size: int
    backend: str | None
    nccl_version: str = ""
    """It is empty if the process has no GPU."""
    nonce: str = msgspec.field(default_factory=lambda: uuid.uuid4().hex)
    """It is new for each call, so an address can be used again, and an old message cannot."""
    postings: int = 0
    tried: str = ""
    """The name of the last group that it has finished connecting to, or has failed to with `error`."""
    error: str = ""


class Admission(msgspec.Struct):
    """Rank 0's answer, which is the same for all. Unless there is a `fault`, they connect as the group `name`."""

    fault: str = ""
    culprit: int | None = None
    name: str = ""
    backend: str = "gloo"
    warning: str = ""
    on_loopback: bool = False
    is_formed: bool = False
    """All ranks have connected."""


class Mailbox:
    """The signed messages of one invitation."""

    def __init__(self, store: Store, key: bytes, nonce: str) -> None:
        self._store, self._nonce = store, nonce
        self._key = hashlib.pbkdf2_hmac("sha256", key, nonce.encode(), _STRETCHING_ROUNDS)
        self._invitation = f"{nonce} {self._signature('invitation', b'').decode()}"

    def open(self) -> None:
        self._store.set(_INVITATION, self._invitation)

    def close(self, is_formed: bool) -> None:
        if is_formed:
            self._store.set(_LAST_GROUP, self._nonce)
        self._store.delete_key(_INVITATION)

    def is_open(self) -> bool:
        return self.has_signed(peek(self._store, _INVITATION))

    def has_signed(self, invitation: bytes) -> bool:
        return hmac.compare_digest(invitation, self._invitation.encode())

    def claim_count(self) -> int:
        return self._store.add(f"{self._nonce}/claims", 0)

    def announce_claim(self) -> int:
        """Return the number of a new claim. The first has 1."""
        return self._store.add(f"{self._nonce}/claims", 1)

    def post(self, subject: str, message: msgspec.Struct) -> None:
        body = msgspec.json.encode(message)
        self._store.set(f"{self._nonce}/{subject}", (self._signature(subject, body) + b" " + body).decode())

    def read(self, subject: str, kind: type[Signed]) -> Signed | None:
        """Return a message, or None if there is none with the right signature."""
        signature, _, body = peek(self._store, f"{self._nonce}/{subject}").partition(b" ")
        if not hmac.compare_digest(signature, self._signature(subject, body)):
            return None
        return msgspec.json.decode(body, type=kind)

    def delete(self, subject: str) -> None:
        self._store.delete_key(f"{self._nonce}/{subject}")

    def _signature(self, subject: str, body: bytes) -> bytes:
        return hmac.new(self._key, subject.encode() + b"\n" + body, "sha256").hexdigest().encode()


def invitation_in(store: Store) -> bytes | None:
    """Return the invitation that is open. It starts with its nonce."""
    return peek(store, _INVITATION) or None


def has_formed_before(store: Store) -> bool:
    return store.check([_LAST_GROUP])
