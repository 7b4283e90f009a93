"""Elastic weight consolidation (Kirkpatrick et al. 2017), in its online form (Schwarz et al. 2018).

A weight's importance is its diagonal entry of the Fisher information.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_train.data import Samples
from camels_train.experiments.methods._gradients import sample_gradients
from camels_train.experiments.methods._penalty import WeightPenalty


def _half_squared_error(outputs: Tensor, y: Tensor) -> Tensor:
    return (outputs[:, 0] - y).square().sum() / 2


class ElasticWeightConsolidation(WeightPenalty):
    defaults = {"strength": 30.0}

    def importances(self, samples: Samples, task: int) -> Iterator[dict[str, Tensor]]:
        # The Fisher information takes labels from the model's own distribution, not the data's.
        with torch.no_grad():
            outputs = self.model.classify(self.model.snapshot(samples.x), task)
        loss: Callable[[Tensor, Tensor], Tensor]
        if self.model.is_numeric:  # a normal distribution of unit variance
            drawn, loss = outputs.cpu() + torch.randn(outputs.shape), _half_squared_error
        else:
            drawn, loss = outputs.softmax(dim=1).cpu().multinomial(1), F.cross_entropy
        labelled = Samples(samples.x, drawn[:, 0].to(outputs.device))
        for gradients in sample_gradients(self.model, labelled, task, loss):
            yield {name: gradient.square() for name, gradient in gradients.items()}
