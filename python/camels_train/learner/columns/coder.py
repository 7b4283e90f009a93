"""Revising a table's coding for each change of its rows, and taking the head's sums along."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from camels_ext.head import RidgeHead
from camels_train.data import InputFormat, Samples
from camels_train.data.inputs import LEAST_EMBEDDING, Array
from camels_train.learner.coder import Coder
from camels_train.learner.columns import carrying
from camels_train.learner.columns.coding import Coding, Slot, column_names
from camels_train.learner.columns.past import Past, Revision
from camels_train.learner.columns.slots import Chooser
from camels_train.learner.columns.summary import Summary

_ROWS_TO_JUDGE = 2048
_LEAST_MOVE = 0.02  # a column's mean squared move over all rows, in deviations, to be carried
_LEAST_ROW_MOVE = 0.01  # the same for a whole row of a run that is merged


class ColumnCoder(Coder):
    def __init__(self, inputs: InputFormat, fewest_rows: int) -> None:
        self._inputs, self._fewest_rows = inputs, fewest_rows
        self._summary, self._past = Summary(), Past()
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
            some = samples[torch.arange(0, len(samples), len(samples) // _ROWS_TO_JUDGE + 1)]
            summary = Summary().plus(some.numpy(), self._inputs)
            chooser = Chooser([], Summary(), summary, self._inputs, self._fewest_rows)
            if chooser.look_like_embeddings():
                self._use(chooser.for_directions()[:1])

    def read_as(self, inputs: InputFormat) -> None:
        if inputs is not self._inputs:
            self._inputs = inputs
            self._use(self._coding.slots)

    def revise(self, head: RidgeHead, blocks: Iterable[Tensor], step: int) -> None:
        summary, extremes = self._summary, np.full((2, self._inputs.shape[0]), np.nan)
        for x in (block.numpy() for block in blocks):
            summary = summary.plus(x, self._inputs)
            extremes[0] = np.fmin(extremes[0], np.fmin.reduce(x, initial=np.nan))
            extremes[1] = np.fmax(extremes[1], np.fmax.reduce(x, initial=np.nan))
        self._revise(head, summary, extremes, step - 1)

    def _revise(
        self, head: RidgeHead, summary: Summary, x: Array, steps: int, others: Sequence[Slot] = ()
    ) -> None:
        """``summary`` has the new rows too. ``x`` spans them, unless ``others`` are theirs."""
        before, earlier = _with_words_as_empty(self._coding.slots, self._inputs), self._summary
        chooser = Chooser(before, earlier, summary, self._inputs, self._fewest_rows)
        are_directions = all(slot.part in ("direction", "length") for slot in others)
        is_slight = _rung(earlier.rows) == _rung(summary.rows)
        if (
            self.takes_directions
            and are_directions
            and (is_slight or chooser.look_like_embeddings())
        ):
            after = chooser.for_directions()
        else:
            after = chooser.for_columns(x, others)
        self._summary = summary
        if self._folds and after == self._coding.slots:
            return
        self._folds = True
        self._use(after)

        old = self._change_inputs(head, before)
        moves = map(carrying.input_move, old, self._coding.slots, [earlier] * len(old))
        least = _LEAST_MOVE * chooser.gain**2
        if is_carried := earlier.rows > 0 and earlier.rows / summary.rows * max(moves) > least:
            carrying.carry(head, Coding(old, self._inputs), self._coding, earlier)
        if earlier.rows:
            revision = Revision.between(before, self._coding.slots, steps, is_carried)
            self._past = self._past.plus(revision).of_inputs({slot.name for slot in after})

    def _change_inputs(self, head: RidgeHead, before: list[Slot]) -> list[Slot]:
        """Gives the head today's inputs, and says how its rows so far have those."""
        after, known = self._coding.slots, {slot.name: slot for slot in before}
        # The columns are the head's last inputs. Any before them are embeddings.
        others = list(map(str, range(head.in_features - len(known))))
        head.change_inputs([*others, *known], [*others, *(slot.name for slot in after)])
        return [known.get(slot.name, slot._replace(weight=0.0)) for slot in after]

    def _by_step(self, steps: Array) -> Iterator[tuple[int, Tensor]]:
        for step in np.unique(steps).tolist():
            yield step, torch.from_numpy(steps == step)

    def as_learned(self, z: Tensor, steps: Array) -> Tensor:
        coded = torch.empty(len(z), len(self._coding.slots), dtype=torch.float32)
        for step, rows in self._by_step(steps):
            coded[rows] = Coding(self._past.slots(self._coding.slots, step), self._inputs)(z[rows])
        return coded

    def count_blurred(self, steps: Array) -> int:
        return int(self._past.is_blurred(steps).sum())

    def forget(
        self, inputs: InputFormat, z: Tensor, cells: Array | None, steps: Array, left: Array
    ) -> InputFormat:
        for step, rows in self._by_step(steps):
            counted = self._as_counted(z[rows].numpy(), self._past.absent(step))
            self._summary = self._summary.minus(counted, inputs)
        self._past = self._past.of_only(left)
        if cells is None or not inputs.columns:
            return inputs
        from camels_train.data.table import raw

        self.read_as(raw.without(inputs, cells, self._summary.categories))
        return self._inputs

    def _as_counted(self, x: Array, absent: set[str]) -> Array:
        """With empty cells for the columns and the categories that had no input then."""
        present = [slot for slot in self._coding.slots if slot.name not in absent]
        columns, categories = {s.column for s in present}, {(s.column, s.category) for s in present}
        x = x.astype(np.float64)
        for place, (name, kind) in enumerate((self._inputs.kinds or {}).items()):
            values = enumerate(kind.get("values", ()))
            lacking = [number for number, value in values if (name, value) not in categories]
            x[np.isin(x[:, place], lacking) | (name not in columns), place] = np.nan
        return x

    def difference(self, first: InputFormat, second: InputFormat) -> str | None:
        if bool(first.columns) != bool(second.columns):
            return "one takes a table, and the other an array"
        if not first.columns:
            return None if first.shape == second.shape else "their arrays have different widths"
        from camels_train.data.table import joining

        return joining.difference(first, second)

    def merge(
        self,
        head: RidgeHead,
        inputs: InputFormat,
        others: Sequence[tuple[Coder, RidgeHead]],
        steps: Sequence[int],
    ) -> InputFormat:
        coders = [coder for coder, _ in others if isinstance(coder, ColumnCoder)]
        if inputs.columns:
            from camels_train.data.table import joining

            self.read_as(inputs := joining.joined([inputs, *(each._inputs for each in coders)]))
        summary = self._summary
        for each in coders:
            summary = summary.joined(each._summary.as_for(each._inputs, inputs), inputs)
        slots = [slot for each in coders for slot in each._coding.slots]
        self._revise(head, summary, np.empty((0, inputs.shape[0])), steps[0], slots)

        for other, (_, its_head), first, last in zip(
            coders, others, steps, steps[1:], strict=False
        ):
            before = other._coding.slots
            old = Coding(self._change_inputs(its_head, before), _with_starts(inputs, other._inputs))
            move = carrying.squared_move(its_head, old, self._coding, other._summary)
            if is_carried := move > _LEAST_ROW_MOVE or not head.has_features_of(its_head):
                carrying.carry(its_head, old, self._coding, other._summary, like=head)
            revision = Revision.between(before, self._coding.slots, last - first, is_carried)
            self._past = self._past.joined(other._past.plus(revision), first)
        return inputs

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
        sums = {"summary": self._summary.stored(), "past": self._past.stored()}
        return {"slots": slots, "folds": self._folds}, sums

    def restore(self, model: Any, sums: Any) -> None:
        self._folds = model["folds"]
        self._use([Slot(*slot) for slot in model["slots"]])
        if sums:
            self._summary = Summary.restored(sums["summary"])
            self._past = Past.restored(sums["past"])


def _rung(rows: int) -> int:
    """Rises with each further 1% of rows. Judging all columns anew takes long beside one row."""
    return round(100 * math.log(rows + 1))


def _with_words_as_empty(slots: list[Slot], inputs: InputFormat) -> list[Slot]:
    """In a column that has turned to numbers, its first word's input now marks empty cells."""
    firsts = {name: kind.get("words", [])[:1] for name, kind in (inputs.kinds or {}).items()}
    return [
        Slot("empty", slot.column, weight=slot.weight)
        if slot.category in firsts.get(slot.column, ())
        else slot
        for slot in slots
    ]


def _with_starts(inputs: InputFormat, own: InputFormat) -> InputFormat:
    """With each date counted from the column that it counts from in ``own``."""
    starts = {name: kind["since"] for name, kind in (own.kinds or {}).items() if "since" in kind}
    if not starts or not inputs.kinds:
        return inputs
    changed = {name: inputs.kinds[name] | {"since": start} for name, start in starts.items()}
    return replace(inputs, kinds=inputs.kinds | changed)
