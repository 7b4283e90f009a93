"""Gradient episodic memory (Lopez-Paz and Ranzato 2017).

The gradient becomes the nearest one that opposes no earlier task's gradient on its stored samples.
"""

import torch
from scipy.optimize import nnls
from torch import Tensor

from camels_ext.transfer import to_device
from camels_train.config.options import option
from camels_train.experiments.methods._gradients import (
    PLAIN_SGD,
    gradient_of,
    in_float64,
    read_gradient,
    write_gradient,
)
from camels_train.experiments.methods.base import Batch
from camels_train.experiments.methods.memory_method import MemoryMethod

# Keeps the problem well posed once a task's stored samples are fitted and its gradient vanishes.
_RIDGE = 1e-3


def _multipliers(gram: Tensor, overlaps: Tensor, margin: float) -> Tensor:
    """The paper's dual: v >= margin that minimises v'Gv / 2 + overlaps'v, as least squares."""
    gram = gram + _RIDGE * torch.eye(len(gram))
    factor = torch.linalg.cholesky(gram)
    slope = overlaps + margin * gram.sum(dim=1)
    target = -torch.linalg.solve_triangular(factor, slope[:, None], upper=False)[:, 0]
    return margin + torch.from_numpy(nnls(factor.T.numpy(), target.numpy())[0])


def _rows_of_other_tasks(tasks: Tensor, current: int) -> dict[int, Tensor]:
    # Found on the CPU, since each mask on a device would wait for it.
    on_cpu = tasks.cpu()
    return {
        task: to_device((on_cpu == task).nonzero()[:, 0], tasks.device)
        for task in on_cpu.unique().tolist()
        if task != current
    }


class Gem(MemoryMethod):
    class Options(MemoryMethod.Options):
        margin: float = option(0.5, "The least multiple of a task's gradient to add.", at_least=0)

    defaults = PLAIN_SGD
    ignores = ("replay_batch", "memory_draw")  # each step takes the whole memory

    def adjust_gradients(self, batch: Batch) -> None:
        if len(self.memory) == 0:
            return
        x, y, _, tasks = self.memory.contents()
        earlier = _rows_of_other_tasks(tasks, batch.task)
        if not earlier:
            return
        losses = (self.task_loss(x[rows], y[rows], task) for task, rows in earlier.items())
        remembered = torch.stack([gradient_of(loss, self.model) for loss in losses])
        gradient = read_gradient(self.model)
        overlaps = (remembered @ gradient).cpu().double()
        if (overlaps < 0).any() and overlaps.isfinite().all():
            exact = in_float64(remembered)
            multipliers = _multipliers((exact @ exact.T).cpu(), overlaps, self.options.margin)
            multipliers = to_device(multipliers.to(gradient.dtype), gradient.device)
            write_gradient(self.model, gradient + multipliers @ remembered)
