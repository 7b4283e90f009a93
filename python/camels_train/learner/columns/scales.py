"""The centre, the spread and the bounds that suit a column of numbers."""

from typing import NamedTuple

import numpy as np

from camels_train.data.inputs import MOST_DEVIATIONS, Array
from camels_train.learner.histogram import Histogram

_GAP = 8  # values that lie this many times as far out as all the others are set apart
_RARE, _LEAST_INNER = 0.01, 0.2  # shares of the rows
_TIGHT = 1.25  # the ratio of distances within which far values count as one code, such as -999
_FEWEST_VARIED = 10  # rows off the commonest value
_MOST_IGNORED, _ROWS_PER_IGNORED = 4, 50


class Scale(NamedTuple):
    """Of the values that are not wild."""

    centre: float
    spread: float  # 0 if they are all one
    reach: float  # how far from the centre they go
    is_wild_below: bool
    is_wild_above: bool


def _wild(histogram: Histogram) -> Array:
    """Which bins lie beyond a wide gap, and are either rare or one code."""
    offsets, counts = histogram.values - histogram.median, histogram.counts
    distances = np.abs(offsets)
    steps = np.unique(distances[distances > 0])
    is_wild, coded_sides = np.zeros(len(counts), bool), set[float]()
    for edge in steps[:-1][steps[1:] > _GAP * steps[:-1]][::-1]:
        is_beyond = distances > edge
        if counts[~is_beyond].sum() < _LEAST_INNER * counts.sum():
            break
        # Beside one level and a few blurred rows, a column's other levels would only seem far.
        is_varied = np.sort(counts[~is_beyond])[:-1].sum() >= _FEWEST_VARIED
        for side in (-1.0, 1.0):
            group = is_beyond & ~is_wild & (np.sign(offsets) == side)
            if counts[group].sum() > max(_RARE * counts.sum(), 2):
                is_tight = distances[group].max() <= _TIGHT * distances[group].min()
                # Two codes on one side would be clipped to the same value.
                if side in coded_sides or not (is_varied and is_tight):
                    return is_wild
                coded_sides.add(side)
        is_wild = is_beyond
    return is_wild


def scale_of(histogram: Histogram, fewest_rows: int) -> Scale:
    """A column counts as constant while fewer than ``fewest_rows`` of many differ from the rest."""
    if len(histogram.bins) == 0:
        return Scale(0.0, 0.0, 0.0, False, False)
    is_wild, median = _wild(histogram), histogram.median
    offsets = histogram.values - median
    sides = bool((offsets[is_wild] < 0).any()), bool((offsets[is_wild] > 0).any())
    offsets, variances, counts = (
        each[~is_wild] for each in (offsets, histogram.variances, histogram.counts)
    )
    rows = counts.sum()
    differing = counts[(offsets != 0) | (variances > 0)].sum()
    if differing < min(fewest_rows, rows / _ROWS_PER_IGNORED):
        return Scale(median, 0.0, 0.0, False, False)

    # The farthest few rows count as no farther than the next, so that no scale rests on them.
    order = np.abs(offsets).argsort()[::-1]
    ignored = min(_MOST_IGNORED, rows // _ROWS_PER_IGNORED, differing // 2)
    bound = abs(offsets[order[np.searchsorted(counts[order].cumsum(), ignored, side="right")]])
    drawn_in = offsets.clip(-bound, bound)
    shift = np.average(drawn_in, weights=counts)
    variance = np.average((drawn_in - shift) ** 2 + variances, weights=counts)
    spread = max(variance**0.5, np.abs(drawn_in - shift).max() / MOST_DEVIATIONS)
    reach = (np.abs(offsets - shift) + np.sqrt(3 * variances)).max()
    return Scale(median + float(shift), float(spread), float(reach), *sides)
