"""`shardload.trl` without a server. tests/engines/vllm/test_trl.py has those with one."""

import socket
import sys
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
from peft import LoraConfig

from shardload import LayoutError, RankError, ShardloadError, export_checkpoint
from tests.support.checking import assert_same_weights
from tests.support.models import tiny_model
from tests.support.ranks import caught, on_ranks
from tests.support.trl_trainers import trainer_of
from tests.support.tuning import as_torchrun_would

pytestmark = pytest.mark.skipif(find_spec("trl") is None, reason="needs TRL")


def reward(completion_ids, **_):
    return [sum(tokens) / 100 for tokens in completion_ids]


def made(kind, folder, module="shardload.trl", model=None, lora=None, **settings):
    model = model or tiny_model("llama", vocab_size=66)
    given, settings = {"reward_funcs": reward, "peft_config": lora}, {"num_generations": 4, "beta": 0.0} | settings
    return trainer_of(kind, model, folder, 4, given, import_module(module), max_completion_length=4, **settings)


@pytest.fixture
def no_server():
    """The settings for a port that is this test's own, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        address = {"vllm_server_host": "127.0.0.1", "vllm_server_port": held.getsockname()[1]}
        yield {"use_vllm": True, "vllm_mode": "server", "vllm_server_timeout": 0.0} | address


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_without_a_server_a_trainer_is_trls(kind, tmp_path):
    trainers = []
    for module in ("trl", "shardload.trl"):
        trainers.append(made(kind, tmp_path, module))
        trainers[-1].train()
        with pytest.raises(ImportError, match="vLLM is not available"):
            made(kind, tmp_path, module, use_vllm=True, vllm_mode="colocate")
    theirs, ours = trainers
    assert isinstance(ours, type(theirs))
    assert_same_weights(ours.model.state_dict(), theirs.model.state_dict())


def unreached(rank, folder, settings):
    """Return the error, and the names in TRL's modules that are not as they were."""
    as_torchrun_would(rank)
    import_module("shardload.trl")
    modules = [module for name, module in sys.modules.items() if name.startswith(("trl.trainer.", "trl.generation."))]
    before = [(vars(module), name, value) for module in modules for name, value in vars(module).items()]
    error = caught(made, "GRPO", folder, **settings)
    return type(error), str(error), [name for names, name, value in before if names[name] is not value]


@pytest.mark.skipif(find_spec("requests") is None, reason="TRL's client needs requests")
def test_every_rank_hears_of_a_missing_server_and_trls_modules_stay_as_they_were(no_server, tmp_path):
    results = on_ranks(2, unreached, tmp_path, no_server)
    for _, message, changed in results:
        assert f"can't be reached at http://127.0.0.1:{no_server['vllm_server_port']}" in message
        assert changed == []
    assert results[1][0] is RankError


@pytest.mark.parametrize(("zero_stage", "fsdp_version", "name"), [(3, None, "ZeRO-3"), (0, 1, "FSDP1")])
def test_flat_parameters_are_refused(zero_stage, fsdp_version, name, no_server, tmp_path, monkeypatch):
    backend = SimpleNamespace(zero_stage=zero_stage, fsdp_version=fsdp_version)  # both need accelerators
    monkeypatch.setattr("shardload.trl.DistributedBackend", lambda _: backend)
    with pytest.raises(LayoutError, match=name):
        made("GRPO", tmp_path, **no_server)


def test_a_model_that_transformers_keeps_quantized_is_refused(no_server, tmp_path):
    from transformers import AutoModelForCausalLM

    export_checkpoint(tiny_model("llama", vocab_size=66), tmp_path / "int4", "w4a16", group_size=8)
    model, lora = AutoModelForCausalLM.from_pretrained(tmp_path / "int4"), LoraConfig(target_modules=["embed_tokens"])
    with pytest.raises(LayoutError, match=r"quantized with compressed-tensors\. Load the model with shardload"):
        made("RLOO", tmp_path, model=model, lora=lora, **no_server)


def test_a_trl_that_is_too_old_or_lacks_a_name_says_so(monkeypatch):
    import_module("shardload.trl")
    monkeypatch.delitem(sys.modules, "shardload.trl")
    monkeypatch.delattr("trl.generation.vllm_generation.VLLMGeneration._init_vllm")
    with pytest.raises(ShardloadError, match=r"trl 1\.\S+ has no VLLMGeneration\._init_vllm"):
        import_module("shardload.trl")
    monkeypatch.setattr("trl.__version__", "1.20.2")
    with pytest.raises(ImportError, match=r"needs trl 1\.21 or later, but 1\.20\.2 is installed"):
        import_module("shardload.trl")
