"""A torch_dist folder as a source. tests/engines/megatron has the other families, saved by Megatron as it runs."""

import argparse
import collections
import dataclasses
import enum
import json
import os
import shutil

import pytest
import torch

from shardload import (
    CheckpointError,
    Layout,
    export_checkpoint,
    from_pretrained,
    from_tensors,
    load_shard,
    open_checkpoint,
)
from shardload.cli.main import main
from tests.megatron.samples import SAMPLE, SAMPLES, config_of, edited_metadata, expected_of, iteration_of
from tests.support.checking import assert_same_weights, read_all, stored_tensors
from tests.support.ranks import on_ranks
from tests.support.servers import WEED, point_hub_at, s3_server, web_server

pytestmark = pytest.mark.filterwarnings("ignore:The export has groups", "ignore:transformers will not")
QKV, FC2 = "decoder.layers.self_attention.linear_qkv.weight", "decoder.layers.mlp.experts.experts.linear_fc2.weight"


@pytest.fixture
def folder(tmp_path):
    """A copy of the sample's iteration, to damage."""
    parent = shutil.copytree(SAMPLE / "megatron", tmp_path / "megatron", copy_function=shutil.copyfile)
    return parent / iteration_of(SAMPLE).name


def opened(folder, **changes):
    return open_checkpoint(folder, config=config_of(SAMPLE) | changes)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_is_its_twin_under_any_layout(name):
    sample = SAMPLES[name]
    for source in (sample / "megatron", iteration_of(sample)):
        checkpoint = open_checkpoint(source, config=sample / "hf")
        assert_same_weights(read_all(checkpoint), expected_of(sample))
    for layout, ranks in ((Layout(tp=2, ep=2), 2), (Layout(tp=2, pp=2), 4), (Layout(ep=2, pp=2), 4)):
        for rank in range(ranks):
            shards = (
                load_shard(source, layout, rank=rank, stack_experts=True) for source in (checkpoint, sample / "hf")
            )
            assert_same_weights(*(shard.tensors for shard in shards))


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_exports_as_its_twin(name, tmp_path):
    sample, release = SAMPLES[name], tmp_path / "release"
    export_checkpoint(sample / "hf", release, "w4a16")
    for number, form in enumerate((["--format", "bf16"], ["--format", "fp8_dynamic"], ["--like", str(release)])):
        ours, twins = tmp_path / f"ours-{number}", tmp_path / f"twins-{number}"
        assert main(["export", str(sample / "megatron"), str(ours), "--config", str(release), *form]) == 0
        assert main(["export", str(sample / "hf"), str(twins), *form]) == 0
        assert_same_weights(stored_tensors(ours), stored_tensors(twins))
        assert json.loads((ours / "config.json").read_text()) == json.loads((twins / "config.json").read_text())


def test_the_other_commands_and_models_take_it():
    source, config = str(SAMPLE / "megatron"), ["--config", str(SAMPLE / "hf")]
    assert main(["diff", source, str(SAMPLE / "hf"), *config]) == 0
    for command in (["check", "--deep"], ["inspect"], ["plan", "--ranks=2"], ["load"]):
        assert main([command[0], source, *command[1:], *config]) == 0
    ours, twin = from_pretrained(opened(source)), from_pretrained(SAMPLE / "hf")
    assert_same_weights(ours.state_dict(), twin.state_dict())


def test_any_bytes_of_a_weight_are_read():
    checkpoint, draw = opened(SAMPLE / "megatron"), torch.Generator().manual_seed(0)
    for name, tensor in expected_of(SAMPLE).items():
        expected = tensor.view(torch.uint8).numpy().tobytes()
        start, stop = sorted(torch.randint(len(expected) + 1, (2,), generator=draw).tolist())
        checkpoint.files[name].read_into([(start, buffer := memoryview(bytearray(stop - start)))])
        assert buffer == expected[start:stop], name


@pytest.mark.skipif(WEED is None, reason="needs SeaweedFS")
def test_a_parent_in_a_bucket_with_its_config_on_the_hub(tmp_path, monkeypatch):
    from obstore.store import S3Store

    with s3_server(tmp_path) as options, web_server(SAMPLE / "hf") as hub:
        store = S3Store("models", client_options={"allow_http": True}, **options)
        for path in filter(os.path.isfile, (SAMPLE / "megatron").rglob("*")):
            store.put(str(path.relative_to(SAMPLE)), path.read_bytes())
        point_hub_at(hub.url, tmp_path / "cache", monkeypatch.setattr)
        checkpoint = open_checkpoint("s3://models/megatron", storage_options=options, config="org/model")
        assert_same_weights(load_shard(checkpoint, Layout()).tensors, expected_of(SAMPLE))


