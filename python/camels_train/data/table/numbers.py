"""Numbers as spreadsheets write them: with either decimal mark, thousands, currency or per cent."""

from collections.abc import Collection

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
    bare = text.str.replace(r"^\((.*)\)$", r"-\1", regex=True)  # as accountants write a loss
    bare = bare.str.replace(r"^([+-]?)[$€£¥] ?| ?[$€£¥%]$", r"\1", regex=True)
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


def survey(cells: Collection[tuple[int, str]]) -> tuple[set[int], str | None]:
    """Of distinct cells with their columns: the columns of words, and the others' decimal mark.

    It is the mark that more cells need, and None if all are such as 1,234, which could have either.
    """
    frame = pd.DataFrame(list(cells), columns=["column", "text"]).astype({"text": "str"})
    frame = frame[~is_missing(frame["text"])]
    point, comma = (parse(frame["text"], mark).notna() for mark in ".,")
    shares = (point | comma).groupby(frame["column"]).mean()
    words = set(shares.index[shares < 0.8].tolist())
    lead = (point.astype(int) - comma.astype(int))[~frame["column"].isin(words)].sum()
    return words, "." if lead > 0 else "," if lead < 0 else None


def mark_of(frame: pd.DataFrame, parsed_with: str | None = None) -> str | None:
    """The decimal mark that a frame's text shows, or else the one that gave it fractions."""
    columns = [cells for _, cells in frame.items()]
    step = 1 if parsed_with else len(frame) // 10_000 + 1
    texts = {
        (place, cell)
        for place, cells in enumerate(columns)
        if cells.dtype in ("str", object)
        for cell in cells.iloc[::step].tolist()
        if isinstance(cell, str)
    }
    if not texts:
        return None
    floats = (cells for cells in columns if cells.dtype == float)
    has_fractions = parsed_with and any((cells % 1 > 0).any() for cells in floats)
    return survey(texts)[1] or (parsed_with if has_fractions else None)
