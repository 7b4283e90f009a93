"""Autograd for the native operators. Forward computes the gradients, and backward scales them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from camels_ext import _ops, reference

# The weights of the manifold, orthogonality and anchor terms, and whether to average over pairs.
Options = tuple[float, float, float, bool]


def _version(constant: Tensor | None) -> int:
    return 0 if constant is None or constant.is_inference() else constant._version


# Only create_graph reads the constants again. save_for_backward would refuse references that were
# made in inference mode, and a memory that is updated in place between forward and backward.
def _keep_constants(ctx: Any, matrix: Tensor, task_ids: Tensor | None = None) -> None:
    if not torch.compiler.is_compiling():
        ctx.constants = matrix, task_ids, _version(matrix) + _version(task_ids)


def _constants(ctx: Any) -> tuple[Tensor, Tensor | None]:
    matrix, task_ids, version = ctx.constants
    if _version(matrix) + _version(task_ids) != version:
        raise RuntimeError(
            "backward(create_graph=True) needs z_ref, task_ids and basis as they were in the "
            "forward pass, but one of them has been modified in place. Pass a clone."
        )
    return matrix, task_ids


def _differentiable_gradients(
    loss: Tensor, inputs: Sequence[Tensor | None], scale: Tensor
) -> list[Tensor | None]:
    """Saved gradients carry no second derivative, so create_graph goes through the reference."""
    return [
        torch.autograd.grad(loss, z, scale, create_graph=True)[0] if z is not None else None
        for z in inputs
    ]


def _alias(z: Tensor | None) -> Tensor | None:
    return None if z is None else z.view_as(z)


class _CamelsLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, z_current: Tensor | None, z_replay: Tensor | None, rest: tuple[Any, ...]
    ) -> Any:
        z_ref, task_ids, ctx.options, with_terms = rest
        want_current, want_replay, _ = ctx.needs_input_grad
        loss, terms, grad_current, grad_replay = _ops.camels_loss(
            z_current, z_replay, z_ref, task_ids, *ctx.options, want_current, want_replay
        )
        ctx.save_for_backward(
            z_current if want_current else None,
            z_replay if want_replay else None,
            grad_current,
            grad_replay,
        )
        _keep_constants(ctx, z_ref, task_ids)
        if not with_terms:
            return loss
        ctx.mark_non_differentiable(terms)
        return loss, terms

    @staticmethod
    def backward(ctx: Any, scale: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        z_current, z_replay, grad_current, grad_replay = ctx.saved_tensors
        if torch.is_grad_enabled():
            # Aliases keep the two gradients apart where one input is, or derives from, the other.
            inputs = _alias(z_current), _alias(z_replay)
            z_ref, task_ids = _constants(ctx)
            loss = reference.camels_terms(*inputs, z_ref, task_ids, *ctx.options)[0]
            return *_differentiable_gradients(loss, inputs, scale), None
        want_current, want_replay, _rest = ctx.needs_input_grad
        for_current, for_replay = _ops.scale_gradients(
            scale,
            grad_current,
            z_current.dtype if want_current else scale.dtype,
            grad_replay,
            z_replay.dtype if want_replay else scale.dtype,
        )
        return for_current if want_current else None, for_replay if want_replay else None, None


# Function.apply is a Python wrapper that serves torch.func, which never reaches the kernels.
_apply_directly = super(torch.autograd.Function, _CamelsLoss).apply


class _ProjectionLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, basis: Tensor) -> Any:
        loss, gradient = _ops.projection_loss(z, basis, True)
        ctx.save_for_backward(z, gradient)
        _keep_constants(ctx, basis)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        z, gradient = ctx.saved_tensors
        if torch.is_grad_enabled():
            loss = reference.projection_term(z, _constants(ctx)[0], gradient.dtype)
            return *_differentiable_gradients(loss, [z], scale), None
        return _ops.scale_gradients(scale, gradient, z.dtype, gradient[:0], z.dtype)[0], None


def _needs_gradient(z: Tensor | None) -> bool:
    return z is not None and z.requires_grad and torch.is_grad_enabled()


def _vary(weights: Sequence[float]) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import

    return not all(has_static_value(weight) for weight in weights)


def _weighted_outside(
    z_current: Tensor | None,
    z_replay: Tensor | None,
    z_ref: Tensor,
    task_ids: Tensor | None,
    options: Options,
    with_terms: bool,
) -> Any:
    """torch.compile would recompile for each value of a scheduled weight that an operator took."""
    lambda_man, lambda_orth, lambda_anchor, per_pair = options
    only_manifold = 1.0 if lambda_man != 0 else 0.0, 0.0, 0.0, per_pair
    only_orthogonality = 0.0, 1.0 if lambda_orth != 0 else 0.0, 0.0, per_pair
    only_anchor = 0.0, 0.0, 1.0 if lambda_anchor != 0 else 0.0, per_pair
    manifold = camels_terms(None, z_replay, z_ref, task_ids, only_manifold, False)
    orthogonality = camels_terms(z_current, None, z_ref, None, only_orthogonality, False)
    anchor = camels_terms(None, z_replay, z_ref, None, only_anchor, False)
    loss = lambda_man * manifold + lambda_orth * orthogonality + lambda_anchor * anchor
    return (loss, torch.stack([manifold, orthogonality, anchor]).detach()) if with_terms else loss


def camels_terms(
    z_current: Tensor | None,
    z_replay: Tensor | None,
    z_ref: Tensor,
    task_ids: Tensor | None,
    options: Options,
    with_terms: bool,
) -> Any:
    """The weighted loss, paired with the unweighted terms if ``with_terms``."""
    if z_ref.requires_grad:
        z_ref = z_ref.detach()
    compiling = torch.compiler.is_compiling()
    if compiling and _vary(options[:3]):
        return _weighted_outside(z_current, z_replay, z_ref, task_ids, options, with_terms)
    if not (_needs_gradient(z_replay) or _needs_gradient(z_current)):
        outputs = _ops.camels_loss(z_current, z_replay, z_ref, task_ids, *options, False, False)
        return outputs[:2] if with_terms else outputs[0]
    if z_current is z_replay:  # torch.compile refuses a Function that is given one tensor twice
        z_replay = _alias(z_replay)
    rest = z_ref, task_ids, options, with_terms
    if compiling:
        return _CamelsLoss.apply(z_current, z_replay, rest)
    return _apply_directly(z_current, z_replay, rest)


def projection_term(z: Tensor, basis: Tensor) -> Any:
    if _needs_gradient(z):
        return _ProjectionLoss.apply(z, basis.detach())
    return _ops.projection_loss(z, basis.detach(), False)[0]
