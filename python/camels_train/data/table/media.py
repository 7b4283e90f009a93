"""Which columns of a first table go through an encoder, and which others are learned with them."""

import re

import pandas as pd

from camels_train.data import folders
from camels_train.data.table import pictures
from camels_train.data.table.header import key
from camels_train.data.table.ids import ROWS_TO_JUDGE
from camels_train.data.table.kinds import FREE_TEXT, NAMES, fit_kind, is_word, kind_of
from camels_train.data.table.layout import Expected
from camels_train.data.table.sheet import Sheet, is_text

_SAMPLE = 1000
_TEXT_NAMES = ("text", "sentence", "utterance", "review", "message", "tweet", "query")
_OF_A_TEXT = re.compile(
    rf"\b({'|'.join(_TEXT_NAMES)}|title|body|subject|headline|summary|abstract|description|content"
    r"|comment|caption|question|answer|premise|hypothesis|document)s?\d*\b"
)
_OF_A_LABEL = re.compile(r"\blabels?\d*\b")
_WORDS_OF_A_PHRASE, _WORDS_OF_PROSE = 3, 5  # on average. People's names have up to four or so.
_CHARACTERS_OF_A_WORD = 3  # in a script that has no spaces


def _has_strings(sheet: Sheet, name: str) -> bool:
    cells = sheet.frame[name]
    return is_text(cells) and all(
        isinstance(c, str | int | float) for c in cells.dropna()[:_SAMPLE]
    )


def _words(sheet: Sheet, name: str) -> float:
    """In a typical cell."""
    cells = sheet.text(name).dropna()[:_SAMPLE]
    unspaced = cells.str.count("[\u0e00-\u0eff\u3040-\u9fff]") / _CHARACTERS_OF_A_WORD
    return float((cells.str.count(r"\S+") + unspaced).mean()) if len(cells) else 0.0


def main_text(sheet: Sheet, names: list[str], has_two_columns: bool) -> str | None:
    """By its name, or as all that stands beside a label."""
    words = [name for name in names if _has_strings(sheet, name)]
    prose = [name for name in words if kind_of(sheet, name) == FREE_TEXT]
    wordy = [name for name in words if _words(sheet, name) >= _WORDS_OF_A_PHRASE]
    named = [name for name in words if key(name) in _TEXT_NAMES]
    if has_two_columns:
        found = named or prose or wordy
    else:
        found = [name for name in named if name in prose + wordy]
    found = [name for name in found if key(name) == "text"] or found
    return found[0] if len(found) == 1 else None


def _is_prose(sheet: Sheet, name: str, fewest_rows: int) -> bool:
    """Whether it is enough to call for an encoder, as a column of people's names is not."""
    kind, is_named_so = fit_kind(sheet, name, fewest_rows), _OF_A_TEXT.search(key(name))
    if kind == FREE_TEXT:
        return _words(sheet, name) >= (_WORDS_OF_A_PHRASE if is_named_so else _WORDS_OF_PROSE)
    return bool(is_named_so) and kind == "category" and _words(sheet, name) >= _WORDS_OF_PROSE


def _is_further_text(sheet: Sheet, name: str) -> bool:
    """Where there is an encoder anyway."""
    kind = kind_of(sheet, name)
    if kind not in (NAMES, "category") or not _OF_A_TEXT.search(key(name)):
        return kind == FREE_TEXT
    is_varied = sheet.frame[name].nunique() > ROWS_TO_JUDGE and _words(sheet, name) > 1
    return is_varied or _words(sheet, name) >= _WORDS_OF_A_PHRASE


def find(sheet: Sheet, names: list[str], expected: Expected, stated: list[str]) -> dict[str, str]:
    """The kind of each that is "text" or "image". ``stated`` are texts. The main one is first."""
    paths = [name for name in names if name not in stated and pictures.holds_images(sheet, name)]
    images = [name for name in paths if pictures.are_there(sheet, name, expected)]
    others = [name for name in names if name not in paths]
    words = [name for name in others if _has_strings(sheet, name)]
    of_labels = {*map(key, expected.labels), *filter(_OF_A_LABEL.search, map(key, words))}
    unlabelled = [name for name in words if key(name) not in of_labels]
    main = main_text(sheet, unlabelled, len(names) <= 2 and not paths and not stated)
    fewest_rows = expected.settings.min_category_rows
    texts = [*stated, *filter(None, [main])]
    texts += [name for name in unlabelled if _is_prose(sheet, name, fewest_rows)]
    if texts or images:
        texts += [name for name in unlabelled if _is_further_text(sheet, name)]
    return dict.fromkeys(images, "image") | dict.fromkeys(texts, "text")


def _is_the_labels_twin(sheet: Sheet, name: str, label: str) -> bool:
    """Whether it repeats the label, or one of the two numbers what the other names."""
    (own, values), (theirs, classes) = sheet.coded(name), sheet.coded(label)
    pairs = pd.DataFrame({"own": own, "theirs": theirs})[theirs >= 0].drop_duplicates()
    if not (
        pairs["own"].is_unique and pairs["theirs"].is_unique and len(own) >= 2 * len(pairs) > 2
    ):
        return False
    are_words = [all(map(is_word, each)) for each in (values, classes)]
    is_numbered = label in sheet.named or name in sheet.named or are_words[0] != are_words[1]
    return is_numbered or set(map(key, values)) == set(map(key, classes))


def why_left_out(sheet: Sheet, name: str, label: str | None) -> str | None:
    """For a column beside a text or an image. Published data has many that no new row will have."""
    if _OF_A_LABEL.search(key(name)) or (label and _is_the_labels_twin(sheet, name, label)):
        return "a label too; --label-column learns one, and --category-columns keeps one"
    if holds_splits(sheet, name):
        return "names of splits, whose rows are all learned"
    if sheet.omits_gaps and "." in name and 2 * sheet.frame[name].count() < len(sheet.frame):
        return "nested, and absent from most records, as annotations are"
    return None


def holds_splits(sheet: Sheet, name: str) -> bool:
    values = sheet.coded(name)[1]
    return len(values) <= 4 and all(map(folders.split_in, values)) and folders.are_splits([*values])
