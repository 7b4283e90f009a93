"""Averaged gradient episodic memory (Chaudhry et al. 2019).

Where the gradient opposes that of a batch from the memory, the opposing part is removed.
"""

import torch

from camels_train.experiments.methods._gradients import (
    PLAIN_SGD,
    gradient_of,
    read_gradient,
    write_gradient,
)
from camels_train.experiments.methods.base import Batch
from camels_train.experiments.methods.memory_method import MemoryMethod


class AveragedGem(MemoryMethod):
    defaults = PLAIN_SGD

    def adjust_gradients(self, batch: Batch) -> None:
        if len(self.memory) == 0:
            return
        x, y, _, tasks = self.memory.sample(self.options.replay_batch)
        remembered = gradient_of(self.task_loss(x, y, tasks), self.model)
        gradient = read_gradient(self.model)
        square = (remembered @ remembered).clamp(min=torch.finfo(remembered.dtype).tiny)
        opposed = (gradient @ remembered).clamp(max=0) / square
        write_gradient(self.model, gradient - opposed * remembered)
