"""Elastic weight consolidation (Kirkpatrick et al. 2017), in its online form (Schwarz et al. 2018).

A weight's importance is its diagonal entry of the Fisher information.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_train.data import Samples
from camels_train.methods._gradients import sample_gradients
from camels_train.methods._penalty import WeightPenalty


class ElasticWeightConsolidation(WeightPenalty):
    defaults = {"strength": 30.0}

    def importances(self, samples: Samples, task: int) -> Iterator[dict[str, Tensor]]:
        # The Fisher information takes labels from the model's own distribution, not the data's.
        with torch.no_grad():
            beliefs = self.model.classify(self.model.snapshot(samples.x), task).softmax(dim=1)
        drawn = Samples(samples.x, beliefs.cpu().multinomial(1)[:, 0].to(beliefs.device))
        for gradients in sample_gradients(self.model, drawn, task, F.cross_entropy):
            yield {name: gradient.square() for name, gradient in gradients.items()}
