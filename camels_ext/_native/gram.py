"""The manifold term's sums for each sample or row: the choice of their method and their type.

`tiles` explains C and the directions, and its gain is on the directions of every method.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_ext._native import library, ops, tiles
from camels_ext._native.tiles import GAIN, Tile
from camels_ext.reference import compute_dtype, without_autocast

# A CPU returns its bfloat16 products in bfloat16. They serve where they move the gradient of a few
# tokens by less than this share. That is 0.4% for well-spread tokens, and far more near a rotation
# of the references or in a narrow cone.
_MOST_BFLOAT16_ERROR = 0.009
CPU_HAS_BFLOAT16 = torch.backends.mkldnn.is_available() and library.CPU_HAS_BFLOAT16


def is_tall(z: Tensor, z_ref: Tensor, ratio: int = 4) -> bool:
    """Whether the D x D moments of the kernels on rows are cheaper than all pairs."""
    return z.shape[-2] > 1024 and z.shape[-2] >= ratio * max(z.shape[-1], z_ref.shape[-1])


def same_width(z: Tensor, z_ref: Tensor) -> tuple[Tensor, Tensor]:
    """The kernels on rows take one width, and columns of zeros change no cosine."""
    missing = z_ref.shape[-1] - z.shape[-1]
    if missing > 0:
        return F.pad(z, (0, missing)), z_ref
    if missing < 0:
        return z, F.pad(z_ref, (0, -missing))
    return z, z_ref


def may_use_16_bits(z: Tensor) -> bool:
    """Whether the device has fast products for z's type, and enough work to gain by them."""
    if tiles.on_gpu(z):
        is_fast = z.dtype in (torch.float16, torch.bfloat16)
    else:
        is_fast = z.dtype == torch.bfloat16 and CPU_HAS_BFLOAT16
    samples, tokens, width = z.shape
    return bool(is_fast and tokens >= 128 and samples * tokens * tokens * width >= 2**26)


def _factor_type(z: Tensor, z_ref: Tensor, mask: Tensor | None, in_16_bits: bool) -> torch.dtype:
    if not in_16_bits or is_tall(z, z_ref, ratio=32):
        return compute_dtype(z)
    if tiles.on_gpu(z):
        # Unit rows fit float16, which has three bits more than bfloat16. With this flag set,
        # torch refuses to sum its products in float32.
        return (
            torch.float32 if torch.backends.cuda.matmul.allow_fp16_accumulation else torch.float16
        )
    error = ops.bfloat16_errors(z, z_ref, mask).max().item()
    return torch.bfloat16 if error <= _MOST_BFLOAT16_ERROR else torch.float32


def _directions_type(z: Tensor, in_16_bits: bool) -> torch.dtype:
    """A CPU's bfloat16 products stay as they come, unless many of them must be added up."""
    is_narrow = in_16_bits and not tiles.on_gpu(z) and z.shape[1] <= tiles.CPU_BAND
    return torch.bfloat16 if is_narrow else compute_dtype(z)


def _narrowed(directions: Tensor, z: Tensor, mask: Tensor | None) -> Tensor:
    """Drops the part along each row first: it has no gradient, and its rounding error would."""
    unit = ops.unit_factors(z, None, mask, 1.0, directions.dtype)[0]
    radial = torch.linalg.vecdot(directions, unit)[..., None]
    return directions.addcmul_(radial, unit, value=-1).bfloat16()


def _outputs(z: Tensor, dtype: torch.dtype, want_directions: bool) -> tuple[Tensor, Tensor]:
    """Sums that start at zero, and room for the directions."""
    directions = z.new_empty(z.shape[0] if want_directions else 0, *z.shape[1:], dtype=dtype)
    return z.new_zeros(z.shape[0], 1, dtype=compute_dtype(z)), directions


