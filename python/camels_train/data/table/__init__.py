"""Tables: a label column, optionally a task and a time column, and features of several kinds."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from camels_train.config.options import changed
from camels_train.config.settings import DataSettings
from camels_train.data import labels, weights
from camels_train.data.inputs import Array, InputFormat
from camels_train.data.messages import counted, refuse
from camels_train.data.samples import Samples
from camels_train.data.source import Ids, Part, Prior, Query, Source, Times
from camels_train.data.table import dates, features, files, frames, raw, roles, summary
from camels_train.data.table.header import find, key
from camels_train.data.table.kinds import FREE_TEXT, kind_of
from camels_train.data.table.layout import Expected, Layout
from camels_train.data.table.sheet import Sheet
from camels_train.errors import UserError


def _open(data: Any, name: str, expected: Expected) -> Sheet:
    if isinstance(data, Path):
        sheet = files.read(data, expected)
    else:
        sheet = frames.to_sheet(name, frames.joined(data, expected), expected)
    if sheet.frame.empty:
        refuse(sheet.name, sheet.problems or ["it has no rows."])
    return sheet


@dataclass(frozen=True)
class _Table:
    expected: Expected
    sheet: Sheet
    roles: roles.Roles
    columns: features.Columns
    part: Part

    @property
    def layout(self) -> dict[str, Any]:
        is_numbered = "no_header" in self.sheet.settings_read and self.expected.has_no_header
        label, has_codes = str(self.roles.label), self.expected.are_classes
        return Layout(self.sheet.header, label, is_numbered, has_codes)._asdict()


def _labels(sheet: Sheet, column: str, expected: Expected) -> labels.Labels | Array | None:
    """Rows that have none are left out of the sheet."""
    if expected.settings.target == "regression":
        advice = "Mend it, or leave out --target regression."
        found: labels.Labels | Array = sheet.numbers(column, advice).astype(np.float64)
    else:
        try:
            are_classes = expected.are_classes or expected.layout.has_codes
            found = sheet.labels(column, expected.classes, are_classes)
        except UserError as error:
            for_fit = expected.for_fit
            if isinstance(error, labels.NotAClass) and for_fit and for_fit.may_be_a_number:
                raise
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
        return _labels(sheet, column, expected)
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
    kind = kind_of(sheet, column)
    if kind not in ("date", "number"):
        advice = "If the rows are in order already, give --time-order instead."
        sheet.fault(np.ones(1, bool), column, "is no date or number, as times must be", advice)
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
    if inputs.text_column:
        return torch.clone
    if inputs.columns:
        own = {name: columns[name] for name in inputs.columns}  # an earlier stage may have fewer
        return partial(raw.encode if inputs.is_raw else features.encode, inputs, own)
    return inputs.reader(_as_array(columns), name)  # the model was taught arrays


def _texts(columns: features.Columns) -> list[str] | None:
    return next((each.values.tolist() for each in columns.values() if each.kind == "text"), None)


def _ids(sheet: Sheet, column: str) -> Ids:
    """7, 7.0 and 007 are one id."""
    sheet.restore_spelling(column)
    cells = sheet.text(column).fillna("").str.strip()
    return Ids(key(column), cells.str.replace(r"^0*(\d+)(\.0)?$", r"\1", regex=True).tolist())


def _ids_in(sheet: Sheet, column: str) -> Ids | None:
    found = find(sheet.header, column)
    return _ids(sheet, found[0]) if found else None


def _weights(sheet: Sheet, column: str) -> Array:
    values = sheet.numbers(column, None).astype(np.float64)
    sheet.fault(weights.are_faulty(values), column, weights.FAULT, "Mend it, or remove the row.")
    return values


def _interpret(sheet: Sheet, expected: Expected) -> _Table:
    found = roles.assign(sheet, expected)
    y = _labels(sheet, found.label, expected) if found.label else None
    tasks = _tasks(sheet, found.task) if found.task else None
    columns = features.parse(sheet, found.kinds, expected)
    times = _times(sheet, found.time, columns, expected) if found.time else None
    row_weights = _weights(sheet, found.weight) if found.weight else None
    if not found.kinds and not expected.columns:
        advice = ["`camels fit` learns from text"] if FREE_TEXT in found.left_out.values() else []
        advice = ["--text-column learns from a column of text"] if expected.for_fit else advice
        sheet.problems.append(
            ". ".join(["it has no feature columns", *summary.left_out(found), *advice]) + "."
        )
    refuse(sheet.name, sheet.problems)
    assert y is not None
    ids = _ids(sheet, found.id) if found.id else None
    sheet.as_written = lambda _: None  # which held on to the whole file
    part = Part(
        sheet.name,
        partial(_reader, sheet.name, columns),
        y,
        tasks,
        times,
        texts=_texts(columns),
        place=lambda row: f"{sheet.name}, {sheet.place(row, str(found.label))}",
        ids=ids,
        weights=row_weights,
        contents=partial(raw.contents, columns, expected.inputs),
    )
    return _Table(expected, sheet, found, columns, part)


def _settings_read(sheet: Sheet, expected: Expected, found: roles.Roles) -> tuple[str, ...]:
    names = ["label_column", "decimal", "number_columns", *sheet.settings_read]
    names += [] if expected.columns else ["ignore_columns", "category_columns", "min_category_rows"]
    names += ["dates"] if found.time or "date" in found.kinds.values() else []
    return (*names, *(["task_column"] if found.task else []))


def _read_like(first: _Table, test: Any) -> _Table:
    """A test file has the training file's columns and kinds, whatever its own cells suggest."""
    kinds = {
        name: {"kind": c.kind, "order": c.order, "values": c.names}
        for name, c in first.columns.items()
    }
    unfitted = InputFormat((), columns=list(kinds), kinds=kinds, layout=first.layout)
    settings = changed(first.expected.settings, time_column="")
    classes = labels.known_after(first.part.y, first.expected.classes)
    inputs = first.expected.inputs or unfitted
    if inputs.kinds:  # the training file may have added columns, or turned one to numbers
        for name, kind in inputs.kinds.items():
            is_same = kind["kind"] == kinds[name]["kind"]
            kinds[name] = kind if is_same else kinds[name] | {"words": kind["values"]}
        inputs = replace(inputs, columns=list(kinds), kinds=kinds)
    expected = Expected(settings, inputs, is_test=True, classes=classes)
    table = _interpret(_open(test, "test", expected), expected)
    if table.sheet.frame.equals(first.sheet.frame):
        warnings.warn("The test data is the training data, which flatters the model.", stacklevel=1)
    return table


