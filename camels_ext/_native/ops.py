"""The native operators and their fake implementations.

No operator has an autograd formula of its own: one registered through torch.library would cost more
per call than the whole kernel at the paper's size. `autograd` and `tokens` wrap them.
"""

from collections.abc import Callable
from typing import Any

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


def _fake_anchor_distances(z: Tensor, *_: Tensor | None) -> Tensor:
    return z.new_empty(z.shape[:2], dtype=compute_dtype(z))


def _fake_like_z(z: Tensor, *_: Tensor | None) -> Tensor:
    return z.new_empty(z.shape)


def _fake_fused_gram_sums(
    z: Tensor,
    z_ref: Tensor,
    mask: Tensor | None,
    per_pair: bool,
    gain: float,
    want_directions: bool,
) -> tuple[Tensor, Tensor]:
    samples, dtype = z.shape[0], compute_dtype(z)
    directions = z.new_empty(samples if want_directions else 0, *z.shape[1:], dtype=dtype)
    return z.new_empty(samples, 1, dtype=dtype), directions


def _fake_bfloat16_errors(z: Tensor, z_ref: Tensor, mask: Tensor | None) -> Tensor:
    return z.new_empty(z.shape[0], dtype=torch.float32)


def _fake_unit_factors(
    z: Tensor, z_ref: Tensor | None, mask: Tensor | None, gain: float, dtype: torch.dtype
) -> Tensor:
    return z.new_empty(1 if z_ref is None else 3, *z.shape, dtype=dtype)


def _fake_gram_change(
    first: Tensor,
    second: Tensor,
    first_weight: float,
    second_weight: float,
    zero_diagonal: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    samples, rows, cols = first.shape
    change = first.new_empty(first.shape, dtype=dtype)
    patches = ((rows + 63) // 64) * ((cols + 63) // 64)  # as in csrc/token_problem.h
    return change, first.new_empty(samples, patches, dtype=compute_dtype(change))


FAKES: dict[str, Callable[..., Any]] = {}  # by the operator's name


def _with_fake(name: str, fake: Callable[..., Any]) -> Any:
    operator = getattr(torch.ops.camels_ext, name).default
    FAKES[name] = fake
    torch.library.register_fake(operator, fake)
    return operator


def define(name: str, function: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """An operator in Python. torch.library.custom_op would load the compiler at its first call."""
    torch.library.define(
        f"camels_ext::{name}", torch.library.infer_schema(function, mutates_args=())
    )
    torch.library.impl(f"camels_ext::{name}", "default", function)
    return _with_fake(name, fake)


if library.PROBLEMS["cpu"] is None:
    camels_loss = _with_fake("camels_loss", _fake_camels_loss)
    projection_loss = _with_fake("projection_loss", _fake_projection_loss)
    span_basis = _with_fake("span_basis", _fake_span_basis)
    scale_gradients = _with_fake("scale_gradients", _fake_scale_gradients)
    anchor_distances = _with_fake("anchor_distances", _fake_anchor_distances)
    anchor_gradient = _with_fake("anchor_gradient", _fake_like_z)
    fused_gram_sums = _with_fake("fused_gram_sums", _fake_fused_gram_sums)
    bfloat16_errors = _with_fake("bfloat16_errors", _fake_bfloat16_errors)
    unit_factors = _with_fake("unit_factors", _fake_unit_factors)
    unit_gradient = _with_fake("unit_gradient", _fake_like_z)
    gram_change = _with_fake("gram_change", _fake_gram_change)
