"""Training on GPUs, against transformers and peft in one process on the CPU."""

import os

import pytest
import torch
import torch.distributed as dist
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard
from torch.nn import DataParallel

from shardload import Layout, LayoutError, load_into
from tests.support.clusters import with_gpus
from tests.support.gpu_models import adapted, assert_only_own_context, load_on_gpu, on_host
from tests.support.making import COMMITTED
from tests.support.models import dense_model, error_of, tiny_model
from tests.support.ranks import caught, on_ranks
from tests.support.trainers import trained, trained_alone
from tests.support.tuning import BATCHES, adam, assert_close, by_transformers, gradients, own_texts, step

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
REPEATING = Layout(ep=2, expert_map=[[3, 0, 0], [1, 2, 3]])


def two_steps(model, rank=0, ranks=1, tp=1):
    optimizer = adam(model)
    texts = [own_texts(batch, rank, ranks, tp).to(model.device) for batch in BATCHES[:2]]
    return torch.stack([step(model, optimizer, batch) for batch in texts]).cpu()


def sharded_by_fsdp(model):
    for module in (*model.get_decoder().layers, model):
        fully_shard(module)
    return model


def train_all_weights(rank, root, layouts):
    from transformers import AutoConfig, AutoModelForCausalLM

    figures = []
    for number, layout in enumerate(layouts):
        model = load_on_gpu(root / "start", layout)
        if layout is None:
            sharded_by_fsdp(model)
        figures.append(two_steps(model.train(), rank, 2, layout.tp if layout else 1))
        model.save_pretrained(root / str(number))
    with torch.device("meta"):
        model = sharded_by_fsdp(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(root / "start")))
    load_into(model, root / "start", group=dist.group.WORLD)
    figures.append(two_steps(model, rank, 2))
    assert_only_own_context(rank)
    return figures


def test_all_weights_train_under_a_layout_or_fsdp(tmp_path):
    model, layouts = tiny_model("qwen3_moe"), [Layout(tp=2), Layout(ep=2), Layout(tp=2, ep=2), REPEATING, None]
    model.save_pretrained(tmp_path / "start")
    expected = two_steps(model.train())
    results = with_gpus(2, backend="nccl").run(train_all_weights, tmp_path, layouts)
    for number, (first, second) in enumerate(zip(*results, strict=True)):
        assert error_of((first + second) / 2, expected) <= 1e-3, number
    for number, layout in enumerate(layouts):
        assert_close(by_transformers(tmp_path / str(number)).state_dict(), model.state_dict(), layout, 2e-3)


def with_adapter(model, folder):
    """By default peft would read it onto GPU 0."""
    return PeftModel.from_pretrained(model, folder, is_trainable=True, torch_device="cpu")


def train_adapters(rank, source, root, cases):
    figures = []
    for number, (layout, packed) in enumerate(cases):
        model = with_adapter(load_on_gpu(source, layout, packed=packed), root / "start")
        if layout is None:
            sharded_by_fsdp(model)
        figures.append(two_steps(model, rank, 2, layout.tp if layout else 1))
        model.save_pretrained(root / str(number), is_main_process=rank == 0)
    assert_only_own_context(rank)
    return figures


def test_lora_trains_on_packed_and_on_dense_experts(moe, tmp_path):
    model = adapted(dense_model(moe, tmp_path / "dense"), modules_to_save=["lm_head"])
    model.save_pretrained(tmp_path / "start")
    expected, adapter = two_steps(model), get_peft_model_state_dict(model)
    cases = [(Layout(ep=2), True), (Layout(tp=2), True), (None, True), (Layout(tp=2, ep=2), False)]
    results = with_gpus(2).run(train_adapters, moe, tmp_path, cases)
    for number, (case, first, second) in enumerate(zip(cases, *results, strict=True)):
        assert error_of((first + second) / 2, expected) <= 1e-3, case
        assert_close(load_file(tmp_path / f"{number}/adapter_model.safetensors"), adapter, case, 2e-3)


def train_and_resume(rank, root, layout, lora):
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    batches, checkpoint = 2 // layout.tp, root / "first/checkpoint-2"
    trained(load_on_gpu(root / "start", layout), root / "first", batches, lora=lora, use_cpu=False)
    found = trained(load_on_gpu(root / "start", layout), root / "second", batches, checkpoint, lora, use_cpu=False)
    assert_only_own_context(rank)
    return found


