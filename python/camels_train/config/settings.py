"""The settings in groups. Each is a flag of `camels train`, and a keyword of `train`.

A setting without a default here takes it from `camels_ext.recipes`.
"""

from pathlib import PurePosixPath, PureWindowsPath
from typing import Any, Literal

from camels_train.config.options import Options, option

Settings = dict[str, Any]

NAMED_DATA = ("digits", "mnist", "fashion-mnist", "cifar10", "cifar100")
MODELS = ("mlp", "plain-mlp", "dla", "resnet18")
CONVOLUTIONAL = ("dla", "resnet18")
# Starts the name of data, a model or a method that was handed in as an object.
FROM_PYTHON = "python:"
_LARGEST_LAYER = 2**31


class DataSettings(Options):
    data: str = option(
        "digits", f"{', '.join(NAMED_DATA)}; or your own table, .npz or image folder."
    )
    test_data: str = option("", "A file or folder of test data, in the form of --data.")
    data_dir: str = option("data", "Where data sets are kept, and downloaded to if missing.")
    validation: float = option(
        0.0,
        "Hold out this share of the training data, and score on it instead of the test data.",
        at_least=0,
        below=1,
    )
    target: Literal["classes", "regression", "tags"] = option(
        "classes",
        "regression learns a number, and gives the error in that number's own units. tags is for "
        "`camels fit`.",
    )
    tag_separator: str = option("", "For `camels fit`, what stands between the tags in a cell.")
    label_column: str = option("", "A table's label column, if not label, class, target or y.")
    task_column: str = option("", "A table's task column, if not task.")
    time_column: str = option(
        "",
        "Sort by this column, cut --tasks stages, and test on each one's latest rows.",
    )
    time_order: bool = option(False, "Like --time-column, for rows that are in time order already.")
    ignore_columns: str = option("", "A table's columns to leave out, separated by commas.")
    category_columns: str = option("", "Columns to read as categories, whatever they look like.")
    number_columns: str = option(
        "", "Columns to read as numbers. Other text in them counts as empty."
    )
    min_category_rows: int = option(
        5, "The rows that must share a category for it to be stored and learned.", at_least=1
    )
    no_header: bool = option(
        False, "The table has no header. Its columns are named 1, 2 and so on."
    )
    sheet: str = option("", "A workbook's sheet, if not the first that holds the table.")
    encoding: str = option("", "A text file's encoding, if not UTF-8, UTF-16 or Windows-1252.")
    quotes: Literal["auto", "csv", "literal"] = option(
        "auto", "Whether a text file's quotes enclose cells, as in CSV, or are part of the text."
    )
    decimal: Literal["auto", "point", "comma"] = option("auto", "A table's decimal mark.")
    dates: Literal["auto", "day-first", "month-first", "year-first"] = option(
        "auto", "The order in a date such as 01/02/03."
    )
    image_root: str = option("", "A folder, beside its own, from which a table may name images.")
    image_size: int = option(32, "The side that images are resized to.", at_least=8, below=4097)
    image_cache: int = option(4096, "MiB of images to keep. More are read lazily.", at_least=0)


class ScenarioSettings(Options):
    scenario: Literal["permuted", "rotated", "split", "given"] = option(
        "permuted",
        "How tasks are made. Your own data is split by class, unless its tasks are given in it.",
    )
    protocol: Literal["class", "domain", "task"] = option(
        "class",
        "For split tasks. class: one head over all classes. domain: one head that all tasks "
        "share. task: logits masked to the task's classes.",
    )
    tasks: int = option(5, "The number of tasks.", at_least=1)
    rotation_step: float = option(20.0, "Degrees between rotated tasks.")
    task_shares: str = option(
        "1", "The share of each task's training data to use, as a repeating list such as 1,0.3."
    )


class ModelSettings(Options):
    model: str = option(
        "mlp",
        "The encoder. plain-mlp has two ReLU layers, and a head on unnormalised embeddings.",
    )
    width: int = option(
        64, "The first stage's channels, for dla and resnet18.", at_least=1, below=_LARGEST_LAYER
    )
    hidden_dim: int = option(
        256, "The width of an MLP's hidden layer.", at_least=1, below=_LARGEST_LAYER
    )
    latent_dim: int = option(64, "The width of the embeddings.", at_least=1, below=_LARGEST_LAYER)
    logit_scale: float = option(10.0, "Multiplies the head's logits.", above=0)
    classifier: Literal["linear", "prototype"] = option(
        "linear", "Predict with the head, or by the nearest mean embedding of the memory's classes."
    )


