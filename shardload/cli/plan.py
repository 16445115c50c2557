"""`shardload plan`: each rank's memory and experts, with no process group and no weights read."""

from argparse import Namespace
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.open import open_among
from shardload.cli.display import console, expert_summary, id_ranges, say, say_replicated, show_json, show_table, size
from shardload.cli.options import access_of, layout_of, options_of
from shardload.core.memory import collector_paused
from shardload.errors import ShardloadError
from shardload.families.experts import Experts
from shardload.ranks.communicator import Communicator
from shardload.sharding.layout import Layout
from shardload.sharding.plan import LoadOptions, plan_position, sharding_spec
from shardload.sharding.spec import ShardingSpec
from shardload.storage.header import dtype_name

_BAR_WIDTH = 20


def run(args: Namespace) -> int:
    layout, checkpoint = layout_of(args), open_among(Communicator(), args.checkpoint, access_of(args))
    options = options_of(args)
    dtype = checkpoint._resolve_dtype(options.dtype)
    with collector_paused():
        spec = sharding_spec(checkpoint, layout)
        ranks = list(_describe_ranks(spec, options))
    model_bytes, refusal = _model_bytes(checkpoint, layout, dtype, options.packed)
    for each, nbytes in zip(ranks, model_bytes, strict=True):
        each["bytes_from_pretrained"] = nbytes
    replicated = {weight.name for stage in spec.stages for block in stage for weight in block.uncovered()}
    if args.json:
        summary = {"source": checkpoint.source, "world_size": layout.world_size, "dtype": dtype_name(dtype)}
        show_json({**summary, "ranks": ranks, "replicated": sorted(replicated)})
        return 0

    most = max(1, *(each["bytes_resident"] for each in ranks))
    block = "█" if console().encoding.startswith("utf") else "#"
    delivered = f"{'packed, the rest ' if options.packed else ''}as {dtype_name(dtype)}"
    say(f"{checkpoint.source} {delivered} under {layout}: {layout.world_size} rank(s)")
    show_table(
        (">rank", "pp/tp/ep/etp", "layers", "experts", ">reads", ">holds", ">as a model", "memory"),
        (
            (
                each["rank"],
                "/".join(map(str, each["position"].values())),
                id_ranges(each["layers"]),
                expert_summary(each["experts"]),
                size(each["bytes_read"]),
                size(each["bytes_resident"]),
                "" if refusal else size(each["bytes_from_pretrained"]),
                block * round(_BAR_WIDTH * each["bytes_resident"] / most),
            )
            for each in ranks
        ),
    )
    say_replicated(replicated)
    if refusal:
        say(f"from_pretrained would refuse this: {refusal}")
    return 0


def _model_bytes(
    checkpoint: Checkpoint, layout: Layout, dtype: torch.dtype, packed: bool
) -> tuple[Sequence[int | None], str]:
    """Return what `from_pretrained` would hold on each rank, or why it would refuse."""
    from shardload.integrations.transformers.footprint import bytes_by_rank

    try:
        return bytes_by_rank(checkpoint, layout, dtype, packed), ""
    except ShardloadError as error:
        return [None] * layout.world_size, str(error)


def _describe_ranks(spec: ShardingSpec, options: LoadOptions) -> Iterator[dict[str, Any]]:
    """Yield each rank's layers, experts and bytes. Each share of each kind of block is planned only once."""
    numbers: dict[Hashable, int] = {}
    kinds = [[numbers.setdefault(block.signature, len(numbers)) for block in stage] for stage in spec.stages]
    known: dict[Hashable, tuple[int, int]] = {}
    for rank in range(spec.layout.world_size):
        position = spec.layout.position(rank)
        blocks, costs = spec.stages[position.pp], []
        for block, kind in zip(blocks, kinds[position.pp], strict=True):
            key = (kind, (position.ep, position.etp) if isinstance(block, Experts) else position.tp)
            if key not in known:
                plan = plan_position(spec, position, options, [block])
                known[key] = plan.bytes_read, plan.bytes_resident
            costs.append(known[key])
        roles = (block.weights[0].role for block in blocks)
        yield {
            "rank": rank,
            "position": position._asdict(),
            "layers": sorted({role.layer for role in roles if role.layer is not None and not role.mtp}),
            "experts": {each.name: each.slots(spec.layout, position) for each in blocks if isinstance(each, Experts)},
            "bytes_read": sum(read for read, _ in costs),
            "bytes_resident": sum(resident for _, resident in costs),
        }
