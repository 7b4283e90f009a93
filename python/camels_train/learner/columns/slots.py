"""Which inputs the head gets for the rows so far.

A new input costs nothing, as it was 0 in all earlier rows. A new scale costs a little, so a slot
keeps the one that it has for as long as that is near enough.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from camels_train.data import InputFormat
from camels_train.data.inputs import MOST_DEVIATIONS, Array
from camels_train.learner.columns.coding import Slot, column_names
from camels_train.learner.columns.scales import Scale, scale_of
from camels_train.learner.columns.summary import Summary
from camels_train.learner.histogram import Histogram

_CATEGORIES_AT_FULL_WEIGHT = 4
_INPUTS_PER_DATE = 4  # that usually vary, beside the date itself
_KEPT_FROM, _KEPT_TO = 0.8, 1.25  # of a bound's right distance
_FARTHEST = 64  # deviations, to which any cell is clipped
_WILD_AT, _WILD_FROM, _WILD_TO = 1.5, 1.1, 3  # where wild cells are put, in reaches of the others
# How much overweight columns may add to a row's squared length of 1: if no row is in the sums yet,
# and if all are. The more rows a change would blur, the more it must be needed.
_LEAST_EXCESS, _MOST_EXCESS = 0.1, 0.55
_LIGHTEST, _HEAVIEST = 0.5, 1.25  # of a column's right weight
_OFFSET_SHARE = 0.15  # what a squared offset counts for beside a variance
_NEAR_CENTRE, _MOST_OFF_CENTRE = 1, 4  # in deviations
_FEW = 0.02  # earlier rows, as a share, that are not worth keeping a scale for
_STEPS_OF_A_WINDOW, _LEAST_STEP = 32, 1024  # the second in seconds
_ROWS_TO_JUDGE, _SPARSE = 20, 0.75
_LENGTH_PERIOD, _LENGTH_WEIGHT = math.pi, 0.5  # so that 1% of length counts as 1% of direction


class Chooser:
    def __init__(
        self,
        before: Sequence[Slot],
        earlier: Summary,
        summary: Summary,
        inputs: InputFormat,
        fewest_rows: int,
    ) -> None:
        """The ``earlier`` rows are in the sums, and ``summary`` has the new ones too."""
        self._before = {slot.name: slot for slot in before}
        self._summary, self._inputs, self._fewest_rows = summary, inputs, fewest_rows
        self._earlier, self._earlier_share = earlier, earlier.rows / summary.rows
        dates = sum(kind["kind"] == "date" for kind in (inputs.kinds or {}).values())
        # The weight of a standardised column, for rows of about unit length.
        self.gain = 1 / math.sqrt(inputs.shape[0] + _INPUTS_PER_DATE * dates)

    @cached_property
    def _scales(self) -> dict[str, Scale]:
        return {name: scale_of(h, self._fewest_rows) for name, h in self._summary.numbers.items()}

    @cached_property
    def _is_distorted(self) -> bool:
        """Whether the columns that have grown or moved weigh too much, taken together."""
        excess = 0.0
        for slot in self._before.values():
            if slot.part == "number" and (scale := self._scales[slot.column]).spread:
                offset = min(max(slot.centre, slot.low), slot.high) - scale.centre
                square = (scale.spread**2 + _OFFSET_SHARE * offset**2) * slot.weight**2
                excess += max(square - self.gain**2, 0)
        return excess > _LEAST_EXCESS + (_MOST_EXCESS - _LEAST_EXCESS) * self._earlier_share

    def look_like_embeddings(self) -> bool:
        """Whether the rows are of like length, and either sparse or spread evenly about 0."""
        if self._summary.log_lengths.rows < _ROWS_TO_JUDGE:
            return True
        centres, spreads = np.array([scale[:2] for scale in self._scales.values()]).T
        length_spread = scale_of(self._summary.log_lengths, 0).spread
        histograms = self._summary.numbers.values()
        zeros = sum(each.counts[each.values == 0].sum() for each in histograms)
        if zeros > _SPARSE * self._summary.rows * len(histograms):  # such as counts of words
            sizes = centres**2 + spreads**2
            return bool(sizes.max() < sizes.sum() / 4 and length_spread < 1)
        is_even = np.quantile(spreads, 0.9) <= 4 * np.median(spreads)
        largest = np.sort(spreads)[-len(spreads) // 10 :]
        is_even &= (largest**2).sum() <= 0.6 * (spreads**2).sum()
        is_centred = np.linalg.norm(spreads) >= 0.3 * np.linalg.norm(centres)
        return bool(is_even and is_centred and length_spread < 0.25)

    def for_directions(self) -> list[Slot]:
        """These need no scale, so no stage changes them."""
        names = column_names(self._inputs)
        length = Slot("length", names[0], period=_LENGTH_PERIOD, weight=_LENGTH_WEIGHT)
        return [*(Slot("direction", name) for name in names), length, length._replace(phase=0.25)]

    def for_columns(self, x: Array, others: Sequence[Slot] = ()) -> list[Slot]:
        """``x`` has the new rows' extremes, unless they are of runs with the slots ``others``."""
        slots: list[Slot] = []
        for place, name in enumerate(column_names(self._inputs)):
            kind = (self._inputs.kinds or {}).get(name, {"kind": "number"})
            if kind["kind"] == "category":
                slots += self._categories(name, kind)
                continue
            waves = list(self._waves(name, kind.get("cycles", ()), x[:, place], others))
            if not kind.get("is_time"):  # later rows all lie beyond these, so time teaches nothing
                number = self._number(name, kind["kind"] == "date")
                slots.append(number if kind.get("since") else _within(number, waves))
            slots += [*self._mark(name), *waves]
        # The lengths' inputs stay, so that the sums can be carried from them.
        lengths = {s.name: s for s in (*others, *self._before.values()) if s.part == "length"}
        return slots + [slot._replace(weight=0.0) for slot in lengths.values()]

    def _categories(self, name: str, kind: dict[str, Any]) -> Iterator[Slot]:
        # Otherwise a column with many categories would set each row apart from all others.
        weight = self.gain * min(_CATEGORIES_AT_FULL_WEIGHT / max(kind["size"], 1), 1) ** 0.5
        for value in kind["values"]:
            slot = Slot("category", name, value, weight=weight)
            yield self._before.get(slot.name, slot)

    def _number(self, name: str, is_date: bool) -> Slot:
        scale = self._scales[name]
        slot = Slot("number", name, centre=scale.centre, weight=0.0)
        old = self._before.get(slot.name)
        old = old if old and old.part == "number" else None
        if not scale.spread:
            return old if old and self._summary.numbers[name].rows else slot

        low, high = _bounds(scale, old, MOST_DEVIATIONS if is_date else _FARTHEST)
        slot = slot._replace(weight=self.gain / scale.spread, low=low, high=high)
        return slot if old is None or self._earlier_share < _FEW else self._near(slot, old)

    def _near(self, wanted: Slot, old: Slot) -> Slot:
        """With as much of the old scale as will do."""
        weight, centre = wanted.weight, min(max(old.centre, wanted.low), wanted.high)
        ratio = old.weight / weight
        if ratio >= _LIGHTEST and not (ratio > _HEAVIEST and self._is_distorted):
            weight = old.weight
        elif old.weight:  # the earlier rows move least if their middle stays where it is
            middle = scale_of(self._earlier.numbers[old.column], 0).centre
            centre = middle - (middle - old.centre) * ratio
        most = _NEAR_CENTRE if self._is_distorted and old.weight else _MOST_OFF_CENTRE
        if abs(centre - wanted.centre) * weight > most * self.gain:
            return wanted
        return wanted._replace(centre=centre, weight=weight)

    def _mark(self, name: str) -> Iterator[Slot]:
        """Of empty cells. It is centred on what the earlier rows were, so that it is 0 in them."""
        filled = self._summary.numbers[name].rows
        filled_earlier = self._earlier.numbers.get(name, Histogram.empty()).rows
        slot = Slot("empty", name, weight=self.gain)
        if slot.name in self._before:
            yield self._before[slot.name]
        elif min(filled, self._summary.rows - filled) >= self._fewest_rows:
            yield slot._replace(centre=float(2 * filled_earlier < self._earlier.rows))

    def _waves(
        self, name: str, cycles: Sequence[float], seconds: Array, others: Sequence[Slot]
    ) -> Iterator[Slot]:
        """Until a cycle has been seen twice, a date beyond those seen counts as the nearest."""
        seconds = seconds[~np.isnan(seconds)]
        for cycle in cycles:
            for phase in (0.25, 0.0):
                slot = Slot("wave", name, period=cycle, phase=phase, weight=self.gain)
                old = self._before.get(slot.name)
                windows = [each for each in (old, *others) if each and each.name == slot.name]
                ends = [end for each in windows for end in (each.low, each.high)]
                if len(seconds) and np.isfinite(ends).all():
                    ends += _window(np.append(ends, seconds))
                low, high = float(min(ends, default=0)), float(max(ends, default=0))
                if high - low >= 2 * cycle:
                    low, high = -math.inf, math.inf
                yield (old or slot)._replace(low=low, high=high)


