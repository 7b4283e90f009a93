"""Experience replay: each step also trains on a batch from the memory."""

import torch
from torch import Tensor

from camels_ext.memory import ReplayBatch
from camels_train.experiments.methods._margin import MarginMethod
from camels_train.experiments.methods.base import Batch, Losses


class ExperienceReplay(MarginMethod):
    def losses(self, batch: Batch) -> Losses:
        if len(self.memory) == 0:
            return super().losses(batch)
        replay = self.memory.sample(self.options.replay_batch)
        joined = self.model.embed(self.augment(torch.cat([batch.x, replay.x])))
        z, z_replay = joined.split([len(batch.x), len(replay.x)])
        logits = self.for_training(self.model.logits(z_replay), replay.task_ids)
        replayed = self.model.loss(logits, replay.y)
        current = self.model.loss(self.current_logits(batch, z), batch.y)
        losses = {"loss": current + replayed, "current": current, "replay": replayed}
        return losses | self.with_terms(losses["loss"], z, z_replay, replay)

    def current_logits(self, batch: Batch, z: Tensor) -> Tensor:
        return self.for_training(self.model.logits(z), batch.task)

    def with_terms(self, loss: Tensor, z: Tensor, z_replay: Tensor, replay: ReplayBatch) -> Losses:
        """The task losses' sum with a subclass's terms added, and those terms for the log."""
        return {"loss": loss}
