"""The base of the methods that train on replayed labels, and so can give old classes a margin."""

from typing import Any

from torch import Tensor

from camels_ext.margin import OldClassMargin
from camels_train.config.settings import MarginSettings
from camels_train.data import Samples
from camels_train.experiments.methods.base import Batch
from camels_train.experiments.methods.memory_method import MemoryMethod


class MarginMethod(MemoryMethod):
    class Options(MemoryMethod.Options, MarginSettings):
        pass

    def setup(self) -> None:
        self.margin = OldClassMargin()
        self._strength = 0 if self.model.is_numeric else self.options.old_class_margin

    def for_training(self, logits: Tensor, task: Tensor | int) -> Tensor:
        if self._strength:
            logits = self.margin.lower(logits, self._strength)
        return self.model.restrict(logits, task)

    def end_step(self, batch: Batch) -> None:
        if self._strength:
            self.margin.count(batch.y, self.model.head.out_features)
        super().end_step(batch)

    def end_task(self, samples: Samples, task: int) -> None:
        super().end_task(samples, task)
        if len(self.memory) > 0:
            self.margin.end_task(dict(enumerate(samples.classes.bincount().tolist())), self.memory)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"margin": self.margin.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.margin.load_state_dict(state["margin"], self.memory)
