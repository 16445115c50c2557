"""The rules of NCCL and of torch's `ProcessGroupNCCL`. The bytes travel over gloo."""

import os
import queue
import signal
import sys
import threading
import time
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist

_FOR_EVER = timedelta(days=7)
_settings = SimpleNamespace()


class _Options:
    _timeout = timedelta(minutes=10)

    def __init__(self):
        self.config = SimpleNamespace(blocking=1)


def replace_nccl(native, notices_losses, watchdog_seconds, version):
    vars(_settings).update(native=native, notices_losses=notices_losses, watchdog_seconds=watchdog_seconds)
    backend, c10d = native.ProcessGroupNCCL, dist.distributed_c10d
    backend.Rules, backend.Options = _Nccl, _Options
    dist.ProcessGroupNCCL = c10d.ProcessGroupNCCL = backend
    c10d._NCCL_AVAILABLE = True
    c10d.default_pg_nccl_timeout = dist.constants.default_pg_nccl_timeout = _Options._timeout
    torch.cuda.nccl.version = lambda: version


class _Work:
    def __init__(self, communicator, device, event, keeps):
        self.communicator, self.device, self.event, self.keeps = communicator, device, event, keeps
        self.done, self.error, self.started = threading.Event(), None, time.monotonic()

    def is_completed(self):
        return self.done.is_set() and (self.error is not None or self.event.query())

    def wait(self):
        while not self.done.wait(0.05):
            pass
        if self.error is not None:
            raise dist.DistBackendError(self.error)
        self.event.wait(torch.cuda.current_stream(self.device))
        self.keeps = None


