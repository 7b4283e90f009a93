"""What a solved head answers with: its outputs, and how well it knows an input."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_ext.head import _balancing, _calibration, _solving
from camels_ext.head._features import CONSTANT, take
from camels_ext.head._sums import Sums

TRAINED, ALL = slice(1), slice(2)  # of the sums' parts
_SCORE_SHARE = 0.5  # what the best class's score counts for, beside the nearness of a mean
_MOST_WHITENED = 127  # inputs. Embeddings have more, and gain nothing from it.
_SHRINKAGE = 0.1  # of a covariance, toward its mean variance


class Options(NamedTuple):
    target: str
    balance: bool
    normalize: bool
    drifts: bool
    uses_cosines: bool


@dataclass
class Solution:
    weights: Tensor  # (D, outputs)
    offsets: Tensor  # (outputs,): -inf for a class that has no rows
    # Of the linear features: the mean row of each class that has rows, or for numbers that of all.
    # Empty if the head was stored without them.
    means: Tensor
    # Multiplies a row's difference from a mean, so that its length is 1 for a typical row. It is a
    # matrix or one number. For unit rows it is empty, as their cosine is taken.
    metric: Tensor

    @classmethod
    def of(
        cls, inverse: _solving.Inverse, sums: Sums, parts: slice, linear: int, options: Options
    ) -> Self:
        """From those parts of the sums. ``linear`` is the number of linear features."""
        cross, sizes = sums.cross[parts].sum(dim=0), sums.sizes[parts].sum(dim=0)
        if options.target == "numbers":
            offsets = _solving.target_means(sums)
            weights = inverse.for_numbers(offsets)
        else:
            offsets = torch.zeros_like(sizes).masked_fill_(sizes == 0, -math.inf)
            weights = inverse.times_cross
            if options.balance and options.target == "tags":
                weights = weights * _balancing.rarities(sizes) ** _balancing.FOR_RARITY
            elif options.balance and options.uses_cosines:
                weights = _with_cosines(inverse, sums, parts)
            elif options.balance:
                weights = _balancing.as_if_of_one_size(weights, cross, sizes)
        means, metric = centres(sums, parts, linear, options)
        return cls(weights.float().contiguous(), offsets.float(), means, metric)

    def logits(self, scores: Tensor, sharpness: Tensor | float) -> Tensor:
        return sharpness * _calibration.squash(scores) + self.offsets

    def known(self, features: Tensor, scores: Tensor | None) -> Tensor:
        """The nearness of the nearest mean, plus a share of the best class's score."""
        rows = features[:, -1 - self.means.shape[1] : -1] / CONSTANT
        if self.metric.numel():
            is_matrix = self.metric.ndim == 2
            rows, means = (
                each @ self.metric if is_matrix else each * self.metric
                for each in (rows, self.means)
            )
            closest = (means.square().sum(dim=1) - 2 * rows @ means.T).amin(dim=1)
            nearness = -(closest + rows.square().sum(dim=1)).clamp(min=0).sqrt()
        else:
            nearness = (rows @ F.normalize(self.means).T).amax(dim=1)
        if scores is None:
            return nearness
        # Far from all rows, a score can grow without limit.
        return nearness + _SCORE_SHARE * scores.amax(dim=1).clamp(max=1)

    def widened(self, outputs: int) -> Self:
        missing = (0, outputs - len(self.offsets))
        offsets = F.pad(self.offsets, missing, value=-math.inf)
        return replace(self, weights=F.pad(self.weights, missing), offsets=offsets)

    def taken(self, features: Tensor) -> Self:
        """For the features at those places. It knows no means until the next fit."""
        weights = take(self.weights, features, 0)
        return replace(self, weights=weights, means=self.means[:0], metric=self.means[:0])


def _with_cosines(inverse: _solving.Inverse, sums: Sums, parts: slice) -> Tensor:
    """The rows of dropped classes count as one more, so that dropping moves no other answer."""
    cross, sizes = sums.cross[parts].sum(dim=0), sums.sizes[parts].sum(dim=0)

    def with_the_rest(each: Tensor, total: Tensor) -> Tensor:
        return torch.cat([each, total[..., None] - each.sum(dim=-1, keepdim=True)], dim=-1)

    return _balancing.with_cosines(
        with_the_rest(inverse.times_cross, inverse.for_ones()),
        with_the_rest(cross, sums.totals()[parts].sum(dim=0)),
        with_the_rest(sizes, sums.rows[parts].sum()),
    )[:, :-1]


def centres(sums: Sums, parts: slice, linear: int, options: Options) -> tuple[Tensor, Tensor]:
    """`Solution.means` and `Solution.metric`."""
    # The spread about the means needs each row to belong to one of them, and tags overlap.
    has_one = options.target == "numbers" or (options.target == "tags" and not options.normalize)
    totals = sums.totals()[:, :, None] if has_one else sums.cross
    totals = totals[parts, -1 - linear :].sum(dim=0).T / CONSTANT
    totals = totals[totals[:, -1] > 1e-100]
    weights, means = totals[:, -1:], totals[:, :-1] / totals[:, -1:]
    if options.normalize or len(means) == 0:
        return means.float(), means.new_empty(0).float()

    # Rows whose class was dropped count about the origin, which only blurs the metric a little.
    total, count = sums.totals()[parts, -1].sum() / CONSTANT, float(sums.rows[parts].sum())
    if linear > _MOST_WHITENED:
        squares = sums.diagonals()[parts, -1 - linear : -1].sum() / CONSTANT**2
        spread = (squares - (weights * means.square()).sum()) / total
        return means.float(), spread.clamp(min=1e-4).rsqrt().float()
    moments = sums.corner(linear + 1)[parts, :-1, :-1].sum(dim=0) / CONSTANT**2
    variances, axes = torch.linalg.eigh((moments - (weights * means).T @ means) / total)
    variances = variances.clamp(min=0)
    shrunk = variances + (_SHRINKAGE + linear / count) * variances.mean().clamp(min=1e-4 / linear)
    spread = (variances / shrunk).sum().clamp(min=1)
    return means.float(), (axes / (shrunk * spread).sqrt()).float()
