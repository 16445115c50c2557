"""Give every tensor- or expert-parallel rank exactly its slice of a quantized safetensors checkpoint."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardload.errors import CheckpointError, LayoutError, RankError, ShardloadError

if TYPE_CHECKING:
    from shardload.catalog.state_dicts import resolve_shapes
    from shardload.integrations.dcp import StorageReader
    from shardload.integrations.into import Target, load_into
    from shardload.integrations.pretrained import from_pretrained
    from shardload.loading.checkpoint import Checkpoint, open_checkpoint
    from shardload.loading.report import Report
    from shardload.loading.shard import Shard, load_shard
    from shardload.planning.layout import Layout, Position
    from shardload.planning.plan import Plan, plan_shard

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "Layout",
    "LayoutError",
    "Plan",
    "Position",
    "RankError",
    "Report",
    "Shard",
    "ShardloadError",
    "StorageReader",
    "Target",
    "from_pretrained",
    "load_into",
    "load_shard",
    "open_checkpoint",
    "plan_shard",
    "resolve_shapes",
]

# Imported on first use, so that `shardload --help` does not wait for torch.
_HOMES = {
    "catalog.state_dicts": ("resolve_shapes",),
    "integrations.dcp": ("StorageReader",),
    "integrations.into": ("Target", "load_into"),
    "integrations.pretrained": ("from_pretrained",),
    "loading.checkpoint": ("Checkpoint", "open_checkpoint"),
    "loading.report": ("Report",),
    "loading.shard": ("Shard", "load_shard"),
    "planning.layout": ("Layout", "Position"),
    "planning.plan": ("Plan", "plan_shard"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"shardload.{module}"), name)
    raise AttributeError(f"module 'shardload' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
