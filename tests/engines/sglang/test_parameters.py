"""SGLang's models get the same bits from shardload as from SGLang's default loader."""

import json
import pkgutil
import threading

import pytest
import torch
from safetensors.torch import save_file

from shardload import open_checkpoint
from tests.engines.sglang.rig import (
    LAYOUTS,
    OURS,
    described,
    differing,
    forked,
    outcomes,
    parameters,
    reads,
    start,
    unloaded,
    values,
    values_of,
)
from tests.rigs import simulated_gpu
from tests.support.clusters import require_gpus
from tests.support.making import REFERENCES, copy_of, edited_json, edited_tensors, write_moe
from tests.support.models import tiny_model
from tests.support.servers import free_ports

MADE = ("qwen-bf16", "qwen-w4a16", "deepseek-bf16", "deepseek-fp8_block")
LOADABLE = (
    "awq-qwen3_moe-w4-g32-asym",
    "ct-mixtral-w4a16-g32-old",
    "fp8-qwen3_moe-block-w384",
    "gptq-qwen3_moe-w4-g32-sym",
    "modelopt-qwen3moe-fp8",
)


def check_same(function, source, *flags):
    """Return what each rank logged."""
    ranks = outcomes(function, source, *flags, *OURS)
    assert differing(values_of(ranks), values(function, source, *flags)) == []
    assert unloaded(values_of(ranks)) == []
    return [rank.log for rank in ranks]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", MADE)
def test_each_rank_gets_the_same_parameters_from_its_share(name, layout, made):
    for number, log in enumerate(check_same(parameters, made(name), *LAYOUTS[layout])):
        ((rank, share, _),) = reads(log)
        assert rank == number
        assert share < {"tp1": 101, "tp2": 75, "tp2-ep": 60}[layout]


@pytest.mark.parametrize("name", [name for name in LOADABLE if name in REFERENCES])
def test_reference_checkpoints(name):
    (log,) = check_same(parameters, REFERENCES[name])
    assert len(reads(log)) == 1


def test_each_pipeline_stage_reads_its_own_layers(made):
    for log in check_same(parameters, made("qwen-w4a16"), "--pp-size", "2"):
        ((_, share, _),) = reads(log)
        assert share < 60


def placed_by(slots):
    return "--init-expert-location", json.dumps({"physical_to_logical_map": slots})


@pytest.mark.parametrize("name", ["qwen-bf16", "deepseek-bf16"])
def test_experts_go_to_their_given_slots_and_to_those_of_a_rearrangement(name, made):
    """Two experts have a second slot. After SGLang's balancer has moved them all, an update from disk follows."""
    folder = made(name)
    config = open_checkpoint(folder).config
    count = config.get("n_routed_experts") or config["num_experts"]
    first = [[(3 * layer - slot) % count for slot in range(count + 2)] for layer in range(2)]
    second = [slots[::-1] for slots in first]
    flags = (*LAYOUTS["tp2-ep"], "--ep-num-redundant-experts", "2", "--ep-dispatch-algorithm", "dynamic")

    def rearranged_and_updated(runner):
        from sglang.srt.eplb.expert_location import ExpertLocationMetadata, get_global_expert_location_metadata

        started = parameters(runner)
        moved = ExpertLocationMetadata.init_by_mapping(runner.model_config, torch.tensor(second))
        get_global_expert_location_metadata().update(moved, update_layer_ids=[0, 1])
        assert runner.weight_updater.update_weights_from_disk(str(folder), "shardload")[0]
        return started, parameters(runner)

    started, updated = zip(*values(rearranged_and_updated, folder, *flags, *placed_by(first), *OURS), strict=True)
    assert differing(started, values(parameters, folder, *flags, *placed_by(first))) == []
    assert differing(updated, values(parameters, folder, *flags, *placed_by(second))) == []
    assert unloaded(started) == [] != differing(started, updated)


