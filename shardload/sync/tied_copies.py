"""Checking that the weights which a destination ties have equal values in the source. Only one of them is sent."""

from collections.abc import Collection, Mapping

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.equal_weights import are_equal_among
from shardload.checkpoint.tensors import LiveCheckpoint
from shardload.errors import CheckpointError
from shardload.ranks.communicator import Communicator
from shardload.ranks.gather_once import gather_once


class TiedCopies:
    """Every rank must create it, which checks once, and then call `check` before each run."""

    def __init__(
        self, comm: Communicator, source: Checkpoint, copies: Mapping[str, str], selected: Collection[str]
    ) -> None:
        """`copies` are the source's weights that this rank's destination drops, each with the one that it keeps."""
        self._comm, self._source = comm, source
        own = [(dropped, kept) for dropped, kept in copies.items() if dropped in selected and dropped != kept]
        self._pairs = sorted({pair for pairs in gather_once(comm, own, list[tuple[str, str]]) for pair in pairs})
        self.check()
        if not isinstance(source, LiveCheckpoint):
            self._pairs = []  # files do not train

    def check(self) -> None:
        weights = self._source.weights
        for dropped, kept in self._pairs:
            if not are_equal_among(self._comm, self._source, weights[dropped], weights[kept]):
                raise CheckpointError(
                    f"The destination ties {dropped} to {kept}, but the source has different values for them, so "
                    f"{dropped} would be lost. Start the server from an export of the trainer, which unties them, or "
                    "train them tied: in peft, that is ensure_weight_tying=True."
                )
