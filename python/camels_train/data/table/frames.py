"""A sheet from a data frame, from a pair of one and its labels, or from a list of those."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from camels_train.data import formats, parsers, tags
from camels_train.data.table import numbers
from camels_train.data.table.layout import Expected
from camels_train.data.table.sheet import Sheet
from camels_train.errors import UserError
from camels_train.messages import listed

POSITION = "place in the list"  # the task column that a list of frames is given


def to_sheet(name: str, frame: pd.DataFrame, expected: Expected, unit: str = "row") -> Sheet:
    amounts = frame.loc[:, [not expected.has_no_amounts(str(column)) for column in frame]]
    mark = numbers.MARKS.get(expected.settings.decimal) or numbers.mark_of(amounts)
    inferred = frame.infer_objects()
    sheet = Sheet(name, inferred, unit, mark or ".", mark is not None)
    is_rounded = (frame.dtypes == "object") & (inferred.dtypes == "float64")
    sheet.as_written = {int(n): frame.iloc[:, n].copy for n in np.flatnonzero(is_rounded)}
    return sheet


def _column_of(cells: Iterable[Any]) -> pd.Series:
    """pandas would round long whole numbers to floats, if an empty cell stands beside them."""
    cells = list(cells)
    is_long = any(isinstance(cell, int) and abs(cell) > 2**53 for cell in cells)
    return pd.Series(cells, dtype=object if is_long else None)


def with_plain_index(frame: Any, first: int = 0) -> pd.DataFrame:
    """An index with a name, such as the time, becomes a column."""
    if not isinstance(frame, pd.DataFrame):  # of another library
        frame = pd.DataFrame({name: _column_of(frame[name]) for name in frame.columns})
    named = [name for name in frame.index.names if name is not None and name not in frame]
    frame = frame.reset_index(named) if named else frame
    return frame.set_axis(pd.RangeIndex(first, first + len(frame)))


def is_list_of_tasks(data: Any) -> bool:
    if not isinstance(data, tuple | list):
        return False
    is_two = len(data) == 2 and formats.is_frame(data[0])
    return not is_two or (
        formats.holds_frames(data[1]) and getattr(data[1], "shape", ())[1:] != (1,)
    )


def _with_labels(x: Any, y: Any, label: str, are_tags: bool) -> pd.DataFrame:
    y = y.iloc[:, 0] if isinstance(y, pd.DataFrame) else y
    frame = with_plain_index(x)
    if are_tags or parsers.are_tag_lists(y):
        values = pd.Series(tags.cells_of(y), dtype=object).array
    else:
        values = np.ravel(y)
    if values.dtype.kind == "f" and isinstance(y, pd.Series | list | tuple) and np.ndim(y) == 1:
        values = y.array if isinstance(y, pd.Series) else _column_of(y).array
    if len(values) != len(frame):
        raise UserError(f"A pair has {len(frame):,} rows, and {len(values):,} labels.")
    if isinstance(y, pd.Series) and isinstance(x, pd.DataFrame):
        if not y.index.equals(x.index) and set(y.index) == set(x.index):
            raise UserError("A pair's rows and its labels have one index, in different orders.")
        frame = frame.drop(columns=y.name) if y.name in frame else frame  # it is no feature
    if label in frame:
        raise UserError(f"A pair's frame must not have a column {label!r}: that names its labels.")
    return frame.assign(**{label: values})


def joined(data: Any, expected: Expected) -> pd.DataFrame:
    if not isinstance(data, tuple | list):
        frame = with_plain_index(data)
        if expected.layout.is_numbered and list(frame.columns) == list(range(frame.shape[1])):
            return frame.set_axis(expected.by_position([str(n + 1) for n in frame.columns]), axis=1)
        return frame
    if not is_list_of_tasks(data):
        are_tags = expected.settings.target == "tags"
        return _with_labels(data[0], data[1], expected.labels[0], are_tags)
    if not all(map(formats.holds_frames, data)):
        raise UserError("Give a data frame, a pair of one and its labels, or a list of those.")
    tasks = [joined(task, expected).assign(**{POSITION: n + 1}) for n, task in enumerate(data)]
    for number, task in enumerate(tasks):
        if odd := sorted(map(str, set(task) ^ set(tasks[0]))):
            raise UserError(
                f"Frames 0 and {number} of the list differ in the columns {listed(odd)}."
            )
    # Joined with floats, whole numbers would become floats too, and long ones would lose digits.
    mixed = [name for name in tasks[0] if len({str(task.dtypes[name]) for task in tasks}) > 1]
    return pd.concat([task.astype(dict.fromkeys(mixed, object)) for task in tasks])
