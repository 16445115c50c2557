"""A folder that peft saved an adapter in, alone or beside its model."""

from typing import Any, NamedTuple
from urllib.parse import urlsplit

from shardload.allow import is_allowed, refuse
from shardload.checkpoint.discovery import FileDiscovery
from shardload.checkpoint.folder import read_documents
from shardload.errors import CheckpointError
from shardload.storage.directories import Access, LocalDirectory
from shardload.storage.folder import ADAPTER_CONFIG, ADAPTER_FILE, holds_model, model_files
from shardload.storage.jsonfile import parse_json_object

_PICKLED_ADAPTER = "adapter_model.bin"


class AdapterFolder(NamedTuple):
    discovery: FileDiscovery
    settings: dict[str, Any]
    """adapter_config.json."""

    @property
    def location(self) -> str:
        return self.discovery.directory.location

    @property
    def holds_model(self) -> bool:
        return holds_model(self.discovery.entries)

    def refuse_merged_model(self) -> None:
        """Refuse a model that was saved after the adapter beside it, since it may have that adapter in it already."""
        if self.discovery.directory.is_older([ADAPTER_FILE], model_files(self.discovery.entries)):
            error = CheckpointError(
                f"The model in {self.location} is newer than the adapter beside it, which may be merged into it "
                "already. To apply the adapter, move it to a folder of its own."
            )
            refuse("ignored_adapter", error)

    def base(self) -> tuple[str, Access]:
        """Return the source of the model that the adapter names, and the way to reach it."""
        source = self.settings.get("base_model_name_or_path")
        if not source or not isinstance(source, str):
            raise CheckpointError(
                f"{self.location} is a peft adapter that does not name its model. Set base_model_name_or_path in its "
                f"{ADAPTER_CONFIG}."
            )
        # The keys for one server must not go to another that a file names.
        is_local = isinstance(self.discovery.directory, LocalDirectory)
        keeps_keys = is_local or _server_of(source) == _server_of(self.location)
        access = self.discovery.access
        options = access.storage_options if keeps_keys else None
        return source, access._replace(revision=self.settings.get("revision"), subfolder=None, storage_options=options)


def _server_of(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc


def adapter_in(discovery: FileDiscovery) -> AdapterFolder | None:
    """Return the adapter that counts in a source, if there is one. Every rank must call this."""
    entries = discovery.entries
    if ADAPTER_CONFIG not in entries:
        return None
    # A model that was merged and saved may have kept the adapter's config, without its weights.
    has_weights = ADAPTER_FILE in entries or _PICKLED_ADAPTER in entries
    if holds_model(entries) and (is_allowed("ignored_adapter") or not has_weights):
        return None
    files = discovery.require([ADAPTER_CONFIG])
    (text,) = read_documents(discovery, files).values()
    return AdapterFolder(discovery, parse_json_object(files[ADAPTER_CONFIG].path, text))


def refuse_adapter(discovery: FileDiscovery) -> None:
    """Refuse a folder with an adapter, for a call that delivers stored weights and so cannot apply one."""
    adapter = adapter_in(discovery)
    if adapter is None:
        return
    advice = "Load it with from_pretrained, or merge it first with `shardload export`."
    if not adapter.holds_model:
        raise CheckpointError(f"{adapter.location} is a peft adapter for {adapter.base()[0]}, and no model. {advice}")
    problem = f"{adapter.location} holds a peft adapter beside its model, which transformers would apply."
    refuse("ignored_adapter", CheckpointError(f"{problem} {advice}"))
