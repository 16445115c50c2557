"""transformers' Trainer and accelerate, unchanged, on a sharded model."""

import pkgutil
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import FunctionType
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from shardload import Layout, LayoutError, ShardloadError
from shardload.versions import has_version
from tests.support.making import ROOT
from tests.support.models import error_of, tiny_model
from tests.support.ranks import caught, on_ranks
from tests.support.trainers import TEXTS, trained, trained_alone
from tests.support.tuning import adam, as_torchrun_would, assert_close, by_transformers, load

LIBRARIES = ("torch", "transformers", "accelerate", "peft", "trl", "huggingface_hub", "safetensors")
PACKAGE = ROOT / "shardload"
LAYOUTS = {2: [Layout(tp=2), Layout(ep=2), Layout(tp=2, ep=2)], 4: [Layout(tp=2, ep=2)]}


def trained_on_rank(rank, root, layouts, lora):
    as_torchrun_would(rank)
    found = []
    for number, layout in enumerate(layouts):
        batches, first = dist.get_world_size() // layout.tp, root / f"first{number}"
        trained(load(root / "start", layout), first, batches, lora=lora)
        found.append(trained(load(root / "start", layout), root / str(number), batches, first / "checkpoint-2", lora))
    return found


@pytest.mark.parametrize(("ranks", "lora"), [(2, False), (4, False), (2, True)])
@pytest.mark.slow
def test_the_trainer_saves_resumes_and_evaluates_as_in_one_process(ranks, lora, tmp_path):
    from safetensors.torch import load_file

    tiny_model("qwen3_moe", use_cache=False).save_pretrained(tmp_path / "start")
    ((logged, logits),) = on_ranks(1, trained_alone, trained, tmp_path, lora)
    name = f"final/{'adapter_' * lora}model.safetensors"
    layouts = LAYOUTS[ranks]
    if lora and not has_version("transformers", "5.17"):  # peft needs it under tp
        layouts = [Layout(ep=2)]
    for number, found in enumerate(on_ranks(ranks, trained_on_rank, tmp_path, layouts, lora)[-1]):
        assert error_of(found[0], logged) <= 1e-3, number
        assert error_of(found[1], logits) <= 1e-3, number
        assert_close(load_file(tmp_path / str(number) / name), load_file(tmp_path / "alone" / name), number, 2e-3)


def without_use_cpu(rank, root):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    as_torchrun_would(rank)
    found = [
        trained(load(root / "start", layout), root / str(layout.tp), 2 // layout.tp, use_cpu=False)
        for layout in LAYOUTS[2][:2]
    ]
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator()
    _, loader = accelerator.prepare(load(root / "start", Layout(ep=2)), DataLoader(range(8), 2))
    batches, is_main = [batch.tolist() for batch in loader], accelerator.is_main_process
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator()
    accelerator.prepare(DataLoader(range(8), 2))
    return found, batches, is_main, caught(accelerator.prepare, load(root / "start", Layout(ep=2)))


@pytest.mark.skipif(torch.cuda.is_available(), reason="accelerate finds the ranks of GPUs by itself")
def test_ranks_on_cpus_divide_the_batches_without_being_told_to(tmp_path):
    tiny_model("qwen3_moe", use_cache=False).save_pretrained(tmp_path / "start")
    ((logged, logits),) = on_ranks(1, trained_alone, trained, tmp_path)
    for rank, (found, batches, is_main, too_late) in enumerate(on_ranks(2, without_use_cpu, tmp_path)):
        for own_logged, own_logits in found:
            assert error_of(own_logged, logged) <= 1e-3
            assert error_of(own_logits, logits) <= 1e-3
        assert batches == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]][rank]
        assert is_main == (rank == 0)
        assert isinstance(too_late, LayoutError)
        assert "cpu=True" in str(too_late)


