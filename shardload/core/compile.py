"""From copies to a program. Python slices each kind of weight once, and NumPy adds each weight's addresses."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import accumulate
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from shardload.core.destinations import check_sources
from shardload.core.exchange import Exchange
from shardload.core.lazy import LazyTensor
from shardload.core.memory import collector_paused
from shardload.core.quantized import QuantizedTensor
from shardload.core.repack import packed_template
from shardload.core.schedule import BATCH_BYTES, DEFAULT_STAGING_BYTES, Program, buffer_bytes, schedule
from shardload.core.templates import Template, dense_template, memory_of
from shardload.errors import LayoutError
from shardload.kernels.jobs import JOB, Operation
from shardload.storage.header import TensorInfo


class Copy(NamedTuple):
    """`dst[...] = src`. Values are decoded into a tensor, and stay packed in a QuantizedTensor."""

    dst: torch.Tensor | TensorInfo | QuantizedTensor
    """A TensorInfo stands for a contiguous tensor. A program with one can be measured, but not run."""
    src: LazyTensor

    def bound(self, tensors: Mapping[str, torch.Tensor]) -> "Copy":
        """Return the copy with each TensorInfo replaced by the tensor of that name."""
        dst: Any = self.dst
        if not isinstance(dst, QuantizedTensor):
            return Copy(tensors[dst.name], self.src)
        parts = {part: tensors[each.name] for part, each in dst.parts.items()}
        return Copy(QuantizedTensor(dst.name, dst.shape, dst.encoding, parts), self.src)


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
        copies, batch_bytes = list(copies), batch_bytes or BATCH_BYTES
        templates, destinations = _match_templates(copies, min(batch_bytes, buffer_bytes(budget, exchange)))
        used = dict.fromkeys([part.file for template in templates for part in template.stored_parts])
        files = exchange.files if exchange else sorted(used, key=attrgetter("name"))
        check_sources(files, copies)
        # The files lie end to end in one address space, with gaps so that no read spans two.
        starts = dict(zip(files, accumulate((file.size + 1 for file in files), initial=0), strict=False))
        operations: dict[Operation, int] = {}
        sources: list[QuantizedTensor] = []
        jobs = np.concatenate([np.empty(0, JOB), *(each.jobs(operations, sources, starts) for each in templates)])
        program = Program(list(operations), sources, destinations, files, budget, batch_bytes)
        schedule(program, jobs, np.array(list(starts.values()), np.int64), exchange)
        return program


def _match_templates(copies: Sequence[Copy], chunk_bytes: int) -> tuple[list[Template], list[Any]]:
    """Return a template for each kind of piece, with the weights that it is for, and all destination tensors."""
    templates: dict[Hashable, Template] = {}
    destinations: list[Any] = []
    for dst, src in copies:
        if dst.shape != src.shape:
            raise LayoutError(f"The destination of {src} has the shape {tuple(dst.shape)}. Pass one that fits.")
        tensors, form = [dst], None
        if isinstance(dst, QuantizedTensor):
            tensors, form = list(dst.parts.values()), (dst.shape, dst.encoding, *dst.parts)
        memory = tuple(map(memory_of, tensors))
        for piece in src.pieces:
            like = (piece.sources[0].encoding, piece.sources[0].shape) if piece.sources else None
            key = (like, piece.box, piece.place, piece.axes, memory, form)
            if (template := templates.get(key)) is None:
                template = templates[key] = Template(chunk_bytes)
                if isinstance(dst, QuantizedTensor):
                    packed_template(template, dst, piece)
                else:
                    dense_template(template, dst, piece)
            template.use(piece.sources, len(destinations))
        destinations += tensors
    return [each for each in templates.values() if each.rows], destinations
