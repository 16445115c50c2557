"""vLLM's models and loaders on real ranks, with no engine around them. It serves what the shim loads but cannot run."""

import multiprocessing
import pickle
import tempfile
from pathlib import Path

from tests.engines.vllm.rig import described, forked  # isort: skip (it sets vLLM's environment)
import torch
from vllm.config import LoadConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model_loader
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment


def on_vllm_ranks(function, model, *args, **options):
    """Return what `function(vllm_config, *args)` returns on each rank, and the log."""
    return forked(_start, function, model, args, options)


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


def _start(function, model, args, options):
    settings = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 64} | options
    config = EngineArgs(str(model), **settings).create_engine_config()
    with tempfile.TemporaryDirectory() as folder:
        ranks = range(config.parallel_config.world_size)
        context = multiprocessing.get_context("fork")
        processes = [context.Process(target=_main, args=(rank, Path(folder), config, function, args)) for rank in ranks]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in ranks]


def _main(rank, folder, config, function, args):
    with set_current_vllm_config(config), torch.no_grad():
        init_worker_distributed_environment(config, rank, f"file://{folder}/store", rank, "gloo")
        (folder / str(rank)).write_bytes(pickle.dumps(function(config, *args)))
