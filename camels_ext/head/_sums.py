"""All that ridge regression needs to know of its rows, and the solution from that."""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_ext.head._features import take

_BLOCK = 512
# Powers of ten, in units of a feature's mean square.
_FIRST_POWER, _POWERS = 2, range(-3, 7)
_FEWEST_HELD_OUT = 20
_MOST_WEIGHT = 10  # of a row. With more, a class of a few rows would take many from the others.
# Accuracy peaks below the penalty with the least squared error, and absolute error above it.
_FOR_CLASSES, _FOR_NUMBERS = 1 / 4, 3
# Noisy held-out rows must not flatten a weak trend, such as that of rare claims. So the linear
# features are presumed to explain this share of a target's variance.
_LEAST_EXPLAINED = 0.005


@dataclass
class Sums:
    """Over the rows that are trained on (index 0) and those held out (index 1), in float64.

    The last feature must be a constant.
    """

    grams: Tensor  # (D + 1, D): the two symmetric matrices share it, with a triangle each
    cross: Tensor  # (2, D, outputs): features times targets, which for classes are one-hot

    @classmethod
    def zeros(cls, width: int, device: torch.device) -> Self:
        shapes = (width + 1, width), (2, width, 0)
        return cls(*(torch.zeros(shape, dtype=torch.float64, device=device) for shape in shapes))

    @classmethod
    def of(cls, grams: list[Tensor], cross: Tensor) -> Self:
        sums = cls(cross.new_zeros(cross.shape[1] + 1, cross.shape[1]), cross)
        for part, gram in enumerate(grams):
            sums._upper_triangle(part).add_(gram.triu())
        return sums

    def taken(self, places: Tensor) -> "Sums":
        """Of the features at those places. At -1 is one that was 0 in all rows."""
        grams = [take(take(self.gram(part), places, 0), places, 1) for part in (0, 1)]
        return self.of(grams, take(self.cross, places, 1))

    def _upper_triangle(self, part: int) -> Tensor:
        return self.grams[1:].T if part else self.grams[:-1]

    def gram(self, part: int) -> Tensor:
        upper = self._upper_triangle(part)
        return upper.triu().add_(upper.triu(1).T)

    def widen(self, outputs: int) -> None:
        if (missing := outputs - self.cross.shape[2]) > 0:
            self.cross = F.pad(self.cross, (0, missing))

    def add_rows(self, part: int, features: Tensor, y: Tensor) -> None:
        upper = self._upper_triangle(part)
        for start in range(0, len(upper), _BLOCK):
            block, rest = slice(start, start + _BLOCK), slice(start + _BLOCK, None)
            left = features[:, block].T
            upper[block, block] += (left @ left.T).triu_()
            upper[block, rest].addmm_(left, features[:, rest])
        if y.is_floating_point():
            self.cross[part].addmm_(features.T, y)
        else:
            classes, places = y.unique(return_inverse=True)
            one_hot = F.one_hot(places, len(classes)).to(features.dtype)
            self.cross[part][:, classes] += features.T @ one_hot

    def plus(self, other: "Sums") -> "Sums":
        total = Sums(self.grams + other.grams, self.cross)
        for each in (total, other):
            each.widen(max(total.cross.shape[2], other.cross.shape[2]))
        return Sums(total.grams, total.cross + other.cross)


class Solution(NamedTuple):
    weights: Tensor  # (2, D, outputs): from the rows that are trained on, and from all
    offsets: Tensor  # (outputs,)
    penalty: float


def _solve(gram: Tensor, cross: Tensor, penalty: float) -> Tensor:
    diagonal = gram.diagonal().clone()
    gram.diagonal().add_(penalty)
    factor = torch.linalg.cholesky(gram)
    gram.diagonal().copy_(diagonal)
    halfway = torch.linalg.solve_triangular(factor, cross, upper=False)
    weights: Tensor = torch.linalg.solve_triangular(factor.T, halfway, upper=True)
    return weights


def _best_power(grams: list[Tensor], cross: Tensor, unit: float) -> float:
    """Walks down the held-out squared error by powers of ten, and ends on a parabola's vertex."""
    errors: dict[int, float] = {}

    def error(power: int) -> float:
        if power not in _POWERS:
            return math.inf
        if power not in errors:  # up to a constant, the targets' own squares
            weights = _solve(grams[0], cross[0], unit * 10.0**power)
            errors[power] = float((weights * (grams[1] @ weights - 2 * cross[1])).sum())
        return errors[power]

    power = _FIRST_POWER
    for step in (1, -1):
        while error(power + step) < error(power):
            power += step
    below, above = error(power - 1) - error(power), error(power + 1) - error(power)
    return (
        power + (below - above) / (2 * (below + above)) if 0 < below + above < math.inf else power
    )


def _solve_balanced(gram: Tensor, cross: Tensor, penalty: float, constant: float) -> Tensor:
    """As if each class had the typical number of rows, and the spread about the means stayed."""
    sizes = (cross[-1] / constant).round()
    logs = sizes.clamp(min=1).log()
    typical = (sizes * logs).sum() / sizes.sum().clamp(min=1)
    factors = (typical - logs).exp().clamp(max=_MOST_WEIGHT)
    gram = torch.addmm(gram, cross * ((factors - 1) / logs.exp()), cross.T)
    return _solve(gram, cross * factors, penalty)


def solve(sums: Sums, constant: float, is_numeric: bool, balance: bool) -> Solution:
    """``constant`` is the value of the last feature."""
    grams, cross = [sums.gram(0), sums.gram(1)], sums.cross
    rows = [round(float(gram[-1, -1]) / constant**2) for gram in grams]
    offsets = torch.zeros_like(cross[0, 0])
    if is_numeric:  # the penalty then draws toward the targets' mean, and not toward 0
        offsets = cross[:, -1].sum(dim=0) / (constant * sum(rows))
        cross = cross - torch.stack([gram[:, -1:] for gram in grams]) / constant * offsets
    unit = sum(float(gram.diagonal()[:-1].mean()) for gram in grams) / sum(rows)
    if min(rows) >= _FEWEST_HELD_OUT:
        penalty = unit * 10 ** _best_power(grams, cross, unit)
        penalty *= _FOR_NUMBERS if is_numeric else _FOR_CLASSES
        if is_numeric:
            penalty = min(penalty, constant**2 / _LEAST_EXPLAINED)
    else:
        penalty = unit * 10.0**_FIRST_POWER
    fit = partial(_solve_balanced, constant=constant) if balance and not is_numeric else _solve
    trial = fit(grams[0], cross[0], penalty)
    whole = fit(grams[0].add_(grams[1]), cross.sum(dim=0), penalty)
    return Solution(torch.stack([trial, whole]), offsets, penalty)