def replaced_in_libraries():
    """Return the functions of this package that stand in for another library's, and the number of torch's hooks."""
    owners = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in LIBRARIES and module is not None:
            owners[name] = vars(module)
            for member in list(vars(module).values()):
                if issubclass(type(member), type) and vars(member).get("__module__") == name:
                    owners[f"{name}:{member.__name__}"] = vars(member)
    replaced = set()
    for owner, members in owners.items():
        for name, member in members.items():
            function = member.__func__ if type(member) in (classmethod, staticmethod) else member
            if type(function) is FunctionType and PACKAGE in Path(function.__code__.co_filename).parents:
                replaced.add(f"{owner.rpartition(':')[2]}.{name}")
    return replaced, len(torch.nn.modules.module._global_module_registration_hooks)


def import_every_module():
    """Only a module that needs a library which is not installed here, such as an engine, is left out."""
    for module in pkgutil.walk_packages([str(PACKAGE)], "shardload."):
        if module.name == "shardload.__main__" or (module.name == "shardload.trl" and not find_spec("trl")):
            continue
        try:
            import_module(module.name)
        except ModuleNotFoundError as error:
            if error.name.partition(".")[0] not in ("vllm", "sglang", "triton", "compressed_tensors"):
                raise


def replaced_methods(rank, folder):
    """Return what is replaced after importing every module, and after a sharded load and a Trainer."""
    import accelerate
    import transformers

    as_torchrun_would(rank)
    import_every_module()
    found = [replaced_in_libraries()]
    models = [load(folder, Layout(tp=2)) for _ in range(2)]
    arguments = transformers.TrainingArguments(folder / "run", use_cpu=True, report_to=[])
    trainers = [transformers.Trainer(model, arguments) for model in (models[0], by_transformers(folder))]
    found.append(replaced_in_libraries())
    assert type(trainers[1]) is transformers.Trainer
    assert type(trainers[1].accelerator) is accelerate.Accelerator
    with mock.patch.object(accelerate.Accelerator, "parallelism_config", accelerate.ParallelismConfig(tp_size=2)):
        assert "Leave out `parallelism_config`" in str(caught(trainers[1].accelerator.prepare, models[1]))
    del transformers.Trainer._load_optimizer_and_scheduler
    return found, caught(transformers.Trainer, models[1], arguments), transformers.__version__


def test_three_methods_are_replaced_and_a_missing_one_is_an_error(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    (imported, loaded), error, version = on_ranks(2, replaced_methods, tmp_path)[1]
    assert imported == (set(), 0)
    assert loaded == ({"Trainer.__init__", "Accelerator.prepare", "Accelerator.prepare_model"}, 1)
    assert isinstance(error, ShardloadError)
    assert f"transformers {version} has no Trainer._load_optimizer_and_scheduler" in str(error)


def accelerated(model, folder, batches, resume):
    from accelerate import Accelerator

    accelerator, optimizer = Accelerator(cpu=True, gradient_accumulation_steps=2), adam(model)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda count: 1 / (1 + count / batches))
    model, optimizer, loader, schedule = accelerator.prepare(
        model, optimizer, DataLoader(TEXTS, 4 // batches), schedule
    )
    if resume:
        accelerator.load_state(resume)
    for number, batch in list(enumerate(loader))[4 if resume else 0 :]:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        if number == 3:
            accelerator.save_state(folder / "state")
    options = {"is_main_process": accelerator.is_main_process, "state_dict": accelerator.get_state_dict(model)}
    accelerator.unwrap_model(model).save_pretrained(folder / "final", **options)
    return True


def accelerated_on_rank(rank, root, layouts):
    as_torchrun_would(rank)
    for number, layout in enumerate(layouts):
        accelerated(load(root / "start", layout), root / f"first{number}", 2 // layout.tp, None)
        accelerated(load(root / "start", layout), root / str(number), 2 // layout.tp, root / f"first{number}/state")
    return True


def test_so_does_accelerate(tmp_path):
    tiny_model("qwen3_moe").save_pretrained(tmp_path / "start")
    on_ranks(1, trained_alone, accelerated, tmp_path)
    on_ranks(2, accelerated_on_rank, tmp_path, LAYOUTS[2])
    expected = by_transformers(tmp_path / "alone/final").state_dict()
    for number, layout in enumerate(LAYOUTS[2]):
        assert_close(by_transformers(tmp_path / f"{number}/final").state_dict(), expected, layout, 1e-3)
