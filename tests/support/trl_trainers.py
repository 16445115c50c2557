"""TRL's trainers, with a few rows of data for each."""

from tests.support.tuning import BATCHES

TEXTS = [" ".join(f"w{token}" for token in row.clamp(min=2).tolist()) for row in BATCHES.flatten(0, 1)]
PAIRS = [
    {"prompt": a[:11].strip(), "chosen": f" {a}", "rejected": f" {b}"} for a, b in zip(TEXTS, TEXTS[::-1], strict=True)
]
ROWS = {
    "SFT": [{"text": text} for text in TEXTS],
    "DPO": PAIRS,
    "KTO": [
        {"prompt": pair["prompt"], "completion": pair["chosen"], "label": at % 2 == 0} for at, pair in enumerate(PAIRS)
    ],
    "GRPO": [{"prompt": pair["prompt"]} for pair in PAIRS],
    "RLOO": [{"prompt": pair["prompt"]} for pair in PAIRS],
}


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(64)}, unk_token="w2"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="<end>", extra_special_tokens=[])


def trainer_of(kind, model, folder, rows, given=None, trainers=None, **settings):
    """`trainers` is the module that has the trainer's class. By default it is TRL."""
    import trl
    from datasets import Dataset

    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "bf16": False, "dataloader_pin_memory": False}
    usual = {"max_steps": 2, "logging_steps": 1, "save_strategy": "no", "learning_rate": 1e-2, "adam_epsilon": 1e-3}
    # The load-balancing loss is a mean over one rank's batch, so it depends on how the batch is divided.
    usual |= {"per_device_train_batch_size": rows, "router_aux_loss_coef": 0.0}
    arguments = getattr(trl, f"{kind}Config")(str(folder), **quiet | usual | settings)
    options = {"train_dataset": Dataset.from_list(ROWS[kind]), "processing_class": tokenizer()}
    return getattr(trainers or trl, f"{kind}Trainer")(model=model, args=arguments, **options | (given or {}))
