"""Starting the real vLLM on a CPU. It is imported once, and each engine runs in a fork."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import traceback
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

# Without these, vLLM reports its use and looks for a public address.
QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
FORKING = {"OMP_NUM_THREADS": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
os.environ.update(QUIET | FORKING, VLLM_ALLOW_INSECURE_SERIALIZATION="1")  # the tests send functions to its workers
os.environ["TORCHDYNAMO_DISABLE"] = "1"  # its sampler would be compiled in each fork
os.environ.pop("TRITON_INTERPRET", None)

import torch  # noqa: E402

# vLLM's CPU worker replaces these, and the simulated GPUs need them.
_REPLACED = {
    torch: "Event Stream",
    torch.Tensor: "pin_memory record_stream",
    torch.cuda: "Event Stream set_stream current_stream stream",
    torch.accelerator: "set_stream current_stream synchronize empty_cache get_memory_info",
}
TORCHS_OWN = [(owner, name, getattr(owner, name)) for owner, names in _REPLACED.items() for name in names.split()]

from vllm import LLM, ModelRegistry, SamplingParams  # noqa: E402
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, get_quantization_config  # noqa: E402

OURS = {"load_format": "shardload"}
BOTH = OURS | {"config_format": "shardload"}
LAYOUTS = {
    "tp1": {},
    "tp2": {"tensor_parallel_size": 2},
    "tp2-ep": {"tensor_parallel_size": 2, "enable_expert_parallel": True},
}
# Many short prompts reach most experts, and the last spans two blocks of the cache.
PROMPTS = [[(37 * i + 11 * j + 5) % 256 for j in range(1 + i % 5)] for i in range(39)] + [list(range(20, 60))]
_MODELS = {
    "Qwen3MoeForCausalLM": "qwen3_moe",
    "MixtralForCausalLM": "mixtral",
    "GraniteMoeForCausalLM": "granitemoe",
    "GptOssForCausalLM": "gpt_oss",
    "Llama4ForCausalLM": "llama4",
    "LlamaForCausalLM": "llama",
    "DeepseekV3ForCausalLM": "deepseek_v2",
    "MistralForCausalLM": "mistral",
    "Mamba2ForCausalLM": "mamba2",
}
LIMIT_SECONDS = 300
_PRELOADED = """v1.engine.llm_engine v1.executor.multiproc_executor v1.worker.cpu.standalone_model_runner
    entrypoints.anthropic.protocol entrypoints.openai.chat_completion.protocol tool_parsers.utils"""

import_module("tests.support.forks")
import_module("vllm_cpu_shim.worker")
for _module in _PRELOADED.split():
    import_module(f"vllm.{_module}")
for _method in QUANTIZATION_METHODS:
    get_quantization_config(_method)
# vLLM would start a new Python to inspect each class.
for _name, _module in _MODELS.items():
    ModelRegistry.register_model(_name, getattr(import_module(f"vllm.model_executor.models.{_module}"), _name))


def forked(function, *args, **options):
    """Return what a function returns in a fork, with what vLLM logged there and in its workers. Raise its error."""
    with tempfile.TemporaryDirectory() as folder:
        log, result = Path(folder, "log"), Path(folder, "result")
        process = multiprocessing.get_context("fork").Process(target=_main, args=(log, result, function, args, options))
        process.start()
        process.join(LIMIT_SECONDS)
        hung = process.is_alive()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # the group is the fork's own, with its workers
        text = log.read_text()
        assert not hung, text
        failure, value = pickle.loads(result.read_bytes())
    if failure:
        raise EngineError(f"{failure}\n{text}")
    return value, text


class EngineError(Exception):
    """The traceback of a fork, followed by its log."""


def _main(log, result, function, args, options):
    os.setpgid(0, 0)
    gc.freeze()  # vLLM collects garbage many times as it starts
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    sys.stdout, sys.stderr = (open(descriptor, "w", buffering=1, closefd=False) for descriptor in (1, 2))  # noqa: SIM115
    try:
        outcome = None, function(*args, **options)
    except BaseException:
        outcome = traceback.format_exc(), None
    result.write_bytes(pickle.dumps(outcome))
    os._exit(0)


@contextmanager
def engine(model, **options):
    llm = LLM(str(model), **{"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 64} | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def state_of(worker):
    """The dtype, shape and bytes of each parameter that a worker holds."""
    return described(worker.get_model())


def described(model):
    return {
        name: (
            str(parameter.dtype),
            tuple(parameter.shape),
            parameter.data.contiguous().view(-1).view(torch.uint8).cpu().numpy().tobytes(),
        )
        for name, parameter in model.named_parameters()
    }


def parameters(model, **options):
    with engine(model, **options) as llm:
        return llm.collective_rpc(state_of)


def assert_same_parameters(first, second):
    for ours, theirs in zip(first, second, strict=True):
        assert ours.keys() == theirs.keys()
        differing = [name for name in ours if ours[name] != theirs[name]]
        assert not differing, differing


def generate(llm):
    """For each prompt: the new tokens, and at each step the log-probabilities of the likeliest 20."""
    sampling = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=20, detokenize=False)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], sampling, use_tqdm=False)
    return [
        (
            list(output.token_ids),
            [{token: candidate.logprob for token, candidate in step.items()} for step in output.logprobs],
        )
        for output in (result.outputs[0] for result in results)
    ]


def generated(model, **options):
    with engine(model, **options) as llm:
        return generate(llm)


@torch.no_grad()
def agreement(generations, model, tolerance=0.02):
    """The share of steps at which a transformers model gives the same log-probabilities, but for rounding."""
    close = []
    for prompt, (tokens, steps) in zip(PROMPTS, generations, strict=True):
        rows = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].float().log_softmax(-1)
        for step, row in zip(steps, rows, strict=True):
            # In standard deviations of the logits, bfloat16's rounding gives about 0.006.
            close.append((row[list(step)] - torch.tensor(list(step.values()))).abs().mean() < tolerance * row.std())
    return sum(map(float, close)) / len(close)
