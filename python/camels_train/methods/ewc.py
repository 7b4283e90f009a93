"""Elastic weight consolidation (Kirkpatrick et al. 2017), in its online form (Schwarz et al. 2018).

A weight's importance is its diagonal entry of the Fisher information.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_train.data import Samples
from camels_train.methods._gradients import sample_gradients
from camels_train.methods._penalty import WeightPenalty


class ElasticWeightConsolidation(WeightPenalty):
    defaults = {"strength": 30.0, "decay": 1.0, "samples": 1000}

    def summed_importance(self, samples: Samples, task: int) -> dict[str, Tensor]:
        # The Fisher information takes labels from the model's own distribution, not the data's.
        with torch.no_grad():
            beliefs = self.model.classify(self.model.snapshot(samples.x), task).softmax(dim=1)
        drawn = Samples(samples.x, beliefs.cpu().multinomial(1)[:, 0].to(beliefs.device))
        totals: dict[str, Tensor] = {}
        for gradients in sample_gradients(self.model, drawn, task, F.cross_entropy):
            totals = {
                name: totals.get(name, 0) + g.square().sum(0) for name, g in gradients.items()
            }
        return totals


METHOD = ElasticWeightConsolidation
