"""Labels that come as an array or a list: classes, tags or amounts."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from camels_train.data import labels, tags
from camels_train.data.inputs import Array, as_array
from camels_train.errors import UserError

# Takes the labels, their name in a message, and the number of samples.
Parser = Callable[[Any, str, int], labels.Labels | Array]


def are_tag_lists(y: Any) -> bool:
    """Lists of numbers that have one length are an array: one-hot, or a column."""
    if getattr(y, "dtype", object) != np.dtype(object) or not tags.is_list(y):
        return False
    lists = [cell for cell in y if tags.is_list(cell)]
    are_ragged = 0 < len(lists) < len(y) or len(set(map(len, lists))) > 1
    return are_ragged or any(isinstance(entry, str) for each in lists for entry in each)


def _as_array(y: Any) -> Array:
    """NumPy would round a list's long whole numbers, and make a word of a NaN among words."""
    is_plain = isinstance(y, list | tuple) and all(isinstance(v, int | float | str) for v in y)
    return np.array(y, object) if is_plain else as_array(y)


def _tag_lists(y: Any, source: str, count: int, known: Sequence[str]) -> tags.TagLists:
    cells = tags.cells_of(y)
    if len(cells) != count:
        raise UserError(f"{source} must hold the tags of {count} samples, and has {len(cells)}.")
    found = tags.parse(cells, lambda row: f"{source}[{row}]", known)
    if (is_missing := found.codes < 0).any():
        place = found.place(int(is_missing.argmax()))
        raise UserError(f"{place}: the label is missing. A row without tags has an empty list.")
    return found


def for_target(target: str, are_classes: bool, known: Sequence[str]) -> Parser:
    def parse(y: Any, source: str, count: int) -> labels.Labels | Array:
        if target == "tags":
            return _tag_lists(y, source, count, known)
        if are_tag_lists(y):
            raise tags.AreTags(f"{source} holds lists. {labels.FOR_TAGS}")
        if target == "regression":
            return labels.amounts(_as_array(y), source, count)
        return labels.from_array(_as_array(y), source, count, known, are_classes)

    return parse
