"""From copies to a program. Python slices each kind of weight once, and NumPy adds each weight's addresses."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace

from shardload.collector import collector_paused
from shardload.core.destinations import check_sources
from shardload.core.exchange import Exchange
from shardload.core.expectations import Expectations
from shardload.core.lazy import LazyTensor, Piece
from shardload.core.program import Program
from shardload.core.quantized import QuantizedTensor
from shardload.core.repack import packed_template
from shardload.core.schedule import BATCH_BYTES, DEFAULT_STAGING_BYTES, buffer_bytes, schedule
from shardload.core.sources import Sources
from shardload.core.templates import Template, dense_template, memory_of
from shardload.errors import CheckpointError, LayoutError
from shardload.kernels.jobs import JOB, Operation
from shardload.storage.files import File
from shardload.storage.header import TensorInfo


class Copy(NamedTuple):
    """`dst[...] = src`. Values are decoded into a tensor, and stay packed in a QuantizedTensor."""

    dst: torch.Tensor | TensorInfo | QuantizedTensor
    """A TensorInfo stands for a contiguous tensor. A program with one can be measured, but not run."""
    src: LazyTensor
    more_sources: Sequence[QuantizedTensor] = ()
    """Further weights like the one in `src`, to be copied in the same way. They compile at almost no cost."""
    more_tensors: Sequence[Any] = ()
    """Their destinations, end to end. Each weight has as many as `dst`, with the same shapes, strides and dtypes."""

    @property
    def tensors(self) -> list[Any]:
        """The tensors of `dst`."""
        return list(self.dst.parts.values()) if isinstance(self.dst, QuantizedTensor) else [self.dst]

    def bound(self, tensors: Mapping[str, torch.Tensor]) -> "Copy":
        """Return the copy with each TensorInfo replaced by the tensor of that name."""
        own = [tensors[info.name] for info in self.tensors]
        more = [tensors[info.name] for info in self.more_tensors]
        return self.into(own)._replace(more_tensors=more)

    def one_by_one(self) -> Iterator["Copy"]:
        """Yield a copy for each weight, for destinations whose strides differ."""
        yield Copy(self.dst, self.src)
        count = len(self.tensors)
        for number, source in enumerate(self.more_sources):
            pieces = [replace(piece, sources=(source,) * len(piece.sources)) for piece in self.src.pieces]
            tensors = self.more_tensors[number * count : (number + 1) * count]
            yield Copy(self.dst, LazyTensor(self.src.shape, pieces)).into(tensors)

    def into(self, tensors: Sequence[Any]) -> "Copy":
        """Return the copy with others in place of `tensors`."""
        if not isinstance(self.dst, QuantizedTensor):
            return self._replace(dst=tensors[0])
        return self._replace(dst=replace(self.dst, parts=dict(zip(self.dst.parts, tensors, strict=True))))


def compile_copies(
    copies: Iterable[Copy],
    staging_bytes: int | None = None,
    exchange: Exchange | None = None,
    batch_bytes: int | None = None,
) -> Program:
    """Check the copies, and return the program that makes them. This reads nothing.

    With an `exchange`, all of its ranks must call this, and they agree on which of them reads what.
    """
    budget = DEFAULT_STAGING_BYTES if staging_bytes is None else staging_bytes
    if not isinstance(budget, int) or budget < 1:
        raise LayoutError(f"staging_bytes must be a positive number of bytes, not {staging_bytes!r}.")
    with collector_paused():
        copies = list(copies)
        batch_bytes = batch_bytes or BATCH_BYTES
        chunk_bytes = min(batch_bytes, buffer_bytes(budget, exchange))
        templates, destinations = _match_templates(copies, chunk_bytes)
        used_files = dict.fromkeys(chain.from_iterable(template.files for template in templates))
        files = exchange.files if exchange else sorted(used_files, key=attrgetter("name"))
        check_sources(files, ((single.tensors, single.src) for copy in copies for single in copy.one_by_one()))
        starts = _file_addresses(files)
        operations: dict[Operation, int] = {}
        sources: Sources[QuantizedTensor] = Sources()
        tables = [template.jobs(operations, sources, starts) for template in templates]
        jobs = np.concatenate([np.empty(0, JOB), *tables])
        program = Program(list(operations), sources, destinations, files, budget, batch_bytes)
        schedule(program, jobs, np.array(list(starts.values()), np.int64), exchange)
        program.expectations = Expectations.of(templates, [*program.received, *program.batches], starts)
        return program


def _file_addresses(files: Sequence[File]) -> dict[File, int]:
    """Lay the files end to end in one address space, with gaps so that no read spans two."""
    starts = accumulate((file.size + 1 for file in files), initial=0)
    return dict(zip(files, starts, strict=False))


def _match_templates(copies: Sequence[Copy], chunk_bytes: int) -> tuple[list[Template], list[Any]]:
    """Return a template for each kind of piece, with the weights that it is for, and all destination tensors."""
    templates: dict[Hashable, Template] = {}
    destinations: list[Any] = []
    for copy in copies:
        dst, src, tensors = copy.dst, copy.src, copy.tensors
        if dst.shape != src.shape:
            raise LayoutError(f"The destination of {src} has the shape {tuple(dst.shape)}. Pass one that fits.")
        packed_form = (dst.shape, dst.encoding, *dst.parts) if isinstance(dst, QuantizedTensor) else None
        memory = tuple(map(memory_of, tensors))
        for piece in src.pieces:
            source_form = (piece.sources[0].encoding, piece.sources[0].shape) if piece.sources else None
            key = (source_form, piece.box, piece.place, piece.axes, memory, packed_form)
            template = templates.get(key)
            if template is None:
                template = templates[key] = _new_template(dst, piece, chunk_bytes)
            template.use(piece.sources, len(destinations))
            if copy.more_sources:
                template.use(copy.more_sources, len(destinations) + len(tensors), len(tensors))
        destinations += (*tensors, *copy.more_tensors)
    return [template for template in templates.values() if template.rows], destinations


def _new_template(dst: torch.Tensor | TensorInfo | QuantizedTensor, piece: Piece, chunk_bytes: int) -> Template:
    if piece.sources and piece.sources[0].encoding.fault:
        raise CheckpointError(f"{piece.sources[0].name} {piece.sources[0].encoding.fault}")
    template = Template(chunk_bytes)
    if isinstance(dst, QuantizedTensor):
        packed_template(template, dst, piece)
    else:
        dense_template(template, dst, piece)
    return template
