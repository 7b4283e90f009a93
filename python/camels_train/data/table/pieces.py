"""One sheet from the pieces of a long file."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import pandas as pd

from camels_train import sharing
from camels_train.config.options import changed
from camels_train.data import limits
from camels_train.data.table import long_frame, numbers
from camels_train.data.table.layout import Expected
from camels_train.data.table.long_frame import LongFrame
from camels_train.data.table.sheet import Sheet

# Goes through the file, and gives for each piece a function that parses it.
Cutter = Callable[[Expected], Iterable[Callable[[], Sheet]]]


@dataclass
class _Parsed:
    sheet: Sheet  # which can be sent to another process, as it lacks `as_written`
    respelt: set[str]  # the columns that had it


def _parse(piece: Callable[[], Sheet]) -> _Parsed:
    sheet = piece()
    respelt = set(filter(sheet.has_lost_spelling, sheet.header))
    sheet.as_written = {}
    return _Parsed(sheet, respelt)


def _written(name: str, piece: Callable[[], Sheet]) -> pd.Series:
    sheet = piece()
    if name not in sheet.frame:
        sheet.add_empty(name)
    sheet.restore_spelling(name)
    return sheet.frame[name]


def _column_as_written(cut: Cutter, expected: Expected, name: str) -> pd.Series:
    return long_frame.joined(list(sharing.each(partial(_written, name), cut(expected))))


def read(cut: Cutter, expected: Expected) -> Sheet:
    frame, respelt = LongFrame(), set[str]()
    sheets: list[Sheet] = []  # without their cells
    headers: list[set[str]] = []

    def frames() -> Iterator[pd.DataFrame]:
        rows = 0
        for parsed in sharing.each(_parse, cut(expected)):
            sheet = parsed.sheet
            rows += len(sheet.frame)
            limits.check(sheet.name, rows, limits.ROWS, "rows or more", limits.IN_STAGES)
            yield sheet.frame
            for name, size in frame.sizes.most_common(1):
                unit = f"bytes or more in the column {name!r}"
                limits.check(sheet.name, size, limits.COLUMN_BYTES, unit, limits.IN_STAGES)
            respelt.update(parsed.respelt)
            headers.append(set(sheet.header))
            sheet.frame = pd.DataFrame()
            sheets.append(sheet)
            if sheet.problems:  # so that a fault near the top is reported at once
                return

    frame.extend(frames())
    # A decimal mark that one piece shows holds for all.
    marked = next((each for each in sheets if each.is_mark_known), sheets[0])
    if any(each.mark != marked.mark for each in sheets):
        word = next(word for word, mark in numbers.MARKS.items() if mark == marked.mark)
        return read(cut, replace(expected, settings=changed(expected.settings, decimal=word)))

    # Whole numbers become floats beside the empty cells of a piece that lacks their column.
    respelt |= set(frame.columns) - set.intersection(*headers)
    whole = replace(
        marked,
        frame=frame,
        problems=sheets[-1].problems,
        named=set().union(*(each.named for each in sheets)),
        as_written={
            place: partial(_column_as_written, cut, expected, name)
            for place, name in enumerate(frame.columns)
            if name in respelt
        },
    )
    whole.repeated = list(dict.fromkeys(name for each in sheets for name in each.repeated))
    return whole
