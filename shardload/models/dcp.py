"""A reader for `torch.distributed.checkpoint.load`, in place of torch's two for Hugging Face checkpoints."""

import dataclasses
import os
from typing import Any

import torch
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, ReadItem
from torch.futures import Future

from shardload.allow import Allow, allowing
from shardload.boxes import Region
from shardload.checkpoint.adapter_folder import refuse_adapter
from shardload.checkpoint.checkpoint import Checkpoint, resolve_dtype
from shardload.checkpoint.discovery import FileDiscovery
from shardload.checkpoint.equal_weights import same_values
from shardload.checkpoint.folder import find_folder
from shardload.checkpoint.open import Source, read_checkpoint
from shardload.checkpoint.weight import Weight
from shardload.core.calls import logged, phase
from shardload.core.compile import Copy, compile_copies
from shardload.core.destinations import Write, check_apart, writable
from shardload.core.lazy import LazyTensor, lazy
from shardload.core.loader import run_copies
from shardload.core.progress import Meter, Progress
from shardload.core.quantized import unchanged
from shardload.core.run import Runner
from shardload.core.sharing import JobShape, Sharing
from shardload.errors import CheckpointError, LayoutError
from shardload.formats.encoding import WHOLE
from shardload.formats.registry import quantization_config
from shardload.models.filling import check_dtype
from shardload.ranks.communicator import Communicator
from shardload.ranks.dtensors import is_dtensor, local_region, local_tensor
from shardload.ranks.process import thread_share
from shardload.storage.folder import Folder
from shardload.storage.header import TensorInfo


class StorageReader(HuggingFaceStorageReader):
    """Decodes each rank's part of a checkpoint, in any format that shardload reads, straight into its tensors.

    Args:
        path: Anything that `open_checkpoint` takes or returns. It is opened, and so checked, at once.
        thread_count: By default this rank's share of the node's cores.
        target_dtype: Quantized weights are rounded to this on their way into the destination.
        block_size: Needed only where no config gives it. One that contradicts the config is an error.
        progress: As for `load_shard`. With no group to ask, the bar shows the first rank's part.
        allow: The names of refusals to lift. Each such refusal gives its own.
    """

    def __init__(
        self,
        path: Source,
        thread_count: int | None = None,
        target_dtype: torch.dtype = torch.float32,
        block_size: int | None = None,
        *,
        progress: Progress = False,
        allow: Allow = (),
    ) -> None:
        for name, count in (("thread_count", thread_count), ("block_size", block_size)):
            if count is not None and (not isinstance(count, int) or count < 1):
                raise LayoutError(f"{name} must be a whole number of at least 1, not {count!r}.")
        self.block_size, self._meter = block_size, Meter(Communicator(), progress, progress is True)
        with allowing(allow):
            self._open(path)
        # torch would open a file system of its own for an address.
        super().__init__(
            self._checkpoint.source if os.path.exists(self._checkpoint.source) else os.curdir,
            thread_count or thread_share(),
        )
        self.target_dtype = resolve_dtype(self._checkpoint, target_dtype)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        super().reset()
        if checkpoint_id:
            self._open(checkpoint_id)

    def read_metadata(self) -> Metadata:
        entries: dict[str, Any] = {}
        for name, entry in self._entries.items():
            encoding, size = entry.sources[0].encoding, torch.Size(entry.shape)
            properties = TensorProperties(self.target_dtype if encoding.quantized else encoding.codes.dtype)
            entries[name] = TensorStorageMetadata(
                properties, size, [ChunkStorageMetadata(torch.Size([0] * len(size)), size)]
            )
        return Metadata(entries, storage_data={}, storage_meta=StorageMeta(load_id=self.load_id))

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        with logged("StorageReader.read_data", self._checkpoint) as call:
            call.outcome = f"read {self._read(plan, planner):,} bytes"
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _read(self, plan: LoadPlan, planner: LoadPlanner) -> int:
        resolved = [(item, planner.resolve_tensor(item).detach()) for item in plan.items]
        copies: list[Copy] = []
        rounded_twice: list[tuple[torch.Tensor, LazyTensor]] = []
        writes: list[Write] = []
        for item, tensor in resolved:
            name = item.storage_index.fqn
            entry, (into, region) = self._entries[name], _destination(item, tensor, planner)
            weight = entry.sources[0]
            if weight.encoding.quantized or into.dtype != weight.encoding.codes.dtype:
                check_dtype(name, weight, into.dtype)
            direct = not weight.encoding.quantized or self.target_dtype in (into.dtype, torch.float32, torch.float64)
            into = writable(name, into)
            writes.append(Write(name, into, self._checkpoint.weights.get(name), region))
            if into.numel() and direct:
                copies.append(Copy(into, entry.region(region)))
            elif into.numel():
                rounded_twice.append((into, entry.region(region)))
        check_apart(writes, same_values)
        with phase("compiling"):
            program = compile_copies(copies)
            rounded = (Copy(TensorInfo("", self.target_dtype, src.shape), src) for _, src in rounded_twice)
            total = program.bytes_read + sum(compile_copies([copy]).bytes_read for copy in rounded)
        with phase("reading and decoding"), self._meter.counting(total) as advance:
            Runner(program, self.thread_count, sharing=Sharing.on_host(JobShape(), 1, 1)).run(advance)
            for into, src in rounded_twice:
                values = torch.empty_like(into, dtype=self.target_dtype, memory_format=torch.contiguous_format)
                advance(run_copies([Copy(values, src)], self.thread_count).bytes_read)
                into.copy_(values)
        for item, tensor in resolved:
            planner.commit_tensor(item, tensor)
        return total

    def _open(self, source: Source) -> None:
        if not isinstance(source, Checkpoint):
            discovery = FileDiscovery(Communicator(), source)
            refuse_adapter(discovery)
            folder = _with_format(find_folder(discovery, needs_config=False), self.block_size or 128)
            source = read_checkpoint(folder, discovery)
        self._checkpoint, self._entries = source, {}
        for weight in source.weights.values():
            self._check_block_size(weight)
            self._entries.update(_entries_of(weight))

    def _check_block_size(self, weight: Weight) -> None:
        cell = weight.encoding.fields[1].cell if weight.encoding.quantized else (1, 1)
        if self.block_size and not {1, WHOLE} & set(cell) and cell != (self.block_size, self.block_size):
            raise CheckpointError(
                f"block_size is {self.block_size}, but the config gives {weight.name} blocks of {cell[0]} by "
                f"{cell[1]}. Leave block_size out."
            )


