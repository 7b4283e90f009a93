"""The change in each sample's Gram matrix, C = ẐẐᵀ − R̂R̂ᵀ, in tiles, on torch's matrix product.

With M = (Ẑ + R̂) / 2 and E = Ẑ − R̂, C = MEᵀ + EMᵀ. That is one product and its transpose, and its
rounding error shrinks with E. Unequal widths have no E, and take the two Gram matrices. The
gradient of ‖C‖² for the unit rows is 4CẐ, and CẐ is called the directions.

Tiles keep the memory linear in the tokens. C is symmetric, so those under its diagonal are never
formed. The kernels do all but the products.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from camels_ext._native import ops

# Factors and tiles carry this gain, which keeps small changes clear of float16's subnormal range.
# Directions and squares are products of two of them, and so carry its square.
GAIN = 2.0**13

# The most tokens along a tile's side, and about the most values of scratch. A GPU wants few
# launches, and a CPU wants its scratch in the cache.
CPU_BAND, CPU_SCRATCH = 1024, 2**22
GPU_BAND, GPU_SCRATCH = 4096, 2**28
_ALIGNMENT = 64  # products of other sizes are about a tenth slower


def on_gpu(z: Tensor) -> bool:
    return not z.is_cpu


class Band(NamedTuple):
    """The factors of some tokens."""

    tokens: slice
    unit: Tensor  # Ẑ
    left: Tensor  # M, or R̂ if the widths differ
    right: Tensor  # E, or R̂ if the widths differ


class Tile(NamedTuple):
    samples: slice
    rows: Band
    cols: Band
    change: Tensor
    squares: Tensor  # for each sample, parts that add up to the squares of `change`

    @property
    def is_on_diagonal(self) -> bool:
        return self.rows is self.cols


def _slices(count: int, most: int, multiple: int = 1) -> list[slice]:
    """The fewest even parts of at most ``most`` items, each rounded up to a ``multiple``."""
    if count == 0:
        return []
    size = multiple * math.ceil(count / math.ceil(count / most) / multiple)
    return [slice(start, start + size) for start in range(0, count, size)]


def _plan(z: Tensor, z_ref: Tensor, dtype: torch.dtype) -> tuple[list[slice], list[slice]]:
    """The samples that are worked together, and the bands of their tokens."""
    samples, tokens, width = z.shape
    values = 3 * width if z.shape == z_ref.shape else width + z_ref.shape[2]  # for each token
    band, scratch = (GPU_BAND, GPU_SCRATCH) if on_gpu(z) else (CPU_BAND, CPU_SCRATCH)
    band = min(band, max(256, 2 * scratch // max(values, 1)))
    if z.shape != z_ref.shape and not on_gpu(z):
        # Symmetry saves a third of the Gram matrices in three bands, and a quarter in two.
        band = min(band, max(128, math.ceil(tokens / (2 if dtype == torch.bfloat16 else 3))))
    side = max(1, min(band, tokens))
    together = max(1, scratch // (side * (side + values)))
    return _slices(samples, together), _slices(tokens, band, multiple=min(band, _ALIGNMENT))


def _band(z: Tensor, z_ref: Tensor, mask: Tensor | None, tokens: slice, dtype: torch.dtype) -> Band:
    z, z_ref, mask = z[:, tokens], z_ref[:, tokens], None if mask is None else mask[:, tokens]
    if z.shape == z_ref.shape:
        return Band(tokens, *ops.unit_factors(z, z_ref, mask, GAIN, dtype).unbind())
    now, then = (ops.unit_factors(x, None, mask, GAIN, dtype)[0] for x in (z, z_ref))
    return Band(tokens, now, then, then)


def _multiply(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    if left.dtype == torch.float16:  # which only a GPU is given
        return torch.bmm(left, right, out_dtype=torch.float32, out=out)
    return torch.bmm(left, right, out=out)


def _tile(samples: slice, rows: Band, cols: Band, per_pair: bool) -> Tile:
    """It is one product, plus or minus the transpose of another."""
    second = _multiply(cols.left, rows.right.mT)
    if rows.left.shape != rows.unit.shape:
        first, sign = _multiply(rows.unit, cols.unit.mT), -1
    elif rows is cols:
        first, sign = second, 1
    else:
        first, sign = _multiply(rows.left, cols.right.mT), 1
    zero_diagonal, dtype = per_pair and rows is cols, rows.unit.dtype
    change, squares = ops.gram_change(first, second, 1 / GAIN, sign / GAIN, zero_diagonal, dtype)
    return Tile(samples, rows, cols, change, squares)


def upper_tiles(
    z: Tensor, z_ref: Tensor, mask: Tensor | None, per_pair: bool, dtype: torch.dtype
) -> Iterator[Tile]:
    """Those on and above the diagonal, row by row. Factors are formed again, and never kept."""
    groups, parts = _plan(z, z_ref, dtype)
    for samples in groups:
        inputs = z[samples], z_ref[samples], None if mask is None else mask[samples]
        for index, tokens in enumerate(parts):
            rows = _band(*inputs, tokens, dtype)
            yield _tile(samples, rows, rows, per_pair)
            for later in parts[index + 1 :]:
                yield _tile(samples, rows, _band(*inputs, later, dtype), per_pair)


def _add_product(total: Tensor, left: Tensor, right: Tensor, is_first: bool) -> None:
    if left.dtype == total.dtype:
        total.baddbmm_(left, right, beta=0 if is_first else 1)
    elif is_first and left.dtype == torch.float16:
        _multiply(left, right, out=total)
    elif is_first:
        total.copy_(_multiply(left, right))
    else:
        total.add_(_multiply(left, right))


def add_directions(directions: Tensor, tile: Tile) -> None:
    """Adds a tile's part, and that of its mirror image. The first row of tiles starts each sum."""
    own, in_first_row = directions[tile.samples], tile.rows.tokens.start == 0
    is_corner = in_first_row and tile.is_on_diagonal
    _add_product(own[:, tile.rows.tokens], tile.change, tile.cols.unit, is_first=is_corner)
    if not tile.is_on_diagonal:
        _add_product(own[:, tile.cols.tokens], tile.change.mT, tile.rows.unit, in_first_row)
