"""What a user could write instead, in plain PyTorch.

The peers have it easier than the kernels: they check no arguments, factorise without revealing
rank, and subtract float32 Gram matrices however much they cancel.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

LAMBDA_MAN, LAMBDA_ORTH = 2.0, 1.0
# Up to this many flops, one masked pair matrix beats a Python loop over the tasks.
_MASKED_FLOPS = 2**26


def formula(z_current: Tensor | None, z_replay: Tensor, z_ref: Tensor, task_ids: Tensor) -> Tensor:
    now, then = F.normalize(z_replay), F.normalize(z_ref)
    mask = task_ids[:, None] == task_ids[None, :]
    manifold = ((now @ now.T - then @ then.T) * mask).square().mean()
    if z_current is None:
        return manifold
    basis = _basis_by_qr(z_ref)
    orthogonality: Tensor = (F.normalize(z_current) @ basis).square().sum() / len(z_current)
    return LAMBDA_MAN * manifold + LAMBDA_ORTH * orthogonality


def _basis_by_qr(z_ref: Tensor) -> Tensor:
    basis: Tensor = torch.linalg.qr(z_ref.T).Q
    return basis


def _basis_by_cholesky(z_ref: Tensor) -> Tensor:
    """The Gram matrix squares the condition number, which float32 cannot afford."""
    rows = z_ref.to(torch.float64, copy=True)
    factor = torch.linalg.cholesky_ex(rows @ rows.T).L  # `cholesky` would wait for a GPU's status
    torch.linalg.solve_triangular(factor, rows, upper=False, out=rows)
    return rows.to(z_ref.dtype).T


def _is_small(z: Tensor) -> bool:
    return len(z) * z.numel() * 4 <= _MASKED_FLOPS or (not z.is_cpu and len(z) <= 8192)


def _group(task_ids: Tensor) -> tuple[Tensor, list[int]]:
    ordered, order = task_ids.sort()
    return order, ordered.unique_consecutive(return_counts=True)[1].tolist()


def unit_and_length(z: Tensor) -> tuple[Tensor, Tensor]:
    length = torch.linalg.vector_norm(z, dim=-1, keepdim=True)
    return z / length, length


def _square_sum(matrix: Tensor) -> Tensor:
    flat = matrix.view(-1)
    return flat.dot(flat)


def _block(now: Tensor, then: Tensor) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    """One task's summed squares, and the products whose difference is a quarter of its gradient."""
    if len(now) <= now.shape[1]:
        change = torch.addmm(then @ then.T, now, now.T, beta=-1)
        return _square_sum(change), [(change, now)]
    own, cross = now.T @ now, then.T @ now
    total = _square_sum(own) - 2 * _square_sum(cross) + _square_sum(then.T @ then)
    return total, [(now, own), (then, cross)]


def blocks(z_current: Tensor | None, z_replay: Tensor, z_ref: Tensor, task_ids: Tensor) -> Tensor:
    """Per-task blocks and D x D Gram matrices, in as few calls as possible, under autograd."""
    if _is_small(z_replay):
        now, then = unit_and_length(z_replay)[0], unit_and_length(z_ref)[0]
        change = torch.addmm(then @ then.T, now, now.T, beta=-1)
        total = _square_sum(change * (task_ids[:, None] == task_ids))
    else:
        order, counts = _group(task_ids)
        parts = (
            unit_and_length(z.index_select(0, order))[0].split(counts) for z in (z_replay, z_ref)
        )
        total = torch.stack([_block(*pair)[0] for pair in zip(*parts, strict=True)]).sum()
    if z_current is None:
        return total / len(z_ref) ** 2
    energy = _square_sum(unit_and_length(z_current)[0] @ _basis_by_qr(z_ref))
    return torch.add(
        total * (LAMBDA_MAN / len(z_ref) ** 2), energy, alpha=LAMBDA_ORTH / len(z_current)
    )


def raw_gradient(direction: Tensor, unit: Tensor, factor: Tensor) -> Tensor:
    radial = torch.linalg.vecdot(direction, unit)[..., None]
    return direction.addcmul_(radial, unit, value=-1).mul_(factor)


class _ByHand(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        z_current: Tensor | None,
        z_replay: Tensor,
        z_ref: Tensor,
        task_ids: Tensor,
        find_basis: Callable[[Tensor], Tensor],
    ) -> Tensor:
        weight = (1 if z_current is None else LAMBDA_MAN) / len(z_ref) ** 2
        if _is_small(z_replay):
            (now, length), then = unit_and_length(z_replay), unit_and_length(z_ref)[0]
            change = torch.addmm(then @ then.T, now, now.T, beta=-1)
            change *= task_ids[:, None] == task_ids
            loss = _square_sum(change) * weight
            grad_replay = raw_gradient(change @ now, now, 4 * weight / length)
        else:
            order, counts = _group(task_ids)
            grad_replay, totals = torch.empty_like(z_replay), []
            for rows in order.split(counts):
                now, length = unit_and_length(z_replay.index_select(0, rows))
                total, products = _block(now, unit_and_length(z_ref.index_select(0, rows))[0])
                direction = torch.mm(*products[0])
                for left, right in products[1:]:
                    direction.addmm_(left, right, alpha=-1)
                grad_replay.index_copy_(0, rows, raw_gradient(direction, now, 4 * weight / length))
                totals.append(total)
            loss = torch.stack(totals).sum() * weight
        grad_current = None
        if z_current is not None:
            weight = LAMBDA_ORTH / len(z_current)
            (unit, length), basis = unit_and_length(z_current), find_basis(z_ref)
            coordinates = unit @ basis
            loss.add_(_square_sum(coordinates), alpha=weight)
            grad_current = raw_gradient(coordinates @ basis.T, unit, 2 * weight / length)
        ctx.gradients = grad_current, grad_replay
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if g is None else g * scale for g in ctx.gradients), None, None, None


def by_hand(z_current: Tensor | None, z_replay: Tensor, z_ref: Tensor, task_ids: Tensor) -> Tensor:
    """`blocks` with its gradients derived by hand, which gives up second derivatives."""
    loss: Tensor = _ByHand.apply(z_current, z_replay, z_ref, task_ids, _basis_by_qr)
    return loss


def cholesky(z_current: Tensor | None, z_replay: Tensor, z_ref: Tensor, task_ids: Tensor) -> Tensor:
    """`by_hand` with its basis from a float64 Cholesky factorisation."""
    loss: Tensor = _ByHand.apply(z_current, z_replay, z_ref, task_ids, _basis_by_cholesky)
    return loss
