"""Values as the cells of a table."""

import csv
import io
import re
import statistics
from collections.abc import Iterable, Sequence

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"},
    # At the start of a row, these would be taken for arguments of the line break before it.
    **{"[": "{[}", "*": "{*}"},
}
# C0, DEL and C1; what sets the direction of text or breaks a line; and a file name's stray bytes.
_CONTROLS = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
# Some spreadsheets take the full-width signs too.
_FORMULA = re.compile(r"[\s\x00-\x1f]*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def escaped(text: str) -> str:
    """With each control character spelled out, as Python spells it."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def as_csv(rows: Iterable[Iterable[str]]) -> str:
    """Each cell stays one cell, and none is a formula."""
    lines = []
    for row in rows:
        # The writer quotes a carriage return only if its own line end has one.
        csv.writer(line := io.StringIO(), lineterminator="\r\n").writerow(
            map(for_spreadsheets, row)
        )
        lines.append(line.getvalue().removesuffix("\r\n") + "\n")
    return "".join(lines)


def for_spreadsheets(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    is_formula = _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def for_latex(cell: str) -> str:
    text = escaped(" ".join(cell.split())).translate(str.maketrans(_LATEX))
    return re.sub(r"^-(?=\d)", "$-$", text)


def mean_and_any_deviation(values: Sequence[float]) -> list[float]:
    """The mean, and for several the sample standard deviation."""
    return [statistics.fmean(values), *([statistics.stdev(values)] if values[1:] else [])]


def mean_and_deviation(fractions: Sequence[float], digits: int = 2) -> str:
    return " ± ".join(f"{100 * v:z.{digits}f}" for v in mean_and_any_deviation(fractions))
