"""CSV files, as people and spreadsheets save them."""

import csv
import io
import itertools
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow.csv

from camels_train.data.labels import NO_VALUE
from camels_train.data.table import header as headers
from camels_train.data.table import numbers, quotes, text_file
from camels_train.data.table.layout import Expected, choose_header, drop_clutter, drop_totals
from camels_train.data.table.sheet import Sheet
from camels_train.data.table.text_file import LongText, TextFile
from camels_train.errors import UserError
from camels_train.messages import counted

# In a tie the earlier one wins, as commas may be decimal marks.
_DELIMITERS = "\t;|,"
_HEAD_CHARACTERS, _FEWEST_HEAD_LINES = 2**15, 120


def _head(file: TextFile) -> list[str]:
    lines, size = [], 0
    for line in itertools.islice(file.lines(), headers.ROWS_SEARCHED):
        lines.append(line)
        if (size := size + len(line)) > _HEAD_CHARACTERS and len(lines) > _FEWEST_HEAD_LINES:
            break
    if lines and "\0" in lines[0]:
        raise UserError(f"{file.path} is not a text file. If it is text, give its --encoding.")
    return lines


def names_two_of(file: TextFile, columns: Collection[str]) -> bool:
    """Whether the first line is a header with two of these names."""
    names = re.split(f"[{_DELIMITERS}]", next(file.lines(), "").replace('"', ""))
    return len(set(map(headers.key, names)) & set(map(headers.key, columns))) > 1


def _rows(lines: list[str], delimiter: str) -> list[list[str]]:
    try:
        return list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    except csv.Error:  # under the wrong delimiter, a wide row is one huge cell
        return []


