"""HVCL with generative replay (Hihn and Braun 2022).

After each task, a variational autoencoder learns its inputs beside those that it generated before.
Later steps replay generated inputs, with the answers that the model gave at that task's end.
"""

import math

import torch
from torch import Tensor, nn

from camels_ext.replay import evaluating
from camels_train.config.options import option
from camels_train.copying import copy_of
from camels_train.data import Samples
from camels_train.errors import UserError
from camels_train.experiments.methods import _generators
from camels_train.experiments.methods.base import Batch, Losses
from camels_train.experiments.methods.hvcl import HierarchicalVariationalLearning

_HIDDEN, _CODE = 400, 32


class _Autoencoder(nn.Module):
    """Of inputs as the encoder gets them, flattened."""

    bounds: Tensor  # the least and the greatest value that it has learned from

    def __init__(self, features: int) -> None:
        super().__init__()
        self.encoder = _generators.perceptron(features, _HIDDEN, _HIDDEN, 2 * _CODE)
        self.decoder = _generators.perceptron(_CODE, _HIDDEN, _HIDDEN, features)
        self.register_buffer("bounds", torch.tensor([math.inf, -math.inf]))

    @torch.no_grad()
    def generate(self, codes: Tensor) -> Tensor:
        x: Tensor = self.decoder(codes).float().clamp(*self.bounds)
        return x

    def loss(self, x: Tensor) -> Tensor:
        """The negative evidence bound, for a decoder whose noise has half the inputs' variance."""
        low, high = self.bounds
        self.bounds = torch.stack([x.min().minimum(low), x.max().maximum(high)])
        mean, log_variance = self.encoder(x).chunk(2, dim=1)
        codes = mean + (log_variance / 2).exp() * _generators.noise(len(x), _CODE, x.device)
        error = (self.decoder(codes) - x).square().sum() / x.var(dim=0).mean().clamp(min=1e-6)
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
        loss: Tensor = (error + divergence) / len(x)
        return loss


class WithGenerativeReplay(HierarchicalVariationalLearning):
    class Options(HierarchicalVariationalLearning.Options):
        generator_steps: int = option(1000, "The generator's steps after each task.", at_least=1)
        generated: int = option(10_000, "How many generated inputs replay draws from.", at_least=1)

    saved = (*HierarchicalVariationalLearning.saved, "autoencoder", "pool", "tasks_learned")

    def setup(self) -> None:
        super().setup()
        inputs = self.model.embed.inputs
        are_ids = inputs.dtype not in (None, "float32") and inputs.scale == 1
        if inputs.has_categories or are_ids:
            raise UserError(
                "--method hvcl-gr generates real numbers, and the model takes categories or "
                "integers, such as token ids."
            )
        self.autoencoder = _Autoencoder(math.prod(inputs.shape)).to(self.model.device)
        # Codes, answers and task ids. Keeping these spares a copy of the model, and its passes.
        self.pool: list[Tensor] = []
        self.tasks_learned = 0

    def _inputs_from(self, codes: Tensor) -> Tensor:
        inputs = self.model.embed.inputs
        return self.autoencoder.generate(codes).view(-1, *inputs.shape) * inputs.scale

    def task_losses(self, batch: Batch) -> Losses:
        if not self.pool:
            return super().task_losses(batch)
        rows = _generators.random_rows(len(self.pool[0]), len(batch.y), self.model.device)
        codes, y, tasks = (column[rows] for column in self.pool)
        joined = self.augment(torch.cat([batch.x.float(), self._inputs_from(codes)]))
        z, z_replay = self.model.embed(joined).chunk(2)
        current = self.model.loss(self.model.classify(z, batch.task), batch.y)
        replayed = self.model.loss(self.model.classify(z_replay, tasks), y)
        return {"loss": current + replayed, "current": current, "replay": replayed}

    def end_task(self, samples: Samples, task: int) -> None:
        super().end_task(samples, task)
        self.tasks_learned += 1
        self._fit_autoencoder(samples)
        count, device = self.options.generated, self.model.device
        codes = _generators.noise(count, _CODE, device)
        tasks = _generators.random_rows(self.tasks_learned, count, device)
        parts = map(self._inputs_from, codes.split(_generators.BATCH))
        with torch.no_grad(), evaluating(self.model):
            outputs = self.model.classify(torch.cat(list(map(self.model.snapshot, parts))), tasks)
        self.pool = [codes, outputs[:, 0] if self.model.is_numeric else outputs.argmax(1), tasks]

    def _fit_autoencoder(self, samples: Samples) -> None:
        earlier, device = copy_of(self.autoencoder), self.model.device
        real = max(_generators.BATCH // self.tasks_learned, 1)  # each task has an equal share

        def loss() -> Tensor:
            x = samples.take(_generators.random_rows(len(samples), real, device)).x
            recalled = earlier.generate(_generators.noise(_generators.BATCH - real, _CODE, device))
            scaled = self.model.embed.inputs.scaled(x).flatten(1)
            return self.autoencoder.loss(torch.cat([scaled, recalled]))

        _generators.fit(self.autoencoder, self.options.generator_steps, loss)
