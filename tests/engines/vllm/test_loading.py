"""`--load-format shardload` gives the parameters that vLLM's default loader does."""

import json
import logging
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from importlib.metadata import version

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardload import export_checkpoint, open_checkpoint
from shardload.engines.vllm.hooks import TESTED
from tests.engines.vllm.ranks import built, loaded, loaded_both_ways, loader_for, on_vllm_ranks
from tests.engines.vllm.rig import (
    BOTH,
    LAYOUTS,
    OURS,
    EngineError,
    assert_same_parameters,
    described,
    engine,
    forked,
    generate,
    generated,
    parameters,
    state_of,
)
from tests.support.making import DOWN, EXPERT, REFERENCES, copy_of, edited_json, edited_tensors, write, write_moe
from tests.support.models import tiny_model
from tests.support.servers import point_hub_at, web_server

LOADS_HERE = r"bf16-|awq-|fp8-|mxfp4-|gptq-.*-w4-g32-sym$|ct-mixtral-w4a16|ct-qwen3_moe-w4a16-g32-asym$"
LLAMA4 = REFERENCES["bf16-llama4-modelopt-source"]


@pytest.fixture(scope="module")
def int4(tmp_path_factory):
    return write_moe(tmp_path_factory.mktemp("int4"), 4, moe_intermediate_size=64)


def figures_in(log):
    """For each rank's line: its bytes read, their share of the checkpoint, and the bytes read whole."""
    lines = re.findall(r"shardload: rank \d read ([\d,]+) bytes \(([\d.]+)% .* seconds. ([\d,]+) bytes had", log)
    return [[float(figure.replace(",", "")) for figure in line] for line in lines]


def both_loaders(config):
    """Each builds, loads and prepares a model, as a worker does. An error stands for the parameters."""
    states = []
    for load_format in ("auto", "shardload"):
        torch.use_deterministic_algorithms(True)  # so that `torch.empty` fills what no loader writes
        try:
            states.append(described(loaded(config, load_format)))
        except (ValueError, RuntimeError) as error:
            states.append({"error": str(error)})
    return states


@pytest.mark.parametrize("layout", ["tp1", "tp2", pytest.param("tp2-ep", marks=pytest.mark.both_releases)])
@pytest.mark.parametrize("name", [name for name in REFERENCES if re.match(LOADS_HERE, name)])
def test_parameters_are_bit_equal(name, layout):
    ranks, log = on_vllm_ranks(both_loaders, REFERENCES[name], **LAYOUTS[layout])
    assert_same_parameters(*zip(*ranks, strict=True))
    # Where `tp` would cut a block of FP8, vLLM's own code raises under either loader.
    assert len(figures_in(log)) == len(ranks) or (name.startswith("fp8-") and layout != "tp1")


@pytest.mark.parametrize("options", [LAYOUTS["tp2-ep"], {"pipeline_parallel_size": 2}], ids=["tp2-ep", "pp2"])
def test_an_engines_ranks_read_only_their_share(options, int4):
    ours, log = forked(parameters, int4, **OURS, **options)
    for rank in (*ours, *(theirs := forked(parameters, int4, **options)[0])):
        for name in [name for name in rank if name.endswith("weight_shape") and "experts" not in name]:
            assert rank.pop(name)
    assert_same_parameters(ours, theirs)
    assert [(share < 60, whole) for _, share, whole in figures_in(log)] == [(True, 0)] * 2


@pytest.mark.parametrize("layout", ["tp1", "tp2"])
def test_mamba_reads_a_parameter_straight_after_its_copy(layout, tmp_path):
    from transformers import Mamba2Config, Mamba2ForCausalLM

    sizes = {"hidden_size": 64, "num_heads": 32, "head_dim": 4, "n_groups": 2, "state_size": 16, "vocab_size": 256}
    Mamba2ForCausalLM(Mamba2Config(num_hidden_layers=2, **sizes)).save_pretrained(tmp_path)
    ranks, _ = on_vllm_ranks(loaded_both_ways, tmp_path, **LAYOUTS[layout])
    assert_same_parameters(*zip(*ranks, strict=True))
    stored = load_file(tmp_path / "model.safetensors")["backbone.layers.0.mixer.A_log"].chunk(len(ranks))[0]
    assert ranks[0][1]["backbone.layers.0.mixer.A"][2] == (-stored.exp()).numpy().tobytes()


