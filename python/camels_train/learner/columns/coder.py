"""Revising a table's coding for each stage, and taking the head's sums along."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from camels_ext.head import RidgeHead
from camels_train import progress
from camels_train.data import InputFormat, Samples
from camels_train.data.inputs import LEAST_EMBEDDING
from camels_train.learner.coder import Coder
from camels_train.learner.columns.coding import Coding, Slot, column_names
from camels_train.learner.columns.slots import Chooser
from camels_train.learner.columns.summary import Summary

_MADE_UP_PER_FEATURE, _FEWEST_MADE_UP = 6, 8192
_ROWS_AT_ONCE = 2048
_MOST_TO_REFINE = 256  # inputs. With more it would take minutes.
_LEAST_MOVE = 0.02  # a column's mean squared move over all rows, in deviations, to be carried


class ColumnCoder(Coder):
    def __init__(self, inputs: InputFormat, fewest_rows: int) -> None:
        self._inputs, self._fewest_rows = inputs, fewest_rows
        self._summary = Summary()
        self._folds = True  # whether many categories share the entries of an embedding
        self._use([])

    def _use(self, slots: list[Slot]) -> None:
        # A head needs an input, even while every category is too rare to have one.
        idle = Slot("empty", column_names(self._inputs)[0], "idle", weight=0.0)
        self._coding = Coding(slots or [idle], self._inputs)
        self._folding = self._coding.folding() if self._folds else None
        self.takes_directions = self._coding.slots[0].part == "direction"

    def begin(self, samples: Samples) -> None:
        """Keeps one slot for now, as a head divides its inputs by the root of its first width."""
        # A number to predict is often a plain sum of readings, which their directions would hide.
        is_wide = not self._inputs.columns and self._inputs.shape[0] >= LEAST_EMBEDDING
        if is_wide and not samples.y.is_floating_point():
            some = samples[torch.arange(0, len(samples), len(samples) // _ROWS_AT_ONCE + 1)]
            summary = Summary().plus(some.numpy(), self._inputs)
            chooser = Chooser([], Summary(), summary, self._inputs, self._fewest_rows)
            if chooser.look_like_embeddings():
                self._use(chooser.for_directions()[:1])

    def read_as(self, inputs: InputFormat) -> None:
        self._inputs = inputs
        self._use(self._coding.slots)

    def revise(self, head: RidgeHead, z: Tensor) -> None:
        before, earlier = _with_words_as_empty(self._coding.slots, self._inputs), self._summary
        summary = earlier.plus(z.numpy(), self._inputs)
        share = earlier.rows / summary.rows
        chooser = Chooser(before, earlier, summary, self._inputs, self._fewest_rows)
        if self.takes_directions and chooser.look_like_embeddings():
            after = chooser.for_directions()
        else:
            after = chooser.for_columns(z.numpy())
        self._folds, self._summary = True, summary
        self._use(after)
        after = self._coding.slots

        head.change_inputs([slot.name for slot in before], [slot.name for slot in after])
        known = {slot.name: slot for slot in before}
        before = [known.get(slot.name, slot._replace(weight=0.0)) for slot in after]
        moves = (_move(old, new, earlier) for old, new in zip(before, after, strict=True))
        if earlier.rows and share * max(moves) > _LEAST_MOVE * chooser.gain**2:
            self._carry(head, Coding(before, self._inputs), earlier)

    def _carry(self, head: RidgeHead, before: Coding, earlier: Summary) -> None:
        progress.report("changing the scales", 0, 1)
        count = max(_MADE_UP_PER_FEATURE * head.random_features, _FEWEST_MADE_UP)
        rows = earlier.made_up(count, self._inputs, _correlations(head, before, earlier))
        if head.in_features <= _MOST_TO_REFINE:
            _make_lifelike(rows, head, before, self._inputs)
        head.recode(_coded(before, rows), _coded(self._coding, rows))
        progress.report("changing the scales", 1, 1)

    def for_head(self, z: Tensor) -> Tensor:
        coded: Tensor = self._coding(z)
        return coded

    def embedding(self, z: Tensor) -> Tensor:
        coded = self.for_head(z)
        if self.takes_directions:
            return coded[:, : z.shape[1]]
        if self._folding is None:
            return coded
        others, categories, matrix = self._folding
        return torch.cat([coded[:, others], coded[:, categories] @ matrix], dim=1)

    def is_in_range(self, z: Tensor) -> Tensor:
        return torch.ones(len(z), dtype=torch.bool)  # any cell is clipped

    def describe(self) -> str:
        what = "embeddings, by direction and length" if self.takes_directions else "columns"
        return f"No encoder: the inputs are taken as {what}"

    def stored(self) -> tuple[Any, Any]:
        slots = [tuple(slot) for slot in self._coding.slots]
        return {"slots": slots, "folds": self._folds}, self._summary.stored()

    def restore(self, model: Any, sums: Any) -> None:
        self._folds = model["folds"]
        self._use([Slot(*slot) for slot in model["slots"]])
        self._summary = Summary.restored(sums) if sums else Summary()


def _with_words_as_empty(slots: list[Slot], inputs: InputFormat) -> list[Slot]:
    """In a column that has turned to numbers, its first word's input now marks empty cells."""
    firsts = {name: kind.get("words", [])[:1] for name, kind in (inputs.kinds or {}).items()}
    return [
        Slot("empty", slot.column, weight=slot.weight)
        if slot.category in firsts.get(slot.column, ())
        else slot
        for slot in slots
    ]


