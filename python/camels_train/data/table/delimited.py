"""CSV files, as people and spreadsheets save them."""

import csv
import itertools
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from camels_train.data.labels import NO_VALUE
from camels_train.data.messages import counted
from camels_train.data.table import header as headers
from camels_train.data.table import numbers, row_checks
from camels_train.data.table.layout import Expected, choose_header, drop_clutter
from camels_train.data.table.sheet import Sheet
from camels_train.data.table.text_file import TextFile
from camels_train.errors import UserError

# In a tie the earlier one wins, as commas may be decimal marks.
_DELIMITERS = "\t;|,"
_HEAD_CHARACTERS, _FEWEST_HEAD_LINES = 2**15, 120


def _head(file: TextFile) -> list[str]:
    lines, size = [], 0
    for line in itertools.islice(file.lines(), headers.ROWS_SEARCHED):
        lines.append(line)
        if (size := size + len(line)) > _HEAD_CHARACTERS and len(lines) > _FEWEST_HEAD_LINES:
            break
    if "\0" in lines[0]:
        raise UserError(f"{file.path} is not a text file. If it is text, give its --encoding.")
    return lines


def _rows(lines: list[str], delimiter: str) -> list[list[str]]:
    try:
        return list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    except csv.Error:  # under the wrong delimiter, a wide row is one huge cell
        return []


def _parse(file: TextFile, **options: Any) -> pd.DataFrame:
    # Only a path is parsed on all cores. The warnings are of mixed columns, which a Sheet takes.
    with file.binary() as stream, warnings.catch_warnings(action="ignore"):
        return pd.read_csv(
            stream if file.unpack else file.path,
            encoding=file.encoding,
            compression=None,
            header=None,
            index_col=False,
            keep_default_na=False,
            skip_blank_lines=False,
            **options,
        )


def _options(
    names: list[str], rows: list[list[str]], expected: Expected
) -> tuple[dict[str, Any], list[int], str | None]:
    """What the first rows show: how to parse, the columns of numbers, and any decimal mark.

    Each option slows pandas, so none is given without need.
    """
    # Labels and categories keep their spelling: 007 is not 7, and NA may be a class.
    spelt = [column for column, name in enumerate(names) if expected.is_text(name)]
    if expected.has_no_header and expected.settings.target == "classes" and not expected.columns:
        spelt.append(len(names) - 1)
    rest = [
        c for c, name in enumerate(names) if c not in spelt and not expected.has_no_amounts(name)
    ]
    cells = {(column, row[column]) for row in rows for column in rest if not row[column].isdigit()}
    words, mark = numbers.survey(cells)
    amounts = [column for column in rest if column not in words]
    options: dict[str, Any] = {"dtype": dict.fromkeys(spelt, "str") or None, "na_values": [""]}
    if gaps := {cell for c, cell in cells if c not in words and cell.lower() in NO_VALUE} - {""}:
        every = range(max(map(len, rows)))
        options["na_values"] = {c: ["", *(gaps if c in amounts else ())] for c in every}
    return options, amounts, mark


def read(path: Path, expected: Expected) -> Sheet:
    file = TextFile(path, expected.settings.encoding)
    lines = _head(file)
    tops = {each: _rows(lines, each) for each in _DELIMITERS if each in "".join([*lines, ","])}
    delimiter, header = choose_header(path, tops, expected, "line")
    skip, width = header.row + 1, len(header.names)
    body = [row for row in tops[delimiter][skip:] if headers.fits(row, width)]
    options, amounts, mark = _options(header.names, body, expected)
    mark = numbers.MARKS.get(expected.settings.decimal, mark)
    usual = "," if delimiter == ";" else "."
    columns = range(max([width, *map(len, body)]))
    tally = row_checks.tally(file, delimiter)
    is_spaced = any(line.startswith(" ") or f"{delimiter} " in line for line in lines)
    parse = partial(
        _parse,
        file,
        sep=delimiter,
        skiprows=skip,
        names=columns,
        skipinitialspace=is_spaced or tally.has_spaced_quotes or file.encoding != "utf-8",
        decimal=mark or usual,
        **options,
    )
    try:
        frame = parse()
    except pd.errors.ParserError:
        frame = None
    is_narrow = frame is not None and frame.iloc[:, width:].isna().all(axis=None)
    starts = tally.starts(tops[delimiter][:skip], frame) if is_narrow else None
    misfits: dict[int, int] = {}
    if starts is None:
        starts, misfits = row_checks.walk(file, delimiter, skip, width)
    if (
        tally.joins_rows(width)
        and (joined := np.flatnonzero(np.diff([*starts, tally.lines + 1]) > 1)).size
    ):
        warnings.warn(
            f"{path}: quotes join line {starts[joined[0]]} to the lines after it, which look like "
            "rows of their own. If they are, mend the quotes.",
            stacklevel=1,
        )
    if frame is None:  # some rows are too long, if only by empty cells
        frame = (parse := partial(parse, usecols=columns))()
    if mark is None:
        mark = numbers.mark_of(frame[amounts], usual)
        frame = frame if mark in (None, usual) else parse(decimal=mark)
    frame = frame.iloc[:, :width].set_axis(header.names, axis=1).set_axis(starts)
    frame = frame.drop(index=list(misfits)) if misfits else frame
    sheet = Sheet(str(path), frame, "line", mark or usual, mark is not None, file.notes)
    sheet.settings_read = ("encoding", "no_header")
    if misfits:
        line, count = next(iter(misfits.items()))
        more = f" ({len(misfits):,} such lines)" if len(misfits) > 1 else ""
        advice = " If rows start with their names, so must the header." if frame.empty else ""
        sheet.problems.append(
            f"line {line}: {counted(count, 'cell')}, where the table has {width}{more}.{advice}"
        )
    return drop_clutter(sheet)
