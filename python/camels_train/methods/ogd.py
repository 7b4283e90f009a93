"""Orthogonal gradient descent (Farajtabar et al. 2020), in its ground-truth-logit form.

After each task it stores the gradients of some samples' true logits. Later steps are projected off
their span, so that to first order those logits do not move.

A linear layer's gradient for one sample is an outer product, so each stored gradient is kept as two
factors for each weight. That is exact, and far smaller than an explicit orthonormal basis.
"""

import torch
from torch import Tensor

from camels_train.config import Config
from camels_train.data import Samples
from camels_train.devices import in_float64
from camels_train.methods._base import Batch, Method
from camels_train.methods._gradients import PLAIN_SGD, random_subset, sample_gradients
from camels_train.model import Classifier


def _true_logit(logits: Tensor, label: Tensor) -> Tensor:
    return logits.gather(1, label[:, None]).sum()


def _factors(gradients: Tensor) -> list[Tensor]:
    """Left and right factors of each sample's gradient. Any other weight counts as a single row."""
    if gradients.ndim != 3:
        return [gradients.new_ones(len(gradients), 1), gradients.flatten(1)]
    longest = gradients.norm(dim=2).argmax(dim=1)
    right = torch.nn.functional.normalize(gradients[torch.arange(len(gradients)), longest], dim=1)
    return [(gradients @ right[:, :, None])[:, :, 0], right]


class OrthogonalGradientDescent(Method):
    defaults = {**PLAIN_SGD, "directions": 200}
    saved = ("factors", "whitening")

    def __init__(self, config: Config, model: Classifier) -> None:
        super().__init__(config, model)
        self.factors: dict[str, list[Tensor]] = {}
        self.whitening = torch.empty(0)  # turns the stored gradients into an orthonormal basis

    def adjust_gradients(self, batch: Batch) -> None:
        if not self.factors:
            return
        gradients = {n: w.grad for n, w in self.model.named_parameters() if w.grad is not None}
        overlaps = [
            torch.linalg.vecdot(left, right @ gradients[name].reshape(left.shape[1], -1).T)
            for name, (left, right) in self.factors.items()
        ]
        amounts = self.whitening @ (torch.stack(overlaps).sum(dim=0) @ self.whitening)
        for name, (left, right) in self.factors.items():
            gradients[name] -= ((left.T * amounts) @ right).view(gradients[name].shape)

    def end_task(self, samples: Samples, task: int) -> None:
        samples = random_subset(samples, self.options["directions"])
        for gradients in sample_gradients(self.model, samples, task, _true_logit):
            for name, new in gradients.items():
                parts = [self.factors[name]] if name in self.factors else []
                self.factors[name] = [torch.cat(f) for f in zip(*parts, _factors(new), strict=True)]
        exact = ([in_float64(factor) for factor in pair] for pair in self.factors.values())
        grams = [(left @ left.T) * (right @ right.T) for left, right in exact]
        energies, axes = torch.linalg.eigh(torch.stack(grams).sum(dim=0))
        independent = energies > 1e-9 * energies[-1]
        whitening = axes[:, independent] / energies[independent].sqrt()
        self.whitening = whitening.float().to(self.model.device)


METHOD = OrthogonalGradientDescent
