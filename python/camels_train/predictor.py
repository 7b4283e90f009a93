"""What every model offers, whether `camels train` or `camels fit` made it."""

import abc
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from camels_train import progress
from camels_train.config.options import Option, changed
from camels_train.config.settings import FLAGS, FOR_ONE_FILE, FOR_PREDICTING, DataSettings, flag
from camels_train.data import InMemory, InputFormat, Query, Samples, formats, labels, load_query
from camels_train.data.answers import Estimate, Prediction, Ranking, Tagged
from camels_train.data.inputs import as_array, is_large
from camels_train.data.targets import Named, Target
from camels_train.errors import UserError

_ROWS_AT_ONCE = 4096


class Outputs(NamedTuple):
    values: Tensor  # logits, or a standardised number
    embeddings: Tensor
    known: Tensor | None = None  # higher for inputs like those learned

    def are_under(self, threshold: float | None) -> Tensor:
        """Which inputs are known less than that. Without a threshold, none is."""
        if threshold is None:
            return torch.zeros(len(self.values), dtype=torch.bool)
        assert self.known is not None
        return self.known < threshold


class ExportEntry(NamedTuple):
    """How a server's inputs become those that the network takes."""

    examples: dict[str, Tensor]
    convert: Callable[..., Tensor]
    preprocessing: dict[str, Any]  # what is left to the server


