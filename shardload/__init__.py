"""Give every tensor- or expert-parallel rank exactly its slice of a quantized safetensors checkpoint."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardload.errors import CheckpointError, LayoutError, RankError, ShardloadError

if TYPE_CHECKING:
    from shardload.checkpoint.checkpoint import Checkpoint
    from shardload.checkpoint.open import open_checkpoint
    from shardload.checkpoint.state_dicts import resolve_shapes
    from shardload.checkpoint.tensors import from_tensors
    from shardload.exporting.export import export_checkpoint
    from shardload.integrations.dcp import StorageReader
    from shardload.integrations.into import load_into
    from shardload.integrations.targets import Target
    from shardload.integrations.transformers.pretrained import from_pretrained
    from shardload.sharding.layout import Layout, Position
    from shardload.sharding.load import load_shard
    from shardload.sharding.plan import Plan, plan_shard
    from shardload.sharding.shard import Report, Shard
    from shardload.sharding.snapshot import save_snapshot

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
    "checkpoint.state_dicts": ("resolve_shapes",),
    "exporting.export": ("export_checkpoint",),
    "integrations.dcp": ("StorageReader",),
    "integrations.into": ("load_into",),
    "integrations.targets": ("Target",),
    "integrations.transformers.pretrained": ("from_pretrained",),
    "checkpoint.checkpoint": ("Checkpoint",),
    "checkpoint.open": ("open_checkpoint",),
    "sharding.shard": ("Report", "Shard"),
    "sharding.load": ("load_shard",),
    "sharding.snapshot": ("save_snapshot",),
    "checkpoint.tensors": ("from_tensors",),
    "sharding.layout": ("Layout", "Position"),
    "sharding.plan": ("Plan", "plan_shard"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"shardload.{module}"), name)
    raise AttributeError(f"module 'shardload' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