class _Communicator:
    """One NCCL communicator. Its thread stands for NCCL's stream, and moves the bytes over gloo."""

    def __init__(self, owner, name, ranks, device):
        self.owner, self.store, self.ranks = owner, dist.PrefixStore(name, owner.store), ranks
        self.device, self.stream, self.peers = device, torch.cuda.Stream(device, priority=-1), set()
        self.rank, self.jobs = ranks.index(owner.rank), queue.SimpleQueue()
        _settings.native.count("communicators", 1)
        uuid = torch.cuda.get_device_properties(device).uuid
        self.store.set(f"GPU {self.rank}", f"{uuid}/{torch.cuda.nccl.version()}")
        self.await_keys(names := [f"GPU {rank}" for rank in range(len(ranks))])
        devices, versions = map(set, zip(*(self.store.get(name).split(b"/") for name in names), strict=True))
        if len(versions) > 1:
            raise dist.DistBackendError("NCCL error: invalid usage. Mismatched NCCL version detected")
        if len(devices) < len(ranks):
            raise dist.DistBackendError("NCCL error: invalid usage. Duplicate GPU detected")
        self.gloo = dist.ProcessGroupGloo(self.store, self.rank, len(ranks), _FOR_EVER)
        threading.Thread(target=self.serve, daemon=True, name="simulated NCCL").start()

    def await_keys(self, keys):
        """NCCL waits for its peers in C: no time limit or signal ends that, only another thread's abort."""
        while keys and not self.owner.is_aborted:
            try:
                if self.store.check(keys):
                    return
                time.sleep(0.002)
            except (KeyboardInterrupt, dist.DistError):
                time.sleep(0.05)
        self.owner.check()

    def connect(self, messages):
        new = {(kind, self.ranks.index(peer)) for kind, _, peer in messages} - self.peers
        for kind, peer in new:
            self.store.set(f"{kind} {self.rank} {peer}", "")
        self.await_keys([f"{'recv' if kind == 'send' else 'send'} {peer} {self.rank}" for kind, peer in new])
        self.peers |= new

    def enqueue(self, name, inputs, outputs, job, is_async):
        own = torch.cuda.current_stream(self.device)
        stream = self.stream if is_async else own
        stream.wait_stream(own)
        with torch.cuda.device(self.device), torch.cuda.stream(stream):
            _settings.native.launch(inputs, outputs, f"NCCL's {name}", self.device.index)
        for tensor in (*inputs, *outputs):
            tensor.record_stream(stream)
        work = _Work(self, self.device, stream.record_event(), (inputs, outputs))
        self.owner.pending.append(work)
        self.jobs.put((job, work))
        return work

    def serve(self):
        while True:
            job, work = self.jobs.get()
            try:
                with torch.inference_mode():
                    job()
            except Exception as error:
                if isinstance(error, RuntimeError) and "gloo" in str(error) and not _settings.notices_losses:
                    return
                work.error = f"NCCL error: {error}"
                self.owner.failed = self.owner.failed or work
            work.done.set()
            del job, work

    def exchange(self, messages):
        """Each message is "send" or "recv", host memory, and a rank of this communicator."""
        sizes = [torch.tensor([data.nbytes], device="cpu") for _, data, _ in messages]
        own = [data for kind, data, peer in messages if peer == self.rank and kind == "send"]
        for tag, tensors in enumerate((sizes, [_bytes(data) for _, data, _ in messages])):
            pairs = [
                (kind, item, peer) for (kind, _, peer), item in zip(messages, tensors, strict=True) if item.numel()
            ]
            for work in [
                getattr(self.gloo, kind)([item], peer, tag) for kind, item, peer in pairs if peer != self.rank
            ]:
                work.wait()
            if any(int(size) != data.nbytes for size, (_, data, _) in zip(sizes, messages, strict=True)):
                raise ValueError("a message has another size at its two ends")
        for data in (data for kind, data, peer in messages if peer == self.rank and kind == "recv"):
            _bytes(data).copy_(_bytes(own.pop(0)))
        _settings.native.count(
            "bytes over NCCL", sum(x.nbytes for kind, x, peer in messages if kind == "send" and peer != self.rank)
        )

    def swap(self, sent, received):
        self.exchange(
            [
                (kind, x, peer)
                for kind, item in (("recv", received), ("send", sent))
                for peer, x in enumerate(item)
                if x is not None
            ]
        )

    def reduced(self, parts, operation):
        received = [torch.empty_like(parts[self.rank]) for _ in parts]
        self.swap(parts, received)
        kinds = {0: "sum", 1: "mean", 2: "prod", 3: "amin", 4: "amax"}
        return getattr(torch.stack(received), kinds[operation])(0)

    def collective(self, name, inputs, outputs, *rest):
        size, rank = len(self.ranks), self.rank
        if name == "reduce":
            for at, item in enumerate(inputs):
                result = self.reduced([item] * size, *rest)
                outputs and outputs[at].copy_(result)
        elif name == "reduce_scatter":
            for item, into in zip(inputs, outputs, strict=True):
                into.view(-1).copy_(self.reduced(list(item.view(size, -1)), *rest))
        elif name == "gather_into":
            for item, into in zip(inputs, outputs, strict=True):
                self.swap([item.clone()] * size, list(into.view(size, -1)))
        elif name == "gather":
            self.swap(inputs * size, outputs or [torch.empty_like(inputs[0]) for _ in range(size)])
        elif name in ("broadcast", "scatter"):
            sent = [] if rank != rest[0] else inputs if name == "scatter" else [inputs[0].clone()] * size
            self.swap(sent, [None] * rest[0] + outputs)
        else:
            self.swap(
                *(x.split(counts or [len(x) // size] * size) for x, counts in zip(inputs + outputs, rest, strict=True))
            )


def _bytes(tensor):
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class _Nccl:
    """What torch's ProcessGroupNCCL does."""

    def __init__(self, store, rank, size, options):
        self.store, self.rank, self.size, self.timeout = store, rank, size, options._timeout
        self.communicators, self.pending, self.batch, self.issued = {}, [], None, 0
        self.is_aborted, self.failed = False, None
        _settings.native.count("NCCL groups", 1)
        if os.environ.get("TORCH_NCCL_BLOCKING_WAIT", "0") == "0":
            ends = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3") in "13"
            threading.Thread(target=self.watch, args=(ends,), daemon=True, name="simulated watchdog").start()

    def watch(self, ends_process):
        while not self.is_aborted:
            while self.pending and self.pending[0].done.is_set():
                self.pending.pop(0)
            late = self.pending and time.monotonic() - self.pending[0].started > self.timeout.total_seconds()
            if ends_process and (late or self.failed):
                time.sleep(_settings.watchdog_seconds)
                print("The NCCL watchdog is taking the entire process down.", file=sys.stderr, flush=True)
                os.kill(os.getpid(), signal.SIGABRT)
            time.sleep(0.1)

    def set_timeout(self, timeout):
        self.timeout = timeout

    def sequence(self):
        return self.issued

    def check(self):
        if self.is_aborted:
            raise dist.DistBackendError("NCCL communicator was aborted")

    def abort(self):
        self.is_aborted = True
        for work in [item for item in self.pending if not item.done.is_set()]:
            work.error = "NCCL communicator was aborted"
            work.done.set()

    def shutdown(self):
        while not self.is_aborted and not all(item.done.is_set() for item in list(self.pending)):
            time.sleep(0.01)
        self.is_aborted = True

    def start_batch(self):
        self.batch = []

    def communicator(self, device, peer=None):
        self.check()
        if (key := device if peer is None else peer) not in self.communicators:
            ranks = list(range(self.size)) if peer is None else sorted({self.rank, peer})
            number = sum(isinstance(item, torch.device) for item in self.communicators)
            self.communicators[key] = _Communicator(self, str(number if peer is None else ranks), ranks, device)
        return self.communicators[key]

    def issue(self, name, inputs, outputs, is_async, *rest):
        tensors = inputs + outputs
        if not all(item.is_cuda for item in tensors):
            raise ValueError("Tensors must be CUDA and dense")
        if name not in ("gather", "scatter") and not all(item.is_contiguous() for item in tensors):
            raise ValueError("Tensors must be contiguous")
        if len({item.device for item in tensors}) > 1:
            raise ValueError("Expected list of tensors on the same device")
        if name == "end_batch":
            messages, self.batch = self.batch, None
            return self.messages(self.communicator(messages[0][1].device), messages) if messages else None
        lacking = {torch.int16, torch.uint16, torch.uint32, torch.uint64} & {item.dtype for item in tensors}
        if lacking:
            raise TypeError(f"Input tensor data type is not supported for NCCL process group: {lacking}")
        if name in ("send", "recv"):
            if self.batch is not None:
                return self.batch.append((name, tensors[0], *rest))
            return self.messages(self.communicator(tensors[0].device, *rest), [(name, tensors[0], *rest)])
        if is_barrier := name == "barrier":
            used = [item.index for item in self.communicators if isinstance(item, torch.device)]
            zero = torch.zeros(
                1, device=torch.device("cuda", (*rest[0], *used, self.rank % torch.cuda.device_count())[0])
            )
            name, inputs, outputs, tensors, rest = "reduce", [zero], [zero], [zero], (0,)
        self.issued += 1
        communicator, views = (
            self.communicator(tensors[0].device),
            [list(map(_settings.native.host_view, x)) for x in (inputs, outputs)],
        )
        if not is_async and self.pending:
            self.pending[-1].done.wait()
        work = communicator.enqueue(
            name, inputs, outputs, lambda: communicator.collective(name, *views, *rest), is_async
        )
        if is_async and not is_barrier:
            return work
        work.wait()
        is_barrier and work.event.synchronize()
        return work if is_async or is_barrier else None

    def messages(self, communicator, messages):
        communicator.connect(messages)
        on_host = [
            (kind, _settings.native.host_view(item), communicator.ranks.index(peer)) for kind, item, peer in messages
        ]
        sent, received = ([item for own, item, _ in messages if own == kind] for kind in ("send", "recv"))
        return communicator.enqueue("send or recv", sent, received, lambda: communicator.exchange(on_host), True)
