"""What a model predicts: labels become numbers here, and outputs become answers and scores."""

import abc
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from camels_train.data import labels, limits
from camels_train.data.inputs import Array, centre_and_spread
from camels_train.data.messages import with_counts
from camels_train.data.source import Part, Source
from camels_train.metrics import ACCURACY, ERROR, Measure

_MANY_CLASSES = 20


class Answers:
    """A named tuple with ``known`` beside its fields, so that it unpacks without that.

    Attributes:
        known: For each input, higher the more it is like those learned. None if the model cannot
            tell, as that of `camels train` cannot.
    """

    known: Tensor | None = None

    def with_known(self, known: Tensor | None) -> Self:
        self.known = known
        return self


class _Prediction(NamedTuple):
    labels: list[str]
    confidence: Tensor  # the softmax of the chosen class
    embeddings: Tensor  # unit rows


class Prediction(_Prediction, Answers):
    """A rejected input has the label "" and a confidence of NaN."""


class _Ranking(NamedTuple):
    labels: list[list[str]]
    confidence: Tensor  # (inputs, k)
    embeddings: Tensor


class Ranking(_Ranking, Answers):
    """The likeliest classes of each input, the best first. Rejected ones are as in `Prediction`."""


class _Estimate(NamedTuple):
    values: Tensor  # in the target's own units
    embeddings: Tensor


class Estimate(_Estimate, Answers):
    """What a model with a numeric target predicts. A rejected input has the value NaN."""


@dataclass(frozen=True)
class Target(abc.ABC):
    names: list[str]  # one for each output

    kind: ClassVar[Literal["classes", "numbers"]]  # as `RidgeHead` calls it
    answer_name: ClassVar[str]  # in an exported model
    measure: ClassVar[Measure]

    def extended(self, part: Part) -> Self:
        """The target that also covers this data. Earlier outputs keep their places."""
        return self

    def names_after(self, earlier: "Target") -> list[str]:
        return self.names[len(earlier.names) :]

    @abc.abstractmethod
    def encode(self, part: Part) -> Tensor: ...

    def of_stored(self, y: Array) -> Tensor:
        """Like `encode`, from a class's place or a number."""
        return torch.from_numpy(y)

    @abc.abstractmethod
    def covers(self, y: Tensor) -> Tensor:
        """Which encoded labels it can answer. They may be encoded by an extended target."""

    @abc.abstractmethod
    def decode(self, outputs: Tensor) -> Tensor:
        """Probabilities, or values in the user's units."""

    @abc.abstractmethod
    def predict(
        self, outputs: Tensor, embeddings: Tensor, is_rejected: Tensor
    ) -> Prediction | Estimate: ...

    @abc.abstractmethod
    def scores(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The `measure` for each row."""

    @abc.abstractmethod
    def describe(self, part: Part) -> Iterator[str]:
        """What the user should know about the labels."""


@dataclass(frozen=True)
class Classes(Target):
    kind = "classes"
    answer_name = "probabilities"
    measure = ACCURACY

    def extended(self, part: Part) -> Self:
        assert isinstance(part.y, labels.Labels)
        found = labels.in_order(labels.as_known(part.y.names, self.names))
        names = list(dict.fromkeys([*self.names, *found]))
        limits.check(part.name, len(names), limits.CLASSES, "classes", labels.FOR_AMOUNTS)
        return type(self)(names)

    def encode(self, part: Part) -> Tensor:
        assert isinstance(part.y, labels.Labels)
        return labels.encode(part.y, self.names, "class", part.name)

    def covers(self, y: Tensor) -> Tensor:
        return y < len(self.names)

    def decode(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(dim=1)

    def predict(self, outputs: Tensor, embeddings: Tensor, is_rejected: Tensor) -> Prediction:
        confidence, chosen = self.decode(outputs).max(dim=1)
        names = self._named(chosen.masked_fill(is_rejected, -1))
        return Prediction(names, confidence.masked_fill(is_rejected, math.nan), embeddings)

    def rank(self, outputs: Tensor, embeddings: Tensor, is_rejected: Tensor, k: int) -> Ranking:
        confidence, chosen = self.decode(outputs).sort(dim=1, descending=True, stable=True)
        is_empty = is_rejected[:, None]
        names = list(map(self._named, chosen[:, :k].masked_fill(is_empty, -1)))
        return Ranking(names, confidence[:, :k].masked_fill(is_empty, math.nan), embeddings)

    def _named(self, places: Tensor) -> list[str]:
        return [self.names[place] if place >= 0 else "" for place in places.tolist()]

    def scores(self, outputs: Tensor, y: Tensor) -> Tensor:
        return outputs.argmax(dim=1) == y

    def describe(self, part: Part) -> Iterator[str]:
        counts = self.encode(part).bincount().tolist()
        sizes = {name: size for name, size in zip(self.names, counts, strict=False) if size}
        yield f"Classes ({len(sizes):,}): {with_counts(sizes)}"
        if len(sizes) > _MANY_CLASSES and all(map(labels.is_number, sizes)):
            yield f"Each number is a class of its own. {labels.FOR_AMOUNTS}"
        for name in sizes:
            if name.lower() in labels.NO_VALUE:
                yield f"{name!r} counts as a class. If it marks missing labels, empty those cells."
        for pair in labels.near_twins(self.names):
            yield f"Of the classes, {pair}"


@dataclass(frozen=True)
class Number(Target):
    """It is learned as (value - centre) / spread."""

    centre: float
    spread: float

    kind = "numbers"
    answer_name = "value"
    measure = ERROR

    @classmethod
    def fit(cls, name: str, values: Array) -> Self:
        centre, spread = centre_and_spread(values)
        return cls([name], float(centre), float(spread))

    def encode(self, part: Part) -> Tensor:
        return self.of_stored(np.asarray(part.y))

    def of_stored(self, y: Array) -> Tensor:
        return (torch.tensor(y) - self.centre) / self.spread

    def covers(self, y: Tensor) -> Tensor:
        return torch.ones_like(y, dtype=torch.bool)

    def decode(self, outputs: Tensor) -> Tensor:
        # As tensors, since ONNX would round plain numbers to float32.
        centre, spread = torch.tensor([[self.centre], [self.spread]], dtype=torch.float64)
        return torch.addcmul(centre, outputs[:, 0].double(), spread)

    def predict(self, outputs: Tensor, embeddings: Tensor, is_rejected: Tensor) -> Estimate:
        return Estimate(self.decode(outputs).masked_fill(is_rejected, math.nan), embeddings)

    def scores(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (outputs[:, 0] - y).abs() * self.spread

    def describe(self, part: Part) -> Iterator[str]:
        y = torch.tensor(part.y)
        low, middle, high = (float(value) for value in (y.min(), y.median(), y.max()))
        yield (
            f"Target: from {low:g} to {high:g}. Always answering its median, {middle:g}, would be "
            f"off by {float((y - middle).abs().mean()):.4g} on average."
        )


def first_target(source: Source) -> Target:
    """That of a model which has learned nothing yet."""
    y = source.train.y
    return Classes([]) if isinstance(y, labels.Labels) else Number.fit(source.label, y)


def stored_target(names: Sequence[str], scale: Sequence[float] | None) -> Target:
    """From what a run of `camels train` keeps: the outputs' names, and a number's scale."""
    return Number(list(names), *scale) if scale else Classes(list(names))


TARGETS: dict[str, type[Target]] = {target.kind: target for target in (Classes, Number)}
