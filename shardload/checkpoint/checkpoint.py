"""An open checkpoint, and the functions on one that are for shardload's own use."""

import copy
import difflib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any

import torch
from msgspec.structs import replace

from shardload.allow import Allow, allowed_now, allowing, refuse
from shardload.boxes import as_box, as_region
from shardload.checkpoint.completeness import check_complete
from shardload.checkpoint.copies import compare_copies
from shardload.checkpoint.expert_counts import count_experts
from shardload.checkpoint.precision import Float32
from shardload.checkpoint.sizes import check_sizes, check_widths
from shardload.checkpoint.stream import Selection, Stream, closed_at_exit, selected_tensors, stream_among
from shardload.checkpoint.weight import Weight
from shardload.checkpoint.weight_table import WeightTable
from shardload.core.calls import Call
from shardload.core.compile import Copy
from shardload.core.destinations import Device, resolve_device
from shardload.core.exchange import Mode
from shardload.core.lazy import lazy
from shardload.core.loader import Loader, run_copies
from shardload.core.memory import allocate
from shardload.core.progress import Progress
from shardload.deferred.block import LazyTensors, lazy_block
from shardload.deferred.queue import CopyQueue
from shardload.errors import CheckpointError, LayoutError
from shardload.families.config import FLOAT_DTYPES, ModelConfig
from shardload.families.names import is_activation_scale
from shardload.ranks.communicator import Communicator, Group, Timeout
from shardload.storage.directories import Directory
from shardload.storage.files import File


