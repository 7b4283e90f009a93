"""From the sums to the weights: the penalty, the fit, and its update for a few rows."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_ext.head._features import CONSTANT
from camels_ext.head._sums import Rows, Sums

# Powers of ten, in units of a feature's mean square.
_FIRST_POWER, _POWERS = 2, range(-3, 7)
_FEWEST_HELD_OUT = 20
_MOST_WEIGHT = 10  # of a row. With more, a class of a few rows would take many from the others.
# Accuracy peaks below the penalty with the least squared error, and absolute error above it.
_FOR_CLASSES, _FOR_NUMBERS = 1 / 4, 3
# Noisy held-out rows must not flatten a weak trend, such as that of rare claims. So the linear
# features are presumed to explain this share of a target's variance.
_LEAST_EXPLAINED = 0.005
# Held-out rows lie among the others, and cannot show how wild a close fit is a little way off,
# where drifting rows will lie. This is a share of a row's squared features.
_LEAST_UNDER_DRIFT = 1 / 50


def _factor(gram: Tensor, penalty: float) -> Tensor | None:
    """None if the penalty is below the sums' rounding errors."""
    diagonal = gram.diagonal().clone()
    gram.diagonal().add_(penalty)
    factor, failure = torch.linalg.cholesky_ex(gram)
    gram.diagonal().copy_(diagonal)
    return None if failure else factor


def _solve(factor: Tensor, right: Tensor) -> Tensor:
    halfway = torch.linalg.solve_triangular(factor, right, upper=False)
    found: Tensor = torch.linalg.solve_triangular(factor.T, halfway, upper=True)
    return found


@dataclass(frozen=True)
class Inverse:
    """P = (G + penalty)⁻¹, held as ((LLᵀ)⁻¹ - UUᵀ) / fading. A further row adds a column to U."""

    factor: Tensor  # L
    corrections: Tensor  # U
    fading: float
    penalty: float
    times_cross: Tensor
    last_column: Tensor

    @classmethod
    def of(cls, gram: Tensor, cross: Tensor, penalty: float) -> "Inverse":
        """Raises the penalty if it must."""
        while (factor := _factor(gram, penalty)) is None:
            if not 0 < penalty < math.inf:
                raise FloatingPointError("the head's sums are not finite, or their weights are 0")
            penalty *= 4
        right = F.pad(cross, (0, 1))
        right[-1, -1] = 1
        solved = _solve(factor, right)
        return cls(factor, cross[:, :0], 1.0, penalty, solved[:, :-1], solved[:, -1])

    @classmethod
    def of_all(cls, sums: Sums, penalty: float) -> "Inverse":
        return cls.of(sums.gram(0).add_(sums.gram(1)), sums.cross.sum(dim=0), penalty)

    def faded(self, factor: float) -> "Inverse":
        """The penalty fades with the sums, so the weights stay as they are."""
        fading, penalty, last = factor * self.fading, factor * self.penalty, self.last_column
        return replace(self, fading=fading, penalty=penalty, last_column=last / factor)

    def plus(self, rows: Rows, cross: Tensor) -> "Inverse":
        """By the Woodbury identity. ``cross`` has the rows already, and no weight is negative."""
        columns, old = rows.features.T, self.corrections
        solved = (_solve(self.factor, columns) - old @ (old.T @ columns)) / self.fading
        roots = rows.weights.sqrt()
        inner = roots[:, None] * (rows.features @ solved) * roots
        inner.diagonal().add_(1)
        new = torch.linalg.solve_triangular(
            torch.linalg.cholesky(inner), (solved * roots).T, upper=False
        ).T
        times_cross = F.pad(self.times_cross, (0, cross.shape[1] - self.times_cross.shape[1]))
        times_cross[:, rows.outputs] += solved @ rows.targets
        return replace(
            self,
            corrections=torch.cat([old, new * math.sqrt(self.fading)], dim=1),
            times_cross=times_cross.addmm_(new, new.T @ cross, alpha=-1),
            last_column=self.last_column - new @ new[-1],
        )

    def for_numbers(self, means: Tensor) -> Tensor:
        """The weights for the targets less their means, toward which the penalty then draws."""
        for_ones = -self.penalty * self.last_column
        for_ones[-1] += 1
        return self.times_cross - for_ones.outer(means) / CONSTANT

    def balanced(self, cross: Tensor, sizes: Tensor) -> Tensor:
        """As if each class had the typical number of rows, and the spread about the means stayed.

        That adds cross · diag(gains) · crossᵀ to the Gram matrix.
        """
        logs, totals = sizes.clamp(min=1).log(), cross[-1] / CONSTANT
        typical = (sizes * logs).sum() / sizes.sum().clamp(min=1)
        factors = (typical - logs).exp().clamp(max=_MOST_WEIGHT)
        gains = torch.where(totals > 1e-100, (factors - 1) / totals, 0)
        solved, weighted = self.times_cross, (cross * gains).T
        has_few_classes = len(sizes) <= len(cross)  # the smaller of two equal systems is solved
        system = weighted @ solved if has_few_classes else solved @ weighted
        system.diagonal().add_(1)
        weights: Tensor = torch.linalg.solve(system, solved, left=not has_few_classes)
        return weights * factors


def target_means(sums: Sums) -> Tensor:
    return sums.cross[:, -1].sum(dim=0) / sums.totals()[:, -1].sum()


def _best_power(grams: list[Tensor], cross: Tensor, unit: float) -> float:
    """Walks down the held-out squared error by powers of ten, and ends on a parabola's vertex."""
    errors: dict[int, float] = {}

    def error(power: int) -> float:
        if power in _POWERS and power not in errors:
            errors[power] = math.inf
            if (factor := _factor(grams[0], unit * 10.0**power)) is not None:
                weights = _solve(factor, cross[0])
                # This lacks a constant, the targets' own squares.
                errors[power] = float((weights * (grams[1] @ weights - 2 * cross[1])).sum())
        return errors.get(power, math.inf)

    power = _FIRST_POWER
    for step in (1, -1):
        while error(power + step) < error(power):
            power += step
    below, above = error(power - 1) - error(power), error(power + 1) - error(power)
    return (
        power + (below - above) / (2 * (below + above)) if 0 < below + above < math.inf else power
    )


def choose_penalty(sums: Sums, grams: list[Tensor], is_numeric: bool, drifts: bool) -> float:
    totals, weight = sums.totals(), sums.typical_weight
    mean_square = sum(float(gram.diagonal()[:-1].mean()) for gram in grams)
    unit = weight * mean_square / float(totals[:, -1].sum() / CONSTANT)
    if sums.rows.min() < _FEWEST_HELD_OUT:
        return unit * 10.0**_FIRST_POWER
    least = _LEAST_UNDER_DRIFT * unit * len(grams[0]) if drifts else 0
    if not is_numeric:
        return max(_FOR_CLASSES * unit * 10 ** _best_power(grams, sums.cross, unit), least)
    centred = sums.cross - totals[:, :, None] * target_means(sums)
    penalty = max(_FOR_NUMBERS * unit * 10 ** _best_power(grams, centred, unit), least)
    return min(penalty, weight * CONSTANT**2 / _LEAST_EXPLAINED)
