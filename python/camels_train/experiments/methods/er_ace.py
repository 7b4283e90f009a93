"""Replay with asymmetric cross-entropy (Caccia et al. 2022).

The current batch's loss leaves out the earlier classes that the batch lacks, so new data cannot
push them down. Only replayed samples set old classes against new ones.
"""

import math

import torch
from torch import Tensor

from camels_train.experiments.methods.base import Batch
from camels_train.experiments.methods.er import ExperienceReplay
from camels_train.experiments.methods.memory_method import RESERVOIR


class AsymmetricReplay(ExperienceReplay):
    defaults = RESERVOIR
    saved = ("seen",)

    def setup(self) -> None:
        super().setup()
        outputs = self.model.head.out_features
        self.seen = torch.zeros(outputs, dtype=torch.bool, device=self.model.device)

    def current_logits(self, batch: Batch, z: Tensor) -> Tensor:
        absent = self.seen.index_fill(0, batch.y, False)
        return super().current_logits(batch, z).masked_fill(absent, -math.inf)

    def end_step(self, batch: Batch) -> None:
        super().end_step(batch)
        self.seen.index_fill_(0, batch.y, True)

    def add_outputs(self, count: int) -> None:
        self.seen = torch.cat([self.seen, self.seen.new_zeros(count)])