def _window(seconds: Array) -> list[float]:
    """Its ends are round, so that they seldom move, and are no row's own."""
    step = 2 ** np.floor(np.log2(max(np.ptp(seconds) / _STEPS_OF_A_WINDOW, _LEAST_STEP)))
    return [seconds.min() // step * step, -(-seconds.max() // step) * step]


def _within(time: Slot, waves: Sequence[Slot]) -> Slot:
    """Stops where the waves stop.

    A short part of a wave is nearly the time itself, so the two may get large weights that cancel.
    """
    lows, highs = zip(*((each.low, each.high) for each in (time, *waves)), strict=True)
    return time._replace(low=max(lows), high=min(highs)) if max(lows) < min(highs) else time


def _bounds(scale: Scale, old: Slot | None, deviations: float) -> tuple[float, float]:
    """Wild cells are put just beyond the others. A bound stays where it was if that will do."""

    def bound(side: int, is_wild: bool, before: float) -> float:
        distance = side * (before - scale.centre)
        if is_wild:
            wanted, will_do = (
                _WILD_AT * scale.reach,
                _WILD_FROM <= distance / scale.reach <= _WILD_TO,
            )
        else:
            wanted = deviations * scale.spread
            will_do = _KEPT_FROM <= distance / wanted <= _KEPT_TO and distance >= scale.reach
        return before if will_do else scale.centre + side * wanted

    low = bound(-1, scale.is_wild_below, old.low if old else -math.inf)
    return low, bound(1, scale.is_wild_above, old.high if old else math.inf)
