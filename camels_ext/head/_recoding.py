"""The sums that the same rows would have given under another coding of their inputs.

On made-up rows, the new features are fitted as a linear map A of the old ones. Then the Gram matrix
G becomes AᵀGA, and the products C with the targets AᵀC.
"""

import torch
from torch import Tensor

from camels_ext.head._features import CONSTANT, Features
from camels_ext.head._sums import Sums

_ROWS_AT_ONCE = 2048


def recoded(
    sums: Sums, former: Features, features: Features, before: Tensor, after: Tensor
) -> Sums:
    """``former`` gave the sums from ``before``, and ``features`` take ``after``."""
    # Made-up rows say nothing of the parts that stay as they are, so those are left out of the fit.
    is_used = torch.ones(features.width, dtype=torch.bool, device=before.device)
    if features.part_count:
        moved = features.input_parts[(before != after).any(dim=0)]
        if len(moved):
            is_used[:-1] = torch.isin(features.feature_parts, moved)
    gram, cross, squares = (sums.grams.new_zeros(len(is_used), len(is_used)) for _ in range(3))
    for some_before, some_after in zip(
        before.split(_ROWS_AT_ONCE), after.split(_ROWS_AT_ONCE), strict=True
    ):
        old = former(some_before).double() * is_used
        moves = features(some_after).double() * is_used - old
        gram.addmm_(old.T, old)
        cross.addmm_(old.T, moves)
        squares.addmm_(moves.T, moves)

    # Only the moves are fitted, so a feature that stays, such as the constant, is carried exactly.
    random = slice(len(features.offsets))
    mean_square = float(gram.diagonal()[random][is_used[random]].mean()) / len(before)
    gram.diagonal().add_(mean_square)
    mapping = torch.cholesky_solve(cross, torch.linalg.cholesky(gram))
    # What the map cannot explain varied in the real rows too. Without it in the sums, later rows
    # would be free to give it any weight.
    unexplained = squares.addmm_(cross.T, mapping, alpha=-1).div_(len(before))
    mapping.diagonal().add_(1)

    grams = []
    for part in (0, 1):
        old = sums.gram(part)
        weight = float(old[-1, -1]) / CONSTANT**2
        grams.append(torch.addmm(unexplained, mapping.T, old @ mapping, beta=weight))
    return sums.replaced(grams, mapping.T @ sums.cross)


def repaired(sums: Sums) -> Sums:
    """Rows that leave recoded sums take too much along some axes, and too little along others.

    An axis that has turned negative is mirrored. At 0 it would be free to take any weight.
    """
    grams = []
    for part in (0, 1):
        gram = sums.gram(part)
        spreads, axes = torch.linalg.eigh(gram)
        negative = axes[:, spreads < 0]
        mended = torch.addmm(gram, negative * spreads[spreads < 0], negative.T, alpha=-2)
        mended[-1], mended[:, -1] = gram[-1], gram[:, -1]  # the constant's sums are exact
        grams.append(mended)
    return sums.replaced(grams, sums.cross)
