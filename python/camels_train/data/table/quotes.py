"""Quotes in a CSV file. A stray one joins lines into one cell, and so would lose their rows."""

import itertools
import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from camels_train.data.inputs import Array
from camels_train.data.table.text_file import TextFile
from camels_train.errors import UserError

_SOUND_QUOTES = r"""(?:(?>
    [^"]+                                       # text without quotes
  | (?<=[^{0}\r\n])"                            # a quote within a cell, as in 5"
  | "[^"]*+(?:""[^"]*+)*+"[ ]*+(?![^{0}\r\n])   # a quoted cell
  {1}
))*+"""
# A cell that goes on after its quotes, in one line. No program writes that, but it loses no row.
_LOOSE_CELL = r"""| "[^"\r\n]*+(?:""[^"\r\n]*+)*+" """


def without_spaces_before(data: bytes) -> bytes:
    """For the checks, which unlike pandas know an opening quote only at a cell's very start."""
    has_any = b'"' in data and re.search(rb'"(?<= ")', data)
    return re.sub(rb'(?<! ) +"', b'"', data) if has_any else data


def _first_fault(data: bytes, delimiter: str, also_sound: str = "") -> int | None:
    """The line of the first quote that CSV's rules do not allow."""
    data = without_spaces_before(data)
    pattern = _SOUND_QUOTES.format(re.escape(delimiter), also_sound).encode()
    sound = re.match(pattern, data, re.VERBOSE)
    return len(data[: sound.end() + 1].splitlines()) if sound and sound.end() < len(data) else None


def _are_literal(file: TextFile, delimiter: str) -> bool:
    """Many files of tabs quote nothing. Their quotes break CSV's rules, and each line is a row."""
    if delimiter != "\t" or _first_fault(file.data, delimiter) is None:
        return False
    tabs = (line.count("\t") for line in file.lines() if line.strip())
    return len(set(itertools.dropwhile(lambda count: count == 0, tabs))) == 1  # below any title


def as_csv(file: TextFile, delimiter: str, given: str) -> TextFile:
    """With the cells whose quotes are part of their text enclosed, as CSV has them."""
    if given == "csv" or b'"' not in file.data:
        return file
    if given == "auto" and not _are_literal(file, delimiter):
        return file

    def enclosed(found: re.Match[bytes]) -> bytes:
        # A soundly quoted cell reads as it does in any other file, so that its row is the same.
        is_sound = given == "auto" and re.fullmatch(rb' *"([^"]|"")*" *', found[0])
        return found[0] if is_sound else b'"' + found[0].lstrip(b" ").replace(b'"', b'""') + b'"'

    inside = f"[^{re.escape(delimiter)}\r\n]"
    return file.with_data(re.sub(f'(?<!{inside}) *"{inside}*'.encode(), enclosed, file.data))


def check(file: TextFile, delimiter: str) -> None:
    """Refuses a quoted cell that is never closed, or is closed by another cell's opening quote."""
    if line := _first_fault(file.data, delimiter, _LOOSE_CELL):
        raise UserError(
            f"{file.path}: line {file.skipped + line}: check its quotes (a quoted cell does not "
            "end). If quotes are part of the text in this file, give --quotes literal."
        )


def completed(data: bytes, following: Iterator[bytes], delimiter: str, most: int) -> bytes:
    """A piece of a file, with as many of the ``following`` lines as a quoted cell needs to end.

    It takes no more than ``most`` bytes for a quote, which may be a stray one.
    """
    fault = None
    while b'"' in data and (line := _first_fault(data, delimiter, _LOOSE_CELL)) and line != fault:
        fault, more, count = line, bytearray(), 0
        for text in following:
            more += text
            if (count := count + text.count(b'"')) % 2 or len(more) > most:
                break
        data += more
    return data


def _count(frame: pd.DataFrame, pattern: str) -> Array:
    counts = np.zeros(len(frame), int)
    for _, cells in frame.select_dtypes(["str", object]).items():
        counts += cells.astype("str").str.count(pattern).fillna(0).to_numpy(int)
    return counts


def line_breaks(file: TextFile, frame: pd.DataFrame) -> Array:
    """How many the cells of each row hold."""
    return _count(frame, "\n" if b"\n" in file.data else "\r")


def refuse_joined_rows(
    file: TextFile, frame: pd.DataFrame, breaks: Array, delimiter: str, width: int, first_line: int
) -> None:
    """If the lines inside quotes look like rows, the file can be read in two ways."""
    joined = np.flatnonzero(breaks)[:1000]
    delimiters = _count(frame.iloc[joined], re.escape(delimiter))
    are_rows = delimiters == breaks[joined] * (width - 1)
    if width > 1 and len(joined) > 0 and np.average(are_rows, weights=breaks[joined]) > 0.9:
        raise UserError(
            f"{file.path}: quotes join line {first_line + joined[0]} to the lines after it, which "
            "look like rows of their own. If they are, give --quotes literal. If they are one "
            "cell, give --quotes csv."
        )