def test_scales_are_written_twice_and_compared_by_value(tmp_path):
    tiny_model("qwen3_moe", hidden_size=128, moe_intermediate_size=32, head_dim=32).bfloat16().save_pretrained(
        tmp_path / "in"
    )
    export_checkpoint(tmp_path / "in", folder := tmp_path / "fp8", "fp8_dynamic")
    with edited_tensors(folder) as tensors, edited_json(folder / "config.json") as config:
        group = config["quantization_config"]["config_groups"]["group_0"]
        group["weights"]["strategy"] = "tensor"
        group["input_activations"] |= {"strategy": "tensor", "dynamic": False}
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            tensors[name] = tensors[name].amax(0)
            tensors[name.replace("weight_scale", "input_scale")] = torch.tensor([0.25])
    ranks, _ = on_vllm_ranks(loaded_both_ways, folder)
    assert_same_parameters(*zip(*ranks, strict=True))
    with edited_tensors(folder) as tensors:
        tensors[f"{EXPERT}.up_proj.input_scale"] += 1
    with pytest.raises(EngineError, match="input_scales of w1 and w3 of a layer must be equal"):
        forked(parameters, folder, **OURS)


def test_llama4_picks_experts_by_an_index_and_permutes_rows():
    ranks, log = on_vllm_ranks(loaded_both_ways, LLAMA4, **LAYOUTS["tp2-ep"])
    assert_same_parameters(*zip(*ranks, strict=True))
    assert all(whole > 0 and share < 80 for _, share, whole in figures_in(log))


def turn_experts(model):
    """Lay the experts out as kernels do for which vLLM calls `.to(device).t().contiguous()` before it cuts."""
    for name, parameter in model.named_parameters():
        if "experts" in name and not name.endswith("shape"):
            parameter.data, parameter.is_transposed = parameter.data.mT.contiguous(), True


def test_a_tensor_that_is_turned_before_the_cut_is_not_read_whole(int4):
    ranks, log = on_vllm_ranks(loaded_both_ways, int4, turn_experts, **LAYOUTS["tp2"])
    assert_same_parameters(*zip(*ranks, strict=True))
    assert [whole for _, _, whole in figures_in(log)] == [0, 0]


def test_byte_types_keep_their_bytes_and_others_are_cast(tmp_path):
    from vllm.model_executor.utils import copy_weight_

    stored = torch.arange(100, 228, dtype=torch.uint8).view(torch.float8_e8m0fnu)
    with open_checkpoint(
        write(tmp_path, {"a.scales": stored.view(torch.uint8), "b": stored.float()})
    ).lazy_tensors() as tensors:
        found = dict(tensors)
        kept = copy_weight_(torch.empty(64, dtype=stored.dtype), found["a.scales"][64:])
        cast = copy_weight_(torch.empty(64, dtype=torch.bfloat16), found["b"][64:])
    assert torch.equal(kept.float(), stored[64:].float())
    assert torch.equal(cast, stored[64:].bfloat16())
    assert tensors.bytes_read_whole == 0


@pytest.mark.parametrize(
    ("absent", "message"),
    [
        (f"{DOWN}_scale", f"{DOWN} lacks its weight_scale"),
        ("model.layers.1.self_attn.k_proj.", "model.layers.1.self_attn lacks its k_proj"),
        ("lm_head", "vLLM found no values for lm_head.weight"),
    ],
)
def test_a_missing_tensor_stops_every_rank(absent, message, int4, tmp_path):
    with edited_tensors(folder := copy_of(int4, tmp_path)) as tensors:
        for name in [name for name in tensors if name.startswith(absent)]:
            del tensors[name]
    with pytest.raises(EngineError, match=re.escape(message)) as caught:
        forked(parameters, folder, **OURS, **LAYOUTS["tp2"])
    assert "WorkerProc" in str(caught.value)


