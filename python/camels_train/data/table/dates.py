"""Dates and times in the usual spellings, as seconds since 1970 in UTC."""

import contextlib
import warnings

import pandas as pd
from pandas.tseries.api import guess_datetime_format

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


def is_date(cells: pd.Series) -> pd.Series:
    return cells.str.strip().str.fullmatch(_DATE, case=False)


def needs_an_order(cells: pd.Series) -> pd.Series:
    return cells.str.strip().str.match(_THREE_NUMBERS)


def proven_order(cells: pd.Series) -> str | None:
    """Of dates such as 31/01/2024, if the cells show it."""
    text = cells.str.strip()
    if text.str.match(r"\d\d-\d\d-\d\d\b").any():  # the year may be at either end
        return None
    is_day = r"(1[3-9]|2\d|3[01])[-/.]"
    first, second = (text.str.match(start + is_day).sum() for start in ("", r"\d\d?[-/.]"))
    if second > first:
        return "month-first"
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
    for is_last_try in (False, True):  # the last one takes each cell on its own, slowly
        if len(left := text[found.isna()].dropna()):
            with warnings.catch_warnings(action="ignore"):
                form = None if is_last_try else guess_datetime_format(left.iloc[0])
            times = pd.to_datetime(left, format=form or "mixed", errors="coerce", utc=True)
            found = found.fillna(seconds(times))
    return found


def written(moment: float) -> str:
    return str(pd.Timestamp(int(moment), unit="s")).removesuffix(" 00:00:00")
