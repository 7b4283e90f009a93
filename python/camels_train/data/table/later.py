"""The columns that a later stage of `camels fit` shows to be more than the first one did."""

from typing import Any

from camels_train.data import InputFormat
from camels_train.data.table import kinds
from camels_train.data.table.header import find
from camels_train.data.table.layout import Expected
from camels_train.data.table.sheet import Sheet

_ROWS_TO_JUDGE = 8
_MOST_PLACEHOLDERS, _FEWEST_NUMBERS = 2, 10


def why_it_waits(name: str, expected: Expected) -> str | None:
    """For a column that is no input so far. None if it cannot become one."""
    inputs = expected.inputs
    if not (expected.for_learning and inputs and inputs.is_raw and inputs.plain.columns):
        return None
    is_new = not find(list(expected.layout.header), name)
    return (inputs.waiting or {}).get(name, "absent" if is_new else None)


def kind_now(sheet: Sheet, name: str, was: str, fewest_rows: int) -> str:
    """One of `kinds.KINDS` if these rows show the column to be an input, and else why it is not."""
    kind, cells = kinds.fit_kind(sheet, name, fewest_rows), sheet.frame[name]
    if was == "empty" or kind not in kinds.KINDS:
        return kind
    # A few rows of ids would pass for numbers, and a few names for categories.
    is_enough = cells.count() >= _ROWS_TO_JUDGE
    if was == "absent":
        return kind if is_enough else kinds.TOO_FEW
    return kind if is_enough and cells.nunique() <= 0.9 * cells.count() else kinds.NAMES


def has_turned_to_numbers(sheet: Sheet, name: str, known: dict[str, Any], stated: str) -> bool:
    """Whether a column that held only a word such as "unknown" now holds measurements."""
    if known["kind"] != "category":
        return False
    if stated:
        return stated == "number"
    words = known["values"]
    if not 0 < len(words) <= _MOST_PLACEHOLDERS or not all(map(kinds.is_word, words)):
        return False
    cells = sheet.coded(name)[1]
    numbers = cells[~cells.isin(words)].tolist()
    return len(numbers) >= _FEWEST_NUMBERS and not any(map(kinds.is_word, numbers))


def add_lacking(sheet: Sheet, inputs: InputFormat | None) -> None:
    """A file may lack a column that the first stage did without. It is then empty.

    So is one that has had empty cells, in a format that may leave those out.
    """
    for name, kind in ((inputs and inputs.kinds) or {}).items():
        is_optional = kind.get("is_late") or (sheet.omits_gaps and kind.get("gaps"))
        if is_optional and not find(sheet.header, name):
            sheet.add_empty(name)
