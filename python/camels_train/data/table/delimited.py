"""CSV files, as people and spreadsheets save them."""

import csv
import itertools
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from camels_train.data.table import header as headers
from camels_train.data.table import numbers
from camels_train.data.table.layout import Expected, choose_header, drop_clutter, mark_of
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


def _count(content: bytes, character: str) -> int:
    return int(np.count_nonzero(np.frombuffer(content, np.uint8) == ord(character)))


def _is_regular(
    file: TextFile, delimiter: str, above: list[list[str]], frame: pd.DataFrame
) -> bool:
    """Whether counts alone show one full line for each row. pandas pads a short one in silence."""
    ends, delimiters, is_quoted, block = 0, 0, 0, b""
    for block in file.blocks():
        pieces = block.split(b'"') if b'"' in block else [block]
        ends += _count(block, "\n")
        delimiters += _count(b"".join(pieces[is_quoted::2]), delimiter)
        is_quoted ^= (len(pieces) - 1) % 2
    rows = len(frame) - int(frame[frame[0].isna()].isna().all(axis=1).sum())
    needed = sum(len(row) - 1 for row in above if row) + rows * (frame.shape[1] - 1)
    return delimiters == needed and ends + (not block.endswith(b"\n")) == len(above) + len(frame)


def _walk(
    file: TextFile, delimiter: str, skip: int, width: int
) -> tuple[Sequence[int], dict[int, int]]:
    """Each row's first line, and the number of cells on each line that does not fit the header."""
    reader = csv.reader(file.lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
    starts, misfits = [1], {}
    try:
        for index, cells in enumerate(reader):
            if index >= skip and not headers.fits(cells, width) and any(map(str.strip, cells)):
                misfits[starts[-1]] = (
                    len(cells) if len(cells) < width else headers.filled_width(cells)
                )
            starts.append(reader.line_num + 1)
    except csv.Error as error:
        raise UserError(f"{file.path}: line {starts[-1]}: check its quotes ({error}).") from error
    return starts[skip:-1], misfits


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
    found = {(column, row[column]) for row in rows for column in rest if not row[column].isdigit()}
    cells = pd.DataFrame(list(found), columns=["column", "text"]).astype({"text": "str"})
    is_missing = numbers.is_missing(cells["text"])
    words = set(cells["column"][~is_missing & ~numbers.is_number(cells["text"])])
    amounts = [column for column in rest if column not in words]
    options: dict[str, Any] = {"dtype": dict.fromkeys(spelt, "str") or None, "na_values": [""]}
    if gaps := set(cells["text"][is_missing & cells["column"].isin(amounts)]) - {""}:
        every = range(max(map(len, rows)))
        options["na_values"] = {c: ["", *(gaps if c in amounts else ())] for c in every}
    return options, amounts, numbers.proven_mark(cells["text"])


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
    parse = partial(
        _parse,
        file,
        sep=delimiter,
        skiprows=skip,
        names=columns,
        skipinitialspace=any(line[0] == " " or f"{delimiter} " in line for line in lines if line),
        decimal=mark or usual,
        **options,
    )
    try:
        frame = parse()
    except pd.errors.ParserError:
        frame = None
    starts: Sequence[int]
    misfits: dict[int, int]
    is_narrow = frame is not None and frame.iloc[:, width:].isna().all(axis=None)
    if is_narrow and _is_regular(file, delimiter, tops[delimiter][:skip], frame):
        starts, misfits = range(skip + 1, skip + 1 + len(frame)), {}
    else:
        starts, misfits = _walk(file, delimiter, skip, width)
    if frame is None:  # some rows are too long, if only by empty cells
        frame = (parse := partial(parse, usecols=columns))()
    if mark is None:
        mark = mark_of(frame[amounts], usual)
        frame = frame if mark in (None, usual) else parse(decimal=mark)
    frame = frame.iloc[:, :width].set_axis(header.names, axis=1).set_axis(starts)
    frame = frame.drop(index=list(misfits)) if misfits else frame
    sheet = Sheet(str(path), frame, "line", mark or usual, mark is not None, file.notes)
    sheet.settings_read = ("encoding", "no_header")
    for line, count in itertools.islice(misfits.items(), 1):
        more = f" ({len(misfits):,} such lines)" if len(misfits) > 1 else ""
        sheet.problems.append(f"line {line}: {count} cells, where the table has {width}{more}.")
    return drop_clutter(sheet)
