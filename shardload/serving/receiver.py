"""A worker's half of an update. Its engine holds generation for as long as `take` lasts."""

import socket
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any, Protocol

import msgspec

from shardload.core.calls import logger
from shardload.errors import LayoutError, RankError, ShardloadError
from shardload.formats.registry import with_quantization
from shardload.ranks.tcp_store import StoreAddress, group_in
from shardload.serving.lines import Hello, Invitation, Line, Order, Outcome, own_release
from shardload.serving.store_receiver import StoreReceiver
from shardload.sync.sync import WeightSync

_DIAL_SECONDS = 10.0


class ServedModel(Protocol):
    """A sync's destination in an engine."""

    config: dict[str, Any]

    def load_delivered(self) -> None: ...


class UpdateReceiver:
    """A worker keeps one, so that the next update from the same trainer reuses the sync."""

    def __init__(self, log: Callable[[str], None] = logger.info) -> None:
        """`log` writes a line into the engine's log."""
        self._log = log
        self._sync: WeightSync | None = None
        self._name = ""
        self._destination: ServedModel | None = None
        self._from_store: StoreReceiver | None = None

    def from_store(self, destination: ServedModel) -> StoreReceiver:
        """A destination serves a sync or a store, and not both."""
        if self._from_store is None or destination is not self._destination:
            self.disconnect()
            self._destination, self._from_store = destination, StoreReceiver(destination, self._log)
        return self._from_store

    def take(self, invitation: Mapping[str, Any], destination: ServedModel, worker: int, workers: int) -> None:
        """Follow the trainer's orders until it hangs up. Raise unless the last has brought the new weights.

        When another server dies during a run, the trainer orders a new sync. So this one answers nobody until it is
        whole again.
        """
        invited = _parsed(invitation)
        if self._from_store or destination is not self._destination:
            self.disconnect()
            self._destination = destination
        config = with_quantization(destination.config, {})
        failure: Exception | None = RankError("The trainer left before it began to send. Nothing was written.")
        with closing(_dial(invited)) as line:
            _tell(line, Hello(invited.token, worker, workers, self._name, config))
            while order := _next_order(line, invited.seconds):
                failure = self._carry_out(order, invited.host)
                if failure is None:
                    destination.load_delivered()
                _tell(line, Outcome() if failure is None else _outcome_of(failure))
        if failure is not None:
            raise failure

    def disconnect(self) -> None:
        if self._from_store:
            self._from_store.wait()
        self._sync, self._name, self._from_store = None, "", None

    def _carry_out(self, order: Order, host: str) -> Exception | None:
        try:
            if meeting := order.meeting:
                self.disconnect()
                terms = meeting.terms
                group = group_in(StoreAddress(host, meeting.port), order.rank, meeting.size, terms.seconds)
                self._sync = WeightSync(
                    self._destination,
                    terms.path,
                    group=group,
                    select=terms.globs,
                    strict=terms.strict,
                    timeout=terms.seconds,
                    allow=terms.allow,
                )
                self._name = order.sync
            assert self._sync is not None
            report = self._sync.run()
            self._log(f"shardload: received {report.bytes_received:,} bytes in {report.seconds:.2f} seconds.")
        except Exception as error:
            logger.debug("An update has failed.", exc_info=True)
            self.disconnect()
            return error
        return None


def _parsed(invitation: Mapping[str, Any]) -> Invitation:
    release = invitation.get("release")
    if release != own_release():
        raise LayoutError(
            f"The trainer has shardload {release}, and this server has {own_release()}. Install the same on both."
        )
    return msgspec.convert(invitation, Invitation)


def _dial(invited: Invitation) -> Line:
    try:
        return Line(socket.create_connection((invited.host, invited.port), _DIAL_SECONDS))
    except OSError as error:
        raise RankError(
            f"{socket.gethostname()} cannot reach the trainer at {invited.host}, port {invited.port}: {error}. If the "
            "trainer still runs, set GLOO_SOCKET_IFNAME there to an interface that the servers can reach, at any port."
        ) from error


def _next_order(line: Line, seconds: float) -> Order | None:
    try:
        return line.receive(Order, seconds)
    except OSError:
        return None


def _tell(line: Line, message: msgspec.Struct) -> None:
    """Whether the trainer still listens makes no difference to the weights."""
    with suppress(OSError):
        line.send(message)


def _outcome_of(error: Exception) -> Outcome:
    message = str(error) if isinstance(error, ShardloadError) else f"{type(error).__name__}: {error}"
    return Outcome(message, isinstance(error, RankError))
