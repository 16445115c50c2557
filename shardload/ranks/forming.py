"""One process's part in forming a group: it reaches the store, claims its rank, and connects when rank 0 says so.

Calls of the store and of gloo block where no signal ends them, so all of this runs on threads that can be abandoned.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from shardload.errors import RankError, warn
from shardload.ranks.admission import OBSTACLE, Doorkeeper
from shardload.ranks.background import Background
from shardload.ranks.groups import first_line
from shardload.ranks.mailbox import KEY_VARIABLE, Admission, Candidate, Mailbox, has_formed_before, invitation_in
from shardload.ranks.open_files import make_room_for_sockets
from shardload.ranks.tcp_store import StoreAddress, is_port_taken
from shardload.ranks.wire import GRACE_SECONDS

Connect = Callable[[Store, Admission], dist.ProcessGroup]
"""It is called again, with another store and name, if a rank is restarted meanwhile."""
_POLL_SECONDS = 0.01
_POLL_SECONDS_PER_RANK = 2e-4
_LONGEST_POLL_SECONDS = 0.5
_KNOCK_SECONDS = 0.1
_WITHDRAW_SECONDS = 0.5


def form_group(
    address: StoreAddress, key: bytes, own: Candidate, seconds: float, connect: Connect, on_loopback: bool = False
) -> tuple[dist.ProcessGroup, Admission]:
    """Return what `connect` made, once it has succeeded on every rank. Only rank 0's `on_loopback` counts."""
    if address.listens_at is not None:
        make_room_for_sockets(3 * own.world_size, own.world_size)  # each rank has two to the store, and one of gloo
    applicant = _Applicant(address, key, own, seconds, connect, on_loopback)
    applying = Background("joining", applicant.apply)
    try:
        applying.start()
        applying.wait(seconds + 2 * GRACE_SECONDS)
        admission = Admission(address.explain_silence(), 0) if applying.running else applying.result()
    finally:
        applicant.cancel()
        applying.wait(_WITHDRAW_SECONDS)
    if admission.fault:
        raise RankError(f"The group at {address} did not form: {admission.fault}", admission.culprit)
    if admission.warning:
        warn(admission.warning, stacklevel=3)
    return applicant.group(), admission


