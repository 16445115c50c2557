"""An open checkpoint."""

import difflib
import os
from collections.abc import Sequence

import torch

from shardload.boxes import as_box
from shardload.catalog.catalog import Catalog
from shardload.catalog.reading import read_catalog
from shardload.catalog.weights import Weight
from shardload.errors import CheckpointError
from shardload.loading.destinations import Device, resolve_device
from shardload.loading.executor import Execution, Fill
from shardload.loading.memory import allocate
from shardload.ranks.peers import Group, Peers, Timeout, together
from shardload.ranks.process import thread_share
from shardload.storage.folder import find_folder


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
        """One weight, or a box of it, decoded. A box equals that box of the whole, bit for bit."""
        weight = self.weight_named(name)
        ranges = as_box(name, weight.shape, box)
        spec = (tuple(map(len, ranges)), self.delivered_dtype(weight, self.resolve_dtype(dtype)))
        (tensor,) = allocate([spec], resolve_device(device))
        Execution([Fill(weight, ranges, tensor)], thread_share()).run()
        return tensor

    def weight_named(self, name: str) -> Weight:
        if name in self._weights:
            return self._weights[name]
        module = str(name).rpartition(".")[0]
        near = [each for each in (f"{name}.weight", f"{module}.weight") if each in self._weights]
        near = near or difflib.get_close_matches(str(name), self._weights, n=1)
        hint = f"Did you mean {near[0]}?" if near else "`weights` lists them."
        raise CheckpointError(f"{self.source} has no weight {name}. {hint}")


Source = str | os.PathLike[str] | Checkpoint


def open_checkpoint(source: Source, *, group: Group = None, timeout: Timeout = None) -> Checkpoint:
    """Open a folder, an index or a safetensors file, reading only its configs, headers and shapes.

    With a `group`, every rank of it must call this: the ranks share out the reading, and fail together.
    `timeout` is how long, in seconds, a slow rank is waited for.
    """
    with together(group, timeout) as peers:
        return open_among(peers, source)


def open_among(peers: Peers, source: Source) -> Checkpoint:
    peers.agree(
        {"whether the source is a path or an open Checkpoint": isinstance(source, Checkpoint)},
        CheckpointError,
    )
    if isinstance(source, Checkpoint):
        return source
    return Checkpoint(*read_catalog(find_folder(source), peers))
