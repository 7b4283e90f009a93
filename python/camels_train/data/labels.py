"""Turning users' labels, of classes or of tasks, into numbers."""

import difflib
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import torch
from torch import Tensor

from camels_train.data import limits
from camels_train.data.inputs import Array, check_numbers
from camels_train.errors import UserError

_NUMBER = re.compile(r"[+-]?(\d{1,30}([.,]\d*)?|[.,]\d+)([eE][+-]?\d{1,2})?", re.ASCII)
_WHOLE_FLOAT = re.compile(r"[+-]?\d+([.,]\d*|([.,]\d*)?[eE][+-]?\d+)")
_SPREADSHEET_ERRORS = {"#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}
_NO_LABEL = {"", "nan", "na", "n/a", "<na>", "null", "\\n", "none", "?", "-"} | _SPREADSHEET_ERRORS
NO_VALUE = _NO_LABEL | {"--", "."}
FOR_AMOUNTS = "If the labels are amounts, give --target regression."


class NotAClass(UserError):
    """A label is a number with a fraction."""


@dataclass(frozen=True)
class Labels:
    names: list[str]  # distinct
    codes: Array  # for each sample a place in `names`, or -1 if it has no label
    place: Callable[[int], str]  # says where a sample's label is written

    def of_each_sample(self) -> list[str]:
        return [self.names[code] for code in self.codes.tolist()]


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


def _merged(names: Sequence[str | None], codes: Array, place: Callable[[int], str]) -> Labels:
    numbers = {name: n for n, name in enumerate(dict.fromkeys(filter(None, names)))}
    renumbered = np.array([*(numbers[name] if name else -1 for name in names), -1])
    return Labels(list(numbers), renumbered[codes], place)


def of_names(names: Sequence[str], place: Callable[[int], str]) -> Labels:
    """From one name for each sample."""
    distinct, codes = np.unique(np.array(names, str), return_inverse=True)
    return _merged([tidy(name) or name for name in distinct.tolist()], codes, place)


def parse(cells: Sequence[str], codes: Array, place: Callable[[int], str]) -> Labels:
    """From a column's distinct cells. 3.0 is the class 3, and 3.5 is no class at all."""
    limits.check("the label column", len(cells), 10 * limits.CLASSES, "values", FOR_AMOUNTS)
    names = [tidy(cell) for cell in cells]
    blank = _NO_LABEL | {"inf", "-inf"}
    if not all(is_number(name) or name.lower() in blank for name in names):
        blank = {"", "nan", *_SPREADSHEET_ERRORS}  # among words, NA or None may well be a class
        return _merged([None if name.lower() in blank else name for name in names], codes, place)
    for code, value in enumerate(map(_value, names)):
        if value is not None and value != int(value):
            raise NotAClass(
                f"{place(int((codes == code).argmax()))}: {cells[code]!r} is not a whole number or "
                f"a name, so it is no class. {FOR_AMOUNTS}"
            )
    return _merged([plain(name) if is_number(name) else None for name in names], codes, place)


def _one_for_each(values: Array, source: str, count: int, kinds: str, wanted: str) -> Array:
    if values.shape not in ((count,), (count, 1)) or values.dtype.kind not in kinds:
        raise UserError(
            f"{source} must hold {wanted} for each of the {count} samples, and has the shape "
            f"{values.shape} and the type {values.dtype}."
        )
    return values.reshape(-1)


def amounts(values: Array, source: str, count: int) -> Array:
    values = _one_for_each(values, source, count, "buif", "one number")
    check_numbers(values[:, None], source)
    return values.astype(np.float64)


def from_array(values: Array, source: str, count: int) -> Labels:
    if values.ndim == 2 and values.shape[1] > 1 and values.dtype.kind in "buif":
        is_one_hot = ((values == 1).sum(axis=1) == 1) & ((values != 0).sum(axis=1) == 1)
        if not is_one_hot.all():
            raise UserError(f"{source}[{is_one_hot.argmin()}] must be one-hot, or a single label.")
        values = values.argmax(axis=1)
    values = _one_for_each(values, source, count, "buifSU", "one number or name")
    distinct, codes = np.unique(values, return_inverse=True)
    cells = [
        value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        for value in distinct.tolist()
    ]
    found = parse(cells, codes, lambda row: f"{source}[{row}]")
    if (is_missing := found.codes < 0).any():
        row = int(is_missing.argmax())
        raise UserError(f"{found.place(row)}: the label is missing ({cells[codes[row]]!r}).")
    return found


def as_known(names: Sequence[str], known: Sequence[str]) -> list[str]:
    """Programs spell true and false in their own ways, and those are the same classes."""
    spellings = {name.lower(): name for name in known if name.lower() in ("true", "false")}
    if not spellings:
        return list(names)
    return [name if name in known else spellings.get(name.lower(), name) for name in names]


def near_twins(names: Iterable[str]) -> Iterator[str]:
    """Sentences on names that may be one, spelt in two ways."""
    spellings: dict[str, str] = {}
    for name in names:
        folded = unicodedata.normalize("NFKC", name).casefold().rstrip(".\0").lstrip("0")
        if (other := spellings.setdefault(folded, name)) != name and len(other + name) > 2:
            yield f"{other!r} and {name!r} are spelt almost alike, and count as two."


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


def encode(labels: Labels, known: Sequence[str], kind: str, source: str) -> Tensor:
    numbers = {name: number for number, name in enumerate(known)}
    encoded = np.array([numbers.get(name, -1) for name in as_known(labels.names, known)])[
        labels.codes
    ]
    if (is_unknown := encoded < 0).any():
        place, name = labels.place(row := int(is_unknown.argmax())), labels.names[labels.codes[row]]
        place = place if place.startswith(source) else f"{source}: {place}"
        guess = "".join(f" It has {n!r}." for n in difflib.get_close_matches(name, known, 1, 0.8))
        raise UserError(f"{place}: the training data has no {kind} {name!r}.{guess}")
    return torch.from_numpy(encoded)
