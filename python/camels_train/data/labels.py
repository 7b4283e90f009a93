"""Turning users' labels, of classes or of tasks, into numbers."""

import difflib
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from camels_train.data import limits, spellings
from camels_train.data.inputs import Array, check_numbers
from camels_train.data.spellings import as_known as as_known
from camels_train.errors import UserError

_SPREADSHEET_ERRORS = {"#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}
_NO_LABEL = {"", "nan", "na", "n/a", "<na>", "null", "\\n", "none", "?", "-"} | _SPREADSHEET_ERRORS
_NO_NUMBER = _NO_LABEL | {"inf", "-inf"}
_NAMES_TOO = {"na", "none", "null"}
_ROWS_OF_A_CLASS = 5
NO_VALUE = _NO_LABEL | {"--", "."}
FOR_AMOUNTS = "If the labels are amounts, give --target regression."
FOR_TAGS = "Tags need a run that `camels fit` began with them, or with --target tags."


class NoLabels(UserError):
    """A split has no labels, as the test split of a competition has none."""


class NotAClass(UserError):
    """A label is a number with a fraction."""


@dataclass(frozen=True)
class Labels:
    names: list[str]  # distinct
    codes: Array  # for each sample a place in `names`, or -1 if it has no label
    place: Callable[[int], str]  # says where a sample's label is written

    def of_each_code(self) -> list[Any]:
        return self.names

    def of_each_sample(self) -> list[Any]:
        """None for one that has no label."""
        found = [*self.of_each_code(), None]
        return [found[code] for code in self.codes.tolist()]

    def renamed(self, names: Sequence[str]) -> "Labels":
        """``names`` has one for each of its own. Those that get the same are joined."""
        return _merged(names, self.codes, self.place)

    def subset(self, rows: Array) -> "Labels":
        used, codes = np.unique(self.codes[rows], return_inverse=True)
        names = [self.names[code] for code in used]
        return Labels(names, codes, lambda row: self.place(int(rows[row])))


def is_number(name: str) -> bool:
    return spellings.value(name) is not None


def tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


def plain(text: str) -> str:
    return spellings.whole(tidy(text))


def _merged(names: Sequence[str | None], codes: Array, place: Callable[[int], str]) -> Labels:
    numbers = {name: n for n, name in enumerate(dict.fromkeys(filter(None, names)))}
    renumbered = np.array([*(numbers[name] if name else -1 for name in names), -1])
    return Labels(list(numbers), renumbered[codes], place)


def of_names(names: Sequence[str], place: Callable[[int], str]) -> Labels:
    """From one name for each sample."""
    distinct, codes = np.unique(np.array(names, str), return_inverse=True)
    return _merged([tidy(name) or name for name in distinct.tolist()], codes, place)


def _is_word(name: str) -> bool:
    return not is_number(name) and name.lower() not in _NO_NUMBER


def _are_among_words(names: Sequence[str], known: Sequence[str]) -> bool:
    """Whether NA and the like are classes. A file of question marks alone has no labels."""
    if any(map(is_number, [*names, *known])) and not any(map(_is_word, [*names, *known])):
        return False
    return any(name.lower() not in _NO_NUMBER - _NAMES_TOO for name in names)


def class_names(cells: Sequence[str], known: Sequence[str] = ()) -> list[str]:
    """For each of a column's distinct cells its class, or "" if it marks a missing label."""
    names, kept = [tidy(cell) for cell in cells], set(known)
    blank = {"", "nan", *_SPREADSHEET_ERRORS} if _are_among_words(names, known) else _NO_NUMBER
    if any(map(_is_word, names)):
        kept |= {"Nan", "NAN"}  # which no program writes for an empty cell
        truths = {n.lower(): n for n in sorted(names) if n.lower() in spellings.TRUTH}
        names = [name if name in kept else truths.get(name.lower(), name) for name in names]
    else:
        names = spellings.within_a_column(names, kept)
    return [name if name in kept or name.lower() not in blank else "" for name in names]


def _common_marks(cells: Sequence[str], codes: Array, known: Sequence[str]) -> list[str]:
    """None among numbers, or nan among words, if it has rows enough to be one of the classes."""
    names = [tidy(cell) for cell in cells]
    mark = "nan" if _are_among_words(names, known) else "none"
    places = [code for code, name in enumerate(names) if name.lower() == mark]
    if not places:
        return []
    counts = np.bincount(codes + 1, minlength=len(names) + 1)[1:]
    sizes = counts[[bool(name) for name in class_names(cells, known)]]
    if len(sizes) == 0 or (usual := np.median(sizes)) < _ROWS_OF_A_CLASS:
        return []
    return [names[code] for code in places if 2 * counts[code] >= usual]


def category_names(cells: Sequence[str], known: Sequence[str] = ()) -> list[str]:
    """For each of a column's distinct cells its category, in the model's spelling if it has one."""
    return as_known(spellings.within_a_column([tidy(cell) for cell in cells], known), known)


def parse(
    cells: Sequence[str],
    codes: Array,
    place: Callable[[int], str],
    known: Sequence[str] = (),
    are_classes: bool = False,
) -> Labels:
    """From a column's distinct cells. 3.0 is the class 3.

    3.5 is an amount, unless the user has said that these ``are_classes``, there are other classes
    than whole numbers, or 2.10 stands beside 2.1.
    """
    limits.check("the label column", len(cells), 10 * limits.CLASSES, "values", FOR_AMOUNTS)
    names = class_names(cells, [*known, *_common_marks(cells, codes, known)])
    are_classes = are_classes or any(map(spellings.has_fraction, known))
    are_classes = are_classes or (len(codes) >= 2 * len(names) and spellings.are_sections(names))
    are_classes = are_classes or any(map(_is_word, [*names, *known]))
    for code, name in enumerate(names):
        if not are_classes and spellings.has_fraction(name):
            raise NotAClass(
                f"{place(int((codes == code).argmax()))}: {cells[code]!r} is not a whole number or "
                f"a name, so it is no class. {FOR_AMOUNTS} If they are codes, give the first "
                "stage --target classes."
            )
        if len(full := spellings.rounding_to(name, known)) > 1 and name not in known:
            raise UserError(
                f"{place(int((codes == code).argmax()))}: {cells[code]!r} has lost digits, and may "
                f"be the class {full[0]!r} or {full[1]!r}. Save the labels as text."
            )
    return _merged(names, codes, place)


def _one_for_each(values: Array, source: str, count: int, kinds: str, wanted: str) -> Array:
    if values.shape not in ((count,), (count, 1)) or values.dtype.kind not in kinds:
        raise UserError(
            f"{source} must hold {wanted} for each of the {count} samples, and has the shape "
            f"{values.shape} and the type {values.dtype}."
        )
    return values.reshape(-1)


def amounts(values: Array, source: str, count: int) -> Array:
    values = np.array(values.tolist()) if values.dtype == object else values
    values = _one_for_each(values, source, count, "buif", "one number")
    check_numbers(values[:, None], source)
    return values.astype(np.float64)


def _as_cells(objects: Array) -> Array:
    """Python's numbers and words as text, with an empty cell for a NaN."""
    cells = objects.tolist()
    is_plain = all(isinstance(cell, int | float | str) for cell in cells)
    if not is_plain or {type(cell) for cell in cells} == {bool, int}:  # True is then 1
        return np.array(cells)
    return np.array(["" if isinstance(c, float) and math.isnan(c) else str(c) for c in cells], str)


def from_array(
    values: Array, source: str, count: int, known: Sequence[str] = (), are_classes: bool = False
) -> Labels:
    if values.dtype == object:
        values = _as_cells(values) if values.ndim == 1 else np.array(values.tolist())
    if values.ndim == 2 and values.shape[1] > 1 and values.dtype.kind in "buif":
        is_one_hot = ((values == 1).sum(axis=1) == 1) & ((values != 0).sum(axis=1) == 1)
        if not is_one_hot.all():
            raise UserError(
                f"{source}[{is_one_hot.argmin()}] must be one-hot, or a single label. {FOR_TAGS}"
            )
        values = values.argmax(axis=1)
    values = _one_for_each(values, source, count, "buifSU", "one number or name")
    distinct, codes = np.unique(values, return_inverse=True)
    cells = [
        value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        for value in distinct
    ]
    found = parse(cells, codes, lambda row: f"{source}[{row}]", known, are_classes)
    if (is_missing := found.codes < 0).any():
        row = int(is_missing.argmax())
        raise UserError(f"{found.place(row)}: the label is missing ({cells[codes[row]]!r}).")
    return found


def known_after(y: Labels | Array, known: Sequence[str]) -> list[str]:
    """The classes of a model once it has learned these labels, in no set order."""
    names = as_known(y.names, known) if isinstance(y, Labels) else []
    return list(dict.fromkeys([*known, *names]))


def near_twins(names: Iterable[str]) -> Iterator[str]:
    """Sentences on names that may be one, spelt in two ways."""
    seen: dict[str, str] = {}
    for name in names:
        folded = unicodedata.normalize("NFKC", name).casefold().rstrip(".\0").lstrip("0")
        if (other := seen.setdefault(folded, name)) != name and len(other + name) > 2:
            yield f"{other!r} and {name!r} are spelt almost alike, and count as two."


def in_order(names: Iterable[str]) -> list[str]:
    """The distinct names, sorted as numbers if they all are, and else as text."""
    distinct = sorted(set(names))
    if any(spellings.value(name) is None for name in distinct):
        return distinct
    return sorted(distinct, key=lambda name: spellings.value(name) or 0)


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
