"""Hierarchical variational continual learning (Hihn and Braun 2022).

Each layer is a mixture of experts with Gaussian weights. The loss keeps the experts and the gates
near those of the previous task, makes the gates decisive, and keeps the experts apart.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from camels_train.config.options import option
from camels_train.data import Samples
from camels_train.experiments.methods.base import Batch, Losses, Method
from camels_train.experiments.models.mixtures import Mixture, with_mixtures

_Weights = dict[str, Tensor]


def _expert_divergence(layer: Mixture, prior: _Weights) -> Tensor:
    """The mean KL divergence of the layer's weights from the prior's."""
    log_ratio = layer.log_spread - prior["log_spread"]
    shift = (layer.weight - prior["weight"]).square().flatten(1).mean(dim=1)
    in_spreads = shift * (-2 * prior["log_spread"]).exp()
    return ((in_spreads + (2 * log_ratio).exp() - 1) / 2 - log_ratio).mean()


def _gate_divergence(log_chances: Tensor, features: Tensor, prior: _Weights) -> Tensor:
    before = F.linear(features, prior["gate.weight"], prior["gate.bias"]).float().log_softmax(dim=1)
    return (log_chances.exp() * (log_chances - before)).sum(dim=1).mean()


def _entropy(log_chances: Tensor) -> Tensor:
    """That of each input's choice, plus that of the batch's: a task should use few experts."""
    of_batch = log_chances.logsumexp(dim=0).log_softmax(dim=0)
    return -(log_chances.exp() * log_chances).sum(dim=1).mean() - (of_batch.exp() * of_batch).sum()


def _diversity(layer: Mixture) -> Tensor:
    """The determinant of a kernel on the experts' Wasserstein distances: 0 if two are alike."""
    parts = (each.reshape(layer.experts, -1) for each in (layer.weight, layer.log_spread.exp()))
    distances = sum((each[:, None] - each).square().mean(dim=2) for each in parts)
    determinant: Tensor = torch.linalg.det((-distances / layer.size.square()).exp())
    return determinant


class HierarchicalVariationalLearning(Method):
    class Options(Method.Options):
        experts: int = option(2, "The experts of each layer.", at_least=1, below=65)
        expert_beta: float = option(0.1, "The weight of the experts' divergence.", at_least=0)
        gate_beta: float = option(0.1, "The weight of the gates' divergence.", at_least=0)
        diversity: float = option(0.01, "The weight of both diversity terms.", at_least=0)

    saved: ClassVar[tuple[str, ...]] = ("priors",)

    @classmethod
    def _convert_layers(cls, module: nn.Module, options: Any) -> nn.Module:
        return with_mixtures(module, options.experts)

    def setup(self) -> None:
        self._layers = [part for part in self.model.modules() if isinstance(part, Mixture)]
        # The first task's are wide and centred on 0, and say nothing of the gates.
        self.priors: list[_Weights] = [
            {"weight": torch.zeros_like(layer.size), "log_spread": layer.size.log()}
            for layer in self._layers
        ]

    @contextlib.contextmanager
    def _watching_gates(self) -> Iterator[dict[nn.Module, tuple[Tensor, Tensor]]]:
        """Each gate's inputs and log-probabilities, with a row for each choice that it made."""
        seen = {}

        def record(gate: nn.Module, inputs: tuple[Tensor], logits: Tensor) -> None:
            seen[gate] = inputs[0].flatten(0, -2), logits.flatten(0, -2).float().log_softmax(dim=1)

        with contextlib.ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(layer.gate.register_forward_hook(record))
            yield seen

    def task_losses(self, batch: Batch) -> Losses:
        return super().losses(batch)

    def losses(self, batch: Batch) -> Losses:
        with self._watching_gates() as seen:
            losses = self.task_losses(batch)
        experts = gates = diversity = torch.zeros((), device=self.model.device)
        for layer, prior in zip(self._layers, self.priors, strict=True):
            if layer.gate not in seen:
                continue
            features, log_chances = seen[layer.gate]
            experts = experts + _expert_divergence(layer, prior)
            diversity = diversity + _entropy(log_chances) - _diversity(layer)
            if "gate.weight" in prior:
                gates = gates + _gate_divergence(log_chances, features, prior)
        weights = self.options
        added = weights.expert_beta * experts + weights.gate_beta * gates
        loss = losses["loss"] + added + weights.diversity * diversity
        return losses | {"loss": loss, "experts": experts, "gates": gates, "diversity": diversity}

    def end_task(self, samples: Samples, task: int) -> None:
        self.priors = [
            {name: weight.detach().clone() for name, weight in layer.named_parameters()}
            for layer in self._layers
        ]
