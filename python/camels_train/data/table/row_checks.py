"""Whether each row of a CSV file has its cells and its quotes right.

pandas pads a short row in silence, and does not say which line a row came from.
"""

import csv
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from camels_train.data.inputs import Array
from camels_train.data.table import header
from camels_train.data.table.text_file import TextFile
from camels_train.errors import UserError


class Tally(NamedTuple):
    """Counts of a file's bytes, which are quick to take and clear most files."""

    lines: int
    delimiters: int  # outside quotes
    open_lines: Array  # those, from 1, that end inside quotes
    open_cells: Array  # for each of those, the cells that it would have without quotes
    has_spaced_quotes: bool

    def starts(self, above: header.Rows, frame: pd.DataFrame) -> Sequence[int] | None:
        """Each row's first line, if the counts show that every row is full."""
        each, blank = frame.shape[1] - 1, int(frame[frame[0].isna()].isna().all(axis=1).sum())
        spare = self.delimiters - sum(len(row) - 1 for row in above if row) - each * len(frame)
        is_full = spare in (0, -each * blank)  # blank rows come with their delimiters, or without
        if not is_full or self.lines - len(self.open_lines) != len(above) + len(frame):
            return None
        lines = pd.RangeIndex(1, self.lines + 1)
        starts: Sequence[int] = lines.delete(self.open_lines)[len(above) :]
        return starts

    def joins_rows(self, width: int) -> bool:
        """Whether the lines inside quotes look like rows, as between two stray quotes."""
        return len(self.open_cells) > 1 and bool((self.open_cells == width).mean() > 0.9)


def tally(file: TextFile, delimiter: str) -> Tally:
    lines, delimiters, quotes_before, is_spaced, block = 0, 0, 0, False, b""
    open_lines, open_cells = [np.empty(0, int)], [np.empty(0, int)]
    for block in file.blocks():
        content = np.frombuffer(block, np.uint8)
        is_end, is_delimiter = content == ord("\n"), content == ord(delimiter)
        if quotes_before % 2 or b'"' in block:
            quotes, ends, places = map(np.flatnonzero, (content == ord('"'), is_end, is_delimiter))
            between_quotes = np.diff(places.searchsorted(quotes), prepend=0, append=len(places))
            delimiters += int(between_quotes[quotes_before % 2 :: 2].sum())
            is_open = (quotes_before + quotes.searchsorted(ends)) % 2 == 1
            open_lines.append(lines + 1 + np.flatnonzero(is_open))
            open_cells.append(np.diff(places.searchsorted(ends), prepend=0)[is_open] + 1)
            is_spaced |= bool((content[quotes[quotes_before % 2 :: 2] - 1] == ord(" ")).any())
            quotes_before += len(quotes)
        else:
            delimiters += int(np.count_nonzero(is_delimiter))
        lines += int(np.count_nonzero(is_end))
    lines += not block.endswith(b"\n")
    return Tally(lines, delimiters, np.hstack(open_lines), np.hstack(open_cells), is_spaced)


def walk(
    file: TextFile, delimiter: str, skip: int, width: int
) -> tuple[Sequence[int], dict[int, int]]:
    """Each row's first line, and the number of cells on each line that does not fit the header."""
    reader = csv.reader(file.lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
    starts, misfits = [1], {}
    try:
        for cells in reader:
            line, size = starts[-1], len(cells)
            is_odd = size != width and len(starts) > skip and not header.fits(cells, width)
            if is_odd and (filled := header.filled_width(cells)):
                misfits[line] = size if size < width else filled
            starts.append(reader.line_num + 1)
    except csv.Error as error:
        raise UserError(f"{file.path}: line {starts[-1]}: check its quotes ({error}).") from error
    return starts[skip:-1], misfits
