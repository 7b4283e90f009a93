"""Quotes in a CSV file. A stray one joins lines into one cell, and so would lose their rows."""

import re
import warnings

import numpy as np
import pandas as pd

from camels_train.data.inputs import Array
from camels_train.data.table.text_file import TextFile
from camels_train.errors import UserError

_SOUND_QUOTES = r"""(?:(?>
    [^"]+                                       # text without quotes
  | (?<=[^{0}\r\n])"                            # a quote within a cell, as in 5"
  | "[^"]*+(?:""[^"]*+)*+"[ ]*+(?![^{0}\r\n])   # a quoted cell
  | "[^"\r\n]*+(?:""[^"\r\n]*+)*+"              # one that goes on after its quotes, in one line
))*+"""


def without_spaces_before(data: bytes) -> bytes:
    """For the checks, which unlike pandas know an opening quote only at a cell's very start."""
    has_any = b'"' in data and re.search(rb'"(?<= ")', data)
    return re.sub(rb'(?<! ) +"', b'"', data) if has_any else data


def check(file: TextFile, delimiter: str) -> None:
    """Refuses a quoted cell that is never closed, or is closed by another cell's opening quote."""
    data = without_spaces_before(file.data)
    sound = re.match(_SOUND_QUOTES.format(delimiter).encode(), data, re.VERBOSE)
    if sound and sound.end() < len(data):
        line = len(data[: sound.end() + 1].splitlines())
        raise UserError(f"{file.path}: line {line}: check its quotes (a quoted cell does not end).")


def _count(frame: pd.DataFrame, pattern: str) -> Array:
    counts = np.zeros(len(frame), int)
    for _, cells in frame.select_dtypes(["str", object]).items():
        counts += cells.astype("str").str.count(pattern).fillna(0).to_numpy(int)
    return counts


def line_breaks(
    file: TextFile, frame: pd.DataFrame, delimiter: str, width: int, first_line: int
) -> Array:
    """How many the cells of each row hold. It warns if the lines between them look like rows."""
    breaks = _count(frame, "\n" if b"\n" in file.data else "\r")
    joined = np.flatnonzero(breaks)[:1000]
    delimiters = _count(frame.iloc[joined], re.escape(delimiter))
    are_rows = delimiters == breaks[joined] * (width - 1)
    if len(joined) > 0 and np.average(are_rows, weights=breaks[joined]) > 0.9:
        warnings.warn(
            f"{file.path}: quotes join line {first_line + joined[0]} to the lines after it, "
            "which look like rows of their own. If they are, mend the quotes.",
            stacklevel=1,
        )
    return breaks
