"""Replay with asymmetric cross-entropy (Caccia et al. 2022).

The current batch's loss leaves out the earlier classes that the batch lacks, so new data cannot
push them down. Only replayed samples set old classes against new ones.
"""

import math

import torch
from torch import Tensor

from camels_train.config import Config
from camels_train.methods._base import Batch
from camels_train.methods._memory import RESERVOIR
from camels_train.methods.er import ExperienceReplay
from camels_train.model import Classifier


class AsymmetricReplay(ExperienceReplay):
    defaults = RESERVOIR
    saved = (*ExperienceReplay.saved, "seen")

    def __init__(self, config: Config, model: Classifier) -> None:
        super().__init__(config, model)
        self.seen = torch.zeros(model.head.out_features, dtype=torch.bool, device=model.device)

    def current_logits(self, batch: Batch, z_current: Tensor) -> Tensor:
        absent = self.seen.index_fill(0, batch.y, False)
        return super().current_logits(batch, z_current).masked_fill(absent, -math.inf)

    def end_step(self, batch: Batch) -> None:
        super().end_step(batch)
        self.seen.index_fill_(0, batch.y, True)

    def add_outputs(self, count: int) -> None:
        super().add_outputs(count)
        self.seen = torch.cat([self.seen, self.seen.new_zeros(count)])


METHOD = AsymmetricReplay
