"""Numbers as spreadsheets write them: with either decimal mark, thousands, currency or per cent."""

import pandas as pd

from camels_train.data.labels import NO_VALUE

MARKS = {"point": ".", "comma": ","}
OTHER_MARK = {".": ",", ",": "."}
TRUTH = ("true", "false")
_AS_ASCII = str.maketrans("−’\xa0\u202f．０１２３４５６７８９", "-'  .0123456789")


def is_missing(cells: pd.Series) -> pd.Series:
    return cells.isna() | cells.str.strip().str.lower().isin(NO_VALUE)


def parse(cells: pd.Series, mark: str) -> pd.Series:
    """NaN for each cell that is not a number with this decimal mark."""
    text = cells.str.strip().fillna("")
    if (is_foreign := ~text.str.isascii()).any():
        text = text.mask(is_foreign, text[is_foreign].str.translate(_AS_ASCII))
    bare = text.str.replace(r"^([+-]?)[$€£¥] ?| ?[$€£¥%]$", r"\1", regex=True)
    group = f"[{OTHER_MARK[mark]}' ]"
    is_grouped = bare.str.fullmatch(rf"[+-]?[1-9]\d{{0,2}}({group}\d{{3}})+([{mark}]\d*)?")
    bare = bare.mask(is_grouped, bare.str.replace(group, "", regex=True))
    is_number = bare.str.fullmatch(rf"[+-]?(\d+[{mark}]?\d*|[{mark}]\d+)([eE][+-]?\d+)?")
    values = bare.where(is_number).str.replace(mark, ".").astype(float)
    values = values.mask(text.str.endswith("%"), values / 100)
    is_word = text.str.lower().isin(TRUTH)
    return (
        values.mask(is_word, text.str.lower() == "true").astype(float) if is_word.any() else values
    )


def is_number(cells: pd.Series) -> pd.Series:
    found = parse(cells, ".").notna()
    return found if found.all() else found | parse(cells, ",").notna()


def proven_mark(cells: pd.Series) -> str | None:
    """The mark that more cells need. A cell such as 1,234 could have either."""
    point, comma = (parse(cells, mark).notna().sum() for mark in ".,")
    return "." if point > comma else "," if comma > point else None
