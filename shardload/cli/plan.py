"""`shardload plan`: each rank's memory and experts, with no process group and no weights read."""

from argparse import Namespace
from typing import Any

from shardload.cli.display import (
    console,
    expert_summary,
    id_ranges,
    say,
    say_replicated,
    show_json,
    show_table,
    size,
)
from shardload.cli.options import dtype_of, layout_of
from shardload.loading.checkpoint import open_checkpoint
from shardload.planning.plan import anatomy_of, plan_position
from shardload.storage.header import dtype_name

_BAR_WIDTH = 20


def run(args: Namespace) -> int:
    layout, checkpoint = layout_of(args), open_checkpoint(args.checkpoint)
    anatomy, dtype = anatomy_of(checkpoint, layout), checkpoint.resolve_dtype(dtype_of(args))
    ranks: list[dict[str, Any]] = []
    replicated: set[str] = set()
    for rank in range(layout.world_size):
        plan = plan_position(anatomy, layout.position(rank), dtype, stack_experts=False)
        places = (checkpoint.weights[name].place for name in plan.tensors)
        layers = sorted({place.layer for place in places if place.layer is not None and not place.draft})
        where = {"rank": rank, "position": plan.position._asdict(), "layers": layers, "experts": plan.experts}
        ranks.append({**where, "bytes_read": plan.bytes_read, "bytes_resident": plan.bytes_resident})
        replicated.update(plan.replicated)
    if args.json:
        summary = {"source": checkpoint.source, "world_size": layout.world_size, "dtype": dtype_name(dtype)}
        show_json({**summary, "ranks": ranks, "replicated": sorted(replicated)})
        return 0

    most = max(1, *(each["bytes_resident"] for each in ranks))
    block = "█" if console().encoding.startswith("utf") else "#"
    say(f"{checkpoint.source} as {dtype_name(dtype)} under {layout}: {layout.world_size} rank(s)")
    show_table(
        (">rank", "pp/tp/ep/etp", "layers", "experts", ">reads", ">holds", "memory"),
        (
            (
                each["rank"],
                "/".join(map(str, each["position"].values())),
                id_ranges(each["layers"]),
                expert_summary(each["experts"]),
                size(each["bytes_read"]),
                size(each["bytes_resident"]),
                block * round(_BAR_WIDTH * each["bytes_resident"] / most),
            )
            for each in ranks
        ),
    )
    say_replicated(replicated)
    return 0
