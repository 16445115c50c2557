"""Finding a checkpoint's head and embedding, and untying them in its config."""

import copy
from typing import Any

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.weight import Weight
from shardload.families.config import sections_of
from shardload.families.names import Kind


def first_weight(checkpoint: Checkpoint, kind: Kind, leaf: str = "weight") -> Weight | None:
    for weight in checkpoint.weights.values():
        if weight.role.kind is kind and weight.role.leaf == leaf:
            return weight
    return None


def head_tie(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the head's name with the embedding's, if the checkpoint has both."""
    head, embedding = first_weight(checkpoint, Kind.HEAD), first_weight(checkpoint, Kind.EMBEDDING)
    return {head.name: embedding.name} if head and embedding else {}


def untied(config: dict[str, Any]) -> dict[str, Any]:
    config = copy.deepcopy(config)
    for section in sections_of(config):
        section["tie_word_embeddings"] = False  # type: ignore[index]
    return config
