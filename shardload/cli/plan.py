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
from shardload.cli.options import access_of, form_of, layout_of
from shardload.collector import collector_paused
from shardload.families.experts import Experts
from shardload.loading.checkpoint import open_among
from shardload.planning.costs import Costs
from shardload.planning.layout import Position
from shardload.planning.plan import sharding_spec
from shardload.planning.spec import ShardingSpec
from shardload.ranks.peers import Peers
from shardload.storage.header import dtype_name

_BAR_WIDTH = 20


def run(args: Namespace) -> int:
    layout, checkpoint = layout_of(args), open_among(Peers(), args.checkpoint, access_of(args))
    form = form_of(args)
    dtype = checkpoint.resolve_dtype(form.dtype)
    with collector_paused():
        spec = sharding_spec(checkpoint, layout)
        costs = Costs(spec, form)
        positions = map(layout.position, range(layout.world_size))
        ranks = [
            {"rank": rank, **_described(spec, each), **costs.of(each)._asdict()} for rank, each in enumerate(positions)
        ]
    replicated = {weight.name for stage in spec.stages for block in stage for weight in block.uncovered()}
    if args.json:
        summary = {"source": checkpoint.source, "world_size": layout.world_size, "dtype": dtype_name(dtype)}
        show_json({**summary, "ranks": ranks, "replicated": sorted(replicated)})
        return 0

    most = max(1, *(each["bytes_resident"] for each in ranks))
    block = "█" if console().encoding.startswith("utf") else "#"
    delivered = f"{'packed, the rest ' if form.packed else ''}as {dtype_name(dtype)}"
    say(f"{checkpoint.source} {delivered} under {layout}: {layout.world_size} rank(s)")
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


def _described(spec: ShardingSpec, position: Position) -> dict[str, Any]:
    blocks = spec.stages[position.pp]
    roles = (block.weights[0].role for block in blocks)
    return {
        "position": position._asdict(),
        "layers": sorted({role.layer for role in roles if role.layer is not None and not role.mtp}),
        "experts": {each.name: each.slots(spec.layout, position) for each in blocks if isinstance(each, Experts)},
    }
