"""One step of each trainer under an anchor. As a script, it takes them on two ranks."""

import os
import sys
from pathlib import Path

import torch

from camels_ext.rehearsal import Rehearsal
from support.hugging_face import (
    batch,
    disturb,
    language_model,
    sentence_model,
    texts,
    tokenizer,
    weights_of,
)

KINDS = "Trainer", "SFTTrainer", "SentenceTransformerTrainer"
ROWS = texts(3, 20, 4, 15, 2, 9, 18, 5, seed=1)
ONE_STEP = {
    "max_steps": 1,
    "optim": "sgd",
    "learning_rate": 1.0,
    "max_grad_norm": 0,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "use_cpu": True,
    "bf16": False,
    "report_to": [],
}


def model_for(kind, folder):
    from peft import LoraConfig, get_peft_model

    if kind == "SentenceTransformerTrainer":
        model = sentence_model(folder / "model", dropout=0.0)
        model.add_adapter(LoraConfig(r=2))
        return model
    model = language_model("Llama", dropout=0.0)
    return model if kind == "SFTTrainer" else get_peft_model(model, LoraConfig(r=2))


def trainer_for(kind, model, folder, rehearsal=None, **arguments):
    """The stock trainer, if there is no rehearsal."""
    import datasets
    import sentence_transformers as st
    import transformers
    import trl
    from peft import LoraConfig

    from camels_ext.integrations.transformers import RehearsalMixin

    arguments = ONE_STEP | {"output_dir": str(folder)} | arguments
    if kind == "Trainer":
        base, args = transformers.Trainer, transformers.TrainingArguments
        arguments["remove_unused_columns"] = False
        given = {"train_dataset": ROWS, "data_collator": batch}
    elif kind == "SFTTrainer":
        base, args = trl.SFTTrainer, trl.SFTConfig
        given = {"train_dataset": datasets.Dataset.from_dict({"text": ROWS})}
        given |= {"processing_class": tokenizer(), "peft_config": LoraConfig(r=2)}
    else:
        base, args = st.SentenceTransformerTrainer, st.SentenceTransformerTrainingArguments
        columns = {"first": ROWS, "second": ROWS[::-1], "score": [0.1] * len(ROWS)}
        given = {"train_dataset": datasets.Dataset.from_dict(columns)}
        given["loss"] = st.sentence_transformer.losses.CosineSimilarityLoss(model)
    if rehearsal is not None:
        base, given["rehearsal"] = type("Ours", (RehearsalMixin, base), {}), rehearsal
    return base(model, args=args(**arguments), **given)


def update(kind, folder, weight, size, **arguments):
    """The change of the weights on all rows in batches of ``size``, and the step's log."""
    model, rehearsal, stored = model_for(kind, folder), None, texts(4, 7, 5)
    if weight is not None:
        rehearsal = Rehearsal(model, None, 4, lambda_anchor=weight)
        rehearsal.end_task([stored if hasattr(model, "encode") else batch(stored)])
    steps = len(ROWS) // size // int(os.environ.get("WORLD_SIZE", "1"))
    arguments |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": steps}
    trainer = trainer_for(kind, model, folder, rehearsal, **arguments)
    disturb(trainer.model, 0.1)
    before = weights_of(trainer.model)
    trainer.train()
    return weights_of(trainer.model) - before, trainer.state.log_history[0]


if __name__ == "__main__":
    out, found = Path(sys.argv[1]), {}
    for kind in KINDS:
        is_reentrant = kind == "Trainer"  # which DDP cannot do while it looks for unused weights
        found[kind] = update(
            kind,
            out / kind,
            weight=1.0,
            size=2,
            gradient_checkpointing=True,
            gradient_checkpointing_kwargs={"use_reentrant": is_reentrant},
            ddp_find_unused_parameters=not is_reentrant,
            ddp_backend="gloo",
        )
    torch.save(found, out / f"{os.environ['RANK']}.pt")
    torch.distributed.destroy_process_group()