@pytest.mark.both_releases
def test_repeating_experts_changes_no_parameter(tmp_path):
    source = write_moe(tmp_path, 4, moe_intermediate_size=64, num_experts=8)
    repeated, seen = (
        forked(parameters, source, **OURS, model_loader_extra_config={"repeat_experts": repeats})[0]
        for repeats in (True, False)
    )
    assert_same_parameters(repeated, seen)


def test_vllm_alone_starts_without_that_scale(int4, tmp_path):
    with edited_tensors(folder := copy_of(int4, tmp_path)) as tensors:
        del tensors[f"{DOWN}_scale"]
    assert forked(parameters, folder)[0]


def test_a_truncated_file_stops_the_start_in_any_form(int4, tmp_path):
    os.truncate((folder := copy_of(int4, tmp_path)) / "model.safetensors", 100_000)
    with pytest.raises(EngineError, match=r"model.safetensors is truncated"):
        forked(parameters, folder, **BOTH, **LAYOUTS["tp2"])


def test_empty_weight_shapes_become_true_ones(int4, tmp_path):
    with edited_tensors(folder := copy_of(int4, tmp_path)) as tensors:
        tensors.update({name: tensor[:0] for name, tensor in tensors.items() if name.endswith("weight_shape")})
    ours, _ = on_vllm_ranks(lambda config: unprepared(config, "shardload"), folder, **LAYOUTS["tp2-ep"])
    assert_same_parameters(ours, on_vllm_ranks(lambda config: unprepared(config, "auto"), int4, **LAYOUTS["tp2-ep"])[0])


def unprepared(config, load_format):
    torch.use_deterministic_algorithms(True)
    loader_for(load_format).load_weights(model := built(config), config.model_config)
    return described(model)


@pytest.mark.parametrize("layout", ["tp1", "tp2-ep"])
def test_weights_come_from_an_object_store_and_awq_needs_no_local_headers(layout, tmp_path):
    source = REFERENCES["awq-qwen3_moe-w4-g32-asym"]
    with edited_json(shutil.copyfile(source / "config.json", tmp_path / "config.json")) as config:
        config["quantization_config"]["modules_to_not_convert"] = None
    with web_server(source) as server:
        keys = {"endpoint": server.url, "access_key_id": "key", "secret_access_key": "secret", "region": "us-east-1"}
        extra = {"source": "s3://models/moe", "storage_options": keys, "exchange": "auto"}
        ours, log = forked(generated, tmp_path, **OURS, **LAYOUTS[layout], model_loader_extra_config=extra)
    assert ours == forked(generated, source, **LAYOUTS[layout])[0]
    assert sum(share for _, share, _ in figures_in(log)) <= 100  # the ranks read each byte once between them


def from_the_hub(url, cache):
    point_hub_at(url, cache / "usual")
    return parameters("org/model", **OURS, download_dir=str(cache / "chosen"))


def test_a_hub_id_is_downloaded_where_vllm_would_put_it(int4, tmp_path):
    with web_server(int4) as server, web_server(int4) as server.cdn:
        ours, log = forked(from_the_hub, server.url, tmp_path)
    assert_same_parameters(ours, forked(parameters, int4)[0])
    assert len(figures_in(log)) == len(list(tmp_path.glob("chosen/*/snapshots/*/model.safetensors"))) == 1


def reloaded(first, second, mode, **options):
    os.environ["VLLM_RELOAD_MODE"] = mode
    with engine(first, **options) as llm:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(second)})
        return generate(llm)


