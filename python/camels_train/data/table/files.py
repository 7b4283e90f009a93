"""A sheet from any of the formats that tables come in."""

import functools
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
from camels_train.data.messages import refuse
from camels_train.data.table import delimited, frames, workbook
from camels_train.data.table.layout import Expected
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


def _parquet(path: Path, expected: Expected) -> Sheet:
    with path.open("rb") as file:
        size = parquet.read_metadata(file)
        limits.check(path, size.num_rows * size.num_columns, limits.CELLS, "cells")
        frame = frames.with_plain_index(pd.read_parquet(file), 1)
        schema = parquet.read_schema(file)
        # pandas makes floats of whole numbers that stand beside an empty cell.
        whole = {field.name for field in schema if pyarrow.types.is_integer(field.type)}
    sheet = frames.to_sheet(str(path), frame, expected)

    def as_written(position: int) -> pd.Series | None:
        name = frame.columns[position]
        if name not in whole or frame[name].dtype != float:
            return None
        with path.open("rb") as file:
            cells = parquet.read_table(file, columns=[name])[name]
        return pd.Series(cells.cast(pyarrow.string()).to_pylist(), frame.index, "str")

    sheet.as_written = as_written
    return sheet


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
    sheet = frames.to_sheet(str(path), frame, expected, "line")
    sheet.notes, sheet.settings_read = file.notes, ("encoding",)

    @functools.cache
    def with_numbers_as_text() -> pd.DataFrame:
        decode = json.JSONDecoder(parse_int=str, parse_float=str).decode
        again = [decode(line) for line in file.lines() if line.strip()]
        return pd.json_normalize(again).set_axis(frame.index)

    def as_written(position: int) -> pd.Series | None:
        if frame.dtypes.iloc[position] not in (float, object):
            return None
        return with_numbers_as_text().iloc[:, position]

    sheet.as_written = as_written
    return sheet


def one_text_per_line(path: Path, column: str, expected: Expected) -> Sheet:
    file = TextFile(path, expected.settings.encoding)
    texts = {number: line for number, line in enumerate(file.lines(), 1) if line.strip()}
    refuse(path, [] if texts else ["it has no text."])
    frame = pd.DataFrame({column: pd.Series(texts)})
    return Sheet(str(path), frame, "line", notes=file.notes, settings_read=("encoding",))


_READERS = {
    "csv": delimited.read,
    "jsonl": _json_lines,
    "parquet": _parquet,
    "excel": workbook.read,
}


def read(path: Path, expected: Expected) -> Sheet:
    if (kind := table_format(path)) is None:
        raise UserError(f"{path} must be a table: CSV, Excel, Parquet or JSON Lines.")
    try:
        return _READERS[kind](path, expected)
    except (*_DAMAGE, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise UserError(
            f"{path} is damaged, or not what its name says ({error!s:.200})."
        ) from error
