"""Multi-token prediction layers, which transformers drops and indexes omit. An export has them, or announces none."""

import copy
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from shardload.checkpoint.checkpoint import Checkpoint, revised
from shardload.checkpoint.discovery import FileDiscovery
from shardload.checkpoint.open import open_among, open_model, read_checkpoint
from shardload.checkpoint.weight import Weight
from shardload.errors import CheckpointError
from shardload.exporting.lineage import Lineage, home_of, is_same_kind
from shardload.families.config import MTP_COUNTS, ModelConfig, sections_of
from shardload.families.names import WeightRole, role_of
from shardload.ranks.communicator import Communicator
from shardload.storage.directories import Directory
from shardload.storage.folder import Folder, left_out
from shardload.storage.header import read_headers
from shardload.storage.header_parser import parse_header

_MTP = re.compile(r"(^|[._-])(mtp|nextn)")


def with_prediction_layers(
    comm: Communicator, checkpoint: Checkpoint, like: Checkpoint | None, lineage: Lineage
) -> Checkpoint:
    """Return a source with the prediction layers of its release, or else with a config that announces none.

    Every rank must call this.
    """
    model = checkpoint.model_config
    counts = [count for key in MTP_COUNTS for count in model.stated(key)]
    if _prediction_weights(checkpoint) or (counts and not any(counts)):
        return checkpoint
    for release in _releases(comm, checkpoint, like, lineage):
        if release is not checkpoint and not _has_same_body(model, release.model_config):
            continue
        weights = _prediction_weights(release) or _unindexed_weights(comm, release)
        # An export like a checkpoint has that one's names, so the source's do not matter.
        if weights and (release is like or _continues_layers(checkpoint, weights)):
            stored = release.model_config
            stated = {key: stored.stated(key)[0] for key in MTP_COUNTS if stored.stated(key)}
            return revised(checkpoint, _with_counts(checkpoint.config, stated), added=weights)
    zeros = {key: 0 for key in MTP_COUNTS if model.stated(key)}
    return revised(checkpoint, _with_counts(checkpoint.config, zeros)) if zeros else checkpoint


def _releases(
    comm: Communicator, checkpoint: Checkpoint, like: Checkpoint | None, lineage: Lineage
) -> Iterator[Checkpoint]:
    """Yield the checkpoints in whose folders the layers may be, the nearest first."""
    yield checkpoint
    if like is not None:
        yield like
    if lineage.loaded_from:
        with warnings.catch_warnings(action="ignore"):  # the load has given them
            location = comm.from_first(lambda: _home_with_layers(lineage, checkpoint.model_config, comm.check), str)
            home = open_among(comm, location) if location else None
        if home is not None:
            yield home


def _home_with_layers(lineage: Lineage, model: ModelConfig, check: Callable[[], None]) -> str:
    """Return where a model was loaded from, if that can still be opened and has prediction layers."""
    with suppress(CheckpointError):
        directories, _ = home_of(lineage, model, check)
        home = open_model(FileDiscovery(Communicator(), directories[0]))
        if _prediction_weights(home) or _unindexed_files(home, directories[0], check):
            return directories[0].location
    return ""


def _prediction_weights(checkpoint: Checkpoint) -> list[Weight]:
    model = checkpoint.model_config
    count = model.size(*MTP_COUNTS) or 0
    return [weight for weight in checkpoint.weights.values() if _predicts(weight.name, weight.role, model, count)]


def _predicts(name: str, role: WeightRole, model: ModelConfig, count: int) -> bool:
    is_past_last = model.layers is not None and role.layer is not None and 0 <= role.layer - model.layers < count
    return role.mtp or is_past_last or (role.layer is None and _MTP.search(name) is not None)


def _unindexed_weights(comm: Communicator, release: Checkpoint) -> list[Weight]:
    directory = release.directory
    if directory is None or directory.chosen:
        return []
    names = comm.from_first(lambda: _unindexed_files(release, directory, comm.check), list[str])
    if not names:
        return []
    folder = Folder(release.source, directory, release.config, release.modelopt_config, names, None)
    return list(read_checkpoint(folder, FileDiscovery(comm, directory)).weights.values())


def _unindexed_files(release: Checkpoint, directory: Directory, check: Callable[[], None]) -> list[str]:
    """Return the files that opening has left out, and that hold nothing but prediction layers."""
    model, found = release.model_config, []
    count = model.size(*MTP_COUNTS) or 0
    for name in left_out(directory.entries(), list(release.files)):
        try:
            file = directory.file(name)
            tensors = parse_header(file, *read_headers([file], check))
        except CheckpointError:
            if _MTP.search(name):
                raise
            continue  # a stray file need not be sound
        if tensors and all(_predicts(tensor, role_of(tensor, model.family), model, count) for tensor in tensors):
            found.append(name)
    return found


def _has_same_body(model: ModelConfig, release: ModelConfig) -> bool:
    sizes = [(config.layers, config.heads, config.experts, config.size("vocab_size")) for config in (model, release)]
    return is_same_kind(model, release) and sizes[0] == sizes[1]


def _continues_layers(checkpoint: Checkpoint, weights: Iterable[Weight]) -> bool:
    """Return whether the prediction layers that are numbered after the model's own are named as the source's are."""

    def prefixes(some: Iterable[Weight]) -> set[str]:
        in_layers = (weight for weight in some if weight.role.layer is not None and not weight.role.mtp)
        return {weight.name.partition(f".{weight.role.layer}.")[0] for weight in in_layers}

    return prefixes(weights) <= prefixes(checkpoint.weights.values())


def _with_counts(config: dict[str, Any], counts: dict[str, Any]) -> dict[str, Any]:
    """Return the config with each count wherever it is stated, or else in the language model's section."""
    changed = copy.deepcopy(config)
    sections: list[Any] = sections_of(changed)
    for key, count in counts.items():
        for section in [section for section in sections if key in section] or sections[:1]:
            section[key] = count
    return changed
