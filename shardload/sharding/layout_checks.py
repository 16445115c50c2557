"""Checking that a layout suits a checkpoint and a job, and suggesting others if it does not."""

from collections.abc import Iterator
from itertools import product

from shardload.checkpoint.checkpoint import Checkpoint, check_whole
from shardload.errors import CheckpointError, LayoutError, listing
from shardload.sharding.layout import Layout
from shardload.sharding.spec import ShardingSpec

_MOST_SUGGESTIONS = 6


def check_layout(layout: object) -> Layout:
    if not isinstance(layout, Layout):
        raise LayoutError(f"`layout` must be a Layout, such as Layout(tp=2), not {layout!r}.")
    return layout


def check_job_size(checkpoint: Checkpoint | None, layout: Layout, ranks: int) -> None:
    if ranks % layout.world_size:
        others = suggest_layouts(checkpoint, layout, ranks) if checkpoint else ""
        raise LayoutError(
            f"{layout} needs {layout.world_size} ranks or a multiple, but this job has {ranks}. Run "
            f"`torchrun --nproc-per-node {layout.world_size}`. {others}".strip()
        )


def sharding_spec(checkpoint: Checkpoint, layout: Layout) -> ShardingSpec:
    """Return how a layout cuts the checkpoint. If the counts do not suit it, the error suggests other layouts."""
    if not isinstance(checkpoint, Checkpoint):
        raise CheckpointError(f"Planning needs an open Checkpoint: pass open_checkpoint({checkpoint!r}).")
    check_layout(layout)
    check_whole(checkpoint)
    try:
        return ShardingSpec(checkpoint, layout)
    except LayoutError as error:
        if layout.expert_map is not None or layout.stage_layers is not None:
            raise
        raise LayoutError(f"{error} {suggest_layouts(checkpoint, layout, layout.world_size)}".strip()) from None


def suggest_layouts(checkpoint: Checkpoint, like: Layout, ranks: int) -> str:
    """Return a sentence that lists layouts of `ranks` ranks that suit the checkpoint, or nothing."""
    working = []
    for layout in _layouts_of(like, ranks, bool(checkpoint.expert_counts)):
        try:
            ShardingSpec(checkpoint, layout)
        except LayoutError:
            continue
        sizes = {"tp": layout.tp, "ep": layout.ep, "pp": layout.pp}
        working.append(" ".join(f"{axis}={size}" for axis, size in sizes.items() if size > 1))
        if len(working) == _MOST_SUGGESTIONS:
            break
    quoted = listing(f"[{suggestion}]" for suggestion in working)
    return f"Layouts of {ranks} ranks that work: {quoted}." if working and ranks > 1 else ""


def _layouts_of(like: Layout, ranks: int, has_experts: bool) -> Iterator[Layout]:
    divisors = [size for size in range(1, min(ranks, 4096) + 1) if ranks % size == 0]
    for pp, tp in product(divisors, reversed(divisors)):
        largest_ep = ranks // pp if has_experts else 1
        for ep in dict.fromkeys((largest_ep, 1)):
            layout = Layout(tp=tp, ep=ep, pp=pp, align=like.align, rules=like.rules, cut_all=like.cut_all)
            if layout.world_size == ranks:
                yield layout
