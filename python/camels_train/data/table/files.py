"""A sheet from any of the formats that tables come in."""

import json
import lzma
import zipfile
import zlib
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow
from pyarrow import parquet
from python_calamine import CalamineError

from camels_train.data import limits
from camels_train.data.formats import table_format
from camels_train.data.messages import listed, refuse
from camels_train.data.table import delimited, header, numbers
from camels_train.data.table.layout import Expected, choose_header, drop_clutter, mark_of
from camels_train.data.table.sheet import Sheet
from camels_train.data.table.text_file import TextFile
from camels_train.errors import UserError

_DAMAGE = (
    EOFError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    CalamineError,
    pyarrow.ArrowException,
)


def from_frame(name: str, frame: Any, expected: Expected, unit: str = "row") -> Sheet:
    mark = numbers.MARKS.get(expected.settings.decimal)
    mark = mark or mark_of(frame.loc[:, [not expected.has_no_amounts(str(c)) for c in frame]])
    return Sheet(name, frame.infer_objects(), unit, mark or ".", mark is not None)


def with_plain_index(frame: Any, first: int = 0) -> pd.DataFrame:
    """An index with a name, such as the time, becomes a column."""
    if not isinstance(frame, pd.DataFrame):  # of another library
        frame = pd.DataFrame({name: list(frame[name]) for name in frame.columns})
    named = [name for name in frame.index.names if name is not None and name not in frame]
    frame = frame.reset_index(named) if named else frame
    return frame.set_axis(pd.RangeIndex(first, first + len(frame)))


def _parquet(path: Path, expected: Expected) -> Sheet:
    with path.open("rb") as file:
        size = parquet.read_metadata(file)
        limits.check(path, size.num_rows * size.num_columns, limits.CELLS, "cells")
        return from_frame(str(path), with_plain_index(pd.read_parquet(file), first=1), expected)


def _json_lines(path: Path, expected: Expected) -> Sheet:
    file, problems = TextFile(path, expected.settings.encoding), []
    records: dict[int, Any] = {}
    for number, line in enumerate(file.lines(), start=1):
        try:
            if line.strip() and not isinstance(records.setdefault(number, json.loads(line)), dict):
                raise ValueError("it is another kind of value")
        except (ValueError, RecursionError) as error:
            problems.append(f"line {number} is not a JSON object ({getattr(error, 'msg', error)}).")
    refuse(path, problems)
    frame = pd.json_normalize(list(records.values())).set_axis(list(records))
    sheet = from_frame(str(path), frame, expected, "line")
    sheet.notes, sheet.settings_read = file.notes, ("encoding",)
    return sheet


def _workbook(path: Path, expected: Expected) -> Sheet:
    if zipfile.is_zipfile(path):
        limits.check(path, limits.unpacked_size(path), limits.CSV_BYTES, "bytes, unpacked")
    with pd.ExcelFile(path, engine="calamine") as book:
        names, given = book.sheet_names, expected.settings.sheet
        if not (chosen := header.find(names, given) if given else names):
            raise UserError(f"{path} has no sheet named {given!r}. Its sheets: {listed(names)}.")
        grids = book.parse(chosen, header=None, dtype=object, keep_default_na=False, na_values=[""])
    tops = {
        name: grid.head(header.ROWS_SEARCHED).fillna("").astype(str).to_numpy().tolist()
        for name, grid in grids.items()
    }
    # Of several sheets with the expected columns, the first is taken, not the longest.
    first = min((len(rows) for rows in tops.values() if len(rows) > 20), default=20)
    name = choose_header(path, {n: rows[:first] for n, rows in tops.items()}, expected, "row")[0]
    found = choose_header(path, {name: tops[name]}, expected, "row")[1]
    body = grids[name].iloc[found.row + 1 :]
    body = body.set_axis(body.index + 1).set_axis(
        [*found.names, *[""] * (body.shape[1] - len(found.names))], axis=1
    )
    sheet = from_frame(str(path), body, expected)
    sheet.settings_read = ("sheet", "no_header")
    if len(chosen) > 1:
        sheet.notes.append(f"Read the sheet {name!r}. --sheet names another: {listed(names)}.")
    return drop_clutter(sheet)


_READERS = {"csv": delimited.read, "jsonl": _json_lines, "parquet": _parquet, "excel": _workbook}


def read(path: Path, expected: Expected) -> Sheet:
    if (kind := table_format(path)) is None:
        raise UserError(f"{path} must be a table: CSV, Excel, Parquet or JSON Lines.")
    try:
        return _READERS[kind](path, expected)
    except UnicodeError as error:
        raise UserError(f"{path} is not in that encoding ({error}). See --encoding.") from error
    except (*_DAMAGE, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise UserError(
            f"{path} is damaged, or not what its name says ({error!s:.200})."
        ) from error
