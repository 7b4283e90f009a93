"""Labels that are lists: any number of tags for each row."""

import ast
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from camels_train.data import formats, labels, spellings
from camels_train.data.inputs import Array, as_array
from camels_train.errors import UserError

TagSet = tuple[int, ...]  # places among some names, in rising order

_QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_ENTRY = re.compile(rf"""{_QUOTED}|(?<![^\s\[,])\d+(?=\s+\d)|[^\s,'"\[\]][^,"\[\]]*""")
_RANGE = re.compile(r"\[(-?\d+\.?\d*), ?(-?\d+\.?\d*)\]")
_MARKS = {"0": 0, "1": 1, "0.0": 0, "1.0": 1, "false": False, "true": True}
_SEPARATORS = "|;, /"
_ROWS_TO_SEE_REPEATS = 10  # in fewer, a tag that is given twice may be a slip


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

    def subset(self, rows: Array) -> "TagLists":
        used, codes = np.unique(self.codes[rows], return_inverse=True)
        lists = self.of_each_code()
        return of_lists(
            [lists[code] for code in used], codes, lambda row: self.place(int(rows[row]))
        )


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


def cells_of(y: Any) -> list[Any]:
    """A cell for each row. A matrix of 0 and 1 marks tags, which a data frame's columns name."""
    if isinstance(y, list | tuple):
        return list(y)
    values = np.atleast_1d(as_array(y.toarray() if hasattr(y, "toarray") else y))
    if values.ndim != 2 or values.dtype.kind not in "buif" or not np.isin(values, (0, 1)).all():
        return list(values.tolist())
    names = np.array(list(map(str, getattr(y, "columns", range(values.shape[1])))), object)
    return [names[row].tolist() for row in values.astype(bool)]


def _printed(cell: str) -> list[Any] | None:
    """The entries of a list as JSON, Python or NumPy prints it. None for any other text."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    if cell.startswith(("[{", "[[")):
        return [{}]  # which is refused as a list of objects is
    inside = re.sub(rf"np\.\w+\(({_QUOTED}|[\d.]+)\)", r"\1", cell[1:-1])
    if _ENTRY.sub("", inside).replace(",", "").strip():
        return None
    return list(map(_value, _ENTRY.findall(inside)))


def _value(entry: str) -> Any:
    if entry[0] not in "'\"":
        return _MARKS.get(entry.strip().lower(), entry)
    try:
        with warnings.catch_warnings(action="ignore"):  # of an escape that Python lacks
            text: str = ast.literal_eval(entry.replace(r"\/", "/"))
        return text.encode("utf-16", "surrogatepass").decode("utf-16")  # JSON splits an emoji
    except (SyntaxError, ValueError):
        return entry[1:-1]


def are_printed_lists(cells: Iterable[str]) -> bool:
    """As a data frame leaves them in a CSV file. [draft] may be a class, and so may [10, 20]."""
    filled = [cell.strip() for cell in cells if cell.strip()]
    lists = [cell for cell in filled if _printed(cell) is not None]
    if any(cell.startswith(("['", '["', "[{")) for cell in lists):
        return True
    ranges = [_RANGE.fullmatch(cell) for cell in lists]
    if 2 * len(lists) < len(filled) or all(r and float(r[1]) < float(r[2]) for r in ranges):
        return False
    return any(re.search(r""",|^\[[\d\s]*\]$""", cell) for cell in lists)


def refuse_joined(cells: Sequence[str], known: Sequence[str], source: str, remedy: str) -> None:
    """Refuses a|b beside a and b, or beside a|b|c. ``remedy`` says how to keep it whole."""
    names = list(map(labels.tidy, cells))
    alone = {*names, *known}
    for separator in _SEPARATORS:
        split = {name: [piece.strip() for piece in name.split(separator)] for name in names}
        uses = Counter([*known, *(piece for pieces in split.values() for piece in set(pieces))])
        # A class's name may well have the other separators, or a fixed number of levels.
        are_lists = separator in "|;" and (known or len(set(map(len, split.values()))) > 1)
        # 1,5 and 2,5 are amounts. 1,3 and 2,4 may be the numbers of tags.
        amounts = [
            pieces for name, pieces in split.items() if pieces[1:] and labels.is_number(name)
        ]
        are_amounts = len({p[1] for p in amounts}) < 2 or any(set(p) - alone for p in amounts)
        for name, pieces in split.items():
            if name in known or not (pieces[1:] and all(pieces)):
                continue
            if are_amounts and labels.is_number(name):
                continue
            if set(pieces) <= alone or (are_lists and any(uses[each] > 1 for each in pieces)):
                raise UserError(
                    f"{source}: {name[:80]!r} may be one label, or several tags. If they are tags, "
                    f"give --tag-separator {separator!r}. {remedy}"
                )


def _entries(cell: Any, separator: str, are_printed: bool) -> list[Any] | None:
    """None for a row without a label."""
    if is_list(cell):
        return list(cell.tolist() if hasattr(cell, "tolist") else cell)
    if are_printed and isinstance(cell, str):
        if (entries := _printed(cell.strip())) is not None:
            return entries
        cell = None if cell.strip().lower() in labels.NO_VALUE else cell
    if _is_missing(cell):  # beside a separator, that is how a row without tags is written
        return [] if separator and not are_printed else None
    return list(_as_text(cell).split(separator)) if separator else [cell]


def _is_missing(cell: Any) -> bool:
    return not cell.strip() if isinstance(cell, str) else formats.is_missing(cell)


def _can_be_a_tag(entry: Any) -> bool:
    is_fraction = isinstance(entry, float) and entry % 1 > 0
    return not (is_list(entry) or isinstance(entry, dict) or is_fraction)


def _as_text(entry: Any) -> str:
    return spellings.whole(str(entry)) if isinstance(entry, float) else str(entry)


def _are_marks(lists: list[list[Any]], known: Sequence[str], source: str) -> bool:
    """Whether [0, 1, 1] marks the tags 1 and 2. A list of tags' numbers would not repeat one."""
    widths = set(map(len, lists))
    if len(widths) != 1 or widths == {1} or not all(e in (0, 1) for each in lists for e in each):
        return False
    if isinstance(lists[0][0], bool) or any(len(set(each)) < len(each) for each in lists):
        return True
    if not set(known) <= {"0", "1"}:
        return False
    are_one_hot = len(set(map(tuple, lists))) > 1
    if known and not are_one_hot:
        raise UserError(
            f"{source}: {lists[0]} may mark one of two tags, or number both. Give marks as true "
            "and false, or the tags as text."
        )
    return are_one_hot


