"""Megatron on four gloo ranks: filled from a quantized release, changed, and read back in every way."""

import pytest
import torch
import torch.distributed as dist
from transformers import AutoConfig

from shardload import (
    Layout,
    WeightPublisher,
    WeightSync,
    export_checkpoint,
    from_tensors,
    load_into,
    load_shard,
    open_checkpoint,
)
from tests.engines.megatron.rig import build, forward, lay_out, save, tensors_of
from tests.engines.megatron.twins import STEP, Twin, as_megatron_gives, assert_same_logits, logits_of
from tests.support.checking import assert_same_weights, decoded, read_all, stored_tensors
from tests.support.making import REFERENCES
from tests.support.models import dense_model
from tests.support.publishing import tensors_in
from tests.support.ranks import FORK_SERVER, on_ranks

FORK_SERVER.set_forkserver_preload([__name__, "tests.support.frozen"])  # so Megatron is imported once for all ranks
PIPELINE = {"num_hidden_layers": 4}
TIED = {"tie_word_embeddings": True}


def case(family, spec, layout, marks=(), stages=None, **options):
    """`stages` has arguments for `build`, and `options` are for the twin."""
    name = "-".join([family, spec, *(f"{axis}{size}" for axis, size in layout.items())])
    return pytest.param(
        family, {"spec": spec, "mtp": "mtp" in options} | (stages or {}), layout, options, id=name, marks=marks
    )


CASES = [
    case("llama", "fused", {"tp": 4}),  # more ranks than KV heads, and a rank with nothing but padding
    case("llama", "plain", {"tp": 2, "pp": 2}, **TIED),
    case("qwen2_moe", "fused", {"tp": 2, "ep": 4, "etp": 1}),
    case("qwen3_moe", "plain", {"tp": 2, "ep": 2, "etp": 1, "pp": 2, "vpp": 2}, pytest.mark.both_releases, **PIPELINE),
    # The stages end between a layer's attention and its MLP, and the last has only the prediction layer and the head.
    case("glm4_moe", "hybrid", {"pp": 4}, stages={"pattern": "*|-*|E|/*E"}, mtp=True),
    case("deepseek_v3", "fused", {"pp": 4}, stages={"pipeline_model_parallel_layout": "E|t|t|mL"}, mtp=True),
    case("deepseek_v3", "plain", {"tp": 2, "ep": 2, "etp": 2}),
    case("deepseek_v3", "fused", {"tp": 2, "ep": 2, "etp": 1, "pp": 2}, mtp=True),
    case("glm4_moe", "fused", {"tp": 4, "ep": 1, "etp": 4}),  # the cuts fall inside groups of 32
    case("qwen3_next", "fused", {"tp": 2, "ep": 2, "etp": 2}, mtp=True),
    case("qwen3_5_moe_text", "hybrid", {"tp": 2, "ep": 2, "etp": 1, "pp": 2}, mtp=True),
    case("nemotron_h", "hybrid", {"tp": 2, "ep": 2, "etp": 1, "pp": 2}, mtp=True),
]


def train(rank, architecture, building, layout, release, root):
    """Return the logits before the step, and what a server holds after it."""
    world = dist.group.WORLD
    lay_out(**layout)
    chunks = build(architecture, **building)
    load_into(chunks, release, group=world)
    assert not any(tensor.isnan().any() for tensor in tensors_of(chunks))
    logits = forward(chunks)

    source = from_tensors(chunks, open_checkpoint(release).config, group=world)
    server = load_shard(release, Layout(), rank=0, packed=True) if rank == 1 else None
    sync, publisher = (
        WeightSync(server, source, group=world),
        WeightPublisher(source, root / "store", release, group=world),
    )
    for tensor in tensors_of(chunks):
        tensor += STEP
    sync.run()
    publisher.publish()
    export_checkpoint(source, root / "live", release, group=world)
    save(chunks, root / "megatron")
    return logits, server and dict(server.tensors)


def assert_trains_as_its_twin(architecture, building, layout, release, logits, root):
    results = on_ranks(4, train, architecture, building, layout, release, root)
    for actual, _ in results:
        assert_same_logits(actual, logits)

    trained = {name: weight + STEP for name, weight in decoded(release).items()}
    stored = open_checkpoint(root / "megatron", config=release)
    assert_same_weights(read_all(stored, dtype=torch.float32), as_megatron_gives(trained, architecture))
    export_checkpoint(stored, root / "stored", release)
    export_checkpoint(from_tensors(trained, open_checkpoint(release).config), root / "expected", release)
    expected = stored_tensors(root / "expected")
    assert_same_weights(stored_tensors(root / "live"), expected)
    assert_same_weights(stored_tensors(root / "stored"), expected)
    assert_same_weights(tensors_in(root / "store"), expected)
    assert_same_weights(results[1][1], load_shard(root / "expected", Layout(), rank=0, packed=True).tensors)


@pytest.mark.parametrize(("family", "building", "layout", "options"), CASES)
def test_from_an_int4_release_and_back(family, building, layout, options, tmp_path):
    twin = Twin(tmp_path / "twin", family, **options)
    release = twin.int4_release(tmp_path / "int4")
    logits = twin.logits(decoded(release))
    assert_trains_as_its_twin(twin.architecture, building, layout, release, logits, tmp_path)


def test_from_an_mxfp4_release_of_gpt_oss_and_back(tmp_path):
    release, layout = REFERENCES["mxfp4-gptoss"], {"tp": 2, "ep": 4, "etp": 1}
    dense = dense_model(release, tmp_path / "dense")
    architecture = AutoConfig.from_pretrained(tmp_path / "dense")
    assert_trains_as_its_twin(architecture, {}, layout, release, logits_of(dense), tmp_path)


def fill(rank, architecture, layout, release, has_group):
    lay_out(**layout)
    chunks = build(architecture)
    report = load_into(chunks, release, group=dist.group.WORLD if has_group else None)
    embeddings = [chunk.embedding.word_embeddings for chunk in chunks if chunk.pre_process]
    padding = [table.weight.data[max(architecture.vocab_size - table.vocab_start_index, 0) :] for table in embeddings]
    assert not any(rows.any() for rows in padding)
    return report.bytes_read, sum(len(rows) for rows in padding)


@pytest.mark.parametrize(
    ("layout", "has_group"), [({"tp": 4, "ep": 4, "etp": 1}, True), ({"tp": 2, "ep": 2, "etp": 1, "pp": 2}, False)]
)
def test_a_rank_reads_its_share_and_zeroes_its_padding(layout, has_group, tmp_path):
    twin = Twin(tmp_path / "twin", "qwen3_moe", hidden_size=256, moe_intermediate_size=512, num_key_value_heads=4)
    release = twin.int4_release(tmp_path / "int4")
    reads, padding = zip(*on_ranks(4, fill, twin.architecture, layout, release, has_group), strict=True)
    assert sum(padding) == 512 - 300
    size = (release / "model.safetensors").stat().st_size
    assert 0.95 * size < sum(reads) < 1.1 * size
    assert max(reads) < 0.3 * size
