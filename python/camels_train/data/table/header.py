"""Finding a table's header among its first rows, and its columns by their names."""

import itertools
import operator
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from camels_train.data.labels import NO_VALUE, is_number, tidy

ROWS_SEARCHED = 1000
_LATEST_HEADER = 100
Rows = Sequence[Sequence[str]]


def key(name: str) -> str:
    """What two spellings of a column's name share."""
    return re.sub(r"[\s_]+", " ", tidy(name).casefold())


def find(names: Collection[str], wanted: str) -> list[str]:
    return [wanted] if wanted in names else [name for name in names if key(name) == key(wanted)]


@dataclass(frozen=True)
class Header:
    row: int
    names: list[str]
    rank: tuple[bool, int]  # whether it has an expected name, and how well later rows fit it
    looks_like_data: bool


def filled_width(cells: Sequence[str]) -> int:
    return next((n for n in range(len(cells), 0, -1) if cells[n - 1].strip()), 0)


def fits(cells: Sequence[str], width: int) -> bool:
    return len(cells) >= width and not any(map(str.strip, cells[width:]))


def _is_word(cell: str) -> bool:
    return any(map(str.isalpha, cell)) and not is_number(cell) and cell.lower() not in NO_VALUE


def _names_numbers(names: list[str], below: Rows) -> bool:
    """Whether a word stands above numbers, which only a header's does."""
    words = [column for column, name in enumerate(names) if _is_word(name)]
    return any(is_number(row[column].strip()) for column in words for row in below[:20])


def _looks_like_data(names: list[str], below: Rows, expected: Collection[str]) -> bool:
    others = [row for row in below if any(map(operator.ne, map(tidy, row), names))]
    if _names_numbers(names, others):
        return False
    words = {column: name for column, name in enumerate(names) if _is_word(name)}
    own = [word for c, word in words.items() if all(row[c].strip() != word for row in others)]
    if any(key(word) in expected for word in own):
        return False
    # Columns may be named by numbers, such as 0, 1, 2 or years, but those come in equal steps.
    values = [float(name.replace(",", ".")) for name in names if is_number(name)]
    steps = {round(after - before, 6) for before, after in itertools.pairwise(values)}
    are_names = len(values) > 2 and len(steps) == 1 and steps != {0}
    return 2 * len(own) <= len(words) > 0 or (bool(values) and not are_names)


def _continues_a_table(above: Sequence[str], names: list[str], below: Rows) -> bool:
    """Whether this row has amounts, or it or the one above has a cell that comes again below."""
    others = [row for row in below if any(map(operator.ne, map(tidy, row), names))]
    if _names_numbers(names, others):
        return False
    seen = {(c, tidy(cell)) for row in (above, names) for c, cell in enumerate(row) if cell.strip()}
    comes_again = any((c, tidy(cell)) in seen for row in others for c, cell in enumerate(row))
    return comes_again or _looks_like_data(names, below, ())


def _groups_the_columns(names: list[str], following: Sequence[str]) -> bool:
    has_gaps = not all(names[1:]) and len(list(filter(None, names))) < filled_width(following)
    return has_gaps and all(_is_word(cell) for cell in following[: len(names)])


def best_header(rows: Rows, expected: Collection[str]) -> Header | None:
    """Titles may stand above the header: of the rows that could be it, the later rows vote."""
    filled = [(index, row) for index, row in enumerate(rows) if any(map(str.strip, row))]
    found: dict[tuple[int, bool], Header] = {}
    for position, (index, row) in enumerate(filled[:_LATEST_HEADER]):
        names = [tidy(cell) for cell in row[: filled_width(row)]]
        below = [later for _, later in filled[position + 1 :]]
        keys = {key(name) for name in names if name in expected or _is_word(name)}
        if "y" in keys and not _names_numbers(
            names, [r for r in below[:20] if fits(r, len(names))]
        ):
            keys.remove("y")  # which may be a yes
        has_expected = not keys.isdisjoint(expected)
        if (len(names), has_expected) in found or (below and _groups_the_columns(names, below[0])):
            continue
        fitting = [later for later in below if fits(later, len(names))]
        is_inside = (len(names), False) in found and filled_width(rows[index - 1]) > 1
        if is_inside and _continues_a_table(rows[index - 1], names, fitting):
            continue  # a row of the table, whose shop happens to be Target
        is_data = _looks_like_data(names, fitting, expected)
        # Any text is a table of one column, so that is the last choice.
        votes = 2 * len(fitting) - len(below) if len(names) > 1 else -len(rows)
        header = Header(index, names, (has_expected and not is_data, votes), is_data)
        found[len(names), has_expected] = header
        if header.rank > (True, 0):
            break
    return max(found.values(), key=lambda header: header.rank, default=None)


def first_data_row(rows: Rows) -> Header | None:
    """Makes up a header for a file that has none, with the names 1, 2 and so on."""
    filled = [index for index, row in enumerate(rows) if any(map(str.strip, row))]
    if not filled:
        return None
    width = max(filled_width(row) for row in rows if len(row) == len(rows[filled[0]]))
    votes = sum(fits(row, width) for row in rows) if width > 1 else 0
    return Header(filled[0] - 1, [str(n + 1) for n in range(width)], (False, votes), False)