@pytest.mark.parametrize(("layout", "lora"), [(Layout(tp=2), False), (Layout(ep=2), True)], ids=["tp", "ep and LoRA"])
def test_the_trainer_saves_and_resumes(layout, lora, tmp_path):
    tiny_model("qwen3_moe", use_cache=False).save_pretrained(tmp_path / "start")
    ((logged, logits),) = on_ranks(1, trained_alone, trained, tmp_path, lora)
    for own_logged, own_logits in with_gpus(2, backend="nccl").run(train_and_resume, tmp_path, layout, lora):
        assert error_of(own_logged, logged) <= 1e-3
        assert error_of(own_logits, logits) <= 1e-3
    name = "final/adapter_model.safetensors" if lora else "final/model.safetensors"
    assert_close(load_file(tmp_path / "second" / name), load_file(tmp_path / "alone" / name), tolerance=2e-3)


ADAPTERS = {
    "experts": {"init_lora_weights": False},
    "attention and a head": {"init_lora_weights": False, "target_parameters": None, "modules_to_save": ["lm_head"]},
}


def logits_and_gradients(model, wrapper):
    """A first step is made, so that the second shows whether the copies follow the model."""
    texts, optimizer = BATCHES[0].to(model.device), adam(model)
    for _ in range(2):
        optimizer.step()
        optimizer.zero_grad()
        logits = wrapper(input_ids=texts, use_cache=False).logits
        logits.logsumexp(-1).mean().backward()
    return on_host(gradients(model) | {"logits": logits})


def train_by_data_parallel(rank, source, root, cases):
    found = []
    for adapter, packed in cases:
        model = load_on_gpu(source, packed=packed)
        if adapter is not None:
            model = with_adapter(model, root / adapter)
        found.append(logits_and_gradients(model, DataParallel(model)))
    merged = with_adapter(load_on_gpu(source, packed=True), root / "experts").merge_and_unload()
    return found, DataParallel(merged)(input_ids=BATCHES[0].cuda(), use_cache=False).logits.cpu()


@pytest.mark.parametrize("name", ["moe", "mxfp4-gptoss"])
def test_data_parallel_trains_as_one_device_does(name, moe, tmp_path):
    source, expected = moe if name == "moe" else COMMITTED / name, {}
    for adapter in (None, *ADAPTERS):
        model = dense_model(source, tmp_path / "dense")
        if adapter is not None:
            model = adapted(model, **ADAPTERS[adapter])
            model.save_pretrained(tmp_path / adapter)
        if adapter == "experts":
            merged_logits = model(BATCHES[0]).logits.detach()
        expected[adapter] = logits_and_gradients(model, model)
    cases = [("experts", True), ("attention and a head", True), (None, False), ("attention and a head", False)]
    ((found, merged),) = with_gpus(1, gpus=2, backend=None).run(train_by_data_parallel, source, tmp_path, cases)
    for (adapter, packed), own in zip(cases, found, strict=True):
        assert_close(own, expected[adapter], (adapter, packed), 2e-3)
    assert error_of(merged, merged_logits) <= 1e-4


def train_without_a_launcher(rank, source, root):
    packed, dense = (with_adapter(load_on_gpu(source, packed=packed), root / "start") for packed in (True, False))
    trained(packed, root / "packed", 2, use_cpu=False)
    return [caught(trained, dense, root / "dense", 2, use_cpu=False)]


def train_on_the_cpu(rank, root):
    return trained(with_adapter(by_transformers(root / "decoded"), root / "start"), root / "alone", 1)


def test_a_trainer_on_two_gpus_trains_packed_experts_and_refuses_what_peft_cannot_run(moe, tmp_path):
    model = dense_model(moe, tmp_path / "dense")
    model.save_pretrained(tmp_path / "decoded")
    adapted(model).save_pretrained(tmp_path / "start")
    on_ranks(1, train_on_the_cpu, tmp_path)
    ((refusal,),) = with_gpus(1, gpus=2, backend=None).run(train_without_a_launcher, moe, tmp_path)
    found, expected = (load_file(tmp_path / run / "final/adapter_model.safetensors") for run in ("packed", "alone"))
    assert all(factor.any() for factor in found.values())
    assert_close(found, expected, tolerance=5e-3)
    assert isinstance(refusal, LayoutError)
    assert "torchrun, or set CUDA_VISIBLE_DEVICES" in str(refusal)
