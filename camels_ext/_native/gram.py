"""The change in each sample's Gram matrix, C = ẐẐᵀ − R̂R̂ᵀ, on torch's own matrix product.

With M = (Ẑ + R̂) / 2 and E = Ẑ − R̂, C = MEᵀ + EMᵀ. That is one product and its transpose, and its
rounding error shrinks with E. Unequal widths have no E, and take the two Gram matrices. The
gradient of ‖C‖² for the unit rows is 4CẐ, and CẐ is called the directions here.

C is worked in square tiles, so that memory stays linear in the tokens. It is symmetric, so the
tiles under its diagonal are never formed. The kernels do all but the products.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from camels_ext._native import library, ops
from camels_ext.reference import compute_dtype, without_autocast

# Factors and tiles carry this gain, which keeps small changes clear of float16's subnormal range.
# Directions are the product of one of each, and so carry its square.
GAIN = 2.0**13

# The most tokens along a tile's side, and about the most values of scratch. A GPU wants few
# launches, and a CPU wants its scratch in the cache.
_CPU_BAND, _CPU_SCRATCH = 1024, 2**22
_GPU_BAND, _GPU_SCRATCH = 4096, 2**28

# A CPU returns its bfloat16 products in bfloat16. They serve where they move the gradient of a few
# tokens by less than this share. That is 0.4% for well-spread tokens, and far more near a rotation
# of the references or in a narrow cone.
_MOST_BFLOAT16_ERROR = 0.0075
CPU_HAS_BFLOAT16 = torch.backends.mkldnn.is_available() and any(
    map(torch.cpu.get_capabilities().get, ("amx_bf16", "avx512_bf16"))
)


def on_gpu(z: Tensor) -> bool:
    return not z.is_cpu


class _Band(NamedTuple):
    """The factors of some tokens: Ẑ, and then M and E, or R̂ alone if the widths differ."""

    tokens: slice
    unit: Tensor
    others: tuple[Tensor, ...]


class _Tile(NamedTuple):
    samples: slice
    rows: _Band
    cols: _Band  # the very same band on the diagonal
    change: Tensor
    squares: Tensor  # for each sample, parts that add up to the squares of `change`


def _slices(count: int, most: int) -> list[slice]:
    """Even parts of at most ``most`` items."""
    parts = math.ceil(count / most)
    return [slice(count * i // parts, count * (i + 1) // parts) for i in range(parts)]


def _plan(z: Tensor, z_ref: Tensor, dtype: torch.dtype) -> tuple[list[slice], list[slice]]:
    """The samples that are worked together, and the bands of their tokens."""
    samples, tokens, width = z.shape
    values = 3 * width if z.shape == z_ref.shape else width + z_ref.shape[2]  # for each token
    band, scratch = (_GPU_BAND, _GPU_SCRATCH) if on_gpu(z) else (_CPU_BAND, _CPU_SCRATCH)
    band = min(band, max(256, scratch // max(values, 1)))
    if z.shape != z_ref.shape and not on_gpu(z):
        # Symmetry saves a third of the Gram matrices in three bands, and a quarter in two.
        band = min(band, max(128, math.ceil(tokens / (2 if dtype == torch.bfloat16 else 3))))
    side = max(1, min(band, tokens))
    return _slices(samples, max(1, scratch // (side * (side + values)))), _slices(tokens, band)


def _band(
    z: Tensor, z_ref: Tensor, mask: Tensor | None, tokens: slice, dtype: torch.dtype
) -> _Band:
    z, z_ref, mask = z[:, tokens], z_ref[:, tokens], None if mask is None else mask[:, tokens]
    if z.shape == z_ref.shape:
        unit, *others = ops.unit_factors(z, z_ref, mask, GAIN, dtype).unbind()
    else:
        unit, *others = (ops.unit_factors(x, None, mask, GAIN, dtype)[0] for x in (z, z_ref))
    return _Band(tokens, unit, tuple(others))


def _multiply(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    if left.dtype == torch.float16:  # which only a GPU is given
        return torch.bmm(left, right, out_dtype=torch.float32, out=out)
    return torch.bmm(left, right, out=out)


def _change(rows: _Band, cols: _Band, per_pair: bool) -> tuple[Tensor, Tensor]:
    """One tile of C, as a product plus or minus the transpose of another, and its squares."""
    if len(rows.others) == 2:
        (row_mean, row_difference), (col_mean, col_difference) = rows.others, cols.others
        first, sign = _multiply(row_mean, col_difference.mT), 1
        second = first if rows is cols else _multiply(col_mean, row_difference.mT)
    else:
        first, sign = _multiply(rows.unit, cols.unit.mT), -1
        second = _multiply(cols.others[0], rows.others[0].mT)
    zero_diagonal = per_pair and rows is cols
    change, squares = ops.gram_change(
        first, second, 1 / GAIN, sign / GAIN, zero_diagonal, rows.unit.dtype
    )
    return change, squares


def _tiles(
    z: Tensor, z_ref: Tensor, mask: Tensor | None, per_pair: bool, dtype: torch.dtype
) -> Iterator[_Tile]:
    """Those on and above the diagonal, row by row. Factors are formed again, and never kept."""
    groups, parts = _plan(z, z_ref, dtype)
    for samples in groups:
        inputs = z[samples], z_ref[samples], None if mask is None else mask[samples]
        for index, tokens in enumerate(parts):
            rows = _band(*inputs, tokens, dtype)
            yield _Tile(samples, rows, rows, *_change(rows, rows, per_pair))
            for later in parts[index + 1 :]:
                cols = _band(*inputs, later, dtype)
                yield _Tile(samples, rows, cols, *_change(rows, cols, per_pair))


def _add_product(total: Tensor, left: Tensor, right: Tensor, is_first: bool) -> None:
    if left.dtype == total.dtype:
        total.baddbmm_(left, right, beta=0 if is_first else 1)
    elif is_first and left.dtype == torch.float16:
        _multiply(left, right, out=total)
    elif is_first:
        total.copy_(_multiply(left, right))
    else:
        total.add_(_multiply(left, right))


def _add_directions(directions: Tensor, tile: _Tile) -> None:
    """Adds a tile's part, and that of its mirror image. The first row of tiles starts each sum."""
    own, is_first = directions[tile.samples], tile.rows.tokens.start == 0
    if tile.rows is not tile.cols:
        _add_product(own[:, tile.cols.tokens], tile.change.mT, tile.rows.unit, is_first)
        is_first = False
    _add_product(own[:, tile.rows.tokens], tile.change, tile.cols.unit, is_first)


