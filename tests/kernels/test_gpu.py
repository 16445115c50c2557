"""The Triton kernel gives the CPU's bits: on a GPU if there is one, and else in Triton's interpreter."""

import copy
import random
import sys
from unittest import mock

import pytest
import torch

from shardload import (
    CheckpointError,
    Layout,
    WeightSync,
    from_tensors,
    load_into,
    load_shard,
    open_checkpoint,
)
from shardload.core import staging
from shardload.kernels.dispatch import kernel_on
from tests.fuzzing import kernel as kernel_fuzzer
from tests.support.checking import assert_same_weights, on_cpu, same_bits, stored_tensors
from tests.support.decoding import DTYPES, fp8_checkpoint, random_slice
from tests.support.making import (
    COMMITTED,
    MORE,
    QUANTIZED,
    REFERENCES,
    copy_of,
    edited_tensors,
    named,
    packed_config,
    random_packed,
    write,
    write_moe,
)
from tests.support.running import output_of, run
from tests.support.syncing import exported, trainer

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:.*quantizes activations")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_A_GPU_ONLY = (
    ["w4a16", "w8a16", "fp8_dynamic", "mxfp4", "mxfp8"] if DEVICE == "cuda" else []
)  # the interpreter is slow
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


def read_with_triton(checkpoint, name, box=None, dtype=None):
    from shardload.kernels import gpu

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDLOAD_KERNEL", "triton")
        values = checkpoint.read(name, box, dtype=dtype, device=DEVICE)
    assert gpu.reaches(values.device)
    return values.cpu()


@pytest.mark.parametrize("name", [*QUANTIZED, *(name for name in MORE if name.startswith(("bnb", "quark", "mxfp4")))])
def test_every_encoding(name):
    checkpoint, rng = open_checkpoint((REFERENCES | MORE)[name]), random.Random(name)
    smallest_last = sorted(checkpoint.weights.values(), key=lambda weight: -weight.stored_bytes)
    for weight in {
        weight.format if weight.encoding.flat else weight.encoding: weight
        for weight in smallest_last
        if "/" in weight.format
    }.values():
        for dtype, box in ((None, None), (rng.choice(DTYPES), [random_slice(rng, size) for size in weight.shape])):
            expected = checkpoint.read(weight.name, box, dtype=dtype)
            assert same_bits(read_with_triton(checkpoint, weight.name, box, dtype), expected), (weight, box)


@pytest.mark.parametrize("bits", range(1, 9))
def test_random_weights_and_boxes_match_compressed_tensors(bits, tmp_path):
    rng, generator = random.Random(bits), torch.Generator().manual_seed(bits)
    for case, (strategy, group) in enumerate([("tensor", None), ("channel", None), ("group", 5), ("group", 128)]):
        shape, dtype = (rng.randint(1, 70), rng.randint(1, 600)), rng.choice(DTYPES)
        parts, settings, expected = random_packed(
            generator, shape, bits, strategy, group, rng.random() < 0.5, rng.choice(DTYPES)
        )
        checkpoint = open_checkpoint(
            write(tmp_path / str(case), named("x", parts), quantization_config=packed_config(**settings))
        )
        for box in ((slice(None),), tuple(random_slice(rng, size) for size in shape)):
            assert same_bits(read_with_triton(checkpoint, "x.weight", box, dtype), expected[box].to(dtype)), (
                settings,
                box,
            )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scale", [0.37, 1e-7, 1e-40, torch.inf])
def test_every_fp8_code_with_tiny_and_infinite_scales(scale, dtype, tmp_path):
    codes = torch.arange(256, dtype=torch.uint8).view(8, 32)
    expected = (codes.view(torch.float8_e4m3fn).float() * scale).to(dtype)
    actual = read_with_triton(fp8_checkpoint(tmp_path, codes, scale), "x.weight", dtype=dtype)
    assert same_bits(actual, expected.masked_fill(expected.isnan(), torch.nan))


def test_an_overflow_is_an_error(tmp_path):
    codes = torch.zeros(3, 70, dtype=torch.uint8)
    codes[2, 69] = 0xFE
    with pytest.raises(CheckpointError, match=r"x\.weight .* overflows float16"):
        read_with_triton(fp8_checkpoint(tmp_path, codes, 200.0), "x.weight", dtype=torch.float16)


@pytest.mark.parametrize("group", [-1, -2, 4, 1 << 30])
def test_a_group_index_is_checked_before_it_is_followed(group, tmp_path):
    folder, name = (
        copy_of(COMMITTED / "ct-qwen3_moe-w4a16-g32-asym-gidx-old", tmp_path),
        "model.layers.0.self_attn.q_proj.weight",
    )
    with edited_tensors(folder) as tensors:
        tensors[f"{name}_g_idx"][5] = group
    checkpoint = open_checkpoint(folder)
    if group == -1:
        assert same_bits(read_with_triton(checkpoint, name), checkpoint.read(name))
    else:
        with pytest.raises(CheckpointError, match="g_idx of"):
            read_with_triton(checkpoint, name)


def test_a_batch_of_many_pieces_goes_into_strided_places(monkeypatch):
    options = {"layout": Layout(tp=2, ep=4), "rank": 1, "stack_experts": True}
    expected = load_shard(COMMITTED / "mxfp4-gptoss", **options).tensors
    monkeypatch.setenv("SHARDLOAD_KERNEL", "triton")
    shard = load_shard(COMMITTED / "mxfp4-gptoss", device=DEVICE, **options)
    assert shard.report.kernel == "triton"
    assert_same_weights(on_cpu(shard.tensors), expected)


