"""Chooses by shape between the fused kernels on rows, and the tiles on torch's matrix product.

On a CPU, the kernels on rows see the tasks' sizes, and hand large products to torch themselves.
"""

from typing import Any

import torch
from torch import Tensor

from camels_ext import reference
from camels_ext._native import autograd, gram, ops, tiles, tokens
from camels_ext._native.autograd import Objective

# Multiply-adds in one product. Under this, the extra calls cost more than torch's product saves.
_LARGE_ON_A_CPU, _LARGE_ON_A_GPU = 2**24, 2**31


def _is_large(like: Tensor, rows: int, cols: int, depth: int) -> bool:
    return rows * cols * depth >= (_LARGE_ON_A_GPU if tiles.on_gpu(like) else _LARGE_ON_A_CPU)


def _suits_tiles(z: Tensor, z_ref: Tensor, task_ids: Tensor | None) -> bool:
    """Tiles would also form the pairs between tasks, which the kernels on rows leave out."""
    rows, width = z.shape[0], max(z.shape[1], z_ref.shape[1])
    return task_ids is None and _is_large(z, rows, rows, width) and not gram.is_tall(z, z_ref)


def _manifold_by_tiles(z: Tensor, z_ref: Tensor, per_pair: bool) -> Tensor:
    rows = z.shape[0]
    sums: Tensor = tokens.sample_sums(z[None], z_ref.detach()[None], None, per_pair, False)
    return sums[0, 0] / max(rows * (rows - 1) if per_pair else rows * rows, 1)


def _manifold_is_large(z_replay: Tensor | None, objective: Objective) -> bool:
    if z_replay is None or objective.lambda_man == 0 or not tiles.on_gpu(z_replay):
        return False
    return _suits_tiles(z_replay, objective.z_ref, objective.task_ids)


def _projection_is_large(z: Tensor, directions: int) -> bool:
    return tiles.on_gpu(z) and _is_large(z, z.shape[0], directions, z.shape[1])


def _orthogonality_is_large(z_current: Tensor | None, objective: Objective) -> bool:
    if z_current is None or objective.lambda_orth == 0:
        return False
    rows, width = objective.z_ref.shape
    return rows < width and _projection_is_large(z_current, rows)


def _weights_vary(objective: Objective) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import

    weights = objective.lambda_man, objective.lambda_orth, objective.lambda_anchor
    return not all(has_static_value(weight) for weight in weights)


def _term_by_term(
    z_current: Tensor | None, z_replay: Tensor | None, objective: Objective, with_terms: bool
) -> Any:
    z_ref, task_ids, lambda_man, lambda_orth, lambda_anchor, per_pair = objective
    # Each weight is written out: with dynamic=True, torch.compile would make a default a symbol.
    if z_replay is not None and _manifold_is_large(z_replay, objective):
        manifold = _manifold_by_tiles(z_replay, z_ref, per_pair)
    else:
        weight = 1.0 if lambda_man != 0 else 0.0
        alone = Objective(z_ref, task_ids, weight, 0.0, 0.0, per_pair)
        manifold = autograd.fused_terms(None, z_replay, alone)
    if z_current is not None and _orthogonality_is_large(z_current, objective):
        # The span's tolerance follows the loss's type, as well as that of the references.
        is_double = reference.compute_dtype(z_current, z_replay) == torch.float64
        stored = z_ref.detach() if is_double else z_ref.detach().float()
        orthogonality = projection_term(z_current, ops.span_basis(stored).T)
    else:
        alone = Objective(z_ref, None, 0.0, 1.0 if lambda_orth != 0 else 0.0, 0.0)
        orthogonality = autograd.fused_terms(z_current, None, alone)
    alone = Objective(z_ref, None, 0.0, 0.0, 1.0 if lambda_anchor != 0 else 0.0)
    anchor = autograd.fused_terms(None, z_replay, alone)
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
    has_large_term = tiles.on_gpu(objective.z_ref) and (
        _manifold_is_large(z_replay, objective) or _orthogonality_is_large(z_current, objective)
    )
    if is_scheduled or has_large_term:
        return _term_by_term(z_current, z_replay, objective, with_terms)
    return autograd.fused_terms(z_current, z_replay, objective, with_terms)


def projection_term(z: Tensor, basis: Tensor) -> Any:
    return autograd.projection_term(z, basis, _projection_is_large(z, basis.shape[1]))


def manifold_term(z: Tensor, z_ref: Tensor, task_ids: Tensor | None, per_pair: bool) -> Any:
    """The rows of z and z_ref may have different widths."""
    if z.shape[1] != z_ref.shape[1]:
        if _suits_tiles(z, z_ref, task_ids):
            return _manifold_by_tiles(z, z_ref, per_pair)
        z, z_ref = gram.same_width(z, z_ref)
    return camels_terms(None, z, Objective(z_ref, task_ids, 1.0, 0.0, 0.0, per_pair))