def test_the_exchange_gets_the_device_group_only_if_that_has_nccl(made):
    """A group whose NCCL is the simulator's stands in for a GPU server's."""

    def groups_used(runner):
        from sglang.srt.runtime_context import get_parallel

        coordinator = get_parallel().tp_group
        with runner.loader._together(True) as comm:
            on_cpus = comm.group is coordinator.cpu_group
        simulated_gpu.install(2)
        coordinator.device_group = torch.distributed.new_group(backend="nccl")
        with runner.loader._together(True) as comm:
            return on_cpus, comm.group is coordinator.device_group

    require_gpus(2, alone=False)
    assert values(groups_used, made("qwen-bf16"), *OURS, *LAYOUTS["tp2"]) == [(True, True)] * 2


def test_deepseeks_loader_stays_on_its_thread_only_for_shardload(made):
    def threads_that_copy(flags):
        from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

        def recording(*args, **options):
            threads.add(threading.current_thread())
            return original(*args, **options)

        threads, original = set(), FusedMoE._weight_loader_impl
        FusedMoE._weight_loader_impl = recording
        runner = start(made("deepseek-bf16"), flags, 0, *free_ports(1))
        ours = threads.copy()
        threads.clear()
        assert runner.weight_updater.update_weights_from_disk(str(made("deepseek-bf16")), "auto")[0]
        return ours == {threading.current_thread()}, bool(threads) and threading.current_thread() not in threads

    made("deepseek-bf16")
    assert values_of(forked(lambda rank: threads_that_copy(OURS))) == [(True, True)]


def test_a_draft_model_reads_only_its_layer(made):
    def draft(runner):
        from sglang.srt.configs.device_config import DeviceConfig
        from sglang.srt.configs.model_config import ModelConfig
        from sglang.srt.model_loader import get_model

        config = ModelConfig.from_server_args(runner.server_args, is_draft_model=True)
        with runner.model_context():
            model = get_model(model_config=config, load_config=runner.load_config, device_config=DeviceConfig("cpu"))
        assert type(model).__name__ == "DeepseekV3ForCausalLMNextN"
        # It borrows these two from its target.
        return {
            name: parameter
            for name, parameter in described(model).items()
            if "embed_" not in name and "lm_head" not in name
        }

    (log,) = check_same(draft, made("deepseek-bf16"))
    (_, target, _), (_, own, _) = reads(log)
    assert target + own < 101


def test_secondary_weights_follow_the_primary_ones(made, tmp_path):
    other = write_moe(tmp_path / "other", 4, 32, symmetric=True, num_hidden_layers=1)
    (other / "extra").mkdir()
    save_file({"gate": torch.arange(100.0)}, other / "extra" / "gate.safetensors")

    def received(runner):
        from sglang.srt.configs.device_config import DeviceConfig

        def load_weights(pairs):
            for name, tensor in pairs:
                model.register_parameter(name.replace(".", " "), torch.nn.Parameter(tensor.clone(), False))

        source, model = runner.loader.Source, torch.nn.Module()
        picked = {"allow_patterns_overrides": ["extra/*.safetensors"], "safetensors_index_file": None}
        model.secondary_weights = [source(str(other), None, "a."), source(str(other), None, "b.", **picked)]
        model.load_weights = load_weights
        runner.loader.load_weights(model=model, model_config=runner.model_config, device_config=DeviceConfig("cpu"))
        assert list(dict.fromkeys(name[:2] for name in model._parameters))[-2:] == ["a ", "b "]
        return described(model)

    (log,) = check_same(received, made("qwen-bf16"))
    assert log.count("shardload: SGLang reads") == 1


def test_empty_weight_shapes_become_true_ones(made, tmp_path):
    folder = copy_of(made("qwen-w4a16"), tmp_path)
    with edited_tensors(folder) as tensors:
        tensors |= {name: torch.empty(0, dtype=torch.int64) for name in tensors if name.endswith("weight_shape")}
    ours = values(parameters, folder, *OURS, *LAYOUTS["tp2"])
    assert any("weight_shape" in name for name in ours[0])
    assert differing(ours, values(parameters, made("qwen-w4a16"), *LAYOUTS["tp2"])) == []