def _new_directions(z: Tensor, dtype: torch.dtype, wanted: bool = True) -> Tensor:
    return z.new_empty(z.shape[0] if wanted else 0, *z.shape[1:], dtype=dtype)


def may_use_16_bits(z: Tensor) -> bool:
    """Whether the device has fast products for z's type, and enough work to gain by them."""
    samples, tokens, width = z.shape
    if tokens < 128 or samples * tokens * tokens * width < 2**26:
        return False
    if on_gpu(z):
        return z.dtype in (torch.float16, torch.bfloat16)
    return z.dtype == torch.bfloat16 and CPU_HAS_BFLOAT16


def _factor_type(z: Tensor, z_ref: Tensor, mask: Tensor | None, in_16_bits: bool) -> torch.dtype:
    if in_16_bits and on_gpu(z):
        return torch.float16  # unit rows fit its range, and it has three bits more than bfloat16
    if in_16_bits and ops.bfloat16_errors(z, z_ref, mask).max().item() <= _MOST_BFLOAT16_ERROR:
        return torch.bfloat16
    return compute_dtype(z)


def _directions_type(z: Tensor, in_16_bits: bool) -> torch.dtype:
    """A CPU's bfloat16 products stay as they come, unless many of them must be added up."""
    is_narrow = in_16_bits and not on_gpu(z) and z.shape[1] <= _CPU_BAND
    return torch.bfloat16 if is_narrow else compute_dtype(z)


def _narrowed(directions: Tensor, z: Tensor, mask: Tensor | None) -> Tensor:
    """Drops the part along each row first: it has no gradient, and its rounding error would."""
    unit = ops.unit_factors(z, None, mask, 1.0, directions.dtype)[0]
    radial = torch.linalg.vecdot(directions, unit)[..., None]
    return directions.addcmul_(radial, unit, value=-1).bfloat16()


