"""`shardload plan`: each rank's memory and experts, with no process group and no weights read."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any

from shardload.checkpoint.checkpoint import Checkpoint, resolve_dtype
from shardload.checkpoint.open import open_among
from shardload.cli import layout_search
from shardload.cli.display import console, delivery, rank_cells, say, say_replicated, show_json, show_table, size
from shardload.cli.options import access_of, layout_of, options_of
from shardload.collector import collector_paused
from shardload.errors import LayoutError, ShardloadError
from shardload.ranks.communicator import Communicator
from shardload.sharding.experts import Experts
from shardload.sharding.layout import Layout
from shardload.sharding.layout_checks import sharding_spec
from shardload.sharding.plan import LoadOptions
from shardload.sharding.sizing import Sizer
from shardload.storage.header import dtype_name

_BAR_WIDTH = 10


def run(args: Namespace) -> int:
    searches = args.ranks is not None or args.memory is not None
    for flag, value in {"--expert-map": args.expert_map, "--stage-layers": args.stage_layers}.items():
        if searches and value is not None:
            raise LayoutError(f"{flag} is for one layout, and --ranks and --memory search many. Leave it out.")
    layout, options = layout_of(args), options_of(args)
    # Importing transformers would set the collector walking all weights many times.
    with collector_paused():
        checkpoint = open_among(Communicator(), args.checkpoint, access_of(args))
        return layout_search.run(args, checkpoint) if searches else _show_ranks(args, checkpoint, layout, options)


def _show_ranks(args: Namespace, checkpoint: Checkpoint, layout: Layout, options: LoadOptions) -> int:
    dtype = resolve_dtype(checkpoint, options.dtype)
    sizer = Sizer(sharding_spec(checkpoint, layout), options)
    ranks = list(_describe_ranks(sizer))
    replicated = sizer.replicated()
    sizes_model = args.as_model or (args.json and not args.shards_only)
    model_bytes: Sequence[int | None] = [None] * layout.world_size
    refusal = ""
    if sizes_model:
        from shardload.training.footprint import bytes_by_rank  # it imports transformers

        try:
            model_bytes = bytes_by_rank(checkpoint, layout, dtype, options.packed)
        except ShardloadError as error:
            refusal = str(error)
    for rank, nbytes in zip(ranks, model_bytes, strict=True):
        rank["bytes_from_pretrained"] = nbytes
    if args.json:
        summary = {"source": checkpoint.source, "world_size": layout.world_size, "dtype": dtype_name(dtype)}
        show_json({**summary, "ranks": ranks, "replicated": replicated})
        return 0

    say(f"{checkpoint.source} {delivery(dtype_name(dtype), options.packed)} under {layout}: {len(ranks)} rank(s)")
    _show_table(layout, ranks)
    say_replicated(replicated)
    if refusal:
        say(f"from_pretrained would refuse this: {refusal}")
    return 0


def _show_table(layout: Layout, ranks: list[dict[str, Any]]) -> None:
    most = max(1, *(rank["bytes_resident"] for rank in ranks))
    block = "█" if console().encoding.startswith("utf") else "#"
    rows = []
    for rank in ranks:
        row = rank_cells(layout, rank["rank"], rank["experts"], rank["layers"])
        row[">bytes read"] = size(rank["bytes_read"])
        row[">weights held"] = size(rank["bytes_resident"])
        row[""] = block * round(_BAR_WIDTH * rank["bytes_resident"] / most)
        if rank["bytes_from_pretrained"] is not None:
            row[">held by from_pretrained"] = size(rank["bytes_from_pretrained"])
        rows.append(row)
    show_table(rows)


def _describe_ranks(sizer: Sizer) -> Iterator[dict[str, Any]]:
    """Yield each rank's layers, experts and bytes."""
    spec, layout = sizer.spec, sizer.spec.layout
    ranks = range(layout.world_size)
    for rank, read, held in zip(ranks, sizer.read(layout, ranks), sizer.held(layout, ranks), strict=True):
        position = layout.position(rank)
        blocks = spec.stages[position.pp]
        roles = (block.weights[0].role for block in blocks)
        yield {
            "rank": rank,
            "position": position._asdict(),
            "layers": sorted({role.layer for role in roles if role.layer is not None and not role.mtp}),
            "experts": {block.name: block.slots(layout, position) for block in blocks if isinstance(block, Experts)},
            "bytes_read": read,
            "bytes_resident": held,
        }
