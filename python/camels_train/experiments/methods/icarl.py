"""iCaRL (Rebuffi et al. 2017).

Each output is a sigmoid. New classes learn their labels, and old ones the answers of the model as
it was after the last task. Herding chooses the exemplars, and their class means classify.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_train.config.options import changed
from camels_train.copying import copy_of
from camels_train.data import Samples
from camels_train.experiments.methods.base import Batch, Losses
from camels_train.experiments.methods.memory_method import MemoryMethod
from camels_train.experiments.models.classifier import Classifier

_OWN_MEMORY = {"memory": "task-class", "memory_fill": "task", "memory_select": "random"}


def herd(z: Tensor, count: int) -> Tensor:
    """Rows in an order in which each one brings the mean of those so far nearest to that of all."""
    offsets = z - z.mean(dim=0)
    costs, total = offsets.square().sum(dim=1), torch.zeros_like(z[0])
    picks = torch.empty(min(count, len(z)), dtype=torch.int64)
    for index in range(len(picks)):
        picks[index] = pick = (costs + 2 * (offsets @ total)).argmin()
        total, costs[pick] = total + offsets[pick], math.inf
    return picks


class Icarl(MemoryMethod):
    defaults = {"classifier": "prototype"}
    ignores = tuple(_OWN_MEMORY)
    saved = ("teacher", "old", "present")

    def __init__(
        self,
        model: Classifier,
        options: Any,
        seed: int,
        augmentation: Callable[[Tensor], Tensor] | None,
    ) -> None:
        super().__init__(model, changed(options, **_OWN_MEMORY), seed, augmentation)

    def setup(self) -> None:
        self.teacher: Classifier | None = None
        # The classes of earlier tasks, and those that this task has shown so far.
        self.old = self.model.head.weight.new_zeros(self.model.head.out_features, dtype=torch.bool)
        self.present = self.old.clone()

    def losses(self, batch: Batch) -> Losses:
        x, y, count = batch.x, batch.y, len(batch.y)
        if len(self.memory) > 0:
            replay = self.memory.sample(self.options.replay_batch)
            x, y = torch.cat([x, replay.x]), torch.cat([y, replay.y])
        x, present = self.augment(x), self.present.index_fill(0, batch.y, True)
        logits = self.model(x).float()
        targets = torch.zeros_like(logits).scatter_(1, y[:, None], 1.0)
        if self.teacher is not None:
            answers = self.teacher.logits(self.teacher.snapshot(x)).float().sigmoid()
            is_taught = self.old.repeat(len(x), 1)
            is_taught[:count] &= ~present  # a class that returns has labels on the new rows
            added = len(self.old) - answers.shape[1]
            targets = torch.where(is_taught, F.pad(answers, (0, added)), targets)
        known = self.old | present
        errors = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        by_row = (errors * known).sum(dim=1) / known.sum()
        return {"loss": by_row.mean(), "current": by_row[:count].mean()}

    def end_step(self, batch: Batch) -> None:
        self.present.index_fill_(0, batch.y, True)

    def end_task(self, samples: Samples, task: int) -> None:
        self.teacher = copy_of(self.model).requires_grad_(False)
        self.old, self.present = self.old | self.present, torch.zeros_like(self.old)
        if self.memory.capacity > 0:
            self._store_exemplars(samples, task)

    def _store_exemplars(self, samples: Samples, task: int) -> None:
        """An exemplar's reference is its place in the herding. The latest places leave first."""
        held = [self.memory.contents()] if len(self.memory) > 0 else []
        z, labels = F.normalize(self.model.snapshot_of(samples)).cpu(), samples.y.cpu()
        groups = [(labels == label).nonzero()[:, 0] for label in labels.unique()]
        earlier_groups = sum(int((each.z_ref == 0).sum()) for each in held)
        room = math.ceil(self.memory.capacity / (earlier_groups + len(groups)))
        picks = [rows[herd(z[rows], room)] for rows in groups]
        new = samples.take(torch.cat(picks).to(samples.y.device))
        new_places = torch.cat([torch.arange(len(rows)) for rows in picks])[:, None].float()
        entering = new.x, new.y, new_places.to(new.y.device), torch.full_like(new.y, task)
        x, y, places, tasks = map(torch.cat, zip(*held, entering, strict=True))
        kept = places[:, 0].argsort(stable=True)[: self.memory.capacity]
        self.memory.resize(0)
        self.memory.resize(self.options.buffer)
        for number in tasks[kept].unique().tolist():
            rows = kept[tasks[kept] == number]
            self.memory.add(x[rows], y[rows], places[rows], number)

    def add_outputs(self, count: int) -> None:
        self.old, self.present = (F.pad(mask, (0, count)) for mask in (self.old, self.present))
