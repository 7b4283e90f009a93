"""From a tag's score to its probability, and the threshold from which a row has the tag."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_ext.head._calibration import squash, unsquash

# The bins are even in the squashed score, so they are finest near 0, where rare tags have theirs.
_LOWEST, _HIGHEST, _BINS = -2.0, 3.5, 200
# What is presumed until held-out rows show otherwise: this many scores between 0 and 0.8, whose
# chance of being right rises at this slope, and is even at this score.
_PRESUMED_SCORES, _USUAL_SLOPE, _USUAL_MIDDLE = 40, 10.0, 0.42
_BLUR = 2.5  # of a threshold, in bins, so that no single score decides it
_NEWTON_STEPS = 30


def _centres(like: Tensor) -> Tensor:
    return unsquash(_LOWEST + (_HIGHEST - _LOWEST) * (torch.arange(_BINS).to(like) + 0.5) / _BINS)


def counts_of(scores: Tensor, y: Tensor) -> Tensor:
    """Histograms of the scores: of the tags that the rows lack, and of those that they have."""
    bins = ((squash(scores) - _LOWEST) / (_HIGHEST - _LOWEST) * _BINS).long().clamp(0, _BINS - 1)
    return (bins + _BINS * y).flatten().bincount(minlength=2 * _BINS).view(2, _BINS).double()


@dataclass
class Tagging:
    counts: Tensor  # `counts_of` the held-out rows so far
    slope: Tensor  # a logit is slope * score + bias
    bias: Tensor
    threshold: Tensor  # the probability with the best micro F1

    @classmethod
    def empty(cls, device: torch.device) -> Self:
        return cls.of(torch.zeros(2, _BINS, dtype=torch.float64, device=device))

    @classmethod
    def of(cls, counts: Tensor) -> Self:
        scores = _centres(counts)
        widths = torch.gradient(scores)[0] * ((scores > 0) & (scores < 0.8))
        chances = torch.sigmoid(_USUAL_SLOPE * (scores - _USUAL_MIDDLE))
        presumed = torch.stack([1 - chances, chances]) * widths / widths.sum()
        wrong, right = counts + _PRESUMED_SCORES * presumed

        slope, bias = _logistic_fit(scores, wrong, right)
        bins = torch.arange(_BINS).to(counts)
        is_given = torch.sigmoid((bins - bins[:, None]) / _BLUR)  # by each threshold
        f1 = 2 * (is_given @ right) / (is_given @ (wrong + right) + right.sum())
        threshold = torch.sigmoid(slope * scores[f1.argmax()] + bias)
        return cls(counts, slope.float(), bias.float(), threshold.float())


def _logistic_fit(scores: Tensor, wrong: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """The slope and the bias, by Newton's method."""
    inputs = F.pad(scores[:, None], (0, 1), value=1)
    weights, totals = scores.new_zeros(2), wrong + right
    for _ in range(_NEWTON_STEPS):
        chances = torch.sigmoid(inputs @ weights)
        curvature = (inputs.T * totals * chances * (1 - chances)) @ inputs
        weights += torch.linalg.solve(curvature, inputs.T @ (right - totals * chances))
    # Scores that tell nothing must still keep their order.
    return weights[0].clamp(min=1e-2), weights[1]
