"""What each row counts for."""

from typing import Any

import numpy as np

from camels_train.data.inputs import Array, as_array
from camels_train.errors import UserError

_LIGHTEST, _HEAVIEST = 1e-12, 1e12
FAULT = f"is no weight: 0, or a number from {_LIGHTEST:g} to {_HEAVIEST:g}"


def are_faulty(weights: Array) -> Array:
    is_weight: Array = (weights == 0) | ((weights >= _LIGHTEST) & (weights <= _HEAVIEST))
    return ~is_weight


def checked(given: Any, name: str, count: int) -> Array:
    """From an array or a list."""
    values = as_array(given)
    if values.shape != (count,) or values.dtype.kind not in "buif":
        raise UserError(
            f"{name} must hold a number for each of the {count:,} labelled rows, and has the shape "
            f"{values.shape} and the type {values.dtype}."
        )
    weights = values.astype(np.float64)
    if (is_faulty := are_faulty(weights)).any():
        row = int(is_faulty.argmax())
        raise UserError(f"{name}: {weights[row]:g}, in place {row}, {FAULT}.")
    return weights
