"""What each rank tells the first about its load, and how the first shows it."""

import resource
import sys
from collections import Counter
from pathlib import Path

import msgspec

from shardload.cli.display import rank_cells, say, say_replicated, show_table, size
from shardload.errors import listing
from shardload.sharding.layout import Layout


class Verification(msgspec.Struct):
    decoders: dict[str, int]
    """How many tensors each independent decoder checked."""
    differences: dict[str, int]
    """How many elements differ, for each tensor that does."""


class RankReport(msgspec.Struct):
    rank: int
    position: dict[str, int]
    experts: dict[str, tuple[int, ...]]
    tensors: int
    bytes_read: int
    bytes_resident: int
    seconds: float
    peak_memory: int
    shapes_read: int = msgspec.field(name="shapes_vouched")
    """The stored `weight_shape`s that this rank read for all."""
    kernel: str
    replicated: tuple[str, ...]
    warnings: list[str] = []
    verify: Verification | None = None

    @property
    def is_wrong(self) -> bool:
        return bool(self.verify and self.verify.differences)


def peak_memory() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Unlike getrusage, this leaves out the peak of the process that started this one.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def show_reports(source: str, layout: Layout, reports: list[RankReport]) -> None:
    say(f"Loaded {source} under {layout}, with the kernel {listing(sorted({report.kernel for report in reports}))}.")
    has_stored_shapes = any(report.shapes_read for report in reports)
    rows = []
    for report in reports:
        row = rank_cells(layout, report.rank, report.experts) | {
            ">bytes read": size(report.bytes_read),
            ">weights held": size(report.bytes_resident),
            ">time": f"{report.seconds:.2f} s",
            ">peak memory": size(report.peak_memory),
        }
        if has_stored_shapes:
            row[">shapes read"] = report.shapes_read
        rows.append(row)
    show_table(rows)
    say_replicated(name for report in reports for name in report.replicated)
    if verified := {report.rank: report.verify for report in reports if report.verify}:
        _show_verification(verified)


def _show_verification(by_rank: dict[int, Verification]) -> None:
    decoders, wrong = Counter[str](), []
    for rank, verification in by_rank.items():
        decoders.update(verification.decoders)
        for name, count in verification.differences.items():
            wrong.append(f"{name} on rank {rank} ({count} elements)")
    against = ", ".join(f"{count} against {decoder}" for decoder, count in decoders.most_common())
    if wrong:
        say(f"Verification FAILED ({against}). {len(wrong)} tensors differ: {listing(wrong)}.")
    else:
        say(f"Verified: all {decoders.total()} tensors are equal ({against}).")
