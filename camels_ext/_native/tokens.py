"""Autograd for the terms on tokens. Each gives sums of squares, and the caller takes their mean."""

from typing import Any

import torch
from torch import Tensor

from camels_ext import reference
from camels_ext._native import autograd, gram, ops, tiles


def _saveable(constant: Tensor | None) -> Tensor | None:
    """Autograd refuses to save what was made in inference mode, as a teacher's output may be."""
    if constant is None or torch.compiler.is_compiling() or not constant.is_inference():
        return constant
    return constant.clone()


class _AnchorDistances(torch.autograd.Function):
    """Backward reads the inputs again, which moves fewer bytes than a saved gradient would."""

    @staticmethod
    def forward(
        ctx: Any,
        z: Tensor,
        z_ref: Tensor,
        mask: Tensor | None,
        center: Tensor | None,
        inverse_scale: Tensor | None,
    ) -> Any:
        ctx.save_for_backward(z, z_ref, mask, center, inverse_scale)
        return ops.anchor_distances(z, z_ref, mask, center, inverse_scale)

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        z, z_ref, mask, center, inverse_scale = ctx.saved_tensors
        if torch.is_grad_enabled():
            scale = None if inverse_scale is None else 1 / inverse_scale
            distances = reference.anchor_distances(z, z_ref, mask, center, scale)
            (gradient,) = autograd.differentiable_gradients(distances, [z], weights)
        else:
            gradient = ops.anchor_gradient(z, z_ref, mask, center, inverse_scale, weights)
        return gradient, None, None, None, None


def anchor_distances(
    z: Tensor, z_ref: Tensor, mask: Tensor | None, center: Tensor | None, scale: Tensor | None
) -> Any:
    """As :func:`camels_ext.reference.anchor_distances`."""
    inverse_scale = None
    if center is not None or scale is not None:
        dtype, width = reference.compute_dtype(z), z.shape[2]
        center = (
            z.new_zeros(width, dtype=dtype) if center is None else center.to(dtype).contiguous()
        )
        inverse_scale = torch.ones_like(center) if scale is None else scale.to(dtype).reciprocal()
    constants = z_ref, mask, center, inverse_scale
    if autograd.is_tracked(z):
        return _AnchorDistances.apply(z, *map(_saveable, constants))
    return ops.anchor_distances(z, *constants)


class _SampleSums(torch.autograd.Function):
    """Forward does all the products, so that no tile has to be kept or formed twice."""

    @staticmethod
    def forward(
        ctx: Any, z: Tensor, z_ref: Tensor, mask: Tensor | None, per_pair: bool, in_16_bits: bool
    ) -> Any:
        sums, directions = gram.sample_sums(z, z_ref, mask, per_pair, in_16_bits, True)
        ctx.save_for_backward(z, z_ref, mask, directions)
        ctx.per_pair = per_pair
        return sums

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        z, z_ref, mask, directions = ctx.saved_tensors
        if torch.is_grad_enabled():
            sums = reference.gram_row_sums(z, z_ref, mask, None, ctx.per_pair).sum(1, keepdim=True)
            (gradient,) = autograd.differentiable_gradients(sums, [z], weights)
        else:
            weights = (4 / tiles.GAIN**2 * weights).expand(z.shape[:2])
            gradient = ops.unit_gradient(z, mask, directions, weights)
        return gradient, None, None, None, None


def sample_sums(
    z: Tensor, z_ref: Tensor, mask: Tensor | None, per_pair: bool, in_16_bits: bool
) -> Any:
    """Each sample's ‖ẐẐᵀ − R̂R̂ᵀ‖², of shape (B, 1)."""
    if autograd.is_tracked(z):
        return _SampleSums.apply(z, _saveable(z_ref), _saveable(mask), per_pair, in_16_bits)
    sums, _ = gram.sample_sums(z, z_ref, mask, per_pair, in_16_bits, False)
    return sums


class _RowSums(torch.autograd.Function):
    """A row's gradient depends on the weights of all its partners, so backward forms C again."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, z_ref: Tensor, task_ids: Tensor | None) -> Any:
        ctx.save_for_backward(z, z_ref, task_ids)
        return gram.row_sums(z, z_ref, task_ids)

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        z, z_ref, task_ids = ctx.saved_tensors
        if torch.is_grad_enabled():
            sums = reference.gram_row_sums(z, z_ref, None, task_ids, per_pair=False)
            (gradient,) = autograd.differentiable_gradients(sums, [z], weights)
        else:
            gradient = gram.row_gradient(z, z_ref, task_ids, weights)
        return gradient, None, None


def row_sums(z: Tensor, z_ref: Tensor, task_ids: Tensor | None) -> Any:
    """The squares in each row of M ∘ (ẐẐᵀ − R̂R̂ᵀ), for a matrix of rows."""
    task_ids = None if task_ids is None else task_ids.long()
    if autograd.is_tracked(z):
        return _RowSums.apply(z, _saveable(z_ref), _saveable(task_ids))
    return gram.row_sums(z, z_ref, task_ids)
