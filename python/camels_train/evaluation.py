"""Scoring a model on a scenario's test data."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_ext.memory import ReplayMemory
from camels_train import seeding
from camels_train.data import Samples
from camels_train.model import Classifier
from camels_train.scenarios import Scenario

_PROBE_SIZE = 200


def class_prototypes(z: Tensor, y: Tensor, classes: int) -> Tensor:
    """Each class's mean unit embedding, scaled to unit length. A class with no sample has zeros."""
    return F.normalize(F.one_hot(y, classes).T.to(z.dtype) @ F.normalize(z))


@torch.no_grad()
def accuracies(
    model: Classifier, scenario: Scenario, prototypes_from: ReplayMemory | None
) -> list[float]:
    """On every task: by the head, or with a memory by the nearest prototype (Lemma 5)."""
    prototypes = None
    if prototypes_from is not None:
        x, y, *_ = prototypes_from.contents()
        prototypes = class_prototypes(model.snapshot(x), y, scenario.outputs)
    row = []
    for index, task in enumerate(scenario.tasks):
        test = task.test.to(model.device)
        z = model.snapshot(test.x)
        if prototypes is None:
            scores = model.logits(z)
        else:
            scores = (z @ prototypes.T).masked_fill(~prototypes.any(dim=1), -math.inf)
        row.append(int((model.restrict(scores, index).argmax(dim=1) == test.y).sum()) / len(test))
    return row


def probe(samples: Samples) -> Samples:
    """A fixed subset, sorted by class, whose embeddings a run keeps for its report."""
    rows = torch.randperm(len(samples), generator=seeding.generator(0, "probe"))[:_PROBE_SIZE]
    return samples.take(rows[samples.y[rows].argsort(stable=True)])


def embed_probe(model: Classifier, samples: Samples) -> Tensor:
    return F.normalize(model.snapshot(probe(samples).x.to(model.device))).cpu()
