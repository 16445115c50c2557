"""Weights that have outgrown a reference's static scales are refused, by exports and by syncs. Others pass."""

import shutil
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from shardload import (
    CheckpointError,
    Layout,
    WeightSync,
    export_checkpoint,
    from_pretrained,
    from_tensors,
    load_into,
    load_shard,
    open_checkpoint,
    save_snapshot,
)
from shardload.engines.forms import DECODED, STORED, present
from shardload.engines.schemes import EngineCuts
from shardload.engines.syncing import EngineModel
from shardload.families.names import is_activation_scale
from shardload.versions import has_version
from tests.support.checking import assert_same_weights, stored_tensors
from tests.support.exports import add_static_scales, static_release, warnings_of
from tests.support.families import tiny_of
from tests.support.making import MORE, REFERENCES
from tests.support.models import TOKENS, error_of, tiny_model
from tests.support.ranks import caught, on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*(quantizes activations|Calibration was not)")

LAYER = "model.layers.1."
NORM, QUERIES = f"{LAYER}input_layernorm.weight", f"{LAYER}self_attn.q_proj.weight"
VALUES, GATE_UP = f"{LAYER}self_attn.v_proj.weight", f"{LAYER}mlp.experts.gate_up_proj"
REFUSED = r'outgrown the static scale .* fp8_dynamic.* allow=\["stale_scales"\]'
CALIBRATED = [
    name for name, path in (REFERENCES | MORE).items() if any(map(is_activation_scale, open_checkpoint(path).weights))
]


def model_of(family="qwen3_moe"):
    model = tiny_model(family).bfloat16()
    for name, parameter in model.named_parameters():
        if "norm" in name and family != "gemma2":
            parameter.data += 1
    return model


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return static_release(model_of(), tmp_path_factory.mktemp("static"))


@torch.no_grad()
def smooth(model, factor, channels=slice(None)):
    """Move a factor from the attention's weights into its norm, as SmoothQuant does. The function stays the same."""
    layer = model.model.layers[1]
    layer.input_layernorm.weight[channels] *= factor
    for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj):
        projection.weight[:, channels] /= factor
    return model


@torch.no_grad()
def test_the_refusal_prevents_what_transformers_would_clip(tmp_path):
    from transformers import AutoModelForCausalLM

    release, model = static_release(model_of("llama"), tmp_path / "release"), smooth(model_of("llama"), 16)
    with pytest.raises(CheckpointError, match=f"{NORM} has {REFUSED}"):
        export_checkpoint(model, tmp_path / "out", release)
    assert not (tmp_path / "out").exists()
    export_checkpoint(model, tmp_path / "out", release, allow=["stale_scales"])
    export_checkpoint(model, tmp_path / "dynamic", "fp8_dynamic")
    expected = model(TOKENS).logits.float()
    stale, dynamic = (
        AutoModelForCausalLM.from_pretrained(tmp_path / name)(TOKENS).logits for name in ("out", "dynamic")
    )
    assert error_of(stale.float(), expected) > 2 * error_of(dynamic.float(), expected)


@pytest.mark.parametrize(
    ("name", "index", "factor", "is_stale"),
    [
        (NORM, ..., 1.4, False),
        (NORM, ..., 1.7, True),
        (NORM, ..., 0.1, False),
        (NORM, 5, 3, True),
        (f"{LAYER}post_attention_layernorm.weight", 5, -3, True),
        (f"{LAYER}self_attn.k_norm.weight", 3, 3, True),
        (VALUES, 7, 3, True),
        (GATE_UP, (2, 20), 3, True),
        (QUERIES, ..., 8, False),
        (f"{LAYER}mlp.experts.down_proj", ..., 8, False),
        ("model.norm.weight", ..., 8, False),
    ],
)
def test_only_growth_of_what_feeds_a_scale_counts(name, index, factor, is_stale, release, tmp_path):
    model = model_of()
    shard = load_shard(release, Layout(), packed=True)
    sync = WeightSync(shard, model)
    model.get_parameter(name).data[index] *= factor
    outcomes = caught(export_checkpoint, model, tmp_path, release), caught(sync.run)
    assert [f"{name} has outgrown" in str(outcome) for outcome in outcomes] == [is_stale] * 2
    assert [isinstance(outcome, Exception) for outcome in outcomes] == [is_stale] * 2


