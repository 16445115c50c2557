"""`shardload check`: list every problem with a checkpoint. Each step goes on with what the last found sound."""

import math
import os
import re
from argparse import Namespace
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from shardload.checkpoint.adapter_folder import refuse_adapter
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.completeness import check_complete
from shardload.checkpoint.dcp import is_dcp_folder, open_dcp
from shardload.checkpoint.discovery import FileDiscovery
from shardload.checkpoint.expert_counts import count_experts
from shardload.checkpoint.extra_files import Headers, without_extra_files
from shardload.checkpoint.find_weights import find_weights
from shardload.checkpoint.folder import config_files, configs_in, weight_files
from shardload.checkpoint.given_config import given_config
from shardload.checkpoint.side_settings import with_side_settings
from shardload.checkpoint.sizes import check_sizes
from shardload.checkpoint.weight import Weight
from shardload.cli.display import say, show_json
from shardload.cli.options import access_of
from shardload.errors import CheckpointError, Problems
from shardload.families.config import ModelConfig
from shardload.families.names import role_of
from shardload.formats.encoding import unquantized
from shardload.formats.parts import gather_parts
from shardload.formats.registry import method_of
from shardload.ranks.communicator import Communicator
from shardload.sharding.layout import Position
from shardload.sharding.load import load_position
from shardload.sharding.snapshot import Snapshot
from shardload.storage.directories import sha256_of
from shardload.storage.fetching import read_ranges
from shardload.storage.files import File
from shardload.storage.folder import (
    CONFIG,
    PARAMS,
    Folder,
)
from shardload.storage.header import StoredTensor, TensorInfo, check_tensor_count, parse_header, read_headers
from shardload.storage.jsonfile import json_range, parse_json_object

UNSOUND = 1
_ELEMENTS_AT_ONCE = 1 << 25


def run(args: Namespace) -> int:
    discovery = FileDiscovery(Communicator(), args.checkpoint, access_of(args))
    problems, source = diagnose(discovery, args.deep), discovery.directory.location
    if args.json:
        show_json({"source": source, "deep": args.deep, "problems": problems})
    else:
        for problem in problems:
            say(f"- {problem}")
        scope = "" if args.deep else " in its configs, headers and shapes"
        say(f"{source}: {len(problems) or 'no'} problem{'' if len(problems) == 1 else 's'}{scope}.")
    return UNSOUND if problems else 0


def diagnose(discovery: FileDiscovery, deep: bool) -> list[str]:
    """Return every problem in a checkpoint or a snapshot. Runs no collectives."""
    problems = Problems(collect=True)
    check = _check_snapshot if discovery.is_snapshot else _check_dcp if is_dcp_folder(discovery) else _check_checkpoint
    problems.attempt(check, discovery, deep, problems)
    return list(dict.fromkeys(problems.found))


def _check_checkpoint(discovery: FileDiscovery, deep: bool, problems: Problems) -> None:
    def document(name: str) -> dict[str, Any]:
        (file,) = discovery.require([name]).values()
        return parse_json_object(file.path, *read_ranges([json_range(file)]))

    def header(name: str) -> dict[str, StoredTensor]:
        files.update(discovery.require([name]))
        texts = read_headers([files[name]])
        check_tensor_count(files[name].path, texts)
        return parse_header(files[name], *texts)

    directory, attempt, files = discovery.directory, problems.attempt, dict[str, File]()
    refuse_adapter(discovery)
    given = given_config(discovery, has_own=True)
    replaced = {CONFIG, PARAMS} if given else set()
    configs = attempt(lambda: configs_in(config_files(discovery, not given).keys() - replaced, document))
    config, modelopt_config = (given[0] if given else configs[0], configs[1]) if configs else (None, None)
    names, index = attempt(weight_files, discovery, config or {}, document) or (None, None)
    present = [name for name in discovery.entries if name.endswith(".safetensors")]
    headers: Headers = {name: found for name in names or present if (found := attempt(header, name)) is not None}
    complete = names is not None and (index is not None or len(headers) == len(names))
    if index is None:
        headers = without_extra_files(directory.location, headers)
    for file in files.values() if deep else ():
        attempt(_check_sum, file, file.sha256 or _hub_cache_sum(file))

    lost = {name for name, file in (index or {}).items() if name not in headers.get(file, ())}
    problems.found += (
        f"The index puts {name} in {index[name]}, which lacks it."
        for name in sorted(lost)
        if index and index[name] in headers
    )
    sound_index = index and {name: file for name, file in index.items() if name not in lost}
    tensors = attempt(Folder(directory.location, directory, {}, {}, [], sound_index).tensors, headers)
    if tensors is None or config is None or modelopt_config is None:
        return
    config = with_side_settings(discovery, config, tensors)
    weights = _sound_weights(discovery, tensors, lost, config, modelopt_config, complete, problems)
    checkpoint = Checkpoint(directory.location, directory, config, modelopt_config, files, {})
    checkpoint._weights.update(weights)  # opening would stop at an absent expert
    if deep:
        _check_values(checkpoint, problems)


