"""Experts whose parts are stored as stacks."""

import warnings

import pytest
import torch

from shardload import (
    Layout,
    export_checkpoint,
    open_checkpoint,
)
from tests.formats.helpers import (
    EXPERTS,
    decodes_to,
)
from tests.support.checking import read_all, stored_tensors
from tests.support.making import (
    REFERENCES,
    edited_json,
    edited_tensors,
    write,
    write_moe,
)


def stacked(folder, names, fused=True, parts=None):
    """Stack each part of the experts. Returns the values that each stack must have, from the separate modules."""
    before, expected = read_all(open_checkpoint(folder)), {}
    modules = (
        {"gate_up": ("gate", "up"), "down": ("down",)} if fused else {role: (role,) for role in ("gate", "up", "down")}
    )
    with edited_tensors(folder) as tensors:
        own = {name: tensors.pop(name) for name in list(tensors) if ".experts." in name}
        for layer in {name.split(".mlp.")[0] for name in own}:
            for stack, members in modules.items():

                def stack_of(source, part, layer=layer, members=members):
                    experts = (
                        [source[f"{layer}.mlp.experts.{e}.{role}_proj.{part}"] for role in members] for e in range(4)
                    )
                    return torch.stack(
                        [torch.cat(matrices) if len(matrices) > 1 else matrices[0] for matrices in experts]
                    )

                for part in parts or {name.rpartition(".")[2] for name in own} - {"weight_shape"}:
                    tensors[names(layer, stack, part)] = stack_of(own, part)
                expected[names(layer, stack, "weight")] = stack_of(before, "weight")
    return expected


@pytest.fixture
def nvfp4(tmp_path):
    """Its gate and up have different global scales."""
    with warnings.catch_warnings(action="ignore"):
        export_checkpoint(write_moe(tmp_path / "in", moe_intermediate_size=64), tmp_path / "nvfp4", "nvfp4")
    with edited_tensors(tmp_path / "nvfp4") as tensors:
        tensors |= {
            name: tensor * 1.7 for name, tensor in tensors.items() if name.endswith("up_proj.weight_global_scale")
        }
    return tmp_path / "nvfp4"


@pytest.mark.parametrize("joint", ["_", "_weight_"])
def test_stacks_of_packed_integers_with_no_shapes(joint, tmp_path):
    def names(layer, stack, part):
        return f"{layer}.mlp.experts.{stack}_proj{part.removeprefix('weight').replace('_', joint, 1)}"

    folder = write_moe(tmp_path / "in", 4, symmetric=True, moe_intermediate_size=64)
    decodes_to(folder, expected := stacked(folder, names), Layout(tp=2))
    export_checkpoint(folder, tmp_path / "out", "bf16")
    down = stored_tensors(tmp_path / "out")[f"{EXPERTS}.1.down_proj.weight"]
    assert torch.equal(down, expected[f"{EXPERTS}.down_proj"][1])
    export_checkpoint(folder, tmp_path / "like", folder)
    assert stored_tensors(tmp_path / "like").keys() == stored_tensors(folder).keys()


def test_stacks_of_nvfp4_have_a_scale_for_each_expert_and_half(nvfp4, kernel, tmp_path):
    expected = stacked(nvfp4, lambda layer, stack, part: f"{layer}.mlp.experts.{stack}_proj.{part}")
    assert stored_tensors(nvfp4)[f"{EXPERTS}.gate_up_proj.weight_global_scale"].shape == (4, 2)
    export_checkpoint(nvfp4, tmp_path / "like", nvfp4)
    decodes_to(tmp_path / "like", expected)
    decodes_to(nvfp4, expected, Layout(tp=2))


def test_stacks_of_model_optimizers_linears(nvfp4):
    with edited_tensors(nvfp4) as tensors, edited_json(nvfp4 / "config.json") as config:
        config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
        for module in [name.removesuffix(".weight_packed") for name in tensors if name.endswith("_packed")]:
            tensors[f"{module}.weight"] = tensors.pop(f"{module}.weight_packed")
            tensors[f"{module}.weight_scale_2"] = 1 / tensors.pop(f"{module}.weight_global_scale")[0]
    expected = stacked(nvfp4, lambda layer, stack, part: f"{layer}.moe.{stack}_proj.{part}", fused=False)
    with edited_json(nvfp4 / "config.json") as config:
        config |= {"model_type": "step3p5", "moe_num_experts": config.pop("num_experts")}
    decodes_to(nvfp4, expected, Layout(ep=2))


def test_gpt_oss_under_its_original_names(tmp_path):
    source, stored = open_checkpoint(REFERENCES["mxfp4-gptoss"]), stored_tensors(REFERENCES["mxfp4-gptoss"])
    names = {"block.0.mlp.mlp1_weight": f"{EXPERTS}.gate_up_proj", "block.0.mlp.mlp2_weight": f"{EXPERTS}.down_proj"}
    tensors = {
        f"{own}.{part}": stored[f"{usual}_{part}"] for own, usual in names.items() for part in ("blocks", "scales")
    }
    decodes_to(write(tmp_path, tensors), {own: source.read(usual).mT for own, usual in names.items()})
