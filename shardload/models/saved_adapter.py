"""Opening a folder that peft saved, and putting its adapter on a model."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from shardload.checkpoint.adapter_folder import AdapterFolder, adapter_in
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.open import Source, discover_files, open_among, open_model, read_checkpoint
from shardload.checkpoint.stream import selected_tensors
from shardload.core.calls import phase
from shardload.core.compile import Copy
from shardload.core.lazy import lazy
from shardload.core.loader import Loader
from shardload.core.quantized import unchanged
from shardload.errors import CheckpointError, ShardloadError, listing
from shardload.ranks.communicator import Communicator
from shardload.storage.directories import Access, Directory
from shardload.storage.files import File
from shardload.storage.folder import ADAPTER_CONFIG, ADAPTER_FILE, Folder
from shardload.versions import require

BY_HAND = (
    "Load the model as it was trained, with its `model_class` and its vocabulary, and call "
    "PeftModel.from_pretrained(model, folder). To export that, pass its merge_and_unload() to from_tensors."
)
PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")
"""The values of `init_lora_weights` that leave the base weight alone. PiSSA and the like take the adapter out of it."""
_NAME = "default"
_PREFIX = "base_model.model."


class SavedAdapter(NamedTuple):
    directory: Directory
    file: File
    settings: Mapping[str, Any]
    tensors: Mapping[str, torch.Tensor]
    base_name: str | None
    """The source of its model, unless that lies beside it."""

    def attach(self, model: Any) -> None:
        """Add the adapter to a transformers model, as transformers' `from_pretrained` does."""
        from peft import PeftConfig, set_peft_model_state_dict

        location = self.directory.location
        tensors = {name.removeprefix(_PREFIX): tensor for name, tensor in self.tensors.items()}
        try:
            config = PeftConfig.from_peft_type(**{**self.settings, "inference_mode": True})
            model.add_adapter(config, _NAME)
            keys = set_peft_model_state_dict(model, tensors, _NAME)
        except ShardloadError:
            raise
        except Exception as error:
            reason = " ".join(str(error).split())
            advice = BY_HAND if "size mismatch" in reason else f"Check its {ADAPTER_CONFIG}."
            raise CheckpointError(
                f"peft cannot put the adapter in {location} on a {type(model).__name__}: {reason:.400}. {advice}"
            ) from error
        absent = _absent(model, keys.missing_keys)
        if keys.unexpected_keys or absent:
            fault = "has no place for" if keys.unexpected_keys else "gets no values for"
            raise CheckpointError(
                f"With the adapter in {location}, a {type(model).__name__} {fault} "
                f"{listing(keys.unexpected_keys or absent, 3)}. {BY_HAND}"
            )


def _absent(model: Any, unloaded: list[str]) -> list[str]:
    """Return the adapter's tensors that got no values. A tied one is loaded through only one of its names."""
    tensors = model.state_dict(keep_vars=True)
    loaded = {id(tensors[name]) for name in tensors.keys() - set(unloaded)}
    return [name for name in unloaded if _NAME in name.split(".") and id(tensors.get(name)) not in loaded]


def open_adapted(
    comm: Communicator, source: Source, access: Access | None = None
) -> tuple[Checkpoint, SavedAdapter | None]:
    """Return a source's model, and its adapter if it has one. Every rank must call this."""
    with phase("opening"):
        found = discover_files(comm, source, access)
        if isinstance(found, Checkpoint):
            return found, None
        if found.chosen == ADAPTER_FILE:
            raise CheckpointError(f"{ADAPTER_FILE} is only a part of an adapter. Give {found.directory.location}.")
        folder = adapter_in(found)
        if folder is None:
            return open_model(found), None
        require("peft", f"The adapter in {folder.location}", "0.22")
        if folder.holds_model:
            folder.refuse_merged_model()
            return open_model(found), _read(folder, None)
        base_name, base_access = folder.base()
        try:
            base = open_among(comm, base_name, base_access)
        except CheckpointError as error:
            raise CheckpointError(
                f"{folder.location} is a peft adapter, and the model that its base_model_name_or_path names cannot be "
                f"opened: {error}"
            ) from None
        return base, _read(folder, base_name)


def _read(folder: AdapterFolder, base_name: str | None) -> SavedAdapter:
    discovery = folder.discovery
    if ADAPTER_FILE not in discovery.entries:
        raise CheckpointError(
            f"{folder.location} is a peft adapter with no {ADAPTER_FILE}. shardload unpickles nothing: save it again "
            "with safe_serialization=True."
        )
    checkpoint = read_checkpoint(Folder(folder.location, discovery.directory, {}, {}, [ADAPTER_FILE], None), discovery)
    stored = selected_tensors(checkpoint.source, checkpoint.weights, None)
    tensors = {tensor.name: torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu") for tensor in stored}
    copies = [Copy(tensors[tensor.name], lazy(unchanged(tensor))) for tensor in stored]
    Loader(discovery.comm, checkpoint.files).compile(copies).run()
    return SavedAdapter(discovery.directory, checkpoint.files[ADAPTER_FILE], folder.settings, tensors, base_name)