@pytest.mark.parametrize("form", ["w3a16", "fp8_block", "nvfp4", *ON_A_GPU_ONLY])
def test_exports_and_syncs_on_the_device_give_the_cpus_bits(form, tmp_path, monkeypatch):
    state, config = trainer("llama", num_hidden_layers=1)
    settings, options = {"group_size": 32} if form[0] == "w" else {}, {"rank": 1, "packed": True, "regrid": True}
    original, release = copy.deepcopy(state), exported(state, config, tmp_path / "release", form, **settings)
    load_into(state, release)
    generator = torch.Generator().manual_seed(0)
    for tensor in state.values():  # most rows are tuned a little, and the first few are rewritten
        tensor += torch.randn(tensor.shape, generator=generator) * 0.02 * tensor.float().std()
        tensor[:3] *= 3
    tuned = exported(state, config, tmp_path / "tuned", release)
    shard = load_shard(release, Layout(tp=2), device=DEVICE, **options)
    monkeypatch.setenv("SHARDLOAD_KERNEL", "triton")
    original, state = ({name: tensor.to(DEVICE) for name, tensor in weights.items()} for weights in (original, state))
    sync = WeightSync(shard, from_tensors(state, config))
    assert sync.run().kernel == "triton"
    again = exported(original, config, tmp_path / "again", form, **settings)
    like = exported(state, config, tmp_path / "like", release)
    state["model.norm.weight"][5] = torch.inf
    with pytest.raises(CheckpointError, match=r"model.norm.weight has a NaN or an infinity.*wrote nothing"):
        sync.run()
    monkeypatch.delenv("SHARDLOAD_KERNEL")
    assert_same_weights(on_cpu(shard.tensors), load_shard(tuned, Layout(tp=2), **options).tensors)
    assert_same_weights(stored_tensors(again), stored_tensors(release))
    assert_same_weights(stored_tensors(like), stored_tensors(tuned))


def test_the_kernel_compiles_for_ampere_and_hopper():
    printed = output_of("env", "-u", "TRITON_INTERPRET", "python", "-m", "tests.support.compiling")
    assert printed.count("sm_80") == printed.count("sm_90") >= 5


def test_triton_keeps_weights_packed_as_c_does(monkeypatch):
    """Random encodings, cuts inside words, finer grids, padding and group indexes."""
    monkeypatch.setattr(kernel_fuzzer, "DEVICE", DEVICE)
    for seed in range(40):
        kernel_fuzzer.repack_case(random.Random(seed), ["native-portable", "triton"], largest=40)


def test_launches_and_transfers_follow_the_bytes_and_not_the_number_of_weights(tmp_path, monkeypatch):
    from shardload.kernels import gpu

    monkeypatch.setenv("SHARDLOAD_KERNEL", "triton")

    def count(experts, width, staging_bytes=None):
        shape = {"num_experts": experts, "moe_intermediate_size": width, "num_hidden_layers": 1}
        source = write_moe(tmp_path / f"{experts}-{staging_bytes}", **shape)
        stage = staging._PinnedStage if DEVICE == "cuda" else staging.Stage
        with (
            mock.patch.object(gpu._KernelLaunch, "__call__", return_value=None) as launch,
            mock.patch.object(stage, "_send", autospec=True, side_effect=stage._send) as transfer,
        ):
            for options in ({}, {"packed": True, "regrid": True}):
                load_shard(source, Layout(tp=2), rank=1, device=DEVICE, staging_bytes=staging_bytes, **options)
        return launch.call_count, transfer.call_count

    few, many, in_small_batches = count(4, 32), count(32, 32), count(32, 32, staging_bytes=1 << 16)
    assert few == many
    assert many[1] == 2  # one for each load
    assert all(0 < one < other for one, other in zip(many, in_small_batches, strict=True))


@needs_gpu
def test_without_a_c_compiler_a_load_warns_and_uses_torch(moe, tmp_path):
    bare = ("env", "-u", "CC", "PATH=", f"TRITON_CACHE_DIR={tmp_path}", sys.executable)
    result = run(*bare, "-m", "shardload", "load", moe, "--device", "cuda", "--verify")
    assert result.returncode == 0, result.stderr
    assert "Triton cannot start (Failed to find C compiler" in " ".join(result.stderr.split())


def test_a_triton_that_cannot_start_is_replaced_by_torch(monkeypatch):
    from shardload.kernels import gpu

    kernel = mock.MagicMock()
    kernel[(1,)].side_effect = RuntimeError("Failed to find\nC compiler.")
    monkeypatch.setattr("shardload.kernels.triton_repack.do_nothing", kernel)
    with pytest.warns(UserWarning, match=r"Triton cannot start \(Failed to find C compiler\.\)"):
        assert not gpu.can_launch.__wrapped__(torch.device(DEVICE))
    monkeypatch.setattr(gpu, "reaches", lambda device: True)
    monkeypatch.setattr(gpu, "can_launch", lambda device: False)
    assert [kernel_on(torch.device("cuda"), asked) for asked in ("native-avx2", "triton")] == ["torch", "triton"]


def test_triton_rounds_as_plain_torch_does():
    rng = random.Random(0)
    for _ in range(30):
        kernel_fuzzer.round_both_ways(rng, "triton", DEVICE)