class Predictor(abc.ABC):
    """A trained model. It needs no task id.

    Attributes:
        classes: The class names, in the order of the network's outputs. With a numeric target,
            that target's name.
        network: The torch.nn.Module, in eval mode.
    """

    def __init__(
        self, network: nn.Module, target: Target, inputs: InputFormat, reading: DataSettings
    ) -> None:
        self.network = network
        self.target = target
        self.inputs = inputs
        self.reading = reading

    @property
    def classes(self) -> list[str]:
        return self.target.names

    def predict(
        self, inputs: Any, *, reject: float | None = None, **settings: Any
    ) -> Prediction | Tagged | Estimate:
        """``inputs`` is a path, a data frame, a list of texts or images, or an array.

        ``reject`` leaves the least known inputs unanswered, and with them about that share of
        familiar ones: their label is "", and their confidence or value NaN. ``settings`` are the
        flags of `camels predict` that say how to read a file.
        """
        threshold = self.threshold_for(reject)
        return self.decide(self.answer(self.read_query(inputs, settings)), threshold)

    def top_k(
        self, inputs: Any, k: int, *, reject: float | None = None, **settings: Any
    ) -> Ranking:
        """Like `predict`, with the ``k`` likeliest classes, or all if there are fewer."""
        k, threshold = self.checked_top_k(k), self.threshold_for(reject)
        return self.rank(self.answer(self.read_query(inputs, settings)), k, threshold)

    @abc.abstractmethod
    def forward(self, x: Tensor) -> Outputs:
        """For one batch on the model's device."""

    def prepare(self, samples: Samples, cells: Sequence[Any] | None) -> Samples:
        """Does the work that the stages of a run have in common. See `Part.for_encoder`."""
        return samples

    @property
    def preparation(self) -> object:
        """Two stages of a run can share what `prepare` gave if this is equal."""
        return self.inputs

    @abc.abstractmethod
    def outputs(self, prepared: Samples) -> Outputs:
        """For any number of inputs, on the CPU."""

    def known_threshold(self, rate: float | str) -> float:
        """About that share of inputs like those learned are known less than this."""
        raise UserError("--reject is for a run of `camels fit`.")

    def threshold_for(self, reject: float | str | None) -> float | None:
        """`known_threshold` for what a user gave as --reject, if anything."""
        return None if reject is None else self.known_threshold(reject)

    def export_entry(self) -> ExportEntry | None:
        """None if `inputs` says all that a server needs."""
        return None

    def readable(self, given: InMemory) -> InMemory:
        """Labelled data from Python, in a form that the readers take."""
        return given

    def read_query(self, data: Any, settings: Mapping[str, Any], split: str = "test") -> Query:
        """Of data that has several splits, ``split`` is read."""
        takes_text = self.inputs.text_column is not None
        if isinstance(data, str | os.PathLike):
            data = Path(data).expanduser()
            if takes_text and not os.path.exists(data):  # noqa: PTH110 (a long text is no name)
                raise UserError(f"There is no file {str(data)[:80]!r}. Give texts in a list.")
        takes_tables = self.inputs.columns or self.inputs.takes_images
        if isinstance(data, Path) or (takes_tables and formats.is_table(data)):
            return load_query(data, self.settings_for(settings), self.inputs, self.classes, split)
        if self.inputs.is_joined:
            raise UserError(self.inputs.needs_its_table("The inputs are no file or data frame"))
        if settings:
            raise UserError(f"{', '.join(settings)} is for files and data frames, not for arrays.")
        if takes_text:
            return _text_query(data)
        if formats.are_images(data):
            return load_query(list(data), self.reading, self.inputs, self.classes)
        if formats.are_images([data]) or isinstance(data, Dataset | DataLoader):
            raise UserError(
                "Give one path (a file or a folder), a list of images, or an array with a row for "
                "each sample."
            )
        x = as_array(data)
        read = self.inputs.reader(x, "inputs")
        return Query(Samples.of(read, torch.arange(len(x)), self.inputs.is_lazy or is_large(x)), [])

    def settings_for(self, given: Mapping[str, Any]) -> DataSettings:
        """How to read a further file. Settings that describe one file start anew."""
        changes = {name: FLAGS[name].default for name in FOR_ONE_FILE}
        for name, value in given.items():
            if name not in FOR_PREDICTING:
                known = ", ".join(FOR_PREDICTING)
                raise UserError(f"There is no setting {name!r}. There are: {known}.")
            changes[name] = FLAGS[name].checked(flag(name), value)
        return changed(self.reading, **changes)

    @torch.no_grad()
    def in_batches(self, prepared: Samples, step: str) -> Iterator[tuple[slice, Outputs]]:
        """`outputs`, for some rows at a time. ``step`` is shown as progress."""
        for rows in torch.arange(len(prepared)).split(_ROWS_AT_ONCE):
            with progress.as_part_of(step, int(rows[0]), len(prepared)):
                found = self.outputs(prepared.subset(rows))
            yield slice(int(rows[0]), int(rows[-1]) + 1), found

    @torch.no_grad()
    def answers(self, query: Query) -> Iterator[tuple[slice, Outputs]]:
        """With unit embeddings, for some rows at a time."""
        prepared = self.prepare(query.samples, query.for_encoder)
        for rows, (values, z, known) in self.in_batches(prepared, "scoring"):
            is_faulty = ~z.isfinite().all(dim=1) | values.isnan().any(dim=1)
            if is_faulty.any():
                row = rows.start + int(is_faulty.int().argmax()) + 1
                raise UserError(f"Sample {row} is too far from the training data's range.")
            yield rows, Outputs(values, F.normalize(z), known)

    def answer(self, query: Query) -> Outputs:
        """The same for all rows."""
        values, z, known = zip(*(found for _, found in self.answers(query)), strict=True)
        return Outputs(
            torch.cat(values), torch.cat(z), None if known[0] is None else torch.cat(known)
        )

    def decide(
        self, found: Outputs, threshold: float | None = None
    ) -> Prediction | Tagged | Estimate:
        """Inputs that are known less than ``threshold`` get no answer."""
        answers = self.target.predict(found.values, found.embeddings, found.are_under(threshold))
        return answers.with_known(found.known)

    def checked_top_k(self, k: int) -> int:
        if not isinstance(self.target, Named):
            raise UserError("--top-k ranks classes, and this model predicts a number.")
        return int(Option(kind=int, at_least=1).checked("--top-k", k))

    def rank(self, found: Outputs, k: int, threshold: float | None = None) -> Ranking:
        assert isinstance(self.target, Named)
        ranking = self.target.rank(found.values, found.embeddings, found.are_under(threshold), k)
        return ranking.with_known(found.known)


def _text_query(data: Any) -> Query:
    texts = list(data) if isinstance(data, Iterable) and not isinstance(data, Mapping) else []
    texts = ["" if formats.is_missing(text) else text for text in texts]  # as in a table
    if not texts or not all(isinstance(text, str) for text in texts):
        raise UserError("The model takes a list of texts, a data frame or a path.")
    rows = torch.arange(len(texts))
    return Query(Samples(rows, rows), [], texts=list(map(labels.tidy, texts)))
