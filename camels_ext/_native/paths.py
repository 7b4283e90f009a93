"""Chooses by shape between the fused kernels on rows, and the tiles on torch's matrix product.

On a CPU, the kernels on rows see the tasks' sizes, and hand large products to torch themselves.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_ext import reference
from camels_ext._native import autograd, gram, ops, tokens
from camels_ext._native.autograd import Objective

# Multiply-adds in one product. Under this, the extra calls cost more than torch's product saves.
_LARGE_ON_A_CPU, _LARGE_ON_A_GPU = 2**24, 2**31


def _is_large(like: Tensor, rows: int, cols: int, depth: int) -> bool:
    return rows * cols * depth >= (_LARGE_ON_A_GPU if gram.on_gpu(like) else _LARGE_ON_A_CPU)


def _is_tall(rows: int, width: int, in_16_bits: bool = False) -> bool:
    """Whether the kernels' D x D moments are cheaper than all pairs of so many rows."""
    return rows > 1024 and rows >= (32 if in_16_bits else 4) * width


def _suits_tiles(z: Tensor, z_ref: Tensor, task_ids: Tensor | None) -> bool:
    """Tiles would also form the pairs between tasks, which the kernels on rows leave out."""
    rows, width = z.shape[0], max(z.shape[1], z_ref.shape[1])
    return task_ids is None and _is_large(z, rows, rows, width) and not _is_tall(rows, width)


def _manifold_by_tiles(z: Tensor, z_ref: Tensor, per_pair: bool) -> Tensor:
    rows = z.shape[0]
    sums: Tensor = tokens.gram_sums(z[None], z_ref.detach()[None], None, per_pair, False)
    return sums[0, 0] / max(rows * (rows - 1) if per_pair else rows * rows, 1)


def _manifold_is_torchs(z_replay: Tensor | None, objective: Objective) -> bool:
    if z_replay is None or objective.lambda_man == 0 or not gram.on_gpu(z_replay):
        return False
    return _suits_tiles(z_replay, objective.z_ref, objective.task_ids)


def _projection_is_torchs(z: Tensor, directions: int) -> bool:
    return gram.on_gpu(z) and _is_large(z, z.shape[0], directions, z.shape[1])


def _orthogonality_is_torchs(z_current: Tensor | None, objective: Objective) -> bool:
    if z_current is None or objective.lambda_orth == 0:
        return False
    rows, width = objective.z_ref.shape
    return rows < width and _projection_is_torchs(z_current, rows)


def _weights_vary(objective: Objective) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import

    weights = objective.lambda_man, objective.lambda_orth, objective.lambda_anchor
    return not all(has_static_value(weight) for weight in weights)


def _term_by_term(
    z_current: Tensor | None, z_replay: Tensor | None, objective: Objective, with_terms: bool
) -> Any:
    z_ref, task_ids, lambda_man, lambda_orth, lambda_anchor, per_pair = objective
    if z_replay is not None and _manifold_is_torchs(z_replay, objective):
        manifold = _manifold_by_tiles(z_replay, z_ref, per_pair)
    else:
        weight = 1.0 if lambda_man != 0 else 0.0
        alone = Objective(z_ref, task_ids, lambda_man=weight, per_pair=per_pair)
        manifold = autograd.camels_terms(None, z_replay, alone)
    if z_current is not None and _orthogonality_is_torchs(z_current, objective):
        # The span's tolerance follows the loss's type, as well as that of the references.
        is_double = reference.compute_dtype(z_current, z_replay) == torch.float64
        stored = z_ref.detach() if is_double else z_ref.detach().float()
        orthogonality = projection_term(z_current, ops.span_basis(stored).T)
    else:
        alone = Objective(z_ref, lambda_orth=1.0 if lambda_orth != 0 else 0.0)
        orthogonality = autograd.camels_terms(z_current, None, alone)
    alone = Objective(z_ref, lambda_anchor=1.0 if lambda_anchor != 0 else 0.0)
    anchor = autograd.camels_terms(None, z_replay, alone)
    loss = lambda_man * manifold + lambda_orth * orthogonality + lambda_anchor * anchor
    return (loss, torch.stack([manifold, orthogonality, anchor]).detach()) if with_terms else loss


def camels_terms(
    z_current: Tensor | None,
    z_replay: Tensor | None,
    objective: Objective,
    with_terms: bool = False,
) -> Any:
    """The weighted loss, paired with the unweighted terms if ``with_terms``."""
    # torch.compile would recompile for each value of a scheduled weight that an operator took.
    is_scheduled = torch.compiler.is_compiling() and _weights_vary(objective)
    has_large_term = gram.on_gpu(objective.z_ref) and (
        _manifold_is_torchs(z_replay, objective) or _orthogonality_is_torchs(z_current, objective)
    )
    if is_scheduled or has_large_term:
        return _term_by_term(z_current, z_replay, objective, with_terms)
    return autograd.camels_terms(z_current, z_replay, objective, with_terms)


def projection_term(z: Tensor, basis: Tensor) -> Any:
    return autograd.projection_term(z, basis, _projection_is_torchs(z, basis.shape[1]))


def _manifold_by_kernels(z: Tensor, z_ref: Tensor, task_ids: Tensor | None, per_pair: bool) -> Any:
    """The kernels take one width, and columns of zeros change no cosine."""
    missing = z_ref.shape[1] - z.shape[1]
    if missing > 0:
        z = F.pad(z, (0, missing))
    elif missing < 0:
        z_ref = F.pad(z_ref, (0, -missing))
    return camels_terms(None, z, Objective(z_ref, task_ids, lambda_man=1.0, per_pair=per_pair))


def manifold_term(z: Tensor, z_ref: Tensor, task_ids: Tensor | None, per_pair: bool) -> Any:
    """For rows of any two widths."""
    if z.shape[1] != z_ref.shape[1] and _suits_tiles(z, z_ref, task_ids):
        return _manifold_by_tiles(z, z_ref, per_pair)
    return _manifold_by_kernels(z, z_ref, task_ids, per_pair)


def gram_sums(z: Tensor, z_ref: Tensor, mask: Tensor | None, per_pair: bool) -> Any:
    """Each sample's ‖ẐẐᵀ − R̂R̂ᵀ‖², of shape (B, 1)."""
    length, in_16_bits = z.shape[1], gram.may_use_16_bits(z)
    if z.shape[0] == 0 or not _is_tall(length, max(z.shape[2], z_ref.shape[2]), in_16_bits):
        return tokens.gram_sums(z, z_ref, mask, per_pair, in_16_bits)
    z, z_ref = reference.zero_masked(z, mask), reference.zero_masked(z_ref, mask)
    pairs = zip(z.unbind(), z_ref.unbind(), strict=True)
    means = [_manifold_by_kernels(now, then, None, per_pair) for now, then in pairs]
    return torch.stack(means)[:, None] * (length * (length - 1) if per_pair else length * length)
