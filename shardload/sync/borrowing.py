"""Using the memory of a source or a destination during a run only. In between, its owner may free it or move it.

A sync's views are bound once, to aliases: storages that point at a tensor's memory and do not own it. Each run first
finds the tensors by name and holds them. If one has moved, the views of its alias are pointed at the new place.
"""

import gc
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from shardload.core.destinations import span_of
from shardload.errors import LayoutError, listing
from shardload.ranks.dtensors import local_of
from shardload.storage.header import dtype_name


class _Form(NamedTuple):
    """All that the views of a tensor depend on, but for its address."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    strides: tuple[int, ...]
    local_shape: torch.Size
    placements: object


@dataclass(eq=False)
class _Span:
    """The bytes of one tensor, or of some that overlap and so must move together. They count from a storage's start."""

    start: int
    stop: int
    tensors: dict[str, tuple[_Form, int]] = field(default_factory=dict)
    """Each one's form, and its first byte."""
    alias: torch.UntypedStorage | None = None
    views: list[torch.Tensor] = field(default_factory=list)


class Loan:
    """The tensors of one side of a sync, which `current` returns by name. It holds them until `give_back`."""

    def __init__(self, side: str, current: Callable[[], Mapping[str, Any]]) -> None:
        self._side, self.current = side, current
        self._spans: dict[torch.UntypedStorage, list[_Span]] = {}
        """Only while the sync is built."""
        self.used_spans: list[_Span] = []
        self.tensors: list[torch.Tensor] = []
        """Those that the sync uses, during a run. A DTensor comes with its local part."""
        self._held: list[torch.UntypedStorage] = []
        self._places: dict[str, object] = {}
        """Where each tensor that is used was at the last look. Most runs need only compare these."""
        self._is_bound = False
        self.moves = 0
        """How often `take` has found any tensor in another place than before."""
        found = []
        for name, tensor in current().items():
            if (local := local_of(tensor)) is not None and local.numel() and not local.is_meta:
                found.append((int(local.storage_offset()) * local.itemsize, name, tensor, local))
        for start, name, tensor, local in sorted(found):
            spans = self._spans.setdefault(local.untyped_storage(), [])
            if not spans or spans[-1].stop <= start:
                spans.append(_Span(start, start))
            spans[-1].stop = max(spans[-1].stop, start + span_of(local))
            spans[-1].tensors[name] = _form_of(tensor, local), start

    @property
    def names(self) -> set[str]:
        """The tensors that the sync uses."""
        return set(self._places)

    def alias_of(self, view: torch.Tensor) -> torch.Tensor:
        """Return a view of one of the tensors that keeps no memory alive. Any other tensor is returned as it is."""
        if not view.numel():
            return view.new_empty(view.shape)
        storage, start = view.untyped_storage(), view.storage_offset() * view.itemsize
        spans = self._spans.get(storage, [])
        position = bisect_right(spans, start, key=lambda span: span.start)
        if not position or start + span_of(view) > spans[position - 1].stop:
            return view
        span = spans[position - 1]
        if span.alias is None:
            span.alias = _alias(storage.data_ptr(), view.device, span.stop)
            self.used_spans.append(span)
            self._places |= dict.fromkeys(span.tensors)
        return view.new_empty(0).set_(span.alias, view.storage_offset(), view.shape, view.stride())

    def take(self) -> None:
        """Hold the tensors as they are now, and follow those that have moved. Raise if one no longer fits."""
        current: Any = self.current()
        for name, last_place in self._places.items():
            tensor = current.get(name)
            if (local := local_of(tensor)) is None:
                raise self._refusal({name: "has no memory"})
            storage, placements = local.untyped_storage(), None if tensor is local else tensor.placements
            form = tensor.shape, local.dtype, local.device, local.stride(), local.shape, placements
            self._places[name] = place = form, local.data_ptr(), storage.nbytes()
            self._is_bound &= place == last_place
            self._held += (storage,)
            self.tensors += (tensor,) if tensor is local else (tensor, local)
        if not self._is_bound:
            self.moves += 1
            self._follow(self._addresses(current))
            self._is_bound = True

    def give_back(self) -> None:
        """No view may be used before the next `take`."""
        self._spans, self._held, self.tensors = {}, [], []

    def _addresses(self, current: Mapping[str, Any]) -> list[int]:
        """Return where each span's storage would begin now."""
        addresses: list[int] = []
        misfits = {}
        for span in self.used_spans:
            starts = set()
            for name, (form, start) in span.tensors.items():
                local: Any = local_of(current[name])
                if (now := _form_of(current[name], local)) != form:
                    misfits[name] = _change(form, now)
                elif not _has_memory(local):
                    misfits[name] = "has no memory"
                else:
                    starts.add(local.data_ptr() - start)
            if len(starts) > 1:
                misfits |= dict.fromkeys(span.tensors, "no longer shares its memory as it did")
            addresses += starts
        if misfits:
            raise self._refusal(misfits)
        return addresses

    def _follow(self, addresses: list[int]) -> None:
        """Point the views of the spans that have moved at their new places."""
        moved = []
        for span, address in zip(self.used_spans, addresses, strict=True):
            if span.alias is not None and span.alias.data_ptr() != address:
                moved.append((span, _alias(address, span.alias.device, span.stop)))
        if moved and self._side == "destination":
            self._check_apart(addresses)
        with torch.inference_mode():
            for span, alias in moved:
                for view in span.views:
                    view.set_(alias, view.storage_offset(), view.shape, view.stride())
                span.alias = alias

    def _check_apart(self, addresses: list[int]) -> None:
        places = []
        for span, address in zip(self.used_spans, addresses, strict=True):
            name, (form, _) = next(iter(span.tensors.items()))
            places.append((str(form.device), address + span.start, address + span.stop, name))
        for (device, _, stop, name), (next_device, start, _, next_name) in pairwise(sorted(places)):
            if device == next_device and start < stop:
                raise self._refusal({name: f"now shares memory with {next_name}"})

    def _refusal(self, misfits: dict[str, str]) -> LayoutError:
        name, change = next(iter(misfits.items()))
        return LayoutError(
            f"The {self._side}'s {listing(misfits, 3)} moved or changed since the sync was built: {name} {change}. "
            "Bring the tensors back as they were, or build a new WeightSync."
        )


