"""vLLM's real HTTP server, started in a fork so that it need not import anything."""

import gc
import json
import multiprocessing
import os
import signal
import sys
import time
import weakref
from contextlib import suppress
from importlib import import_module
from unittest import mock
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from tests.engines.vllm.rig import LIMIT_SECONDS  # isort: skip (it sets vLLM's environment)
import torch
import torch.distributed as dist

from tests.support.servers import free_ports

DATA_PARALLEL = ("-dp", "2", "--api-server-count", "1")
BACKEND = ("--weight-transfer-config", '{"backend": "shardload"}')
_FLAGS = ("--enforce-eager", "--max-model-len", "64")
_main = import_module("vllm.entrypoints.cli.main").main
import_module("vllm.entrypoints.cli.serve")


class Server:
    """`vllm serve MODEL FLAGS`. Making it starts it, and `with` waits for it and kills it at the end."""

    def __init__(self, model, log, *flags, host="127.0.0.1", prepare=lambda: None):
        """`prepare` is called in the server's process."""
        self.log, (port,), self._prepare = log, free_ports(1), prepare
        self.url = f"http://{host}:{port}"
        self._arguments = ["vllm", "serve", str(model), "--host", host, "--port", str(port), *_FLAGS, *flags]
        self.start()

    def start(self):
        self.log.write_text("")
        self._process = multiprocessing.get_context("fork").Process(target=self._serve)
        self._process.start()
        weakref.finalize(self, _kill_if_running, self._process, os.getpid())  # a test may fail before its `with`
        return self

    def wait(self):
        deadline = time.monotonic() + LIMIT_SECONDS
        while "Application startup complete" not in self.log.read_text():
            assert self._process.is_alive(), self.log.read_text()
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.1)
        return self

    def send_signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)  # the group is the server's own, with its workers

    def kill(self):
        self.send_signal(signal.SIGKILL)
        self._process.join()

    def __enter__(self):
        try:
            return self.wait()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *error):
        self.kill()

    def ask(self, path, **body):
        """Post JSON to a path, or with no body get it. An error is raised with the server's words."""
        data = json.dumps(body).encode() if body else None
        request = Request(self.url + path, data, {"Content-Type": "application/json"})
        try:
            return json.loads(build_opener(ProxyHandler({})).open(request, timeout=LIMIT_SECONDS).read() or "null")
        except HTTPError as error:
            raise ServerError(f"{error.code}: {error.read().decode()}") from None

    def checksums(self):
        """vLLM's own checksum of each parameter, for each worker."""
        return self.ask("/collective_rpc", method="compute_weight_checksums")["results"]

    def _serve(self):
        os.setpgid(0, 0)
        gc.freeze()
        for descriptor in (1, 2):
            os.dup2(os.open(self.log, os.O_WRONLY | os.O_APPEND), descriptor)
        sys.stdout, sys.stderr = (open(descriptor, "w", buffering=1, closefd=False) for descriptor in (1, 2))  # noqa: SIM115
        os.environ.update(VLLM_SERVER_DEV_MODE="1", VLLM_ENABLE_V1_MULTIPROCESSING="1", HF_HUB_OFFLINE="1")
        sys.argv = self._arguments
        _allow_data_parallel()
        self._prepare()
        _main()


def _allow_data_parallel():
    """On a CPU, vLLM wants a NUMA node for each engine, and lacks the two collectives by which they share experts."""

    def all_gatherv(self, tensors, dim=0, sizes=None):
        parts = [None] * self.world_size
        dist.all_gather_object(parts, tensors, self.cpu_group)
        return [torch.cat(own, dim) for own in zip(*parts, strict=True)]

    def reduce_scatterv(self, tensor, dim=-1, sizes=None):
        total = tensor.clone()
        dist.all_reduce(total, group=self.cpu_group)
        return total.split(sizes, dim)[self.rank_in_group]

    base = "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
    mock.patch.multiple(base, all_gatherv=all_gatherv, reduce_scatterv=reduce_scatterv).start()
    mock.patch("vllm.v1.worker.cpu_worker.get_worker_memory_nodes", return_value=[0]).start()


def _kill_if_running(process, parent):
    if os.getpid() == parent and process.is_alive():
        os.killpg(process.pid, signal.SIGKILL)


class ServerError(Exception):
    """The status and the body of a reply."""
