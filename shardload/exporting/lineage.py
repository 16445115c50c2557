"""What a model in memory knows beyond its tensors and its config: its class, how it generates, and where it is from."""

import json
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from shardload.checkpoint.adapters import without_adapters
from shardload.checkpoint.checkpoint import Checkpoint, revised
from shardload.checkpoint.locate import HUB_ID, locate
from shardload.checkpoint.tensors import LiveCheckpoint
from shardload.errors import CheckpointError
from shardload.families.config import ModelConfig
from shardload.models.building import LOADED_FROM, is_transformers_model
from shardload.ranks.communicator import Communicator
from shardload.ranks.dtensors import unwrapped
from shardload.storage.directories import Access, Directory
from shardload.storage.folder import CONFIG
from shardload.storage.jsonfile import read_json_object


class Lineage(NamedTuple):
    loaded_from: tuple[str, ...] = ()
    """The folder or Hub id of the model, and then that of its adapter if it was loaded with one."""
    architecture: str = ""
    generation_config: dict[str, Any] | None = None
    generates_by_default: bool = False
    """Its generation config is only what transformers makes of a config, so a release's own is the better one."""

    def applied_to(self, checkpoint: Checkpoint) -> Checkpoint:
        """Return the checkpoint with the model's class in its config, as `save_pretrained` would write it."""
        if not self.architecture:
            return checkpoint
        return revised(checkpoint, checkpoint.config | {"architectures": [self.architecture]})


def lineage_of(comm: Communicator, checkpoint: Checkpoint) -> Lineage:
    """Return that of the first rank that has a model. Every rank must call this."""
    if not isinstance(checkpoint, LiveCheckpoint):
        return Lineage()
    own = _own_lineage(checkpoint)
    has_one = comm.gather(any(own), bool)
    first = has_one.index(True) if any(has_one) else 0
    return comm.gather(own if comm.rank == first else Lineage(), Lineage)[first]


def home_of(lineage: Lineage, model: ModelConfig, check: Callable[[], None]) -> tuple[list[Directory], ModelConfig]:
    """Return the folders that a model was loaded from, and the config there. Raise if it is another model's now."""
    directories = [locate(Communicator(), _pinned(name), Access()) for name in lineage.loaded_from]
    stored = config_in(directories[0], check)
    if not is_same_kind(model, stored):
        raise CheckpointError(f"{directories[0].location} now holds another model.")
    return directories, stored


def config_in(directory: Directory, check: Callable[[], None]) -> ModelConfig:
    return ModelConfig(read_json_object(directory.file(CONFIG), check))


def is_same_kind(first: ModelConfig, second: ModelConfig) -> bool:
    """Return whether two configs have one family and width. One may be only the language model of the other."""
    first_types, second_types = ({name.removesuffix("_text") for name in model.types} for model in (first, second))
    return bool(first_types & second_types) and first.hidden == second.hidden


def _own_lineage(checkpoint: LiveCheckpoint) -> Lineage:
    state = checkpoint.state
    model: Any = without_adapters(unwrapped(state)).model if isinstance(state, nn.Module) else None
    if not is_transformers_model(model):
        return Lineage((checkpoint.model_name,) if checkpoint.model_name else ())
    loaded_from = getattr(model, LOADED_FROM, None) or ((model.name_or_path,) if model.name_or_path else ())
    has_own_config = model.config.model_type == checkpoint.config.get("model_type")
    lineage = Lineage(tuple(map(os.fsdecode, loaded_from)), _architecture_of(model) if has_own_config else "")
    generation = getattr(model, "generation_config", None)
    if generation is None or not model.can_generate():
        return lineage
    settings = json.loads(generation.to_json_string())
    settings.pop("compile_config", None)
    is_untouched = getattr(generation, "_original_object_hash", None) == hash(generation)
    is_default = is_untouched and generation == type(generation).from_model_config(model.config)
    return lineage._replace(generation_config=settings, generates_by_default=is_default)


def _architecture_of(model: Any) -> str:
    """Return the name under which loaders know a model's class. A subclass of the user's, or FSDP's, has none."""
    for base in type(model).__mro__:
        if base.__name__.endswith("PreTrainedModel"):
            break
        if base.__module__.startswith(("transformers.models.", "transformers_modules.")):
            return base.__name__
    return type(model).__name__.removeprefix("FSDP")


def _pinned(name: str) -> str:
    """Return a Hub id with the commit that is cached. A path that has gone must not become a stranger's Hub id."""
    hub_id = HUB_ID.fullmatch(name)
    if os.path.exists(name) or not hub_id:
        return name
    from shardload.storage.hub_cache import CachedCommit  # the Hub's client is slow to import

    cached = CachedCommit.named(hub_id["repository"], hub_id["revision"] or "main")
    if cached is None:
        raise CheckpointError(f"{name} is neither a folder nor in the Hub's cache.")
    return f"{hub_id['repository']}@{cached.commit}"
