"""Refusing a lone impossible target, which would bend a least-squares fit for good."""

import re

import numpy as np

from camels_train.data.inputs import Array
from camels_train.data.source import Part
from camels_train.errors import UserError
from camels_train.learner.histogram import Histogram

_LONE, _MOST_VALUES, _MOST_SHARE = 3, 10, 0.05  # rows; distinct values; a share of all rows
# How many times as far from the median as any other a wild target lies: at least, beyond any usual
# tail, and whatever the others are like.
_LEAST_RATIO, _SURE_RATIO, _HUGE_RATIO = 4, 30, 1000
_TAIL, _FEWEST_IN_TAIL, _CHANCE = 20, 5, 0.005


def check(earlier: Histogram, part: Part) -> None:
    y = np.asarray(part.y)
    if (is_wild := _wild(earlier, y)).any():
        row, more = int(is_wild.argmax()), int(is_wild.sum()) - 1
        others = f" So {'is' if more == 1 else 'are'} {more:,} more." if more else ""
        raise UserError(
            f"{part.place(row)}: the target {y[row]:.12g} is far from all others.{others} It would "
            "bend the model for good, so nothing was learned. Mend or remove it, or give "
            "--keep-outliers if it is real."
        )


def _wild(earlier: Histogram, y: Array) -> Array:
    most_rows = max(_LONE, _MOST_SHARE * (earlier.rows + len(y)))
    old = np.repeat(earlier.values, earlier.counts.clip(max=_TAIL).astype(int))

    # A run of nines needs no tail to be judged by, as among targets that are otherwise all 0.
    largest = np.abs(y).max()
    is_code: Array = np.abs(y) == largest
    rest = np.abs(np.append(old, y[~is_code]))
    is_nines = re.fullmatch(r"9{5,}(\.9+)?", f"{largest:.15g}")
    if is_nines and len(rest) and is_code.sum() <= most_rows and largest > _SURE_RATIO * rest.max():
        return is_code

    median = earlier.plus(y).median
    own = np.abs(y - median)
    for values, edge in enumerate(np.unique(own)[::-1][:_MOST_VALUES], start=1):
        is_far: Array = own >= edge
        others = np.append(np.abs(old - median), own[~is_far])
        if is_far.sum() <= most_rows and _is_beyond(edge, others, is_lone=values <= _LONE):
            return is_far
    return np.zeros(len(y), bool)


def _is_beyond(distance: float, others: Array, is_lone: bool) -> bool:
    """Whether even a heavy tail, fitted to the next largest distances, would not reach it."""
    others = np.sort(others[others > 0])[::-1]
    if len(others) < 2 or (ratio := distance / others[0]) < _LEAST_RATIO:
        return False
    if not is_lone or len(others) < _FEWEST_IN_TAIL:
        return bool(ratio > _HUGE_RATIO)
    # In a Pareto tail, the log gap after the k-th largest is exponential with a mean of 1/k.
    count = min(_TAIL, len(others) // 2)
    heaviness = np.log(others[:count] / others[count]).sum()
    return bool(ratio > _SURE_RATIO or np.log(ratio) > heaviness * (_CHANCE ** (-1 / count) - 1))
