"""One rank's planning of an exchange among 1,024. The others' messages are made beforehand, from their real plans."""

from contextlib import suppress
from pathlib import Path

from measuring import MIB, best_runs, table

from shardload import Layout, open_checkpoint, plan_shard
from shardload.core.compile import compile_copies
from shardload.core.exchange import Exchange, _Readable
from shardload.ranks.communicator import Communicator
from shardload.ranks.topology import Seat
from shardload.sharding.plan import contents_of

RANKS, RANKS_ON_A_HOST = 1024, 8


class Enough(Exception):
    pass


class AmongMany(Communicator):
    """A rank to which all others say what it says itself, but for their hosts."""

    def gather(self, message, kind, step=None):
        if kind is Seat:
            return [Seat(f"host{rank // RANKS_ON_A_HOST}") for rank in range(self.size)]
        return [message] * self.size


class Recording(AmongMany):
    """A rank that is alone. It stops once it has sent its digest and its needs."""

    def __init__(self) -> None:
        super().__init__()
        self.sent = []

    def gather(self, message, kind, step=None):
        self.sent += [message] if kind is bytes else []
        if len(self.sent) == 2:
            raise Enough
        return super().gather(message, kind)


class Replaying(AmongMany):
    """Rank 0, which hears what the ranks of one replica recorded. The other replicas need the same."""

    def __init__(self, recorded: list[list]) -> None:
        super().__init__()
        self.size = RANKS
        digests, needs = zip(*recorded, strict=True)
        self._replies = [digests * (RANKS // len(digests)), needs + (b"",) * (RANKS - len(needs))]

    def gather(self, message, kind, step=None):
        return self._replies.pop(0) if kind is bytes else super().gather(message, kind)


def exchange_planning(folder: Path, layout: Layout) -> str:
    checkpoint, recorded = open_checkpoint(folder), []
    files = list(checkpoint.files.values())
    access = _Readable([file.version for file in files], {}, True, None)

    def compiled(rank: int, comm: Communicator | None):
        exchange = comm and Exchange(comm, files, [access] * comm.size, read_once=True)
        return compile_copies(contents_of(plan_shard(checkpoint, layout, rank)).copies, exchange=exchange)

    for rank in range(layout.world_size):
        with suppress(Enough):
            compiled(rank, comm := Recording())
        recorded.append(comm.sent)
    work = {"Without an exchange": lambda: compiled(0, None), "With one": lambda: compiled(0, Replaying(recorded))}
    runs = best_runs(work, rounds=3)
    rows = ((name, f"{run.seconds:.2f} s", f"{run.peak_bytes / MIB:.0f} MiB") for name, run in runs.items())
    return table((f"Planning and compiling `{layout}`, for one of 1,024 ranks", "Time", "Peak memory"), rows)
