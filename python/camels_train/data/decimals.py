"""Numbers as spreadsheets write them, with either decimal mark."""

import re
from collections.abc import Callable

import numpy as np

from camels_train.data.inputs import FLOAT32_MAX, Array
from camels_train.errors import UserError

# A row's cells come joined by this, as millions of small strings would fill the memory.
SEPARATOR = "\x1f"

_START, _END = rf"(?<![^{SEPARATOR}])", rf"(?![^{SEPARATOR}])"
_WORDS = {"true": "1", "false": "0"}
Place = Callable[[int, int], str]


def _find(pattern: str, rows: list[str], mark: str) -> tuple[int, int] | None:
    """The row and the column of the first cell that matches."""
    search = re.compile(_START + rf"\s*{pattern}\s*" + _END).search
    for index, row in enumerate(rows):
        if mark in row and (match := search(row)):
            return index, row.count(SEPARATOR, 0, match.end())
    return None


def _decimal_mark(rows: list[str], delimiter: str, place: Place) -> str:
    def grouped(mark: str) -> str:
        return rf"[+-]?[1-9]\d{{0,2}}(?:[{mark}]\d{{3}})+"

    def proof(mark: str) -> str:
        not_grouped = rf"(?!{grouped(mark)} *{_END})"
        return not_grouped + rf"[-+−]?[\d.,' \xa0\u202f]*[{mark}]\d+(?:[eE][+-]?\d+)?"

    point, comma = (_find(proof(mark), rows, mark) for mark in ".,")
    if point and comma:
        raise UserError(
            f"{place(*point)} has a decimal point, and {place(*comma)} a decimal comma. Use one."
        )
    if point or comma:
        return "." if point else ","
    # Only forms such as 1,234 are left. The delimiter's own convention is the safe reading.
    usual, other = (",", ".") if delimiter == ";" else (".", ",")
    if unclear := _find(grouped(other), rows, other):
        raise UserError(
            f"{place(*unclear)}: the {other!r} may be a decimal mark or separate thousands. Give "
            "--decimal point or --decimal comma."
        )
    return usual


def _parse_cell(cell: str, mark: str) -> float:
    text = cell.strip().replace("−", "-")
    group = rf"[{'.' if mark == ',' else ','}' \xa0\u202f]"
    if re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}({group}\d{{3}})+([{mark}]\d*)?", text):
        text = re.sub(group, "", text)
    if "_" in text or (mark == "," and "." in text):
        raise ValueError(text)
    return float(_WORDS.get(text.lower(), text.replace(mark, ".")))


def parse(rows: list[str], delimiter: str, decimal: str, place: Place) -> Array:
    marks = {"point": ".", "comma": ","}
    mark = marks.get(decimal) or _decimal_mark(rows, delimiter, place)
    values = np.empty((len(rows), rows[0].count(SEPARATOR) + 1))
    for index, row in enumerate(rows):
        if "_" not in row and (mark == "." or "." not in row):
            try:
                values[index] = row.replace(mark, ".").split(SEPARATOR)
                continue
            except ValueError:
                pass
        for column, cell in enumerate(row.split(SEPARATOR)):
            try:
                values[index, column] = _parse_cell(cell, mark)
            except ValueError:
                fault = f"{cell[:40]!r} is not a number" if cell.strip() else "the value is missing"
                raise UserError(
                    f"{place(index, column)}: {fault}. Mend it, or if the column is no feature, "
                    "name it in --ignore-columns or --label-column."
                ) from None
    for index, column in np.argwhere(~(np.abs(values) <= FLOAT32_MAX))[:1].tolist():
        cell = rows[index].split(SEPARATOR)[column]
        raise UserError(f"{place(index, column)}: {cell!r} is not finite in float32.")
    return values
