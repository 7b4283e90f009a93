"""The settings of a run. Each field is a flag of `camels train`, and is stored with the results."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from camels_train import methods
from camels_train.errors import UserError


def _setting(
    default: Any,
    help: str,
    *,
    choices: Sequence[str] = (),
    at_least: float | None = None,
    above: float | None = None,
    below: float | None = None,
) -> Any:
    limits = {"at_least": at_least, "above": above, "below": below}
    return dataclasses.field(default=default, metadata={"help": help, "choices": choices, **limits})


# The defaults suit MNIST. The bundled digits are forty times fewer, and need more and larger steps.
DIGITS_DEFAULTS: dict[str, Any] = {"epochs": 20, "lr": 1e-3}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Config:
    scenario: str = _setting(
        "permuted", "How tasks are made from the data.", choices=("permuted", "rotated", "split")
    )
    protocol: str = _setting(
        "class",
        "For split tasks. class: one head over all classes. domain: one head that all tasks "
        "share. task: logits masked to the task's classes.",
        choices=("class", "domain", "task"),
    )
    data: str = _setting("digits", "digits, mnist, fashion-mnist, cifar10 or cifar100.")
    data_dir: str = _setting("data", "Where data sets are kept, and downloaded to if missing.")
    method: str = _setting("camels", "The continual-learning method.", choices=methods.names())
    tasks: int = _setting(5, "The number of tasks.", at_least=1)
    epochs: int = _setting(2, "Passes over each task.", at_least=1)
    buffer: int = _setting(600, "The most samples that the memory holds.", at_least=0)
    seed: int = _setting(0, "Seeds the tasks, weights and batches.", at_least=0, below=2**63)
    rotation_step: float = _setting(20.0, "Degrees between rotated tasks.")
    validation: float = _setting(
        0.0,
        "Hold out this share of the training data, and score on it instead of the test data.",
        at_least=0,
        below=1,
    )

    batch_size: int = _setting(128, "Current samples per step.", at_least=1)
    replay_batch: int = _setting(48, "Replayed samples per step.", at_least=1)
    hidden_dim: int = _setting(256, "The width of the encoder's hidden layer.", at_least=1)
    latent_dim: int = _setting(64, "The width of the embeddings.", at_least=1)
    logit_scale: float = _setting(10.0, "Multiplies the head's logits.", above=0)
    lambda_man: float = _setting(100.0, "The manifold term's weight.", at_least=0)
    lambda_orth: float = _setting(0.1, "The orthogonality term's weight.", at_least=0)
    reduction: str = _setting(
        "batch",
        "Divide the manifold term by the squared replay batch, or by its same-task pairs.",
        choices=("batch", "pairs"),
    )
    backend: str = _setting(
        "auto", "What computes the CAMELS terms.", choices=("auto", "native", "reference")
    )
    device: str = _setting("cpu", "cpu, cuda or cuda:N. The memory stays on it.")
    precision: str = _setting(
        "float32",
        "A 16-bit type trains in mixed precision.",
        choices=("float32", "bfloat16", "float16"),
    )

    optimizer: str = _setting("adam", "The optimiser.", choices=("adam", "sgd"))
    lr: float = _setting(1.25e-4, "The learning rate.", above=0)
    lr_schedule: str = _setting(
        "constant", "cosine decays the rate to 0 within each task.", choices=("constant", "cosine")
    )
    momentum: float = _setting(0.0, "Momentum, for --optimizer sgd.", at_least=0, below=1)
    weight_decay: float = _setting(0.0, "The L2 penalty on the weights.", at_least=0)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            fault = _fault(getattr(self, field.name), **field.metadata)
            if fault:
                raise UserError(
                    f"{flag(field.name)} must be {fault}, got {getattr(self, field.name)}."
                )
        if self.momentum and self.optimizer != "sgd":
            raise UserError("--momentum is for --optimizer sgd.")


def _fault(
    value: Any,
    help: str,
    choices: Sequence[str],
    at_least: float | None,
    above: float | None,
    below: float | None,
) -> str | None:
    if choices and value not in choices:
        return f"one of {', '.join(choices)}"
    if isinstance(value, float) and not math.isfinite(value):
        return "a finite number"
    if at_least is not None and value < at_least:
        return f"at least {at_least}"
    if above is not None and value <= above:
        return f"above {above}"
    if below is not None and value >= below:
        return f"below {below}"
    return None
