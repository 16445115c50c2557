"""Give every tensor- or expert-parallel rank exactly its slice of a quantized safetensors checkpoint."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardload.errors import CheckpointError, LayoutError, RankError, ShardloadError

if TYPE_CHECKING:
    from shardload.catalog.state_dicts import resolve_shapes
    from shardload.exporting.export import export_checkpoint
    from shardload.integrations.dcp import StorageReader
    from shardload.integrations.into import load_into
    from shardload.integrations.pretrained import from_pretrained
    from shardload.integrations.targets import Target
    from shardload.loading.checkpoint import Checkpoint, open_checkpoint
    from shardload.loading.report import Report
    from shardload.loading.shard import Shard
    from shardload.loading.sharding import load_shard
    from shardload.loading.snapshots import save_snapshot
    from shardload.loading.tensors import from_tensors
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
    "export_checkpoint",
    "from_pretrained",
    "from_tensors",
    "load_into",
    "load_shard",
    "open_checkpoint",
    "plan_shard",
    "resolve_shapes",
    "save_snapshot",
]

# Imported on first use, so that `shardload --help` does not wait for torch.
_HOMES = {
    "catalog.state_dicts": ("resolve_shapes",),
    "exporting.export": ("export_checkpoint",),
    "integrations.dcp": ("StorageReader",),
    "integrations.into": ("load_into",),
    "integrations.targets": ("Target",),
    "integrations.pretrained": ("from_pretrained",),
    "loading.checkpoint": ("Checkpoint", "open_checkpoint"),
    "loading.report": ("Report",),
    "loading.shard": ("Shard",),
    "loading.sharding": ("load_shard",),
    "loading.snapshots": ("save_snapshot",),
    "loading.tensors": ("from_tensors",),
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
