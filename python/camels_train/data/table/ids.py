"""Telling row numbers and ids from measurements. In a sorted file they give the label away."""

import re

import pandas as pd

from camels_train.data.table.header import key

ROWS_TO_JUDGE = 20
_SAMPLE = 1000
_ROW_NUMBERS = re.compile(r"id|idx|index|unnamed: [\d.]+|level 0|row[ .]?(names?|id|number|no)")
_ID = re.compile(
    r"(?i:(^|[\s_.-])(id([\s_.-].*)?|uuid|key))$|[a-z]I[dD]$"
    r"|(?i:(user|customer|client|passenger|patient|order|item|product|sample|record)id)$"
)
_NUMBERED = re.compile(r"(^|[\s_.-])(no\.?|nr)$", re.IGNORECASE)
# A word of a column's name that says what was measured, and a last word that says what was counted.
_MEASURED = re.compile(
    r"(year|yr|quarter|month|week|day|hour|minute|second|time|age|dose|dosage|duration|tenure"
    r"|temp|temperature|pressure|humidity|concentration|ph|voltage|current|power|frequency"
    r"|wavelength|speed|rpm|angle|degree|distance|depth|altitude|height|width|length|size|area"
    r"|volume|weight|mass|load|price|cost|amount|income|salary|budget|quantity|qty|score|percent"
    r"|date|period|timestamp|season|elevation|radius|diameter|thickness|mileage|population|revenue"
    r"|sale|capacity|energy|calorie|force|torque|density|rainfall|grade|floor|usd|eur|kw|kwh|ft|lb"
    r"|pct|rate|level|experience|mg|kg|ml|mm|cm|km|hz)s?"
    r"|jahr|monat|woche|alter|dosis|année|annee|mois|âge|año|ano|anno|mes|edad|idade|jaar|leeftijd"
)
_COUNTED = re.compile(
    r"#|n|no|num|number|serial|seq|sequence|row|line|entry|record|case|obs|observation|sample|subject"
    r"|participant|respondent|patient|customer|client|user|order|invoice|ticket|item"
)
_FIRST_YEAR, _LAST_YEAR = 1700, 2100


def names_row_numbers(name: str) -> bool:
    return _ROW_NUMBERS.fullmatch(key(name)) is not None


def holds_row_numbers(name: str, cells: pd.Series) -> bool:
    """By its name. A column without one, or an `index`, may also hold prices or categories."""
    if not names_row_numbers(name):
        return False
    if not key(name).startswith(("index", "unnamed")) or cells.count() < 0.9 * len(cells):
        return True
    values = pd.to_numeric(cells, errors="coerce").dropna().astype(float)
    if (values % 1 > 0).any():
        return key(name) != "index" and values.is_monotonic_increasing
    # The index of joined frames repeats too, but it counts.
    is_counting = (values.diff() > 0).mean() > 0.7
    return bool(is_counting or not 1 < cells.astype("str").nunique() <= len(cells) / 5)


def is_named_as_id(name: str) -> bool:
    return key(name) == "id" or bool(_ID.search(name) or _NUMBERED.search(name))


def are_codes(cells: pd.Series) -> bool:
    """Whether texts are all like T-1023 or a UUID, and unlike names and addresses."""
    start = cells[:_SAMPLE].dropna().astype("str")
    return bool(len(start) and start.is_unique and start.str.fullmatch(r"[\w#/-]*\d[\w/-]*").all())


def _words(name: str) -> list[str]:
    """Of BirthYear, birth_year and "birth year (AD)" alike."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+|#", spaced.lower())


def _counts_rows(values: pd.Series, words: list[str]) -> bool:
    """Whether distinct whole numbers lie as those of a counter do."""
    count, low, high = len(values), float(values.min()), float(values.max())
    # Measurements would repeat in so narrow a range. The fewer the rows, the narrower it must be.
    is_crowded = high - low < count * (2 if count >= 5 * ROWS_TO_JUDGE else 1)
    if not is_crowded and values.diff().nunique() > 1:
        return False
    if words and _COUNTED.fullmatch(words[-1]):
        return True
    if low < 0 or _FIRST_YEAR <= low <= high < _LAST_YEAR:
        return False
    if not is_crowded:  # 10, 20, 30 is a series of settings, unless the numbers are long and odd
        return low >= 100_000 and bool((values % 100).any())
    # A counter starts near 0, goes on from a round number, or is too long for an age or the like.
    return low <= max(2, count / 10) or low % 50 == 1 or high > 120


def are_ids(name: str, cells: pd.Series) -> bool:
    """Whether a column of numbers just tells its rows apart."""
    words = _words(name)
    if not _ID.search(name) and any(map(_MEASURED.fullmatch, words)):
        return False
    is_named = bool(_ID.search(name) or _NUMBERED.search(name))
    if key(name) == "no":  # which may be nitric oxide
        is_named = cells.is_monotonic_increasing
    start = cells.array[:_SAMPLE]
    if 2 * len(start.unique()) < len(start):
        return False
    first = pd.to_numeric(pd.Series(start), errors="coerce").dropna().to_numpy(float)
    if (first != first.round()).any():
        return False
    values = pd.to_numeric(cells, errors="coerce").dropna()
    if is_named:
        return bool(values.nunique() >= 0.9 * len(values))
    return len(values) >= ROWS_TO_JUDGE and values.is_unique and _counts_rows(values, words)
