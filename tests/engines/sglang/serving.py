"""SGLang's real HTTP server, tokenizer manager and schedulers, started in forks so that they need import nothing."""

import gc
import json
import multiprocessing
import os
import pickle
import re
import runpy
import signal
import sys
import tempfile
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import psutil
import torch

from tests.engines.sglang.rig import LIMIT_SECONDS, ON_A_CPU, described
from tests.engines.sglang.stubs import complete_forward_pass
from tests.support.servers import free_ports

KEY = "planted-admin-key"
_FLAGS = (
    *ON_A_CPU,
    *("--host", "127.0.0.1", "--admin-api-key", KEY, "--grammar-backend", "none"),
    *("--max-total-tokens", "2048", "--max-running-requests", "8", "--skip-server-warmup", "--sleep-on-idle"),
)
import_module("sglang.srt.entrypoints.http_server")
complete_forward_pass()
gc.freeze()  # building a sync looks through all other objects, and SGLang has a million
_UPDATES = import_module("sglang.srt.managers.scheduler_components.weight_updater")


class ServerError(Exception):
    """The status and the body of a reply."""


class Server:
    """`sglang.launch_server`. Making it starts it, and `with` waits for it and kills it at the end."""

    def __init__(self, model, *flags, prepare=None):
        """`prepare` is called in the fork."""
        (port,) = free_ports(1)
        self.url, self._folder = f"http://127.0.0.1:{port}", tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        self._log.touch()
        arguments = ["launch_server", "--model-path", model, "--port", port, *_FLAGS, *flags]
        self._process = multiprocessing.get_context("fork").Process(target=self._serve, args=(arguments, prepare))
        self._process.start()

    def __enter__(self):
        try:
            wait_until(lambda: "fired up" in self._log.read_text() or not self._process.is_alive())
            assert self._process.is_alive()
        except BaseException:
            self.__exit__(True)
            raise
        return self

    def __exit__(self, failure, *details):
        shared_files = self._shared_files()
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # the group is the server's own, with its workers
        self._process.join()
        for file in shared_files:
            Path(file).unlink(missing_ok=True)
        if failure:
            print(self._log.read_text())
        self._folder.cleanup()

    def open(self, path, body=None):
        """Post JSON to a path, or with no body get it. An error is raised with the server's words."""
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
        request = Request(self.url + path, None if body is None else json.dumps(body).encode(), headers)
        try:
            return build_opener(ProxyHandler({})).open(request, timeout=LIMIT_SECONDS)
        except HTTPError as error:
            raise ServerError(f"{error.code}: {error.read().decode()}") from None

    def ask(self, path, body=None):
        with self.open(path, body) as reply:
            return json.loads(reply.read() or "null")

    def parameters(self):
        """What `rig.parameters` gives, for each worker."""
        return [tensors for tensors, _ in self._reports()]

    def addresses(self):
        """Where each worker's parameters are. A CUDA graph would hold these."""
        return [addresses for _, addresses in self._reports()]

    def _shared_files(self):
        """A server that is killed leaves these behind."""
        files = set()
        with suppress(psutil.Error, OSError):
            server = psutil.Process(self._process.pid)
            for process in (server, *server.children(recursive=True)):
                files |= set(re.findall(r"/dev/shm/\S+$", Path(f"/proc/{process.pid}/maps").read_text(), re.MULTILINE))
        return files

    def _reports(self):
        folder = Path(tempfile.mkdtemp(dir=self._folder.name))
        count = self.ask("/get_weights_by_name", {"name": str(folder)})
        count = count if isinstance(count, int) else count[0]
        wait_until(lambda: len(list(folder.glob("*.done"))) == count)
        return [pickle.loads(file.read_bytes()) for file in sorted(folder.iterdir())]

    def _serve(self, arguments, prepare):
        os.setpgid(0, 0)
        gc.freeze()
        for descriptor in (1, 2):
            os.dup2(os.open(self._log, os.O_WRONLY | os.O_APPEND), descriptor)
        sys.stdout, sys.stderr = (open(descriptor, "w", buffering=1, closefd=False) for descriptor in (1, 2))  # noqa: SIM115
        os.environ.update(SGLANG_PYSPY_DUMP_BEFORE_CRASH="0", SGLANG_CUDA_COREDUMP_BEFORE_CRASH="0")
        tempfile.tempdir = self._folder.name
        torch.set_num_threads(1)
        torch._dynamo.config.disable = True
        multiprocessing.set_start_method("fork", force=True)
        multiprocessing.set_start_method = lambda *args, **options: None
        _UPDATES.SchedulerWeightUpdaterManager.get_weights_by_name = _report
        if prepare:
            prepare()
        sys.argv = list(map(str, arguments))
        runpy.run_module("sglang.launch_server", run_name="__main__")


def _report(manager, request):
    """Write a worker's parameters into the folder that is given as a weight's name. Reply with the workers' number."""
    parallel, model = _UPDATES.get_parallel(), manager.tp_worker.model_runner.model
    addresses = {name: parameter.data_ptr() for name, parameter in model.named_parameters()}
    file = Path(request.name, f"{parallel.dp_rank}-{parallel.pp_rank}-{parallel.tp_rank}")
    file.write_bytes(pickle.dumps((described(model), addresses)))
    file.rename(f"{file}.done")
    return _UPDATES.GetWeightsByNameReqOutput(parameter=parallel.dp_size * parallel.pp_size * parallel.tp_size)


def wait_until(condition):
    deadline = time.monotonic() + LIMIT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
