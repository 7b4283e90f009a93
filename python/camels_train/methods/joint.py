"""The upper bound: for each task, a fresh model learns all tasks so far at once."""

import torch

from camels_train.data import Samples
from camels_train.methods._base import Method
from camels_train.scenarios import Scenario


class Joint(Method):
    restarts = True

    def training_data(self, scenario: Scenario, task: int) -> Samples:
        parts = [seen.train() for seen in scenario.tasks[: task + 1]]
        return Samples(
            torch.cat([part.x for part in parts]),
            torch.cat([part.y for part in parts]),
            torch.cat([torch.full_like(part.y, index) for index, part in enumerate(parts)]),
        )


METHOD = Joint
