"""What held-out rows have shown: how sharp the logits may be, and how well inputs are known."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

_KNEE = 0.1
_USUAL_SHARPNESS, _PULL_TO_USUAL = 2.5, 2.0
_CANDIDATES = 129
_LEAST_DISCOUNT = 1e-3
_LEAST_LEFT = 0.05  # of the losses, for a difference of them to be believed
_FEWEST_KNOWN, _MOST_KNOWN = 20, 1024


def _candidates(like: Tensor) -> Tensor:
    return _USUAL_SHARPNESS * torch.logspace(-2, 2, _CANDIDATES).to(like)


def squash(scores: Tensor) -> Tensor:
    """A score estimates a probability, so above the noise its logarithm is a logit."""
    return torch.asinh(scores / _KNEE)


def unsquash(squashed: Tensor) -> Tensor:
    return _KNEE * torch.sinh(squashed)


def losses_of(logits: Tensor, y: Tensor) -> Tensor:
    """The rows' summed cross-entropy at each candidate sharpness."""
    if len(y) == 0:
        return logits.new_zeros(_CANDIDATES).double()
    each = [F.cross_entropy(logits * factor, y, reduction="sum") for factor in _candidates(logits)]
    return torch.stack(each).double()


@dataclass
class Calibration:
    sharpness: Tensor
    losses: Tensor  # of the held-out rows so far, at each candidate sharpness
    oldest_share: Tensor  # what the first of those rows still count for
    known: Tensor  # a sample of their `known`, in rising order
    known_weights: Tensor  # 0 for a place that is free

    @classmethod
    def empty(cls, device: torch.device) -> Self:
        ones = torch.ones(_CANDIDATES, dtype=torch.float64, device=device)
        free = torch.zeros(_MOST_KNOWN, dtype=torch.float32, device=device)
        return cls(ones[0].float(), 0 * ones, ones[0].clone(), free, free.clone())

    def discounted(self, for_losses: float, for_known: float) -> Self:
        return replace(
            self,
            losses=for_losses * self.losses,
            oldest_share=for_losses * self.oldest_share,
            known_weights=max(for_known, _LEAST_DISCOUNT) * self.known_weights,
        )

    def with_losses(self, losses: Tensor) -> Self:
        """A weak prior decides where the rows cannot: if they are few, or none of them is wrong."""
        losses, candidates = self.losses + losses, _candidates(losses)
        prior = _PULL_TO_USUAL * (candidates / _USUAL_SHARPNESS).log().square()
        return replace(self, losses=losses, sharpness=candidates[(losses + prior).argmin()].float())

    def without_losses(self, losses: Tensor) -> Self:
        """Those of rows that are taken out. They are today's, so only near what was added."""
        left = self.losses - self.oldest_share * losses
        return replace(self, losses=left * (left >= _LEAST_LEFT * self.losses).all())

    def with_known(self, known: Tensor, weights: Tensor) -> Self:
        known, weights = torch.cat([self.known, known]), torch.cat([self.known_weights, weights])
        known, order = known[weights > 0].sort()
        weights = weights[weights > 0][order]
        if len(known) > _MOST_KNOWN:  # half as many stand for them all
            shares = (1 + torch.arange(_MOST_KNOWN // 2).to(known)) / (1 + _MOST_KNOWN // 2)
            known = _quantiles(known, weights, shares)
            weights = torch.ones_like(known) * weights.sum() / len(known)
        free = (0, _MOST_KNOWN - len(known))
        return replace(self, known=F.pad(known, free), known_weights=F.pad(weights, free))

    def without_known(self, known: Tensor, share: float) -> Self:
        """They are this ``share`` of all held-out rows. The sample loses as much, near them."""
        weights = self.known_weights.clone()
        count = min(round(share * int((weights > 0).sum())), len(known))
        places = ((torch.arange(count) + 0.5) * len(known) / max(count, 1)).long()
        for value in known.sort().values[places]:
            weights[(self.known - value).abs().masked_fill(weights == 0, torch.inf).argmin()] = 0
        return replace(self, known_weights=weights)

    def plus(self, other: "Calibration") -> Self:
        oldest_share = self.oldest_share.minimum(other.oldest_share)
        joined = replace(self, losses=self.losses + other.losses, oldest_share=oldest_share)
        return joined.with_known(other.known, other.known_weights)

    def threshold(self, rate: float) -> float | None:
        is_used = self.known_weights > 0
        if is_used.sum() < _FEWEST_KNOWN:
            return None
        known, weights = self.known[is_used], self.known_weights[is_used]
        return float(_quantiles(known, weights, known.new_tensor([rate])))


def _quantiles(values: Tensor, weights: Tensor, shares: Tensor) -> Tensor:
    """A further value falls below the lowest of n with a chance of 1 / (n + 1)."""
    margin = weights.mean() / 2
    ranks = (weights.cumsum(dim=0) - weights / 2 + margin) / (weights.sum() + 2 * margin)
    above = torch.searchsorted(ranks, shares).clamp(1, len(ranks) - 1)
    across = (shares - ranks[above - 1]) / (ranks[above] - ranks[above - 1]).clamp(min=1e-20)
    between = torch.lerp(values[above - 1], values[above], across.clamp(0, 1))
    # Below the lowest, the chance is taken to halve with each third of a deviation.
    halvings = (ranks[0] / shares).log2().clamp(min=0)
    return between - halvings * values.std() / 3