@pytest.mark.both_releases
@pytest.mark.parametrize(
    ("mode", "bits", "layout"), [("layerwise", 3, "tp2-ep"), ("direct", 16, "tp1"), ("auto", 3, "tp2")]
)
def test_reloading_gives_the_new_model(mode, bits, layout, tmp_path):
    for number, name in enumerate(("old", "new"), start=1):
        model = tiny_model("qwen3_moe", vocab_size=256, hidden_size=64, moe_intermediate_size=32).bfloat16()
        model.model.layers[0].mlp.experts.down_proj.data *= number
        model.save_pretrained(tmp_path / "source")
        export_checkpoint(
            tmp_path / "source",
            tmp_path / name,
            *["bf16"] * (bits == 16) or ["w3a16"],
            **{"group_size": 32} if bits == 3 else {},
        )
    options = BOTH | LAYOUTS[layout]
    after, log = forked(reloaded, tmp_path / "old", tmp_path / "new", mode, **options)
    assert (
        after == forked(generated, tmp_path / "new", **options)[0] != forked(generated, tmp_path / "old", **options)[0]
    )
    assert {whole for _, _, whole in figures_in(log)} == {0}


def with_secondary_weights(folder, model):
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    model.secondary_weights = [
        DefaultModelLoader.Source(str(folder / "norm"), None, prefix="model."),
        DefaultModelLoader.Source(str(folder / "head"), None, prefix="lm_head.", allow_patterns_overrides=["*.pt"]),
    ]


def test_secondary_weights_are_loaded_too(int4, tmp_path):
    write(tmp_path / "norm", {"norm.weight": (norm := torch.randn(128).bfloat16())})
    (tmp_path / "head").mkdir()
    torch.save({"weight": torch.randn(259, 128)}, tmp_path / "head" / "head.pt")
    ranks, _ = on_vllm_ranks(loaded_both_ways, int4, partial(with_secondary_weights, tmp_path))
    assert_same_parameters(*zip(*ranks, strict=True))
    assert ranks[0][1]["model.norm.weight"][2] == norm.view(torch.uint8).numpy().tobytes()


def target_and_draft(config, folder):
    """The shim cannot speculate, so vLLM would refuse this config at the start."""
    from vllm.config import SpeculativeConfig

    targets = {"target_model_config": config.model_config, "target_parallel_config": config.parallel_config}
    config.speculative_config = SpeculativeConfig(
        model=str(folder), method="draft_model", num_speculative_tokens=1, **targets
    )
    loader, draft_config = loader_for("shardload"), config.speculative_config.draft_model_config
    target = loader.load_model(config, config.model_config)
    chosen = config.quant_config
    config.compilation_config.static_forward_context.clear()
    draft = loader.load_model(config, draft_config)
    assert config.quant_config is chosen
    return described(target), described(draft)


@pytest.mark.both_releases
def test_a_draft_model_gets_a_form_of_its_own(int4, tmp_path):
    draft = write_moe(tmp_path, 5, moe_intermediate_size=64)
    ((target, ours),), _ = on_vllm_ranks(target_and_draft, int4, draft, **BOTH)
    assert_same_parameters([target, ours], [*forked(parameters, int4)[0], *forked(parameters, draft, **BOTH)[0]])


@pytest.mark.both_releases
def test_the_plugin_names_this_release_as_tested():
    from vllm import __version__

    assert __version__ == version("vllm")
    assert __version__ in TESTED


def test_the_plugin_imports_nothing_heavy():
    script = "import sys, json, shardload.engines.vllm.adapting; print(json.dumps([*sys.modules]))"
    modules = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert not {"torch", "numpy", "vllm"} & set(modules)

    def imported_by_a_default_engine(source):
        for name in [name for name in sys.modules if name.startswith("shardload")]:
            del sys.modules[name]
        with engine(source) as llm:
            assert llm.collective_rpc(state_of)
        return sorted(name for name in sys.modules if name.startswith("shardload"))

    found, _ = forked(imported_by_a_default_engine, LLAMA4)
    light = ["engines", "engines.masking", "engines.vllm", "engines.vllm.adapting", "engines.vllm.hooks", "errors"]
    assert found == ["shardload", *(f"shardload.{name}" for name in light)]


