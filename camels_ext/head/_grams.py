"""A Gram matrix G, and what solves (G + penalty) x = right for it.

While its rows are still at hand and far fewer than the features, their own small Gram matrix gives
the same solution in a fraction of the time.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from camels_ext.head._products import cholesky, product


@dataclass(frozen=True)
class DenseFactor:
    upper: Tensor  # U, with UᵀU = G + penalty

    @property
    def nbytes(self) -> int:
        return self.upper.nbytes

    def solve(self, right: Tensor) -> Tensor:
        halfway = torch.linalg.solve_triangular(self.upper.T, right, upper=False)
        found: Tensor = torch.linalg.solve_triangular(self.upper, halfway, upper=True)
        return found


@dataclass(frozen=True)
class ThinFactor:
    """By the Woodbury identity, with the penalties as Λ."""

    rows: Tensor  # F
    penalties: Tensor  # a column
    inner: DenseFactor  # of I + F Λ⁻¹ Fᵀ

    def solve(self, right: Tensor) -> Tensor:
        shares = self.inner.solve(product(self.rows, right / self.penalties))
        return (right - product(self.rows.T, shares)) / self.penalties


@dataclass(frozen=True)
class DenseGram:
    matrix: Tensor

    def diagonal(self) -> Tensor:
        return self.matrix.diagonal()

    def times(self, right: Tensor) -> Tensor:
        return product(self.matrix, right)

    def plus(self, other: "Gram") -> Self:
        """It overwrites this one, to save memory."""
        assert isinstance(other, DenseGram)
        self.matrix.add_(other.matrix)
        return self

    def factor(self, penalty: Tensor | float) -> DenseFactor | None:
        """None if the penalty is below the sums' rounding errors."""
        upper = cholesky(self.matrix, penalty)
        return None if upper is None else DenseFactor(upper)


@dataclass(frozen=True)
class ThinGram:
    rows: Tensor  # F, with G = FᵀF

    def diagonal(self) -> Tensor:
        return self.rows.square().sum(dim=0)

    def times(self, right: Tensor) -> Tensor:
        return product(self.rows.T, product(self.rows, right))

    def plus(self, other: "Gram") -> "ThinGram":
        assert isinstance(other, ThinGram)
        return ThinGram(torch.cat([self.rows, other.rows]))

    @cached_property
    def _among_rows(self) -> Tensor:
        return product(self.rows, self.rows.T)

    def factor(self, penalty: Tensor | float) -> ThinFactor | None:
        penalties = self.rows.new_ones(self.rows.shape[1]) * penalty
        if not (penalties > 0).all():
            return None
        if isinstance(penalty, Tensor):
            inner = product(self.rows / penalty, self.rows.T)
        else:
            inner = self._among_rows / penalty
        if (upper := cholesky(inner, 1.0)) is None:
            return None
        return ThinFactor(self.rows, penalties[:, None], DenseFactor(upper))


Gram = DenseGram | ThinGram
Factor = DenseFactor | ThinFactor
