"""`load_into` and `StorageReader` on real meshes, against torch's own way of sharding the whole weight."""

import json

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.placement_types import _StridedShard

from shardload import CheckpointError, StorageReader, from_pretrained, load_into, open_checkpoint
from tests.support.checking import assert_same_weights, read_all, same_bits, stacked_by_hand
from tests.support.making import COMMITTED, DOWN, REFERENCES, copy_of, edited_tensors, write, write_moe
from tests.support.models import TOKENS
from tests.support.ranks import on_ranks, outcomes

EXPERTS = "model.layers.0.mlp.experts"
PLACEMENTS = [
    ((4,), [Shard(0)]),
    ((4,), [Shard(-1)]),
    ((4,), [_StridedShard(1, split_factor=2)]),
    ((2, 2), [Replicate(), Shard(0)]),
    ((2, 2), [Shard(1), Shard(0)]),
    ((2, 2), [Shard(0), Shard(0)]),
    ((2, 2), [_StridedShard(0, split_factor=2), Shard(0)]),
    ((2, 2), [Shard(0), _StridedShard(1, split_factor=2)]),
]


def fill_on_rank(rank, source, whole, use_reader):
    meshes = {shape: init_device_mesh("cpu", shape) for shape in ((4,), (2, 2))}
    for shape, placements in PLACEMENTS:
        expected = {
            name: distribute_tensor(tensor, meshes[shape], placements, src_data_rank=None)
            for name, tensor in whole.items()
        }
        state = {name: torch.full_like(tensor, torch.nan) for name, tensor in expected.items()}
        before = [tensor.to_local().data_ptr() for tensor in state.values()]
        if use_reader:
            dcp.load(state, storage_reader=StorageReader(source))
        else:
            load_into(state, source, group=dist.group.WORLD, strict=False)
        assert before == [tensor.to_local().data_ptr() for tensor in state.values()]
        for name in whole:
            assert same_bits(state[name].to_local(), expected[name].to_local()), (name, placements)
    return True


@pytest.mark.parametrize("use_reader", [False, True], ids=["load_into", "StorageReader"])
def test_any_placements_also_uneven_and_empty(use_reader, tmp_path):
    source = write_moe(tmp_path, num_experts=3)  # so that some of four ranks get none
    stored = read_all(open_checkpoint(source))
    whole = {name: stored[name] for name in ("lm_head.weight", "model.layers.0.mlp.gate.weight")}
    whole |= {DOWN: stored[DOWN]} if use_reader else stacked_by_hand(stored, EXPERTS)
    assert all(on_ranks(4, fill_on_rank, source, whole, use_reader))


def fsdp_on_rank(rank, source, mesh_shape):
    from torch.distributed.fsdp import fully_shard

    whole = from_pretrained(source, dtype=torch.float32, device="cpu")
    mesh = init_device_mesh("cpu", mesh_shape, mesh_dim_names=("replicate", "shard")[-len(mesh_shape) :])
    with torch.device("meta"):
        model = type(whole)(whole.config)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    load_into(model, source, group=dist.group.WORLD)
    shards = list(model.parameters())
    before = [shard.to_local().data_ptr() for shard in shards]
    with torch.no_grad():
        assert torch.equal(model(TOKENS).logits, whole(TOKENS).logits)
        for shard in shards:
            shard.to_local().fill_(torch.nan)
    report = load_into(model, source, group=dist.group.WORLD)  # the root is still gathered here
    assert before == [parameter.to_local().data_ptr() for parameter in model.parameters()]
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_weights({name: tensor.full_tensor() for name, tensor in model.state_dict().items()}, whole.state_dict())
    model(TOKENS, labels=TOKENS).loss.backward()
    assert all(isinstance(parameter.grad, DTensor) for parameter in model.parameters())
    return report


@pytest.mark.parametrize("mesh_shape", [(3,), (2, 2)], ids=["FSDP2", "HSDP"])
def test_fsdp_from_meta_and_again_in_place(mesh_shape, tmp_path):
    source = write_moe(tmp_path, tie_word_embeddings=True)
    with edited_tensors(source) as tensors:
        del tensors["lm_head.weight"]
    first, second, *_ = on_ranks(torch.Size(mesh_shape).numel(), fsdp_on_rank, source, mesh_shape)
    assert (DOWN in first.loaded, DOWN in second.elsewhere) == (True, True)


