"""A stage's data, as inputs and targets for the head."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import Dataset, Subset

from camels_train.config import fitting
from camels_train.config.settings import Settings
from camels_train.data import InMemory, InputFormat, Prior, Samples, labels, load_source
from camels_train.data.inputs import centre_and_spread
from camels_train.data.messages import counted
from camels_train.data.source import Part, Source
from camels_train.data.splitting import classes_of, describe_labels
from camels_train.errors import UserError

_ROWS_IN_DIGEST = 256


@dataclass(frozen=True)
class StageData:
    source: Source
    inputs: InputFormat
    classes: list[str]  # with the known ones first; or a numeric target's name
    samples: Samples  # a numeric target is standardised
    notes: list[str]

    def digest(self) -> str:
        """To know the same data again. Of inputs that are read on demand, it takes only some."""
        rows = torch.arange(0, len(self.samples), len(self.samples) // _ROWS_IN_DIGEST + 1)
        some = self.samples.take(rows) if self.samples.read else self.samples
        digest = hashlib.sha256(repr(self.source.train.texts).encode())
        for values in (self.samples.y, some.x):
            digest.update(values.contiguous().numpy().data)
        return digest.hexdigest()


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


def _readable(data: Any) -> Any:
    """A pair of texts and labels becomes a pair of a data frame and labels."""
    if not isinstance(data, tuple | list) or not data:
        return _named(data)
    texts = data[0]
    is_column = isinstance(texts, list | tuple) or getattr(texts, "ndim", 0) == 1
    if not is_column or not isinstance(next(iter(texts), None), str):
        return [*map(_named, data)]
    if len(data) != 2 or (isinstance(data, list) and isinstance(texts, tuple)):
        raise UserError("Give texts as one pair (texts, labels), and not as a pair for each text.")
    import pandas as pd

    return pd.Series(texts).to_frame("text"), data[1]


def in_memory(data: Any, test: Any) -> InMemory | None:
    return None if data is None else InMemory(_readable(data), _readable(test), False)


def samples_of(part: Part, inputs: InputFormat, classes: Sequence[str]) -> Samples:
    """A label that is not among ``classes`` is numbered after them, as by `classes_of`."""
    if isinstance(part.y, labels.Labels):
        y = labels.encode(part.y, classes_of(part, classes), "class", part.name)
    else:
        assert inputs.target is not None
        y = torch.tensor((part.y - inputs.target[0]) / inputs.target[1])
    rows, read = torch.arange(len(y)), part.reader(inputs)
    return Samples(rows, y, read=read) if part.is_lazy else Samples(read(rows), y)


def _source(settings: Settings, prior: Prior, given: InMemory | None, may_guess: bool) -> Source:
    try:
        return load_source(fitting.for_reading(settings), prior, given)
    except UserError as error:
        if not may_guess or labels.NO_CLASS not in str(error):
            raise
    settings["target"] = "regression"
    source = load_source(fitting.for_reading(settings), prior, given)
    source.notes.append("Some labels have fractions, so a number is learned, and not classes.")
    return source


def read(
    settings: Settings, prior: Prior, given: InMemory | None, may_guess_target: bool
) -> StageData:
    """A target that is guessed is written into ``settings``."""
    source = _source(settings, prior, given, may_guess_target)
    part = source.train
    count = len(part.y.codes if isinstance(part.y, labels.Labels) else part.y)
    inputs, remarks = source.fit(torch.arange(count))
    if isinstance(part.y, labels.Labels):
        classes = classes_of(part, prior.classes)
    else:
        classes = list(prior.classes or [source.label])
        target = inputs.target or [float(value) for value in centre_and_spread(part.y)]
        inputs = replace(inputs, target=target)
    samples = samples_of(part, inputs, classes)
    y = samples.y if isinstance(part.y, labels.Labels) else torch.tensor(part.y)
    lines = [*source.notes, *remarks, *describe_labels(y, classes)]
    notes = [f"{part.name}: {counted(count, 'sample')}", *(f"  {line}" for line in lines)]
    return StageData(source, inputs, classes, samples, notes)


def modality_of(inputs: InputFormat) -> str:
    if inputs.text_column:
        return "text"
    if len(inputs.shape) == 1:
        return "embeddings" if inputs.centre is None else "columns"
    if inputs.shape[0] not in (1, 3):
        raise UserError(
            f"Images must have 1 or 3 channels, and these have the shape {inputs.shape}."
        )
    return "images"
