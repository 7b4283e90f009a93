"""What every model offers, whether `camels train` or `camels fit` made it."""

import abc
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from camels_train.config.options import Option, changed
from camels_train.config.settings import (
    FLAGS,
    FOR_ONE_FILE,
    FOR_PREDICTING,
    DataSettings,
    Settings,
    flag,
)
from camels_train.data import InputFormat, Query, Samples, labels, load_query
from camels_train.data.inputs import as_array
from camels_train.errors import UserError


class Prediction(NamedTuple):
    labels: list[str]
    confidence: Tensor  # the softmax of the chosen class
    embeddings: Tensor  # unit rows


class Estimate(NamedTuple):
    """What a model with a numeric target predicts."""

    values: Tensor  # in the target's own units
    embeddings: Tensor


class Ranking(NamedTuple):
    """The likeliest classes of each input, the best first."""

    labels: list[list[str]]
    confidence: Tensor  # (inputs, k)
    embeddings: Tensor


class Predictor(abc.ABC):
    """A trained model. It needs no task id.

    Attributes:
        classes: The class names, in the order of the network's outputs. With a numeric target,
            that target's name.
        network: The torch.nn.Module, in eval mode.
    """

    def __init__(
        self, network: nn.Module, classes: list[str], inputs: InputFormat, reading: DataSettings
    ) -> None:
        self.classes = classes
        self.network = network
        self._inputs = inputs
        self._reading = reading

    @abc.abstractmethod
    def _forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Logits or standardised values, and embeddings, for one batch on the model's device."""

    def _prepared(self, samples: Samples, texts: list[str] | None) -> Samples:
        """Does the work that is the same in all stages of the run."""
        return samples

    @abc.abstractmethod
    def _outputs(self, prepared: Samples) -> tuple[Tensor, Tensor]:
        """As `_forward`, for any number of inputs, and on the CPU."""

    def predict(self, inputs: Any, **settings: Any) -> Prediction | Estimate:
        """``inputs`` is a path, a data frame, a list of texts, or an array with a row for each.

        ``settings`` are the flags of `camels predict` that say how to read a file.
        """
        return self._predict(self._read(inputs, settings))

    def top_k(self, inputs: Any, k: int, **settings: Any) -> Ranking:
        """Like `predict`, with the ``k`` likeliest classes, or all if there are fewer."""
        return self._rank(self._read(inputs, settings), k)

    def _read(self, inputs: Any, settings: Settings) -> Query:
        if isinstance(inputs, str | os.PathLike):
            if self._inputs.text_column and not os.path.exists(Path(inputs).expanduser()):  # noqa: PTH110
                raise UserError(f"There is no file {str(inputs)[:80]!r}. Give texts in a list.")
            return self._read_file(Path(inputs).expanduser(), settings)
        if self._inputs.columns and hasattr(inputs, "columns"):  # a data frame
            return self._read_file(inputs, settings)
        if settings:
            raise UserError(f"{', '.join(settings)} is for files and data frames, not for arrays.")
        if self._inputs.text_column:
            texts = (
                list(inputs)
                if isinstance(inputs, Iterable) and not isinstance(inputs, Mapping)
                else []
            )
            if not texts or not all(isinstance(text, str) for text in texts):
                raise UserError("The model takes a list of texts, a data frame or a path.")
            rows = torch.arange(len(texts))
            return Query(Samples(rows, rows), [], texts=list(map(labels.tidy, texts)))
        is_paths = isinstance(inputs, list) and inputs and isinstance(inputs[0], str | os.PathLike)
        is_image = type(inputs).__module__.startswith("PIL.")
        if is_paths or is_image or isinstance(inputs, Dataset | DataLoader):
            raise UserError(
                "Give one path (a file or a folder), or an array with a row for each sample."
            )
        x = self._inputs.convert(as_array(inputs), "inputs")
        return Query(Samples(x, torch.arange(len(x))), [])

    def _settings_for(self, given: Settings) -> DataSettings:
        for name in (name for name in given if name not in FOR_PREDICTING):
            raise UserError(
                f"There is no setting {name!r}. There are: {', '.join(FOR_PREDICTING)}."
            )
        # From Python, the run's decimal mark has always held for later files too.
        anew = {name: FLAGS[name].default for name in FOR_ONE_FILE if name != "decimal"}
        checked = {name: FLAGS[name].checked(flag(name), value) for name, value in given.items()}
        return changed(self._reading, **anew | checked)

    def _read_file(self, data: Any, given: Settings) -> Query:
        """For a path or a frame. It has each input's name, and any label."""
        return load_query(data, self._settings_for(given), self._inputs, self.classes)

    @torch.no_grad()
    def _finite_outputs(self, query: Query) -> tuple[Tensor, Tensor]:
        outputs, z = self._outputs(self._prepared(query.samples, query.texts))
        if (faulty := (~z.isfinite().all(dim=1) | outputs.isnan().any(dim=1)).nonzero()).numel():
            raise UserError(
                f"Sample {int(faulty[0]) + 1} is too far from the training data's range."
            )
        return outputs, F.normalize(z)

    def _predict(self, query: Query) -> Prediction | Estimate:
        outputs, z = self._finite_outputs(query)
        if target := self._inputs.target:
            return Estimate(outputs[:, 0].double() * target[1] + target[0], z)
        confidence, chosen = outputs.softmax(dim=1).max(dim=1)
        return Prediction([self.classes[index] for index in chosen.tolist()], confidence, z)

    def _rank(self, query: Query, k: int) -> Ranking:
        k = Option(kind=int, at_least=1).checked("--top-k", k)
        if self._inputs.target:
            raise UserError("--top-k ranks classes, and this model predicts a number.")
        outputs, z = self._finite_outputs(query)
        confidence, chosen = outputs.softmax(dim=1).sort(dim=1, descending=True, stable=True)
        names = [[self.classes[index] for index in row] for row in chosen[:, :k].tolist()]
        return Ranking(names, confidence[:, :k].clone(), z)
