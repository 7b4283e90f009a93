"""Labelled data that is handed to a model from Python, in the forms that the readers take."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from torch.utils.data import Dataset, Subset

from camels_train.data import formats
from camels_train.data.inputs import InputFormat
from camels_train.data.labels import Labels
from camels_train.errors import UserError


@dataclass(frozen=True)
class InMemory:
    data: Any
    test: Any = None
    for_own_model: bool = False
    labels: Labels | None = None  # replace those in `data`, and are taken exactly as they are
    weights: Any = None  # one for each row
    texts: list[str] | None = None  # that stand for the rows, if `data` has their embeddings

    def readable(self, inputs: InputFormat | None) -> Self:
        """With texts as a data frame, and a Dataset's labels as its class names."""
        data, test = (_readable(each, inputs) for each in (self.data, self.test))
        return replace(self, data=data, test=test)


class _WithNames(Dataset[tuple[Any, str]]):
    """Each ImageFolder numbers its classes from 0, so only their names tell stages apart."""

    def __init__(self, samples: Any, names: Sequence[str]) -> None:
        self._samples, self._names = samples, names

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, row: int) -> tuple[Any, str]:
        x, y = self._samples[row][:2]
        return x, str(self._names[y])


def _named(data: Any) -> Any:
    inner = data
    while isinstance(inner, Subset):
        inner = inner.dataset
    has_names = isinstance(inner, Dataset) and getattr(inner, "classes", None) is not None
    is_renumbered = getattr(inner, "target_transform", None) is not None
    return _WithNames(data, inner.classes) if has_names and not is_renumbered else data


def _readable(data: Any, inputs: InputFormat | None) -> Any:
    if not isinstance(data, tuple | list) or not data:
        return _named(data)
    if formats.is_a_column(data[0]):
        data = tuple(map(list, data))
    x = data[0]
    takes_text = inputs is not None and inputs.text_column
    are_texts = isinstance(formats.first_of(x), str) and (takes_text or not formats.are_images(x))
    are_all_missing = isinstance(x, list) and formats.first_of(x) is None
    if not are_texts and not (takes_text and are_all_missing):
        return [*map(_named, data)]
    if len(data) != 2 or (isinstance(data, list) and isinstance(x, tuple)):
        raise UserError("Give texts as one pair (texts, labels), and not as a pair for each text.")
    if inputs is not None and inputs.is_joined:
        raise UserError(inputs.needs_its_table("The data holds only texts"))
    import pandas as pd

    return pd.Series(x, dtype=None if are_texts else "str").to_frame("text"), data[1]
