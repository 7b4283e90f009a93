"""Labels that are lists: any number of tags for each row."""

import ast
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from camels_train.data import formats, labels, spellings
from camels_train.data.inputs import Array
from camels_train.errors import UserError

TagSet = tuple[int, ...]  # places among some names, in rising order

_QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_ENTRY = re.compile(rf"""{_QUOTED}|(?<![^\s\[,])\d+(?=\s+\d)|[^\s,'"\[\]][^,"\[\]]*""")
_SEPARATORS = "|;,"


class AreTags(UserError):
    """Labels are lists, where one class for each row was expected."""


@dataclass(frozen=True)
class TagLists(labels.Labels):
    """``names`` are the tags, and a row's code is its place in ``sets``."""

    sets: list[TagSet]

    def of_each_code(self) -> list[Any]:
        return [[self.names[place] for place in each] for each in self.sets]

    def renamed(self, names: Sequence[str]) -> "TagLists":
        """A tag that is renamed to "" is dropped."""
        lists = [[names[place] for place in each] for each in self.sets]
        return of_lists(lists, self.codes, self.place)

    def subset(self, rows: list[int]) -> "TagLists":
        used, codes = np.unique(self.codes[rows], return_inverse=True)
        lists = self.of_each_code()
        return of_lists([lists[code] for code in used], codes, lambda row: self.place(rows[row]))


def of_lists(lists: Sequence[Iterable[str]], codes: Array, place: Callable[[int], str]) -> TagLists:
    """``codes`` has each row's place in ``lists``, or -1 if it has no label."""
    names: dict[str, int] = {}
    sets: dict[TagSet, int] = {}
    numbers = []
    for each in lists:
        places = {names.setdefault(name, len(names)) for name in each if name}
        numbers.append(sets.setdefault(tuple(sorted(places)), len(sets)))
    return TagLists(list(names), np.array([*numbers, -1])[codes], place, list(sets))


def is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple | set | frozenset) or getattr(cell, "ndim", 0) > 0


def _printed(cell: str) -> list[str] | None:
    """The entries of a list as JSON, Python or NumPy prints it. None for any other text."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    inside = re.sub(rf"np\.\w+\(({_QUOTED}|[\d.]+)\)", r"\1", cell[1:-1])
    if _ENTRY.sub("", inside).replace(",", "").strip():
        return None
    return list(map(_unquoted, _ENTRY.findall(inside)))


def _unquoted(entry: str) -> str:
    if entry[0] not in "'\"":
        return entry
    try:
        with warnings.catch_warnings(action="ignore"):  # of an escape that Python lacks
            text: str = ast.literal_eval(entry.replace(r"\/", "/"))
        return text.encode("utf-16", "surrogatepass").decode("utf-16")  # JSON splits an emoji
    except (SyntaxError, ValueError):
        return entry[1:-1]


def are_printed_lists(cells: Iterable[str]) -> bool:
    """As a data frame leaves them in a CSV file. [draft] alone may be a class."""
    filled = [cell.strip() for cell in cells if cell.strip()]
    if not all(_printed(cell) is not None for cell in filled):
        return False
    return any(re.search(r"""['",]|^\[[\d\s]*\]$""", cell) for cell in filled)


def refuse_joined(cells: Sequence[str], known: Sequence[str], source: str, remedy: str) -> None:
    """Refuses a|b beside a and b. ``remedy`` says how to keep it whole."""
    alone = {*map(labels.tidy, cells), *known}
    for cell in (each for each in map(labels.tidy, cells) if each not in known):
        for separator in _SEPARATORS:
            pieces = [piece.strip() for piece in cell.split(separator)]
            is_amount = separator == "," and labels.is_number(cell)
            if pieces[1:] and all(pieces) and set(pieces) <= alone and not is_amount:
                raise UserError(
                    f"{source}: {cell[:80]!r} may be one label, or several tags. If they are tags, "
                    f"give --tag-separator {separator!r}. {remedy}"
                )


def _entries(cell: Any, separator: str, are_printed: bool) -> tuple[str, ...] | None:
    if is_list(cell):
        cell = cell.tolist() if hasattr(cell, "tolist") else cell
    elif isinstance(cell, str) and are_printed:
        cell = _printed(cell.strip())
    elif separator:  # in such a file, an empty cell is how a row without tags is written
        cell = [] if _is_missing(cell) else _as_text(cell).split(separator)
    else:
        cell = None if _is_missing(cell) else [cell]
    if cell is None:
        return None
    if any(is_list(entry) or isinstance(entry, dict) for entry in cell):
        raise ValueError("a tag must be a name or a number, and not a list or an object")
    return tuple(labels.tidy(_as_text(entry)) for entry in cell if not _is_missing(entry))


def _is_missing(cell: Any) -> bool:
    return not cell.strip() if isinstance(cell, str) else formats.is_missing(cell)


def _as_text(entry: Any) -> str:
    return spellings.whole(str(entry)) if isinstance(entry, float) else str(entry)


def _without_marks(lists: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """[0, 1, 1] marks the tags 1 and 2."""
    marks = {"0": False, "1": True, "0.0": False, "1.0": True, "False": False, "True": True}
    are_marks = len(set(map(len, lists))) == 1 and all(set(each) <= marks.keys() for each in lists)
    if not are_marks or len(lists[0]) < 2 or lists == [("0", "1")]:
        return lists
    return [tuple(str(n) for n, mark in enumerate(each) if marks[mark]) for each in lists]


def parse(
    cells: Sequence[Any], place: Callable[[int], str], known: Sequence[str], separator: str = ""
) -> TagLists:
    """From a cell for each row: a list, a printed one, tags with a separator, or a single tag."""
    texts = list(dict.fromkeys(cell for cell in cells if isinstance(cell, str)))
    are_printed = are_printed_lists(texts)
    if not separator and not are_printed:
        refuse_joined(texts, known, place(0), "If it is one, name another separator.")
    distinct: dict[tuple[str, ...], int] = {}
    codes = np.full(len(cells), -1)
    for row, cell in enumerate(cells):
        try:
            entries = _entries(cell, separator, are_printed)
        except ValueError as error:
            raise UserError(f"{place(row)}: {error}.") from None
        if entries is not None:
            codes[row] = distinct.setdefault(entries, len(distinct))
    found = of_lists(_without_marks(list(distinct)), codes, place)
    return found.renamed(labels.as_known(spellings.within_a_column(found.names, known), known))