def _refuse_sequences(lists: list[list[Any]], source: str) -> None:
    """Tags rarely repeat within a row. Labels for each token, or each annotator's vote, do."""
    repeating = [each for each in lists if len(set(each)) < len(each)]
    if len(lists) >= _ROWS_TO_SEE_REPEATS and 2 * len(repeating) > len(lists):
        raise UserError(
            f"{source}: most lists repeat an entry, as {repeating[0]!r:.80} does. So they seem to "
            "have a label for each token or place, and only labels of a whole row can be learned. "
            "If they are tags, give each once."
        )


def parse(
    cells: Sequence[Any], place: Callable[[int], str], known: Sequence[str], separator: str = ""
) -> TagLists:
    """From a cell for each row: a list, a printed one, tags with a separator, or a single tag."""
    texts = list(dict.fromkeys(cell for cell in cells if isinstance(cell, str)))
    are_printed = are_printed_lists(texts)
    if not separator and not are_printed:
        refuse_joined(texts, known, place(0), "If it is one, name another separator.")
    rows = [_entries(cell, separator, are_printed) for cell in cells]
    for row, entries in enumerate(rows):
        if not all(map(_can_be_a_tag, entries or ())):
            raise UserError(
                f"{place(row)}: a tag must be a name or a whole number, and not a list, an object "
                "or a fraction."
            )
    lists = [[e for e in each if not _is_missing(e)] for each in rows if each is not None]
    if _are_marks(list(filter(None, lists)), known, place(0)):
        lists = [[number for number, mark in enumerate(each) if mark] for each in lists]
    _refuse_sequences(lists, place(0))
    is_labelled = np.array([each is not None for each in rows], bool)
    codes = np.where(is_labelled, is_labelled.cumsum() - 1, -1)
    found = of_lists([[labels.tidy(_as_text(e)) for e in each] for each in lists], codes, place)
    return found.renamed(labels.as_known(spellings.within_a_column(found.names, known), known))
