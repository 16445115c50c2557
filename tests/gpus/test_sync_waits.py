"""A sync waits for its GPU a few times a step, whatever the number of tensors. Its errors are as exact as on a CPU."""

import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from shardload import CheckpointError, Layout, WeightSync, from_tensors, load_shard
from tests.support.checking import assert_same_weights
from tests.support.clusters import needs_simulator, simulator, with_gpus
from tests.support.exports import static_release
from tests.support.gpu_syncing import dense_state, new_model, on_device, own_model, release_of, tuned
from tests.support.making import REFERENCES
from tests.support.syncing import exported

WAITS_A_STEP, OTHER_WAITS = 2, 10
"""The others are for the checks, the measures and the end."""
LAYERS = (1, 3)
CALIBRATED = (
    "gptq-qwen3_moe-w3-g32-asym-v1-gptqmodel",
    "awq-qwen3_moe-w4-g32-asym",
    "ct-qwen3_moe-w4a16-g32-asym-gidx-old",
    "modelopt-llama4sq-fp8_pc_pt",
)
Q = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    """A folder with a release of few tensors, and one of three times as many, in each format."""
    root = tmp_path_factory.mktemp("releases")
    for layers in LAYERS:
        for form in ("bf16", "w4a16", "fp8_dynamic", "nvfp4", "mxfp4"):
            release_of(new_model("llama", num_hidden_layers=layers), root / f"{form}-{layers}", form)
        release_of(new_model(num_hidden_layers=layers, num_experts=2), root / f"experts-{layers}", "w4a16")
        (root / f"calibration-{layers}").mkdir()
        static = static_release(new_model("llama", num_hidden_layers=layers), root / f"calibration-{layers}")
        (root / f"static-{layers}").symlink_to(static)
    return root


def waits_in(sync):
    """Return the number of steps, and the waits of a first run and of a second, which takes shortcuts."""
    waits = []
    for _ in range(2):
        before = simulator().counts()
        sync.run()
        after = simulator().counts()
        assert after.get("device waits") == before.get("device waits")
        waits.append(after.get("host waits", 0) - before.get("host waits", 0))
    return len(sync._built.pipeline.steps), *waits


def assert_few(waits_by_rank):
    for waits_by_case in waits_by_rank:
        for case, ((steps, *few), (steps_of_many, *many)) in waits_by_case.items():
            assert (steps_of_many, many[1]) == (steps, few[1]), case
            assert many[0] <= few[0], case  # the first run of a process uploads a constant
            assert 0 < max(few) <= OTHER_WAITS + WAITS_A_STEP * steps, case


def shard_of(release, device="cuda", **options):
    return load_shard(release, Layout(), rank=0, device=device, **{"packed": True} | options)


def plain_source(release):
    state, config = dense_state(release)
    return from_tensors(on_device(tuned(state), "cuda"), config)


def lora_source(release):
    import peft

    model = own_model(release, device="cuda")
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))


def two_ranks(rank, root):
    warnings.simplefilter("ignore")

    def waits(release, destination=shard_of, source=plain_source, **options):
        ends = (destination(release), {}) if rank else (None, source(release))
        return waits_in(WeightSync(*ends, group=dist.group.WORLD, **options))

    cases = {form: (form, {}) for form in ("bf16", "w4a16", "fp8_dynamic", "nvfp4", "mxfp4", "static")}
    cases["nearest"] = "w4a16", {"rounding": "nearest"}
    cases["float16"] = "bf16", {"destination": partial(shard_of, packed=False, dtype=torch.float16)}
    cases["a packed model"] = "experts", {"destination": partial(own_model, packed=True, device="cuda")}
    cases["a dense model"] = "bf16", {"destination": partial(own_model, device="cuda")}
    cases["LoRA"] = "static", {"source": lora_source}
    found = {case: [waits(root / f"{form}-{n}", **options) for n in LAYERS] for case, (form, options) in cases.items()}
    for name in CALIBRATED:
        selections = ("*.0.self_attn.*", "*.self_attn.*")
        found[name] = [waits(REFERENCES[name], select=select, strict=False) for select in selections]
    return found


@needs_simulator
def test_a_sender_and_a_receiver(releases):
    assert_few(with_gpus(2).run(two_ranks, releases))


def two_senders(rank, root):
    """Their cuts split rows and groups, so they swap measures. Each also serves a half."""
    warnings.simplefilter("ignore")
    mesh = DeviceMesh("cuda", [0, 1])

    def waits(release):
        state, config = dense_state(release)
        cut = {
            name: distribute_tensor(tensor.cuda(), mesh, [Shard(tensor.ndim - 1)], src_data_rank=None)
            for name, tensor in tuned(state).items()
        }
        shard = load_shard(release, Layout(tp=2), rank=rank, device="cuda", packed=True, regrid=True)
        return waits_in(WeightSync(shard, from_tensors(cut, config, group=mesh.get_group()), group=mesh.get_group()))

    return {form: [waits(root / f"{form}-{layers}") for layers in LAYERS] for form in ("w4a16", "nvfp4")}


