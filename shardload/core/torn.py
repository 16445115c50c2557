"""Tensors that a failed load or sync has left partly written. Whatever would use them refuses, until they are whole."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from shardload.core.destinations import span_of
from shardload.errors import LayoutError, listing
from shardload.ranks.dtensors import local_of

_versions: Any = WeakIdKeyDictionary()
"""Each torn tensor's version. One that its user has written since, as `load_state_dict` does, is whole."""


@contextmanager
def whole_or_torn(written: Callable[[], Iterable[torch.Tensor]], destination: object) -> Iterator[None]:
    """Run a block that writes all of some tensors. If it fails, they are torn, as are the modules that hold them."""
    try:
        yield
    except BaseException:
        _tear(list(written()), destination)
        raise
    if _versions:
        memory = _TensorMemory(written())
        for tensor in list(filter(memory.overlaps, _versions)):
            del _versions[tensor]


def is_any_torn() -> bool:
    """If not, a caller need not list its tensors for `check_whole`."""
    return bool(_versions)


def check_whole(tensors: Mapping[str, torch.Tensor]) -> None:
    if is_any_torn():
        memory = _TensorMemory(filter(_is_torn, _versions))
        if torn := [name for name, tensor in tensors.items() if memory.overlaps(tensor)]:
            raise _refusal(listing(torn, 3))


def write_count(tensor: torch.Tensor) -> int:
    """Return how often torch has seen a tensor written in place. It does not count for inference tensors."""
    return 0 if tensor.is_inference() else tensor._version


class _TensorMemory:
    """The addresses that some tensors span."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        spans = sorted(filter(None, map(_addresses_of, tensors)))
        self._starts = [start for start, _ in spans]
        self._furthest_stops = list(accumulate((stop for _, stop in spans), max))

    def overlaps(self, tensor: torch.Tensor) -> bool:
        if (span := _addresses_of(tensor)) is None:
            return False
        earlier = bisect_left(self._starts, span[1])
        return earlier > 0 and self._furthest_stops[earlier - 1] > span[0]


class _ForwardGuard:
    """A module's hook, which removes itself once the module is whole."""

    def __init__(self, module: nn.Module, tensors: list[torch.Tensor]) -> None:
        self._tensors = tensors
        self._handle = module.register_forward_pre_hook(self)

    def __call__(self, module: nn.Module, arguments: object) -> None:
        if any(map(_is_torn, self._tensors)):
            raise _refusal(f"This model's {type(module).__name__}")
        self._handle.remove()


def _tear(tensors: list[torch.Tensor], destination: object) -> None:
    """A destination may be a module's state dict, so every module that the garbage collector knows is looked at."""
    memory = _TensorMemory(tensors)
    # `isinstance` would wake any lazy proxy.
    modules = [candidate for candidate in gc.get_objects() if issubclass(type(candidate), nn.Module)]
    if isinstance(destination, nn.Module):
        modules += destination.modules()
    for module in {id(module): module for module in modules}.values():
        held = [*vars(module).get("_parameters", {}).values(), *vars(module).get("_buffers", {}).values()]
        if own := list(filter(memory.overlaps, held)):
            tensors += own
            if not isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
                _ForwardGuard(module, own)
    for tensor in tensors:
        _versions[tensor] = write_count(tensor)


def _is_torn(tensor: torch.Tensor) -> bool:
    return bool(_versions.get(tensor) == write_count(tensor))


def _addresses_of(tensor: object) -> tuple[tuple[str, int], tuple[str, int]] | None:
    """Return a tensor's first address and the one after its last, each with its device."""
    with torch._C.DisableTorchFunction():  # another model's tensors may be of any subclass
        local = local_of(tensor)
        if local is None or type(local).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return None
        if not local.numel() or not (start := local.data_ptr()):
            return None
        return (str(local.device), start), (str(local.device), start + span_of(local))


def _refusal(subject: str) -> LayoutError:
    return LayoutError(
        f"{subject} is partly written, since a load or a sync into it has failed. Load it again, or run a new sync."
    )
