"""Telling a last row of totals from a row of data."""

import math
from typing import Any, NamedTuple

import pandas as pd
from pandas.api import types

from camels_train.data.table import numbers

_TOTAL = r"(?i)\s*((grand|sub)[ -]?)?(totals?|sum|summe|gesamt|totale|totaal|somme|suma)\s*:?\s*"


class _Sum(NamedTuple):
    terms: int  # that are not 0
    is_new: bool  # whether no row above has this value


def _as_numbers(cells: pd.Series, mark: str) -> pd.Series:
    if types.is_numeric_dtype(cells):
        return cells.astype(float)
    written = cells.map(lambda c: str(c).replace(".", mark) if isinstance(c, float) else c)
    return numbers.parse(written.astype("str"), mark)


def _as_sum(value: float, above: pd.Series, may_be_rounded: bool) -> _Sum | None:
    # A spreadsheet adds exact values and saves rounded ones. Far above each term, near is enough.
    is_far_above = abs(value) > 2 * above.abs().max()
    tolerance = 0.01 if may_be_rounded and is_far_above else 1e-6
    if not math.isclose(value, above.sum(), rel_tol=tolerance, abs_tol=1e-9):
        return None
    return _Sum(int((above.abs() > 0).sum()), not (above == value).any())


def are_in_last_row(frame: Any, mark: str) -> bool:
    """A row that is called Total needs one clear sum. Any other must be nothing but sums.

    ``frame`` is a sheet's, so it is read column by column.
    """

    def above(name: str) -> pd.Series:
        return frame[name].iloc[:-1]

    cells = pd.Series({name: frame[name].iloc[-1] for name in frame.columns}, dtype=object).dropna()
    values = _as_numbers(cells, mark)
    words = cells[values.isna()].astype("str")
    words = words[~numbers.is_missing(words)]
    titles = words.index[words.str.fullmatch(_TOTAL)]
    is_titled = not titles.empty
    if not is_titled and any((above(name) == cells[name]).any() for name in words.index):
        return False  # it has a class or a category, as the other rows do

    if is_titled and len(cells) == 1:  # formulas without values. Among words, it may be a name.
        others = above(titles[0]).dropna()
        return not others.empty and bool(_as_numbers(others, mark).notna().all())

    choices = [slice(None)]
    for name in titles:  # a grand total does not count the subtotals
        is_subtotal = above(name).astype("str").str.contains("total", case=False)
        choices += [~is_subtotal] if is_subtotal.any() else []
    sums: list[_Sum | None] = []
    for name, value in values.dropna().items():
        amounts = _as_numbers(above(name), mark)
        found = (_as_sum(value, amounts[rows], is_titled) for rows in choices)
        sums.append(next(filter(None, found), None))
        if sums[-1] is None and not is_titled:
            return False
    terms = [each.terms for each in sums if each and each.is_new and each.terms > 1]
    clear = sum(count > 3 for count in terms)
    if is_titled:
        return clear > 0 or (bool(terms) and all(sums))
    return clear > 1 or (clear == 1 and len(words) + len(sums) < len(frame.columns))
