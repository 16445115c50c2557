"""Move model weights between checkpoints, trainers and inference servers, across formats and parallel layouts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardload.errors import CheckpointError, LayoutError, RankError, ShardloadError

if TYPE_CHECKING:
    from shardload.checkpoint.checkpoint import Checkpoint as Checkpoint
    from shardload.checkpoint.open import open_checkpoint as open_checkpoint
    from shardload.checkpoint.state_dicts import resolve_shapes as resolve_shapes
    from shardload.checkpoint.tensors import from_tensors as from_tensors
    from shardload.exporting.export import export_checkpoint as export_checkpoint
    from shardload.into import load_into as load_into
    from shardload.models.dcp import StorageReader as StorageReader
    from shardload.models.targets import Target as Target
    from shardload.ranks.joining import join_group as join_group
    from shardload.serving.servers import Servers as Servers
    from shardload.sharding.layout import Layout as Layout
    from shardload.sharding.layout import Position as Position
    from shardload.sharding.load import load_shard as load_shard
    from shardload.sharding.plan import Plan as Plan
    from shardload.sharding.planner import plan_shard as plan_shard
    from shardload.sharding.shard import Report as Report
    from shardload.sharding.shard import Shard as Shard
    from shardload.sharding.snapshot import save_snapshot as save_snapshot
    from shardload.sync.sync import WeightSync as WeightSync
    from shardload.training.pretrained import from_pretrained as from_pretrained
    from shardload.versioned.follower import WeightFollower as WeightFollower
    from shardload.versioned.publisher import WeightPublisher as WeightPublisher

# Each of these is imported from its module on first use, so that `shardload --help` does not wait for torch.
_MODULES = {
    "Checkpoint": "checkpoint.checkpoint",
    "open_checkpoint": "checkpoint.open",
    "resolve_shapes": "checkpoint.state_dicts",
    "from_tensors": "checkpoint.tensors",
    "export_checkpoint": "exporting.export",
    "StorageReader": "models.dcp",
    "load_into": "into",
    "Target": "models.targets",
    "from_pretrained": "training.pretrained",
    "Layout": "sharding.layout",
    "Position": "sharding.layout",
    "load_shard": "sharding.load",
    "Plan": "sharding.plan",
    "plan_shard": "sharding.planner",
    "Report": "sharding.shard",
    "Shard": "sharding.shard",
    "save_snapshot": "sharding.snapshot",
    "WeightSync": "sync.sync",
    "Servers": "serving.servers",
    "WeightPublisher": "versioned.publisher",
    "WeightFollower": "versioned.follower",
    "join_group": "ranks.joining",
}
__all__ = ["CheckpointError", "LayoutError", "RankError", "ShardloadError", *_MODULES]
__all__.sort()


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'shardload' has no attribute {name!r}")
    return getattr(import_module(f"shardload.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