class _Applicant:
    """A process that wants its rank in a group, for `seconds`."""

    def __init__(
        self, address: StoreAddress, key: bytes, own: Candidate, seconds: float, connect: Connect, on_loopback: bool
    ) -> None:
        self._address, self._key, self._own = address, key, own
        self._connect, self._on_loopback = connect, on_loopback
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds
        self._poll_seconds = min(_POLL_SECONDS + own.world_size * _POLL_SECONDS_PER_RANK, _LONGEST_POLL_SECONDS)
        self._cancelled = threading.Event()
        self._attempt = ""
        """The name of the group that `_connecting` makes."""
        self._connecting: Background[dist.ProcessGroup] | None = None

    def apply(self) -> Admission:
        """Return the final answer. If the store is lost, wait for it to come back, as with a restarted rank 0."""
        take_part = self._claim if self._own.rank else self._admit
        while True:
            try:
                return take_part(self._address.open(self._seconds))
            except (RuntimeError, OSError) as error:
                is_host = self._address.listens_at is not None
                if is_host and is_port_taken(error):
                    self._contest()
                if is_host or not self._pause(_KNOCK_SECONDS):
                    return Admission(self._address.explain(error), 0)

    def cancel(self) -> None:
        self._cancelled.set()
        if self._connecting is not None:
            self._connecting.wait(_WITHDRAW_SECONDS)

    def group(self) -> dist.ProcessGroup:
        assert self._connecting is not None
        return self._connecting.result()

    def _admit(self, store: Store) -> Admission:
        mailbox = Mailbox(store, self._key, self._own.nonce)
        doorkeeper = Doorkeeper(mailbox, self._own, self._on_loopback)
        admission = Admission()
        mailbox.open()
        try:
            while not (admission.fault or admission.is_formed) and self._pause(self._poll_seconds):
                self._follow(admission := doorkeeper.decide())
            if not (admission.fault or admission.is_formed or self._cancelled.is_set()):
                admission = doorkeeper.give_up()
        finally:
            mailbox.close(admission.is_formed)
        self._deadline = time.monotonic() + GRACE_SECONDS  # for the others to read the answer before the store ends
        while not doorkeeper.all_have_left() and self._pause(self._poll_seconds):
            pass
        return admission

    def _claim(self, store: Store) -> Admission:
        """Answer rank 0's invitation, and wait for its decision. A process with another key writes nothing."""
        rank = self._own.rank
        while self._pause(self._poll_seconds):
            if (invitation := invitation_in(store)) is None:
                continue
            mailbox = Mailbox(store, self._key, invitation.decode(errors="replace").partition(" ")[0])
            if not mailbox.has_signed(invitation):
                return Admission(
                    f"rank {rank} and rank 0 have different keys. If they are of one job, give both the same `key` or "
                    f"{KEY_VARIABLE}. If not, give each job an address of its own."
                )
            if admission := self._await_answer(mailbox):
                return admission
        late = "rank 0 did not join in time. If it is only slow, raise `timeout`."
        if has_formed_before(store):
            late += (
                f" A group has formed there before, so rank {rank} may be claimed twice: give each process its own "
                "rank, and each job its own address and key."
            )
        return Admission(late, 0)

    def _await_answer(self, mailbox: Mailbox) -> Admission | None:
        """Return None if rank 0 withdraws its invitation with no answer to this claim."""
        subject = f"claim {mailbox.announce_claim()}"
        try:
            while True:
                self._own.postings += 1
                mailbox.post(subject, self._own)
                if not self._pause(self._poll_seconds):
                    return mailbox.read(OBSTACLE, Admission)
                is_open = mailbox.is_open()
                admission = mailbox.read(self._own.nonce, Admission) or Admission()
                if admission.fault or admission.is_formed:
                    return admission
                if not is_open:
                    return None
                self._follow(admission)
        finally:
            with suppress(RuntimeError):
                mailbox.delete(self._own.nonce)
                mailbox.delete(subject)  # it is the last, since rank 0 may end the store once it is gone

    def _follow(self, admission: Admission) -> None:
        """Start connecting to a group that is new, or note in the claim how that has ended."""
        own = self._own
        if admission.name and admission.name != self._attempt:
            self._attempt, own.error = admission.name, ""
            self._connecting = Background("connecting", partial(self._open_and_connect, admission))
            self._connecting.start()
        elif self._connecting is not None and not self._connecting.running and own.tried != self._attempt:
            own.tried = self._attempt
            try:
                self._connecting.result()
            except Exception as error:
                own.error = f"{first_line(error)}."

    def _open_and_connect(self, admission: Admission) -> dist.ProcessGroup:
        """The group gets a connection of its own to the store, since gloo blocks that while it waits for a rank."""
        store = self._address.open(self._seconds)
        ready = f"{admission.name}/ready"
        store.add(ready, 1)
        # Wait here, where the thread can still end. One that wakes within torch while Python exits aborts the process.
        while store.add(ready, 0) < self._own.world_size:
            if self._cancelled.wait(self._poll_seconds) or self._attempt != admission.name:
                raise RuntimeError("The attempt was given up.")
        return self._connect(store, admission)

    def _contest(self) -> None:
        """Tell a rank 0 that waits at this address with the same key that it has a twin, whose ranks may come to it."""
        address = replace(self._address, listens_at=None)
        twin = _Applicant(address, self._key, self._own, GRACE_SECONDS, self._connect, self._on_loopback)
        claiming = Background("joining", lambda: twin._claim(address.open(GRACE_SECONDS)))
        claiming.start()
        claiming.wait(GRACE_SECONDS + _WITHDRAW_SECONDS)

    def _pause(self, seconds: float) -> bool:
        """Sleep, and return whether to go on."""
        return not self._cancelled.wait(seconds) and time.monotonic() < self._deadline