def _check_dcp(discovery: FileDiscovery, deep: bool, problems: Problems) -> None:
    checkpoint = open_dcp(discovery)
    for check in (check_sizes, check_complete):
        check(checkpoint.weights.values(), checkpoint.model_config, problems)
    if deep:
        _check_values(checkpoint, problems)


def _check_values(checkpoint: Checkpoint, problems: Problems) -> None:
    for weight in checkpoint.weights.values():
        problems.attempt(lambda each: _check_finite(each.name, _pieces(checkpoint, each)), weight)


def _sound_weights(
    discovery: FileDiscovery,
    tensors: dict[str, StoredTensor],
    lost: set[str],
    config: dict[str, Any],
    modelopt_config: dict[str, Any],
    complete: bool,
    problems: Problems,
) -> dict[str, Weight]:
    """Return the weights that have no problem, and report the others.

    A weight with a part in `lost` has been reported already. Unless `complete`, files are missing whose contents are
    unknown, so absent layers and experts are not reported.
    """
    model, method = ModelConfig(config), method_of(config, modelopt_config)
    named = gather_parts({**tensors, **{name: TensorInfo(name, torch.float32, ()) for name in lost}})
    whole = (parts.values() for parts in named.values() if not any(part.name in lost for part in parts.values()))
    intact = {part.name: tensors[part.name] for parts in whole for part in parts}
    weights = find_weights(intact, config, method, discovery.owners, discovery.comm, problems)
    check_sizes(weights.values(), model, problems)
    if complete:
        stand_ins = (
            Weight(name, (), unquantized(torch.float32), {}, role_of(name, model.family))
            for name in named.keys() - weights.keys()
        )
        everything = [*weights.values(), *stand_ins]
        count_experts(everything, model, problems)
        check_complete(everything, model, problems)
    return weights


def _pieces(checkpoint: Checkpoint, weight: Weight) -> Iterator[torch.Tensor]:
    height = max(1, _ELEMENTS_AT_ONCE // max(1, math.prod(weight.shape[1:])))
    for top in range(0, weight.shape[0] if weight.shape else 1, height):
        yield checkpoint.read(weight.name, [slice(top, top + height)][: len(weight.shape)])


def _check_finite(name: str, pieces: Iterable[torch.Tensor]) -> None:
    floats = (each if each.element_size() > 1 else each.float() for each in pieces if each.is_floating_point())
    # A sum is quick, and finite only if all its terms are.
    if count := sum(0 if each.sum().isfinite() else int((~each.isfinite()).sum()) for each in floats):
        raise CheckpointError(f"{name} has {count} values that are NaN or infinite. Export or download it again.")


def _hub_cache_sum(file: File) -> str | None:
    """Return the SHA-256 of a file in the Hub's cache, which names each large file's blob by it."""
    match = re.search(r"/blobs/([0-9a-f]{64})$", os.path.realpath(file.path))
    return match and match[1]


def _check_sum(file: File, expected: str | None) -> None:
    if expected is not None and (actual := sha256_of(file)) != expected:
        raise CheckpointError(f"{file.path} has the SHA-256 {actual}, but {expected} was recorded. Get it again.")


def _check_snapshot(discovery: FileDiscovery, deep: bool, problems: Problems) -> None:
    def check_values(position: Position) -> None:
        shard = load_position(discovery.comm, snapshot, snapshot.layout, position, snapshot.options, started=0)
        for name in shard.regions:
            problems.attempt(lambda each: _check_finite(f"{each} at {position}", [shard.decode(each)]), name)

    snapshot = Snapshot(discovery)
    for entry in snapshot.manifest.ranks:
        position = Position(*entry.position)
        if problems.attempt(snapshot.plan, snapshot.layout, position, snapshot.options) and deep:
            problems.attempt(_check_sum, snapshot.file(entry.file), entry.sha256)
            problems.attempt(check_values, position)
