"""Exports like any checkpoint, the float formats against compressed-tensors, and the search for scales."""

import json
import random
import re
import warnings

import pytest
import torch
import torch.distributed as dist

from shardload import export_checkpoint, from_pretrained, from_tensors, open_checkpoint
from shardload.quantize.references import References
from tests.fuzzing.kernel import round_both_ways
from tests.support.checking import assert_same_weights, decoded, read_all, same_bits, stored_tensors
from tests.support.exports import warnings_of
from tests.support.making import DOWN, EXPERT, QUANTIZED, REFERENCES, copy_of, edited_json, edited_tensors, write_moe
from tests.support.models import tiny_model
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*(Calibration was not|quantizes activations|left out|transformers)")
SIZES = {"hidden_size": 128, "moe_intermediate_size": 64, "head_dim": 32}


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr("shardload.exporting.write.STAGING_BYTES", 64_000)


def assert_same_values(folder, reference):
    ours, theirs = decoded(folder), decoded(reference)
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not same_bits(ours[name], theirs[name])] == []
    described = [
        {name: (tensor.dtype, tensor.shape) for name, tensor in stored_tensors(path).items()}
        for path in (folder, reference)
    ]
    assert described[0] == described[1] or "aligned" in reference.name


def decoded_export(name, folder):
    """float16 models are kept as tensors in memory, since "bf16" would round their unquantized weights."""
    like = open_checkpoint(REFERENCES[name])
    if not any(weight.format == "float16" for weight in like.weights.values()):
        export_checkpoint(like, folder, "bf16")
        return folder
    config = {key: setting for key, setting in like.config.items() if key != "quantization_config"}
    return from_tensors(read_all(like, dtype=torch.float16), config)


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_checkpoint_that_is_decoded_and_exported_like_itself_has_the_same_values(name, tmp_path):
    export_checkpoint(decoded_export(name, tmp_path / "dense"), tmp_path / "again", REFERENCES[name])
    assert_same_values(tmp_path / "again", REFERENCES[name])


def export_each_on_rank(rank, names, folder):
    for name in names:
        with warnings.catch_warnings(action="ignore"):
            source = decoded_export(name, folder / f"{name}-{rank}")
            source = source if not isinstance(source, type(folder)) else folder / f"{name}-0"
            dist.barrier()
            export_checkpoint(source, folder / name, REFERENCES[name], group=dist.group.WORLD)
    return True


@pytest.mark.parametrize("share", range(2))
def test_so_it_has_on_three_ranks(share, tmp_path):
    on_ranks(3, export_each_on_rank, QUANTIZED[share::2], tmp_path)
    for name in QUANTIZED[share::2]:
        assert_same_values(tmp_path / name, REFERENCES[name])


def changed(name, folder):
    """The decoded checkpoint, in which the first layer has been trained, and one of its rows has grown threefold."""
    like, generator = open_checkpoint(REFERENCES[name]), torch.Generator().manual_seed(0)
    weights = read_all(like, dtype=torch.float32)
    trained = [
        key for key in weights if like.weights[key].encoding.quantized and "layers.0." in key and "k_proj" not in key
    ]
    for key in trained:
        values = weights[key].float()
        values += values.std() * 0.3 * torch.randn(values.shape, generator=generator)
        values[..., 0, :] *= 3
        weights[key] = values.to(weights[key].dtype)
    return from_tensors(
        weights, {key: setting for key, setting in like.config.items() if key != "quantization_config"}
    ), trained


@pytest.mark.parametrize("name", QUANTIZED)
def test_frozen_weights_survive_and_trained_ones_are_no_worse_than_with_new_scales(name, tmp_path, monkeypatch):
    source, trained = changed(name, tmp_path)
    errors = export_checkpoint(source, tmp_path / "like", REFERENCES[name], rounding="nearest").errors
    ours, old = decoded(tmp_path / "like"), decoded(REFERENCES[name])
    assert [key for key in ours if key not in trained and not torch.equal(ours[key], old[key])] == []
    for key in trained:
        values = source.read(key, dtype=torch.float32)
        assert errors[key] == pytest.approx(float((ours[key] - values).norm() / values.norm()), rel=1e-3)
    with monkeypatch.context() as patch:
        planes_of = References.planes_of
        patch.setattr(References, "planes_of", lambda *arguments: lambda: planes_of(*arguments)() * 0)
        new = export_checkpoint(source, tmp_path / "new", REFERENCES[name]).errors
    assert all(errors[key] <= new[key] * 1.001 for key in trained)
    assert max(errors.values()) < (0.5 if "w2" in name else 0.4 if "w3" in name else 0.22)


