"""Choosing the penalty on the held-out rows: one for all features, or one for each part."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_ext.head._features import CONSTANT, Features
from camels_ext.head._grams import Gram
from camels_ext.head._solving import target_means
from camels_ext.head._sums import Sums

# Powers of ten, in units of a feature's mean square.
_FIRST_POWER, _POWERS = 2, range(-3, 7)
_HIGHEST_FOR_A_PART, _STEPS_FOR_PARTS = 9, 9
_FEWEST_HELD_OUT, _FEWEST_TO_WEIGH = 20, 4
# Accuracy peaks below the penalty with the least squared error, and absolute error above it.
_FOR_CLASSES, _FOR_NUMBERS = 1 / 4, 3
# Noisy held-out rows must not flatten a weak trend, such as that of rare claims. So the linear
# features are presumed to explain this share of a target's variance.
_LEAST_EXPLAINED = 0.005
# Held-out rows lie among the others, and cannot show how wild a close fit is a little way off,
# where drifting rows will lie. This is a share of a row's squared features.
_LEAST_UNDER_DRIFT = 1 / 50


def choose(
    sums: Sums, grams: list[Gram], features: Features, is_numeric: bool, drifts: bool
) -> tuple[float, Tensor]:
    """The penalty, and what each part's squared features count for under it: at most 1."""
    totals, weight = sums.totals(), sums.typical_weight
    mean_square = sum(float(gram.diagonal()[:-1].mean()) for gram in grams)
    unit = weight * mean_square / float(totals[:, -1].sum() / CONSTANT)
    cross = sums.cross - totals[:, :, None] * target_means(sums) if is_numeric else sums.cross
    are_few = sums.rows.min() < _FEWEST_HELD_OUT
    power = _FIRST_POWER if are_few else _best_power(grams, cross, unit)

    part_weights = cross.new_ones(features.part_count)
    if features.part_count and sums.rows.min() >= _FEWEST_TO_WEIGH:
        powers = _best_powers(grams, cross, unit, power, features)
        power, part_weights = float(powers.min()), 10 ** (powers.min() - powers)
    if are_few:  # they can tell a useless part, but not how closely to fit
        return unit * 10.0**_FIRST_POWER, part_weights
    least = _LEAST_UNDER_DRIFT * unit * features.width if drifts else 0
    if not is_numeric:
        return max(_FOR_CLASSES * unit * 10**power, least), part_weights
    penalty = max(_FOR_NUMBERS * unit * 10**power, least)
    return min(penalty, weight * CONSTANT**2 / _LEAST_EXPLAINED), part_weights


def _error(grams: list[Gram], cross: Tensor, weights: Tensor) -> float:
    """The held-out squared error. It lacks a constant, the targets' own squares."""
    return float((weights * (grams[1].times(weights) - 2 * cross[1])).sum())


def _best_power(grams: list[Gram], cross: Tensor, unit: float) -> float:
    """Walks down the held-out squared error by powers of ten, and ends on a parabola's vertex."""
    errors: dict[int, float] = {}

    def error(power: int) -> float:
        if power in _POWERS and power not in errors:
            errors[power] = math.inf
            if (factor := grams[0].factor(unit * 10.0**power)) is not None:
                errors[power] = _error(grams, cross, factor.solve(cross[0]))
        return errors.get(power, math.inf)

    power = _FIRST_POWER
    for step in (1, -1):
        while error(power + step) < error(power):
            power += step
    below, above = error(power - 1) - error(power), error(power + 1) - error(power)
    return (
        power + (below - above) / (2 * (below + above)) if 0 < below + above < math.inf else power
    )


def _best_powers(
    grams: list[Gram], cross: Tensor, unit: float, start: float, features: Features
) -> Tensor:
    """Each part's power steps down its own slope, and halves its step when that turns.

    One factor gives the slopes of all parts, so the cost does not grow with their number.
    """
    powers = best = cross.new_full((features.part_count,), start)
    steps, directions, least = torch.ones_like(powers), torch.zeros_like(powers), math.inf
    for _ in range(_STEPS_FOR_PARTS):
        of_each = F.pad(powers[features.feature_parts], (0, 1), value=float(powers.min()))
        if (factor := grams[0].factor(unit * 10**of_each)) is None:
            break
        weights = factor.solve(cross[0])
        if (error := _error(grams, cross, weights)) < least:
            best, least = powers, error
        # A higher penalty on a feature lowers the error in proportion to this.
        gains = (weights * factor.solve(grams[1].times(weights) - cross[1])).sum(dim=1)[:-1]
        downhill = torch.zeros_like(powers).index_add_(0, features.feature_parts, gains).sign()
        steps = torch.where(downhill * directions < 0, steps / 2, steps)
        powers = (powers + steps * downhill).clamp(_POWERS[0], _HIGHEST_FOR_A_PART)
        directions = downhill
    return best
