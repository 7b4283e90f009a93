"""What a model predicts: labels become numbers here, and outputs become answers and scores."""

import abc
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from camels_train.data import labels, limits
from camels_train.data.answers import Estimate, Prediction, Ranking, Tagged
from camels_train.data.inputs import Array, centre_and_spread
from camels_train.data.source import Part, Source
from camels_train.data.tags import TagLists, TagSet
from camels_train.errors import UserError
from camels_train.messages import counted, with_counts
from camels_train.metrics import ACCURACY, ERROR, F1, Measure

NO_CLASS = -1  # the place of a class that has been dropped
_MANY_CLASSES = 20


@dataclass(frozen=True)
class Target(abc.ABC):
    names: list[str]  # one for each output

    kind: ClassVar[Literal["classes", "tags", "numbers"]]  # as `RidgeHead` calls it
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
        """Like `encode`, from a number or from what `Named.places` gave."""
        return torch.from_numpy(y)

    def stored(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """What it predicts with, and what else it needs in order to learn on."""
        return {"kind": self.kind, **asdict(self)}, {}

    @abc.abstractmethod
    def covers(self, y: Tensor) -> Tensor:
        """Which encoded labels it can answer. They may be encoded by an extended target."""

    @abc.abstractmethod
    def decode(self, outputs: Tensor) -> Tensor:
        """Probabilities, or values in the user's units."""

    @abc.abstractmethod
    def predict(
        self, outputs: Tensor, embeddings: Tensor, is_rejected: Tensor
    ) -> Prediction | Tagged | Estimate: ...

    @abc.abstractmethod
    def tally(self, outputs: Tensor, y: Tensor) -> tuple[float, float]:
        """Two sums over the rows, whose ratio is the `measure`."""

    @abc.abstractmethod
    def describe(self, part: Part) -> Iterator[str]:
        """What the user should know about the labels."""


@dataclass(frozen=True)
class Named(Target):
    """Its outputs are classes or tags."""

    answer_name = "probabilities"

    def extended(self, part: Part) -> Self:
        assert isinstance(part.y, labels.Labels)
        found = labels.in_order(labels.as_known(part.y.names, self.names))
        names = list(dict.fromkeys([*self.names, *found]))
        limits.check(part.name, len(names), limits.CLASSES, "classes", labels.FOR_AMOUNTS)
        return replace(self, names=names)

    @abc.abstractmethod
    def places(self, part: Part) -> Array:
        """One number for each row's label, as a ledger keeps it."""

    def encode(self, part: Part) -> Tensor:
        return self.of_stored(self.places(part))

    def taking(self, other: Self, places: Sequence[int]) -> tuple[Self, Sequence[int]]:
        """Makes room for the labels of another, whose names have those ``places`` here.

        Also gives what becomes of each number that its `places` gave.
        """
        return self, places

    def rank(self, outputs: Tensor, embeddings: Tensor, is_rejected: Tensor, k: int) -> Ranking:
        confidence, chosen = self.decode(outputs).sort(dim=1, descending=True, stable=True)
        is_empty = is_rejected[:, None]
        names = list(map(self._named, chosen[:, :k].masked_fill(is_empty, -1)))
        return Ranking(names, confidence[:, :k].masked_fill(is_empty, math.nan), embeddings)

    def _named(self, places: Tensor) -> list[str]:
        return [self.names[place] if place >= 0 else "" for place in places.tolist()]


@dataclass(frozen=True)
class Classes(Named):
    kind = "classes"
    measure = ACCURACY

    def places(self, part: Part) -> Array:
        assert isinstance(part.y, labels.Labels)
        return labels.encode(part.y, self.names, "class", part.name).numpy()

    def covers(self, y: Tensor) -> Tensor:
        return y < len(self.names)

    def decode(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(dim=1)

    def predict(self, outputs: Tensor, embeddings: Tensor, is_rejected: Tensor) -> Prediction:
        confidence, chosen = self.decode(outputs).max(dim=1)
        names = self._named(chosen.masked_fill(is_rejected, -1))
        return Prediction(names, confidence.masked_fill(is_rejected, math.nan), embeddings)

    def tally(self, outputs: Tensor, y: Tensor) -> tuple[float, float]:
        return float((outputs.argmax(dim=1) == y).sum()), len(y)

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
class Tags(Named):
    """A row's label is kept as the place of its set of tags in ``sets``."""

    threshold: float = 0.5  # of a probability
    sets: Sequence[TagSet] = ()

    kind = "tags"
    measure = F1

    def _with_sets(self, sets: Sequence[TagSet], places: Sequence[int]) -> tuple[Self, list[int]]:
        """``places`` has that of each tag in those sets. Gives the same for the sets."""
        known = {each: place for place, each in enumerate(self.sets)}
        own = (tuple(sorted({places[tag] for tag in each} - {NO_CLASS})) for each in sets)
        found = [known.setdefault(each, len(known)) for each in own]
        return replace(self, sets=list(known)), found

    def _with_sets_of(self, part: Part) -> tuple[Self, list[int]]:
        assert isinstance(part.y, TagLists)
        places = {name: place for place, name in enumerate(self.names)}
        names = labels.as_known(part.y.names, self.names)
        return self._with_sets(part.y.sets, [places[name] for name in names])

    def extended(self, part: Part) -> Self:
        wider = super().extended(part)
        if not wider.names:
            raise UserError(f"{part.name} has no tag in any row.")
        cells, advice = part.count * len(wider.names), "Learn it in several stages."
        limits.check(part.name, cells, limits.TAG_CELLS, "rows times tags", advice)
        return wider._with_sets_of(part)[0]

    def places(self, part: Part) -> Array:
        assert isinstance(part.y, TagLists)
        found: Array = np.array(self._with_sets_of(part)[1], np.int64)[part.y.codes]
        return found

    def taking(self, other: Self, places: Sequence[int]) -> tuple[Self, Sequence[int]]:
        return self._with_sets(other.sets, places)

    def with_only(self, used: Array) -> tuple[Self, list[int]]:
        """Without the sets at any other places. Also gives each set's new place."""
        kept = np.unique(used).tolist()
        places = np.full(len(self.sets), NO_CLASS)
        places[kept] = range(len(kept))
        return replace(self, sets=[self.sets[place] for place in kept]), places.tolist()

    def of_stored(self, y: Array) -> Tensor:
        used, places = np.unique(y, return_inverse=True)
        marks = np.zeros((len(used), len(self.names)), bool)
        for row, place in zip(marks, used.tolist(), strict=True):
            row[list(self.sets[place])] = True
        return torch.from_numpy(marks[places])

    def stored(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """A set may be one row's, so earlier stages do not keep the sets."""
        model = {"kind": self.kind, "names": self.names, "threshold": self.threshold}
        return model, {"sets": list(self.sets)}

    def covers(self, y: Tensor) -> Tensor:
        return torch.ones(len(y), dtype=torch.bool)

    def decode(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def are_given(self, outputs: Tensor) -> Tensor:
        return self.decode(outputs) >= self.threshold

    def predict(self, outputs: Tensor, embeddings: Tensor, is_rejected: Tensor) -> Tagged:
        counts = self.are_given(outputs).sum(dim=1).masked_fill(is_rejected, 0).tolist()
        order = outputs.argsort(dim=1, descending=True, stable=True)
        names = [self._named(row[:count]) for row, count in zip(order, counts, strict=True)]
        probabilities = self.decode(outputs).masked_fill(is_rejected[:, None], math.nan)
        return Tagged(names, probabilities, embeddings)

    def tally(self, outputs: Tensor, y: Tensor) -> tuple[float, float]:
        """On its own tags. Either may have fewer or more."""
        given, y = (
            F.pad(each, (0, len(self.names) - each.shape[1]))
            for each in (self.are_given(outputs), y)
        )
        return 2.0 * int((given & y).sum()), int(given.sum()) + int(y.sum())

    def describe(self, part: Part) -> Iterator[str]:
        y = self.encode(part)
        counts = zip(self.names, y.sum(dim=0).tolist(), strict=True)
        sizes = {name: size for name, size in counts if size}
        yield f"Tags ({len(sizes):,}; {int(y.sum()) / len(y):.1f} a row): {with_counts(sizes)}"
        if untagged := int((~y.any(dim=1)).sum()):
            yield f"Learned as having no tag: {counted(untagged, 'row')}."
        for pair in labels.near_twins(self.names):
            yield f"Of the tags, {pair}"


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

    def tally(self, outputs: Tensor, y: Tensor) -> tuple[float, float]:
        return float((outputs[:, 0] - y).abs().sum()) * self.spread, len(y)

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
    if isinstance(y, TagLists):
        return Tags([])
    return Classes([]) if isinstance(y, labels.Labels) else Number.fit(source.label, y)


def stored_target(names: Sequence[str], scale: Sequence[float] | None) -> Target:
    """From what a run of `camels train` keeps: the outputs' names, and a number's scale."""
    return Number(list(names), *scale) if scale else Classes(list(names))


TARGETS: dict[str, type[Target]] = {target.kind: target for target in (Classes, Tags, Number)}
