"""The base of the methods that store samples."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from camels_ext.memory import ReplayMemory
from camels_train import seeding
from camels_train.config.settings import MemorySettings
from camels_train.data import Samples
from camels_train.experiments.methods.base import Batch, Method
from camels_train.experiments.models.classifier import Classifier

# The memory that the papers of the online methods use.
RESERVOIR = {"memory": "reservoir", "memory_fill": "step", "memory_draw": "uniform"}


class MemoryMethod(Method):
    """Keeps a memory filled and saved, as the run's settings say. A subclass replays from it.

    Call the base's `end_step` and `end_task` from your own, since they do the storing.

    Attributes:
        memory: A `camels_ext.memory.ReplayMemory`, on the model's device.
    """

    class Options(Method.Options, MemorySettings):
        pass

    def __init__(
        self,
        model: Classifier,
        options: Any,
        seed: int,
        augmentation: Callable[[Tensor], Tensor] | None,
    ) -> None:
        super().__init__(model, options, seed, augmentation)
        balances = {"reservoir": "none", "forgetting": "task-class"}
        balance: Any = balances.get(options.memory, options.memory)
        self.memory = ReplayMemory(
            options.buffer,
            balance=balance,
            draw=options.memory_draw,
            seed=seeding.derive_seed(seed, "memory"),
        ).to(model.device)

    def reference(self, x: Tensor) -> Tensor:
        """What is stored beside each sample, as its ``z_ref``: a row of numbers."""
        return self.model.snapshot(x)

    def _step_reference(self, batch: Batch) -> Tensor | Callable[[Tensor], Tensor]:
        return self.reference

    def end_step(self, batch: Batch) -> None:
        if self.options.memory_fill == "step":
            self.memory.add(batch.x, batch.y, self._step_reference(batch), batch.task)

    def end_task(self, samples: Samples, task: int) -> None:
        if self.options.memory == "forgetting" and len(self.memory) > 0:
            self.memory.reallocate(self._drift_of_tasks_before(task))
        if self.options.memory_fill == "task":
            cover = self.options.memory_select == "coverage"
            for part in samples.chunks():
                self.memory.add(part.x, part.y, self.reference, task, cover=cover)

    def _drift_of_tasks_before(self, task: int) -> dict[int, float]:
        # Accuracy on samples that are replayed stays near 100%, and would show no forgetting.
        x, _, stored, tasks = self.memory.contents()
        drift = (1 - F.cosine_similarity(self.reference(x), stored)).clamp(min=0)
        earlier = [old for old in tasks.unique().tolist() if old != task]
        return {old: drift[tasks == old].mean().item() for old in earlier}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"memory": self.memory.state_dict(copy=False)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.memory.load_state_dict(state["memory"])
