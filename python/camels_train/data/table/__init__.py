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
from camels_train.data import formats, labels, layouts, scratch, weights
from camels_train.data.inputs import MEDIA, Array, InputFormat
from camels_train.data.layouts import Files, Splits
from camels_train.data.samples import Samples
from camels_train.data.source import Ids, Part, Prior, Query, Source, Times
from camels_train.data.table import (
    arrow,
    dates,
    features,
    files,
    frames,
    label_column,
    raw,
    roles,
    summary,
)
from camels_train.data.table.header import find, key
from camels_train.data.table.kinds import FREE_TEXT, kind_of
from camels_train.data.table.layout import Expected, Layout
from camels_train.data.table.sheet import Sheet
from camels_train.errors import UserError
from camels_train.messages import refuse


def _open(data: Any, name: str, expected: Expected) -> Sheet:
    if isinstance(data, layouts.NamedSplit):
        return _open(data.table, data.name, expected)
    if isinstance(data, Path | Files):
        sheet = files.read(data, expected)
    elif formats.is_dataset(data):
        sheet = arrow.of_dataset(name, data, expected)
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
        is_named = label in self.sheet.named
        return Layout(self.sheet.header, label, is_numbered, has_codes, is_named)._asdict()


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
    values = (parsed.get(column) or features.parse_column(sheet, column, kind, expected)).values[:]
    if not any(f"column {column!r}" in problem for problem in sheet.problems):
        sheet.fault(np.isnan(values), column, "is no time", "Fill it in, or remove the row.")
    return Times(values, dates.written if kind == "date" else "{:.15g}".format)


def _as_array(columns: features.Columns) -> Array:
    return np.stack([column.values[:] for column in columns.values()], axis=1, dtype=np.float64)


def _reader(
    name: str, columns: features.Columns, inputs: InputFormat
) -> Callable[[Tensor], Tensor]:
    if inputs.text_column:
        return torch.clone
    if inputs.columns:
        own = {name: columns[name] for name in inputs.columns}  # an earlier stage may have fewer
        return raw.reader(inputs, own) if inputs.is_raw else partial(features.encode, inputs, own)
    return inputs.reader(_as_array(columns), name)  # the model was taught arrays


def _whole_input(columns: features.Columns, kind: str) -> Sequence[Any] | None:
    is_whole = [each.kind for each in columns.values()] == [kind]
    return next(iter(columns.values())).media if is_whole else None


def _texts(columns: features.Columns) -> Sequence[str] | None:
    return _whole_input(columns, "text")


def _pictures(columns: features.Columns) -> Sequence[Any] | None:
    return _whole_input(columns, "image")


def _media(columns: features.Columns) -> Sequence[tuple[Any, ...]] | None:
    """Each row's texts and images, if it has several inputs."""
    cells = [each.media for each in columns.values() if each.kind in MEDIA]
    if not cells or len(columns) == 1:
        return None
    return scratch.Computed(len(cells[0]), lambda row: tuple(each[row] for each in cells))


def _parse(sheet: Sheet, found: roles.Roles, expected: Expected) -> features.Columns:
    columns = features.parse(sheet, found.kinds, expected)
    if not sheet.problems and (pictures := _pictures(columns)):
        is_missing = np.array([each is None for each in pictures])
        sheet.fault(
            is_missing, next(iter(columns)), "is no image", "Fill it in, or remove the row."
        )
    return columns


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
    if found.label is None and expected.inputs and found.kinds and len(sheet.problems) == 1:
        raise labels.NoLabels(f"{sheet.name}: {sheet.problems[0]}")
    y = label_column.read(sheet, found.label, expected) if found.label else None
    tasks = _tasks(sheet, found.task) if found.task else None
    columns = _parse(sheet, found, expected)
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
    sheet.release()
    part = Part(
        sheet.name,
        partial(_reader, sheet.name, columns),
        y,
        tasks,
        times,
        is_lazy=sheet.is_long,
        texts=_texts(columns),
        media=_media(columns),
        place=lambda row: f"{sheet.name}, {sheet.place(row, str(found.label))}",
        ids=ids,
        weights=row_weights,
        contents=partial(raw.contents, columns, expected.inputs),
    )
    return _Table(expected, sheet, found, columns, part)


def _settings_read(sheet: Sheet, expected: Expected, found: roles.Roles) -> tuple[str, ...]:
    names = ["label_column", "decimal", "number_columns", *sheet.settings_read]
    names += [] if expected.columns else ["ignore_columns", "category_columns", "min_category_rows"]
    names += ["tag_separator"] if expected.settings.target == "tags" else []
    names += ["image_root"] if "image" in found.kinds.values() else []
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
    expected = Expected(
        settings, inputs, is_test=True, classes=classes, streams=first.expected.streams
    )
    table = _interpret(_open(test, "test", expected), expected)
    if table.sheet.equals(first.sheet):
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
        if column.kind == "date" and (np.diff(column.values[:]) < 0).mean() > 0.9:
            warnings.warn(f"{name!r} runs backwards. Give it as --time-column?", stacklevel=1)


