"""Accounting for every stored weight, and for every entry of the destination."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.errors import CheckpointError, listing
from shardload.ranks.communicator import Communicator


@dataclass
class Claims:
    """The weights that one rank's destination takes from a checkpoint."""

    read: set[str] = field(default_factory=set)
    """The weights of which this rank holds some part."""
    placed: set[str] = field(default_factory=set)
    """The weights that make up its tensors, including the parts that only other ranks hold."""
    duplicates: dict[str, str] = field(default_factory=dict)
    """Stored copies of tied weights, each with the one that is loaded."""
    missing: list[str] = field(default_factory=list)
    ignores: Callable[[str], bool] = lambda name: False
    advice: str = ""
    """What may help if names are missing."""


def account(
    checkpoint: Checkpoint, claims: Claims, comm: Communicator, strict: bool, left_out: Collection[str] = ()
) -> dict[str, Any]:
    """Return the report's fields. With `strict`, anything unaccounted for on any rank raises on all.

    `left_out` are the weights that this rank has not selected.
    """
    known = claims.placed.union(claims.duplicates, left_out)
    own = (bytes(name in known for name in checkpoint.weights), claims.missing, claims.advice)
    known_by_rank, missing_by_rank, advices = zip(*comm.gather(own, tuple[bytes, list[str], str]), strict=True)
    anywhere = map(any, zip(*known_by_rank, strict=True))
    loaded, elsewhere, unexpected, skipped = [], [], [], {}
    for (name, weight), placed in zip(checkpoint.weights.items(), anywhere, strict=True):
        if name in left_out:
            skipped[name] = "`select` leaves it out"
        elif name in claims.read:
            loaded.append(name)
        elif name in claims.duplicates:
            skipped[name] = f"a copy of {claims.duplicates[name]}, to which it is tied"
        elif placed:
            elsewhere.append(name)
        elif reason := checkpoint.model_config.reason_to_skip(name, weight.role):
            skipped[name] = reason
        elif claims.ignores(name):
            skipped[name] = "the model's class says to ignore it"
        else:
            unexpected.append(name)
    if strict:
        missing = {rank: names for rank, names in enumerate(missing_by_rank) if names}
        _refuse_gaps(checkpoint, missing, unexpected, comm, max(advices))
    names = {"loaded": loaded, "elsewhere": elsewhere, "unexpected": unexpected, "missing": claims.missing}
    return {"skipped": skipped, **{key: tuple(listed) for key, listed in names.items()}}


def _refuse_gaps(
    checkpoint: Checkpoint,
    missing: Mapping[int, list[str]],
    unexpected: Collection[str],
    comm: Communicator,
    advice: str,
) -> None:
    problems = []
    if missing:
        rank = comm.rank if comm.rank in missing else min(missing)
        where = f" on rank {rank}" if comm.size > 1 else ""
        problems.append(f"it has nothing for {len(missing[rank])} of the names{where}: {listing(missing[rank], 4)}")
    if unexpected:
        problems.append(f"{len(unexpected)} of its weights have no place: {listing(unexpected, 4)}")
    if problems:
        advice = advice and f" {advice}"
        if unexpected and comm.group is None:
            advice += " If other ranks hold the rest, pass `group`."
        raise CheckpointError(
            f"{checkpoint.source} does not match the destination: {'; and '.join(problems)}. Nothing was "
            f"written.{advice} With strict=False, what matches is loaded, and the rest is reported."
        )
