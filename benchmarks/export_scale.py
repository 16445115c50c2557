"""One rank's planning of a whole export of a trillion weights, from 1,024 trainers: python benchmarks/export_scale.py

The source is that of sync_scale.py. Each other rank's regions are worked out beforehand, and replayed. Where else the
ranks exchange messages, the others say what this one does. No tensor's memory is ever touched.
"""

import math
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from exchanging import AmongMany, Enough
from measuring import table
from sparse import write_sparse
from sync_scale import trainers_source

from shardload import open_checkpoint
from shardload.boxes import Region, ceil_div
from shardload.checkpoint.weight import Weight
from shardload.exporting import export, write
from shardload.exporting.options import ExportOptions
from shardload.quantize import source_layout
from shardload.ranks.communicator import Communicator

RANKS, EXPERT_SHARES = 1024, 64
OPTIONS = ExportOptions()


class Echoing(AmongMany):
    """A rank of many. The others answer as it does, except that `replies` are their messages of bytes, in turn."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self.rank, self.size, self.replies = rank, RANKS, []

    def gather(self, message, kind, step=None):
        return self.replies.pop(0) if self.replies else super().gather(message, kind)


class Recording(Communicator):
    """A rank that is alone. It stops at the second message, which is what it holds."""

    def __init__(self) -> None:
        super().__init__()
        self.sent = []

    def gather(self, message, kind, step=None):
        self.sent.append(message)
        if len(self.sent) == 2:
            raise Enough
        return [message]


def chunk(size: int, count: int, index: int) -> range:
    """Return the indices that torch gives to one of `count` ranks."""
    return range(size)[index * ceil_div(size, count) :][: ceil_div(size, count)]


class Holding:
    """It stands for the reader of another rank."""

    def __init__(self, rank: int) -> None:
        self.rank = rank

    def held_region(self, weight: Weight) -> Region:
        cuts = [(RANKS, self.rank)]
        if len(weight.shape) == 3:
            cuts = list(
                zip((EXPERT_SHARES, RANKS // EXPERT_SHARES), divmod(self.rank, RANKS // EXPERT_SHARES), strict=True)
            )
        cuts += [(1, 0)] * (len(weight.shape) - len(cuts))
        return tuple((chunk(size, *cut),) for size, cut in zip(weight.shape, cuts, strict=True))


def timed_planning(source, form, rank: int, scratch: Path) -> tuple[float, int]:
    """Return the seconds until the first byte would be written, and the number of steps."""
    comm, unrelated_seconds, writers = Echoing(rank), [], []
    layout_init, writer_init = source_layout.SourceLayout.__init__, write.ExportWriter.__init__

    def replayed_layout(layout, comm, weights, reader) -> None:
        started, weights, recorded = time.perf_counter(), list(weights), []
        for other in range(RANKS):
            with suppress(Enough):
                layout_init(layout, recording := Recording(), weights, Holding(other))
            recorded.append(recording.sent)
        comm.replies = [list(messages) for messages in zip(*recorded, strict=True)]
        unrelated_seconds.append(time.perf_counter() - started)
        layout_init(layout, comm, weights, Holding(rank))

    def kept_writer(writer, *arguments) -> None:
        writer_init(writer, *arguments)
        writers.append(writer)

    started = time.perf_counter()
    with (
        patch.object(source_layout.SourceLayout, "__init__", replayed_layout),
        patch.object(write.ExportWriter, "__init__", kept_writer),
        patch.object(export, "AtomicWrite", side_effect=Enough),
        suppress(Enough),
    ):
        export.export_among(comm, source, scratch / "out", form, OPTIONS, overwrite=False, progress=False)
    return time.perf_counter() - started - sum(unrelated_seconds), len(writers[0].pipeline.steps)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch) / "release").mkdir()
        release, rows = open_checkpoint(write_sparse(folder)), []
        for name, form in {"`w4a16`": "w4a16", "Like its int4 release": release}.items():
            with trainers_source(release, 0, RANKS) as source:
                seconds, steps = timed_planning(source, form, 0, Path(scratch))
            rows.append((name, f"{seconds:.1f} s", steps))
    weights = sum(math.prod(weight.shape) for weight in release.weights.values())
    print(table((f"Planning an export of {weights / 1e12:.2f} trillion weights", "Time", "Steps"), rows))
