"""The losses in plain PyTorch: their readable definition, and the fallback for the kernels.

Call them through :mod:`camels_ext.losses` with ``backend="reference"``, which checks the inputs.
The manifold term here holds an m x m matrix, so its memory is quadratic in the rows or tokens.
"""

import contextlib

import torch
from torch import Tensor

__all__: list[str] = []


def compute_dtype(*inputs: Tensor | None) -> torch.dtype:
    double = any(z is not None and z.dtype == torch.float64 for z in inputs)
    return torch.float64 if double else torch.float32


def rank_tolerance(stored: torch.dtype, compute: torch.dtype) -> float:
    """The length under which the residual of a unit row adds no direction."""
    return 1e-10 if stored == compute == torch.float64 else 1e-5


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if device.type == "meta":
        return contextlib.nullcontext()
    return torch.autocast(device.type, enabled=False)


def _widened(z: Tensor) -> Tensor:
    # Neither autocast nor TF32 can lower float64, in forward or in backward. Apple's GPUs lack it.
    return z.to(torch.float32 if z.is_mps else torch.float64)


def unit_rows(z: Tensor) -> Tensor:
    """Each row over its length. A row of zeros stays zero, and gets a zero gradient."""
    z = _widened(z)
    if z.shape[-1] == 0:
        return z
    # Dividing by the largest entry first keeps the squares in range, and changes no derivative.
    largest = z.detach().abs().amax(dim=-1, keepdim=True)
    is_zero = largest == 0
    z = torch.where(is_zero, 1, z / torch.where(is_zero, 1, largest))
    return torch.where(is_zero, 0, z / z.square().sum(dim=-1, keepdim=True).sqrt())


def zero_term(z: Tensor, dtype: torch.dtype) -> Tensor:
    """A zero that ``backward()`` can pass through, whatever ``z`` holds."""
    return z[:0].sum(dtype=dtype)


def _pairs(z: Tensor, task_ids: Tensor | None, per_pair: bool) -> Tensor:
    """M: which pairs of rows count. With ``per_pair``, a row is no pair with itself."""
    rows = z.shape[-2]
    tasks = z.new_zeros(rows, dtype=torch.int64) if task_ids is None else task_ids.long()
    pairs = tasks[:, None] == tasks
    return pairs & ~torch.eye(rows, dtype=torch.bool, device=z.device) if per_pair else pairs


def _gram_change(z: Tensor, z_ref: Tensor) -> Tensor:
    with without_autocast(z.device):
        now, then = unit_rows(z), unit_rows(z_ref.detach())
        return now @ now.mT - then @ then.mT


def manifold_term(
    z: Tensor, z_ref: Tensor, task_ids: Tensor | None, per_pair: bool, dtype: torch.dtype
) -> Tensor:
    """‖M ∘ (ẐẐᵀ − R̂R̂ᵀ)‖², over m² or over the number of same-task pairs."""
    if z.numel() == z_ref.numel() == 0:
        return zero_term(z, dtype)
    pairs = _pairs(z, task_ids, per_pair)
    total = (pairs * _gram_change(z, z_ref)).square().sum()
    return (total / (pairs.sum().clamp(min=1) if per_pair else z.shape[0] ** 2)).to(dtype)


def anchor_term(z: Tensor, z_ref: Tensor, dtype: torch.dtype) -> Tensor:
    """‖Ẑ − R̂‖² over the number of rows."""
    if z.numel() == 0:
        return zero_term(z, dtype)
    loss = (unit_rows(z) - unit_rows(z_ref.detach())).square().sum() / z.shape[0]
    return (loss * torch.where(loss.isfinite(), 1, torch.nan)).to(dtype)


def zero_masked(z: Tensor, mask: Tensor | None) -> Tensor:
    """Masked tokens become zeros and get a zero gradient, whatever they hold."""
    return z if mask is None else z.masked_fill(~mask[..., None], 0)


def gram_row_sums(
    z: Tensor, z_ref: Tensor, mask: Tensor | None, task_ids: Tensor | None, per_pair: bool
) -> Tensor:
    """The squares in each row of M ∘ (ẐẐᵀ − R̂R̂ᵀ), for rows or for each sample's tokens."""
    change = _gram_change(zero_masked(z, mask), zero_masked(z_ref, mask))
    if task_ids is not None:  # a NaN stays within its task
        change = change.masked_fill(~_pairs(z, task_ids, per_pair=False), 0)
    if per_pair:  # a product, so that a NaN on the diagonal stays
        change = change * _pairs(z, None, per_pair)
    return change.square().sum(dim=-1).to(compute_dtype(z))


