"""The forms that engines are shown, saved as checkpoints and decoded by compressed-tensors."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from shardload import CheckpointError, open_checkpoint
from shardload.core.loader import Loader
from shardload.deferred.block import lazy_block
from shardload.deferred.queue import CopyQueue
from shardload.engines.forms import DECODED, REPACKED, STORED, WIDENED, present, presentations
from shardload.engines.loading import Options, open_checked
from shardload.engines.misreadings import misreading
from shardload.engines.schemes import EngineCuts
from shardload.engines.unfilled import FillCheck
from shardload.errors import LayoutError
from shardload.formats.registry import with_quantization
from shardload.ranks.communicator import Communicator
from shardload.storage.directories import Access
from shardload.verify.oracle import Oracle
from tests.support.checking import assert_same_weights
from tests.support.making import DOWN, EXPERT, QUANTIZED, REFERENCES, copy_of, edited_tensors, write, write_moe


def tensors_of(checkpoint, presentation, take=lambda tensor: tensor):
    with lazy_block(CopyQueue(Loader(Communicator(), checkpoint.files)), presentation.tensors) as tensors:
        return {
            name: torch.empty((box := take(tensor)).shape, dtype=tensor.dtype).copy_(box) for name, tensor in tensors
        }


def check_exact(source, form, cuts, folder):
    checkpoint = open_checkpoint(source)
    shown = present(checkpoint, form, torch.float32, cuts)
    tensors = tensors_of(checkpoint, shown)
    write(folder, tensors, **with_quantization(checkpoint.config, shown.settings or {}))
    theirs, ours = Oracle(str(source)), Oracle(str(folder)) if len(shown.formats) == 1 else None
    for name in checkpoint.weights:
        if f"{name}_scale" not in tensors:
            continue
        shape = checkpoint.weights[name].shape
        expected = theirs.decode(name, shape, torch.float32)[0]
        if ours is not None:
            assert torch.equal(ours.decode(name, shape, torch.float32)[0], expected), name
        else:  # the config names only each layer's first expert, which is all that engines look up
            assert torch.equal(unpacked(tensors, name, shape), expected), name
    # A rank's box of a part is that box of the whole part.
    for take in (lambda tensor: tensor[len(tensor) // 2 :], lambda tensor: tensor[..., tensor.shape[-1] // 2 :]):
        halves = tensors_of(checkpoint, shown, lambda tensor: take(tensor) if tensor.ndim else tensor)  # noqa: B023
        assert_same_weights(
            halves, {name: take(tensor).contiguous() if tensor.ndim else tensor for name, tensor in tensors.items()}
        )
    return shown


def unpacked(tensors, name, shape):
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    scale, codes = tensors[f"{name}_scale"].float(), tensors.get(name)
    if codes is None:
        bits = tensors[f"{name}_packed"].shape[1] * 32 // shape[1]
        codes = unpack_from_int32(tensors[f"{name}_packed"], bits, torch.Size(shape)).float()
        if (zeros := tensors.get(f"{name}_zero_point")) is not None:
            zeros = unpack_from_int32(zeros, bits, scale.shape, packed_dim=0)
            codes -= zeros.repeat_interleave(shape[1] // scale.shape[1], 1)
    for axis in (0, 1):
        scale = scale.repeat_interleave(shape[axis] // scale.shape[axis], axis)
    return codes.float() * scale


@pytest.mark.parametrize(("form", "tp"), [(REPACKED, 1), (WIDENED, 4)])
@pytest.mark.parametrize("name", QUANTIZED)
def test_repacking_changes_no_value(name, form, tp, tmp_path):
    check_exact(REFERENCES[name], form, EngineCuts(tp, tp), tmp_path)


@pytest.mark.parametrize(("bits", "symmetric"), [(2, True), (3, False), (5, True), (7, False)])
def test_every_kernel_widens_and_regrids(bits, symmetric, kernel, tmp_path):
    shown = check_exact(write_moe(tmp_path / "in", bits, 32, symmetric), WIDENED, EngineCuts(2, 2), tmp_path / "out")
    wide = f"int{4 if bits < 5 else 8}-g{{}}{'' if symmetric else '-asym'}"
    assert shown.formats == (wide.format(16), wide.format(32))  # half of an expert is 48 wide


@pytest.mark.parametrize(
    ("name", "forms"),
    [
        ("gptq-qwen3_moe-w3-g32-asym-v1-gptqmodel", {REPACKED: "int3-g32-asym", WIDENED: "int4-g32-asym"}),
        ("awq-qwen3_moe-w4-g32-asym", {REPACKED: "int4-g32-asym"}),
        ("ct-qwen3_moe-w4a16-g32-asym-gidx-old", {}),
        ("mxfp4-gptoss", {}),
    ],
)
def test_exact_forms_come_before_decoding(name, forms):
    first, *exact, last = presentations(open_checkpoint(REFERENCES[name]), torch.bfloat16, EngineCuts())
    assert (first.form, last.form) == (STORED, DECODED)
    assert [(shown.form, *shown.formats) for shown in exact] == list(forms.items())


def test_every_weight_shape_is_true_even_if_it_is_empty_or_absent(own_moe):
    with edited_tensors(own_moe) as tensors:
        tensors[f"{DOWN}_shape"] = torch.empty(0, dtype=torch.int64)
        del tensors[f"{EXPERT}.up_proj.weight_shape"]
    checkpoint = open_checkpoint(own_moe)
    shown = tensors_of(checkpoint, present(checkpoint, STORED, torch.bfloat16, EngineCuts()))
    assert [shown[f"{EXPERT}.{module}_proj.weight_shape"].tolist() for module in ("down", "up")] == [
        [128, 96],
        [96, 128],
    ]


def test_what_engines_misread_is_known(moe):
    def reason(source, cuts):
        return misreading(open_checkpoint(source), cuts, lambda weight: False)

    assert reason(moe, EngineCuts(2, 1)) is None
    assert "every 48 columns, which is inside a packed word" in reason(moe, EngineCuts(2, 2))
    assert "word-aligned" in reason(REFERENCES["ct-qwen3_moe-w3a16-g32-asym-aligned-old"], EngineCuts())


def test_a_shuffle_that_the_config_hides_is_refused(tmp_path):
    folder = copy_of(REFERENCES["gptq-qwen3_moe-w3-g32-asym-v1-gptqmodel"], tmp_path)
    open_checked(Communicator(), folder, Access(), Options(), is_whole=True)
    with edited_tensors(folder) as tensors:
        tensors[f"{EXPERT}.up_proj.g_idx"] = tensors[f"{EXPERT}.up_proj.g_idx"].flip(0)
    with pytest.raises(CheckpointError, match=rf"g_idx of {EXPERT}.up_proj.weight shuffles"):
        open_checked(Communicator(), folder, Access(), Options(), is_whole=True)


@pytest.mark.parametrize("given", [{"sorce": "x"}, {"exchange": "sometimes"}, '{"timeout": "long"}', "{"])
def test_bad_options_are_refused_with_the_good_ones(given):
    with pytest.raises(LayoutError, match="It takes source, exchange, storage_options, timeout"):
        Options.parse(given)


def test_parameters_and_experts_that_a_loader_never_wrote_are_found(moe):
    """It copies lazily, from another thread, and after computing. A parameter may also get the values that it had."""
    checkpoint, model = open_checkpoint(moe), torch.nn.Module()
    shape = checkpoint.weights[DOWN].shape
    shapes = {"experts_weight": (4, *shape), "scaled_weight": shape, "same_weight": shape, "unread_weight": shape}
    for name, size in shapes.items():
        model.register_parameter(name, torch.nn.Parameter(torch.zeros(size), False))
    fills, tensors = FillCheck(model, False), present(checkpoint, DECODED, torch.float32, EngineCuts()).tensors
    with (
        lazy_block(CopyQueue(Loader(Communicator(), checkpoint.files)), tensors) as pairs,
        ThreadPoolExecutor() as pool,
    ):
        values = dict(pairs)[DOWN]
        model.experts_weight[0].copy_(values)
        pool.submit(model.experts_weight[1].copy_, values).result()
        model.experts_weight[3] = values * 2
        pool.submit(model.scaled_weight.add_, values).result()
        model.same_weight.copy_(values * 0)
    assert fills.unfilled(pairs._written) == {"experts_weight": [2], "unread_weight": []}