def _of_images(tables: list[_Table], notes: list[str], prior: Prior) -> Source:
    """For tables whose one input is an image, so that the model takes folders and files too."""
    from camels_train.data import images

    parts = []
    for table in tables:
        if (pictures := _pictures(table.columns)) is None:
            raise UserError(f"{table.sheet.name} has no column of images.")
        parts.append(images.Labelled(replace(table.part, contents=None), pictures))
    first = tables[0]
    source = images.source_of(first.sheet.name, parts, notes, first.expected.settings, prior)

    def fit(rows: Tensor) -> tuple[InputFormat, list[str]]:
        inputs, remarks = source.fit(rows)
        return inputs if prior.inputs else replace(inputs, layout=first.layout), remarks

    return replace(source, fit=fit)


def read(splits: Splits, tests: Splits | None, settings: DataSettings, prior: Prior) -> Source:
    """``tests`` replaces the splits that are kept for scoring."""
    if frames.is_list_of_tasks(splits.preferring("train")):
        settings = changed(settings, task_column=frames.POSITION)
    expected = Expected(
        settings,
        prior.inputs,
        for_fit=prior.for_fit,
        for_learning=prior.for_learning,
        classes=prior.classes,
        are_classes=prior.are_classes,
        adds_classes=not prior.is_resumed,
        streams=prior.streams,
    )

    def interpreted(data: Any) -> _Table:
        return _interpret(_open(data, "data", expected), expected)

    tested = None
    if prior.for_scoring:
        table = layouts.for_scoring(splits.for_scoring or [splits.for_training()], interpreted)
    else:
        table = interpreted(splits.for_training())
        read_test = partial(_read_like, table)
        if tests is not None:
            tested = layouts.for_scoring(tests.for_scoring or [tests.for_training()], read_test)
        elif "train" in splits.tables:
            tested = layouts.if_labelled(splits.for_scoring, read_test)
    if settings.time_order and not settings.time_column:
        _warn_of_falling_dates(table)
    notes = [*summary.describe(table.roles, table.columns), *table.sheet.notes, *splits.notes]
    if prior.for_fit and FREE_TEXT in table.roles.left_out.values():
        notes.append("To learn from such text too, name it in --text-columns.")
    notes += [f"{tested.sheet.name}: {note}" for note in tested.sheet.notes] if tested else []
    notes += [f"Scored on: {tested.sheet.name}"] if tested and not tests else []
    used = _settings_read(table.sheet, expected, table.roles)
    used += ("target", "time_column", "time_order", "test_data", "weight_column")
    label, left_out = str(table.roles.label), list(summary.left_out(table.roles))
    if _pictures(table.columns) is not None:
        source = _of_images([table, *filter(None, [tested])], notes, prior)
        used += source.settings_read
        return replace(source, settings_read=used, label=label, left_out=left_out)
    fit = partial(_fit, table, prior)
    return Source(fit, table.part, tested.part if tested else None, notes, used, label, left_out)


def read_query(
    data: Any, settings: DataSettings, inputs: InputFormat, classes: Sequence[str]
) -> Query:
    expected = Expected(settings, inputs, classes=classes, is_query=True, streams=True)
    sheet = _open(data, "inputs", expected)
    found = roles.assign(sheet, expected)
    columns = _parse(sheet, found, expected)
    refuse(sheet.name, sheet.problems or ([] if columns else ["it has no feature columns."]))
    for sentence in [*sheet.notes, *summary.surprises(inputs, columns)]:
        warnings.warn(f"{sheet.name}: {sentence}", stacklevel=1)
    truth = label_column.of_a_query(sheet, found.label, expected) if found.label else None
    numbers = sheet.frame.index.to_numpy()
    places = scratch.Computed(len(numbers), lambda row: f"{sheet.unit} {numbers[row]}")
    used = _settings_read(sheet, expected, found)
    if (pictures := _pictures(columns)) is not None:
        from camels_train.data import images

        def name(row: int) -> str:
            return str(picture) if isinstance(picture := pictures[row], Path) else places[row]

        query = images.query_of(pictures, inputs)
        return replace(
            query, names=scratch.Computed(len(places), name), labels=truth, settings_read=used
        )
    rows = torch.arange(len(sheet.frame))
    samples = Samples.of(_reader(sheet.name, columns, inputs), rows, sheet.is_long)
    contents, ids = partial(raw.contents, columns, inputs), partial(_ids_in, sheet)
    return Query(samples, places, truth, used, _texts(columns), contents, ids, _media(columns))
