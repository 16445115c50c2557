"""Weights that a config ties, but that a trainer holds apart, so that training may have made them differ."""

from shardload.checkpoint.checkpoint import Checkpoint, is_stored, revised
from shardload.checkpoint.equal_weights import are_equal_among
from shardload.checkpoint.tied_heads import head_tie, untied
from shardload.models.translation import model_of_state
from shardload.ranks.communicator import Communicator


def with_true_ties(comm: Communicator, source: Checkpoint) -> Checkpoint:
    """Return a trainer's state with one copy of each tied weight, or with a config that unties them if they differ.

    All ranks must call this.
    """
    if is_stored(source) or not source.model_config.ties_head:
        return source
    weights = source.weights
    ties = getattr(model_of_state(source), "all_tied_weights_keys", None) or head_tie(source)
    copies = {copy: kept for copy, kept in sorted(ties.items()) if copy in weights and kept in weights}
    if not all(are_equal_among(comm, source, weights[copy], weights[kept]) for copy, kept in copies.items()):
        return revised(source, untied(source.config))
    return revised(source, source.config, dropped=copies)
