"""peft on experts that are sharded or packed, against peft on transformers' own model."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from shardload import Layout, LayoutError, export_checkpoint, from_tensors, load_into, open_checkpoint
from shardload.ranks.dtensors import local_tensor
from tests.support.checking import assert_same_weights, read_all
from tests.support.making import COMMITTED
from tests.support.models import TOKENS, dense_model, error_of, tiny_model
from tests.support.ranks import caught, on_ranks
from tests.support.tuning import BATCHES, adam, assert_close, load, own_texts, step

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
LAYOUTS = [Layout(ep=2), Layout(tp=2, ep=2), Layout(tp=2), Layout(ep=2, expert_map=[[3, 0, 0], [1, 2, 3]]), None]


def adapted(model, **options):
    torch.manual_seed(0)
    settings = {"r": 3, "lora_alpha": 6, "target_modules": ["q_proj", "o_proj"], "target_parameters": STACKS}
    return get_peft_model(model, LoraConfig(**settings | options))


def expert_bytes(model):
    return sum(local_tensor(parameter).nbytes for name, parameter in model.named_parameters() if name.endswith("_proj"))


def tuned_on_rank(rank, source, root, packed, layouts):
    """None stands for FSDP2. Each rank has its own seed after the first step's adapter is loaded."""
    found = []
    for number, layout in enumerate(layouts):
        torch.manual_seed(rank)
        model = PeftModel.from_pretrained(load(source, layout, packed=packed), root / "start", is_trainable=True)
        if number % 2 == 0:
            model.gradient_checkpointing_enable()
            model.train()
        if not layout:
            for module in (*model.base_model.model.model.layers, model):
                fully_shard(module)
        optimizer = adam(model)
        figures = [
            step(model, optimizer, own_texts(batch, rank, 2, layout.tp if layout else 1)) for batch in BATCHES[:3]
        ]
        model.save_pretrained(root / str(number), is_main_process=rank == 0)
        if layout is None and packed:
            assert "FSDP has sharded the packed experts" in str(caught(from_tensors, model, model.config))
        else:
            world = dist.group.WORLD
            export_checkpoint(
                from_tensors(model, model.config, group=world), root / f"merged{number}", "bf16", group=world
            )
        nbytes = expert_bytes(model)
        with torch.no_grad():
            found.append(
                (
                    torch.stack(figures),
                    nbytes,
                    (model.merge_and_unload() if layout else model)(TOKENS).logits,
                )
            )
    return found


@pytest.mark.parametrize(
    ("name", "packed"), [("moe", False), ("moe", True), ("mxfp4-gptoss", True), ("modelopt-llama4-nvfp4", True)]
)
def test_adapters_train_save_and_merge_as_on_the_decoded_model(name, packed, moe, tmp_path):
    source, layouts = (moe, LAYOUTS) if name == "moe" else (COMMITTED / name, [Layout(ep=2), Layout(etp=2)])
    model = adapted(dense_model(source, tmp_path / "dense"), target_modules=r".*(?<!vision_)model\.layers.*[qo]_proj")
    model.save_pretrained(tmp_path / "start")
    optimizer = adam(model)
    expected = torch.stack([step(model, optimizer, batch) for batch in BATCHES[:3]])
    adapter, logits = get_peft_model_state_dict(model), model(TOKENS).logits.detach()
    merged, nbytes = model.merge_and_unload().state_dict(), expert_bytes(load(source, packed=packed))
    results = zip(layouts, *on_ranks(2, tuned_on_rank, source, tmp_path, packed, layouts), strict=True)
    for number, (layout, first, second) in enumerate(results):
        assert error_of((first[0] + second[0]) / 2, expected) <= 1e-4, layout
        assert error_of(second[2], logits) <= 1e-3, layout
        assert_close(load_file(tmp_path / f"{number}/adapter_model.safetensors"), adapter, layout, 2e-3)
        if layout or not packed:
            assert_close(load(tmp_path / f"merged{number}").state_dict(), merged, layout, 1e-2)
        if layout in (None, Layout(ep=2)):
            assert first[1] <= 0.51 * nbytes


def new_adapter_on_rank(rank, source):
    model = load(source, Layout(etp=2), packed=True)
    load_into(model, from_tensors(load(source), model.config), group=dist.group.WORLD)
    torch.manual_seed(rank)
    model = get_peft_model(model, LoraConfig(target_modules=["q_proj"], target_parameters=STACKS))
    step(model, adam(model), own_texts(BATCHES[0], rank, 2, 1))
    wrapped = (
        fully_shard(load(source, Layout(ep=2), packed=True)),
        torch.nn.parallel.DistributedDataParallel(
            adapted(load(source, Layout(ep=2), packed=True), target_parameters=[])
        ),
    )
    return get_peft_model_state_dict(model), [str(caught(wrapper, TOKENS)) for wrapper in wrapped]


