"""Whether each row of a CSV file has its cells and its quotes right.

pandas pads a short row in silence, and does not say which line a row came from.
"""

import csv
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from camels_train.data.table import header
from camels_train.data.table.text_file import TextFile
from camels_train.errors import UserError


def _count(content: bytes, character: str) -> int:
    return int(np.count_nonzero(np.frombuffer(content, np.uint8) == ord(character)))


class Tally(NamedTuple):
    """Counts of a file's bytes, which are quick to take and clear most files."""

    lines: int
    delimiters: int  # outside quotes
    has_spaced_quotes: bool

    def shows_full_rows(self, above: header.Rows, frame: pd.DataFrame) -> bool:
        each, blank = frame.shape[1] - 1, int(frame[frame[0].isna()].isna().all(axis=1).sum())
        spare = self.delimiters - sum(len(row) - 1 for row in above if row) - each * len(frame)
        # Blank rows may come with their delimiters, or without.
        return self.lines == len(above) + len(frame) and spare in (0, -each * blank)


def tally(file: TextFile, delimiter: str) -> Tally:
    ends, delimiters, is_quoted, is_spaced, block = 0, 0, 0, False, b""
    for block in file.blocks():
        pieces = block.split(b'"') if b'"' in block else [block]
        ends += _count(block, "\n")
        delimiters += _count(unquoted := b"".join(pieces[is_quoted::2]), delimiter)
        is_spaced |= len(pieces) > 1 and b" " in unquoted and f'{delimiter} "'.encode() in block
        is_quoted ^= (len(pieces) - 1) % 2
    return Tally(ends + (not block.endswith(b"\n")), delimiters, is_spaced)


def _holds_rows(cell: str, delimiter: str, width: int) -> bool:
    """As a cell does that runs from one stray quote to the next."""
    delimiters = cell.count("\n") * (width - 1)
    return delimiters > 2 and cell.count(delimiter) == delimiters


def walk(
    file: TextFile, delimiter: str, skip: int, width: int
) -> tuple[Sequence[int], dict[int, int]]:
    """Each row's first line, and the number of cells on each line that does not fit the header."""
    reader = csv.reader(file.lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
    starts, misfits, swallowing = [1], {}, []
    try:
        for cells in reader:
            line, size = starts[-1], len(cells)
            is_odd = size != width and len(starts) > skip and not header.fits(cells, width)
            if is_odd and (filled := header.filled_width(cells)):
                misfits[line] = size if size < width else filled
            if reader.line_num > line and any(_holds_rows(c, delimiter, width) for c in cells):
                swallowing.append(f"lines {line} to {reader.line_num}")
            starts.append(reader.line_num + 1)
    except csv.Error as error:
        raise UserError(f"{file.path}: line {starts[-1]}: check its quotes ({error}).") from error
    if swallowing:
        warnings.warn(
            f"{file.path}: {swallowing[0]} look like rows, and are read as one, since quotes join "
            "them. If that is wrong, mend the quotes.",
            stacklevel=1,
        )
    return starts[skip:-1], misfits
