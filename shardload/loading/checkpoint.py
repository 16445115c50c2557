"""An open checkpoint."""

import difflib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from shardload.boxes import as_box
from shardload.catalog.catalog import Catalog
from shardload.catalog.finding import find_folder
from shardload.catalog.reading import read_contents
from shardload.catalog.survey import Survey
from shardload.catalog.weights import Weight
from shardload.collector import collector_paused
from shardload.core.compile import Copy
from shardload.core.destinations import Device, resolve_device
from shardload.core.exchange import Mode
from shardload.core.lazy import lazy
from shardload.core.loader import Loader, run_copies
from shardload.core.memory import allocate
from shardload.errors import CheckpointError
from shardload.loading.streaming import Selection, stream_among
from shardload.ranks.peers import Group, Peers, Timeout, together
from shardload.storage.directories import Access, RemoteDirectory

_COMPARED_BYTES = 16 << 20


class Checkpoint(Catalog):
    """A checkpoint's `config` and `weights`. It holds no file open and keeps no process group."""

    def read(
        self,
        name: str,
        box: Sequence[slice] | None = None,
        *,
        dtype: torch.dtype | None = None,
        device: Device = None,
    ) -> torch.Tensor:
        """Return one weight, or a box of it, decoded. A box equals that box of the whole, bit for bit."""
        weight = self._weight_named(name)
        src = lazy(weight, tuple((each,) for each in as_box(name, weight.shape, box)))
        (tensor,) = allocate(
            [(src.shape, self.delivered_dtype(weight, self.resolve_dtype(dtype)))], resolve_device(device)
        )
        run_copies([Copy(tensor, src)])
        return tensor

    def stream(
        self,
        select: Selection = None,
        *,
        device: Device = None,
        group: Group = None,
        exchange: Mode = "auto",
        timeout: Timeout = None,
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield each selected tensor under its stored name, unchanged, in storage order, while the next are being read.

        `select` is a function of the stored name, a glob, or several names or globs. With a `group`, every rank of
        it must iterate to the end, and each may select its own.
        """
        with together(group, timeout) as peers:
            yield from stream_among(Loader(peers, self.files, exchange), self, select, resolve_device(device))

    def _same_values(self, first: Weight, second: Weight) -> bool:
        """Read both weights, a few rows at a time, until they differ."""
        if first is second or first.shape != second.shape:
            return first is second
        rows = max(1, _COMPARED_BYTES // max(1, 4 * torch.Size(first.shape[1:]).numel()))
        boxes = [[slice(top, top + rows)] for top in range(0, first.shape[0], rows)] if first.shape else [[]]
        return all(
            torch.equal(*(self.read(each.name, box, dtype=torch.float32) for each in (first, second))) for box in boxes
        )

    def _weight_named(self, name: str) -> Weight:
        if not isinstance(name, str):
            raise CheckpointError(f"`name` must be the name of one weight, not the {type(name).__name__} {name!r:.80}.")
        if name in self._weights:
            return self._weights[name]
        module = name.rpartition(".")[0]
        near = [each for each in (f"{name}.weight", f"{module}.weight") if each in self._weights]
        near = near or difflib.get_close_matches(name, self._weights, n=1)
        hint = f"Did you mean {near[0]}?" if near else "`weights` lists them."
        raise CheckpointError(f"{self.source} has no weight {name}. {hint}")


Source = str | os.PathLike[str] | Checkpoint


def open_checkpoint(
    source: Source,
    *,
    group: Group = None,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache: bool = False,
    timeout: Timeout = None,
) -> Checkpoint:
    """Open a checkpoint, reading only its configs, headers and shapes.

    Args:
        source: A folder, an index, a safetensors file, a Hub id, or an s3:// or https:// address.
        group: If given, all of its ranks must call this. They share out the reading, and fail together.
        revision: For a Hub id, a branch, tag or commit. It is pinned once, for all ranks.
        token: For a Hub id. By default that of `hf auth login`, or HF_TOKEN.
        storage_options: For an address, the arguments of obstore's `from_url`, such as an endpoint and keys.
        cache: For a Hub id, first download the weights into huggingface_hub's cache, once a node.
        timeout: How long, in seconds, a slow rank is waited for.
    """
    with together(group, timeout) as peers:
        return open_among(peers, source, Access(revision, token, storage_options, cache))


def survey_among(peers: Peers, source: Source, access: Access | None = None) -> Checkpoint | Survey:
    is_open = isinstance(source, Checkpoint)
    peers.agree({"whether the source is a path or an open Checkpoint": is_open}, CheckpointError)
    if not isinstance(source, Checkpoint):
        return Survey(peers, source, access)
    if access is not None:
        access.check()
        if access.cache and isinstance(source.directory, RemoteDirectory):
            raise CheckpointError(f"{source.source} is open already, so `cache` cannot apply. Pass its Hub id.")
    return source


def open_surveyed(found: Checkpoint | Survey) -> Checkpoint:
    with collector_paused():
        return found if isinstance(found, Checkpoint) else Checkpoint(read_contents(find_folder(found), found))


def open_among(peers: Peers, source: Source, access: Access | None = None) -> Checkpoint:
    return open_surveyed(survey_among(peers, source, access))
