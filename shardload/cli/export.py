"""`shardload.export`: write a checkpoint in another format."""

import dataclasses
from argparse import Namespace
from itertools import islice

from shardload.checkpoint.open import open_among
from shardload.cli.display import say, show_json, show_table, size
from shardload.cli.options import access_of, rules_of
from shardload.cli.reports import peak_memory
from shardload.core.calls import logged
from shardload.errors import LayoutError, masked_source
from shardload.exporting.export import export_among
from shardload.exporting.options import ExportOptions
from shardload.models.merging import open_merged

_WORST_SHOWN = 5


def run(args: Namespace) -> int:
    if args.revision_like is not None and not args.like:
        raise LayoutError("--revision-like is for the checkpoint of --like. For SOURCE, use --revision.")
    options = ExportOptions(
        group_size=args.group_size,
        symmetric=not args.asymmetric,
        include=args.include,
        ignore=args.ignore,
        rules=rules_of(args),
        max_file_bytes=args.max_file_mb * 10**6,
        search_scales=args.search_scales,
        rounding=args.rounding,
    )
    with logged("shardload export", args.checkpoint) as call, call.together(args.group, args.timeout) as comm:
        access = access_of(args)
        checkpoint = open_merged(comm, args.checkpoint, access)
        format = args.format
        if args.like is not None:
            format = open_among(comm, args.like, access._replace(revision=args.revision_like, cache=False, config=None))
        report = export_among(
            comm, checkpoint, args.destination, format, options, args.overwrite, progress=not args.json
        )
        peak_bytes = comm.gather(peak_memory(), int)
        call.outcome = f"the ranks wrote {report.bytes_written:,} bytes"
    if comm.rank != 0:
        return 0
    if args.json:
        show_json({"destination": args.destination, **dataclasses.asdict(report), "peak_memory": peak_bytes})
        return 0
    say(
        f"Wrote {args.destination} in {report.seconds:.1f} s: {size(report.bytes_written)} in {len(report.files)} "
        f"file(s), from {size(report.source_bytes)}. The largest rank peaked at {size(max(peak_bytes))}."
    )
    if report.kept is not None:
        say(f"Rounding kept {report.kept:.0%} of what the source has changed since {masked_source(args.like)}.")
    title = f"worst of {len(report.errors)} quantized weights"
    worst = islice(report.errors.items(), _WORST_SHOWN)
    show_table([{title: name, ">relative error": f"{error:.2%}"} for name, error in worst])
    return 0
