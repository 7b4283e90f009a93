"""What stands around the cells in a file that people wrote: the header, blank rows and totals."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import pandas as pd

from camels_train.config.settings import DataSettings
from camels_train.data import labels
from camels_train.data.inputs import InputFormat
from camels_train.data.layouts import FOLDER_NAMES
from camels_train.data.source import ForFit, ForLearning
from camels_train.data.table import totals
from camels_train.data.table.header import (
    ROWS_SEARCHED,
    Header,
    Rows,
    best_header,
    find,
    first_data_row,
    key,
)
from camels_train.data.table.sheet import Sheet
from camels_train.errors import UserError
from camels_train.messages import listed

LABEL_NAMES = ("label", "labels", "class", "target", "y")
TASK_NAMES = ("task", "task_id")
_Key = TypeVar("_Key")


def names_in(setting: str) -> list[str]:
    return [name.strip() for name in setting.split(",") if name.strip()]


class Layout(NamedTuple):
    """Of a run's first table, by which later ones without a header are read."""

    header: Sequence[str] = ()
    label: str = ""
    is_numbered: bool = False  # since it had no header itself
    has_codes: bool = False  # whether the user said that its labels are classes, as 2.1 may be
    is_named: bool = False  # whether its format named the classes, as a ClassLabel does


@dataclass(frozen=True)
class Expected:
    """What is known of a file's columns before it is read."""

    settings: DataSettings
    inputs: InputFormat | None
    is_test: bool = False
    for_fit: ForFit | None = None
    for_learning: ForLearning | None = None
    classes: Sequence[str] = ()  # that the model has
    are_classes: bool = False  # whether the user said that the labels are
    adds_classes: bool = False  # whether the rows are to be learned
    is_query: bool = False
    streams: bool = False  # whether a long file is read in pieces

    @cached_property
    def layout(self) -> Layout:
        return Layout(**(self.inputs and self.inputs.layout) or {})

    @cached_property
    def has_no_header(self) -> bool:
        return self.settings.no_header or self.layout.is_numbered

    @cached_property
    def columns(self) -> list[str]:
        return (self.inputs and self.inputs.columns) or []

    @cached_property
    def given_label(self) -> str:
        """A run whose labels were the names of folders has no such column."""
        given, inputs = self.settings.label_column, self.inputs
        are_folders = given == FOLDER_NAMES and inputs and inputs.takes_images and not inputs.layout
        return "" if are_folders else given

    @cached_property
    def labels(self) -> list[str]:
        given = self.given_label
        return [given] if given else [*filter(None, [self.layout.label]), *LABEL_NAMES]

    @cached_property
    def _texts(self) -> set[str]:
        settings, kinds = self.settings, (self.inputs and self.inputs.kinds) or {}
        names = [*TASK_NAMES, settings.task_column]
        names += names_in(settings.category_columns)
        names += [name for name, kind in kinds.items() if kind["kind"] in ("category", "text")]
        if self.for_fit:
            names += [self.for_fit.text_column, *names_in(self.for_fit.text_columns)]
        return set(map(key, names + (self.labels if settings.target != "regression" else [])))

    def is_stated_as_number(self, name: str) -> bool:
        return any(find([name], given) for given in names_in(self.settings.number_columns))

    def is_text(self, name: str) -> bool:
        """Whether the column holds names, even if they look like numbers."""
        return key(name) in self._texts

    def has_no_amounts(self, name: str) -> bool:
        return self.is_text(name) or key(name) in map(key, names_in(self.settings.ignore_columns))

    def by_position(self, names: list[str]) -> list[str]:
        """A file without a header has the first file's columns, or just some known part of them."""
        first = list(self.layout.header)
        unlabelled = [name for name in first if name != self.layout.label]
        choices = first, unlabelled, self.columns, [*self.columns, self.labels[0]]
        return next((own for own in choices if self.columns and len(own) == len(names)), names)


def choose_header(
    path: object,
    tops: Mapping[_Key, Rows],
    expected: Expected,
    unit: str,
    most_votes: int = ROWS_SEARCHED,
) -> tuple[_Key, Header]:
    """``tops`` are ways to read a file's first rows: with each delimiter, or from each sheet."""
    names = set(map(key, [*expected.labels, *expected.columns]))
    found = {
        way: first_data_row(rows) if expected.has_no_header else best_header(rows, names)
        for way, rows in tops.items()
    }
    if not (headers := {way: header for way, header in found.items() if header}):
        raise UserError(f"{path} is empty.")
    way = max(headers, key=lambda w: (headers[w].rank[0], min(headers[w].rank[1], most_votes)))
    header = headers[way]
    if header.looks_like_data and not (expected.columns and {*expected.columns} <= {*header.names}):
        raise UserError(
            f"{path}: {unit} {header.row + 1} looks like data, not like a header: "
            f"{listed(header.names)}. Give --no-header, with which the last column is the label "
            "unless --label-column gives another's number. "
            "If it is the header, name a column label."
        )
    if expected.has_no_header:
        header = replace(header, names=expected.by_position(header.names))
    return way, header


def _repeats_the_header(frame: pd.DataFrame) -> list[int]:
    """The rows where files were joined."""

    def is_header(row: int) -> bool:
        cells = (labels.plain(str(cell)) for cell in frame.iloc[row].tolist())
        return bool(2 * sum(map(operator.eq, cells, frame.columns)) > frame.shape[1])

    words = [name for name, kind in frame.dtypes.items() if kind in ("str", object)]
    if not (words := [name for name in words if not name.startswith("Unnamed: ")]):
        return []
    name = words[-1]
    rows = np.flatnonzero(frame[name].astype("str").str.strip() == name)
    return [row for row in rows.tolist() if is_header(row)]


def drop_clutter(sheet: Sheet) -> Sheet:
    """Blank rows, and the header again where files were joined."""
    frame: pd.DataFrame = sheet.frame
    first = frame.iloc[:, 0]
    is_clutter = first.isna().to_numpy(copy=True)
    if first.dtype == "str":
        is_clutter |= first.str.isspace().to_numpy()
    is_clutter[is_clutter] = frame.iloc[is_clutter, 1:].isna().all(axis=1)
    is_clutter[_repeats_the_header(frame)] = True
    if is_clutter.any():
        sheet.keep(~is_clutter)
    return sheet


def drop_totals(sheet: Sheet) -> Sheet:
    if (count := len(sheet.frame)) > 1 and totals.are_in_last_row(sheet.frame, sheet.mark):
        sheet.notes.append(f"Left out: {sheet.unit} {sheet.frame.index[-1]}, which has totals.")
        sheet.keep(np.arange(count) < count - 1)
    return sheet