def test_each_refusal_is_lifted_by_its_own_name(int4, tmp_path):
    with edited_tensors(folder := copy_of(int4, tmp_path)) as tensors:
        del tensors["model.layers.1.self_attn.q_norm.weight"], tensors["lm_head.weight"]
    with pytest.raises(EngineError, match=r"no values for .*lm_head.weight.*unfilled_parameters"):
        forked(parameters, folder, **OURS, model_loader_extra_config={"allow": ["incomplete_model"]})
    both = {"allow": ["incomplete_model", "unfilled_parameters"]}
    assert forked(parameters, folder, **OURS, model_loader_extra_config=both)[0]


@pytest.mark.parametrize("family", ["mixtral", "granitemoe"])
def test_experts_that_are_stacked_as_transformers_holds_them(family, tmp_path):
    model = tiny_model(
        family, tie_word_embeddings=False, hidden_size=128, intermediate_size=128, head_dim=32
    ).bfloat16()
    model.save_pretrained(tmp_path / "separate")
    model.config.save_pretrained(tmp_path / "stacked")
    save_file(model.state_dict(), tmp_path / "stacked" / "model.safetensors")
    ours, _ = forked(parameters, tmp_path / "stacked", **OURS)
    assert_same_parameters(ours, forked(parameters, tmp_path / "separate")[0])


@pytest.mark.both_releases
def test_no_secret_is_logged_or_raised(int4):
    secret = "planted-secret"

    def refusals(url):
        errors = []
        for extra in (
            {"source": f"{url}/absent.safetensors?signature={secret}"},
            {"storage_option": {"token": secret}},
            json.dumps({"storage_options": {"token": secret}}),
        ):
            with pytest.raises(EngineError) as caught:
                forked(parameters, int4, **OURS, model_loader_extra_config=extra)
            errors.append(str(caught.value))
        return errors

    def parsed(text):
        from vllm.engine.arg_utils import AsyncEngineArgs
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        with pytest.raises(SystemExit):
            AsyncEngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(["--model-loader-extra-config", text])

    with web_server(int4) as server:
        errors = refusals(server.url)
    assert all("non-default args" in error for error in errors)
    _, log = forked(parsed, f'{{"storage_options": {{token: "{secret}"}}}}')
    assert "takes one valid JSON object" in log
    assert secret not in str([*errors, log])


def test_a_vllm_that_lacks_a_wrapped_function_stops_only_those_who_ask(int4):
    def started(**options):
        from shardload.engines.vllm import adapting

        adapting._WRAPPERS["vllm.moved.function"] = print
        adapting.adapt_vllm.cache_clear()
        return parameters(int4, **options)

    assert forked(started)[0]
    with pytest.raises(EngineError, match=r"[\d.]+ is installed\. This vLLM lacks vllm\.moved\.function"):
        forked(started, **OURS)


@pytest.mark.both_releases
def test_three_methods_are_replaced_and_both_lines_of_arguments_are_masked():
    def logged():
        from vllm.entrypoints.common import startup
        from vllm.plugins import load_general_plugins
        from vllm.v1 import utils

        from shardload.engines.vllm import adapting

        load_general_plugins()
        adapting.check_adapted()
        logging.getLogger("vllm").handlers = [logging.StreamHandler(sys.stdout)]
        arguments = {"model_loader_extra_config": {"storage_options": {"token": "planted-secret"}}}
        startup.logger.warning("non-default args: %s", arguments)
        utils.logger.warning("Launching Rust frontend: %s", f"frontend --args-json {json.dumps(arguments)}")
        return [".".join(name.split(".")[-2:]) for name in adapting._WRAPPERS]

    replaced, log = forked(logged)
    assert replaced == ["FlexibleArgumentParser.error", "EngineArgs.create_engine_config", "EngineCore.collective_rpc"]
    assert log.count("storage_options") == 2
    assert "planted-secret" not in log
