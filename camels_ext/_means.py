"""The reductions of the manifold and anchor terms, which both back ends share.

A back end gives sums of squares, and this takes their mean. The inputs have been checked.
"""

from typing import Any

from torch import Tensor

from camels_ext import reference
from camels_ext._native import gram, paths, tokens


def _or_nan(value: Any, total: Tensor) -> Tensor:
    """``value``, but NaN where ``total`` is. Clamping keeps a NaN, and is a single launch."""
    return total.clamp(min=value, max=value)


def _mean(sums: Tensor, counts: Tensor | int, per_sample: bool) -> Tensor:
    """A sample has a row of ``sums``, which stands for ``counts`` terms. With none, it gives 0."""
    total = sums.sum(dim=1) if per_sample else sums.sum()
    divisor: Tensor | int
    if isinstance(counts, Tensor):
        divisor = (counts if per_sample else counts.sum()).clamp(min=1)
    else:
        divisor = max(counts if per_sample else counts * sums.shape[0], 1)
    # So that a NaN reaches the gradient of all that was summed with it.
    return total / _or_nan(divisor, total.detach())


def _counts(z: Tensor, mask: Tensor | None) -> Tensor | int:
    return z.shape[1] if mask is None else mask.sum(dim=1)


def manifold_of_rows(
    z: Tensor, z_ref: Tensor, task_ids: Tensor | None, reduction: str, native: bool
) -> Tensor:
    per_pair = reduction == "pairs"
    if reduction != "none" and native:
        loss: Tensor = paths.manifold_term(z, z_ref, task_ids, per_pair)
        return loss
    if reduction != "none":
        return reference.manifold_term(z, z_ref, task_ids, per_pair, reference.compute_dtype(z))
    if native:
        sums = tokens.row_sums(z, z_ref.detach(), task_ids)
    else:
        sums = reference.gram_row_sums(z, z_ref, None, task_ids, per_pair)
    return _mean(sums[:, None], z.shape[0], per_sample=True)


def manifold_of_tokens(
    z: Tensor, z_ref: Tensor, mask: Tensor | None, reduction: str, native: bool
) -> Tensor:
    per_pair = reduction == "pairs"
    if native:
        sums = tokens.sample_sums(z, z_ref.detach(), mask, per_pair, gram.may_use_16_bits(z))
    else:
        sums = reference.gram_row_sums(z, z_ref, mask, None, per_pair)
    counts = _counts(z, mask)
    return _mean(sums, counts * (counts - 1 if per_pair else counts), reduction == "none")


def anchor(
    z: Tensor,
    z_ref: Tensor,
    mask: Tensor | None,
    center: Tensor | None,
    scale: Tensor | None,
    reduction: str,
    native: bool,
) -> Tensor:
    if z.ndim == 2:  # each row is a sample of one token
        z, z_ref, mask = z[:, None], z_ref[:, None], None if mask is None else mask[:, None]
    distances = tokens.anchor_distances if native else reference.anchor_distances
    sums = distances(z, z_ref.detach(), mask, center, scale)
    return _mean(sums, _counts(z, mask), reduction == "none")
