"""The head's large products. Our kernel computes them on processors where it outruns torch's."""

import torch
from torch import Tensor

from camels_ext._native import library

_BLOCK = 384


def has_kernel(like: Tensor) -> bool:
    if not like.is_cpu or like.dtype != torch.float64 or library.PROBLEMS["cpu"]:
        return False
    return bool(torch.ops.camels_ext.select_cpu_products("") == "own")


def add_product(out: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Adds ``left @ right`` in place."""
    if not has_kernel(left):
        return out.addmm_(left, right)
    torch.ops.camels_ext.add_products(out, left.T, right, None, False)
    return out


def product(left: Tensor, right: Tensor) -> Tensor:
    return add_product(left.new_zeros(len(left), right.shape[1]), left, right)


def mirrored(upper: Tensor) -> Tensor:
    """The symmetric matrix with that upper triangle. Blocks make transposing fast."""
    whole = upper.new_empty(upper.shape)
    for start in range(0, len(upper), _BLOCK):
        block, rest = slice(start, start + _BLOCK), slice(start + _BLOCK, None)
        corner, band = upper[block, block], upper[block, rest]
        whole[block, block] = corner.triu() + corner.triu(1).T
        whole[block, rest], whole[rest, block] = band, band.T
    return whole


def add_gram(upper: Tensor, rows: Tensor, weights: Tensor) -> None:
    """Adds rowsᵀ diag(weights) rows to the upper triangle, and leaves the rest as it is."""
    if has_kernel(rows):
        torch.ops.camels_ext.add_products(upper, rows, rows, weights.contiguous(), True)
        return
    for start in range(0, len(upper), _BLOCK):
        block, rest = slice(start, start + _BLOCK), slice(start + _BLOCK, None)
        left = rows[:, block].T * weights
        upper[block, block] += (left @ rows[:, block]).triu_()
        upper[block, rest].addmm_(left, rows[:, rest])


def cholesky(matrix: Tensor, added: Tensor | float) -> Tensor | None:
    """U, for which UᵀU is the matrix with ``added`` on its diagonal. None if there is none."""
    upper = matrix.clone()
    upper.diagonal().add_(added)
    if not has_kernel(matrix):
        lower, failure = torch.linalg.cholesky_ex(upper)
        return None if failure else lower.T
    for start in range(0, len(upper), _BLOCK):
        block, rest = slice(start, start + _BLOCK), slice(start + _BLOCK, None)
        corner, failure = torch.linalg.cholesky_ex(upper[block, block].T)
        if failure:
            return None
        band = torch.linalg.solve_triangular(
            corner.T, upper[block, rest].T, upper=True, left=False
        ).T
        upper[block, block], upper[block, rest], upper[rest, block] = corner.T, band, 0
        add_gram(upper[rest, rest], band, band.new_full((len(band),), -1))
    return upper