@pytest.mark.parametrize("channels", [slice(None), slice(3, 5)])
def test_the_original_of_a_smoothed_release_is_refused(channels, tmp_path):
    release = static_release(smooth(model_of(), 1 / 16, channels), tmp_path / "release")
    model_of().save_pretrained(tmp_path / "original")
    with pytest.raises(CheckpointError, match=f"{NORM} has {REFUSED}"):
        export_checkpoint(tmp_path / "original", tmp_path / "out", release)


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma2", "qwen2"])
def test_a_fine_tune_passes_without_a_warning(family, tmp_path):
    """Gemma's norms and Qwen2's biases are near zero, so some of them grow many times."""
    model = model_of(family)
    release = static_release(model, tmp_path / "release")
    optimizer = torch.optim.AdamW(model.float().parameters(), 2e-3)
    for _ in range(20):
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert not warnings_of(model, tmp_path / "out", release)
    scales = [
        {name: tensor for name, tensor in stored_tensors(folder).items() if is_activation_scale(name)}
        for folder in (release, tmp_path / "out")
    ]
    assert_same_weights(*scales)


@pytest.mark.parametrize("name", CALIBRATED)
def test_each_calibrated_reference_passes_untrained_and_not_when_doubled(name, tmp_path):
    reference = open_checkpoint((REFERENCES | MORE)[name])
    state = {key: reference.read(key) for key in reference.weights if not is_activation_scale(key)}
    config = {key: value for key, value in reference.config.items() if not key.startswith("quantization")}
    sync = WeightSync(load_shard(reference, Layout(), packed=True), from_tensors(state, config))
    for tensor in state.values():
        tensor *= 1.02
    sync.run()
    export_checkpoint(from_tensors(state, config), tmp_path, reference)
    for tensor in state.values():
        tensor *= 2
    with pytest.raises(CheckpointError, match=REFUSED):
        sync.run()


def server_of(kind, release, tmp_path):
    if kind == "packed model":
        return from_pretrained(release, packed=True, device="cpu")
    layout, options = Layout(tp=2, ep=2), {"packed": kind != "dense", "stack_experts": kind != "files gone"}
    copy = shutil.copytree(release, tmp_path / "copy")
    shards = [load_shard(copy, layout, rank=rank, **options) for rank in range(2)]
    if kind == "snapshot":
        save_snapshot(shards, tmp_path / "snapshot")
        return load_shard(tmp_path / "snapshot", layout, rank=1, **options)
    if kind == "files gone":
        shutil.rmtree(copy)
    return shards[1]


@pytest.mark.parametrize("name", [NORM, GATE_UP])
@pytest.mark.parametrize("kind", ["packed", "dense", "snapshot", "files gone", "packed model"])
def test_a_refused_run_writes_nothing_and_the_sync_stays_usable(kind, name, release, tmp_path):
    model, server = model_of(), server_of(kind, release, tmp_path)
    tensors = server.state_dict() if kind == "packed model" else server.tensors
    sync, before = WeightSync(server, model), {key: tensor.clone() for key, tensor in tensors.items()}
    model.model.norm.weight.data += 1
    model.get_parameter(name).data *= 4
    with pytest.raises(CheckpointError, match=f"{REFUSED}.* wrote nothing"):
        sync.run()
    assert_same_weights(tensors, before)
    model.get_parameter(name).data /= 4
    sync.run()
    assert tensors["model.norm.weight"].equal(model.model.norm.weight)


@pytest.mark.skipif(not has_version("transformers", "5.27"), reason="older ones lack these families")
@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("nemotron_h", "model.layers.1.norm.weight"),
        ("nemotron_h", "model.layers.1.mixer.experts.up_proj"),
        ("deepseek_v4", "model.layers.1.input_layernorm.weight"),
    ],
)
@pytest.mark.parametrize("kind", ["export", "shard", "snapshot", "packed model"])
def test_a_weight_that_the_release_names_otherwise_is_checked(kind, family, name, tmp_path):
    model = tiny_of(family).bfloat16()
    with warnings.catch_warnings(action="ignore"):
        export_checkpoint(model, release := tmp_path / "release", "fp8_dynamic")
    add_static_scales(release, {}, with_cache=False)
    assert name not in stored_tensors(release)
    if kind == "export":
        run = partial(export_checkpoint, model, tmp_path / "out", release, overwrite=True)
    elif kind == "packed model":
        run = WeightSync(from_pretrained(release, packed=True, device="cpu"), model).run
    else:
        if kind == "snapshot":
            save_snapshot(load_shard(release, Layout(), packed=True), release := tmp_path / "snapshot")
        run = WeightSync(load_shard(release, Layout(), rank=0, packed=True), model).run
    run()
    model.get_parameter(name).data *= 4
    with pytest.raises(CheckpointError, match=f"{name} has {REFUSED}"):
        run()


