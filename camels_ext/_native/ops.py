"""The native operators and their fake implementations.

Each loss operator returns its gradients as outputs, and has no autograd formula of its own: one
registered through torch.library would cost more per call than the whole kernel at the paper's
size. `autograd` wraps them.
"""

import torch
from torch import Tensor

from camels_ext._native import library
from camels_ext.reference import compute_dtype


def _fake_gradient(z: Tensor | None, wanted: bool, like: Tensor, dtype: torch.dtype) -> Tensor:
    return like.new_empty(z.shape[0] if z is not None and wanted else 0, like.shape[1], dtype=dtype)


def _fake_camels_loss(
    z_current: Tensor | None,
    z_replay: Tensor | None,
    z_ref: Tensor,
    task_ids: Tensor | None,
    lambda_man: float,
    lambda_orth: float,
    lambda_anchor: float,
    per_pair: bool,
    want_current: bool,
    want_replay: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dtype = compute_dtype(z_current, z_replay)
    return (
        z_ref.new_empty((), dtype=dtype),
        z_ref.new_empty(3, dtype=dtype),
        _fake_gradient(z_current, want_current, z_ref, dtype),
        _fake_gradient(z_replay, want_replay, z_ref, dtype),
    )


def _fake_projection_loss(z: Tensor, basis: Tensor, want_grad: bool) -> tuple[Tensor, Tensor]:
    dtype = compute_dtype(z)
    return z.new_empty((), dtype=dtype), _fake_gradient(z, want_grad, z, dtype)


def _fake_span_basis(z_ref: Tensor) -> Tensor:
    return z_ref.new_empty(torch.sym_min(*z_ref.shape), z_ref.shape[1], dtype=compute_dtype(z_ref))


def _fake_scale_gradients(
    scale: Tensor, first: Tensor, first_type: torch.dtype, second: Tensor, second_type: torch.dtype
) -> tuple[Tensor, Tensor]:
    return first.new_empty(first.shape, dtype=first_type), second.new_empty(
        second.shape, dtype=second_type
    )


if library.PROBLEMS["cpu"] is None:
    camels_loss = torch.ops.camels_ext.camels_loss.default
    projection_loss = torch.ops.camels_ext.projection_loss.default
    span_basis = torch.ops.camels_ext.span_basis.default
    scale_gradients = torch.ops.camels_ext.scale_gradients.default
    torch.library.register_fake(camels_loss, _fake_camels_loss)
    torch.library.register_fake(projection_loss, _fake_projection_loss)
    torch.library.register_fake(span_basis, _fake_span_basis)
    torch.library.register_fake(scale_gradients, _fake_scale_gradients)
