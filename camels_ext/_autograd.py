"""Autograd for the native operators. Forward computes the gradients, and backward scales them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from camels_ext import _ops, reference


def _versions(constants: Sequence[Tensor | None]) -> list[int] | None:
    if torch.compiler.is_compiling():
        return None
    return [c._version for c in constants if c is not None and not c.is_inference()]


def _keep_constants(ctx: Any, *constants: Tensor | None) -> None:
    # Only create_graph reads these again. save_for_backward would refuse references that were made
    # in inference mode, and a memory that is updated in place between forward and backward.
    ctx.constants = constants
    ctx.versions = _versions(constants)


def _constants(ctx: Any) -> Any:
    if _versions(ctx.constants) != ctx.versions:
        raise RuntimeError(
            "backward(create_graph=True) needs z_ref, task_ids and basis as they were in the "
            "forward pass, but one of them has been modified in place. Pass a clone."
        )
    return ctx.constants


def _differentiable_gradients(
    loss: Tensor, inputs: Sequence[Tensor | None], scale: Tensor
) -> list[Tensor | None]:
    """Saved gradients carry no second derivative, so create_graph goes through the reference."""
    return [
        torch.autograd.grad(loss, z, scale, create_graph=True)[0]
        if z is not None and z.requires_grad
        else None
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
        ctx.save_for_backward(z_current, z_replay, grad_current, grad_replay)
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
        want_current, want_replay = ctx.needs_input_grad[:2]
        return (
            grad_current * scale if want_current else None,
            grad_replay * scale if want_replay else None,
            None,
        )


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
        return gradient * scale, None


def _needs_gradient(z: Tensor | None) -> bool:
    return z is not None and z.requires_grad and torch.is_grad_enabled()


def camels_terms(
    z_current: Tensor | None,
    z_replay: Tensor | None,
    z_ref: Tensor,
    task_ids: Tensor | None,
    options: tuple[float, float, bool],
    with_terms: bool,
) -> Any:
    """The weighted loss, paired with the two unweighted terms if ``with_terms``."""
    if z_ref.requires_grad:
        z_ref = z_ref.detach()
    if not (_needs_gradient(z_current) or _needs_gradient(z_replay)):
        outputs = _ops.camels_loss(z_current, z_replay, z_ref, task_ids, *options, False, False)
        return outputs[:2] if with_terms else outputs[0]
    if z_current is z_replay:  # torch.compile refuses a Function that is given one tensor twice
        z_replay = _alias(z_replay)
    return _CamelsLoss.apply(z_current, z_replay, (z_ref, task_ids, options, with_terms))


def projection_term(z: Tensor, basis: Tensor) -> Any:
    if _needs_gradient(z):
        return _ProjectionLoss.apply(z, basis.detach())
    return _ops.projection_loss(z, basis.detach(), False)[0]
