"""What the training loop asks of a method."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional as F

from camels_train.config import Config
from camels_train.data import Samples
from camels_train.model import Classifier

# "loss" is trained on. The other entries are its parts, for the log.
Losses = dict[str, Tensor]


class Batch(NamedTuple):
    x: Tensor
    y: Tensor
    task: int


class Method:
    """Plain training on the current batch. A method overrides the steps that it changes."""

    def __init__(self, config: Config, model: Classifier) -> None:
        self.config = config
        self.model = model

    def losses(self, batch: Batch) -> Losses:
        current = F.cross_entropy(self.model(batch.x, batch.task), batch.y)
        return {"loss": current, "current": current}

    def diagnose(self, batch: Batch) -> dict[str, float]:
        """Measurements for the results file, taken at a task's end, before `end_task`."""
        return {}

    def end_task(self, samples: Samples, task: int) -> None:
        """Called once the task has been learned, with its training data."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what `state_dict` returned."""
