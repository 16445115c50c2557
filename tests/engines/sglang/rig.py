"""Starting the real SGLang's model runner on a CPU. It is imported once, and each rank runs in a fork."""

import logging
import multiprocessing
import os
import pickle
import pkgutil
import re
import sys
import tempfile
import time
import traceback
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch

from tests.engines.sglang import stubs
from tests.support.servers import free_ports

import_module("tests.support.forks")

OURS = ("--load-format", "shardload")
ON_A_CPU = ("--device", "cpu", "--skip-tokenizer-init", "--attention-backend", "torch_native")
LAYOUTS = {"tp1": (), "tp2": ("--tp-size", "2"), "tp2-ep": ("--tp-size", "2", "--ep-size", "2")}
_MODELS = {"qwen3_moe", "deepseek_v2", "deepseek_nextn", "mixtral", "llama", "llama4", "mllama4", "gpt_oss"}
LIMIT_SECONDS = 120


def _only_loopback(event, arguments):
    if event == "socket.getaddrinfo" or (event == "socket.connect" and isinstance(arguments[1], tuple)):
        host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
        if host not in (None, "localhost", "127.0.0.1", "::1"):
            pytest.fail(f"SGLang tried to reach {host}.")


sys.addaudithook(_only_loopback)
_folder = Path(find_spec("sglang").origin).parent / "srt" / "models"
os.environ.pop("TRITON_INTERPRET", None)
os.environ.update(
    GLOO_SOCKET_IFNAME="lo",
    SGLANG_HOST_IP="127.0.0.1",  # without it, SGLang looks for a public address
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
    SGLANG_CPU_OMP_THREADS_BIND="0|0|0|0",
    SGLANG_DISABLED_MODEL_ARCHS=",".join({module.name for module in pkgutil.iter_modules([_folder])} - _MODELS),
)
stubs.stub_packages()

from sglang.srt.configs.model_config import ModelConfig  # noqa: E402
from sglang.srt.distributed import bootstrap  # noqa: E402
from sglang.srt.layers.moe import initialize_moe_config  # noqa: E402
from sglang.srt.model_executor.model_runner import ModelRunner  # noqa: E402
from sglang.srt.plugins import load_plugins  # noqa: E402
from sglang.srt.runtime_context import SpawnRanks, publish  # noqa: E402
from sglang.srt.server_args import prepare_server_args  # noqa: E402

import_module("sglang.srt.models.registry")
stubs.stub_kernels()
# This fills `torch.empty` with NaN or the largest integer, so that memory which nothing loads compares equal.
torch.use_deterministic_algorithms(True)


class Rank(NamedTuple):
    value: Any
    error: str | None
    log: str


def outcomes(function, model, *flags):
    """Start a runner on each rank that the flags ask for, and call `function(runner)` there."""
    flags = [str(flag) for flag in flags]
    size = 1
    for flag in {"--tp-size", "--pp-size"} & set(flags):
        size *= int(flags[flags.index(flag) + 1])
    (port,) = free_ports(1)
    return forked(lambda rank: function(start(model, flags, rank, port)), size)


def values(function, model, *flags):
    return values_of(outcomes(function, model, *flags))


def values_of(ranks):
    assert not any(rank.error for rank in ranks), "\n".join(f"{rank.error}\n{rank.log}" for rank in ranks)
    return [rank.value for rank in ranks]


def start(model, flags, rank, port):
    """Do what `sglang.launch_server` and its scheduler do, up to the end of the model's load."""
    load_plugins()
    arguments = prepare_server_args(["--model-path", str(model), *ON_A_CPU, *flags])
    arguments.resolve_once()
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=rank, dp_rank=None, gpu_id=rank))
    config = ModelConfig.from_server_args(arguments)
    bootstrap.init_parallel_runtime(server_args=arguments, device="cpu", dist_port=port)
    bootstrap.init_layer_runtime(model_config=config)
    initialize_moe_config()
    return ModelRunner(config, 0.5, rank, port, arguments)


def forked(function, size=1):
    """Return what `function(rank)` returns or raises in each of several forks, with what was logged there."""
    with tempfile.TemporaryDirectory() as name:
        folders = [Path(tempfile.mkdtemp(dir=name)) for _ in range(size)]
        context, deadline = multiprocessing.get_context("fork"), time.monotonic() + LIMIT_SECONDS
        processes = [context.Process(target=_main, args=(function, *numbered)) for numbered in enumerate(folders)]
        for process in processes:
            process.start()
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
        logs = [(folder / "log").read_text() for folder in folders]
        assert [process.exitcode for process in processes] == [0] * size, logs
        return [
            Rank(*pickle.loads((folder / "result").read_bytes()), log)
            for folder, log in zip(folders, logs, strict=True)
        ]


def _main(function, rank, folder):
    torch.set_num_threads(1)  # a fork remakes its thread pool, which fails if several threads do so at once
    logger = logging.getLogger("sglang")
    logger.addHandler(logging.FileHandler(folder / "log"))
    logger.setLevel(logging.INFO)
    try:
        outcome = function(rank), None
    except BaseException:
        outcome = None, traceback.format_exc()
    (folder / "result").write_bytes(pickle.dumps(outcome))
    os._exit(0)


def parameters(runner):
    return described(runner.model)


def described(model):
    """The dtype, shape and bytes of each parameter, and of each tensor that a module derives from its weights."""
    tensors = dict(model.named_parameters())
    for prefix, module in model.named_modules():
        tensors |= {
            f"{prefix}.{name}": attribute
            for name, attribute in vars(module).items()
            if isinstance(attribute, torch.Tensor)
        }
    return {
        name: (tensor.dtype, tuple(tensor.shape), tensor.data.contiguous().view(-1).view(torch.uint8).numpy().tobytes())
        for name, tensor in tensors.items()
    }


def differing(first, second):
    """The names that differ between two lists of ranks' parameters."""
    pairs = list(zip(first, second, strict=True))
    assert all(ours and ours.keys() == theirs.keys() for ours, theirs in pairs)
    return [name for ours, theirs in pairs for name in ours if ours[name] != theirs[name]]


def unloaded(ranks):
    """The names of the 16-bit floating tensors that still hold a NaN."""
    return [
        name
        for rank in ranks
        for name, (dtype, _, data) in rank.items()
        if data
        and dtype in (torch.bfloat16, torch.float16)
        and torch.frombuffer(bytearray(data), dtype=dtype).isnan().any()
    ]


def reads(log):
    """From each of shardload's log lines: the rank, the percentage that it read, and the bytes that it read whole."""
    lines = re.findall(r"shardload: rank (\d+) read .* \(([\d.]+)% .* seconds\. ([\d,]+) bytes had", log)
    return [(int(rank), float(share), int(whole.replace(",", ""))) for rank, share, whole in lines]
