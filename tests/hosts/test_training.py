"""Training on two hosts, with folders that they share and folders that each has on its own disk."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

from shardload import CheckpointError, Layout, LayoutError
from tests.support.clusters import Cluster, several_hosts
from tests.support.gpu_models import assert_only_own_context, load_on_gpu
from tests.support.models import error_of, tiny_model
from tests.support.ranks import caught, on_ranks
from tests.support.trainers import TEXTS, trained, trained_alone
from tests.support.trl_trainers import ROWS, trainer_of
from tests.support.tuning import adam, assert_close, by_transformers, load


def train_and_resume(rank, root, disk):
    """The second run resumes from a copy on each host's own disk."""
    os.environ["MASTER_ADDR"] = "192.0.2.1"
    layout = Layout(tp=2, ep=4)
    trained(load_on_gpu(root / "start", layout), root / "first", 2, use_cpu=False)
    if rank % 2 == 0:
        shutil.copytree(root / "first/checkpoint-2", disk / "copy")
    found = trained(load_on_gpu(root / "start", layout), root / "second", 2, disk / "copy", use_cpu=False)
    assert_only_own_context(rank % 2)
    return found


def test_a_trainer_on_the_gpus_of_two_hosts_saves_and_resumes():
    with several_hosts(2) as hosts:
        root = hosts.shared
        tiny_model("qwen3_moe", use_cache=False).save_pretrained(root / "start")
        ((logged, logits),) = on_ranks(1, trained_alone, trained, root)
        cluster = Cluster([0, 0, 1, 1], hosts, gpus=2, backend="nccl", sets_device=False)
        for own_logged, own_logits in cluster.run(train_and_resume, root, hosts.disk):
            assert error_of(own_logged, logged) <= 1e-3
            assert error_of(own_logits, logits) <= 1e-3
        found, expected = (load_file(root / run / "final/model.safetensors") for run in ("second", "alone"))
        assert_close(found, expected, tolerance=2e-3)


def prepared(model, **settings):
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration

    accelerator = Accelerator(cpu=True, project_config=ProjectConfiguration(**settings))
    accelerator.prepare(model, adam(model))
    return accelerator


def save_on_own_disks(rank, start, disk):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class SaveAtOnce(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = True

    os.environ.update(MASTER_ADDR="192.0.2.1", OMP_NUM_THREADS="1")
    by_ep, by_tp = load(start, Layout(ep=2)), load(start, Layout(tp=2))
    oldest = disk / "project/checkpoints/checkpoint_7"
    oldest.mkdir(parents=True)
    (oldest / f"part{rank}").touch()
    rotating = {"project_dir": disk / "project", "automatic_checkpoint_naming": True, "total_limit": 1}
    saves = {
        "ep": caught(trained, by_ep, disk / "run", 2),
        "tp": caught(trained, by_tp, disk / "run", 1),
        "each node": caught(trained, by_ep, disk / "run", 2, save_on_each_node=True),
        "the end on each node": caught(trained, by_ep, disk / "run", 2, save_on_each_node=True, save_strategy="no"),
        "LoRA": caught(trained, load(start, Layout(ep=2)), disk / "run", 2, lora=True),
        "save_state": caught(prepared(by_ep).save_state, disk / "run"),
        "rotating states": caught(prepared(by_tp, **rotating).save_state),
        "DCP": caught(by_tp.save_pretrained, disk / "run", distributed_checkpoint=True),
    }
    assert not os.listdir(disk / "run")
    assert oldest.is_dir()
    resumes = {
        "Trainer": caught(trained, by_ep, disk / "run", 2, oldest, save_strategy="no"),
        "load_state": caught(prepared(by_ep).load_state, oldest),
        "the newest state": caught(prepared(by_ep, **rotating).load_state),
    }
    arguments = TrainingArguments(disk / "run", max_steps=1, save_strategy="no", use_cpu=True, report_to=[])
    saves["callback"] = caught(Trainer(by_ep, arguments, train_dataset=TEXTS, callbacks=[SaveAtOnce]).train)

    # What needs no shared folder still works.
    trained(load(start, Layout(ep=2)), disk / "weights", 2, save_only_model=True)
    trained(load(start, Layout(ep=2)), disk / "lora", 2, lora=True, save_strategy="no", save_on_each_node=True)
    for layout in (Layout(tp=2), Layout(pp=2)):
        load(start, layout).save_pretrained(disk / f"tp{layout.tp}")
    return saves, resumes


def test_a_state_that_could_not_be_resumed_is_refused_and_whole_weights_are_saved():
    with several_hosts(2) as hosts:
        model, first, second = tiny_model("qwen3_moe", use_cache=False), hosts.disk_of(0), hosts.disk_of(1)
        model.save_pretrained(hosts.shared / "start")
        for saves, resumes in Cluster([0, 1], hosts).run(save_on_own_disks, hosts.shared / "start", hosts.disk):
            for case, refusal in saves.items():
                assert isinstance(refusal, LayoutError), (case, refusal)
                assert f"Rank 1, on host1, cannot see what rank 0 writes in {hosts.disk}" in str(refusal)
            for case, refusal in resumes.items():
                assert isinstance(refusal, CheckpointError), (case, refusal)
                assert "Rank 0, on host0, lacks" in str(refusal)
        for folder in ("tp1", "tp2"):
            assert_close(by_transformers(first / folder).state_dict(), model.state_dict(), folder, 0)
        last, final = (by_transformers(first / "weights" / name).state_dict() for name in ("checkpoint-4", "final"))
        assert_close(last, final, tolerance=0)
        adapters = [load_file(disk / "lora/final/adapter_model.safetensors") for disk in (first, second)]
        assert_close(*adapters, tolerance=0)


def reference_scores(model, folder, rows):
    """The second trainer finds the cache that the first has left on host 0."""
    from datasets import Dataset

    Dataset.from_list(ROWS["DPO"]).save_to_disk(folder / "pairs")
    scores = []
    for _ in range(2):
        given = {"train_dataset": Dataset.load_from_disk(folder / "pairs")}
        settings = {"precompute_ref_log_probs": True, "save_strategy": "steps"}
        trainer = trainer_of("DPO", model, folder / "run", rows, given, **settings)
        scores.append(list(trainer.train_dataset["ref_chosen_logps"]))
    return torch.tensor(scores), trainer


def prepare_dpo(rank, start, disk):
    os.environ.update(MASTER_ADDR="192.0.2.1", OMP_NUM_THREADS="1")
    scores, trainer = reference_scores(load(start, Layout(ep=2)), disk, 2)
    return scores, caught(trainer.train)


def prepare_dpo_alone(rank, root):
    return reference_scores(by_transformers(root / "start"), root, 4)[0]


def test_trl_shares_its_precomputed_reference_and_refuses_the_same_folders():
    pytest.importorskip("trl")
    with several_hosts(2) as hosts:
        tiny_model("qwen3_moe", vocab_size=66).save_pretrained(hosts.shared / "start")
        (expected,) = on_ranks(1, prepare_dpo_alone, hosts.shared)
        for scores, refusal in Cluster([0, 1], hosts).run(prepare_dpo, hosts.shared / "start", hosts.disk):
            assert error_of(scores, expected) <= 1e-5
            assert isinstance(refusal, LayoutError)
            assert "cannot see what rank 0 writes" in str(refusal)
