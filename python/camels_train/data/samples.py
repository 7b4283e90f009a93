"""Labelled samples, held as tensors or read on demand."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from camels_ext.transfer import to_device
from camels_train import seeding
from camels_train.data import scratch
from camels_train.errors import UserError

_VALUES_PER_CHUNK = 2**26


@dataclass(frozen=True)
class Samples:
    """Has ``x``, ``y`` and a length. Where ``x`` may not fit in memory, use `take` or `chunks`."""

    held: Tensor  # the inputs; or with `read`, a key for each
    y: Tensor
    tasks: Tensor | None = None  # only where the samples are not all of one task
    read: Callable[[Tensor], Tensor] | None = None  # gives the inputs for some keys

    @classmethod
    def of(cls, read: Callable[[Tensor], Tensor], y: Tensor, is_lazy: bool) -> "Samples":
        """``read`` gives the inputs of some rows."""
        rows = torch.arange(len(y))
        return cls(rows, y, read=read) if is_lazy else cls(read(rows), y)

    @classmethod
    def holding(cls, x: scratch.AnyArray, y: Tensor) -> "Samples":
        if isinstance(x, scratch.DiskArray):
            return cls.of(partial(tensor_of, x), y, is_lazy=True)
        return cls(torch.from_numpy(x), y)

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Tensor) -> Tensor:
        """The inputs of some rows."""
        return self.take(rows).x

    @property
    def x(self) -> Tensor:
        return self.held if self.read is None else self.read(self.held.cpu()).to(self.y.device)

    @property
    def classes(self) -> Tensor:
        """Samples with a numeric target count as one class."""
        return torch.zeros_like(self.y, dtype=torch.int64) if self.y.is_floating_point() else self.y

    def subset(self, rows: Tensor) -> "Samples":
        """Reads nothing."""
        tasks = None if self.tasks is None else self.tasks[rows]
        return Samples(
            self.held.index_select(0, rows), self.y.index_select(0, rows), tasks, self.read
        )

    def where(self, mask: Tensor) -> "Samples":
        return self.subset(mask.nonzero()[:, 0])

    def take(self, rows: Tensor) -> "Samples":
        """Those rows, with their inputs in memory."""
        chosen = self.subset(rows)
        if self.read is None:
            return chosen
        return replace(chosen, held=chosen.x, read=None)

    def chunks(self, values: int = _VALUES_PER_CHUNK) -> Iterator["Samples"]:
        """All of the samples in order, in parts that fit in memory."""
        rows = torch.arange(len(self), device=self.y.device)
        size = max(values // math.prod(self.take(rows[:1]).x.shape), 1)
        if self.read is None and len(self) <= size:
            yield self
        else:
            yield from map(self.take, rows.split(size))

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Samples":
        if (read := self.read) is None:
            return replace(self, held=function(self.held))
        return replace(self, read=lambda keys: function(read(keys)))

    def to(self, device: torch.device) -> "Samples":
        tasks = None if self.tasks is None else self.tasks.to(device)
        return Samples(self.held.to(device), self.y.to(device), tasks, self.read)

    def send(self, device: torch.device) -> "Samples":
        """Like `to`, for one batch, which must not wait for the device."""
        if self.y.device == device:
            return self
        tasks = None if self.tasks is None else to_device(self.tasks, device)
        return Samples(to_device(self.held, device), to_device(self.y, device), tasks, self.read)

    def hold_out(self, share: float, latest: bool = False) -> tuple["Samples", "Samples"]:
        """The rest, and ``share`` of each task's classes, or the last of each task's rows.

        They are the same for every seed.
        """
        if latest:
            order, groups = (
                torch.arange(len(self)).flip(0),
                torch.zeros(len(self), dtype=torch.int64),
            )
        else:
            order = torch.randperm(len(self), generator=seeding.generator(0, "hold out"))
            groups = self.classes
        groups = groups if self.tasks is None else self.tasks * (groups.max() + 1) + groups
        order = order[groups[order].argsort(stable=True)]
        held = torch.zeros(len(self), dtype=torch.bool)
        for rows in order.split([size for size in groups.bincount().tolist() if size]):
            held[rows[: min(max(round(share * len(rows)), 1), len(rows) - 1)]] = True
        if not held.any():
            raise UserError(
                "No class or stage has two samples, so none can be held out for scoring."
            )
        return self.where(~held), self.where(held)


def tensor_of(x: scratch.AnyArray, rows: Tensor) -> Tensor:
    return torch.from_numpy(x[rows.numpy()])


def mix_tasks(parts: Sequence[Samples]) -> Samples:
    """One set, in which each part's position is its task."""
    y = torch.cat([part.y for part in parts])
    tasks = torch.cat([torch.full_like(part.y, index) for index, part in enumerate(parts)])
    if parts[0].read is None:
        return Samples(torch.cat([part.x for part in parts]), y, tasks)
    rows = torch.cat([torch.arange(len(part)) for part in parts])

    def read(keys: Tensor) -> Tensor:
        return torch.cat([parts[int(tasks[key])].take(rows[key, None]).x for key in keys])

    return Samples(torch.arange(len(y)), y, tasks, read)