class Checkpoint:
    """A checkpoint's `config` and `weights`. It holds no file open and keeps no process group."""

    def __init__(
        self,
        source: str,
        directory: Directory | None,
        config: dict[str, Any],
        modelopt_config: dict[str, Any],
        files: dict[str, File],
        weights: WeightTable | dict[str, Weight],
        *,
        has_own_config: bool = True,
        adapter_directory: Directory | None = None,
        is_stored: bool = False,
        must_be_whole: bool = False,
        is_salvaged: bool = False,
    ) -> None:
        """Only shardload makes one: see `open_checkpoint` and `from_tensors`.

        Args:
            directory: Where its side files are. It is None for tensors in memory.
            has_own_config: Whether `config` is what the directory's config.json says.
            adapter_directory: Where the adapter is that has been merged into it.
            is_stored: Whether its files are safetensors files.
            must_be_whole: Whether it must hold all of its model. One file, or some tensors, may hold a part.
            is_salvaged: Whether `weights` are only the sound ones, of a checkpoint whose problems have been listed.
        """
        if isinstance(weights, dict):
            weights = WeightTable(weights)
        self.source, self.directory, self.files = source, directory, files
        self.config, self.modelopt_config = config, modelopt_config
        self.model_config = ModelConfig(config)
        self.expert_counts: dict[str, int] = {}
        if not is_salvaged:
            self.expert_counts = count_experts(weights, self.model_config)
            check_widths(weights.samples.values(), self.model_config)
        self._weights = weights
        self._has_own_config = has_own_config
        self._adapter_directory = adapter_directory
        self._is_stored = is_stored
        self._needs_whole_check = must_be_whole
        self._float32 = Float32(self.model_config, weights.samples.values())
        self._allowed = allowed_now()

    @property
    def weights(self) -> Mapping[str, Weight]:
        return MappingProxyType(self._weights)

    def read(
        self,
        name: str,
        box: Sequence[slice] | None = None,
        *,
        dtype: torch.dtype | None = None,
        device: Device = None,
    ) -> torch.Tensor:
        """Return one weight, or a box of it, decoded. A box equals that box of the whole, bit for bit."""
        weight = weight_named(self, name)
        region = as_region(as_box(name, weight.shape, box))
        source = lazy(weight, region)
        dtype = delivered_dtype(self, weight, resolve_dtype(self, dtype))
        (tensor,) = allocate([(source.shape, dtype)], resolve_device(device))
        run_copies([Copy(tensor, source)])
        return tensor

    def stream(
        self,
        select: Selection = None,
        *,
        device: Device = None,
        group: Group = None,
        exchange: Mode = "auto",
        timeout: Timeout = None,
        progress: Progress = False,
        allow: Allow = (),
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield each selected tensor under its stored name, unchanged, in storage order, while the next are being read.

        `select` is a function of the stored name, a glob, or several names or globs. With a `group`, every rank of
        it must iterate to the end, and each may select its own. `progress` and `allow` are as for `load_shard`.
        """

        def pairs() -> Stream:
            with Call("stream", self) as call, call.together(group, timeout) as comm:
                self._check_for_engine(comm, select, allow)
                loader = Loader(comm, self.files, exchange, progress=progress)
                yield from stream_among(call, loader, self.source, self._weights, select, resolve_device(device))

        return closed_at_exit(pairs())

    @contextmanager
    def lazy_tensors(
        self,
        select: Selection = None,
        *,
        group: Group = None,
        exchange: Mode = "auto",
        timeout: Timeout = None,
        progress: Progress = False,
        allow: Allow = (),
    ) -> Iterator[LazyTensors]:
        """Give a block the pairs that `stream` yields, as tensors that hold no data, for an engine's `load_weights`.

        A view of one describes a box, and `parameter.copy_(box)` reads only that box. Any other operation reads the
        values. Every copy is complete when the block ends, or before its memory is next used. With a `group`, every
        rank of it must enter the block, and they fail together. `progress` counts the tensors that the block has taken.
        """
        with Call("lazy_tensors", self) as call, call.together(group, timeout) as comm:
            self._check_for_engine(comm, select, allow)
            sources = selected_tensors(self.source, self._weights, select)
            loader = Loader(comm, self.files, exchange, progress=progress)
            with (
                loader.meter.counting(sum(stored.nbytes for stored in sources)) as advance,
                call.phase("reading before and after the block"),
                lazy_block(CopyQueue(loader), sources, advance) as tensors,
                call.phase("the caller's block"),
            ):
                yield tensors
            call.outcome = f"read {tensors.bytes_read:,} bytes, and {tensors.bytes_read_whole:,} had to be read whole"

    def _check_for_engine(self, comm: Communicator, select: Selection, allow: Allow) -> None:
        """An engine would start with whatever it is not given. Only it knows whether it needs a head."""
        check_same_on_all_ranks(self, comm)
        with allowing(allow):
            if select is None:
                check_whole(self, needs_head=False)

    def __repr__(self) -> str:
        return f"Checkpoint({self.source!r}, {len(self._weights)} weights)"


def table_of(checkpoint: Checkpoint) -> WeightTable:
    return checkpoint._weights


def has_own_config(checkpoint: Checkpoint) -> bool:
    """Return whether a checkpoint's `config` is what its directory's config.json says."""
    return checkpoint._has_own_config


def is_stored(checkpoint: Checkpoint) -> bool:
    """Return whether a checkpoint is made of safetensors files. Any other may have the names of a model in memory."""
    return checkpoint._is_stored or checkpoint._adapter_directory is not None


def adapter_directory_of(checkpoint: Checkpoint) -> Directory | None:
    """Return where the adapter is that has been merged into a checkpoint, if one has."""
    return checkpoint._adapter_directory


def version_of(checkpoint: Checkpoint) -> int | None:
    """Return which version of a store a checkpoint is, if it is one."""
    return checkpoint.directory.version if checkpoint.directory else None


def revised(
    checkpoint: Checkpoint, config: dict[str, Any], *, added: Sequence[Weight] = (), dropped: Collection[str] = ()
) -> Checkpoint:
    """Return a checkpoint of the same kind with another config. `added` are weights of another checkpoint."""
    result = copy.copy(checkpoint)
    result.config, result.model_config = config, ModelConfig(config)
    result._has_own_config = checkpoint._has_own_config and config == checkpoint.config
    if dropped:
        kept = {name: weight for name, weight in checkpoint._weights.items() if name not in dropped}
        result._weights = WeightTable(kept)
    if added:
        unused_signature = 1 + max(0, *(weight.signature for weight in checkpoint._weights.values()))
        new = {weight.name: replace(weight, signature=unused_signature + weight.signature) for weight in added}
        files = (part.file for weight in added for part in weight.parts.values())
        result.files = checkpoint.files | {f"added {file.name}": file for file in files}
        result._weights = WeightTable(dict(result._weights.items()) | new)
        result.expert_counts = count_experts(result._weights, result.model_config)
        result._float32 = Float32(result.model_config, result._weights.values())
    return result


def weight_named(checkpoint: Checkpoint, name: str) -> Weight:
    """Return a weight, or raise with the name that was probably meant."""
    weights = checkpoint._weights
    if not isinstance(name, str):
        raise CheckpointError(f"`name` must be the name of one weight, not the {type(name).__name__} {name!r:.80}.")
    if name in weights:
        return weights[name]
    module = name.rpartition(".")[0]
    near = [guess for guess in (f"{name}.weight", f"{module}.weight") if guess in weights]
    near = near or difflib.get_close_matches(name, weights, n=1)
    hint = f"Did you mean {near[0]}?" if near else "`weights` lists them."
    raise CheckpointError(f"{checkpoint.source} has no weight {name}. {hint}")


def check_whole(checkpoint: Checkpoint, needs_head: bool = True) -> None:
    """Refuse a folder that lacks weights, or whose weights are slices. Opening does not, so that it can be seen."""
    if not checkpoint._needs_whole_check:
        return
    # A layer's experts are alike, and opening has counted them.
    weights = [weight for weight in checkpoint._weights.samples.values() if not weight.role.expert]
    try:
        check_sizes(weights, checkpoint.model_config)
        check_complete(weights, checkpoint.model_config, needs_head=needs_head)
    except CheckpointError as error:
        with allowing(checkpoint._allowed):
            refuse("incomplete_model", CheckpointError(f"In {checkpoint.source}: {error}"))
    else:
        checkpoint._needs_whole_check = not needs_head  # a later caller may need the head


def check_same_on_all_ranks(checkpoint: Checkpoint, comm: Communicator) -> None:
    """Refuse ranks that have each opened another model. All must call this."""
    files = checkpoint.files if checkpoint._is_stored else {}
    compare_copies(comm, files, checkpoint._weights)


def resolve_dtype(checkpoint: Checkpoint, dtype: torch.dtype | None) -> torch.dtype:
    """Return the dtype that was asked for, else the config's, else that of most of the stored floats."""
    if dtype is None:
        return checkpoint.model_config.dtype or _commonest_dtype(checkpoint._weights)
    if not isinstance(dtype, torch.dtype) or dtype not in FLOAT_DTYPES.values():
        raise LayoutError(f"dtype must be torch.bfloat16, float16, float32 or float64, not {dtype!r}.")
    return dtype


def delivered_dtype(checkpoint: Checkpoint, weight: Weight, dtype: torch.dtype) -> torch.dtype:
    """Return the dtype that a weight gets when `dtype` is asked for."""
    stored = weight.encoding.codes.dtype
    if weight.encoding.quantized or stored == dtype:
        return dtype
    stays_float32 = stored == torch.float32 and checkpoint._float32.keeps(weight)
    if stays_float32 or not stored.is_floating_point or is_activation_scale(weight.name):
        return stored
    return dtype


def _commonest_dtype(weights: WeightTable) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for weight in weights.samples.values():
        for part in weight.parts.values():
            if part.dtype in FLOAT_DTYPES.values():
                sizes[part.dtype] += part.nbytes * len(weights.like(weight))
    return max(sizes, key=sizes.__getitem__, default=torch.bfloat16)