def _gram_sums(
    z: Tensor,
    z_ref: Tensor,
    mask: Tensor | None,
    per_pair: bool,
    in_16_bits: bool,
    want_directions: bool,
) -> tuple[Tensor, Tensor]:
    """Each sample's ‖C‖², of shape (B, 1), and its directions."""
    dtype, kept = _factor_type(z, z_ref, mask, in_16_bits), _directions_type(z, in_16_bits)
    is_exact = dtype == compute_dtype(z)
    with without_autocast(z.device):
        if is_exact and not on_gpu(z) and z.shape == z_ref.shape and z.shape[1] <= _CPU_BAND:
            # These kernels do it all while a sample is in the cache, and hand over large products.
            sums, directions = ops.fused_gram_sums(
                z, z_ref, mask, per_pair, GAIN**2, want_directions
            )
        else:
            sums = z.new_zeros(z.shape[0], 1, dtype=compute_dtype(z))
            directions = _new_directions(z, dtype if is_exact else kept, want_directions)
            for tile in _tiles(z, z_ref, mask, per_pair, dtype):
                copies = 1 if tile.rows is tile.cols else 2
                sums[tile.samples].add_(tile.squares.sum(1, keepdim=True), alpha=copies / GAIN**2)
                if want_directions:
                    _add_directions(directions, tile)
        if want_directions and directions.dtype != kept:
            directions = _narrowed(directions, z, mask)
    return sums, directions.to(kept)


def _tiles_within_tasks(z: Tensor, z_ref: Tensor, task_ids: Tensor | None) -> Iterator[_Tile]:
    for tile in _tiles(z[None], z_ref[None], None, False, compute_dtype(z)):
        if task_ids is not None:
            apart = task_ids[tile.rows.tokens, None] != task_ids[tile.cols.tokens]
            tile.change.masked_fill_(apart, 0)
        yield tile


def _row_sums(z: Tensor, z_ref: Tensor, task_ids: Tensor | None) -> Tensor:
    """For a matrix of rows: the squares in each row of C, over the pairs within a task."""
    sums = z.new_zeros(z.shape[0], dtype=compute_dtype(z))
    with without_autocast(z.device):
        for tile in _tiles_within_tasks(z, z_ref, task_ids):
            squares = tile.change[0].square_()
            sums[tile.rows.tokens].add_(squares.sum(1), alpha=1 / GAIN**2)
            if tile.rows is not tile.cols:
                sums[tile.cols.tokens].add_(squares.sum(0), alpha=1 / GAIN**2)
    return sums


def _row_gradient(z: Tensor, z_ref: Tensor, task_ids: Tensor | None, weights: Tensor) -> Tensor:
    """Of the weighted row sums. An entry of C counts for its row and for its column."""
    directions = _new_directions(z[None], compute_dtype(z))
    with without_autocast(z.device):
        for tile in _tiles_within_tasks(z, z_ref, task_ids):
            tile.change.mul_(weights[tile.rows.tokens, None] + weights[tile.cols.tokens])
            _add_directions(directions, tile)
    factors = weights.new_full((1, len(z)), 2 / GAIN**2)
    gradient: Tensor = ops.unit_gradient(z[None], None, directions, factors)
    return gradient[0]


def _fake_gram_sums(
    z: Tensor,
    z_ref: Tensor,
    mask: Tensor | None,
    per_pair: bool,
    in_16_bits: bool,
    want_directions: bool,
) -> tuple[Tensor, Tensor]:
    directions = _new_directions(z, _directions_type(z, in_16_bits), want_directions)
    return z.new_empty(z.shape[0], 1, dtype=compute_dtype(z)), directions


def _fake_row_sums(z: Tensor, z_ref: Tensor, task_ids: Tensor | None) -> Tensor:
    return z.new_empty(z.shape[0], dtype=compute_dtype(z))


def _fake_row_gradient(
    z: Tensor, z_ref: Tensor, task_ids: Tensor | None, weights: Tensor
) -> Tensor:
    return z.new_empty(z.shape)


# Operators, so that torch.compile neither unrolls the tiles nor meets the trial's branch.
if library.PROBLEMS["cpu"] is None:
    gram_sums = ops.define("gram_sums", _gram_sums, _fake_gram_sums)
    row_sums = ops.define("gram_row_sums", _row_sums, _fake_row_sums)
    row_gradient = ops.define("gram_row_gradient", _row_gradient, _fake_row_gradient)
