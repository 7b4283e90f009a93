"""From the sums to the weights: the fit, and its update for a few rows."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_ext.head._features import CONSTANT
from camels_ext.head._grams import DenseGram, Factor, Gram
from camels_ext.head._sums import Rows, Sums


@dataclass(frozen=True)
class Inverse:
    """P = (G + penalty)⁻¹, held as ((LLᵀ)⁻¹ - UUᵀ) / fading. A further row adds a column to U."""

    factor: Factor  # L
    corrections: Tensor  # U
    fading: float
    penalty: float
    times_cross: Tensor
    last_column: Tensor

    @classmethod
    def of(cls, gram: Gram, cross: Tensor, penalty: float, scales: Tensor | float) -> "Inverse":
        """``scales`` multiplies each feature's penalty. The penalty is raised if it must be."""
        while (factor := gram.factor(penalty * scales)) is None:
            if not 0 < penalty < math.inf:
                raise FloatingPointError("the head's sums are not finite, or their weights are 0")
            penalty *= 4
        right = F.pad(cross, (0, 1))
        right[-1, -1] = 1
        solved = factor.solve(right)
        return cls(factor, cross[:, :0], 1.0, penalty, solved[:, :-1], solved[:, -1])

    @classmethod
    def of_all(cls, sums: Sums, penalty: float, scales: Tensor | float) -> "Inverse":
        gram = DenseGram(sums.gram(0).add_(sums.gram(1)))
        return cls.of(gram, sums.cross.sum(dim=0), penalty, scales)

    def faded(self, factor: float) -> "Inverse":
        """The penalty fades with the sums, so the weights stay as they are."""
        fading, penalty, last = factor * self.fading, factor * self.penalty, self.last_column
        return replace(self, fading=fading, penalty=penalty, last_column=last / factor)

    def plus(self, rows: Rows, cross: Tensor) -> "Inverse":
        """By the Woodbury identity. ``cross`` has the rows already, and no weight is negative."""
        columns, old = rows.features.T, self.corrections
        solved = (self.factor.solve(columns) - old @ (old.T @ columns)) / self.fading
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

    def for_ones(self) -> Tensor:
        """The weights for a target of 1 in every row."""
        found = -self.penalty * self.last_column
        found[-1] += 1
        return found / CONSTANT

    def for_numbers(self, means: Tensor) -> Tensor:
        """The weights for the targets less their means, toward which the penalty then draws."""
        return self.times_cross - self.for_ones().outer(means)


def target_means(sums: Sums) -> Tensor:
    return sums.cross[:, -1].sum(dim=0) / sums.totals()[:, -1].sum()
