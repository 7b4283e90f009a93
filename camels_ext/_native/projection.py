"""The projection term around torch's two products, for large inputs on a GPU."""

import torch
from torch import Tensor

from camels_ext._native import library, ops
from camels_ext.reference import compute_dtype, without_autocast


def _by_torch(z: Tensor, basis: Tensor, want_grad: bool) -> tuple[Tensor, Tensor]:
    """The loss and its gradient, as from `ops.projection_loss`."""
    dtype, rows = compute_dtype(z), z.shape[0]
    z, basis = z.to(dtype), basis.to(dtype)
    with without_autocast(z.device):
        coordinates = ops.unit_factors(z[None], None, None, 1.0, dtype)[0] @ basis
        total = coordinates.square().sum()
        weight = torch.where(total.isfinite(), torch.full_like(total, 1 / rows), torch.nan)
        if not want_grad:
            return weight * total, z.new_empty(0, z.shape[1])
        directions, weights = coordinates @ basis.T, (2 * weight).expand(1, rows)
    return weight * total, ops.unit_gradient(z[None], None, directions, weights)[0]


if library.PROBLEMS["cpu"] is None:
    by_torch = ops.define("projection_by_torch", _by_torch, ops.FAKES["projection_loss"])