class TrainingSettings(Options):
    method: str = option("camels", "The continual-learning method.")
    epochs: int = option(2, "Passes over each task.", at_least=1)
    batch_size: int = option(128, "Current samples per step.", at_least=1)
    seed: int = option(0, "Seeds the tasks, weights and batches.", at_least=0)
    augment: Literal["none", "crop-flip"] = option("none", "Augmentation of images.")
    stream: bool = option(False, "Give no task boundaries: detect them from the data.")
    staging: int = option(2048, "Recent samples that --stream holds for a snapshot.", at_least=1)
    device: str = option("cpu", "cpu, cuda, cuda:N or mps. The memory stays on it.")
    precision: Literal["float32", "bfloat16", "float16"] = option(
        "float32", "A 16-bit type trains in mixed precision."
    )
    optimizer: Literal["adam", "sgd"] = option("adam", "The optimiser.")
    lr: float = option(1.25e-4, "The learning rate.", above=0)
    lr_schedule: Literal["constant", "cosine"] = option(
        "constant", "cosine decays the rate to 0 within each task."
    )
    momentum: float = option(0.0, "Momentum, for --optimizer sgd.", at_least=0, below=1)
    weight_decay: float = option(0.0, "The L2 penalty on the weights.", at_least=0)


class MemorySettings(Options):
    buffer: int = option(600, "The most samples that the memory holds.", at_least=0)
    replay_batch: int = option(help="Replayed samples per step.", at_least=1)
    memory: Literal["task-class", "class", "reservoir", "forgetting"] = option(
        "task-class",
        "What shares the memory evenly. forgetting gives more room to tasks that drift more.",
    )
    memory_fill: Literal["task", "step"] = option(
        "task", "Store samples at each task's end, or at every step."
    )
    memory_select: Literal["random", "coverage"] = option(
        help="At a task's end, store random samples, or those whose embeddings cover their class."
    )
    memory_draw: Literal["even", "bank", "uniform"] = option(
        "even", "Draw evenly over tasks and classes, from one task's bank, or uniformly."
    )


class MarginSettings(Options):
    old_class_margin: float = option(
        help="In training, lowers the logit of each earlier class by this times log(its samples / "
        "those that training still sees).",
        at_least=0,
    )


class GeometrySettings(Options):
    lambda_man: float = option(help="The manifold term's weight.", at_least=0)
    lambda_orth: float = option(help="The orthogonality term's weight.", at_least=0)
    lambda_anchor: float = option(help="The anchor term's weight.", at_least=0)
    reduction: Literal["batch", "pairs"] = option(
        "batch", "Divide the manifold term by the squared replay batch, or by its same-task pairs."
    )
    backend: Literal["auto", "native", "reference"] = option(
        "auto", "What computes the CAMELS terms."
    )


# A method has these flags only if its own Options inherit their group.
METHOD_GROUPS = MemorySettings, MarginSettings, GeometrySettings
_GROUPS = DataSettings, ScenarioSettings, ModelSettings, TrainingSettings, *METHOD_GROUPS
FLAGS = {name: declared for group in _GROUPS for name, declared in group.declared().items()}
# These describe one file, so the next file does not inherit them.
FOR_ONE_FILE = ("no_header", "sheet", "encoding", "quotes", "decimal", "dates", "image_root")
FOR_PREDICTING = ("label_column", "tag_separator", "number_columns", *FOR_ONE_FILE)
FOR_A_LATER_STAGE = (
    *("data", "test_data", "data_dir", "label_column", "task_column", "time_column", "time_order"),
    *("ignore_columns", "number_columns", "tag_separator", *FOR_ONE_FILE),
    *("image_cache", "validation", "epochs", "batch_size", "lr", "device", "precision"),
    *("lambda_man", "lambda_orth", "lambda_anchor", "backend"),
)
PATHS = ("data", "test_data", "data_dir", "image_root")
# The other keywords of `train`, which no option may be named after.
RESERVED = {"test", "seeds", "out", "resume", "overwrite", "tensorboard", "on_progress", "on_note"}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def label(name: str) -> str:
    """What a message calls a setting."""
    return flag(name) if name in FLAGS else f"The option {name}"


def is_absolute(path: str) -> bool:
    """On any system, since a run may have been made on another."""
    return PurePosixPath(path).is_absolute() or PureWindowsPath(path).is_absolute()


def shown(value: Any) -> str:
    """A setting as records and reports give it. Of an absolute path, that is the last name."""
    text = str(value).removeprefix(FROM_PYTHON)
    return PureWindowsPath(text).name if is_absolute(text) else text


def without_folders(settings: Settings) -> Settings:
    """As results record them, since those are shared."""
    paths = (name for name in PATHS if name in settings)
    return settings | {name: shown(settings[name]) for name in paths if is_absolute(settings[name])}
