"""What kind of feature a table's column is, by its cells, or why it is none."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from pandas.api import types

from camels_train.data import formats, labels
from camels_train.data.table import dates, ids, numbers
from camels_train.data.table.sheet import Sheet, is_text

KINDS = ("number", "boolean", "category", "date")
FREE_TEXT, IDS = "free text", "row numbers or ids; --number-columns keeps one"
NAMES = "names or ids; --category-columns keeps one"
_SAMPLE, _COMMON = 1000, 5
TOO_FEW = "nearly empty"
# The reasons that a later stage may overturn, as `InputFormat.waiting` calls them.
WAITING = {"empty": "empty", TOO_FEW: "empty", NAMES: "names", FREE_TEXT: "names", IDS: "names"}


def _mostly(is_of_kind: Callable[[pd.Series], pd.Series], sample: pd.Series) -> bool:
    """A few odd cells are faults to report, while a 3+ beside 1 and 2 is a category."""
    codes, distinct = pd.factorize(sample)
    is_odd = ~is_of_kind(pd.Series(distinct)).to_numpy()
    odd = is_odd[codes]
    is_rare = odd.sum() <= max(len(sample) // 100, 1) and 2 * odd.sum() < len(sample)
    return bool(is_rare or is_odd.mean() < 0.1)


def _is_plain(cell: object) -> bool:
    return not (
        types.is_list_like(cell)
        or isinstance(cell, bytes | formats.Stored)
        or formats.is_pil_image(cell)
    )


def _kind_of_text(sheet: Sheet, name: str) -> str:
    filled = np.flatnonzero(sheet.frame[name].notna())
    cells = sheet.frame[name].iloc[filled[:: len(filled) // _SAMPLE + 1]]
    if cells.dtype == object and not all(map(_is_plain, cells)):
        return "lists or objects"
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return "category"
    sample = cells.astype(object).astype("str").reset_index(drop=True)
    if numbers.is_missing(sample).all():  # the sample may have passed over a few values
        sample = sheet.coded(name)[1]
    if (sample := sample[~numbers.is_missing(sample)]).empty:
        return "empty"
    if sample.str.strip().str.lower().isin(numbers.TRUTH).all():
        return "boolean"
    for kind, is_of_kind in [("date", dates.is_date), ("number", numbers.is_number)]:
        if _mostly(is_of_kind, sample):
            return kind
    words = sample.str.count(r"\S+").mean()
    if words >= 5 and sample.nunique() > 100:
        return FREE_TEXT
    rows, distinct = len(filled), len(sheet.coded(name)[1])
    if distinct == rows > 2 or distinct > max(rows / 2, ids.ROWS_TO_JUDGE):
        is_prose = words >= 3 or not sample.str.isascii().any()  # some scripts have no spaces
        return FREE_TEXT if is_prose else NAMES
    return "category"


def kind_of(sheet: Sheet, name: str) -> str:
    """One of `KINDS`, or else why the column is no feature."""
    cells = sheet.frame[name]
    if pd.isna(cells.array[:1]).all() and cells.isna().all():
        return "empty"
    if types.is_bool_dtype(cells):
        return "boolean"
    if types.is_datetime64_any_dtype(cells):
        return "date"
    if is_text(cells):
        return _kind_of_text(sheet, name)
    return "number"


def _has_common_values(sheet: Sheet, name: str) -> bool:
    """Whether a fifth of the cells hold values that many rows share, whatever the rest hold."""
    codes = sheet.coded(name)[0]
    counts = np.bincount(codes[codes >= 0])
    common = counts[counts >= _COMMON]
    return bool(len(common) > 1 and 5 * common.sum() >= counts.sum())


def _are_mostly_amounts(cells: pd.Series) -> bool:
    """As readings are, with some <0.1 among them. Ids have no fractions."""
    return bool(cells.str.fullmatch(r"\s*-?\d*[.,]\d+\s*").mean() > 0.5)


def feature_kind(sheet: Sheet, name: str) -> str:
    """As `kind_of`, for a column that has no other role and that no flag names."""
    kind, cells = kind_of(sheet, name), sheet.frame[name]
    if kind == "number" and ids.are_ids(name, cells):
        return IDS
    if kind in (FREE_TEXT, NAMES) and _has_common_values(sheet, name):
        return "category"
    # In few rows, most values of a wide category occur once. Unlike names, some occur again.
    if kind == NAMES and cells.count() < _SAMPLE and cells.nunique() <= 0.9 * cells.count():
        return "category"
    if kind == NAMES and _are_mostly_amounts(sheet.coded(name)[1]):
        return "number"
    return kind


def fit_kind(sheet: Sheet, name: str, fewest_rows: int) -> str:
    """As `feature_kind`, for `camels fit`. A few values would be stored as their scale."""
    filled = sheet.frame[name].count()
    if 0 < filled < min(fewest_rows, len(sheet.frame) / 4):
        return TOO_FEW
    return feature_kind(sheet, name)


def is_word(cell: str) -> bool:
    return not labels.is_number(cell.strip())