def _entries_of(weight: Weight) -> dict[str, LazyTensor]:
    """Return the weight under its own name, and its parts under the names that torch's readers give them."""
    entries = {part.name: lazy(unchanged(part)) for part in weight.parts.values()}
    entries[weight.name] = whole = lazy(weight)
    if weight.encoding.codes.part == "blocks":
        entries[weight.codes.name] = whole.transpose(1, 2)  # decoded, but still (experts, out, in)
    return entries


def _with_format(folder: Folder, block_size: int) -> Folder:
    """Guess the format from the names in the index if no config gives one, as torch's quantized reader does."""
    if quantization_config(folder.config) or folder.modelopt_config:
        return folder
    mxfp4 = any(name.endswith("_blocks") for name in folder.index or ())
    assumed = {"quant_method": "mxfp4"} if mxfp4 else {"quant_method": "fp8", "weight_block_size": [block_size] * 2}
    return dataclasses.replace(folder, config=folder.config | {"quantization_config": assumed})


def _destination(item: ReadItem, tensor: torch.Tensor, planner: LoadPlanner) -> tuple[torch.Tensor, Region]:
    """Return the tensor and the region to read into it.

    A DTensor's region comes from its placements, since torch plans a strided shard as if it were one box.
    """
    held = getattr(planner, "state_dict", {}).get(item.dest_index.fqn)
    is_one_box = is_dtensor(held) and not hasattr(held, "holding")  # our own lists its boxes
    if is_one_box and (local := local_tensor(held)).data_ptr() == tensor.data_ptr():
        return local, local_region(item.dest_index.fqn, held)
    if tensor.shape != item.lengths:
        raise LayoutError(
            f"The planner asks for {item.lengths} of {item.dest_index.fqn}, into a {tensor.shape} tensor."
        )
    return tensor, tuple(
        (range(start, start + size),) for start, size in zip(item.storage_offsets, item.lengths, strict=True)
    )
