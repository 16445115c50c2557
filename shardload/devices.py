"""Every call to an accelerator: the current device, its identity, streams, events and pinned memory.

No other module calls `torch.cuda` or `torch.accelerator`. Import this one whole, as `from shardload import devices`.
A parameter named `gpu` is a CUDA device. One named `device` may be any device, and on the CPU the call does nothing.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from shardload.errors import Result

GpuStream = torch.cuda.Stream
_idle_streams: defaultdict[torch.device, list[GpuStream]] = defaultdict(list)
"""Side streams are used again, since torch keeps the memory that was freed on a stream for that stream alone."""
_turn = threading.Lock()
_last_turns: defaultdict[torch.device, torch.cuda.Event] = defaultdict(lambda: new_event())


def has_cuda() -> bool:
    return torch.cuda.is_available()


def accelerator() -> torch.device | None:
    """Return the type of accelerator that this process can use, as a device with no index."""
    return torch.accelerator.current_accelerator(check_available=True)


def count() -> int:
    """Return the number of accelerators that this process sees."""
    return torch.accelerator.device_count()


def uuid(gpu: torch.device) -> str:
    """Return a name that is the same in every process that uses this GPU, whatever its index is there."""
    return str(torch.cuda.get_device_properties(gpu).uuid)


def free_bytes(gpu: torch.device) -> int:
    """Return the memory that new tensors can get, with what torch has cached."""
    return torch.cuda.mem_get_info(gpu)[0] + torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)


def nccl_version() -> str:
    """Return the version of torch's NCCL. Ranks with different ones cannot form a group."""
    return ".".join(map(str, torch.cuda.nccl.version()))


def gpus_in_use() -> list[torch.device]:
    """Return the GPUs on which this process has a context. Asking creates none."""
    if not torch.cuda.is_initialized():
        return []
    return [torch.device("cuda", index) for index in range(count()) if _has_context("cuda", index)]


def chosen_index(device_type: torch.device) -> int | None:
    """Return the index that the user gave to `set_device`, if any. `device_type` is what `accelerator()` returns.

    Any use of device 0 looks the same as choosing it.
    """
    if not torch.get_device_module(device_type).is_initialized():
        return None
    index = torch.accelerator.current_device_index()
    # A mere query, as many imports make, initializes CUDA too. Unlike `set_device(0)`, it creates no context.
    return index if index or _has_context(device_type.type, index) else None


def _has_context(kind: str, index: int) -> bool:
    return bool(getattr(torch._C, f"_{kind}_hasPrimaryContext", lambda index: True)(index))


def select(device: torch.device) -> None:
    """Make `device` this thread's current one. A new thread starts on GPU 0, where any call would make a context."""
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)


def on_device_of(tensor: torch.Tensor) -> AbstractContextManager[Any]:
    """Make a tensor's GPU the current one within a `with` block, as Triton's kernels need."""
    return torch.cuda.device_of(tensor)


def random_generators(device: torch.device) -> list[Any]:
    """Return the modules whose `get_rng_state` and `set_rng_state` cover the CPU and the current `device`."""
    return [torch] if device.type == "cpu" else [torch, torch.get_device_module(device)]


def is_capturing(device: torch.device) -> bool:
    """Return whether a CUDA graph is being recorded on the current stream."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def synchronize(device: torch.device) -> None:
    """Wait for the work on all of a device's streams."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def synchronize_stream(device: torch.device) -> None:
    """Wait for the work on this thread's current stream."""
    if device.type != "cpu":
        torch.accelerator.current_stream(device).synchronize()


def mark_stream(device: torch.device) -> Callable[[], None]:
    """Return a function that waits for the work that is on the current stream now, and for none that comes later."""
    if device.type == "cpu":
        return lambda: None
    event = torch.Event(device=device)
    event.record()
    return event.synchronize


def current_stream(gpu: torch.device) -> GpuStream:
    return torch.cuda.current_stream(gpu)


@contextmanager
def side_stream(gpu: torch.device, after: GpuStream) -> Iterator[None]:
    """Run a `with` block on another stream, which starts when `after` has done its work. Leaving waits for it."""
    try:
        stream = _idle_streams[gpu].pop()
    except IndexError:
        stream = torch.cuda.Stream(gpu)
    stream.wait_stream(after)
    try:
        with torch.cuda.device(gpu), torch.cuda.stream(stream):
            yield
    finally:
        stream.synchronize()
        _idle_streams[gpu].append(stream)


@contextmanager
def in_turn(device: torch.device) -> Iterator[None]:
    """Run a `with` block after all such blocks that came before, on any thread or stream. No GPU is waited for."""
    with _turn:
        if device.type != "cuda":
            yield
            return
        stream = current_stream(device)
        stream.wait_event(_last_turns[device])
        yield
        _last_turns[device].record(stream)


def on_this_stream(device: torch.device, function: Callable[[], Result]) -> Callable[[], Result]:
    """Wrap a function for another thread, which would otherwise start on the first GPU and its default stream."""
    if device.type == "cpu":
        return function
    stream = torch.accelerator.current_stream(device)

    def wrapped() -> Result:
        select(device)
        torch.accelerator.set_stream(stream)
        return function()

    return wrapped


def new_event() -> torch.cuda.Event:
    """Return a CUDA event. Its `synchronize()` waits for the work before its latest `record()`."""
    return torch.cuda.Event()


def pinned_bytes(nbytes: int) -> torch.Tensor:
    """Return host memory that a GPU can copy from while the host goes on."""
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)


def pinned_like(tensor: torch.Tensor) -> torch.Tensor:
    return pinned_bytes(tensor.nbytes).view(tensor.dtype).view(tensor.shape)


def download(tensor: torch.Tensor) -> torch.Tensor:
    """Queue a copy to pinned memory on the current stream. It has the values once that stream has been waited for."""
    return pinned_like(tensor).copy_(tensor, non_blocking=True)


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Queue a copy of a host tensor on the current stream, and return it without waiting."""
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return torch.empty_like(tensor, device=device).copy_(tensor, non_blocking=True)
