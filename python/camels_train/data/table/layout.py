"""What stands around the cells in a file that people wrote: the header, blank rows and totals."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
import pandas as pd

from camels_train.config.settings import DataSettings
from camels_train.data.inputs import InputFormat
from camels_train.data.messages import listed
from camels_train.data.table import numbers
from camels_train.data.table.header import Header, Rows, best_header, first_data_row, key
from camels_train.data.table.sheet import Sheet, is_text
from camels_train.errors import UserError

LABEL_NAMES = ("label", "labels", "class", "target", "y")
TASK_NAMES = ("task", "task_id")
_TOTALS = ("total", "totals", "grand total", "sum")
_Key = TypeVar("_Key")


def names_in(setting: str) -> list[str]:
    return [name.strip() for name in setting.split(",") if name.strip()]


@dataclass(frozen=True)
class Expected:
    """What is known of a file's columns before it is read."""

    settings: DataSettings
    inputs: InputFormat | None

    @cached_property
    def layout(self) -> dict[str, list[str]]:
        return (self.inputs and self.inputs.layout) or {}

    @cached_property
    def has_no_header(self) -> bool:
        return self.settings.no_header or bool(self.layout.get("numbered"))

    @cached_property
    def columns(self) -> list[str]:
        return (self.inputs and self.inputs.columns) or []

    @cached_property
    def labels(self) -> list[str]:
        given = self.settings.label_column
        return [given] if given else [*self.layout.get("label", ()), *LABEL_NAMES]

    @cached_property
    def _texts(self) -> set[str]:
        settings, kinds = self.settings, (self.inputs and self.inputs.kinds) or {}
        names = [*TASK_NAMES, settings.task_column]
        names += names_in(settings.category_columns)
        names += [name for name, kind in kinds.items() if kind["kind"] == "category"]
        return set(map(key, names + (self.labels if settings.target == "classes" else [])))

    def is_text(self, name: str) -> bool:
        """Whether the column holds names, even if they look like numbers."""
        return key(name) in self._texts

    def has_no_amounts(self, name: str) -> bool:
        return self.is_text(name) or key(name) in map(key, names_in(self.settings.ignore_columns))

    def by_position(self, names: list[str]) -> list[str]:
        """A file without a header has the first file's columns, or just some known part of them."""
        first, label = self.layout.get("header", []), self.layout.get("label", [])
        unlabelled = [name for name in first if name not in label]
        choices = first, unlabelled, self.columns, [*self.columns, self.labels[0]]
        return next((own for own in choices if self.columns and len(own) == len(names)), names)


def choose_header(
    path: object, tops: Mapping[_Key, Rows], expected: Expected, unit: str
) -> tuple[_Key, Header]:
    """``tops`` are ways to read a file's first rows: with each delimiter, or from each sheet."""
    names = set(map(key, [*expected.labels, *expected.columns]))
    if not expected.settings.label_column and "y" not in expected.columns:
        names.discard("y")  # which is more often a yes
    found = {
        way: first_data_row(rows) if expected.has_no_header else best_header(rows, names)
        for way, rows in tops.items()
    }
    if not (headers := {way: header for way, header in found.items() if header}):
        raise UserError(f"{path} is empty.")
    way, header = max(headers.items(), key=lambda item: item[1].rank)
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


def mark_of(frame: pd.DataFrame, parsed_with: str | None = None) -> str | None:
    """The decimal mark that a frame's text shows, or else its fractions."""
    columns = [cells for _, cells in frame.items()]
    texts = [
        cell
        for cells in filter(is_text, columns)
        for cell in cells.iloc[:: 1 if parsed_with else len(cells) // 10_000 + 1].tolist()
        if isinstance(cell, str) and ("." in cell or "," in cell)
    ]
    if not texts:
        return None
    floats = (cells for cells in columns if cells.dtype == float)
    has_fractions = parsed_with and any((cells % 1 > 0).any() for cells in floats)
    proven = numbers.proven_mark(pd.Series(texts, dtype="str"))
    return proven or (parsed_with if has_fractions else None)


def drop_clutter(sheet: Sheet) -> Sheet:
    """Blank rows, the header again where files were joined, and a last row of totals."""
    frame = sheet.frame
    first = frame.iloc[:, 0]
    is_clutter = first.isna().to_numpy(copy=True)
    if first.dtype == "str":
        is_clutter |= first.str.isspace().to_numpy()
    is_clutter[is_clutter] = frame.iloc[is_clutter, 1:].isna().all(axis=1)
    if is_text(last := frame.iloc[:, -1]) and is_text(first):
        for row in np.flatnonzero(last == last.name):
            cells = (str(cell).strip() for cell in frame.iloc[row].tolist())
            is_clutter[row] = 2 * sum(cell in frame.columns for cell in cells) > frame.shape[1]
    for row in np.flatnonzero(~is_clutter)[-1:]:
        for column, cell in frame.iloc[row].dropna().iloc[:1].items():
            if key(str(cell)).rstrip(":") in _TOTALS and (frame[column] == cell).sum() == 1:
                is_clutter[row] = True
                sheet.notes.append(f"Left out: {sheet.unit} {frame.index[row]}, which has totals.")
    if is_clutter.any():
        sheet.keep(~is_clutter)
    return sheet
