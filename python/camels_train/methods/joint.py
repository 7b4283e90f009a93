"""The upper bound: for each task, a fresh model learns all tasks so far at once."""

from camels_train.data.samples import Samples, mix_tasks
from camels_train.methods._base import Method
from camels_train.scenarios import Scenario


class Joint(Method):
    restarts = True

    def training_data(self, scenario: Scenario, task: int) -> Samples:
        return mix_tasks([seen.train() for seen in scenario.tasks[: task + 1]])


METHOD = Joint