def load_tied_fsdp_on_rank(rank, source):
    from torch.distributed.fsdp import fully_shard
    from transformers import AutoConfig, Qwen3MoeForCausalLM

    with torch.device("meta"):
        model = Qwen3MoeForCausalLM(AutoConfig.from_pretrained(source))
    return load_into(fully_shard(model, mesh=init_device_mesh("cpu", (2,))), source, group=dist.group.WORLD)


def test_a_head_that_fsdp_has_tied_is_not_untied_behind_its_back(tmp_path):
    for error in outcomes(2, load_tied_fsdp_on_rank, write_moe(tmp_path, tie_word_embeddings=True)):
        assert "stores different values for them. Build the model with tie_word_embeddings=False" in str(error)


def stages_on_rank(rank, source, weights, dropped):
    own = [name for name in weights if ("layers.1." in name) == bool(rank) and name != dropped]
    return load_into({name: torch.empty_like(weights[name]) for name in own}, source, group=dist.group.WORLD)


def test_strict_counts_across_ranks_whose_names_differ(moe):
    weights = read_all(open_checkpoint(moe))
    first, second = on_ranks(2, stages_on_rank, moe, weights, None)
    assert (first.loaded, first.elsewhere) == (second.elsewhere, second.loaded)
    for error in outcomes(2, stages_on_rank, moe, weights, DOWN):
        assert isinstance(error, CheckpointError)
        assert f"have no place: {DOWN}." in str(error)


def through(reader, shapes, dtype=torch.float32):
    state = {name: torch.full(shape, torch.nan, dtype=dtype) for name, shape in shapes.items()}
    dcp.load(state, storage_reader=reader, no_dist=True)
    return state


def add_index(folder):
    with edited_tensors(folder) as tensors:
        index = {"weight_map": dict.fromkeys(tensors, "model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


@pytest.mark.parametrize("name", REFERENCES)
def test_the_reader_reads_every_format(name):
    expected = read_all(open_checkpoint(REFERENCES[name]), dtype=torch.float32)
    state = {key: torch.full_like(tensor, torch.nan) for key, tensor in expected.items()}
    dcp.load(state, storage_reader=StorageReader(REFERENCES[name]), no_dist=True)
    assert_same_weights(state, expected)


@pytest.mark.parametrize("has_config", [True, False])
def test_the_reader_matches_torchs_on_block_fp8(has_config, tmp_path):
    tensors = {"x.weight": torch.randn(150, 100).to(torch.float8_e4m3fn), "x.weight_scale_inv": torch.rand(3, 2)}
    config = {"quant_method": "fp8", "weight_block_size": [64, 64]}
    add_index(write(tmp_path, tensors | {"norm": torch.rand(4)}, quantization_config=config))
    shapes = {"x.weight": (150, 100), "x.weight_scale_inv": (3, 2), "norm": (4,)}
    if has_config:
        with pytest.raises(CheckpointError, match=r"block_size is 128, but the config gives x\.weight blocks of 64"):
            StorageReader(tmp_path, block_size=128)
    else:
        (tmp_path / "config.json").unlink()
    options = {"path": str(tmp_path), "thread_count": 2, "target_dtype": torch.float32, "block_size": 64}
    expected = through(dcp.QuantizedHuggingFaceStorageReader(**options), shapes)
    assert_same_weights(through(StorageReader(**options), shapes), expected)
    rounded = through(StorageReader(**options | {"target_dtype": torch.bfloat16}), shapes)
    assert_same_weights(rounded, expected | {"x.weight": expected["x.weight"].bfloat16().float()})


def test_the_reader_answers_to_torchs_names_for_gpt_oss_blocks(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder = add_index(copy_of(COMMITTED / "mxfp4-gptoss", tmp_path))
    options = {"path": str(folder), "target_dtype": torch.bfloat16, "thread_count": 4}
    entries = dcp.QuantizedHuggingFaceStorageReader(**options).read_metadata().state_dict_metadata
    shapes = {name: entry.size for name, entry in entries.items() if not name.endswith("_scales")}
    loaded, stored = through(StorageReader(**options), shapes, torch.bfloat16), load_file(folder / "model.safetensors")
    assert f"{EXPERTS}.gate_up_proj_blocks" in loaded
    for name, tensor in loaded.items():
        scales = stored.get(name.replace("_blocks", "_scales")) if name.endswith("_blocks") else None
        assert torch.equal(
            tensor, stored[name] if scales is None else convert_moe_packed_tensors(stored[name], scales).mT
        )