def _coded(coding: Coding, rows: Tensor) -> Tensor:
    return torch.cat([coding(some) for some in rows.split(_ROWS_AT_ONCE)])


def _make_lifelike(rows: Tensor, head: RidgeHead, coding: Coding, inputs: InputFormat) -> None:
    """Moves the numbers in raw rows. A date stays, since other inputs depend on it too."""
    names, kinds = column_names(inputs), inputs.kinds or {}
    numbers = {
        place: slot
        for place, slot in enumerate(coding.slots)
        if slot.part == "number" and slot.weight and "cycles" not in kinds.get(slot.column, ())
    }
    z = _coded(coding, rows)
    movable = torch.zeros_like(z, dtype=torch.bool)
    for place, slot in numbers.items():
        cells = rows[:, names.index(slot.column)]
        movable[:, place] = (slot.low < cells) & (cells < slot.high)
    if movable.any():
        steps = (head.lifelike(z, movable) - z).double()
        for place, slot in numbers.items():
            rows[:, names.index(slot.column)] += steps[:, place] / slot.weight


def _move(old: Slot, new: Slot, earlier: Summary) -> float:
    """The mean squared change of an input over the earlier rows."""
    if old.part != new.part:
        return np.inf
    if old == new or new.part != "number" or new.column not in earlier.numbers:
        return 0.0
    histogram = earlier.numbers[new.column]
    deviations = np.sqrt(histogram.variances)
    values = np.stack([histogram.values - deviations, histogram.values + deviations])
    was, now = ((values.clip(s.low, s.high) - s.centre) * s.weight for s in (old, new))
    return float(((now - was) ** 2).mean(axis=0) @ histogram.counts) / earlier.rows


def _correlations(head: RidgeHead, coding: Coding, earlier: Summary) -> Tensor:
    """Among the columns of numbers, as far as the head's sums tell them."""
    identity = torch.eye(len(earlier.numbers), dtype=torch.float64)
    if (moments := head.input_moments()) is None:
        return identity
    places = {s.column: n for n, s in enumerate(coding.slots) if s.part in ("number", "direction")}
    chosen = torch.tensor([places.get(name, -1) for name in earlier.numbers], dtype=torch.int64)
    covariance = moments[1][chosen][:, chosen]
    deviations = covariance.diagonal().clamp(min=0).sqrt()
    varies = (chosen >= 0) & (deviations > 1e-6)
    found = covariance / deviations.outer(deviations)
    return torch.where(varies.outer(varies), found, identity)
