"""Autograd for the operators on rows. Forward computes the gradients, and backward scales them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from camels_ext import reference
from camels_ext._native import ops, projection, torch_internals


class Objective(NamedTuple):
    """What the embeddings are compared with, and how the terms are weighted.

    The fields have the names and the order of the operator's arguments. They are passed to it by
    position, which the dispatcher parses faster.
    """

    z_ref: Tensor
    task_ids: Tensor | None = None
    lambda_man: float = 0.0
    lambda_orth: float = 0.0
    lambda_anchor: float = 0.0
    per_pair: bool = False


# Only create_graph reads the constants again, so it checks their versions itself. save_for_backward
# would refuse references that were made in inference mode, and a memory that is updated in place
# between forward and backward.
def _joint_version(matrix: Tensor, task_ids: Tensor | None = None) -> int:
    version = torch_internals.version(matrix)
    return version if task_ids is None else version + torch_internals.version(task_ids)


def _check_unchanged(version: int, matrix: Tensor, task_ids: Tensor | None = None) -> None:
    if _joint_version(matrix, task_ids) != version:
        raise RuntimeError(
            "backward(create_graph=True) needs z_ref, task_ids and basis as they were in the "
            "forward pass, but one of them has been modified in place. Pass a clone."
        )


def differentiable_gradients(
    loss: Tensor, inputs: Sequence[Tensor | None], scale: Tensor
) -> list[Tensor | None]:
    """Saved gradients carry no second derivative, so create_graph goes through the reference."""
    return [
        torch.autograd.grad(loss, z, scale, create_graph=True)[0] if z is not None else None
        for z in inputs
    ]


def is_tracked(z: Tensor | None) -> bool:
    return z is not None and z.requires_grad and torch.is_grad_enabled()


def _alias(z: Tensor | None) -> Tensor | None:
    return None if z is None else z.view_as(z)


class _CamelsLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        z_current: Tensor | None,
        z_replay: Tensor | None,
        objective: Objective,
        with_terms: bool,
    ) -> Any:
        want_current, want_replay, _, _ = ctx.needs_input_grad
        loss, terms, grad_current, grad_replay = ops.camels_loss(
            z_current, z_replay, *objective, want_current, want_replay
        )
        ctx.save_for_backward(
            z_current if want_current else None,
            z_replay if want_replay else None,
            grad_current,
            grad_replay,
        )
        if not torch.compiler.is_compiling():
            ctx.objective = objective
            ctx.version = _joint_version(objective.z_ref, objective.task_ids)
        if not with_terms:
            return loss
        ctx.mark_non_differentiable(terms)
        return loss, terms

    @staticmethod
    def backward(ctx: Any, scale: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        z_current, z_replay, grad_current, grad_replay = ctx.saved_tensors
        if torch.is_grad_enabled():
            _check_unchanged(ctx.version, ctx.objective.z_ref, ctx.objective.task_ids)
            # Aliases keep the two gradients apart where one input is, or derives from, the other.
            inputs = _alias(z_current), _alias(z_replay)
            loss, _terms = reference.camels_terms(*inputs, **ctx.objective._asdict())
            return *differentiable_gradients(loss, inputs, scale), None, None
        for_current, for_replay = ops.scale_gradients(
            scale,
            grad_current,
            scale.dtype if z_current is None else z_current.dtype,
            grad_replay,
            scale.dtype if z_replay is None else z_replay.dtype,
        )
        return (
            None if z_current is None else for_current,
            None if z_replay is None else for_replay,
            None,
            None,
        )


# torch.func never reaches the kernels.
_apply_directly = torch_internals.direct_apply(_CamelsLoss)


def _project(z: Tensor, basis: Tensor, by_torch: bool, want_grad: bool) -> Any:
    return (projection.by_torch if by_torch else ops.projection_loss)(z, basis, want_grad)


class _ProjectionLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, basis: Tensor, by_torch: bool) -> Any:
        loss, gradient = _project(z, basis, by_torch, want_grad=True)
        ctx.save_for_backward(z, gradient)
        if not torch.compiler.is_compiling():
            ctx.basis, ctx.version = basis, _joint_version(basis)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        z, gradient = ctx.saved_tensors
        if torch.is_grad_enabled():
            _check_unchanged(ctx.version, ctx.basis)
            loss = reference.projection_term(z, ctx.basis, gradient.dtype)
            return *differentiable_gradients(loss, [z], scale), None, None
        for_z, _ = ops.scale_gradients(scale, gradient, z.dtype, gradient[:0], z.dtype)
        return for_z, None, None


def fused_terms(
    z_current: Tensor | None,
    z_replay: Tensor | None,
    objective: Objective,
    with_terms: bool = False,
) -> Any:
    """The weighted loss, paired with the unweighted terms if ``with_terms``."""
    if objective.z_ref.requires_grad:
        objective = objective._replace(z_ref=objective.z_ref.detach())
    if not (is_tracked(z_current) or is_tracked(z_replay)):
        loss, terms, _, _ = ops.camels_loss(z_current, z_replay, *objective, False, False)
        return (loss, terms) if with_terms else loss
    if z_current is z_replay:  # torch.compile refuses a Function that is given one tensor twice
        z_replay = _alias(z_replay)
    if torch.compiler.is_compiling():
        return _CamelsLoss.apply(z_current, z_replay, objective, with_terms)
    return _apply_directly(z_current, z_replay, objective, with_terms)


def projection_term(z: Tensor, basis: Tensor, by_torch: bool) -> Any:
    if is_tracked(z):
        return _ProjectionLoss.apply(z, basis.detach(), by_torch)
    loss, _ = _project(z, basis.detach(), by_torch, want_grad=False)
    return loss
