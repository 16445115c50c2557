"""The settings of the run that saved a folder. Its arguments are pickled, so none of their own code or classes run."""

import io
import pickle
import zipfile
from typing import Any

import yaml

from shardload.errors import CheckpointError
from shardload.megatron.settings import INTERLEAVING, settings_in

COMMON_FILE, COMMON_KEY, RUN_CONFIG = "common.pt", "common_state/shard_0_1", "run_config.yaml"
MAX_ARGUMENTS_BYTES = 256 << 20


class _Inert(dict[Any, Any]):
    """Stands in for every class and function. It keeps an object's attributes as its items, and nothing else."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *args: object, **options: object) -> None:
        pass

    def __call__(self, *args: object) -> "_Inert":
        return _Inert()

    def __setstate__(self, state: object) -> None:
        for attributes in state if isinstance(state, tuple) else [state]:  # a class with slots has two dicts
            if isinstance(attributes, dict):
                self.update(attributes)

    def extend(self, items: object) -> None:
        pass

    append = add = extend


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Inert

    def persistent_load(self, storage: object) -> None:
        return None


def pickled_settings(path: str, archive: bytes) -> dict[str, Any]:
    """Return the settings in what `torch.save` made of a run's common state."""
    try:
        with zipfile.ZipFile(io.BytesIO(archive)) as members:
            (member,) = (member for member in members.infolist() if member.filename.endswith("/data.pkl"))
            with members.open(member) as stream:
                state = _InertUnpickler(io.BytesIO(stream.read(MAX_ARGUMENTS_BYTES))).load()
        common = state[0] if isinstance(state, list) else state
        return settings_in(common.get("config")) | settings_in(common.get("args"))
    except Exception as error:
        raise _unreadable(path, error) from None


def with_run_config(settings: dict[str, Any], path: str, text: bytes) -> dict[str, Any]:
    """Add the settings of a run_config.yaml. Those who write one put interleaved rows in order as they save."""
    try:
        model = yaml.safe_load(text).get("model") or {}
        merged = settings | settings_in(model) | settings_in(model.get("transformer"))  # newer writers nest most
    except (yaml.YAMLError, AttributeError, RecursionError) as error:
        raise _unreadable(path, error) from None
    return {name: setting for name, setting in merged.items() if name not in INTERLEAVING}


def _unreadable(path: str, error: Exception) -> CheckpointError:
    return CheckpointError(
        f"{path} should have the run's settings, which say what its weights mean, but cannot be read: "
        f"{error!r:.200}. Nothing in it was run. Copy the folder again."
    )
