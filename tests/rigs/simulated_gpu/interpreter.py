"""Triton's kernels on simulated devices."""

import functools
import threading
from types import SimpleNamespace

import numpy as np
import torch

_TAG = 1 << 52  # a device address is a host address with this bit


def interpret_triton(native):
    """Run kernels in Triton's interpreter, on device memory, while its settings say that they are compiled."""
    from triton.runtime import JITFunction, interpreter

    interpreted = functools.cache(interpreter.InterpretedFunction)
    JITFunction.run = lambda self, *args, **options: interpreted(self.fn).run(*args, **options)
    JITFunction.__call__ = lambda self, *args, **options: interpreted(self.fn)(*args, **options)
    memory, launch, lock, state = (
        interpreter._interpreter,
        interpreter.GridExecutor.__call__,
        threading.Lock(),
        SimpleNamespace(),
    )

    def checked(addresses, mask, size, writes):
        used = np.unique(addresses[np.broadcast_to(mask, addresses.shape)]).astype(np.int64)
        breaks = np.flatnonzero(np.diff(used) > size)
        runs = zip(
            np.r_[used[:1], used[breaks + 1]].tolist(), (np.r_[used[breaks], used[-1:]] + size).tolist(), strict=True
        )
        if not native.touch(list(runs), writes, state.name):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        if (used % size).any():
            raise RuntimeError("CUDA error: misaligned address")
        return addresses - np.uint64(_TAG)

    class Memory:
        def __getattr__(self, name):
            return getattr(memory, name)

        def load(self, at, mask, other, dtype):
            return memory.load(checked(at, mask, np.dtype(dtype).itemsize, False), mask, other, dtype)

        def store(self, at, values, mask):
            return memory.store(checked(at, mask, values.itemsize, True), values, mask)

        def atomic_rmw(self, operation, at, values, mask, order):  # atomics do not race with value other
            return memory.atomic_rmw(operation, checked(at, mask, values.itemsize, False), values, mask, order)

    def launched(self, *args, **options):
        if not all(value.is_cuda for value in (*args, *options.values()) if torch.is_tensor(value)):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        with lock:
            state.name = f"Triton's {self.fn.__name__}"
            native.launch([], [], state.name, torch.cuda.current_device())
            return launch(self, *args, **options)

    interpreter._interpreter, interpreter.GridExecutor.__call__ = Memory(), launched
    interpreter.GridExecutor._init_args_hst = lambda self, args, options: (args, options)
    interpreter.GridExecutor._restore_args_dev = lambda *args: None
