"""What a user could write for tokens instead, in plain PyTorch.

The manifold peers work in their inputs' type throughout, however much bfloat16 cancels. No peer
checks an argument, or keeps a masked NaN out.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from peers import raw_gradient, unit_and_length


def manifold(z: Tensor, z_ref: Tensor) -> Tensor:
    now, then = F.normalize(z, dim=-1), F.normalize(z_ref, dim=-1)
    return F.mse_loss(now @ now.mT, then @ then.mT)


class _ManifoldByHand(torch.autograd.Function):
    """Equal widths take two products, as the library does. Unequal ones take three."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, z_ref: Tensor) -> Tensor:
        (now, length), then = unit_and_length(z), unit_and_length(z_ref)[0]
        if z.shape == z_ref.shape:
            half = torch.lerp(now, then, 0.5) @ (now - then).mT
            change = half + half.mT
        else:
            change = (then @ then.mT).baddbmm_(now, now.mT, beta=-1)
        ctx.gradient = raw_gradient(change @ now, now, 4 / change.numel() / length)
        return change.square_().mean()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, None]:
        return ctx.gradient * scale, None


def manifold_by_hand(z: Tensor, z_ref: Tensor) -> Tensor:
    loss: Tensor = _ManifoldByHand.apply(z, z_ref)
    return loss


def anchor(z: Tensor, z_ref: Tensor, mask: Tensor, center: Tensor, scale: Tensor) -> Tensor:
    now, then = (F.normalize((x - center) / scale, dim=-1) for x in (z, z_ref))
    return ((now - then).square().sum(dim=-1) * mask).sum() / mask.sum()


class _AnchorByHand(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, z: Tensor, z_ref: Tensor, mask: Tensor, center: Tensor, scale: Tensor
    ) -> Tensor:
        now, then = ((x - center).div_(scale) for x in (z, z_ref))
        length = torch.linalg.vector_norm(now, dim=-1, keepdim=True)
        now /= length
        then /= torch.linalg.vector_norm(then, dim=-1, keepdim=True)
        change = then.sub_(now)
        distances = torch.linalg.vector_norm(change, dim=-1, keepdim=True).square_()
        weights = (mask / mask.sum())[..., None]
        # The change's part along the unit row is minus half of its squared length.
        change.addcmul_(distances, now, value=0.5).mul_(-2 * weights / length).div_(scale)
        ctx.gradient, ctx.dtype = change, z.dtype
        loss: Tensor = (distances * weights).sum()
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradient = torch.empty_like(ctx.gradient, dtype=ctx.dtype)
        return torch.mul(ctx.gradient, scale, out=gradient), None, None, None, None


def anchor_by_hand(z: Tensor, z_ref: Tensor, mask: Tensor, center: Tensor, scale: Tensor) -> Tensor:
    loss: Tensor = _AnchorByHand.apply(z, z_ref, mask, center, scale)
    return loss
