"""Turning parsed flags into the library's arguments."""

import dataclasses
import json
import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shardload.core.progress import Meter
from shardload.errors import LayoutError, masked_source
from shardload.families.config import FLOAT_DTYPES
from shardload.ranks.communicator import Communicator
from shardload.sharding.layout import Layout
from shardload.sharding.plan import LoadOptions
from shardload.storage.directories import Access
from shardload.storage.fetching import read_ranges
from shardload.storage.files import LocalFile
from shardload.storage.jsonfile import json_range, parse_json

SIZES = ("tp", "ep", "etp", "pp")


def sizes_of(args: Namespace) -> dict[str, int]:
    """Return those of tp, ep, etp and pp that were given."""
    return {axis: getattr(args, axis) for axis in SIZES if getattr(args, axis) is not None}


def layout_of(args: Namespace) -> Layout:
    sizes: dict[str, Any] = sizes_of(args)
    rules = rules_of(args)
    layout = Layout(**sizes, align=args.align, vocab_multiple=args.vocab_multiple, rules=rules, cut_all=args.cut_all)
    expert_map = None if args.expert_map is None else _expert_map(args.expert_map)
    with blaming("--expert-map"):
        layout = dataclasses.replace(layout, expert_map=expert_map)
    with blaming("--stage-layers"):
        return dataclasses.replace(layout, stage_layers=args.stage_layers)


def rules_of(args: Namespace) -> dict[str, str] | None:
    return dict(args.rule) if args.rule else None


@contextmanager
def blaming(flag: str) -> Iterator[None]:
    """Name the flag in the library's refusal of its value."""
    try:
        yield
    except LayoutError as error:
        raise LayoutError(f"argument {flag}: {error}") from None


def access_of(args: Namespace) -> Access:
    return Access(
        args.revision,
        storage_options=dict(args.storage_option),
        cache=args.cache,
        config=existing("--config", args.config),
    )


def existing(flag: str, path: str | None) -> str | None:
    """The parser cannot check this: nodes have different files, and their ranks must fail together."""
    if path is not None and not os.path.exists(os.path.expanduser(path)):
        raise LayoutError(f"argument {flag}: {masked_source(path)} does not exist.")
    return path


def meter_of(args: Namespace, comm: Communicator) -> Meter:
    return Meter(comm, not args.json, first_draws=not args.json)


def options_of(args: Namespace) -> LoadOptions:
    if args.regrid and not args.packed:
        raise LayoutError("--regrid is for packed shards, and dense ones can be cut anywhere. Add --packed.")
    dtype = FLOAT_DTYPES[args.dtype] if args.dtype else None
    return LoadOptions(dtype, args.stack_experts, args.packed, args.regrid)


def _expert_map(text: str) -> Any:
    if text.lstrip().startswith(("[", "{")):
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise LayoutError(f"--expert-map is not valid JSON: {error}.") from None
    path = Path(text).expanduser()
    found = None
    if os.path.exists(path):
        (content,) = read_ranges([json_range(LocalFile(path))])
        found = parse_json(text, content, LayoutError)
    if found is None:
        raise LayoutError(f"--expert-map takes JSON such as '[[0,2],[1,3]]', or a file of it. {text} is neither.")
    return found
