"""What each rank tells the first about its load, and how the first shows it."""

import resource
import sys
from collections import Counter
from pathlib import Path

import msgspec

from shardload.cli.display import expert_summary, say, say_replicated, show_table, size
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
    shapes_vouched: int
    kernel: str
    replicated: tuple[str, ...]
    warnings: list[str] = []
    verify: Verification | None = None


def peak_memory() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Unlike getrusage, this leaves out the peak of the process that started this one.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def show_reports(source: str, layout: Layout, reports: list[RankReport]) -> None:
    say(f"{source} under {layout}, kernel {listing(sorted({report.kernel for report in reports}))}")
    show_table(
        (">rank", "pp/tp/ep/etp", "experts", ">read", ">held", ">time", ">peak memory", ">shapes vouched"),
        (
            (
                report.rank,
                "/".join(map(str, report.position.values())),
                expert_summary(report.experts),
                size(report.bytes_read),
                size(report.bytes_resident),
                f"{report.seconds:.2f} s",
                size(report.peak_memory),
                report.shapes_vouched,
            )
            for report in reports
        ),
    )
    say_replicated(name for report in reports for name in report.replicated)
    verified = {report.rank: report.verify for report in reports if report.verify}
    decoders = sum((Counter(result.decoders) for result in verified.values()), Counter[str]())
    against = ", ".join(f"{count} against {decoder}" for decoder, count in decoders.most_common())
    wrong = [
        f"{name} on rank {rank} ({count} elements)"
        for rank, result in verified.items()
        for name, count in result.differences.items()
    ]
    if wrong:
        say(f"Verification FAILED ({against}). {len(wrong)} tensors differ: {listing(wrong)}.")
    elif verified:
        say(f"Verified: all {decoders.total()} tensors are equal ({against}).")
