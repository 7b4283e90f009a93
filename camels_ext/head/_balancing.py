"""The weights under which classes count alike, whatever their sizes.

Ridge regression pushes similar classes apart as hard as it can. Where it fits its rows closely,
much of that is noise, and it is more accurate to compare a row with each class's mean: by their
cosine, after whitening the spread within the classes. Both follow from one factor of the sums.
"""

import math

import torch
from torch import Tensor

from camels_ext.head._features import CONSTANT
from camels_ext.head._products import product

_MOST_WEIGHT = 10  # of a row. With more, a class of a few rows would take many from the others.
# The cosines take over as the fit explains this share of the labels' variance. Among many classes
# it explains less, so they also do as the class means lie this many deviations from their centre.
_CLOSE_FIT, _FAR_APART = (0.6, 0.85), (3, 7)
_SPREAD_OF_MEANS = 0.01  # that is whitened too, which keeps the system well conditioned
# A few rows miss their class's mean, which lowers its cosines, and the penalty shrinks a rare tag's
# scores. So scores are multiplied by this power of the rarity.
FOR_RARITY = 0.1
_MOST_RARITY = 3  # of a class. With more, a few stray rows would take many from the others.
_NO_WEIGHT = 1e-100


def rarities(sizes: Tensor) -> Tensor:
    """How many times as large as each class a typical row's class is."""
    logs = sizes.clamp(min=1).log()
    return ((sizes * logs).sum() / sizes.sum().clamp(min=1) - logs).exp()


def with_cosines(solved: Tensor, cross: Tensor, sizes: Tensor) -> Tensor:
    """``solved`` has the plain ridge weights, (G + penalty)⁻¹ cross."""
    totals = cross[-1] / CONSTANT  # the weight of each class's rows
    has_rows = (sizes > 0) & (totals > _NO_WEIGHT)
    weights = solved.clone()
    solved, cross, sizes, totals = (each[..., has_rows] for each in (solved, cross, sizes, totals))
    if len(sizes) < 2:
        return weights

    shares = totals / totals.sum()
    unexplained = totals.sum() - (solved * cross).sum()
    closeness = float(1 - unexplained / (totals * (1 - shares)).sum())
    distance = math.sqrt((len(sizes) - 1) * max(closeness, 0) / max(1 - closeness, 1e-9))
    of_cosines = max(_ramp(closeness, *_CLOSE_FIT), _ramp(distance, *_FAR_APART))
    # Cosines know nothing of a class's weight, so they yield where classes are weighted or fade.
    of_cosines *= float((totals / sizes).min() / (totals / sizes).max())

    mixed = torch.zeros_like(solved)
    if of_cosines < 1:
        mixed += (1 - of_cosines) * as_if_of_one_size(solved, cross, sizes)
    if of_cosines > 0:
        mixed += of_cosines * _cosines(solved, cross, sizes, totals, closeness)
    weights[:, has_rows] = mixed
    return weights


def _ramp(value: float, start: float, end: float) -> float:
    return min(max((value - start) / (end - start), 0), 1)


def _with_means_added(solved: Tensor, cross: Tensor, gains: Tensor) -> Tensor:
    """What ``solved`` would be with cross · diag(gains) · crossᵀ added to the Gram matrix."""
    weighted = (cross * gains).T
    has_few_classes = len(gains) <= len(cross)  # the smaller of two equal systems is solved
    system = product(weighted, solved) if has_few_classes else product(solved, weighted)
    system.diagonal().add_(1)
    found: Tensor = torch.linalg.solve(system, solved, left=not has_few_classes)
    return found


def as_if_of_one_size(solved: Tensor, cross: Tensor, sizes: Tensor) -> Tensor:
    """The ridge weights had each class the typical size, and the same spread about its mean."""
    factors, totals = rarities(sizes).clamp(max=_MOST_WEIGHT), cross[-1] / CONSTANT
    gains = torch.where(totals > _NO_WEIGHT, (factors - 1) / totals, 0)
    return _with_means_added(solved, cross, gains) * factors


def _cosines(
    solved: Tensor, cross: Tensor, sizes: Tensor, totals: Tensor, closeness: float
) -> Tensor:
    """Scaled like ridge scores: they average 1 / classes, and reach 1 in a perfect fit.

    A row's own length is the same for all classes, so it is left out, and the scores are linear.
    """
    whitened = _with_means_added(solved, cross, (_SPREAD_OF_MEANS - 1) / totals) / totals
    means = cross / totals
    centre = means.mean(dim=1, keepdim=True)
    whitened = whitened - whitened.mean(dim=1, keepdim=True)
    lengths = ((means - centre) * whitened).sum(dim=0).clamp(min=0).sqrt()
    typical = (sizes * lengths).sum() / sizes.sum()
    scales = closeness * (1 - 1 / len(sizes)) / (typical * lengths.clamp(min=typical / 100))
    weights = whitened * scales * rarities(sizes).clamp(max=_MOST_RARITY) ** FOR_RARITY
    weights[-1] += (1 / len(sizes) - (centre * weights).sum(dim=0)) / CONSTANT
    return weights
