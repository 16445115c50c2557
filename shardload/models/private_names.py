"""Checking that another library still has the private names that shardload uses. docs/architecture.md lists them."""

from collections.abc import Iterable
from importlib import import_module

from shardload.errors import ShardloadError

MODEL_NAMES = ("_from_config", "_get_dtype_plan", "_init_weights", "_keys_to_ignore_on_load_unexpected")
"""What building and filling a model needs of transformers' `PreTrainedModel`."""


def require_names(library: str, owner: object, names: Iterable[str]) -> None:
    """Raise if a private name is gone. To go on without it could lose state, or train on the wrong batches."""
    for name in names:
        if not hasattr(owner, name):
            holder = owner if hasattr(owner, "__name__") else type(owner)
            raise ShardloadError(
                f"{library} {import_module(library).__version__} has no {holder.__name__}."
                f"{name}, which shardload needs for this model. Upgrade shardload, or install an earlier {library}."
            )
