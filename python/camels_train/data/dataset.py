"""Samples held as tensors."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from camels_train import seeding
from camels_train.errors import UserError


@dataclass(frozen=True)
class Samples:
    x: Tensor  # images are (n, channels, height, width), in the type they were stored in
    y: Tensor
    tasks: Tensor | None = None  # only where the samples are not all of one task

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: Tensor) -> "Samples":
        tasks = None if self.tasks is None else self.tasks[rows]
        return Samples(self.x.index_select(0, rows), self.y.index_select(0, rows), tasks)

    def to(self, device: torch.device) -> "Samples":
        tasks = None if self.tasks is None else self.tasks.to(device)
        return Samples(self.x.to(device), self.y.to(device), tasks)

    def hold_out(self, share: float) -> tuple["Samples", "Samples"]:
        """The rest, and ``share`` of each class. The same for every seed, so that runs compare."""
        order = torch.randperm(len(self), generator=seeding.generator(0, "hold out"))
        held = torch.zeros(len(self), dtype=torch.bool)
        for label in self.y.unique():
            rows = order[self.y[order] == label]
            held[rows[: min(max(round(share * len(rows)), 1), len(rows) - 1)]] = True
        if not held.any():
            raise UserError("No class has two samples, so none can be held out for scoring.")
        return self.take((~held).nonzero()[:, 0]), self.take(held.nonzero()[:, 0])


@dataclass(frozen=True)
class Dataset:
    train: Samples
    test: Samples
    class_names: list[str]
    input_scale: float  # inputs are divided by this on their way into the encoder

    def with_validation(self, share: float) -> "Dataset":
        train, validation = self.train.hold_out(share)
        return replace(self, train=train, test=validation)
