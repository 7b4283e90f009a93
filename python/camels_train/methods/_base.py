"""What the training loop asks of a method."""

from typing import Any, ClassVar, NamedTuple

from torch import Tensor
from torch.nn import functional as F

from camels_ext.memory import ReplayMemory
from camels_train.augment import crop_and_flip
from camels_train.config import Config
from camels_train.data import Samples
from camels_train.model import Classifier
from camels_train.scenarios import Scenario

# "loss" is trained on. The other entries are its parts, for the log.
Losses = dict[str, Tensor]


class Batch(NamedTuple):
    x: Tensor  # as stored: a method augments it where it trains on it
    y: Tensor
    task: Any  # an int, or one for each sample where `training_data` mixes tasks


class Method:
    """Plain training on the current batch. A method overrides the steps that it changes."""

    # The method's own options, and any flags whose usual default does not suit it.
    defaults: ClassVar[dict[str, Any]] = {}
    # The attributes that a checkpoint keeps: tensors, or lists and dicts of them.
    saved: ClassVar[tuple[str, ...]] = ()
    # Whether each task starts from the initial weights.
    restarts: ClassVar[bool] = False

    memory: ReplayMemory | None = None

    def __init__(self, config: Config, model: Classifier) -> None:
        self.config = config
        self.options = config.options
        self.model = model

    def augment(self, x: Tensor) -> Tensor:
        return x if self.config.augment == "none" else crop_and_flip(x)

    def task_loss(self, x: Tensor, y: Tensor, task: Tensor | int) -> Tensor:
        return F.cross_entropy(self.model(self.augment(x), task), y)

    def training_data(self, scenario: Scenario, task: int) -> Samples:
        return scenario.tasks[task].train()

    def losses(self, batch: Batch) -> Losses:
        current = self.task_loss(*batch)
        return {"loss": current, "current": current}

    def adjust_gradients(self, batch: Batch) -> None:
        """Called between backward and the optimiser's step."""

    def end_step(self, batch: Batch) -> None:
        """Called after the optimiser's step."""

    def diagnose(self, batch: Batch) -> dict[str, float]:
        """Measurements for the results file, taken at a task's end, before `end_task`."""
        return {}

    def end_task(self, samples: Samples, task: int) -> None:
        """Called once the task has been learned, with its training data."""

    def add_outputs(self, count: int) -> None:
        """Called where the loaded state is that of a head with `count` fewer outputs."""

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in self.saved}
        return state if self.memory is None else state | {"memory": self.memory.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self.saved:
            setattr(self, name, _moved(state[name], self.model))
        if self.memory is not None:
            self.memory.load_state_dict(state["memory"])


def _moved(value: Any, model: Classifier) -> Any:
    if isinstance(value, dict):
        return {key: _moved(item, model) for key, item in value.items()}
    if isinstance(value, list):
        return [_moved(item, model) for item in value]
    return value.to(model.device)
