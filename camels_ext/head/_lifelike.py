"""Moving made-up rows toward where the real ones were, as far as the sums show that."""

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_ext.head._features import CONSTANT, Features
from camels_ext.head._sums import Sums

_ROWS_AT_ONCE, _STEPS = 4096, 30
_STEP_SIZE = 0.12  # in an input's deviations
_DAMPING = 0.03  # in units of a random feature's mean square


def moved(
    sums: Sums, features: Features, rows: Tensor, classes: Tensor | None, movable: Tensor
) -> Tensor:
    """Descends until each class's mean features are the real ones. Without classes, all rows' are.

    The distance is whitened by the real rows' Gram matrix, so that fine detail counts too.
    """
    gram = sums.gram(0).add_(sums.gram(1))
    totals = gram[:, -1:] / CONSTANT if classes is None else sums.cross.sum(dim=0)
    wanted = (CONSTANT * totals / totals[-1].clamp(min=1e-100)).float()
    groups = rows.new_zeros(len(rows), dtype=torch.int64) if classes is None else classes
    gram.diagonal().add_(_DAMPING * gram.diagonal()[: len(features.offsets)].mean())
    whitening = torch.cholesky_inverse(torch.linalg.cholesky(gram / gram[-1, -1] * CONSTANT**2))
    whitening, deviations = whitening.float(), rows.std(dim=0)

    found = []
    for some in torch.arange(len(rows), device=rows.device).split(_ROWS_AT_ONCE):
        members = F.one_hot(groups[some], wanted.shape[1]).float()
        sizes = members.sum(dim=0)[:, None]
        steps = torch.zeros_like(rows[some], requires_grad=True)
        reach = deviations * movable[some]
        optimizer = torch.optim.Adam([steps], _STEP_SIZE, betas=(0.8, 0.99))
        for _ in range(_STEPS):
            with torch.enable_grad():
                # With the narrow factor on the left, these products are several times faster.
                means = members.T @ features(rows[some] + reach * steps) / sizes.clamp(min=1)
                errors = means - wanted.T
                optimizer.zero_grad()
                (errors * (errors @ whitening) * sizes).sum().backward()
            optimizer.step()
        found.append(rows[some] + reach * steps.detach())
    return torch.cat(found)
