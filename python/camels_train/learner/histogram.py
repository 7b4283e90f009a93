"""How the values of one column are spread, in a few hundred numbers that hold no rare value."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from camels_train.data.inputs import Array

_BINS_PER_DOUBLING, _BLUR = 4, 0.1  # half a bin's width is under that share of its distance
_FEWEST_EXACT = 5  # rows, for a bin to hold their mean and not its own middle


@dataclass(frozen=True)
class Histogram:
    """Its bins widen with their distance from the median, so one wild value blurs no others."""

    # (bins, 5), in rising order: the mean, the variance, the rows, the votes, and the blur. That
    # is how far off the mean may be.
    bins: Array

    @classmethod
    def empty(cls) -> Self:
        return cls(np.zeros((0, 5)))

    @classmethod
    def guessed(cls, mean: float, deviation: float, rows: int) -> "Histogram":
        """A bell, for rows of which nothing else is known."""
        shares = (np.arange(rows) + 0.5) / rows
        return cls.empty().plus(mean + deviation * np.log(shares / (1 - shares)) * 3**0.5 / np.pi)

    @property
    def values(self) -> Array:
        return self.bins[:, 0]

    @property
    def variances(self) -> Array:
        return self.bins[:, 1]

    @property
    def counts(self) -> Array:
        return self.bins[:, 2]

    @property
    def rows(self) -> int:
        return round(float(self.counts.sum()))

    @cached_property
    def median(self) -> float:
        """By votes. n equal values get √n of them, so that a common -999 is not the middle."""
        return float(self.values[_middle(self.bins[:, 3])])

    def plus(self, values: Array) -> "Histogram":
        """NaN is left out."""
        if len(values) == 1 and (changed := self._with_one_inside(float(values[0]))):
            return changed
        distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
        if len(distinct) == 0:
            return self
        zeros = np.zeros(len(counts))
        new = np.column_stack([distinct, zeros, counts, np.sqrt(counts), zeros])
        return self._rebinned(new, are_rows=True)

    def _with_one_inside(self, value: float) -> "Histogram | None":
        """The quick way for a stage of one row. None unless the value lies within a common bin."""
        if len(self.bins) == 0:
            return None
        place = np.abs(self.values - value).argmin()
        mean, variance, count, votes, blur = self.bins[place].tolist()
        if count < _FEWEST_EXACT or not (value - mean) ** 2 <= 3 * variance:
            return None
        share, bins = 1 / (count + 1), self.bins.copy()
        variance = (1 - share) * (variance + share * (value - mean) ** 2)
        mean += share * (value - mean)
        bins[place] = mean, variance, count + 1, votes + 1, (1 - share) * blur
        return Histogram(bins)

    def joined(self, other: "Histogram") -> "Histogram":
        return self._rebinned(other.bins, are_rows=False) if len(other.bins) else self

    def minus(self, values: Array) -> "Histogram":
        """Each leaves the nearest bin that has a row left. A bin's mean stays until it is empty."""
        counts = self.counts.copy()
        for value, count in zip(
            *np.unique(values[~np.isnan(values)], return_counts=True), strict=True
        ):
            reaches = np.sqrt(3 * self.variances) + self.bins[:, 4]
            order = (np.abs(self.values - value) - reaches).argsort()
            taken = (count - (counts[order].cumsum() - counts[order])).clip(0, counts[order])
            counts[order] -= taken
        bins = self.bins.copy()
        bins[:, 3] *= counts / self.counts
        bins[:, 2] = counts
        return Histogram(bins[counts > 0])

    def _rebinned(self, new: Array, are_rows: bool) -> "Histogram":
        """``new`` has further bins. Those of rows are blurred where they are rare."""
        points = np.concatenate([self.bins, new])
        order = points[:, 0].argsort(kind="stable")
        means, variances, counts, votes, blurs = points[order].T

        middle = _middle(votes)
        centre = means[middle]
        if counts[means == centre].sum() < _FEWEST_EXACT:
            centre = means[max(middle - 1, 0) : middle + 2].mean()
        # What may be the middle value but for the blur joins that, so that a level stays one bin.
        distances = np.abs(means - centre)
        radius = distances[distances <= blurs + blurs[middle]].max(initial=0)
        sides = np.sign(means - centre) * (distances > radius * (1 + 1e-9))
        steps = np.floor(_BINS_PER_DOUBLING * np.log2(np.where(sides, distances, 1)))
        is_first = np.r_[True, (np.diff(steps) != 0) | (np.diff(sides) != 0)]
        starts, places = np.flatnonzero(is_first), is_first.cumsum() - 1
        sizes = np.add.reduceat(counts, starts)

        def average(values: Array) -> Array:
            found: Array = np.add.reduceat(counts * values, starts) / sizes
            return found

        is_rare = are_rows & (order >= len(self.bins)) & (sizes[places] < _FEWEST_EXACT)
        middles = centre + sides * 2 ** ((steps + 0.5) / _BINS_PER_DOUBLING)
        means = np.where(is_rare, middles, means)
        blurs = np.where(is_rare, _BLUR * np.abs(middles - centre) + radius * (sides == 0), blurs)
        # Counted from each bin's first value, so that a bin of equal values keeps that exactly.
        offsets = means - means[starts][places]
        shifts = average(offsets)
        variances = average(variances + (offsets - shifts[places]) ** 2)
        votes = np.add.reduceat(votes, starts)
        columns = means[starts] + shifts, variances, sizes, votes, average(blurs)
        return Histogram(np.column_stack(columns))

    def quantiles(self, shares: Array) -> Array:
        """The rows of a bin are taken to be evenly spread."""
        ends = self.counts.cumsum()
        ranks = shares * ends[-1]
        places = np.searchsorted(ends, ranks).clip(max=len(ends) - 1)
        across = 1 - 2 * (ends[places] - ranks) / self.counts[places]  # from -1 to 1
        found: Array = self.values[places] + across * np.sqrt(3 * self.variances[places])
        return found


def _middle(weights: Array) -> int:
    return int(np.searchsorted(weights.cumsum(), weights.sum() / 2))
