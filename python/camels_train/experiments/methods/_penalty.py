"""The base of the methods that tie important weights to their values after the last task."""

from collections.abc import Iterator

import torch
from torch import Tensor

from camels_train.config.options import option
from camels_train.data import Samples
from camels_train.experiments.methods._gradients import random_subset
from camels_train.experiments.methods.base import Batch, Losses, Method


class WeightPenalty(Method):
    class Options(Method.Options):
        strength: float = option(help="The penalty's weight.", at_least=0)
        decay: float = option(1.0, "Multiplies the earlier tasks' importance.", at_least=0)
        samples: int = option(1000, "How many of a task's samples measure importance.", at_least=0)

    saved = ("importance", "anchors")

    def setup(self) -> None:
        self.importance: dict[str, Tensor] = {}
        self.anchors: dict[str, Tensor] = {}

    def importances(self, samples: Samples, task: int) -> Iterator[dict[str, Tensor]]:
        """Each weight's importance, for one sample after another."""
        raise NotImplementedError

    def losses(self, batch: Batch) -> Losses:
        losses = super().losses(batch)
        if not self.anchors:
            return losses
        parts = [
            (self.importance[name] * (weight - self.anchors[name]).square()).sum()
            for name, weight in self.model.trainable().items()
        ]
        penalty = torch.stack(parts).sum()
        loss = losses["loss"] + self.options.strength * penalty
        return losses | {"loss": loss, "penalty": penalty}

    def end_task(self, samples: Samples, task: int) -> None:
        samples = random_subset(samples, self.options.samples)
        self.anchors = {name: w.detach().clone() for name, w in self.model.trainable().items()}
        totals = {name: torch.zeros_like(weight) for name, weight in self.anchors.items()}
        for of_one_sample in self.importances(samples, task):
            for name, importance in of_one_sample.items():
                totals[name] += importance
        for name, total in totals.items():
            earlier = self.options.decay * self.importance.get(name, 0)
            self.importance[name] = earlier + total / len(samples)
