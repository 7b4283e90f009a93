"""Turning users' labels, of classes or of tasks, into numbers."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal

import torch
from torch import Tensor

from camels_train.data.inputs import Array
from camels_train.errors import UserError

_NUMBER = re.compile(r"[+-]?(\d{1,30}([.,]\d*)?|[.,]\d+)([eE][+-]?\d{1,2})?", re.ASCII)
_WHOLE_FLOAT = re.compile(r"[+-]?\d+([.,]\d*|([.,]\d*)?[eE][+-]?\d+)")
_NO_VALUE = {"nan", "na", "n/a", "#n/a", "null", "none", "inf", "-inf", "?", "-"}


@dataclass(frozen=True)
class Labels:
    names: list[str]  # one for each sample
    place: Callable[[int], str]  # says where a sample's label is written


def _value(name: str) -> Decimal | None:
    return Decimal(name.replace(",", ".")) if _NUMBER.fullmatch(name) else None


def is_number(name: str) -> bool:
    return _value(name) is not None


def tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


def plain(text: str) -> str:
    name = tidy(text)
    value = _value(name)
    is_whole = value is not None and value == int(value) and _WHOLE_FLOAT.fullmatch(name)
    return str(int(value or 0)) if is_whole else name


def parse(cells: Sequence[str], place: Callable[[int], str]) -> Labels:
    """Labels from a column or an array. 3.0 is the class 3, and 3.5 is no class at all."""
    names = {cell: plain(cell) for cell in dict.fromkeys(cells)}
    values = {cell: _value(name) for cell, name in names.items()}
    blank = {cell for cell, name in names.items() if not name or name.lower() in _NO_VALUE}
    # Among words, NA or None may well be a class.
    numeric = all(value is not None for cell, value in values.items() if cell not in blank)
    for cell, value in values.items():
        if cell in blank and (numeric or names[cell].lower() in ("", "nan", "#n/a")):
            raise UserError(f"{place(cells.index(cell))}: the label is missing ({cell!r}).")
        if numeric and value is not None and value != int(value):
            raise UserError(
                f"{place(cells.index(cell))}: {cell!r} is not a whole number or a name. Labels "
                "are classes; for regression, use camels_ext.rehearsal in your own loop."
            )
    return Labels([names[cell] if numeric else tidy(cell) for cell in cells], place)


def from_array(values: Array, source: str, count: int) -> Labels:
    if values.shape not in ((count,), (count, 1)) or values.dtype.kind not in "buifSU":
        raise UserError(
            f"{source} must hold one number or name for each of the {count} samples, and has the "
            f"shape {values.shape} and the type {values.dtype}."
        )
    cells = [
        value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        for value in values.reshape(-1).tolist()
    ]
    return parse(cells, lambda row: f"{source}[{row}]")


def in_order(names: Iterable[str]) -> list[str]:
    """The distinct names, sorted as numbers if they all are, and else as text."""
    distinct = sorted(set(names))
    if any(_value(name) is None for name in distinct):
        return distinct
    return sorted(distinct, key=lambda name: _value(name) or 0)


def in_natural_order(names: Iterable[str]) -> list[str]:
    """As `in_order`, but with task2 before task10."""
    distinct = in_order(names)
    if all(map(is_number, distinct)):
        return distinct
    return sorted(distinct, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(30), name))


def encode(labels: Labels, known: Sequence[str], kind: str) -> Tensor:
    numbers = {name: number for number, name in enumerate(known)}
    for row, name in enumerate(labels.names):
        if name not in numbers:
            raise UserError(f"{labels.place(row)}: the training data has no {kind} {name!r}.")
    return torch.tensor([numbers[name] for name in labels.names], dtype=torch.int64)
