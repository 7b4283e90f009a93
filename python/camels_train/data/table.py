"""A CSV file: a label column, an optional task column, and numeric features."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from camels_train.config.settings import DataSettings
from camels_train.data import decimals, labels
from camels_train.data.inputs import Array, InputFormat
from camels_train.data.samples import Samples
from camels_train.data.sheet import Sheet
from camels_train.data.source import Part, Query, Source
from camels_train.errors import UserError

_LABEL_NAMES = ("label", "labels", "class", "target", "y")
_TASK_NAMES = ("task", "task_id")
# Row numbers, which would give the label away in a sorted file.
_INDEX = re.compile(r"|id|index|unnamed: \d+", re.IGNORECASE)


def _matches(header: Sequence[str], given: str, usual: Sequence[str]) -> list[str]:
    if given in header and given:
        return [given]
    wanted = [labels.tidy(given).lower()] if given else usual
    found = [name for name in header if name.lower() in wanted]
    return [name for name in found if name.lower() == wanted[0]] or found


def _column(sheet: Sheet, given: str, usual: Sequence[str], flag: str) -> str | None:
    found = _matches(sheet.header, given, usual)
    if len(found) > 1:
        raise UserError(f"{sheet.path} has {' and '.join(found)}. Choose one with {flag}.")
    return found[0] if found else None


def _read_cells(
    sheet: Sheet, features: Sequence[str], named: Sequence[str | None], decimal: str
) -> tuple[Array, list[labels.Labels | None], list[int]]:
    positions = {name: position for position, name in enumerate(sheet.header)}
    if missing := [name for name in features if name not in positions]:
        raise UserError(f"{sheet.path} lacks the column {missing[0]!r}, which the model takes.")
    if not features:
        raise UserError(f"{sheet.path} has no feature columns.")
    columns = [positions[name] for name in features]
    texts: dict[str, list[str]] = {name: [] for name in named if name}
    lines, rows = [], []
    for line, cells in sheet.rows():
        lines.append(line)
        rows.append(decimals.SEPARATOR.join([cells[column] for column in columns]))
        if rows[-1].count(decimals.SEPARATOR) >= len(columns):
            raise UserError(f"{sheet.path}, line {line}: a cell holds a control character.")
        for name, column in texts.items():
            column.append(cells[positions[name]])
    if not rows:
        raise UserError(f"{sheet.path} has a header, and no rows.")

    def place(row: int, name: str) -> str:
        return f"{sheet.path}, line {lines[row]}, column {name!r}"

    def parse(name: str) -> labels.Labels:
        return labels.parse(texts[name], lambda row: place(row, name))

    x = decimals.parse(rows, sheet.delimiter, decimal, lambda r, c: place(r, features[c]))
    return x, [parse(name) if name else None for name in named], lines


def _ignored(settings: DataSettings) -> list[str]:
    return [name.strip() for name in settings.ignore_columns.split(",") if name.strip()]


def _features(sheet: Sheet, settings: DataSettings, taken: Sequence[str | None]) -> list[str]:
    ignored = _ignored(settings)
    left_out = {*taken, *(found for name in ignored for found in _matches(sheet.header, name, ()))}
    return [name for name in sheet.header if name not in left_out and not _INDEX.fullmatch(name)]


def read(path: Path, settings: DataSettings, inputs: InputFormat | None) -> Source:
    wanted = f"a column named {settings.label_column or 'label'!r} (see --label-column)"
    sheet = Sheet(
        path, lambda row: bool(_matches(row, settings.label_column, _LABEL_NAMES)), wanted
    )
    label = _column(sheet, settings.label_column, _LABEL_NAMES, "--label-column")
    task = _column(sheet, settings.task_column, _TASK_NAMES, "--task-column")
    for name in filter(None, [settings.task_column, *_ignored(settings)] if inputs is None else []):
        if not _matches(sheet.header, name, ()):
            raise UserError(f"{path} has no column named {name!r}.")
    settings_read = ["label_column", "decimal"]
    settings_read += ["task_column"] if task else []
    settings_read += [] if inputs and inputs.columns else ["ignore_columns"]
    features = (inputs and inputs.columns) or _features(sheet, settings, [label, task])
    x, (classes, tasks), _ = _read_cells(sheet, features, [label, task], settings.decimal)
    assert classes is not None  # the header was found by its label column
    inputs = inputs or InputFormat.fit(x, features)
    used = {*features, label, task}
    unused = [repr(name) for name in sheet.header if name not in used]
    note = f"{path}: {len(x):,} rows of {len(features):,} features, with labels in {label!r}"
    note += f" and tasks in {task!r}" if task else ""
    note += f". Not used: {', '.join(unused)}." if unused else "."
    part = Part(inputs.convert(x, str(path)), classes, tasks)
    return Source(str(path), inputs, part, notes=[note], settings_read=tuple(settings_read))


def read_query(
    path: Path, settings: DataSettings, inputs: InputFormat, classes: Sequence[str]
) -> Query:
    if inputs.columns:
        known = set(inputs.columns)
        sheet = Sheet(path, lambda row: not known.isdisjoint(row), "the model's columns")
    else:
        count = math.prod(inputs.shape)
        sheet = Sheet(path, lambda row: _names(row) >= count, f"the names of {count} features")
    free = [name for name in sheet.header if name not in (inputs.columns or ())]
    label = next(iter(_matches(free, settings.label_column, _LABEL_NAMES)), None)
    tasks = _matches(free, settings.task_column, _TASK_NAMES)
    features = inputs.columns or _features(sheet, settings, [label, *tasks])
    x, _, lines = _read_cells(sheet, features, [], settings.decimal)
    truth = None
    if label:  # it may be blank, or partly so, in a file that awaits its predictions
        column = sheet.header.index(label)
        written, known = (labels.tidy(cells[column]) for _, cells in sheet.rows()), set(classes)
        truth = [name if name in known else labels.plain(name) for name in written]
    samples = Samples(inputs.convert(x, str(path)), torch.arange(len(x)))
    return Query(samples, [f"line {line}" for line in lines], truth, ("label_column", "decimal"))


def _names(row: Sequence[str]) -> int:
    return sum(cell[:1].isalpha() for cell in row)
