"""Turning parsed flags into the library's arguments."""

import json
import os
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from shardload.errors import LayoutError
from shardload.families.config import FLOAT_DTYPES
from shardload.sharding.layout import Layout
from shardload.sharding.plan import LoadOptions
from shardload.storage.directories import Access
from shardload.storage.fetching import read_ranges
from shardload.storage.files import LocalFile
from shardload.storage.jsonfile import json_range, parse_json


def layout_of(args: Namespace) -> Layout:
    return Layout(
        tp=args.tp,
        ep=args.ep,
        pp=args.pp,
        etp=args.etp,
        expert_map=None if args.expert_map is None else _expert_map(args.expert_map),
        align=args.align,
        vocab_multiple=args.vocab_multiple,
        stage_layers=args.stage_layers,
        rules=args.rule and dict(args.rule),
        cut_all=args.cut_all,
    )


def access_of(args: Namespace) -> Access:
    return Access(args.revision, storage_options=dict(args.storage_option), cache=args.cache, config=args.config)


def options_of(args: Namespace) -> LoadOptions:
    return LoadOptions(_dtype_of(args), args.stack_experts, args.packed, args.regrid)


def _dtype_of(args: Namespace) -> torch.dtype | None:
    if args.dtype is None:
        return None
    dtype = FLOAT_DTYPES.get(args.dtype.lower().removeprefix("torch."))
    if dtype is None:
        raise LayoutError(f"--dtype must be bfloat16, float16 or float32, not {args.dtype!r}.")
    return dtype


def _expert_map(text: str) -> Any:
    if text.lstrip().startswith(("[", "{")):
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise LayoutError(f"--expert-map is not valid JSON: {error}.") from None
    path = Path(text).expanduser()
    found = (
        parse_json(text, read_ranges([json_range(LocalFile(path))])[0], LayoutError) if os.path.exists(path) else None
    )
    if found is None:
        raise LayoutError(f"--expert-map takes JSON such as '[[0,2],[1,3]]', or a file of it. {text} is neither.")
    return found
