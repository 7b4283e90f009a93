"""Experience replay: each step also trains on a batch from the memory."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_ext.memory import ReplayBatch, ReplayMemory
from camels_train import seeding
from camels_train.config import Config
from camels_train.data import Samples
from camels_train.methods._base import Batch, Losses, Method
from camels_train.model import Classifier


class ExperienceReplay(Method):
    def __init__(self, config: Config, model: Classifier) -> None:
        super().__init__(config, model)
        self.memory = ReplayMemory(config.buffer, seed=seeding.derive_seed(config.seed, "memory"))
        self.memory.to(model.device)

    def losses(self, batch: Batch) -> Losses:
        if len(self.memory) == 0:
            return super().losses(batch)
        replay = self.memory.sample(self.config.replay_batch)
        z = self.model.embed(torch.cat([batch.x, replay.x]))
        z_current, z_replay = z.split([len(batch.y), len(replay.y)])
        return self.replay_losses(batch, z_current, replay, z_replay)

    def replay_losses(
        self, batch: Batch, z_current: Tensor, replay: ReplayBatch, z_replay: Tensor
    ) -> Losses:
        current = F.cross_entropy(self.model.classify(z_current, batch.task), batch.y)
        replayed = F.cross_entropy(self.model.classify(z_replay, replay.task_ids), replay.y)
        return {"loss": current + replayed, "current": current, "replay": replayed}

    def end_task(self, samples: Samples, task: int) -> None:
        self.memory.add(samples.x, samples.y, self.model.snapshot, task)

    def state_dict(self) -> dict[str, Any]:
        return {"memory": self.memory.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.memory.load_state_dict(state["memory"])


METHOD = ExperienceReplay
