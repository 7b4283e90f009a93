"""Finding the samples that would make every step that replays them NaN.

NaN in a sample is no reason by itself, since it may be how a model is told of a missing value.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from camels_ext import _snapshot
from camels_ext._encoding import Network
from camels_ext._native.torch_internals import pytree
from camels_ext.memory._rows import Column, Samples

_ROWS = 128


class NotFiniteError(ValueError):
    """The embeddings of ``rows`` hold NaN or infinity."""

    def __init__(self, rows: Tensor) -> None:
        super().__init__("the encoder gave NaN or infinity for some samples")
        self.rows = rows


def check_references(z_ref: Any, rows: Tensor) -> None:
    is_finite = z_ref.isfinite().all(dim=1)
    if not is_finite.all():
        raise NotFiniteError(rows[~is_finite])


def _is_finite(column: Column) -> Tensor:
    if isinstance(column, Tensor):
        return column.isfinite().reshape(len(column), -1).all(dim=1).cpu()
    return torch.tensor([all(map(_is_finite_leaf, pytree.tree_leaves(item))) for item in column])


def _is_finite_leaf(leaf: Any) -> bool:
    return not isinstance(leaf, Tensor | float) or bool(torch.as_tensor(leaf).isfinite().all())


def without_a_loss(
    network: Network,
    samples_of: Callable[[Tensor], Samples],
    rows: Tensor,
    loss_of: Callable[[Samples], Tensor],
) -> Tensor:
    """Those of ``rows`` that hold NaN or infinity, and whose task loss is not finite either."""

    def has_a_loss(some: Tensor) -> bool:
        samples = samples_of(some)
        with _snapshot.as_stored(network, samples), _snapshot.evaluating_what_is_called():
            return bool(loss_of(samples).isfinite())

    found = []
    for start in range(0, len(rows), _ROWS):
        some = rows[start : start + _ROWS]
        columns = samples_of(some).columns.values()
        suspects = some[~torch.stack([_is_finite(column) for column in columns]).all(dim=0)]
        if len(suspects) > 0 and not has_a_loss(suspects):
            found += [int(row) for row in suspects if not has_a_loss(row[None])]
    return torch.tensor(found, dtype=torch.int64)
