"""Keeping a few wild targets from bending a least-squares fit, which could never be undone."""

import copy

import torch
from torch import Tensor

from camels_ext.head import RidgeHead

_ROUNDS, _FEWEST_HELD_OUT = 2, 20
_MOST_ERROR = 4  # in median errors
_ROWS_AT_ONCE = 4096


def fit_without_outliers(head: RidgeHead, z: Tensor, y: Tensor, held_out: Tensor) -> RidgeHead:
    """A copy of ``head`` that has learned the rows, with far targets drawn toward its own fit.

    They are drawn in only for as long as that lowers the held-out rows' mean absolute error.
    """

    def fitted(targets: Tensor) -> RidgeHead:
        candidate = copy.deepcopy(head)
        candidate.update(z, targets, held_out=held_out)
        candidate.solve()
        return candidate

    def errors(candidate: RidgeHead, rows: Tensor, trial: bool) -> Tensor:
        parts = z[rows].split(_ROWS_AT_ONCE)
        return y[rows] - torch.cat([candidate(part, trial=trial)[:, 0] for part in parts])

    best = fitted(y)
    for _ in range(_ROUNDS if held_out.sum() >= _FEWEST_HELD_OUT else 0):
        left = errors(best, torch.ones_like(held_out), trial=False)
        bound = _MOST_ERROR * left.abs().median()
        candidate = fitted(y - left + left.clamp(-bound, bound))
        new, old = (errors(each, held_out, trial=True).abs().mean() for each in (candidate, best))
        if new >= old:
            break
        best = candidate
    return best
