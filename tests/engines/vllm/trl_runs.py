"""The trainer's side of test_trl.py. It runs in other processes, which do without vLLM."""

import json
import sys
import time
import warnings
from importlib import import_module
from unittest import mock
from urllib.request import ProxyHandler, Request, build_opener

import torch
import torch.distributed as dist
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from peft import LoraConfig
from torch.distributed.tensor import DTensor

from shardload import Layout, export_checkpoint
from tests.support.ranks import LIMIT_SECONDS
from tests.support.trl_trainers import trainer_of
from tests.support.tuning import as_torchrun_would, by_transformers, load

SETTINGS = {"use_vllm": True, "vllm_mode": "server", "num_generations": 4, "max_completion_length": 4, "seed": 0}
SETTINGS |= {"adam_epsilon": 1e-8, "lr_scheduler_type": "constant", "vllm_server_timeout": 60.0}
ON_EXPERTS = {"target_modules": ["q_proj", "o_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}


def checksums_at(url):
    """vLLM's own checksum of each parameter of a server with one worker."""
    body = json.dumps({"method": "compute_weight_checksums"}).encode()
    request = Request(f"{url}/collective_rpc", body, {"Content-Type": "application/json"})
    (checksums,) = json.load(build_opener(ProxyHandler({})).open(request, timeout=LIMIT_SECONDS))["results"]
    return {key.rpartition(":")[2]: digest for key, digest in checksums.items()}


class Run:
    """A trainer whose reward function notes the server's checksums and exports the model, after each generation."""

    def __init__(self, name, root, url, model, kind="GRPO", lora=None, store=None, **settings):
        sys.modules["vllm"] = None
        self.folder, self.served, self.url = root / name, root / "served", url
        self.generations = []
        given = {"reward_funcs": self.reward, "peft_config": lora and LoraConfig(r=4, lora_alpha=32, **lora)}
        if store:
            given |= {"store": store, "like": self.served}
        settings = SETTINGS | {"vllm_server_base_url": url} | settings
        self.trainer = trainer_of(kind, model, self.folder, 4, given, import_module("shardload.trl"), **settings)

    def reward(self, completion_ids, **_):
        export = self.folder / f"export-{len(self.generations)}"
        checksums = checksums_at(self.url)
        export_checkpoint(self.trainer.model, export, self.served, group=dist.group.WORLD)
        self.generations.append({"export": export, "checksums": checksums, "completions": completion_ids})
        return [sum(tokens) / 100 for tokens in completion_ids]

    def train(self, *args):
        self.trainer.train(*args)
        return self.generations

    def evaluate(self):
        self.trainer.evaluate(self.trainer.train_dataset.select([0, 1]))


def on_one_rank(rank, root, url):
    start, served = str(root / "start"), root / "served"
    first = Run("full", root, url, start, max_steps=3, save_strategy="steps", save_steps=1)
    found = {"full": first.train()[:]}
    found["RLOO with LoRA"] = Run("rloo", root, url, start, "RLOO", {"target_modules": "all-linear"}).train()
    found["LoRA on packed experts"] = Run("packed", root, url, load(served, packed=True), lora=ON_EXPERTS).train()
    found["bfloat16"] = Run("bfloat16", root, url, load(start, dtype=torch.bfloat16), beta=0.1).train()
    found["through a store"] = Run("published", root, url, start, store=root / "store").train()
    assert len(list(root.glob("store/versions/*"))) == len(found["through a store"])

    resumed = Run("resumed", root, url, start, max_steps=3)
    resumed.evaluate()
    found["evaluated, then resumed"] = resumed.train(str(first.folder / "checkpoint-1"))

    first.generations.clear()
    first.folder /= "later"
    first.evaluate()
    first.trainer.model.lm_head.weight.data *= 2
    first.evaluate()
    found["changed between evaluations"] = first.generations
    return found


def long_completions(rank, root, url):
    """Return the warnings for each way to correct for the server's rounding."""
    found = {}
    for mode in ("sequence_mask", "token_truncate"):
        settings = {"max_steps": 1, "max_completion_length": 56, "vllm_importance_sampling_mode": mode}
        settings["temperature"] = 0.05  # this makes a tiny model's gap as wide as a real one's
        run = Run(
            mode,
            root,
            url,
            str(root / "start"),
            generation_kwargs={"stop_token_ids": [], "ignore_eos": True},
            **settings,
        )
        with warnings.catch_warnings(record=True, action="always") as given:
            run.train()
        found[mode] = " ".join(str(warning.message) for warning in given)
    return found


def with_top_k(rank, root, url):
    """TRL needs each token's candidates for this, and would ask for a vLLM in this process."""
    run = Run("top_k", root, url, str(root / "start"), max_steps=1, top_k=4)
    run.train()
    return run.trainer.state.log_history[0]


def under_fsdp2(run):
    """accelerate chooses FSDP only on accelerators, though it runs on CPUs too."""
    state = run.trainer.accelerator.state
    state.distributed_type, run.trainer.is_fsdp_enabled = DistributedType.FSDP, True
    state.fsdp_plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
    generations = run.train()
    assert all(isinstance(parameter, DTensor) for parameter in run.trainer.model.state_dict().values())
    return generations


def on_two_ranks(rank, root, url):
    as_torchrun_would(rank)
    start = root / "start"
    return {
        "DDP": Run("ddp", root, url, by_transformers(start)).train(),
        "TP": Run("tp", root, url, load(start, Layout(tp=2))).train(),
        "EP": Run("ep", root, url, load(start, Layout(ep=2))).train(),
        "RLOO with LoRA under TP": Run("rloo", root, url, load(start, Layout(tp=2, ep=2)), "RLOO", ON_EXPERTS).train(),
        "LoRA under EP": Run(
            "lora", root, url, load(root / "served", Layout(ep=2), packed=True), lora=ON_EXPERTS
        ).train(),
        "FSDP2": under_fsdp2(Run("fsdp2", root, url, by_transformers(start))),
    }


def on_gpus(rank, root, url):
    """Each rank has a simulated GPU, on a host of its own."""
    start, settings = root / "start", {"use_cpu": False}
    sys.modules["vllm"] = None

    mock.patch("trl.kernels.chunked_logprob._MM_OUT_DTYPE_DEVICES", ()).start()  # the simulator has no such addmm
    return {
        "DDP": Run("ddp", root, url, by_transformers(start, use_kernels=False), **settings).train(),
        "EP": Run("ep", root, url, load(start, Layout(ep=2), device="cuda"), **settings).train(),
    }


def with_restarts(rank, root, url):
    """The server is lost before the second update, and again between the third and its generation."""
    run = Run("restarts", root, url, str(root / "start"), max_steps=3)
    generation, calls = run.trainer.vllm_generation, []
    update = generation.sync_weights

    def interrupted_update():
        calls.append(None)
        if len(calls) == 2:
            have_restarted(root)
        update()
        if len(calls) == 3:
            have_restarted(root)

    generation.sync_weights = interrupted_update
    return {"restarts": run.train()}


def have_restarted(root):
    """Return once the test has killed the server. It is not up again yet."""
    cue, deadline = root / "restart", time.monotonic() + LIMIT_SECONDS
    cue.touch()
    while cue.exists():
        assert time.monotonic() < deadline
        time.sleep(0.05)
