"""A short run of transformers' Trainer, which the tests repeat on several ranks."""

import torch

from tests.support.tuning import BATCHES, by_transformers

TEXTS = [{"input_ids": tokens, "labels": tokens} for tokens in torch.cat([BATCHES, BATCHES.flip(2)]).flatten(0, 1)]


def trained(model, folder, batches, resume=None, lora=False, use_cpu=True, **settings):
    """Return the losses, the gradients' norms, and what the evaluation saw."""
    from transformers import Trainer, TrainingArguments

    if lora:
        from peft import LoraConfig, get_peft_model

        torch.manual_seed(0)
        config = LoraConfig(r=2, target_modules=["q_proj", "o_proj"], target_parameters=["experts.down_proj"])
        model = get_peft_model(model, config)
    sizes = {"per_device_train_batch_size": 4 // batches, "gradient_accumulation_steps": 2, "max_steps": 4}
    rates = {"learning_rate": 1e-2, "adam_epsilon": 1e-3, "max_grad_norm": 0.5}
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": use_cpu, "dataloader_pin_memory": False}
    arguments = TrainingArguments(folder, save_steps=2, logging_steps=1, **sizes | rates | quiet | settings)
    trainer = Trainer(model, arguments, train_dataset=TEXTS)
    trainer.train(resume and str(resume))
    trainer.save_model(str(folder / "final"))
    logged = [[record["loss"], record["grad_norm"]] for record in trainer.state.log_history if "loss" in record]
    return torch.tensor(logged), torch.tensor(trainer.predict(TEXTS[:11]).predictions)


def trained_alone(rank, function, root, *args):
    """accelerate keeps global state, so this too has a process of its own."""
    return function(by_transformers(root / "start"), root / "alone", 1, None, *args)
