"""Beside an engine or a trainer: the requirements admit its pins, and what needs a missing or newer library says so."""

import ast
import json
import sys
import tomllib

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import shardload
from shardload import CheckpointError, Layout, LayoutError, ShardloadError, open_checkpoint
from shardload.verify.oracle import PLAIN, Oracle
from shardload.versions import OLDEST, has_version, release_of, require
from tests.support.checking import assert_same_weights, stored_tensors
from tests.support.families import retrained, saved
from tests.support.making import COMMITTED, ROOT, edited_json, named, packed_config, write, write_moe
from tests.support.models import COMMON, STACKED, TOKENS, error_of, tiny_model
from tests.support.ranks import on_ranks
from tests.support.running import output_of


def by_name(lines):
    return {canonicalize_name(requirement.name): requirement for requirement in map(Requirement, lines)}


REQUIRED = by_name(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
# From their wheels. A range is given by versions at its ends.
ENGINES = {
    "vLLM 0.35.0": {
        "torch": "2.14.0",
        "transformers": "5.16.1 5.25.1",
        "compressed-tensors": "0.20.1",
        "huggingface-hub": "2.0.0 2.8.0",
        "numpy": "1.26.4 2.3.5 2.4.6",
        "safetensors": "0.8.0",
    },
    "SGLang 1.0.1": {
        "torch": "2.15.0",
        "transformers": "5.19.0",
        "compressed-tensors": "0.18.0",
        "huggingface-hub": "1.31.0 2.8.0",
        "numpy": "1.23.2 2.5.2",
        "safetensors": "0.8.0",
    },
    "verl 0.9.1, with the vLLM 0.24.0 of its extras": {
        "torch": "2.11.0",
        "transformers": "5.5.3 5.9.0 5.10.4",
        "compressed-tensors": "0.17.0",
        "huggingface-hub": "1.33.0",
        "numpy": "2.0.0",
    },
    "TRL 1.21.0": {"transformers": "5.24.1 5.27.1", "accelerate": "1.16.0", "numpy": "1.26.0"},
    "a GPU image": {
        "torch": "2.11.0 2.11.0+cu130",
        "transformers": "5.17.0",
        "accelerate": "1.15.0",
        "huggingface-hub": "1.33.0",
        "numpy": "2.5.2",
        "safetensors": "0.8.0",
    },
}


@pytest.mark.parametrize("engine", ENGINES)
def test_the_requirements_admit_an_engines_pins(engine):
    for name, versions in ENGINES[engine].items():
        assert [number for number in versions.split() if number not in REQUIRED[name].specifier] == [], name
    assert not REQUIRED.keys() & {"httpx", "httpx2"}


def test_the_floors_are_those_that_ci_installs_the_code_checks_and_the_manual_states():
    floors = {
        name: clause.version for name in REQUIRED for clause in REQUIRED[name].specifier if clause.operator == ">="
    }
    assert OLDEST.items() <= floors.items()
    assert not any(REQUIRED[name].marker for name in OLDEST)
    manual = (ROOT / "docs/install.md").read_text().replace("_hub", "-hub")
    assert [name for name, floor in floors.items() if f"| {name} | {floor} |" not in manual] == []
    pins = by_name((ROOT / "tests/oldest.txt").read_text().splitlines()[1:])
    del floors["torch"], pins["numpy"]  # CI has one torch, and numpy has no floor
    assert {name: str(requirement.specifier) for name, requirement in pins.items()} == {
        name: f"=={floors[name]}" for name in floors
    }


def test_whatever_is_imported_at_the_top_of_a_module_is_required():
    imported = set()
    for path in ROOT.glob("shardload/**/*.py"):
        names = set()
        for node in ast.parse(path.read_text()).body:
            names |= {alias.name for alias in node.names} if isinstance(node, ast.Import) else set()
            names |= {node.module} if isinstance(node, ast.ImportFrom) else set()
        engine = {path.parent.name} if path.parents[1].name == "engines" else set()  # only it imports its plugin
        imported |= {module.partition(".")[0] for module in names} - engine - {path.stem}  # as trl.py does TRL
    libraries = imported - sys.stdlib_module_names - {"shardload", "triton"}
    assert {canonicalize_name("pyyaml" if name == "yaml" else name) for name in libraries} <= REQUIRED.keys()


WITHOUT_THEM = """
import contextlib, io, json, sys

sys.modules.update(dict.fromkeys(["accelerate", "compressed_tensors", "transformers"]))
import torch
from shardload import *
from shardload.cli.main import main

moe, preset, gptq, out = sys.argv[1:]
layout = Layout(tp=2, align="group")
dense, packed = (load_shard(moe, layout, rank=1, packed=is_packed) for is_packed in (False, True))
assert all(torch.equal(packed.decode(name), tensor) for name, tensor in dense.tensors.items())
load_shard(moe, Layout(tp=2), rank=1, packed=True, regrid=True)

whole = load_shard(moe, Layout(), stack_experts=True).tensors
state = {name: torch.zeros_like(tensor) for name, tensor in whole.items()}
load_into(state, moe)
assert all(torch.equal(state[name], tensor) for name, tensor in whole.items())
head = torch.nn.ModuleDict({"lm_head": torch.nn.Linear(128, 259, bias=False)})
assert load_into(head, moe, strict=False).loaded == ("lm_head.weight",)
for form in ("bf16", "w4a16", "fp8_dynamic", "fp8_block", "fp8_pc_pt"):
    export_checkpoint(preset, f"{out}/{form}", form)
    assert open_checkpoint(f"{out}/{form}").weights.keys() == open_checkpoint(preset).weights.keys()


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        return main(words), " ".join(errors.getvalue().split())


def refusal(function, *args, **options):
    try:
        function(*args, **options)
    except ShardloadError as error:
        return str(error)


for words in (["inspect", moe], ["check", moe, "--deep"], ["plan", moe, "--tp", "2"], ["load", gptq, "--verify"]):
    assert command(*words)[0] == 0, words
said = {
    "from_pretrained": refusal(from_pretrained, moe),
    "regrid": refusal(load_shard, preset, Layout(tp=2), rank=0, packed=True, regrid=True),
    "verify": command("load", moe, "--verify"),
    "generate": command("load", moe, "--generate", "Hello"),
}
del sys.modules["transformers"]
print(json.dumps(said | {"accelerate": refusal(from_pretrained, moe)}))
"""


def test_the_core_runs_without_the_model_libraries_and_the_rest_says_what_to_install(moe, tmp_path):
    preset = write_moe(tmp_path / "preset", 4, 128, True, moe_intermediate_size=128)
    with edited_json(preset / "config.json") as config:
        config["quantization_config"]["config_groups"] = {"W4A16": ["Linear"]}
    gptq = COMMITTED / "gptq-qwen3_moe-w3-g32-asym-v1-gptqmodel"
    said = json.loads(output_of(sys.executable, "-c", WITHOUT_THEM, moe, preset, gptq, tmp_path))
    assert "pip install 'transformers>=5.5.3'" in said["from_pretrained"]
    assert "pip install 'accelerate>=1.15'" in said["accelerate"]
    assert "pip install 'compressed-tensors>=0.17'" in said["regrid"]
    for option, advice in (("verify", "'compressed-tensors>=0.17'"), ("generate", "'transformers>=5.5.3'")):
        status, message = said[option]
        assert status == 2
        assert f"pip install {advice}" in message


def test_a_library_below_its_floor_is_named_with_both_versions(moe, monkeypatch):
    tiny_model("llama")  # transformers replaces its own module while it imports a model
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.6")
    with pytest.raises(ShardloadError, match=r"needs transformers 5\.5\.3 or later, but 4\.57\.6 is installed"):
        shardload.from_pretrained(moe)
    with pytest.raises(ImportError):
        require("transformers", "This")


def test_versions_compare_by_their_numbers():
    assert release_of("5.9.0") < release_of("5.16") <= release_of("5.16.0.dev0") < release_of("v5.16.1+local")
    assert release_of("None") == ()


def test_a_config_that_transformers_rejects_names_the_version_that_saved_it(own_moe):
    for change in ({"model_type": "from_the_future"}, {"model_type": "qwen3_moe", "layer_types": ["new", "new"]}):
        with edited_json(own_moe / "config.json") as config:
            config |= change | {"transformers_version": "5.999.0.dev0"}
        with pytest.raises(CheckpointError, match=r"pip install 'transformers>=5\.999\.0'"):
            shardload.from_pretrained(own_moe)


def logits_or_refusals(rank, source, layouts):
    results = []
    for layout in layouts:
        try:
            results.append(shardload.from_pretrained(source, layout, device="cpu")(TOKENS).logits.detach())
        except LayoutError as error:
            results.append(str(error))
    return results


def lacking(transformers, cuts_weights=True):
    """What a layout of several ranks must be refused with, if it needs that transformers. None if it must run."""
    for oldest in ("5.16.1", transformers):
        if not has_version("transformers", oldest):
            return f"needs transformers {oldest} or later"
    return "needs torch 2.12 or later" if cuts_weights and not has_version("torch", "2.12") else None


def test_a_layout_is_right_or_names_the_version_that_it_needs(tmp_path):
    model = tiny_model("qwen3_moe", num_hidden_layers=6)
    model.save_pretrained(tmp_path)
    needs = [
        (Layout(tp=2, ep=2), "5.16.1"),
        (Layout(ep=4), "5.16.1"),
        (Layout(pp=2), "5.18"),  # the job holds two such pipelines
        (Layout(tp=2, pp=2), "5.18"),
        (Layout(pp=4), "5.24"),
        (Layout(tp=4), "5.25"),
    ]
    for results in on_ranks(4, logits_or_refusals, tmp_path, [layout for layout, _ in needs]):
        for (layout, oldest), result in zip(needs, results, strict=True):
            if refusal := lacking(oldest, cuts_weights=layout.world_size > layout.pp):
                assert refusal in result, layout
            else:
                assert error_of(result, model(TOKENS).logits.detach()) <= 1e-4, layout


@pytest.mark.skipif(not has_version("transformers", "5.16.1"), reason="older ones lack this family")
def test_a_family_whose_tensor_parallel_plan_was_mended_later_is_right_or_says_when(tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("granitemoe_swa", **COMMON, **STACKED)).eval()
    model.save_pretrained(tmp_path)
    for (result,) in on_ranks(2, logits_or_refusals, tmp_path, [Layout(tp=2)]):
        if refusal := lacking("5.23"):
            assert refusal in result
        else:
            assert error_of(result, model(TOKENS).logits.detach()) <= 1e-4


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss", "granitemoe"])
def test_a_model_of_the_installed_transformers_is_loaded_synced_and_exported(family, tmp_path):
    """The oracle is its own `save_pretrained`. Versions differ in how they hold the experts of these families."""
    model = retrained(tiny_model(family), 0)
    release = saved(model, tmp_path / "release")
    assert_same_weights(shardload.from_pretrained(release, device="cpu").state_dict(), model.state_dict())
    expected = stored_tensors(saved(retrained(model, 1), tmp_path / "trained"))

    for number, source in enumerate((model, shardload.from_tensors(model.state_dict(), model.config))):
        shard = shardload.load_shard(release, Layout(), rank=0)
        shardload.WeightSync(shard, source).run()
        assert_same_weights(shard.tensors, expected)
        shardload.export_checkpoint(source, tmp_path / str(number), release)
        assert_same_weights(stored_tensors(tmp_path / str(number)), expected)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_the_installed_transformers_reads_an_export_as_we_do(family, tmp_path):
    from transformers import AutoModelForCausalLM, CompressedTensorsConfig

    tiny_model(family).bfloat16().save_pretrained(tmp_path / "in")
    shardload.export_checkpoint(tmp_path / "in", tmp_path / "out", "w4a16", group_size=8)
    keywords = {"dequantize": True} if has_version("transformers", "5.16.1") else {"run_compressed": False}
    options = {"quantization_config": CompressedTensorsConfig(**keywords)}
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "out", **options).state_dict()
    ours = shardload.from_pretrained(tmp_path / "out", device="cpu").state_dict()
    assert_same_weights(ours, {name: theirs[name] for name in ours})  # before 5.23, it also keeps the scales


