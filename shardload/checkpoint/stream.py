"""Streaming stored tensors unchanged, for engines that cut them themselves."""

import atexit
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from operator import attrgetter
from weakref import WeakSet

import torch

from shardload.boxes import Shape
from shardload.checkpoint.weight import Weight
from shardload.core.calls import Call
from shardload.core.compile import Copy
from shardload.core.lazy import lazy
from shardload.core.loader import Loader
from shardload.core.memory import allocate
from shardload.core.quantized import QuantizedTensor, unchanged
from shardload.core.tiles import batches
from shardload.errors import CheckpointError, LayoutError, listing
from shardload.storage.header import StoredTensor

Selection = Callable[[str], object] | str | Iterable[str] | None
Stream = Generator[tuple[str, torch.Tensor], None, None]
PREFETCH_BYTES = 32 << 20
_streams: WeakSet[Stream] = WeakSet()


def closed_at_exit(stream: Stream) -> Stream:
    """Python may otherwise close an abandoned stream only after it has cleared the modules that the stream uses."""
    _streams.add(stream)
    return stream


@atexit.register
def _close_streams() -> None:
    for stream in list(_streams):
        with suppress(ValueError):  # a daemon thread is reading it
            stream.close()


def stream_among(
    call: Call, loader: Loader, source: str, weights: Mapping[str, Weight], select: Selection, device: torch.device
) -> Stream:
    """Yield the tensors of one batch while the next is read. Only the calling thread talks to other ranks."""
    stored = _in_storage_order(weights)
    own = _selected(source, stored, select)
    flags = loader.comm.gather(bytes(name in own for name in stored), bytes)
    # All ranks cut the same batches, from the tensors that any of them selects.
    anywhere = [tensor for tensor, *by_rank in zip(stored.values(), *flags, strict=True) if any(by_rank)]
    ready: list[tuple[str, torch.Tensor]] = []
    total = sum(stored[name].nbytes for name in own)
    call.outcome = f"gave {len(own):,} tensors of {total:,} bytes"

    def hand_over() -> Iterator[tuple[str, torch.Tensor]]:
        with call.phase("the caller's loop"):
            while ready:
                advance(ready[0][1].nbytes)
                yield ready.pop(0)

    with loader.meter.counting(total) as advance:
        for batch in batches(anywhere, attrgetter("nbytes"), PREFETCH_BYTES):
            wanted = [part for part in batch if part.name in own]
            with call.phase("allocating and compiling"):
                tensors = allocate([(part.shape, part.dtype) for part in wanted], device)
                runner = loader.compile(_copies(wanted, tensors))
            try:
                runner.start()
                yield from hand_over()
                with call.phase("reading"):
                    runner.run()
            finally:
                runner.stop()
            ready += [(part.name, tensor) for part, tensor in zip(wanted, tensors, strict=True)]
            del runner, tensors  # each tensor is freed as soon as the caller drops it
        yield from hand_over()


def _copies(stored: list[StoredTensor], tensors: list[torch.Tensor]) -> Iterator[Copy]:
    """Yield one copy for all tensors of each dtype and shape."""
    alike: dict[tuple[torch.dtype, Shape], list[tuple[QuantizedTensor, torch.Tensor]]] = {}
    for part, tensor in zip(stored, tensors, strict=True):
        alike.setdefault((part.dtype, part.shape), []).append((unchanged(part), tensor))
    for pairs in alike.values():
        sources, destinations = zip(*pairs, strict=True)
        yield Copy(destinations[0], lazy(sources[0]), sources[1:], destinations[1:])


def selected_tensors(source: str, weights: Mapping[str, Weight], select: Selection) -> list[StoredTensor]:
    stored = _in_storage_order(weights)
    own = _selected(source, stored, select)
    return [tensor for name, tensor in stored.items() if name in own]


def _in_storage_order(weights: Mapping[str, Weight]) -> dict[str, StoredTensor]:
    parts = (part for weight in weights.values() for part in weight.parts.values())
    return {part.name: part for part in sorted(parts, key=attrgetter("file.name", "offset"))}


def _selected(source: str, stored: Mapping[str, StoredTensor], select: Selection) -> set[str]:
    if select is None:
        return set(stored)
    if callable(select):
        return {name for name in stored if select(name)}
    globs = [select] if isinstance(select, str) or not isinstance(select, Iterable) else list(select)
    for glob in globs:
        if not isinstance(glob, str):
            raise LayoutError(
                f"`select` must be a glob, a list of names or globs, or a function of the name, not {glob!r}. "
                "For a regular expression, pass its `.search`."
            )
    selected: set[str] = set()
    unmatched = []
    for glob in dict.fromkeys(globs):
        names = [glob] if glob in stored else [name for name in stored if fnmatchcase(name, glob)]
        selected.update(names)
        if not names:
            unmatched.append(glob)
    if unmatched:
        raise CheckpointError(
            f"{source} stores no tensor that matches {listing(unmatched)}. Select stored names, such as "
            "X.weight_packed, or globs of them."
        )
    return selected