def open_with_the_hubs_config(rank, url, cache):
    point_hub_at(url, cache / str(rank))
    world = torch.distributed.group.WORLD
    stored = open_checkpoint(SAMPLE / "megatron", config="org/model", group=world)
    live = from_tensors(expected_of(SAMPLE), "org/model", group=world)
    return stored.config["hidden_size"], live.config["hidden_size"]


def test_the_hub_is_asked_for_a_config_no_more_often_by_three_ranks_than_by_one(tmp_path):
    requests = []
    for size in (1, 3):
        with web_server(SAMPLE / "hf") as hub:
            widths = on_ranks(size, open_with_the_hubs_config, hub.url, tmp_path / str(size))
            requests.append(len(hub.requests))
        assert set(widths) == {(config_of(SAMPLE)["hidden_size"],) * 2}
    assert requests[0] == requests[1] > 0


@pytest.mark.parametrize("text", [b"release", b"\xef\xbb\xbf7\r\n"])
def test_the_parent_names_its_latest(folder, text):
    folder.rename(folder.with_name("release" if text == b"release" else "iter_0000007"))
    (folder.parent / "latest_checkpointed_iteration.txt").write_bytes(text)
    assert_same_weights(read_all(opened(folder.parent)), expected_of(SAMPLE))


def renamed(folder, old, new):
    with edited_metadata(folder) as metadata:
        records = metadata.state_dict_metadata
        metadata.state_dict_metadata = {key.replace(old, new): record for key, record in records.items()}
        for index in list(metadata.storage_data):
            place = metadata.storage_data.pop(index)
            metadata.storage_data[dataclasses.replace(index, fqn=index.fqn.replace(old, new))] = place


def without_a_chunk(folder, key):
    with edited_metadata(folder) as metadata:
        metadata.state_dict_metadata[key].chunks.pop()


def without_a_key(folder, key):
    with edited_metadata(folder) as metadata:
        del metadata.state_dict_metadata[key]


def as_the_older_format(folder):
    shutil.rmtree(folder)
    (folder / "mp_rank_00").mkdir(parents=True)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "metadata.json").unlink(), "Megatron writes that last"),
        (lambda folder: (folder / "metadata.json").write_text('{"sharded_backend": "zarr"}'), "format 'zarr'"),
        (as_the_older_format, "older format `torch`"),
        (shutil.rmtree, "which is missing"),
        (lambda folder: (folder.parent / "latest_checkpointed_iteration.txt").write_text("../x"), "a number or"),
        (lambda folder: os.truncate(folder / "__1_0.distcp", 500), "__1_0.distcp has 500 bytes"),
        (lambda folder: (folder / "common.pt").write_text("damaged"), "common.pt should have the run's settings"),
        (lambda folder: renamed(folder, "linear_proj", "linear_proj.adapter"), "linear_proj.adapter.weight .* no such"),
        (lambda folder: renamed(folder, "k_layernorm", "q_layernorm.weight"), "no such key"),
        (lambda folder: without_a_chunk(folder, QKV), "overlap or leave gaps"),
        (lambda folder: without_a_chunk(folder, FC2), "overlap or leave gaps|lacks model.layers"),
        (lambda folder: without_a_key(folder, FC2), "no key for model.layers.0.mlp.experts.0.down_proj"),
        (lambda folder: without_a_key(folder, "decoder.final_layernorm.weight"), "No final norm"),
        (lambda folder: without_a_key(folder, "output_layer.weight"), "lm_head"),
    ],
)
def test_a_damaged_or_foreign_folder_is_refused(folder, damage, message, tmp_path):
    damage(folder)
    with pytest.raises(CheckpointError, match=message):
        export_checkpoint(opened(folder.parent), tmp_path / "out", "bf16")
    assert not (tmp_path / "out").exists()