def _sums_by_moments(
    z: Tensor, z_ref: Tensor, mask: Tensor | None, per_pair: bool, want_directions: bool
) -> tuple[Tensor, Tensor]:
    """Each sample's unit rows are one task for the kernels on rows."""
    (samples, tokens, width), dtype = z.shape, compute_dtype(z)
    sums, directions = _outputs(z, dtype, want_directions)
    pairs = tokens * (tokens - 1 if per_pair else tokens)
    for i in range(samples):
        own_mask = None if mask is None else mask[i, None]
        units = (ops.unit_factors(x[i, None], None, own_mask, 1.0, dtype)[0, 0] for x in (z, z_ref))
        now, then = same_width(*units)
        _, terms, _, gradient = ops.camels_loss(
            None, now, then, None, GAIN**2 / 4 * pairs, 0.0, 0.0, per_pair, False, want_directions
        )
        sums[i] = pairs * terms[0]
        if want_directions:
            directions[i] = gradient[:, :width]
    return sums, directions


def _sample_sums(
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
        if is_exact and is_tall(z, z_ref):
            sums, directions = _sums_by_moments(z, z_ref, mask, per_pair, want_directions)
        elif (
            is_exact
            and z.shape == z_ref.shape
            and z.shape[1] <= tiles.CPU_BAND
            and not tiles.on_gpu(z)
        ):
            # These kernels do it all while a sample is in the cache, and hand over large products.
            sums, directions = ops.fused_gram_sums(
                z, z_ref, mask, per_pair, GAIN**2, want_directions
            )
        else:
            sums, directions = _outputs(z, dtype if is_exact else kept, want_directions)
            for tile in tiles.upper_tiles(z, z_ref, mask, per_pair, dtype):
                copies = 1 if tile.is_on_diagonal else 2
                sums[tile.samples].add_(tile.squares.sum(1, keepdim=True), alpha=copies / GAIN**2)
                if want_directions:
                    tiles.add_directions(directions, tile)
                del tile  # so that the next one's factors can take the place of these
        if want_directions and directions.dtype != kept:
            directions = _narrowed(directions, z, mask)
    return sums, directions.to(kept)


def _tiles_within_tasks(z: Tensor, z_ref: Tensor, task_ids: Tensor | None) -> Iterator[Tile]:
    for tile in tiles.upper_tiles(z[None], z_ref[None], None, False, compute_dtype(z)):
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
            if not tile.is_on_diagonal:
                sums[tile.cols.tokens].add_(squares.sum(0), alpha=1 / GAIN**2)
    return sums


def _row_gradient(z: Tensor, z_ref: Tensor, task_ids: Tensor | None, weights: Tensor) -> Tensor:
    """Of the weighted row sums. An entry of C counts for its row and for its column."""
    directions = z.new_empty(1, *z.shape, dtype=compute_dtype(z))
    with without_autocast(z.device):
        for tile in _tiles_within_tasks(z, z_ref, task_ids):
            tile.change.mul_(weights[tile.rows.tokens, None] + weights[tile.cols.tokens])
            tiles.add_directions(directions, tile)
    factors = weights.new_full((1, len(z)), 2 / GAIN**2)
    gradient: Tensor = ops.unit_gradient(z[None], None, directions, factors)
    return gradient[0]


def _fake_sample_sums(
    z: Tensor,
    z_ref: Tensor,
    mask: Tensor | None,
    per_pair: bool,
    in_16_bits: bool,
    want_directions: bool,
) -> tuple[Tensor, Tensor]:
    return _outputs(z, _directions_type(z, in_16_bits), want_directions)


def _fake_row_sums(z: Tensor, z_ref: Tensor, task_ids: Tensor | None) -> Tensor:
    return z.new_empty(z.shape[0], dtype=compute_dtype(z))


def _fake_row_gradient(
    z: Tensor, z_ref: Tensor, task_ids: Tensor | None, weights: Tensor
) -> Tensor:
    return z.new_empty(z.shape)


# Operators, so that torch.compile neither unrolls their loops nor meets a branch on values.
if library.PROBLEMS["cpu"] is None:
    sample_sums = ops.define("gram_sample_sums", _sample_sums, _fake_sample_sums)
    row_sums = ops.define("gram_row_sums", _row_sums, _fake_row_sums)
    row_gradient = ops.define("gram_row_gradient", _row_gradient, _fake_row_gradient)
