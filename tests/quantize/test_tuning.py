"""Rounding keeps a tuning, leaves untrained values alone, and adds no error to values that never lay on the grid."""

import copy

import pytest
import torch

from shardload import (
    Layout,
    LayoutError,
    WeightSync,
    export_checkpoint,
    from_pretrained,
    from_tensors,
    load_shard,
    open_checkpoint,
)
from shardload.verify.oracle import Oracle
from tests.support.checking import assert_same_weights, stored_tensors
from tests.support.making import write, write_moe

NAME, SHAPE, SIZE = "model.layers.0.mlp.up_proj.weight", (512, 1024), 0.02
CONFIG = {"dtype": "bfloat16"}
FORMATS = {
    "w3 g32": ("w3a16", {"group_size": 32}),
    "w3 g32 asymmetric": ("w3a16", {"group_size": 32, "symmetric": False}),
    "w4 g128": ("w4a16", {}),
    "w4 g32": ("w4a16", {"group_size": 32}),
    "w4 g32 plain": ("w4a16", {"group_size": 32, "search_scales": False}),
    "w8 g32 asymmetric": ("w8a16", {"group_size": 32, "symmetric": False}),
    "w8 channel": ("w8a16", {"group_size": -1}),
    "nvfp4 searched": ("nvfp4", {"search_scales": True}),
    **{name: (name, {}) for name in ("fp8_block", "fp8_dynamic", "nvfp4", "mxfp4")},
}


def noise(seed, shape=SHAPE):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * SIZE


class Release:
    """One matrix, as it was before it was quantized and as the independent decoder reads it after."""

    def __init__(self, root, form, options, shape=SHAPE):
        self.root, self.shape, self.original = root, shape, noise(0, shape).bfloat16()
        self.folder = root / "release"
        export_checkpoint(write(root / "original", {NAME: self.original}, **CONFIG), self.folder, form, **options)
        self.values = self.decoded(self.folder)

    def decoded(self, folder):
        return Oracle(str(folder)).decode(NAME, self.shape, torch.float32)[0]

    def exported(self, values, **options):
        source = from_tensors({NAME: values}, CONFIG)
        self.report = export_checkpoint(source, self.root / "tuned", self.folder, overwrite=True, **options)
        return self.decoded(self.root / "tuned")

    def kept(self, change, **options):
        return share(self.exported(self.values + change, **options) - self.values, change)


def share(moved, change):
    return float((moved * change).sum() / change.square().sum())


@pytest.fixture(scope="module", params=FORMATS)
def release(request, tmp_path_factory):
    return Release(tmp_path_factory.mktemp("release"), *FORMATS[request.param])


@pytest.fixture(scope="module")
def int4(tmp_path_factory):
    return Release(tmp_path_factory.mktemp("int4"), "w4a16", {"group_size": 64})


@pytest.mark.parametrize("size", [0.002, 0.03])
def test_a_small_change_is_kept_and_reported(release, size):
    kept = release.kept(noise(1) * size)
    assert 0.9 <= kept <= 1.1
    assert release.report.kept == pytest.approx(kept, abs=1e-3)


def test_three_quarters_of_any_change_are_kept(release):
    """Nearest rounding takes over at about a third of a step, so the sizes around that are the hardest."""
    step = float((release.original - release.values).std()) * 12**0.5 / SIZE
    sizes = [step * share for share in (0.15, 0.25, 0.28, 0.31, 0.34, 0.37, 0.4, 0.5, 1)] + [3]
    assert min(release.kept(noise(2) * size) for size in sizes) >= 0.75


def test_three_quarters_of_a_proportional_change_are_kept(release):
    assert release.kept(noise(3) / SIZE * release.values * 0.01) >= 0.75


def test_a_bfloat16_trainer_keeps_its_change(release):
    start = release.values.bfloat16()
    tuned = (start + noise(1) * 0.005).bfloat16()
    assert 0.9 <= share(release.exported(tuned) - release.values, tuned.float() - start.float()) <= 1.1


def test_the_original_is_no_worse_than_its_release(release):
    errors = [(values - release.original).norm() for values in (release.exported(release.original), release.values)]
    assert errors[0] <= errors[1]


