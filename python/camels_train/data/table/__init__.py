"""Tables: a label column, optionally a task and a time column, and features of several kinds."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from camels_train.config.settings import DataSettings
from camels_train.data import formats, labels
from camels_train.data.inputs import Array, InputFormat
from camels_train.data.messages import counted, listed, refuse, with_counts
from camels_train.data.samples import Samples
from camels_train.data.source import Part, Query, Source, Times, rows_of
from camels_train.data.table import dates, features, files, roles
from camels_train.data.table.layout import Expected
from camels_train.data.table.sheet import Sheet
from camels_train.errors import UserError

_HEADINGS = {"number": "Numbers", "boolean": "Booleans", "category": "Categories", "date": "Dates"}
_POSITION = "place in the list"  # names the column that a list of frames is told apart by


def _is_pair(data: Any) -> bool:
    return len(data) == 2 and formats.is_frame(data[0]) and not formats.holds_frames(data[1])


def _frame(data: Any, expected: Expected) -> pd.DataFrame:
    if formats.is_frame(data):
        return files.with_plain_index(data)
    if _is_pair(data):
        frame, y = files.with_plain_index(data[0]), np.ravel(data[1])
        if len(y) != len(frame) or expected.labels[0] in frame:
            raise UserError(
                f"A pair needs one label for each of its {len(frame):,} rows, and no "
                f"column {expected.labels[0]!r}."
            )
        return frame.assign(**{expected.labels[0]: y})
    if not all(map(formats.holds_frames, data)):
        raise UserError("Give a data frame, a pair of one and its labels, or a list of those.")
    tasks = [_frame(task, expected).assign(**{_POSITION: n + 1}) for n, task in enumerate(data)]
    return pd.concat(tasks)


def _open(data: Any, name: str, expected: Expected) -> Sheet:
    is_file = isinstance(data, Path)
    sheet = (
        files.read(data, expected)
        if is_file
        else files.from_frame(name, _frame(data, expected), expected)
    )
    if sheet.frame.empty:
        refuse(sheet.name, sheet.problems or ["it has no rows."])
    return sheet


@dataclass(frozen=True)
class _Table:
    sheet: Sheet
    roles: roles.Roles
    columns: features.Columns
    part: Part


def _labels(sheet: Sheet, column: str, is_numeric: bool) -> labels.Labels | Array | None:
    """Rows that have none are left out of the sheet."""
    if is_numeric:
        advice = "Mend it, or leave out --target regression."
        found: labels.Labels | Array = sheet.numbers(column, advice).astype(np.float64)
    else:
        try:
            found = sheet.labels(column)
        except UserError as error:
            sheet.problems.append(str(error))
            return None
    is_empty = found.codes < 0 if isinstance(found, labels.Labels) else np.isnan(found)
    if is_empty.all():
        sheet.problems.append(f"the label column {column!r} has no values.")
    elif is_empty.any() and not sheet.problems:
        first = f"{sheet.unit} {sheet.frame.index[is_empty.argmax()]}"
        rows = counted(int(is_empty.sum()), "row")
        sheet.notes.append(f"Left out: {rows} without a label, the first at {first}.")
        sheet.keep(~is_empty)
        return _labels(sheet, column, is_numeric)
    return found


def _tasks(sheet: Sheet, column: str) -> labels.Labels | None:
    try:
        found = sheet.labels(column)
    except UserError:
        advice = "Name another in --task-column, or this one in --number-columns."
        sheet.problems.append(f"the column {column!r} holds amounts, not tasks. {advice}")
        return None
    sheet.fault(found.codes < 0, column, "is no task", "Fill it in, or remove the row.")
    return found


def _times(sheet: Sheet, column: str, parsed: features.Columns, expected: Expected) -> Times | None:
    kind = roles.kind_of(sheet, column)
    if kind not in ("date", "number"):
        sheet.problems.append(f"--time-column needs dates or numbers, and {column!r} has neither.")
        return None
    values = (parsed.get(column) or features.parse_column(sheet, column, kind, expected)).values
    if not any(f"column {column!r}" in problem for problem in sheet.problems):
        sheet.fault(np.isnan(values), column, "is no time", "Fill it in, or remove the row.")
    return Times(values, dates.written if kind == "date" else "{:.15g}".format)


def _as_array(columns: features.Columns) -> Array:
    return np.stack([column.values for column in columns.values()], axis=1, dtype=np.float64)


def _reader(
    name: str, columns: features.Columns, inputs: InputFormat
) -> Callable[[Tensor], Tensor]:
    if inputs.columns:
        return partial(features.encode, inputs, columns)
    return partial(rows_of, inputs.convert(_as_array(columns), name))  # the model was taught arrays


def _left_out(found: roles.Roles) -> Iterator[str]:
    for why in dict.fromkeys(found.left_out.values()):
        yield f"Left out ({why}): {listed(n for n, own in found.left_out.items() if own == why)}"


def _interpret(sheet: Sheet, expected: Expected) -> _Table:
    found = roles.assign(sheet, expected)
    is_numeric = expected.settings.target == "regression"
    y = _labels(sheet, found.label, is_numeric) if found.label else None
    tasks = _tasks(sheet, found.task) if found.task else None
    columns = features.parse(sheet, found.kinds, expected)
    times = _times(sheet, found.time, columns, expected) if found.time else None
    if not found.kinds and not expected.columns:
        sheet.problems.append(". ".join(["it has no feature columns", *_left_out(found)]) + ".")
    refuse(sheet.name, sheet.problems)
    assert y is not None
    part = Part(sheet.name, partial(_reader, sheet.name, columns), y, tasks, times)
    return _Table(sheet, found, columns, part)


def _description(table: _Table) -> Iterator[str]:
    found, columns = table.roles, table.columns
    parts = {"Label": found.label, "tasks": found.task, "time": found.time}
    yield "; ".join(f"{role}: {name!r}" for role, name in parts.items() if name)
    for kind, heading in _HEADINGS.items():
        if names := [name for name in columns if columns[name].kind == kind]:
            sizes = {name: f" ({len(set(columns[name].names or ()) - {''})})" for name in names}
            shown = (name + (sizes[name] if kind == "category" else "") for name in names)
            yield f"{heading} ({len(names):,}): {listed(shown)}"
    empty = {
        name: int((column.values < 0 if column.names else np.isnan(column.values)).sum())
        for name, column in columns.items()
        if column.names or column.values.dtype.kind == "f"
    }
    if any(empty.values()):
        yield f"Empty cells: {with_counts(empty)}"
    yield from _left_out(found)
    for name, column in columns.items():
        yield from (f"In {name!r}, {pair}" for pair in labels.near_twins(column.names or ()))
    yield from table.sheet.notes


def _settings_read(sheet: Sheet, expected: Expected, has_dates: bool) -> tuple[str, ...]:
    names = ["label_column", "decimal", "number_columns", *sheet.settings_read]
    names += [] if expected.columns else ["ignore_columns", "category_columns"]
    return (*names, *(["dates"] if has_dates else []))


def read(data: Any, test: Any, settings: DataSettings, inputs: InputFormat | None) -> Source:
    """``data`` and ``test`` are paths or data frames."""
    if isinstance(data, tuple | list) and not _is_pair(data):
        settings = DataSettings.pick(vars(settings) | {"task_column": _POSITION})
    expected = Expected(settings, inputs)
    table = _interpret(_open(data, "data", expected), expected)
    found, columns, notes = table.roles, table.columns, list(_description(table))
    header = table.sheet.header
    layout = {"header": header, "label": [str(found.label)]}
    layout |= {"numbered": header} if settings.no_header and header[0] == "1" else {}

    def fit(rows: Tensor) -> InputFormat:
        if inputs is None:
            return replace(features.fit(columns, rows.numpy(), found.time), layout=layout)
        grown = features.with_new_categories(inputs, columns, rows.numpy())
        for name, kind in (grown.kinds or {}).items():
            if new := kind.get("values", [])[len((inputs.kinds or {})[name].get("values", [])) :]:
                notes.append(f"New categories of {name!r}: {listed(new)}")
        notes.extend(features.surprises(grown, columns))
        return grown

    tested = None
    if test is not None:
        # The test file must have the same columns, whatever its own cells suggest.
        kinds = {n: {"kind": c.kind, "order": c.order} for n, c in columns.items()}
        alike = inputs or InputFormat((), columns=list(columns), kinds=kinds, layout=layout)
        expected_too = Expected(DataSettings.pick(vars(settings) | {"time_column": ""}), alike)
        other = _interpret(_open(test, "test", expected_too), expected_too)
        tested = other.part
        notes += [f"{other.sheet.name}: {note}" for note in other.sheet.notes]
    has_dates = "date" in found.kinds.values() or bool(found.time)
    read = (
        *_settings_read(table.sheet, expected, has_dates),
        "target",
        "time_column",
        "time_order",
    )
    read += ("test_data", *(["task_column"] if found.task else []))
    return Source(fit, table.part, tested, notes, read, str(found.label))


def read_query(
    data: Any, settings: DataSettings, inputs: InputFormat, classes: Sequence[str]
) -> Query:
    expected = Expected(settings, inputs)
    sheet = _open(data, "inputs", expected)
    found = roles.assign(sheet, expected, is_query=True)
    columns = features.parse(sheet, found.kinds, expected)
    refuse(sheet.name, sheet.problems or ([] if columns else ["it has no feature columns."]))
    for sentence in [*sheet.notes, *features.surprises(inputs, columns)]:
        warnings.warn(f"{sheet.name}: {sentence}", stacklevel=1)
    truth: list[str] | Array | None = None
    if found.label and inputs.target:  # it may be blank, in a file that awaits its predictions
        truth = sheet.numbers(found.label, None)
    elif found.label:
        (codes, distinct), known = sheet.coded(found.label), set(classes)
        names = [
            name if name in known else labels.plain(name) for name in map(labels.tidy, distinct)
        ]
        truth = np.array([*names, ""], object)[codes].tolist()
    rows = torch.arange(len(sheet.frame))
    samples = Samples(_reader(sheet.name, columns, inputs)(rows), rows)
    places = [f"{sheet.unit} {number}" for number in sheet.frame.index.tolist()]
    return Query(
        samples, places, truth, _settings_read(sheet, expected, "date" in found.kinds.values())
    )