def find_views(loans: Iterable[Loan]) -> None:
    """Call this once all is bound. The garbage collector knows every view, wherever it was made and is kept."""
    spans = {span.alias: span for loan in loans for span in loan.used_spans if span.alias is not None}
    if not spans:
        return
    for candidate in gc.get_objects():
        is_plain = type(candidate) is torch.Tensor and torch._C._has_storage(candidate)
        if is_plain and (span := spans.get(candidate.untyped_storage())):
            span.views.append(candidate)


def _alias(address: int, device: torch.device, nbytes: int) -> torch.UntypedStorage:
    return torch._C._construct_storage_from_data_pointer(address, device, nbytes)  # type: ignore[return-value]


def _form_of(tensor: torch.Tensor, local: torch.Tensor) -> _Form:
    placements = None if tensor is local else tensor.placements  # type: ignore[attr-defined]
    return _Form(tensor.shape, local.dtype, local.device, local.stride(), local.shape, placements)


def _has_memory(local: torch.Tensor) -> bool:
    """FSDP and others free the storage under a tensor."""
    return bool(local.storage_offset() * local.itemsize + span_of(local) <= local.untyped_storage().nbytes())


def _change(before: _Form, now: _Form) -> str:
    if before[:3] == now[:3]:
        return "has other strides or placements"
    was, is_now = (f"{tuple(form.shape)} {dtype_name(form.dtype)} on {form.device}" for form in (before, now))
    return f"was {was}, and is {is_now}"
