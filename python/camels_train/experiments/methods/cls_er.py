"""CLS-ER: replay with complementary learning systems (Arani et al. 2022).

Two moving averages follow the model, a plastic one quickly and a stable one slowly. A replayed
sample's logits are held to those of the average that knows it better. The stable one predicts.
"""

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim.swa_utils import get_ema_multi_avg_fn

from camels_ext.memory import ReplayBatch
from camels_train.config.options import option
from camels_train.copying import copy_of
from camels_train.experiments.methods.base import Batch, Losses
from camels_train.experiments.methods.memory_method import RESERVOIR, MemoryMethod
from camels_train.experiments.models.classifier import Classifier


class ComplementaryReplay(MemoryMethod):
    class Options(MemoryMethod.Options):
        consistency: float = option(0.15, "The weight of matching an average.", at_least=0)
        decay: float = option(
            0.99, "The share of an average that an update keeps.", at_least=0, below=1
        )
        stable_rate: float = option(0.9, "A step's chance to update the stable one.", above=0)
        plastic_rate: float = option(1.0, "Likewise for the plastic one.", above=0)

    defaults = RESERVOIR
    saved = ("stable", "plastic", "steps")
    _predicts_with = "stable"

    def setup(self) -> None:
        # They stay in training mode, so that their BatchNorm learns from the replayed batches.
        self.stable, self.plastic = copy_of(self.model), copy_of(self.model)
        self.steps = 0

    def losses(self, batch: Batch) -> Losses:
        if len(self.memory) == 0:
            return super().losses(batch)
        replay = self.memory.sample(self.options.replay_batch)
        sizes, x = [len(batch.y), len(replay.y)], self.augment(torch.cat([batch.x, replay.x]))
        logits, replayed_logits = self.model(x).split(sizes)
        current = self.model.loss(self.model.restrict(logits, batch.task), batch.y)
        replayed = self.model.loss(self.model.restrict(replayed_logits, replay.task_ids), replay.y)
        matching = self.model.mismatch(replayed_logits, self._better_logits(x[sizes[0] :], replay))
        joined = (sizes[0] * current + sizes[1] * replayed) / len(x)
        loss = joined + self.options.consistency * matching
        return {"loss": loss, "current": current, "replay": replayed, "logits": matching}

    @torch.no_grad()
    def _better_logits(self, x: Tensor, replay: ReplayBatch) -> Tensor:
        def error(logits: Tensor) -> Tensor:
            if self.model.is_numeric:
                return F.l1_loss(logits[:, 0], replay.y, reduction="none")
            allowed = self.model.restrict(logits, replay.task_ids)
            return F.cross_entropy(allowed, replay.y, reduction="none")

        stable, plastic = self.stable(x), self.plastic(x)
        return torch.where((error(stable) < error(plastic))[:, None], stable, plastic)

    def end_step(self, batch: Batch) -> None:
        if min(len(self.memory), self.options.replay_batch) < 2:  # too few rows for BatchNorm
            for average in (self.stable, self.plastic):
                for own, current in zip(average.buffers(), self.model.buffers(), strict=True):
                    own.copy_(current)
        super().end_step(batch)
        for average in (self.stable, self.plastic):
            average.follow_scales(self.model)
        self.steps += 1
        update = get_ema_multi_avg_fn(min(1 - 1 / (self.steps + 1), self.options.decay))
        rates = {self.stable: self.options.stable_rate, self.plastic: self.options.plastic_rate}
        for average, rate in rates.items():
            if torch.rand(()) < rate:
                update(*([*each.trainable().values()] for each in (average, self.model)), None)

    def add_outputs(self, count: int) -> None:
        def grown(average: Classifier) -> Classifier:
            larger = copy_of(self.model)
            larger.inherit(average.state_dict())
            return larger

        self.stable, self.plastic = grown(self.stable), grown(self.plastic)
