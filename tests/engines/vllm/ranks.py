"""vLLM's models and loaders on real ranks, with no engine around them. It serves what the shim loads but cannot run."""

import multiprocessing
import pickle
import tempfile
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path

from tests.engines.vllm.rig import TORCHS_OWN, described, forked  # isort: skip (it sets vLLM's environment)
import torch
from vllm.config import LoadConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model_loader
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

from tests.rigs import simulated_gpu
from tests.support import clusters


def on_vllm_ranks(function, model, *args, trainer=None, on_gpus=False, **options):
    """Return what `function(vllm_config, *args)` returns on each rank, and the log.

    A `trainer` is called in one more process, and its result comes last. `on_gpus` gives each a simulated GPU.
    """
    return forked(_start, function, model, args, trainer, on_gpus, options)


def loaded(config, load_format="auto"):
    """Build, load and prepare a model, as a worker does."""
    config.compilation_config.static_forward_context.clear()
    return loader_for(load_format).load_model(config, config.model_config)


def loader_for(load_format):
    return get_model_loader(LoadConfig(load_format=load_format, use_tqdm_on_load=False))


def built(config, model_config=None):
    with set_default_torch_dtype(config.model_config.dtype):
        return loader_for("auto").create_model(config, model_config or config.model_config)


def loaded_both_ways(config, prepare=lambda model: None):
    """The parameters after `load_weights`, by vLLM's default loader and by shardload's."""
    model, states = built(config), []
    prepare(model)
    for load_format in ("auto", "shardload"):
        for parameter in model.parameters():
            parameter.data.fill_(1)  # vLLM takes a scale of 1 for one that is not loaded yet
        loader_for(load_format).load_weights(model, config.model_config)
        states.append(described(model))
    return states


def _start(function, model, args, trainer, on_gpus, options):
    settings = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 64} | options
    eplb_config = settings.pop("eplb_config", None)
    config = EngineArgs(str(model), **settings).create_engine_config()
    if eplb_config is not None:  # vLLM refuses it for the CPU's model runner, which is not used here
        config.parallel_config.enable_eplb, config.parallel_config.eplb_config = True, eplb_config
    with tempfile.TemporaryDirectory() as folder:
        ranks = range(config.parallel_config.world_size)
        jobs = [partial(_as_rank, rank, folder, config, function, args, on_gpus) for rank in ranks]
        if trainer is not None:
            jobs.append(trainer)
        gpus = len(jobs) if on_gpus else 0
        paths = [Path(folder, str(number)) for number in range(len(jobs))]
        context = multiprocessing.get_context("fork")
        processes = []
        for number, job in enumerate(jobs):
            processes.append(context.Process(target=_main, args=(job, number, gpus, paths[number])))
            processes[-1].start()
        running = {process.sentinel: process for process in processes}
        while running:
            ended = running.pop(wait(running)[0])
            ended.join()
            assert ended.exitcode == 0, "a rank failed"
        return [pickle.loads(path.read_bytes()) for path in paths]


def _main(job, number, gpus, path):
    if gpus:
        for owner, name, original in TORCHS_OWN:
            setattr(owner, name, original)
        clusters._simulator = simulated_gpu.install(gpus)
        torch.cuda.set_device(number)
    result = job()
    assert not gpus or not clusters.simulator().faults(), sorted(clusters.simulator().faults())
    path.write_bytes(pickle.dumps(result))


def _as_rank(rank, folder, config, function, args, on_gpus):
    config.parallel_config.rank = rank
    if on_gpus:
        config.load_config.device = f"cuda:{rank}"
    with set_current_vllm_config(config), torch.no_grad():
        init_worker_distributed_environment(config, rank, f"file://{folder}/store", rank, "nccl" if on_gpus else "gloo")
        return function(config, *args)