@pytest.mark.parametrize("search", [False, True])
@pytest.mark.parametrize(
    "name", [name for name in QUANTIZED if REFERENCES[name].parent.parent.name == "tests"] or QUANTIZED[::4]
)
def test_the_bytes_depend_on_neither_tiles_nor_the_kernel(name, search, tmp_path, request, monkeypatch):
    source, _ = changed(name, tmp_path)
    export_checkpoint(source, tmp_path / "plain", REFERENCES[name], search_scales=search)
    if search:
        monkeypatch.setenv("SHARDLOAD_KERNEL", "torch")
    else:
        request.getfixturevalue("small_tiles")
    export_checkpoint(source, tmp_path / "other", REFERENCES[name], search_scales=search)
    assert_same_weights(stored_tensors(tmp_path / "other"), stored_tensors(tmp_path / "plain"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_model_comes_back_through_from_pretrained(dtype, tmp_path):
    like = write_moe(tmp_path / "like", 3, 32, symmetric=True)
    model = from_pretrained(like, dtype=torch.bfloat16, device="cpu").to(dtype)
    export_checkpoint(from_tensors(model.state_dict(), model.config), tmp_path / "again", like)
    assert_same_values(tmp_path / "again", like)


@pytest.mark.parametrize(
    ("name", "said"),
    [("ct-qwen3_moe-w4a16-g32-asym-gidx-old", "takes its order of groups.* not redone"), ("modelopt-llama4-nvfp4", "")],
)
def test_what_calibration_gave_is_taken_over_with_a_warning_unless_it_is_checked(name, said, tmp_path):
    source = decoded_export(name, tmp_path / "dense")
    assert re.search(said or "^$", warnings_of(source, tmp_path / "again", REFERENCES[name]))
    ours, theirs = stored_tensors(tmp_path / "again"), stored_tensors(REFERENCES[name])
    kept = [key for key in theirs if key.endswith(("g_idx", "input_scale"))]
    assert kept
    assert all(same_bits(ours[key], theirs[key]) for key in kept)


def test_symmetric_gptq_keeps_its_zero_points_in_the_middle(tmp_path):
    name = "gptq-qwen3_moe-w3-g32-asym-v1-gptqmodel"
    with edited_json((like := copy_of(REFERENCES[name], tmp_path)) / "config.json") as config:
        config["quantization_config"]["sym"] = True
    with edited_tensors(like) as tensors:
        # Opening corrects a `sym` that the zero points contradict, so they must all be in the middle.
        middles = sum(3 << bit for bit in range(0, 96, 3)).to_bytes(12, "little")
        for key, tensor in tensors.items():
            if key.endswith("qzeros"):
                tensor.view(-1, 3)[:] = torch.frombuffer(bytearray(middles), dtype=torch.int32)
        tensors[f"{EXPERT}.down_proj.scales"].zero_()  # so that none of its own zero points is kept
    export_checkpoint(changed(name, tmp_path)[0], tmp_path / "out", like)
    words = stored_tensors(tmp_path / "out")[f"{EXPERT}.down_proj.qzeros"]
    stream = int.from_bytes(words.numpy().tobytes(), "little")
    assert {stream >> bit & 7 for bit in range(0, words.numel() * 32, 3)} == {3}  # one less than 4


def by_compressed_tensors(weights, scheme):
    """Quantize modules that engines fuse, as llm-compressor does with the library's functions."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args, parts = scheme.weights, {}
    if args.strategy == "tensor_group":
        top = torch.stack([weight.abs().max() for weight in weights.values()]).max()
        parts["weight_global_scale"] = generate_gparam(-top, top)
    for name, weight in weights.items():
        groups = weight.unflatten(1, (-1, args.group_size))
        scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), args, parts.get("weight_global_scale"))
        state = parts | {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        compressed = BaseCompressor.get_value_from_registry(scheme.format).compress(state, scheme)
        yield from ((name.removesuffix("weight") + part, tensor) for part, tensor in compressed.items())


def export_on_rank(rank, source, destination, form):
    with warnings.catch_warnings(action="ignore"):
        return export_checkpoint(source, destination, form, group=dist.group.WORLD)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("form", ["nvfp4", "mxfp4", "mxfp8"])
def test_the_float_formats_have_the_bytes_of_compressed_tensors(form, dtype, tmp_path, small_tiles):
    from compressed_tensors.quantization import QuantizationScheme

    tiny_model("qwen3_moe", **SIZES).to(dtype).save_pretrained(source := tmp_path / "in")
    with edited_tensors(source) as dense:
        dense[DOWN][0], dense[DOWN][1, :5], dense[DOWN][2] = 0, -0.0, dense[DOWN][2] * 1e-6
        dense[DOWN][3, :32] = torch.arange(-16, 16) * 0.125  # ties
        dense[f"{EXPERT}.up_proj.weight"] *= 3
    export_checkpoint(source, tmp_path / "out", form)
    ours, config = stored_tensors(tmp_path / "out"), json.loads((tmp_path / "out" / "config.json").read_text())
    scheme = QuantizationScheme(**config["quantization_config"]["config_groups"]["group_0"])
    fused = {}
    for name in dense:
        if not name.endswith("_proj.weight"):
            continue
        key = name.replace("k_proj", "q_proj").replace("v_proj", "q_proj").replace("up_proj", "gate_proj")
        fused.setdefault(key, {})[name] = dense[name]
    expected = {name: tensor for weights in fused.values() for name, tensor in by_compressed_tensors(weights, scheme)}
    assert_same_weights({name: tensor for name, tensor in ours.items() if "_proj" in name}, expected)
    if (form, dtype) == ("nvfp4", torch.bfloat16):  # seven ranks part some modules that are fused
        on_ranks(7, export_on_rank, source, tmp_path / "ranks", form)
        assert_same_weights(stored_tensors(tmp_path / "ranks"), ours)


@pytest.mark.parametrize(
    ("form", "options", "most"),
    [
        ("w3a16", {"group_size": 32, "symmetric": False}, 0.95),
        ("w4a16", {"group_size": 64}, 0.92),
        ("w2a16", {"group_size": -1}, 0.75),
        ("w8a16", {"group_size": 32}, 0.95),
        ("nvfp4", {}, 0.92),
        ("mxfp4", {}, 1),
        ("fp8_block", {}, 1),
    ],
)
def test_a_search_lowers_every_groups_error(form, options, most, tmp_path):
    tiny_model("qwen3_moe", **SIZES).bfloat16().save_pretrained(source := tmp_path / "in")
    dense, errors = decoded(source), []
    for search in (False, True):
        report = export_checkpoint(source, tmp_path / str(search), form, search_scales=search, **options)
        values = decoded(tmp_path / str(search))
        errors.append(torch.stack([(values[name] - dense[name]).square().sum() for name in sorted(report.errors)]))
    assert (errors[1] <= errors[0] * 1.0001).all()
    assert (errors[1].sum() / errors[0].sum()).sqrt() <= most


def test_a_search_hardly_shrinks_the_weights_and_leaves_no_group_worse(tmp_path):
    """The least squared error alone shrinks them by 2.7%, which costs Granite more than the search gains."""
    tiny_model("qwen3_moe", **SIZES).bfloat16().save_pretrained(source := tmp_path / "in")
    for name in ("plain", "searched"):
        options = {"group_size": 32, "symmetric": False, "search_scales": name == "searched"}
        names = sorted(export_checkpoint(source, tmp_path / name, "w3a16", **options).errors)
    dense, plain, searched = (
        torch.cat([weights[name].double().view(-1, 32) for name in names])
        for weights in (decoded(tmp_path / folder) for folder in ("in", "plain", "searched"))
    )
    assert (searched * dense).sum() / dense.square().sum() > 0.99
    assert ((searched - dense).square().sum(1) <= (plain - dense).square().sum(1) * 1.001).all()


@pytest.mark.parametrize("seed", range(3))
def test_c_rounds_as_plain_torch_does(seed):
    rng = random.Random(seed)
    for _ in range(100):
        round_both_ways(rng)
