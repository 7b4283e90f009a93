"""From the ridge scores of classes to logits whose softmax can be believed."""

import torch
from torch import Tensor
from torch.nn import functional as F

_KNEE = 0.1
_USUAL_SHARPNESS, _PULL_TO_USUAL = 2.5, 2.0
CANDIDATES = 129


def _candidates(like: Tensor) -> Tensor:
    return _USUAL_SHARPNESS * torch.logspace(-2, 2, CANDIDATES).to(like)


def squash(scores: Tensor) -> Tensor:
    """A score estimates a probability, so above the noise its logarithm is a logit."""
    return torch.asinh(scores / _KNEE)


def losses(logits: Tensor, y: Tensor) -> Tensor:
    """The rows' summed cross-entropy at each candidate sharpness."""
    each = [F.cross_entropy(logits * factor, y, reduction="sum") for factor in _candidates(logits)]
    return torch.stack(each).double()


def best_sharpness(summed_losses: Tensor) -> float:
    """A weak prior decides where the rows cannot: if they are few, or none of them is wrong."""
    candidates = _candidates(summed_losses)
    prior = _PULL_TO_USUAL * (candidates / _USUAL_SHARPNESS).log().square()
    return float(candidates[(summed_losses + prior).argmin()])
