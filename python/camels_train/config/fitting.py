"""The settings of `camels fit`. Each is a flag of it, and a keyword of `fit`."""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Literal

from camels_train.config.options import Options, option
from camels_train.config.settings import FLAGS, FOR_ONE_FILE, DataSettings, flag
from camels_train.errors import UserError

DEFAULT_BACKBONES = {
    "images": "facebook/dinov2-small",
    "text": "sentence-transformers/all-MiniLM-L6-v2",
}
# The default for texts that the other reads as unknown tokens.
MULTILINGUAL_BACKBONE = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


class FitSettings(Options):
    backbone: str = option(
        "",
        "The encoder: a name of timm, Hugging Face or sentence-transformers, or a folder. By "
        f"default {DEFAULT_BACKBONES['images']} for images, and "
        f"{DEFAULT_BACKBONES['text']} for text, or a multilingual one if that cannot read it.",
    )
    layers: Literal["several", "last"] = option(
        "several", "Whether the head gets some of a pretrained encoder's earlier layers too."
    )
    text_column: str = option("", "A table's column of text, which is then the whole input.")
    text_columns: str = option(
        "", "Columns to read as text, whatever they look like. The other columns count too."
    )
    text_backbone: str = option(
        "", "The encoder of text in a table that has images too, since those take --backbone."
    )
    random_features: int = option(
        3072, "The head's size. Its bytes grow with the square.", at_least=2, below=2**15 + 1
    )
    class_weights: Literal["auto", "equal", "by-size"] = option(
        "auto", "What each class counts for. auto is by-size for a table's columns, and else equal."
    )
    keep_outliers: bool = option(
        False, "Learn a numeric target even if it is far from all others, and do not stop."
    )
    id_column: str = option("", "A table's column of ids, which tell new rows from known ones.")
    known_rows: Literal["auto", "skip", "learn"] = option(
        "auto", "For rows that equal learned ones. auto tells an overlap from real repeats."
    )
    weight_column: str = option(
        "", "A table's column, or an .npz's array, that says what each row counts for."
    )
    half_life: float = option(
        0.0, "For data that drifts: a row counts half once this many have followed it.", at_least=0
    )
    undo_depth: int = option(
        1, "How many changes can be undone. Each keeps a copy of the sums.", at_least=0, below=101
    )
    adapt: bool = option(
        False, "Let the encoder's last stage learn too, under anchoring. This stores samples."
    )
    buffer: int = option(2000, "With --adapt, the samples stored for replay.", at_least=40)
    epochs: int = option(3, "With --adapt, passes over a stage's data.", at_least=0)
    lr: float = option(
        0.0, "With --adapt, the learning rate. 0 sets it by the size of the weights.", at_least=0
    )
    lambda_anchor: float = option(8.0, "With --adapt, the anchor's weight.", at_least=0)
    seed: int = option(0, "Seeds the head's random features, and the batches.", at_least=0)
    device: str = option("cpu", "cpu, cuda, cuda:N or mps: where the encoder runs.")


_READING = (
    name for name in DataSettings.declared() if name not in ("data_dir", "validation", "time_order")
)
_OTHERWISE: dict[str, dict[str, Any]] = {
    "data": {"default": "", "help": "A table, an .npz, or the folder of a data set."},
    "image_size": {"default": 0, "at_least": 0, "help": "The images' side, if not the encoder's."},
    "task_column": {"help": "A table's task column, which is left out of the inputs."},
    "time_column": {"help": "A column of times. Only its cycles, such as the hour, are inputs."},
    "target": {"help": "By default regression for labels with fractions, and tags for lists."},
    "tag_separator": {"help": "What stands between a row's tags, if they share one cell."},
}
FIT_FLAGS = {name: replace(FLAGS[name], **_OTHERWISE.get(name, {})) for name in _READING}
FIT_FLAGS |= FitSettings.declared()
COLUMN_LISTS = {"ignore_columns", "category_columns", "number_columns", "text_columns"}
FOR_ADAPTING = ("buffer", "epochs", "lr", "lambda_anchor")
# A later stage takes these from its own flags alone.
NOT_INHERITED = ("data", "test_data", "device", *FOR_ONE_FILE)
# `camels train` lacks these.
FOR_EACH_STAGE = ("id_column", "known_rows", "keep_outliers", "weight_column", "half_life")
MAY_CHANGE = (
    *NOT_INHERITED,
    *FOR_EACH_STAGE,
    *("label_column", "task_column", "time_column", "ignore_columns", "number_columns"),
    *("tag_separator", "image_cache", "epochs", "lr", "lambda_anchor"),
)


def checked_value(name: str, value: Any, label: str) -> Any:
    """In the flag's own type. ``label`` names it in an error."""
    if name in COLUMN_LISTS and isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    return FIT_FLAGS[name].checked(label, str(value) if name == "device" else value)


def checked(given: Mapping[str, Any], allowed: Collection[str], command: str) -> dict[str, Any]:
    for name in given:
        if name not in allowed:
            close = difflib.get_close_matches(name, allowed, 1)
            guess = f" Did you mean {flag(close[0])}?" if close else ""
            taken = ", ".join(map(flag, allowed))
            raise UserError(f"{command} takes no {flag(name)}.{guess} It takes: {taken}.")
    return {name: checked_value(name, value, flag(name)) for name, value in given.items()}


def resolve(flags: Mapping[str, Any]) -> tuple[FitSettings, DataSettings]:
    """From flags that have been checked. The others take their defaults."""
    settings = {name: each.default for name, each in (FLAGS | FIT_FLAGS).items()} | dict(flags)
    return FitSettings.pick(settings), DataSettings.pick(settings)


def inherited(settings: FitSettings, reading: DataSettings) -> dict[str, Any]:
    """What a run keeps for its later stages."""
    values = vars(reading) | vars(settings)
    return {name: values[name] for name in FIT_FLAGS if name not in NOT_INHERITED}
