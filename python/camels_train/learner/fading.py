"""How far rows have faded under --half-life."""

import numpy as np

from camels_train.data import labels
from camels_train.data.inputs import Array
from camels_train.data.source import Part

_MOST_HALVINGS = 200  # at once, so that no weight turns to 0


def share_left(age: Array | int, half_life: float) -> Array:
    """``age`` is the number of rows that have come since."""
    found: Array = 0.5 ** np.minimum(age / half_life, _MOST_HALVINGS)
    return found


def positions(part: Part) -> Array | None:
    """Each row's place in time. None for rows that are sorted by class, as folders are."""
    if part.times is not None:
        return part.times.values.argsort(kind="stable").argsort()
    if isinstance(part.y, labels.Labels):
        stretches, classes = np.count_nonzero(np.diff(part.y.codes)) + 1, len(set(part.y.codes))
        if 1 < classes == stretches < part.count / 2:
            return None
    return np.arange(part.count)


def within(part: Part, half_life: float) -> Array:
    """What is left of each of a stage's rows at its end. Without an order, all have the mean."""
    places = positions(part)
    left = share_left(np.arange(part.count)[::-1], half_life)
    return np.full(part.count, left.mean()) if places is None else left[places]
