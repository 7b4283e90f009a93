"""How the values of one column are spread, in a few hundred numbers that hold no rare value."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from camels_train.data.inputs import Array

_BINS_PER_DOUBLING = 4
_FEWEST_EXACT = 5  # rows, for a bin to hold their mean and not its own middle


@dataclass(frozen=True)
class Histogram:
    """Its bins widen with their distance from the median, so one wild value blurs no others."""

    bins: Array  # (bins, 4), in rising order: the mean, the variance, the rows and the votes

    @classmethod
    def empty(cls) -> Self:
        return cls(np.zeros((0, 4)))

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
        distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
        if len(distinct) == 0:
            return self
        new = np.column_stack([distinct, np.zeros(len(counts)), counts, np.sqrt(counts)])
        points = np.concatenate([self.bins, new])
        order = points[:, 0].argsort(kind="stable")
        means, variances, counts, votes = points[order].T

        middle = _middle(votes)
        centre = means[middle]
        if counts[means == centre].sum() < _FEWEST_EXACT:
            centre = means[max(middle - 1, 0) : middle + 2].mean()
        sides = np.sign(means - centre)
        distances = np.abs(means - centre).clip(min=np.finfo(float).tiny)
        steps = np.floor(_BINS_PER_DOUBLING * np.log2(distances))
        is_first = np.r_[True, (np.diff(steps) != 0) | (np.diff(sides) != 0)]
        starts, places = np.flatnonzero(is_first), is_first.cumsum() - 1

        sizes = np.add.reduceat(counts, starts)
        is_blurred = (order >= len(self.bins)) & (sizes[places] < _FEWEST_EXACT)
        middles = centre + sides * 2 ** ((steps + 0.5) / _BINS_PER_DOUBLING)
        means = np.where(is_blurred, middles, means)
        # Counted from each bin's first value, so that a bin of equal values keeps that exactly.
        offsets = means - means[starts][places]
        shifts = np.add.reduceat(counts * offsets, starts) / sizes
        squares = np.add.reduceat(counts * (variances + (offsets - shifts[places]) ** 2), starts)
        columns = means[starts] + shifts, squares / sizes, sizes, np.add.reduceat(votes, starts)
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
