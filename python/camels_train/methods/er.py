"""Experience replay: each step also trains on a batch from the memory."""

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_ext.memory import ReplayBatch
from camels_train.methods._base import Batch, Losses
from camels_train.methods._memory import MemoryMethod


class ExperienceReplay(MemoryMethod):
    def losses(self, batch: Batch) -> Losses:
        if len(self.memory) == 0:
            return super().losses(batch)
        replay = self.memory.sample(self.config.replay_batch)
        z = self.model.embed(self.augment(torch.cat([batch.x, replay.x])))
        z_current, z_replay = z.split([len(batch.y), len(replay.y)])
        return self.replay_losses(batch, z_current, replay, z_replay)

    def current_logits(self, batch: Batch, z_current: Tensor) -> Tensor:
        return self.for_training(self.model.logits(z_current), batch.task)

    def replay_losses(
        self, batch: Batch, z_current: Tensor, replay: ReplayBatch, z_replay: Tensor
    ) -> Losses:
        current = F.cross_entropy(self.current_logits(batch, z_current), batch.y)
        logits = self.for_training(self.model.logits(z_replay), replay.task_ids)
        replayed = F.cross_entropy(logits, replay.y)
        return {"loss": current + replayed, "current": current, "replay": replayed}


METHOD = ExperienceReplay
