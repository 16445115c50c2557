"""A live model as a source: what is written does not depend on where its DTensors were cut."""

import pytest
import torch
import torch.distributed as dist

from shardload import (
    CheckpointError,
    Layout,
    LayoutError,
    export_checkpoint,
    from_tensors,
    load_into,
    load_shard,
    open_checkpoint,
)
from tests.support.checking import assert_same_weights, read_all, stored_tensors
from tests.support.making import DOWN
from tests.support.models import FAMILIES, TOKENS, tiny_model
from tests.support.ranks import on_ranks, outcomes


def train_and_export(rank, release, folder):
    from torch.distributed.fsdp import fully_shard
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(release)
    del config.quantization_config
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module)
    load_into(model, release, group=dist.group.WORLD)
    model(TOKENS + rank, labels=TOKENS).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()

    live = from_tensors(model.state_dict(), model.config, group=dist.group.WORLD)
    export_checkpoint(live, folder / "ranks", release, group=dist.group.WORLD)
    gathered = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
    if rank == 0:
        export_checkpoint(from_tensors(gathered, model.config), folder / "alone", release)
    return True


def test_block_fp8_is_trained_under_fsdp2_and_exported_like_the_original(tmp_path):
    sizes = {"hidden_size": 256, "head_dim": 64, "moe_intermediate_size": 192}
    tiny_model("qwen3_moe", **sizes).bfloat16().save_pretrained(tmp_path / "bf16")
    export_checkpoint(tmp_path / "bf16", release := tmp_path / "release", "fp8_block")
    on_ranks(3, train_and_export, release, tmp_path)
    ranks, original = stored_tensors(tmp_path / "ranks"), stored_tensors(release)
    assert_same_weights(ranks, stored_tensors(tmp_path / "alone"))
    assert {name: (tensor.shape, tensor.dtype) for name, tensor in ranks.items()} == {
        name: (tensor.shape, tensor.dtype) for name, tensor in original.items()
    }
    assert not torch.equal(ranks[DOWN].float(), original[DOWN].float())
    exported, released = (open_checkpoint(folder).config for folder in (tmp_path / "ranks", release))
    assert exported["quantization_config"] == released["quantization_config"]
    assert (tmp_path / "ranks" / "generation_config.json").exists()


def scatter_and_use(rank, state, config, folder):
    """Each tensor is cut its own way, and the layers are on different stages."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.placement_types import _StridedShard

    world, stages = init_device_mesh("cpu", (2, 2)), init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "tp"))
    own = {}
    for number, (name, tensor) in enumerate(state.items()):
        last = Shard(tensor.ndim - 1)
        choices = [[Shard(0), last], [Replicate(), last], [last, last], [_StridedShard(0, split_factor=2), Shard(0)]]
        if "layers.1." not in name:
            own[name] = distribute_tensor(tensor, world, choices[number % 4], src_data_rank=None)
        elif rank >= 2:
            own[name] = distribute_tensor(tensor, stages["tp"], [last], src_data_rank=None) if number % 2 else tensor
    live = from_tensors(own, config, group=dist.group.WORLD)
    export_checkpoint(live, folder, "w4a16", group=dist.group.WORLD, group_size=8, symmetric=False)
    with pytest.raises(CheckpointError, match="Pass `group`"):
        read_all(live)
    return load_shard(live, Layout(tp=2, ep=4), group=dist.group.WORLD, stack_experts=True, staging_bytes=3000).tensors


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_any_placements_and_stages_give_what_one_process_gives(family, tmp_path):
    model = tiny_model(family)
    shards = on_ranks(4, scatter_and_use, model.state_dict(), model.config, tmp_path / "ranks")
    model.save_pretrained(tmp_path / "saved")
    export_checkpoint(tmp_path / "saved", tmp_path / "alone", "w4a16", group_size=8, symmetric=False)
    assert_same_weights(stored_tensors(tmp_path / "ranks"), stored_tensors(tmp_path / "alone"))
    for rank, tensors in enumerate(shards):
        assert_same_weights(
            tensors, load_shard(tmp_path / "saved", Layout(tp=2, ep=4), rank=rank, stack_experts=True).tensors
        )


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "qwen3_5_moe_text"])
def test_a_state_dict_is_written_as_transformers_saves_it(family, tmp_path):
    model = tiny_model(family, tie_word_embeddings=True).bfloat16()
    model.save_pretrained(tmp_path / "theirs")
    strided = {
        name: tensor.mT.contiguous().mT if tensor.ndim == 3 else tensor for name, tensor in model.state_dict().items()
    }
    export_checkpoint(from_tensors(strided, model.config), tmp_path / "ours", "bf16")
    assert_same_weights(stored_tensors(tmp_path / "ours"), stored_tensors(tmp_path / "theirs"))


def test_packed_tensors_are_a_source_too(moe):
    checkpoint = open_checkpoint(moe)
    assert_same_weights(read_all(from_tensors(stored_tensors(moe), checkpoint.config)), read_all(checkpoint))
    with pytest.raises(LayoutError, match="x holds no plain values"):
        from_tensors({"x": torch.empty(2, device="meta")}, {})


def pass_slices(rank):
    return from_tensors({"x.weight": torch.full((100, 100), float(rank))}, {}, group=dist.group.WORLD)


def test_plain_slices_are_not_taken_for_replicas():
    assert all("x.weight differs between rank 0" in str(error) for error in outcomes(2, pass_slices))
