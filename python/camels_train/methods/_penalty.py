"""The base of the methods that tie important weights to their values after the last task."""

import torch
from torch import Tensor

from camels_train.config import Config
from camels_train.data import Samples
from camels_train.methods._base import Batch, Losses, Method
from camels_train.methods._gradients import random_subset
from camels_train.model import Classifier


class WeightPenalty(Method):
    saved = ("importance", "anchors")

    def __init__(self, config: Config, model: Classifier) -> None:
        super().__init__(config, model)
        self.importance: dict[str, Tensor] = {}
        self.anchors: dict[str, Tensor] = {}

    def summed_importance(self, samples: Samples, task: int) -> dict[str, Tensor]:
        raise NotImplementedError

    def losses(self, batch: Batch) -> Losses:
        losses = super().losses(batch)
        if not self.anchors:
            return losses
        parts = [
            (self.importance[name] * (weight - self.anchors[name]).square()).sum()
            for name, weight in self.model.named_parameters()
        ]
        penalty = torch.stack(parts).sum()
        loss = losses["loss"] + self.options["strength"] * penalty
        return losses | {"loss": loss, "penalty": penalty}

    def end_task(self, samples: Samples, task: int) -> None:
        samples = random_subset(samples, self.options["samples"])
        for name, total in self.summed_importance(samples, task).items():
            earlier = self.options["decay"] * self.importance.get(name, 0)
            self.importance[name] = earlier + total / len(samples)
        self.anchors = {name: w.detach().clone() for name, w in self.model.named_parameters()}
