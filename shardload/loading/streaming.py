"""Stored tensors, unchanged, for engines that cut them themselves."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase

import torch

from shardload.catalog.catalog import Catalog
from shardload.catalog.weights import stored_as_weight
from shardload.errors import CheckpointError, LayoutError, listing
from shardload.families.names import Kind, WeightRole
from shardload.loading.executor import Execution
from shardload.loading.fills import Fill
from shardload.loading.memory import allocate
from shardload.loading.running import Crew
from shardload.storage.header import StoredTensor

Selection = Callable[[str], object] | str | Iterable[str] | None
PREFETCH_BYTES = 32 << 20


def stream_among(
    crew: Crew, catalog: Catalog, select: Selection, device: torch.device
) -> Generator[tuple[str, torch.Tensor], None, None]:
    """One chunk is read while the last is handed out. Only the calling thread talks to other ranks."""
    parts = (part for weight in catalog.weights.values() for part in weight.parts.values())
    stored = {each.name: each for each in sorted(parts, key=lambda each: (each.file.name, each.offset))}
    own = _selected(catalog.source, stored, select)
    flags = crew.peers.gather(bytes(name in own for name in stored), bytes)
    anywhere = [tensor for tensor, *wanted in zip(stored.values(), *flags, strict=True) if any(wanted)]
    ready: list[tuple[str, torch.Tensor]] = []
    for chunk in _chunks(anywhere):
        execution, coming = reading(crew, [each for each in chunk if each.name in own], device)
        try:
            execution.start()
            while ready:
                yield ready.pop(0)
            execution.run()
        finally:
            execution.stop()
        ready = coming
    while ready:
        yield ready.pop(0)


def reading(
    crew: Crew, stored: list[StoredTensor], device: torch.device
) -> tuple[Execution, list[tuple[str, torch.Tensor]]]:
    """The tensors, and the execution that fills them."""
    tensors = allocate([(each.shape, each.dtype) for each in stored], device)
    fills = [
        Fill(
            stored_as_weight(each, WeightRole(Kind.UNKNOWN), (tensor.numel(),)),
            (range(tensor.numel()),),
            tensor.view(-1),
        )
        for each, tensor in zip(stored, tensors, strict=True)
    ]
    return crew.schedule(fills), [(each.name, tensor) for each, tensor in zip(stored, tensors, strict=True)]


def _selected(source: str, stored: Mapping[str, StoredTensor], select: Selection) -> set[str]:
    if select is None or callable(select):
        return {name for name in stored if select is None or select(name)}
    wanted = [select] if isinstance(select, str) or not isinstance(select, Iterable) else list(select)
    if strays := [each for each in wanted if not isinstance(each, str)]:
        raise LayoutError(
            f"`select` must be a glob, a list of names or globs, or a function of the name, not {strays[0]!r}. "
            "For a regular expression, pass its `.search`."
        )
    matches = {
        each: [each] if each in stored else [name for name in stored if fnmatchcase(name, each)] for each in wanted
    }
    if unmatched := [each for each, names in matches.items() if not names]:
        raise CheckpointError(
            f"{source} stores no tensor that matches {listing(unmatched)}. Select stored names, such as "
            "X.weight_packed, or globs of them."
        )
    return {name for names in matches.values() for name in names}


def _chunks(tensors: list[StoredTensor]) -> Iterator[list[StoredTensor]]:
    chunk: list[StoredTensor] = []
    total = 0
    for tensor in tensors:
        if chunk and total + tensor.nbytes > PREFETCH_BYTES:
            yield chunk
            chunk, total = [], 0
        chunk.append(tensor)
        total += tensor.nbytes
    if chunk:
        yield chunk
