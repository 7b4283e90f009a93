"""Dates and times in the usual spellings, as seconds since 1970 in UTC."""

import contextlib

import pandas as pd

_CLOCK = r"([01]?\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d+)?)?( ?[ap]m)?"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAYS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d{4}-(0[1-9]|1[0-2])",
    r"\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?[-/]\d\d?[-/]\d\d|\d\d\.\d\d\.\d\d",
    rf"\d\d?[- ]{_MONTH}[-, ]+(\d\d)?\d\d|{_MONTH} (\d\d?(st|nd|rd|th)?,? )?\d{{4}}",
)
_ZONE = r" ?(z|utc|gmt|[+-]\d\d(:?\d\d)?)"
_DATE = rf"([a-z]{{3,9}},? )?({'|'.join(_DAYS)})([ t,]+{_CLOCK}({_ZONE})?)?|{_CLOCK}"
_THREE_NUMBERS = r"^(\d\d?)[-/.](\d\d?)[-/.](\d+)"
_AS_ISO = {"day-first": r"\3-\2-\1", "month-first": r"\3-\1-\2", "year-first": r"\1-\2-\3"}
_FORMS = [
    day + clock
    for day in ("%Y-%m-%d", "%d-%b-%y", "%d-%b-%Y", "%d %b %Y", "%b %d, %Y", "%B %d, %Y")
    for clock in ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
]


def is_date(cells: pd.Series) -> pd.Series:
    return cells.str.strip().str.fullmatch(_DATE, case=False)


def needs_an_order(cells: pd.Series) -> pd.Series:
    return cells.str.strip().str.match(_THREE_NUMBERS)


def proven_order(cells: pd.Series) -> str | None:
    """Returns the order of day and month if the cells show it, as 31/01/2024 does."""
    text = cells.str.strip()
    is_day = r"(1[3-9]|2\d|3[01])[-/.]"
    first, second = (text.str.match(start + is_day).sum() for start in ("", r"\d\d?[-/.]"))
    if second > first:
        return "month-first"
    # A year of two digits may be at either end. It is clearly the last if that varies less.
    short = text[text.str.match(r"\d\d[-/.]\d\d[-/.]\d\d\b")]
    if len(short) and short.str[:2].nunique() <= short.str[6:8].nunique():
        return None
    return "day-first" if first or text.str.match(r"\d\d?\.\d").any() else None


def seconds(times: pd.Series) -> pd.Series:
    return (
        pd.to_datetime(times, utc=True) - pd.Timestamp(0, unit="s", tz="UTC")
    ).dt.total_seconds()


def parse_iso(cells: pd.Series) -> pd.Series | None:
    """Several times faster than `parse`, for a column that is all in the plainest form."""
    with contextlib.suppress(ValueError):
        return cells.astype("timestamp[s][pyarrow]").astype("int64[pyarrow]").astype(float)
    return None


def _fits(cell: str, form: str) -> bool:
    return bool(pd.notna(pd.to_datetime(cell, format=form, errors="coerce")))


def parse(cells: pd.Series, order: str) -> pd.Series:
    """NaN for each cell that is not a date."""
    text = cells.str.strip().where(is_date(cells))
    for pattern, replacement in [
        (_THREE_NUMBERS, _AS_ISO[order]),
        (r"^((69|[7-9]\d)-\d)", r"19\1"),
        (r"^(\d\d-\d)", r"20\1"),
        (r"^(\d\d?:)", r"1970-01-01 \1"),
    ]:
        text = text.str.replace(pattern, replacement, regex=True)
    found = seconds(pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True))
    left = text[found.isna()].dropna()
    if left.empty:
        return found
    forms = [form for form in _FORMS if _fits(left.iloc[0], form)]
    for form in [*forms, "mixed"]:  # which takes each cell on its own, twenty times slower
        left = text[found.isna()].dropna()
        found = found.fillna(seconds(pd.to_datetime(left, format=form, errors="coerce", utc=True)))
    return found


def written(moment: float) -> str:
    return str(pd.Timestamp(int(moment), unit="s")).removesuffix(" 00:00:00")