def test_sglang_still_reads_adapters_and_draft_embeddings_itself(made, tmp_path):
    save_file({"lora_A": torch.ones(2)}, tmp_path / "adapter_model.safetensors")

    def read(runner):
        from sglang.srt.model_loader.loader import DefaultModelLoader
        from sglang.srt.speculative import pp_draft_embedding

        pairs = DefaultModelLoader(runner.load_config)._get_weights_iterator(
            DefaultModelLoader.Source(str(tmp_path), None)
        )
        found = pp_draft_embedding.prepare_checkpoint_files(
            str(tmp_path), revision=None, load_config=runner.load_config
        )
        return [name for name, _ in pairs], found[1]

    ours = values(read, made("qwen-bf16"), *OURS, "--model-loader-extra-config", '{"exchange": "never"}')
    assert ours == [(["lora_A"], [str(tmp_path / "adapter_model.safetensors")])]


def test_files_beside_the_index_are_treated_as_sglang_treats_them(made, tmp_path):
    """It reads GLM's unindexed draft layer, and leaves beam search's head alone."""
    glm, beams = copy_of(made("qwen-bf16"), tmp_path / "glm"), copy_of(made("qwen-bf16"), tmp_path / "beams")
    with edited_tensors(glm) as tensors:
        (glm / "model.safetensors.index.json").write_text("{}")
        with edited_json(glm / "model.safetensors.index.json") as index:
            index["weight_map"] = dict.fromkeys(tensors, "model.safetensors")
    save_file({"model.layers.2.enorm.weight": torch.ones(256)}, glm / "mtp.safetensors")
    (beams / "model.safetensors.index.json").unlink(missing_ok=True)
    save_file({"trie.weight": torch.ones(256)}, beams / "trie_output_head.safetensors")

    def further_names(runner):
        config, loader = runner.model_config, runner.loader
        config.hf_config.update({"architectures": ["Glm4MoeForCausalLM"], "num_nextn_predict_layers": 1})
        sources = [loader.Source(str(folder), None, model_config=config) for folder in (glm, beams)]
        return [{name for name, _ in loader._get_weights_iterator(source)} - set(tensors) for source in sources]

    for flags in ((), OURS):
        assert values(further_names, made("qwen-bf16"), *flags) == [[{"model.layers.2.enorm.weight"}, set()]]


@pytest.mark.parametrize(("family", "layout"), [("qwen3_moe", "tp2-ep"), ("mixtral", "tp2")])
def test_experts_that_are_stacked_as_transformers_holds_them(family, layout, tmp_path):
    model = tiny_model(
        family, hidden_size=128, intermediate_size=128, moe_intermediate_size=128, head_dim=32
    ).bfloat16()
    model.save_pretrained(tmp_path / "separate")
    model.config.save_pretrained(tmp_path / "stacked")
    save_file(model.state_dict(), tmp_path / "stacked" / "model.safetensors")
    assert "model.layers.0.mlp.experts.gate_up_proj" in model.state_dict()
    ranks = outcomes(parameters, tmp_path / "stacked", *OURS, *LAYOUTS[layout])
    assert differing(values_of(ranks), values(parameters, tmp_path / "separate", *LAYOUTS[layout])) == []
    assert [reads(rank.log)[0][2] for rank in ranks] == [0, 0]


@pytest.mark.parametrize("layout", ["tp2", "tp2-ep"])
def test_sglangs_own_function_loads_only_the_first_experts(layout, tmp_path, monkeypatch):
    folder = write_moe(tmp_path, 4, 32, symmetric=True, num_experts=16, num_hidden_layers=2, moe_intermediate_size=128)

    def counting(layer, param, loaded_weight, weight_name, shard_id, expert_id):
        names.append(weight_name)
        original(layer, param, loaded_weight, weight_name, shard_id, expert_id)

    def parameters_and_calls(runner):
        assert not any("_weight_loader_impl" in vars(module) for module in runner.model.modules())
        return parameters(runner), sum("shape" not in name for name in names)

    layer_class = pkgutil.resolve_name("sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE")
    names, original = [], layer_class._weight_loader_impl
    monkeypatch.setattr(layer_class, "_weight_loader_impl", counting)
    ours, calls = zip(*values(parameters_and_calls, folder, *LAYOUTS[layout], *OURS), strict=True)
    assert differing(ours, values(parameters, folder, *LAYOUTS[layout])) == []
    assert max(calls) <= 6 * (2 + 1)  # the codes and scales of three matrices, in two slots and then in one