@pytest.mark.parametrize(
    "dtypes", [[], [torch.bfloat16], [torch.bfloat16, torch.float32], [torch.half], [torch.half, torch.bfloat16]]
)
def test_untrained_values_come_back_beside_trained_ones(release, dtypes):
    held = release.values
    for dtype in dtypes:
        held = held.to(dtype)
    tuned = held.clone()
    tuned[::2, ::3] += (noise(1) * 0.002)[::2, ::3].to(held.dtype)
    result = release.exported(tuned)
    if release.report.errors[NAME] > 0.005:  # with finer steps, bfloat16 cannot tell two large codes apart
        assert torch.equal(result[1::2], release.values[1::2])
    for dtype in dtypes:
        result = result.to(dtype)
    assert torch.equal(result[1::2], held[1::2])
    assert (result != held)[tuned == held].float().mean() < 0.001  # only in a group that has outgrown its scale


def test_nearest_rounding_can_be_asked_for(int4):
    assert int4.kept(noise(1) * 0.01, rounding="nearest") == 0 == int4.report.kept
    with pytest.raises(LayoutError, match='`rounding` must be "dithered" or "nearest"'):
        int4.exported(int4.values, rounding="stochastic")


def test_nothing_is_reported_as_kept_where_nothing_changed(int4):
    assert torch.equal(int4.exported(int4.values.bfloat16()), int4.values)
    assert int4.report.kept is None


def test_few_codes_move_and_each_only_when_its_value_crosses_its_threshold(int4):
    change = noise(1) * 0.001
    first, second = (int4.exported(int4.values + change * steps) - int4.values for steps in (1, 2))
    assert 0 < first.count_nonzero() / first.numel() < 0.003
    assert torch.equal(second[first != 0], first[first != 0])
    assert (first * change >= 0).all()


@pytest.mark.parametrize("shape", [(256, 1024), (4096, 64)])
def test_each_row_is_judged_for_itself(shape, tmp_path):
    release = Release(tmp_path, "w4a16", {"group_size": 32}, shape)
    change, values = noise(1, shape) * 0.01, release.original.float()
    values[::2] = (release.values + change)[::2]
    result = release.exported(values)
    assert share((result - release.values)[::2], change[::2]) >= 0.9
    assert (result - values)[1::2].norm() <= (release.values - values)[1::2].norm() * 1.001


def test_a_group_that_outgrows_its_scale_gets_a_new_one(release):
    tuned = release.values + noise(1) * 0.002
    tuned[5, 7] = tuned.abs().max() * 4
    assert float(release.exported(tuned)[5, 7]) == pytest.approx(float(tuned[5, 7]), rel=0.2)


def test_a_sync_depends_on_no_earlier_step(int4):
    weights = {NAME: int4.values.clone()}
    shard = load_shard(int4.folder, Layout(), packed=True)
    for change in (noise(1) * 3, noise(2) * 0.01, 0):
        weights[NAME].copy_(int4.values + change)
        WeightSync(shard, from_tensors(weights, CONFIG)).run()
        assert torch.equal(shard.tensors[f"{NAME}_scale"], stored_tensors(int4.folder)[f"{NAME}_scale"]) == (
            float(torch.as_tensor(change).abs().max()) < SIZE
        )
        int4.exported(weights[NAME])
        assert_same_weights(shard.tensors, load_shard(int4.root / "tuned", Layout(), packed=True).tensors)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("saved", [False, True])
def test_an_adapter_that_bfloat16_would_round_away_is_kept(saved, tmp_path):
    peft = pytest.importorskip("peft")
    folder = write_moe(tmp_path / "release", 8, 32, symmetric=True, hidden_size=512, head_dim=128)
    torch.manual_seed(0)
    base = from_pretrained(folder, dtype=torch.bfloat16, device="cpu")
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules=["q_proj", "o_proj"]))
    changes = {}
    for name, layer in model.named_modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            factor = layer.lora_B["default"].weight.data.normal_()
            factor *= layer.weight.float().std() * 0.0005 / layer.get_delta_weight("default").std()
            changes[name.removeprefix("base_model.model.") + ".weight"] = layer.get_delta_weight("default").detach()
    model.save_pretrained(tmp_path / "adapter")
    export_checkpoint(tmp_path / "adapter" if saved else from_tensors(model, model.config), tmp_path / "out", folder)
    merged = copy.deepcopy(model).merge_and_unload()
    export_checkpoint(from_tensors(merged, merged.config), tmp_path / "merged", folder)

    def kept(result):
        after, before = open_checkpoint(result), open_checkpoint(folder)
        moved = [after.read(name, dtype=torch.float32) - before.read(name, dtype=torch.float32) for name in changes]
        return share(*(torch.cat([tensor.flatten() for tensor in side]) for side in (moved, changes.values())))

    assert kept(tmp_path / "out") >= 0.9 > kept(tmp_path / "merged")
