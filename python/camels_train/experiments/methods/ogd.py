"""Orthogonal gradient descent (Farajtabar et al. 2020), in its ground-truth-logit form.

After each task it stores the gradients of some samples' true logits. Later steps are projected off
their span, so that to first order those logits do not move.

A linear layer that sees one vector for each sample has an outer product as its gradient, which is
kept as two factors. That is exact, and far smaller than an explicit orthonormal basis.
"""

import torch
from torch import Tensor

from camels_train.config.options import option
from camels_train.data import Samples
from camels_train.experiments.methods._gradients import (
    PLAIN_SGD,
    in_float64,
    random_subset,
    sample_gradients,
)
from camels_train.experiments.methods.base import Batch, Method

_ROUNDING = 1e-4  # of a gradient's length


def _true_logit(logits: Tensor, label: Tensor) -> Tensor:
    return (logits if label.is_floating_point() else logits.gather(1, label[:, None])).sum()


def _factors(gradient: Tensor) -> list[Tensor]:
    """An outer product's two factors, each as a row. Otherwise 1, and the flat gradient."""
    if gradient.ndim == 2:
        right = torch.nn.functional.normalize(gradient[gradient.norm(dim=1).argmax()], dim=0)
        left = gradient @ right
        if (gradient - left.outer(right)).norm() <= _ROUNDING * gradient.norm():
            return [left[None], right[None]]
    return [gradient.new_ones(1, 1), gradient.reshape(1, -1)]


def _stacked(pairs: list[list[Tensor]]) -> list[Tensor]:
    """One weight's factors for many samples. If any is kept whole, all are."""
    if len({left.shape[1] for left, _ in pairs}) > 1:
        whole = ((left[:, :, None] * right[:, None]).flatten(1) for left, right in pairs)
        pairs = [[rows.new_ones(len(rows), 1), rows] for rows in whole]
    return [torch.cat(side) for side in zip(*pairs, strict=True)]


class OrthogonalGradientDescent(Method):
    class Options(Method.Options):
        directions: int = option(200, "The gradients to store for each task.", at_least=0)

    defaults = PLAIN_SGD
    saved = ("factors", "whitening")

    def setup(self) -> None:
        self.factors: dict[str, list[Tensor]] = {}
        self.whitening = torch.empty(0)  # turns the stored gradients into an orthonormal basis

    def adjust_gradients(self, batch: Batch) -> None:
        if not self.factors:
            return
        gradients = self.model.gradients()
        overlaps = [
            torch.linalg.vecdot(left, right @ gradients[name].reshape(left.shape[1], -1).T)
            for name, (left, right) in self.factors.items()
        ]
        amounts = self.whitening @ (torch.stack(overlaps).sum(dim=0) @ self.whitening)
        for name, (left, right) in self.factors.items():
            gradients[name] -= ((left.T * amounts) @ right).view(gradients[name].shape)

    def end_task(self, samples: Samples, task: int) -> None:
        samples = random_subset(samples, self.options.directions)
        pairs = {name: [earlier] for name, earlier in self.factors.items()}
        for gradients in sample_gradients(self.model, samples, task, _true_logit):
            for name, gradient in gradients.items():
                pairs.setdefault(name, []).append(_factors(gradient))
        self.factors = {name: _stacked(own) for name, own in pairs.items()}
        exact = ([in_float64(factor) for factor in pair] for pair in self.factors.values())
        grams = [(left @ left.T) * (right @ right.T) for left, right in exact]
        energies, axes = torch.linalg.eigh(torch.stack(grams).sum(dim=0))
        independent = energies > 1e-9 * energies[-1]
        whitening = axes[:, independent] / energies[independent].sqrt()
        self.whitening = whitening.float().to(self.model.device)