def verified(folder, name="x.weight"):
    """The oracle's name, once its values have proved equal to ours."""
    ours = open_checkpoint(folder).read(name, dtype=torch.bfloat16)
    theirs, decoder = Oracle(str(folder)).decode(name, ours.shape, ours.dtype)
    assert torch.equal(ours, theirs)
    return decoder


def test_verify_is_right_where_an_old_compressed_tensors_misreads_or_lacks_the_format(tmp_path):
    dense_bits = COMMITTED / "ct-glm_moe_dsa-w3a16-g32-asym"
    decoder = verified(dense_bits, "model.layers.0.self_attn.o_proj.weight")
    assert (decoder != PLAIN) == has_version("compressed-tensors", "0.18")

    generator = torch.Generator().manual_seed(0)
    codes = torch.randn(12, 12, generator=generator).to(torch.float8_e4m3fn)
    ragged = {"weight": codes, "weight_scale": torch.rand(2, 2, generator=generator)}
    config = packed_config(num_bits=8, type="float", strategy="block", block_structure=[8, 8], from_the_future=None)
    folder = write(tmp_path / "blocks", named("x", ragged), quantization_config=config | {"format": "float-quantized"})
    assert (verified(folder) != PLAIN) == has_version("compressed-tensors", "0.19")

    parts = {"weight_packed": torch.randint(256, (4, 48), generator=generator, dtype=torch.uint8)}
    parts["weight_scale"] = torch.randint(120, 130, (4, 2), generator=generator, dtype=torch.uint8)
    config = packed_config(num_bits=6, type="float", strategy="group", group_size=32)
    config["format"] = config["config_groups"]["group_0"]["format"] = "mxfp6-pack-quantized"
    folder = write(tmp_path / "mxfp6", named("x", parts), quantization_config=config)
    assert (verified(folder) != PLAIN) == has_version("compressed-tensors", "0.20")

    write(folder, named("x", parts), quantization_config=config | {"config_groups": {"MXFP6A16": ["Linear"]}})
    if has_version("compressed-tensors", "0.20"):
        assert verified(folder) != PLAIN
    else:
        with pytest.raises(ShardloadError, match=r"MXFP6A16.*compressed-tensors 0\.20 or later"):
            verified(folder)