def test_no_config_and_that_of_another_model_are_refused():
    config = config_of(SAMPLE)
    heads = {key: config[key] // 2 for key in ("num_attention_heads", "num_key_value_heads")}
    with pytest.raises(CheckpointError, match="Megatron's checkpoint, which has no config"):
        open_checkpoint(SAMPLE / "megatron")
    for changes, message in [
        ({"model_type": "gemma3"}, "keys for the model_type 'gemma3'"),
        ({"model_type": "mixtral"}, "layernorm.weight .* no such key"),
        ({"num_hidden_layers": 9}, "num_layers=.*makes it 9|the config has 9"),
        ({"num_local_experts": 8, "num_experts": 8}, "the config has 8"),
        ({"vocab_size": 5000}, "vocab_size make it 5000"),
        ({"hidden_size": 96}, "96"),
        ({"moe_intermediate_size": 96}, "the config makes it 96"),
        ({"mlp_only_layers": [1]}, "no such key in layer 1"),
        ({"attention_bias": True}, "no key for .*k_proj.bias"),
        (heads | {"head_dim": 2 * config["head_dim"]}, "the config makes it"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            opened(SAMPLE / "megatron", **changes)


class Backend(enum.Enum):
    FLASH = 1


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def save_arguments(folder, **arguments):
    """They have all that a run's arguments may have besides."""
    others = {"backend": Backend.FLASH, "dtype": torch.bfloat16, "tensor": torch.ones(2), "set": {1}}
    others |= {"ordered": collections.OrderedDict(a=1), "queue": collections.deque([1]), "bytes": b"\xff"}
    others["trap"] = MakesAFolder(str(folder / "ran"))
    torch.save({"args": argparse.Namespace(**others, **arguments), "iteration": 10}, folder / "common.pt")


@pytest.mark.parametrize(
    "setting",
    [
        {"rotary_interleaved": True},
        {"moe_mlp_glu_interleave_size": 32},
        {"moe_shared_expert_glu_interleave_size": 32},
        {"use_mup": True},
        {"no_rope_freq": [0, 1, 0, 1]},
        {"softmax_type": "off-by-one"},
        {"num_query_groups": 7},
    ],
)
def test_a_trap_in_the_arguments_is_refused_by_name_and_nothing_runs(folder, setting):
    save_arguments(folder, **setting)
    with pytest.raises(CheckpointError, match=f"has {next(iter(setting))}="):
        opened(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("name", ["apply_layernorm_1p", "layernorm_zero_centered_gamma"])
def test_zero_centred_norms_get_their_one_back(folder, name):
    save_arguments(folder, **{name: True}, num_query_groups=1, group_query_attention=False)
    for dtype in (torch.bfloat16, torch.float32):
        expected = {key: tensor.to(dtype) for key, tensor in expected_of(SAMPLE).items()}
        expected |= {key: tensor + 1 for key, tensor in expected.items() if key.endswith("norm.weight")}
        assert_same_weights(read_all(opened(folder), dtype=dtype), expected)


def test_a_run_config_has_settings_too_and_its_writers_undo_the_interleaving(folder):
    save_arguments(folder, moe_mlp_glu_interleave_size=32)
    (folder / "run_config.yaml").write_text("model:\n  _target_: a.B\n  moe_mlp_glu_interleave_size: 32\n")
    assert_same_weights(read_all(opened(folder)), expected_of(SAMPLE))
    (folder / "run_config.yaml").write_text("model:\n  rotary_interleaved: true\n")
    with pytest.raises(CheckpointError, match="rotary_interleaved"):
        opened(folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rotary_base": 5}, "rotary_base=5, but the config makes it 10000"),
        ({"moe_router_score_function": "sigmoid"}, "makes it softmax"),
        ({"moe_router_pre_softmax": True}, "makes it False"),
        ({"make_vocab_size_divisible_by": 64, "tensor_model_parallel_size": 2}, "256 rows .* has added tokens"),
    ],
)
def test_a_config_that_is_not_the_runs_is_refused_unless_allowed(folder, settings, message, tmp_path):
    save_arguments(folder, **settings)
    with pytest.raises(CheckpointError, match=f"{message}.*other_config"):
        opened(folder)
    flags = ["--config", str(SAMPLE / "hf"), "--format", "bf16", "--allow", "other_config"]
    assert main(["export", str(folder), str(tmp_path / "out"), *flags]) == 0
    assert_same_weights(stored_tensors(tmp_path / "out"), expected_of(SAMPLE))


@pytest.mark.filterwarnings("error")
def test_chained_optimizers_are_no_weights(folder):
    renamed(folder, "optimizer.", "chained_0.chained_1.optimizer.")
    assert opened(folder).weights.keys() == expected_of(SAMPLE).keys()