def test_growth_counts_from_the_reference_and_only_for_what_is_written(release):
    model, shard = model_of(), load_shard(release, Layout(), packed=True)
    WeightSync(shard, smooth(model, 1.4)).run()
    with pytest.raises(CheckpointError, match=REFUSED):
        WeightSync(shard, smooth(model, 1.4)).run()
    WeightSync(shard, model, select="*.layers.0.*").run()
    WeightSync(shard, model, allow="stale_scales").run()
    assert shard.tensors[NORM].equal(model.get_parameter(NORM))


def test_load_into_and_adapters_are_checked(release):
    from peft import LoraConfig, get_peft_model

    packed, smoothed = from_pretrained(release, packed=True, device="cpu"), smooth(model_of(), 8)
    with pytest.raises(CheckpointError, match=REFUSED):
        load_into(packed, from_tensors(smoothed, smoothed.config))
    tuned = get_peft_model(model_of(), LoraConfig(target_modules=["v_proj"]))
    sync = WeightSync(packed, tuned)
    sync.run()
    tuned.get_submodule(f"base_model.model.{LAYER}self_attn.v_proj.lora_B.default").weight.data[3] = 5
    with pytest.raises(CheckpointError, match=f"{VALUES} has {REFUSED}"):
        sync.run()


class Engine(torch.nn.Module):
    """It takes each tensor as it is shown."""

    def __init__(self, tensors):
        super().__init__()
        self.held = {tensor.name: torch.empty(tensor.shape, dtype=tensor.dtype) for tensor in tensors}

    def load_weights(self, pairs):
        for name, tensor in pairs:
            self.held[name].copy_(tensor)

    def buffers(self):
        return self.held.values()


@pytest.mark.parametrize(("form", "is_stale"), [(STORED, True), (DECODED, False)])
def test_only_the_scales_that_an_engine_is_shown_count(form, is_stale, release):
    checkpoint = open_checkpoint(release)
    tensors = present(checkpoint, form, torch.bfloat16, EngineCuts()).tensors
    server = EngineModel(Engine(tensors), lambda: (checkpoint, tensors), mock.Mock(is_unfinished=False))
    outcome = caught(WeightSync(server, smooth(model_of(), 8)).run)
    assert isinstance(outcome, Exception) == is_stale
    assert ("has outgrown" in str(outcome)) == is_stale


def sync_and_export_on_rank(rank, release, out):
    """Two trainers hold columns of each weight, and only the third rank, the server, opens the release to sync."""
    warnings.simplefilter("ignore")
    model, group, mesh = model_of(), dist.group.WORLD, DeviceMesh("cpu", [0, 1])
    whole = model.state_dict() if rank < 2 else {}
    held = {
        name: distribute_tensor(tensor.clone(), mesh, [Shard(tensor.ndim - 1)], src_data_rank=None)
        for name, tensor in whole.items()
    }
    source = from_tensors(held, model.config, group=group)
    sync = WeightSync(load_shard(release, Layout(), rank=0, packed=True) if rank == 2 else None, source, group=group)
    outcomes = []
    for factor in (1, 1.6, 3):  # after the second, half of the row has grown too much, but the whole has not
        if rank == 0:
            held[VALUES].to_local()[7] *= factor
        exported = caught(export_checkpoint, source, out, release, group=group, overwrite=True)
        outcomes.append([f"{VALUES} has outgrown" in str(outcome) for outcome in (caught(sync.run), exported)])
    return outcomes


def test_the_verdict_on_dtensors_is_that_on_whole_weights(release, tmp_path):
    for outcomes in on_ranks(3, sync_and_export_on_rank, release, tmp_path / "out"):
        assert outcomes == [[False, False], [False, False], [True, True]]
