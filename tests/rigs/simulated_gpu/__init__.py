"""Several CUDA GPUs and NCCL, simulated on a CPU build of torch 2.13. Tests reach it through `on_gpus`.

Tensors are plain `torch.Tensor`s on `cuda:N`, so autograd, DTensor, FSDP2, DCP and transformers run as they are.

    An error   Mixed devices in one operation; `.numpy()`; and what NCCL refuses: host or strided tensors, int16, two
               ranks on one GPU, two versions, messages whose sizes differ. Host code that follows a device pointer
               gets SIGSEGV.
    A fault    Two streams touch the same bytes with no order between them; memory is reused while another stream uses
               it; a pinned buffer changes before its copy is known to be done; a Triton kernel leaves its memory.
    Garbage    New device memory, and pinned memory whose download nobody has waited for, hold bytes of 0xFF.
    A hang     NCCL ignores tags and runs a communicator's operations in order. The first operation, and the first
               message to or from each peer, block the calling thread with no time limit. A lost peer is never noticed.
    A count    `counts()` has kernels, host waits, and bytes over the bus and over NCCL. `contexts()` has the GPUs that
               have a context. torch's `memory_allocated`, `max_memory_allocated` and `memory_reserved` work.

It cannot show speed, the bits of CUDA's or Triton's own arithmetic, dtypes that a CUDA kernel lacks, CUDA graphs,
torch.compile, an engine's kernels, or running out of memory. Operations run at once, so a race is reported and does
no harm. A wait in one thread counts for all threads. `work.wait()` does block the host. Random numbers are the CPU's.

The rules come from the source of torch and NCCL. One H100 agreed on mixed devices, streams, races and NCCL's
refusals. Unlike it, the simulator accepts a strided `all_gather`, raises if a send to oneself has the wrong size, and
makes a context in `set_device_index(0)`. A few operations do take mixed devices, so look for `device_check: NoCheck`
in torchgen's native_functions.yaml before you believe that error.
"""

import fcntl
import hashlib
import importlib.util
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

from tests.rigs.simulated_gpu.cuda import replace_cuda
from tests.rigs.simulated_gpu.interpreter import interpret_triton
from tests.rigs.simulated_gpu.nccl import replace_nccl

_SOURCE = Path(__file__).with_name("cuda.cpp")


def fits_this_torch():
    return torch.version.cuda is None and torch.__version__.startswith("2.13.") and sys.platform == "linux"


def build():
    """Compile the extension, unless it is cached, and return its path. g++ takes a minute."""
    name = hashlib.sha256((_SOURCE.read_text() + torch.__version__ + sys.version).encode()).hexdigest()[:16]
    folder = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "simulated_gpu", name)
    folder.mkdir(parents=True, exist_ok=True)
    library, root = folder / "simulated_cuda.so", Path(torch.__file__).parent
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            includes = root / "include", root / "include/torch/csrc/api/include", sysconfig.get_paths()["include"]
            flags = ["-std=c++20", "-O1", "-w", "-shared", "-fPIC", "-fvisibility=hidden"]
            flags += [f"-I{include}" for include in includes]
            links = [f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
            subprocess.run(["g++", *flags, _SOURCE, "-o", "new.so", *links], cwd=folder, check=True)
            (folder / "new.so").rename(library)
    return library


def install(count=8, triton=False, network=False, watchdog_seconds=1.0, nccl_version=(2, 29, 7)):
    """Give this process `count` GPUs, for good. Call it before any other use of torch.cuda or autograd.

    With `triton`, Triton's kernels run in its interpreter, and each address is checked. That is slow. With `network`,
    a lost peer is an NCCL error, as between hosts. torch's watchdog then ends the process after `watchdog_seconds`.
    """
    spec = importlib.util.spec_from_file_location("simulated_cuda", build())
    native = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(native)
    native.install(count)
    replace_cuda(native, count)
    replace_nccl(native, network, watchdog_seconds, nccl_version)
    if triton:
        # Triton imports this at its first launch, and then asserts that the variable is as it was at its own import.
        importlib.import_module("triton.experimental.gluon")
        os.environ.pop("TRITON_INTERPRET", None)
        interpret_triton(native)
    else:
        sys.modules["triton"] = None  # as if it were not installed
    return native
