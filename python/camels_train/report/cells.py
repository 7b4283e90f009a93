"""Values as the cells of a table."""

import re
import statistics
from collections.abc import Sequence

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"},
    # At the start of a row, these would be taken for arguments of the line break before it.
    **{"[": "{[}", "*": "{*}"},
}


def for_spreadsheets(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    is_formula = re.match(r"\s*[=+\-@]|[\t\r]", cell) and not re.fullmatch(r"[+-]?\d+", cell)
    return f"'{cell}" if is_formula else cell


def for_latex(cell: str) -> str:
    escaped = " ".join(cell.split()).translate(str.maketrans(_LATEX))
    return re.sub(r"^-(?=\d)", "$-$", escaped)


def mean_and_any_deviation(values: Sequence[float]) -> list[float]:
    """The mean, and for several the sample standard deviation."""
    return [statistics.fmean(values), *([statistics.stdev(values)] if values[1:] else [])]


def mean_and_deviation(fractions: Sequence[float], digits: int = 2) -> str:
    return " ± ".join(f"{100 * v:z.{digits}f}" for v in mean_and_any_deviation(fractions))