def one_rank(rank, root, cases):
    warnings.simplefilter("ignore")

    def waits(release, device, source):
        source = plain_source(release) if source == "tensors" else root / f"{source}-{release.name[-1]}"
        return waits_in(WeightSync(shard_of(release, device), source))

    return {case: [waits(root / f"{case[0]}-{layers}", *case[1:]) for layers in LAYERS] for case in cases}


@needs_simulator
def test_dtensors(releases):
    assert_few(with_gpus(2).run(two_senders, releases))


@needs_simulator
def test_from_files_and_to_other_devices(releases):
    cases = [("w4a16", "cuda:0", "bf16"), ("w4a16", "cuda:1", "tensors"), ("w4a16", "cpu", "tensors")]
    assert_few(with_gpus(1, gpus=2).run(one_rank, releases, cases))


@needs_simulator
def test_with_triton(releases):
    pytest.importorskip("triton")
    cases = [("w4a16", "cuda", "tensors"), ("nvfp4", "cuda", "tensors")]
    assert_few(with_gpus(1, simulated={"triton": True}).run(one_rank, releases, cases))


def packed_sources(rank, root):
    warnings.simplefilter("ignore")

    def packed_tensors(release):
        shard = shard_of(release)
        return from_tensors(shard.tensors, shard.config)

    def waits(source, destination):
        return waits_in(WeightSync(shard_of(destination), source))

    found = {}
    for form in ("bf16", "w4a16", "fp8_dynamic"):
        found[form] = [waits(packed_tensors(root / f"w4a16-{layers}"), root / f"{form}-{layers}") for layers in LAYERS]
    releases = [root / f"experts-{layers}" for layers in LAYERS]
    later_runs = [waits(own_model(release, packed=True, device="cuda"), release)[-1] for release in releases]
    assert later_runs[0] == later_runs[1] <= OTHER_WAITS  # a first run checks each of the experts' tiles

    source = packed_tensors(REFERENCES[CALIBRATED[2]])
    sync = WeightSync(shard_of(REFERENCES[CALIBRATED[2]], packed=False), source)
    source.current()[f"{Q}_g_idx"][5] = 1000
    with pytest.raises(CheckpointError, match=f"g_idx of {Q}.* wrote nothing"):
        sync.run()
    return found


@needs_simulator
def test_sources_that_are_packed(releases):
    assert_few(with_gpus(1).run(packed_sources, releases))


def bad_values(rank, root, scratch):
    warnings.simplefilter("ignore")
    state, config = dense_state(root / "bf16-3")
    state = on_device(state, "cuda")
    source, shard = from_tensors(state, config), shard_of(root / "w4a16-3")
    sync, before = WeightSync(shard, source), on_device(shard.tensors, "cpu")
    state[Q][3, 5] = torch.nan
    with pytest.raises(CheckpointError, match=f"^{Q} has a NaN.* wrote nothing"):
        sync.run()
    with pytest.raises(CheckpointError, match=f"^{Q} has a NaN"):
        exported(state, config, scratch / "nan", "w4a16", group_size=32)
    state[Q][3, 5] = 1e6
    with pytest.raises(CheckpointError, match=f"^{Q} has a finite value that overflows float16"):
        WeightSync(shard_of(root / "bf16-3", packed=False, dtype=torch.float16), source).run()
    assert_same_weights(on_device(shard.tensors, "cpu"), before)

    state, config = dense_state(root / "static-3")
    state = on_device(state, "cuda")
    sync = WeightSync(shard_of(root / "static-3"), from_tensors(state, config))
    state["model.layers.1.input_layernorm.weight"] *= 4
    with pytest.raises(CheckpointError, match=r"^model.layers.1.input_layernorm.weight has outgrown.* wrote nothing"):
        sync.run()

    state, config = dense_state(REFERENCES[CALIBRATED[1]])
    state = on_device({name: tensor.float() for name, tensor in state.items()}, "cuda")
    state[Q][3, 5] = 1e30  # later tiles take this one's buffer before the error is known
    with pytest.raises(CheckpointError, match=rf"^{Q} has a value of 1e\+30, which is too large"):
        WeightSync(shard_of(REFERENCES[CALIBRATED[1]]), from_tensors(state, config)).run()
    return True


def test_errors_name_their_weight(releases, tmp_path):
    with_gpus(1).run(bad_values, releases, tmp_path)
