"""Target layer regularisation (Mazur et al. 2021).

After each task, a small generator learns the distribution of what the head is given. Later tasks
must keep to that distribution, by the Cramér-Wold distance. No sample is stored.
"""

import math

import torch
from torch import Tensor

from camels_train.config.options import option
from camels_train.data import Samples
from camels_train.experiments.methods import _generators
from camels_train.experiments.methods.base import Batch, Losses, Method

_NOISE, _HIDDEN = 8, 128


def cramer_wold(x: Tensor, y: Tensor) -> Tensor:
    """The squared distance of two samples' smoothed densities, averaged over all projections.

    This is the closed form of Knop et al. 2020 for many dimensions, with Silverman's bandwidth.
    """
    with torch.autocast(x.device.type, enabled=False):
        points = torch.cat([x, y]).float()
        smoothing = points.detach().var().clamp(min=1e-12) * (4 / (3 * len(x))) ** 0.4
        points = points - points.detach().mean(dim=0)  # or close points' distances would cancel
        lengths = points.square().sum(dim=1)
        squared = (lengths[:, None] + lengths - 2 * points @ points.T).clamp(min=0)
        kernel = (smoothing + squared / max(2 * points.shape[1] - 3, 1)).rsqrt()
        signs = torch.cat([kernel.new_full((len(z),), s / len(z)) for z, s in [(x, 1), (y, -1)]])
        distance: Tensor = signs @ kernel @ signs / (2 * math.sqrt(math.pi))
    return distance


class TargetLayerRegularisation(Method):
    class Options(Method.Options):
        strength: float = option(1.0, "The distance's weight.", at_least=0)
        generator_steps: int = option(1000, "The generator's steps after each task.", at_least=1)

    saved = ("generator", "is_fitted")

    def setup(self) -> None:
        widths = _NOISE, _HIDDEN, _HIDDEN, self.model.head.in_features
        self.generator = _generators.perceptron(*widths).to(self.model.device)
        self.is_fitted = False

    def _generate(self, count: int) -> Tensor:
        made = self.generator(_generators.noise(count, _NOISE, self.model.device))
        return self.model.for_head(made)

    def losses(self, batch: Batch) -> Losses:
        if not self.is_fitted:
            return super().losses(batch)
        z = self.model.embed(self.augment(batch.x))
        current = self.model.loss(self.model.classify(z, batch.task), batch.y)
        with torch.no_grad():
            generated = self._generate(_generators.BATCH)
        distance = cramer_wold(self.model.for_head(z), generated)
        loss = current + self.options.strength * distance
        return {"loss": loss, "current": current, "distance": distance}

    def end_task(self, samples: Samples, task: int) -> None:
        targets = self.model.for_head(self.model.snapshot_of(samples))

        def loss() -> Tensor:
            rows = _generators.random_rows(len(targets), _generators.BATCH, targets.device)
            return cramer_wold(self._generate(len(rows)), targets[rows])

        _generators.fit(self.generator, self.options.generator_steps, loss)
        self.is_fitted = True
