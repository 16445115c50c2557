"""Most experts are loaded without vLLM's Python, and get the bits that its default loader gives them."""

import pytest
from safetensors import safe_open

from shardload.engines.vllm.placement import expert_layers, job_shape
from tests.engines.vllm.ranks import built, loaded_both_ways, loader_for, on_vllm_ranks
from tests.engines.vllm.rig import LAYOUTS, assert_same_parameters
from tests.support.counting import counted_calls
from tests.support.making import write_moe
from tests.support.models import tiny_model

LAYERS, FEW, MANY = 2, 8, 40


def stacked(folder, experts):
    sizes = {"hidden_size": 128, "intermediate_size": 64, "head_dim": 32, "num_hidden_layers": LAYERS}
    tiny_model("granitemoe", num_local_experts=experts, **sizes).bfloat16().save_pretrained(folder)
    with safe_open(folder / "model.safetensors", "pt") as file:
        assert "model.layers.0.block_sparse_moe.input_linear.weight" in file.keys()  # noqa: SIM118
    return folder


def apart(folder, experts):
    return write_moe(folder, 4, moe_intermediate_size=64, num_experts=experts, num_hidden_layers=LAYERS)


def states_and_calls(config):
    """Opening is not counted, since the core's tests guard that."""
    states, loader = loaded_both_ways(config), loader_for("shardload")
    config.compilation_config.static_forward_context.clear()
    model = built(config)
    usual_loaders = [getattr(parameter, "weight_loader", None) for parameter in model.parameters()]
    with loader._together() as comm:
        gathered = loader.gather(comm, model, config.model_config)
    loader.gather = lambda *_, **__: gathered
    with counted_calls() as calls:
        loader.load_weights(model, config.model_config)
    assert [getattr(parameter, "weight_loader", None) for parameter in model.parameters()] == usual_loaders
    assert job_shape(expert_layers(model)) == (2, 1, 2 if config.parallel_config.enable_expert_parallel else 1, 1)
    return states, calls.total()


@pytest.mark.both_releases
@pytest.mark.parametrize(("make", "layout", "most_calls"), [(stacked, "tp2", 10), (apart, "tp2-ep", 13)])
def test_each_further_matrix_costs_few_calls(make, layout, most_calls, tmp_path):
    """A packed matrix is three tensors."""
    counts = []
    for experts in (FEW, MANY):
        ranks, _ = on_vllm_ranks(states_and_calls, make(tmp_path / str(experts), experts), **LAYOUTS[layout])
        assert_same_parameters(*zip(*(states for states, _ in ranks), strict=True))
        counts.append(max(calls for _, calls in ranks))
    assert (counts[1] - counts[0]) / (3 * LAYERS * (MANY - FEW)) < most_calls
