"""Refusing a lone impossible target, which would bend a least-squares fit for good."""

import numpy as np

from camels_train.data.inputs import Array
from camels_train.data.source import Part
from camels_train.errors import UserError
from camels_train.learner.histogram import Histogram

_MOST_VALUES, _MOST_SHARE = 3, 0.05  # distinct ones, and of the rows, to count as lone
_LEAST_RATIO, _CHANCE = 4, 0.005
_TAIL = 20


def check(earlier: Histogram, part: Part) -> None:
    """A value is wild if even a heavy tail, fitted to the next largest, would not reach it."""
    y = np.asarray(part.y)
    median = earlier.plus(y).median
    own = np.abs(y - median)
    old = np.repeat(np.abs(earlier.values - median), earlier.counts.clip(max=_TAIL).astype(int))
    rows = earlier.rows + len(y)
    for edge in np.unique(own)[-_MOST_VALUES:]:
        is_far = own >= edge
        if is_far.sum() > max(_MOST_VALUES, _MOST_SHARE * rows):
            continue
        if _is_beyond_the_tail(edge, np.append(old, own[~is_far])):
            row, more = int(is_far.argmax()), int(is_far.sum()) - 1
            others = np.append(earlier.values, y[~is_far])
            raise UserError(
                f"{part.place(row)}: the target {y[row]:.12g} is far from all others, which run "
                f"from about {others.min():,.4g} to {others.max():,.4g}."
                + (f" So {'is' if more == 1 else 'are'} {more:,} more." if more else "")
                + " It would bend the model for good, so nothing was learned. Mend or remove it, "
                "or give --keep-outliers if it is real."
            )


def _is_beyond_the_tail(distance: float, others: Array) -> bool:
    others = np.sort(others[others > 0])[::-1]
    count = min(_TAIL, len(others) // 2)
    if count < 2 or distance < _LEAST_RATIO * others[0]:
        return False
    # In a Pareto tail, the log gap after the k-th largest is exponential with a mean of 1/k.
    heaviness = np.log(others[:count] / others[count]).sum()
    return bool(np.log(distance / others[0]) > heaviness * (_CHANCE ** (-1 / count) - 1))
