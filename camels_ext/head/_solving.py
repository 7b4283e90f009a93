"""From the sums to the weights: the fit, and its update for a few rows."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_ext.head._features import CONSTANT
from camels_ext.head._sums import Rows, Sums

_MOST_WEIGHT = 10  # of a row. With more, a class of a few rows would take many from the others.


def factor_of(gram: Tensor, penalty: Tensor | float) -> Tensor | None:
    """None if the penalty is below the sums' rounding errors."""
    diagonal = gram.diagonal().clone()
    gram.diagonal().add_(penalty)
    factor, failure = torch.linalg.cholesky_ex(gram)
    gram.diagonal().copy_(diagonal)
    return None if failure else factor


def solve(factor: Tensor, right: Tensor) -> Tensor:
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
    def of(cls, gram: Tensor, cross: Tensor, penalty: float, scales: Tensor | float) -> "Inverse":
        """``scales`` multiplies each feature's penalty. The penalty is raised if it must be."""
        while (factor := factor_of(gram, penalty * scales)) is None:
            if not 0 < penalty < math.inf:
                raise FloatingPointError("the head's sums are not finite, or their weights are 0")
            penalty *= 4
        right = F.pad(cross, (0, 1))
        right[-1, -1] = 1
        solved = solve(factor, right)
        return cls(factor, cross[:, :0], 1.0, penalty, solved[:, :-1], solved[:, -1])

    @classmethod
    def of_all(cls, sums: Sums, penalty: float, scales: Tensor | float) -> "Inverse":
        return cls.of(sums.gram(0).add_(sums.gram(1)), sums.cross.sum(dim=0), penalty, scales)

    def faded(self, factor: float) -> "Inverse":
        """The penalty fades with the sums, so the weights stay as they are."""
        fading, penalty, last = factor * self.fading, factor * self.penalty, self.last_column
        return replace(self, fading=fading, penalty=penalty, last_column=last / factor)

    def plus(self, rows: Rows, cross: Tensor) -> "Inverse":
        """By the Woodbury identity. ``cross`` has the rows already, and no weight is negative."""
        columns, old = rows.features.T, self.corrections
        solved = (solve(self.factor, columns) - old @ (old.T @ columns)) / self.fading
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
        factors, totals = rarities(sizes).clamp(max=_MOST_WEIGHT), cross[-1] / CONSTANT
        gains = torch.where(totals > 1e-100, (factors - 1) / totals, 0)
        solved, weighted = self.times_cross, (cross * gains).T
        has_few_classes = len(sizes) <= len(cross)  # the smaller of two equal systems is solved
        system = weighted @ solved if has_few_classes else solved @ weighted
        system.diagonal().add_(1)
        weights: Tensor = torch.linalg.solve(system, solved, left=not has_few_classes)
        return weights * factors


def rarities(sizes: Tensor) -> Tensor:
    """How many times as large as each class a typical row's class is."""
    logs = sizes.clamp(min=1).log()
    return ((sizes * logs).sum() / sizes.sum().clamp(min=1) - logs).exp()


def target_means(sums: Sums) -> Tensor:
    return sums.cross[:, -1].sum(dim=0) / sums.totals()[:, -1].sum()
