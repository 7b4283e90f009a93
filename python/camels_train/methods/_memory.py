"""The base of the methods that store samples."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_ext.memory import ReplayMemory
from camels_train import seeding
from camels_train.config import Config
from camels_train.data import Samples
from camels_train.methods._base import Batch, Method
from camels_train.model import Classifier

# The memory that the papers of the online methods use.
RESERVOIR = {"memory": "reservoir", "memory_fill": "step", "memory_draw": "uniform"}


class MemoryMethod(Method):
    memory: ReplayMemory
    saved: ClassVar[tuple[str, ...]] = ("margins", "class_sizes")

    def __init__(self, config: Config, model: Classifier) -> None:
        super().__init__(config, model)
        balance = {"reservoir": "none", "forgetting": "task-class"}.get(
            config.memory, config.memory
        )
        policy: dict[str, Any] = {"balance": balance, "draw": config.memory_draw}
        seed = seeding.derive_seed(config.seed, "memory")
        self.memory = ReplayMemory(config.buffer, seed=seed, **policy).to(model.device)
        self.margins = torch.zeros(model.head.out_features, device=model.device)
        self.class_sizes = torch.zeros_like(self.margins)

    def for_training(self, logits: Tensor, task: Tensor | int) -> Tensor:
        """An old class has few samples to speak for it, so it has to win by a margin."""
        if self.config.old_class_margin:
            logits = logits - self.margins
        return self.model.restrict(logits, task)

    def reference(self, x: Tensor) -> Tensor:
        """What is stored beside each sample."""
        return self.model.snapshot(x)

    def step_reference(self, batch: Batch) -> Tensor | Callable[[Tensor], Tensor]:
        return self.reference

    def end_step(self, batch: Batch) -> None:
        if self.config.old_class_margin:
            self.margins.index_fill_(0, batch.y, 0)
        if self.config.memory_fill == "step":
            self.memory.add(batch.x, batch.y, self.step_reference(batch), batch.task)

    def end_task(self, samples: Samples, task: int) -> None:
        if self.config.memory == "forgetting" and len(self.memory) > 0:
            self.memory.reallocate(self._drift_of_tasks_before(task))
        if self.config.memory_fill == "task":
            cover = self.config.memory_select == "coverage"
            for part in samples.chunks():
                self.memory.add(part.x, part.y, self.reference, task, cover=cover)
        self.class_sizes += samples.y.bincount(minlength=len(self.margins))
        if self.config.old_class_margin and len(self.memory) > 0:
            stored = self.memory.contents().y.bincount(minlength=len(self.margins))
            shrinkage = (self.class_sizes / stored.clamp(min=1)).clamp(min=1)
            self.margins = self.config.old_class_margin * shrinkage.log()

    def add_outputs(self, count: int) -> None:
        self.margins = F.pad(self.margins, (0, count))
        self.class_sizes = F.pad(self.class_sizes, (0, count))

    def _drift_of_tasks_before(self, task: int) -> dict[int, float]:
        # Accuracy on samples that are replayed stays near 100%, and would show no forgetting.
        x, _, stored, tasks = self.memory.contents()
        drift = (1 - F.cosine_similarity(self.reference(x), stored)).clamp(min=0)
        earlier = [old for old in tasks.unique().tolist() if old != task]
        return {old: drift[tasks == old].mean().item() for old in earlier}
