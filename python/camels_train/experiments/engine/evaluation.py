"""Scoring a model on a scenario's test data."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_ext.memory import ReplayMemory
from camels_ext.replay import evaluating
from camels_train import seeding
from camels_train.data import Samples
from camels_train.experiments.models.classifier import Classifier
from camels_train.experiments.scenarios import Scenario

_PROBE_SIZE = 200


def class_prototypes(z: Tensor, y: Tensor, classes: int) -> Tensor:
    """Each class's mean unit embedding, scaled to unit length. A class with no sample has zeros."""
    return F.normalize(F.one_hot(y, classes).T.to(z.dtype) @ F.normalize(z))


def scorer(model: Classifier, memory: ReplayMemory | None) -> Callable[[Tensor], Tensor]:
    """Logits from embeddings: by the head, or with a memory by its prototypes (Lemma 5)."""
    if memory is None:
        return model.logits
    x, y, *_ = memory.contents()
    prototypes = class_prototypes(model.snapshot(x), y, model.head.out_features)
    return functools.partial(_by_prototypes, prototypes, model.logit_scale)


def _by_prototypes(prototypes: Tensor, scale: float, z: Tensor) -> Tensor:
    unseen = ~prototypes.any(dim=1)
    return (scale * F.normalize(z) @ prototypes.T).masked_fill(unseen, -math.inf)


@torch.no_grad()
def scores(
    model: Classifier, scenario: Scenario, prototypes_from: ReplayMemory | None
) -> list[float]:
    """Each task's accuracy, or its mean absolute error in the target's own units."""
    score, row = scorer(model, prototypes_from), []
    for index, task in enumerate(scenario.tasks):
        with evaluating(model.head):
            outputs = model.restrict(score(model.snapshot_of(task.test)), index)
        if target := model.embed.inputs.target:
            row.append(float((outputs.cpu()[:, 0] - task.test.y).abs().double().mean()) * target[1])
        else:
            row.append(int((outputs.argmax(dim=1).cpu() == task.test.y).sum()) / len(task.test))
    return row


def probe(samples: Samples) -> Samples:
    """A fixed subset, sorted by class, whose embeddings a run keeps for its report."""
    rows = torch.randperm(len(samples), generator=seeding.generator(0, "probe"))[:_PROBE_SIZE]
    return samples.take(rows[samples.y[rows].argsort(stable=True)])


def embed_probe(model: Classifier, samples: Samples) -> Tensor:
    return F.normalize(model.snapshot(probe(samples).x.to(model.device))).cpu()