def test_ranks_with_their_own_seeds_train_one_adapter_and_no_wrapper_mixes_their_experts(moe):
    (first, _), (second, refusals) = on_ranks(2, new_adapter_on_rank, moe)
    assert_same_weights(first, second)
    assert all("FSDP or DDP has taken them for the same" in refusal for refusal in refusals)


def mixed_on_rank(rank, source):
    losses = []
    for layout in (None, Layout(ep=2)):
        model = adapted(load(source, layout, packed=True))
        if not layout:
            for module in (*model.base_model.model.model.layers, model):
                fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        optimizer = adam(model)
        with torch.autocast("cpu", enabled=layout is not None, cache_enabled=False):
            losses += [step(model, optimizer, own_texts(batch, rank, 2, 1)[:1, :2])[0].float() for batch in BATCHES[:2]]
    return torch.stack(losses).view(2, 2)


def test_mixed_precision_by_fsdp_or_by_autocast_leaves_the_packed_bytes_alone(moe):
    by_fsdp, by_autocast = on_ranks(2, mixed_on_rank, moe)[0]
    texts = BATCHES[0, :1, :2]
    assert error_of(by_fsdp, by_autocast) <= 0.05
    assert error_of(by_fsdp[0], load(moe)(texts, labels=texts).loss.detach()) <= 0.02


def test_no_decoded_matrix_is_kept_for_the_backward_pass(moe):
    model, kept = adapted(load(moe, packed=True)), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: kept.append(sorted(saved.shape)) or saved, lambda saved: saved
    ):
        loss = model(TOKENS, labels=TOKENS).loss
    loss.backward()
    assert kept
    assert [shape for shape in kept if shape[-2:] in ([128, 192], [96, 128])] == []
    assert all(parameter.grad.any() for name, parameter in model.named_parameters() if "experts.lora_B" in name)


def test_a_packed_model_exports_like_its_source_with_or_without_an_adapter(moe, tmp_path):
    model = load(moe, packed=True).requires_grad_(True)
    export_checkpoint(from_tensors(model, model.config), tmp_path / "same", moe)
    assert_same_weights(read_all(open_checkpoint(tmp_path / "same")), read_all(open_checkpoint(moe)))
    model, dense = (adapted(base, init_lora_weights=False) for base in (model, dense_model(moe, tmp_path / "dense")))
    before = model(TOKENS).logits.detach()
    model.merge_adapter()
    with pytest.raises(LayoutError, match="unmerge_adapter"):
        load_into(model, moe)
    model.unmerge_adapter()
    assert error_of(copy.deepcopy(model)(TOKENS).logits.detach(), before) <= 1e-5
    for name, merged in (("ours", model.merge_and_unload()), ("theirs", dense.merge_and_unload())):
        export_checkpoint(from_tensors(merged, merged.config), tmp_path / name, "bf16")
    assert_close(load(tmp_path / "ours").state_dict(), load(tmp_path / "theirs").state_dict(), tolerance=1e-2)


def test_load_into_fills_the_base_weights_of_a_peft_model_and_leaves_its_adapter(tmp_path):
    model = adapted(tiny_model("qwen3_moe"), init_lora_weights=False, modules_to_save=["norm"])
    expected, adapter = model(TOKENS).logits.detach(), copy.deepcopy(get_peft_model_state_dict(model))
    tiny_model("qwen3_moe").save_pretrained(tmp_path)
    for parameter in model.parameters():
        if not parameter.requires_grad:
            parameter.data.zero_()
    report = load_into(model, tmp_path)
    assert set(report.loaded) == open_checkpoint(tmp_path).weights.keys()
    assert torch.equal(model(TOKENS).logits, expected)
    assert_same_weights(get_peft_model_state_dict(model), adapter)


@pytest.mark.parametrize("has_adapter", [False, True])
def test_load_into_quantizes_a_dense_source_for_packed_experts(has_adapter, moe, tmp_path):
    dense = dense_model(moe, tmp_path / "dense").bfloat16()
    for parameter in dense.parameters():
        parameter.data *= 1 + torch.rand_like(parameter)
    dense.save_pretrained(tmp_path / "tuned")
    model = load(moe, packed=True)
    model = adapted(model) if has_adapter else model
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    load_into(model, tmp_path / "tuned")
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses
    with warnings.catch_warnings(action="ignore"):
        export_checkpoint(tmp_path / "tuned", tmp_path / "int3", moe)
    expected = load(tmp_path / "int3").model.layers[0].mlp.experts
    experts = (model.get_base_model() if has_adapter else model).model.layers[0].mlp.experts
    inputs = torch.randn(8, 128), torch.arange(16).view(8, 2) % 4, torch.ones(8, 2)
    assert error_of(experts(*inputs).detach(), expected(*inputs).detach()) <= 1e-5
