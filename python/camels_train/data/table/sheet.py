"""A table's cells, whatever they were read from, and its columns as values."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from camels_train.data import labels
from camels_train.data.inputs import FLOAT32_MAX, Array
from camels_train.data.table import dates, numbers
from camels_train.data.table.long_frame import LongFrame


def _as_text(cells: pd.Series, mark: str) -> pd.Series:
    def written(cell: object) -> str:
        if not isinstance(cell, float):
            return str(cell)
        return str(cell).removesuffix(".0").replace(".", mark)

    if cells.dtype in ("float32", "Float32"):  # whose 2.1 would widen to 2.0999999
        cells = cells.astype("str").astype(float)
    return cells.astype(object).map(written, na_action="ignore").astype("str")


def is_text(cells: pd.Series) -> bool:
    return not types.is_numeric_dtype(cells) and not types.is_datetime64_any_dtype(cells)


@dataclass
class Sheet:
    """What is wrong with a cell goes into ``problems``, so that one error can name it all."""

    name: str
    frame: pd.DataFrame | LongFrame  # its index has each row's number in the file
    unit: str = "row"
    mark: str = "."
    is_mark_known: bool = False
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    settings_read: tuple[str, ...] = ()
    folder: Path | None = None  # that the file lies in
    named: set[str] = field(default_factory=set)  # columns that the format says are of classes
    omits_gaps: bool = False  # whether an empty cell may have no key, as in JSON
    # For the position of each column that may have lost something, what gives it as written.
    # Parsing makes 7 of 007, and floats of long whole numbers that stand beside an empty cell.
    as_written: Mapping[int, Callable[[], pd.Series]] = field(default_factory=dict)
    _coded: dict[str, tuple[Array, pd.Series]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        names = [labels.tidy(str(name)) for name in self.frame.columns]
        names = [name or f"Unnamed: {position}" for position, name in enumerate(names)]
        self._positions = {name: n for n, name in reversed(list(enumerate(names)))}
        self.repeated = [name for name, count in Counter(names).items() if count > 1]
        if isinstance(self.frame, LongFrame):  # whose pieces were sheets
            return
        self.frame = self.frame.set_axis(names, axis=1)
        if not self.frame.columns.is_unique:
            self.frame = self.frame.loc[:, ~self.frame.columns.duplicated()]
        for name, kind in self.frame.dtypes.items():
            if types.is_timedelta64_dtype(kind):
                self.frame[name] = self.frame[name].dt.total_seconds()

    @property
    def header(self) -> list[str]:
        return list(self.frame.columns)

    @property
    def is_long(self) -> bool:
        return isinstance(self.frame, LongFrame)

    def release(self) -> None:
        """Frees what only reading its columns needed. That may be the whole file."""
        self.as_written = {}
        self._coded.clear()
        if isinstance(self.frame, LongFrame):
            self.frame.release()

    def equals(self, other: "Sheet") -> bool:
        own, theirs = self.frame, other.frame
        is_alike = len(own) == len(theirs) and self.header == other.header
        return is_alike and all(own[name].equals(theirs[name]) for name in self.header)

    def place(self, row: int, column: str) -> str:
        return f"{self.unit} {self.frame.index[row]}, column {column!r}"

    def keep(self, rows: Array) -> None:
        if isinstance(self.frame, LongFrame):
            self.frame.keep(rows)
        else:
            self.frame = self.frame[rows]
        self._coded.clear()

    def add_empty(self, column: str) -> None:
        self.put(column, pd.Series(index=self.frame.index, dtype="str"))

    def put(self, column: str, cells: Any, instead_of: Sequence[str] = ()) -> None:
        if isinstance(self.frame, LongFrame):
            self.frame.put(column, cells, instead_of)
        else:
            self.frame = self.frame.drop(columns=list(instead_of)).assign(**{column: cells})
        self._coded.pop(column, None)

    def without(self, column: str, words: Sequence[str]) -> "Sheet":
        """That column alone, in which those words are empty cells. It shares the problems."""
        cells = self.frame[column]
        if is_text(cells):
            cells = cells.mask(self.text(column).str.strip().isin(words))
        return replace(self, frame=cells.to_frame(), _coded={})

    def rename(self, column: str, name: str) -> None:
        self.frame = self.frame.rename(columns={column: name})
        self._positions[name] = self._positions.pop(column)

    def has_lost_spelling(self, column: str) -> bool:
        return self._positions.get(column) in self.as_written

    def restore_spelling(self, column: str) -> None:
        """For a column that has turned out to hold names."""
        if self.has_lost_spelling(column):
            self.put(column, self.as_written[self._positions.pop(column)]())

    def fault(self, is_bad: Array, column: str, fault: str, advice: str) -> None:
        if count := int(is_bad.sum()):
            cell = self.frame[column].iloc[row := int(is_bad.argmax())]
            shown = "an empty cell" if pd.isna(cell) else repr(str(cell)[:40])
            more = f" ({count:,} such cells)" if count > 1 else ""
            self.problems.append(f"{self.place(row, column)}: {shown} {fault}{more}. {advice}")

    def text(self, column: str) -> pd.Series:
        cells = self.frame[column]
        return cells if cells.dtype == "str" else _as_text(cells, self.mark)

    def coded(self, column: str) -> tuple[Array, pd.Series]:
        """For each row a place among the distinct cells, or -1 if it is empty; and those cells."""
        if column not in self._coded:
            if self.is_long and len(self._coded) > 1:
                del self._coded[next(iter(self._coded))]
            cells = self.frame[column]
            codes, distinct = pd.factorize(self.text(column) if cells.dtype == object else cells)
            texts = pd.Series(distinct)
            texts = texts if texts.dtype == "str" else _as_text(texts, self.mark)
            self._coded[column] = codes.astype(np.int32), texts
        return self._coded[column]

    def _each(self, column: str, find: Callable[[pd.Series], pd.Series], empty: object) -> Array:
        codes, distinct = self.coded(column)
        found: Array = np.append(find(distinct).to_numpy(), np.array(empty))[codes]
        return found

    def labels(
        self, column: str, known: Sequence[str] = (), are_classes: bool = False
    ) -> labels.Labels:
        self.restore_spelling(column)
        codes, distinct = self.coded(column)
        return labels.parse(
            distinct.tolist(), codes, lambda row: self.place(row, column), known, are_classes
        )

    def numbers(self, column: str, advice: str | None) -> Array:
        """NaN where there is none. Without ``advice``, other text counts as an empty cell."""
        cells = self.frame[column]
        if types.is_numeric_dtype(cells) and not types.is_complex_dtype(cells):
            is_numpy = isinstance(cells.dtype, np.dtype)
            values: Array = cells.to_numpy() if is_numpy else cells.to_numpy(float, na_value=np.nan)
        else:
            values = self._numbers_in_text(column, advice)
        if values.dtype.kind == "f":
            is_huge = np.abs(values) > np.float32(FLOAT32_MAX)
            self.fault(is_huge, column, "is not finite in float32", "Mend it, or empty the cell.")
        return values

    def _numbers_in_text(self, column: str, advice: str | None) -> Array:
        other = numbers.OTHER_MARK[self.mark]
        values = self._each(column, lambda cells: numbers.parse(cells, self.mark), np.nan)
        is_bad = np.isnan(values) & ~self._each(column, numbers.is_missing, True)
        if self.coded(column)[1].str.contains(other, regex=False).any():
            otherwise = self._each(column, lambda cells: numbers.parse(cells, other), np.nan)
            is_other = is_bad & ~np.isnan(otherwise)
            fault = f"has {other!r} as its decimal mark, and the file {self.mark!r}"
            self.fault(is_other, column, fault, "Use one, or give --decimal.")
            is_bad &= ~is_other
            if not self.is_mark_known:
                fault = f"may have a decimal mark, or a {other!r} between thousands"
                advice_on_marks = "Give --decimal point or --decimal comma."
                self.fault(np.abs(values) > np.abs(otherwise), column, fault, advice_on_marks)
        if advice:
            self.fault(is_bad, column, "is not a number", advice)
        return values

    def dates(
        self, column: str, given: str | None, known: str | None, advice: str
    ) -> tuple[Array, str | None]:
        """Seconds since 1970, and the order of day and month. Cells overrule a ``known`` one."""
        cells = self.frame[column]
        if types.is_datetime64_any_dtype(cells):
            return dates.seconds(cells).to_numpy(float, na_value=np.nan), known
        if (plain := dates.parse_iso(self.text(column))) is not None:
            return plain.to_numpy(), known
        order = given or dates.proven_order(self.coded(column)[1]) or known
        values = self._each(column, lambda text: dates.parse(text, order or "day-first"), np.nan)
        is_bad = np.isnan(values) & ~self._each(column, numbers.is_missing, True)
        if order is None:
            is_unclear = self._each(column, dates.needs_an_order, False)
            flag = "Give --dates day-first, month-first or year-first."
            self.fault(is_unclear, column, "could be read in several orders", flag)
            is_bad &= ~is_unclear
        self.fault(is_bad, column, f"is not a {order + ' ' if order else ''}date", advice)
        return values, order
