"""The settings of a run. Each field is a flag of `camels train`, and is stored with the results."""

import dataclasses
import itertools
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


NAMED_DATA = ("digits", "mnist", "fashion-mnist", "cifar10", "cifar100")
# The defaults suit MNIST. The bundled digits are forty times fewer, and need more and larger steps.
DIGITS_DEFAULTS: dict[str, Any] = {"epochs": 20, "lr": 1e-3}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Config:
    scenario: str = _setting(
        "permuted",
        "How tasks are made. Your own data is split by class, unless its tasks are given in it.",
        choices=("permuted", "rotated", "split", "given"),
    )
    protocol: str = _setting(
        "class",
        "For split tasks. class: one head over all classes. domain: one head that all tasks "
        "share. task: logits masked to the task's classes.",
        choices=("class", "domain", "task"),
    )
    data: str = _setting(
        "digits", f"{', '.join(NAMED_DATA)}; or your own image folder, .npz or .csv."
    )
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

    label_column: str = _setting("", "A CSV's label column, if not label, class, target or y.")
    task_column: str = _setting("", "A CSV's task column, if not task.")
    ignore_columns: str = _setting("", "A CSV's columns to leave out, separated by commas.")
    decimal: str = _setting("auto", "A CSV's decimal mark.", choices=("auto", "point", "comma"))
    image_size: int = _setting(32, "The side that images are resized to.", at_least=8, below=4097)
    image_cache: int = _setting(4096, "MiB of images to hold. More are read lazily.", at_least=0)

    batch_size: int = _setting(128, "Current samples per step.", at_least=1)
    replay_batch: int = _setting(48, "Replayed samples per step.", at_least=1)
    memory: str = _setting(
        "task-class",
        "What shares the memory evenly. forgetting gives more room to tasks that drift more.",
        choices=("task-class", "class", "reservoir", "forgetting"),
    )
    memory_fill: str = _setting(
        "task", "Store samples at each task's end, or at every step.", choices=("task", "step")
    )
    memory_select: str = _setting(
        "random",
        "At a task's end, store random samples, or those whose embeddings cover their class.",
        choices=("random", "coverage"),
    )
    memory_draw: str = _setting(
        "even",
        "Draw evenly over tasks and classes, from one task's bank, or uniformly.",
        choices=("even", "bank", "uniform"),
    )
    stream: bool = _setting(False, "Give no task boundaries: detect them from the data.")
    staging: int = _setting(2048, "Recent samples that --stream holds for a snapshot.", at_least=1)
    task_shares: str = _setting(
        "1", "The share of each task's training data to use, as a repeating list such as 1,0.3."
    )
    augment: str = _setting("none", "Augmentation of images.", choices=("none", "crop-flip"))

    model: str = _setting(
        "mlp",
        "The encoder. plain-mlp has two ReLU layers, and a head on unnormalised embeddings.",
        choices=("mlp", "plain-mlp", "dla", "resnet18"),
    )
    width: int = _setting(64, "The first stage's channels, for dla and resnet18.", at_least=1)
    classifier: str = _setting(
        "linear",
        "Predict with the head, or by the nearest mean embedding of the memory's classes.",
        choices=("linear", "prototype"),
    )
    hidden_dim: int = _setting(256, "The width of an MLP's hidden layer.", at_least=1)
    latent_dim: int = _setting(64, "The width of the embeddings.", at_least=1)
    logit_scale: float = _setting(10.0, "Multiplies the head's logits.", above=0)
    lambda_man: float = _setting(100.0, "The manifold term's weight.", at_least=0)
    lambda_orth: float = _setting(0.1, "The orthogonality term's weight.", at_least=0)
    lambda_anchor: float = _setting(0.0, "The anchor term's weight.", at_least=0)
    old_class_margin: float = _setting(
        0.0,
        "In training, lowers the logit of each earlier class that the task lacks, by this times "
        "log(its samples / those stored).",
        at_least=0,
    )
    reduction: str = _setting(
        "batch",
        "Divide the manifold term by the squared replay batch, or by its same-task pairs.",
        choices=("batch", "pairs"),
    )
    backend: str = _setting(
        "auto", "What computes the CAMELS terms.", choices=("auto", "native", "reference")
    )
    device: str = _setting("cpu", "cpu, cuda, cuda:N or mps. The memory stays on it.")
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

    # The method's own settings, which --set changes.
    options: dict[str, float] = dataclasses.field(default_factory=dict)

    @property
    def settings(self) -> dict[str, Any]:
        """Flags and options together, as `make_config` takes them."""
        return {field.name: getattr(self, field.name) for field in flag_fields()} | self.options

    @property
    def shares(self) -> list[float]:
        try:
            shares = [float(share) for share in self.task_shares.split(",")]
        except ValueError:
            shares = []
        if not shares or not all(0 < share <= 1 for share in shares):
            raise UserError(
                f"--task-shares must be numbers above 0 and at most 1, got {self.task_shares}."
            )
        return list(itertools.islice(itertools.cycle(shares), self.tasks))

    def __post_init__(self) -> None:
        for field in flag_fields():
            fault = _fault(getattr(self, field.name), **field.metadata)
            if fault:
                raise UserError(
                    f"{flag(field.name)} must be {fault}, got {getattr(self, field.name)}."
                )
        if self.momentum and self.optimizer != "sgd":
            raise UserError("--momentum is for --optimizer sgd.")
        if self.memory_select == "coverage" and self.memory_fill == "step":
            raise UserError(
                "--memory-select coverage compares a whole task: it needs --memory-fill task."
            )
        if self.stream and self.lr_schedule != "constant":
            raise UserError("--stream needs --lr-schedule constant: a decay gives the tasks away.")
        if self.stream and self.protocol == "task":
            raise UserError("--stream gives no task ids, so it needs --protocol class or domain.")


def flag_fields() -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(Config) if field.metadata]


def make_config(settings: dict[str, Any], for_data: dict[str, Any] | None = None) -> Config:
    """Fills in the data's and the method's defaults. A name that is no flag is an option."""
    flags = {field.name for field in flag_fields()}
    name = Config(method=settings.get("method", Config.method)).method
    defaults = methods.load(name).defaults
    for key in settings.keys() - flags - defaults.keys():
        own = ", ".join(sorted(defaults.keys() - flags)) or "none"
        raise UserError(f"{name} has no option {key!r}. Its options: {own}.")
    if for_data is None:
        for_data = DIGITS_DEFAULTS if settings.get("data", Config.data) == "digits" else {}
    # A stream cannot have the decay that a method prefers.
    for_stream = {"lr_schedule": "constant"} if settings.get("stream") else {}
    merged: dict[str, Any] = for_data | defaults | for_stream | settings
    options = {key: float(merged.pop(key)) for key in sorted(merged.keys() - flags)}
    for key, value in options.items():
        if not 0 <= value < math.inf:
            raise UserError(f"The option {key} must be finite and not negative, got {value}.")
    return Config(**merged, options=options)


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