def _lines_of(lines: list[str], delimiter: str, rows: int) -> list[str]:
    """The lines that the first rows take up. A quoted cell may span several."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for _ in range(rows):
        next(reader)
    return lines[: reader.line_num]


def _parse(file: TextFile, above: list[str], rows_above: int, **options: Any) -> pd.DataFrame:
    """The rows below the header, which ends the lines ``above``."""
    source: Any = io.BytesIO(file.data)
    # Only a path is parsed on all cores, but pandas miscounts the lines to skip if they end in CR.
    if file.is_plain and not any(line.endswith("\r") for line in above):
        source, options["skiprows"] = file.path, rows_above
    else:
        source.seek(len("".join(above).encode()))
    with warnings.catch_warnings(action="ignore"):  # of mixed columns, which a Sheet takes
        return pd.read_csv(
            source,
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
    if expected.has_no_header and expected.settings.target != "regression" and not expected.columns:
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


def _ragged_rows(
    file: TextFile, delimiter: str, skip: int, width: int, columns: int
) -> dict[int, int]:
    """How many cells each faulty row has, by its place below the ``skip`` rows at the top.

    pyarrow names the rows that do not have ``columns`` cells, and those must fit ``width``.
    """
    found = {}

    def note(row: pyarrow.csv.InvalidRow) -> str:
        (cells,) = _rows([row.text], delimiter) or [[row.text] * row.actual_columns]  # if huge
        # A blank row is no fault, and nor are empty cells at a row's end.
        filled = headers.filled_width(cells)
        if row.number > skip and filled and not headers.fits(cells, width):
            found[row.number - skip - 1] = len(cells) if len(cells) < width else filled
        return "skip"

    names = [str(column) for column in range(columns)]
    pyarrow.csv.read_csv(
        pyarrow.py_buffer(quotes.without_spaces_before(file.data)),
        # Rows have numbers only on one thread, and each must fit in a block.
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=2**24),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=note,
        ),
        pyarrow.csv.ConvertOptions(include_columns=["none"], include_missing_columns=True),
    )
    return found


class _Form(NamedTuple):
    """What the top of a file shows."""

    delimiter: str
    header: headers.Header
    body: list[list[str]]  # the first rows below it that fit


def _form_of(file: TextFile, expected: Expected) -> tuple[_Form, TextFile]:
    """Also the file with its quotes as CSV has them."""
    start = "".join([*_head(file), ","])
    files = {d: quotes.as_csv(file, d, expected.settings.quotes) for d in _DELIMITERS if d in start}
    tops = {each: _rows(_head(own), each) for each, own in files.items()}
    delimiter, header = choose_header(file.path, tops, expected, "line")
    rows = tops[delimiter][header.row + 1 :]
    body = [row for row in rows if headers.fits(row, len(header.names))]
    return _Form(delimiter, header, body), files[delimiter]


def read(file: TextFile, expected: Expected) -> Sheet:
    return drop_totals(_read(*_form_of(file, expected), expected))


def pieces(text: LongText, expected: Expected) -> Iterator[Callable[[], Sheet]]:
    form, start = _form_of(text.start(), expected)
    delimiter, given = form.delimiter, expected.settings.quotes

    def read_piece(piece: TextFile) -> Sheet:
        return _read(form, quotes.as_csv(piece, delimiter, given), expected)

    header = len(_lines_of(_head(start), delimiter, form.header.row + 1))
    completed = partial(quotes.completed, delimiter=delimiter, most=4 * text_file.PIECE_BYTES)
    for piece in text.pieces(header, None if given == "literal" else completed):
        yield partial(read_piece, piece)


def _read(form: _Form, file: TextFile, expected: Expected) -> Sheet:
    (delimiter, header, body), lines = form, _head(file)
    skip, width = header.row + 1, len(header.names)
    options, amounts, mark = _options(header.names, body, expected)
    mark = numbers.MARKS.get(expected.settings.decimal, mark)
    usual = "," if delimiter == ";" else "."

    above = _lines_of(lines, delimiter, skip)
    is_spaced = any(line.startswith(" ") or f"{delimiter} " in line for line in lines)
    has_quotes = b'"' in file.data
    parse = partial(
        _parse,
        file,
        above,
        skip,
        sep=delimiter,
        # pandas cuts some long rows without an error, so those get a column to show in.
        names=range(max([width + 1, *map(len, _rows(lines, delimiter)[skip:])])),
        skipinitialspace=is_spaced or has_quotes,
        decimal=mark or usual,
        **options,
    )
    try:
        frame = parse()
        has_long_rows = frame.iloc[:, width:].notna().any(axis=None)
    except pd.errors.ParserError:  # a quote is open, or a row is too long, if only by empty cells
        quotes.check(file, delimiter)
        parse = partial(parse, names=range(width), usecols=range(width))
        frame, has_long_rows = parse(), True
    if mark is None:
        mark = numbers.mark_of(frame[amounts], usual)
        frame = frame if mark in (None, usual) else parse(decimal=mark)

    # Each row is known by its first line. With fewer rows than lines, some cells span several.
    first_line = len(above) + file.skipped + 1
    starts = np.arange(len(frame)) + first_line
    if has_quotes and file.data.count(b"\n", 0, -1) + 1 != len(above) + len(frame):
        quotes.check(file, delimiter)
        breaks = quotes.line_breaks(file, frame)
        if expected.settings.quotes == "auto":
            quotes.refuse_joined_rows(file, frame, breaks, delimiter, width, first_line)
        starts += breaks.cumsum() - breaks
    misfits = {}
    # pandas pads a short row in silence, which leaves its last cell empty.
    ends_empty = frame[width - 1].isna()
    if has_long_rows or (ends_empty.any() and frame[ends_empty].notna().any(axis=None)):
        columns = len(body[0]) if body and not has_long_rows else width  # rows may end in ",,"
        ragged = _ragged_rows(file, delimiter, skip, width, columns)
        misfits = {starts[row]: count for row, count in ragged.items()}

    frame = frame.iloc[:, :width].set_axis(header.names, axis=1).set_axis(starts)
    frame = frame.drop(index=list(misfits)) if misfits else frame
    sheet = Sheet(str(file.path), frame, "line", mark or usual, mark is not None, file.notes)
    sheet.settings_read = ("encoding", "no_header", "quotes")

    def as_written(column: int) -> pd.Series:
        again = parse(dtype={column: "str"}, na_values=[""])
        return again[column].set_axis(starts)

    changed = (c for c, kind in enumerate(frame.dtypes) if kind != "str" or c in amounts)
    sheet.as_written = {column: partial(as_written, column) for column in changed}
    if misfits:
        line, count = next(iter(misfits.items()))
        more = f" ({len(misfits):,} such lines)" if len(misfits) > 1 else ""
        advice = " If rows start with their names, so must the header." if frame.empty else ""
        sheet.problems.append(
            f"line {line}: {counted(count, 'cell')}, where the table has {width}{more}.{advice}"
        )
    return drop_clutter(sheet)
