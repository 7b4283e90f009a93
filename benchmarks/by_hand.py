"""Replay and DER++ as a user would write them from their papers, with one pass for each step."""

import random
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class ReplayByHand:
    """A reservoir that every step fills. With ``lambda_logits`` it is DER++, at a beta of 1."""

    def __init__(
        self,
        encoder: nn.Module,
        head: nn.Module,
        capacity: int,
        lambda_logits: float = 0.0,
        augment: Callable[[Tensor], Tensor] | None = None,
        replay_batch: int = 32,
    ) -> None:
        self.model, self.augment = nn.Sequential(encoder, head), augment
        self.capacity, self.replay_batch, self.alpha = capacity, replay_batch, lambda_logits
        self.stored: list[Tensor] = []
        self.seen = 0
        self.random = random.Random(int(torch.randint(2**31, ())))

    def observe(self, x: Tensor, y: Tensor) -> Tensor:
        held = min(self.seen, self.capacity)
        count = 0 if held == 0 else 2 if self.alpha else 1
        draws = [torch.randperm(held)[: self.replay_batch] for _ in range(count)]
        inputs = torch.cat([x, *(self.stored[0][rows] for rows in draws)])
        output = self.model(inputs if self.augment is None else self.augment(inputs))
        logits, *replayed = output.split([len(x), *map(len, draws)])
        loss = F.cross_entropy(logits, y)
        if draws:
            loss = loss + F.cross_entropy(replayed[0], self.stored[1][draws[0]])
        if draws and self.alpha:
            loss = loss + self.alpha * F.mse_loss(replayed[1], self.stored[2][draws[1]])
        self._offer([x, y, logits.detach()] if self.alpha else [x, y])
        return loss

    def _offer(self, parts: list[Tensor]) -> None:
        self.stored = self.stored or [p.new_empty(self.capacity, *p.shape[1:]) for p in parts]
        entering = {}
        for row in range(len(parts[0])):
            slot = self.seen if self.seen < self.capacity else self.random.randrange(self.seen + 1)
            self.seen += 1
            if slot < self.capacity:
                entering[slot] = row
        if entering:
            slots, rows = torch.tensor(list(entering)), torch.tensor(list(entering.values()))
            for stored, part in zip(self.stored, parts, strict=True):
                stored[slots] = part[rows]

    def end_task(self) -> None:
        """A reservoir needs no boundaries."""


class BalancedByHand:
    """Replay with stored logits, where one replayed batch serves both the labels and the logits.

    At a task's end each class gets equal room. Its samples are random, and their logits are taken
    in eval mode.
    """

    def __init__(
        self,
        encoder: nn.Module,
        head: nn.Module,
        capacity: int,
        lambda_logits: float,
        augment: Callable[[Tensor], Tensor] | None = None,
        replay_batch: int = 32,
    ) -> None:
        self.model, self.augment = nn.Sequential(encoder, head), augment
        self.capacity, self.replay_batch, self.alpha = capacity, replay_batch, lambda_logits
        self.batches: list[tuple[Tensor, Tensor]] = []
        self.classes: list[tuple[Tensor, Tensor, Tensor]] = []  # inputs, labels and logits
        self.stored: list[Tensor] = []

    def _logits(self, x: Tensor) -> Tensor:
        logits: Tensor = self.model(x if self.augment is None else self.augment(x))
        return logits

    def observe(self, x: Tensor, y: Tensor) -> Tensor:
        self.batches.append((x, y))
        if not self.stored:
            return F.cross_entropy(self._logits(x), y)
        rows = torch.randperm(len(self.stored[0]))[: self.replay_batch]
        x_old, y_old, stored = (part[rows] for part in self.stored)
        new, old = self._logits(torch.cat([x, x_old])).split([len(x), len(rows)])
        loss = F.cross_entropy(new, y) + F.cross_entropy(old, y_old)
        return loss + self.alpha * F.mse_loss(old, stored)

    @torch.no_grad()
    def end_task(self) -> None:
        x, y = map(torch.cat, zip(*self.batches, strict=True))
        labels = y.unique()
        room = self.capacity // (len(self.classes) + len(labels))
        self.model.eval()
        for label in labels:
            rows = (y == label).nonzero()[:room, 0]  # the first ones of a shuffled epoch
            self.classes.append((x[rows], y[rows], self.model(x[rows])))
        self.model.train()
        columns = zip(*self.classes, strict=True)
        self.stored = [torch.cat([part[:room] for part in column]) for column in columns]
        self.batches = []
