"""`shardload.load`: load each rank's shard, and report on all of them from the first."""

import resource
import sys
import time
import warnings
from argparse import Namespace
from collections import Counter
from pathlib import Path

import msgspec

from shardload.cli.display import complain, expert_summary, say, say_replicated, show_json, show_table, size
from shardload.cli.options import dtype_of, layout_of
from shardload.cli.progress import shared_progress
from shardload.errors import LayoutError, listing
from shardload.loading.checkpoint import Checkpoint, open_among
from shardload.loading.shard import Shard, load_plan
from shardload.planning.layout import Layout
from shardload.planning.plan import plan_shard, suggest_layouts
from shardload.ranks.peers import Peers, together
from shardload.ranks.process import default_device
from shardload.verify.oracle import Oracle, count_differences

DIFFERENT = 1


class Verdict(msgspec.Struct):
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
    warnings: list[str]
    verify: Verdict | None


def run(args: Namespace) -> int:
    with together(args.group) as peers:
        with warnings.catch_warnings(record=True) as caught:
            checkpoint, layout, own = _load(args, peers)
        own.warnings = [str(warning.message) for warning in caught]
        reports = peers.gather(own, RankReport)
    different = any(report.verify and report.verify.differences for report in reports)
    if peers.rank == 0:
        for message in dict.fromkeys(message for report in reports for message in report.warnings):
            complain("warning", message)
        if args.json:
            summary = {"source": checkpoint.source, "world_size": layout.world_size}
            verified = not different if args.verify else None
            show_json({**summary, "verified": verified, "ranks": msgspec.to_builtins(reports)})
        else:
            _show(checkpoint, layout, reports)
    return DIFFERENT if different else 0


def _load(args: Namespace, peers: Peers) -> tuple[Checkpoint, Layout, RankReport]:
    started = time.perf_counter()
    layout, dtype = layout_of(args), dtype_of(args)
    checkpoint = open_among(peers, args.checkpoint)
    rank = _rank(args, checkpoint, layout, peers)
    plan = plan_shard(checkpoint, layout, rank, dtype=dtype)
    device = default_device() if args.device in (None, default_device().type) else args.device
    with shared_progress(peers, plan.bytes_read, visible=not args.json) as advance:
        shard = load_plan(checkpoint, layout, plan, peers, started, device, on_progress=advance)
    stored = [weight for weight in checkpoint.weights.values() if weight.shape_source == "stored"]
    report = RankReport(
        rank=rank,
        position=plan.position._asdict(),
        experts=dict(shard.experts),
        tensors=len(shard.tensors),
        bytes_read=shard.report.bytes_read,
        bytes_resident=plan.bytes_resident,
        seconds=shard.report.seconds,
        peak_memory=_peak_memory(),
        shapes_vouched=sum(weight.authority in (peers.rank, None) for weight in stored),
        kernel=shard.report.kernel,
        replicated=shard.report.replicated,
        warnings=[],
        verify=_verify(checkpoint, shard, peers) if args.verify else None,
    )
    return checkpoint, layout, report


def _rank(args: Namespace, checkpoint: Checkpoint, layout: Layout, peers: Peers) -> int:
    if args.rank is not None:
        if peers.size > 1:
            raise LayoutError("--rank is for a process on its own; under torchrun each has its rank. Leave it out.")
        return int(args.rank)
    needed = layout.world_size
    if peers.size % needed:
        plan_shard(checkpoint, layout, 0)  # a layout that can never work is the thing to mend first
        others = suggest_layouts(checkpoint, layout, peers.size) or "Or load one rank's shard with --rank."
        raise LayoutError(
            f"{layout} needs {needed} ranks or a multiple, but this job has {peers.size}. "
            f"Run `torchrun --nproc-per-node {needed} -m shardload.load ...`. {others}"
        )
    return peers.rank


def _verify(checkpoint: Checkpoint, shard: Shard, peers: Peers) -> Verdict:
    oracle, decoders, differences = Oracle(checkpoint.source), Counter[str](), {}
    for name, tensor in shard.tensors.items():
        peers.check()
        whole, decoder = oracle.decode(name, checkpoint.weights[name].shape, tensor.dtype)
        decoders[decoder] += 1
        same_shape = whole.shape == checkpoint.weights[name].shape
        if count := count_differences(tensor, whole, shard.regions[name]) if same_shape else whole.numel():
            differences[name] = count
    return Verdict(dict(decoders), differences)


def _peak_memory() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Unlike getrusage, this leaves out the peak of the process that started this one.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def _show(checkpoint: Checkpoint, layout: Layout, reports: list[RankReport]) -> None:
    say(f"{checkpoint.source} under {layout}, kernel {listing(sorted({each.kernel for each in reports}))}")
    show_table(
        (">rank", "pp/tp/ep/etp", "experts", ">read", ">held", ">time", ">peak memory", ">shapes vouched"),
        (
            (
                each.rank,
                "/".join(map(str, each.position.values())),
                expert_summary(each.experts),
                size(each.bytes_read),
                size(each.bytes_resident),
                f"{each.seconds:.2f} s",
                size(each.peak_memory),
                each.shapes_vouched,
            )
            for each in reports
        ),
    )
    say_replicated(name for each in reports for name in each.replicated)
    verdicts = {each.rank: each.verify for each in reports if each.verify}
    decoders = sum((Counter(each.decoders) for each in verdicts.values()), Counter[str]())
    against = ", ".join(f"{count} against {decoder}" for decoder, count in decoders.most_common())
    wrong = [
        f"{name} on rank {rank} ({count} elements)"
        for rank, verdict in verdicts.items()
        for name, count in verdict.differences.items()
    ]
    if wrong:
        say(f"Verification FAILED ({against}). {len(wrong)} tensors differ: {listing(wrong)}.")
    elif verdicts:
        say(f"Verified: all {decoders.total()} tensors are equal ({against}).")