def anchor_distances(
    z: Tensor, z_ref: Tensor, mask: Tensor | None, center: Tensor | None, scale: Tensor | None
) -> Tensor:
    """For each token, ‖ẑ − r̂‖² after both are standardised. It is 0 for a masked one."""

    def unit(x: Tensor) -> Tensor:
        x = _widened(x)
        if center is not None:
            x = x - center.to(x.dtype)
        if scale is not None:
            x = x * scale.to(x.dtype).reciprocal()
        return unit_rows(zero_masked(x, mask))

    distances = (unit(zero_masked(z, mask)) - unit(z_ref.detach())).square().sum(dim=-1)
    return distances.to(compute_dtype(z))


def projection_term(z: Tensor, basis: Tensor, dtype: torch.dtype) -> Tensor:
    """‖ẐQ‖² over the number of rows."""
    if z.numel() == 0 or basis.numel() == 0:
        return zero_term(z, dtype)
    unit = unit_rows(z)
    basis = basis.detach().to(unit.dtype, copy=True)  # autograd can't save an inference-mode tensor
    with without_autocast(z.device):
        loss = (unit @ basis).square().sum() / z.shape[0]
    return (loss * torch.where(loss.isfinite(), 1, torch.nan)).to(dtype)


# An operator, so that torch.compile does not trace a loop whose length depends on the data.
@torch.library.custom_op("camels_ext_reference::span_basis", mutates_args=())
def span_basis(z_ref: Tensor, dtype: torch.dtype) -> Tensor:
    """min(m, D) orthonormal rows that span those of ``z_ref``; rows past the rank are zero.

    Gram-Schmidt with pivoting: take the row with the longest residual, until that is negligible.
    """
    directions = z_ref.new_zeros(min(z_ref.shape), z_ref.shape[1], dtype=dtype)
    if z_ref.numel() == 0:
        return directions
    if not z_ref.isfinite().all():
        return directions.fill_(torch.nan)
    tolerance = rank_tolerance(z_ref.dtype, dtype)
    residuals = unit_rows(z_ref.cpu() if z_ref.is_mps else z_ref)

    # No residual is shorter than the least singular value, so past this test plain QR is right.
    if torch.linalg.svdvals(residuals)[-1] > tolerance * len(residuals) ** 0.5:
        if len(residuals) >= z_ref.shape[1]:
            return directions.fill_diagonal_(1)
        return directions.copy_(torch.linalg.qr(residuals.T).Q.T.to(dtype))

    found = residuals[:0]
    lengths = residuals.norm(dim=1).round()  # exactly 1, so that the first row is the first pivot
    for _ in range(len(directions)):
        length, pivot = lengths.max(dim=0)
        if length < tolerance:
            break
        direction = residuals[pivot] - found.T @ (found @ residuals[pivot])
        direction = direction / direction.norm()
        residuals = residuals - torch.outer(residuals @ direction, direction)
        lengths = residuals.norm(dim=1)
        found = torch.cat([found, direction[None]])
    directions[: len(found)] = found.to(dtype)
    return directions


@span_basis.register_fake
def _(z_ref: Tensor, dtype: torch.dtype) -> Tensor:
    return z_ref.new_empty(torch.sym_min(*z_ref.shape), z_ref.shape[1], dtype=dtype)


def camels_terms(
    z_current: Tensor | None,
    z_replay: Tensor | None,
    z_ref: Tensor,
    task_ids: Tensor | None,
    lambda_man: float,
    lambda_orth: float,
    lambda_anchor: float,
    per_pair: bool,
) -> tuple[Tensor, Tensor]:
    """The weighted loss, and the three unweighted terms. An absent input has no term."""
    dtype = compute_dtype(z_current, z_replay)
    manifold = orthogonality = anchor = z_ref.new_zeros((), dtype=dtype)
    if z_replay is not None and lambda_man != 0:
        manifold = manifold_term(z_replay, z_ref, task_ids, per_pair, dtype)
    elif z_replay is not None:
        manifold = zero_term(z_replay, dtype)
    if z_current is not None and lambda_orth != 0:
        orthogonality = projection_term(z_current, span_basis(z_ref.detach(), dtype).T, dtype)
    elif z_current is not None:
        orthogonality = zero_term(z_current, dtype)
    loss = lambda_man * manifold + lambda_orth * orthogonality
    if z_replay is not None and lambda_anchor != 0:
        anchor = anchor_term(z_replay, z_ref, dtype)
        loss = loss + lambda_anchor * anchor
    return loss, torch.stack([manifold, orthogonality, anchor]).detach()