def _fit(table: _Table, prior: Prior, rows: Tensor) -> tuple[InputFormat, list[str]]:
    before, columns, time = prior.inputs, table.columns, table.roles.time
    is_raw = bool(before.is_raw and before.columns) if before else table.part.texts is None
    fewest_rows = table.expected.settings.min_category_rows
    if prior.for_learning and is_raw:
        start = before or raw.empty_format(table.layout)
        inputs = raw.extended(start, columns, rows.numpy(), time, fewest_rows)
        inputs = replace(inputs, waiting=((before and before.waiting) or {}) | table.roles.waiting)
    elif before is None:
        inputs = replace(
            features.fit(columns, rows.numpy(), time, fewest_rows), layout=table.layout
        )
    elif prior.is_resumed:
        inputs = before
    else:
        inputs = features.with_new_categories(before, columns, rows.numpy(), fewest_rows)
    notes = list(summary.unnamed_categories(inputs, columns, fewest_rows))
    if before:
        notes += [*summary.additions(before, inputs), *summary.unseen_gaps(inputs, columns)]
    return inputs, notes


def _warn_of_falling_dates(table: _Table) -> None:
    for name, column in table.columns.items():
        if column.kind == "date" and (np.diff(column.values) < 0).mean() > 0.9:
            warnings.warn(f"{name!r} runs backwards. Give it as --time-column?", stacklevel=1)


def read(data: Any, test: Any, settings: DataSettings, prior: Prior) -> Source:
    """``data`` and ``test`` are paths or data frames."""
    if frames.is_list_of_tasks(data):
        settings = changed(settings, task_column=frames.POSITION)
    expected = Expected(
        settings,
        prior.inputs,
        for_fit=prior.for_fit,
        for_learning=prior.for_learning,
        classes=prior.classes,
        are_classes=bool(prior.for_fit and not prior.for_fit.may_be_a_number),
    )
    table = _interpret(_open(data, "data", expected), expected)
    if settings.time_order and not settings.time_column:
        _warn_of_falling_dates(table)
    notes = [*summary.describe(table.roles, table.columns), *table.sheet.notes]
    if prior.for_fit and not table.part.texts and FREE_TEXT in table.roles.left_out.values():
        notes.append("To learn from the text instead of the other columns, give --text-column.")
    tested = None if test is None else _read_like(table, test)
    notes += [f"{tested.sheet.name}: {note}" for note in tested.sheet.notes] if tested else []
    used = _settings_read(table.sheet, expected, table.roles)
    used += ("target", "time_column", "time_order", "test_data", "weight_column")
    fit = partial(_fit, table, prior)
    test_part, left_out = tested.part if tested else None, list(summary.left_out(table.roles))
    return Source(fit, table.part, test_part, notes, used, str(table.roles.label), left_out)


def read_query(
    data: Any, settings: DataSettings, inputs: InputFormat, classes: Sequence[str]
) -> Query:
    expected = Expected(settings, inputs)
    if inputs.text_column and isinstance(data, Path) and data.suffix.lower() == ".txt":
        sheet = files.one_text_per_line(data, inputs.text_column, expected)
    else:
        sheet = _open(data, "inputs", expected)
    found = roles.assign(sheet, expected, is_query=True)
    columns = features.parse(sheet, found.kinds, expected)
    refuse(sheet.name, sheet.problems or ([] if columns else ["it has no feature columns."]))
    for sentence in [*sheet.notes, *summary.surprises(inputs, columns)]:
        warnings.warn(f"{sheet.name}: {sentence}", stacklevel=1)
    truth: list[str] | Array | None = None
    if found.label and (inputs.target or settings.target == "regression"):  # it may be blank
        truth = sheet.numbers(found.label, None)
    elif found.label:
        sheet.restore_spelling(found.label)
        codes, distinct = sheet.coded(found.label)
        names = labels.as_known(labels.class_names(distinct.tolist(), classes), classes)
        truth = np.array([*names, ""], object)[codes].tolist()
    rows = torch.arange(len(sheet.frame))
    samples = Samples(_reader(sheet.name, columns, inputs)(rows), rows)
    places = [f"{sheet.unit} {number}" for number in sheet.frame.index.tolist()]
    used, contents = _settings_read(sheet, expected, found), partial(raw.contents, columns, inputs)
    return Query(samples, places, truth, used, _texts(columns), contents, partial(_ids_in, sheet))
