"""Letting an encoder learn under an anchor, with its closed-form head carried along."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from camels_ext import _checks
from camels_ext.head import RidgeHead
from camels_ext.losses import anchor_loss
from camels_ext.memory import ReplayMemory
from camels_ext.replay import call_in_eval_mode, evaluating

__all__ = ["Adapter"]

_BATCH, _WARM_UP_STEPS = 64, 3
_NEW_ROWS_ANCHOR = 1 / 4  # of the stored rows' weight
_RELATIVE_RATE, _CLASSIFIER_RATE = 0.04, 1e-3
_LOGIT_SCALE, _WARM_START_PENALTY = 10.0, 1e-3


class _Inputs(Protocol):
    """A tensor, or anything else that gives one for a tensor of row numbers."""

    def __len__(self) -> int: ...
    def __getitem__(self, rows: Tensor, /) -> Tensor: ...


class _Rows(NamedTuple):
    x: _Inputs
    y: Tensor
    references: Tensor  # the embeddings before training
    trained: Tensor  # the numbers of the rows that are trained on
    anchor_weight: float


class _Classifier(nn.Module):
    """Gives the encoder its gradients for one task, and is then dropped.

    It starts as a least-squares fit, since a random one would wreck the encoder in a few steps.
    """

    centre: Tensor

    def __init__(self, z: Tensor, y: Tensor) -> None:
        super().__init__()
        sizes = y.bincount()
        z, shares = F.normalize(z).double(), (1 / sizes[y] / (sizes > 0).sum()).double()[:, None]
        centre = (shares * z).sum(dim=0)
        weighted = (shares * (z - centre)).T
        spread = weighted @ (z - centre) + _WARM_START_PENALTY * torch.eye(z.shape[1])
        weight = _LOGIT_SCALE * torch.linalg.solve(spread, weighted @ F.one_hot(y).double())
        self.weight = nn.Parameter(weight.float())
        self.bias = nn.Parameter(torch.where(sizes > 0, 0.0, -1e4).float())
        self.register_buffer("centre", centre.float())

    def forward(self, z: Tensor) -> Tensor:
        return (F.normalize(z.float()) - self.centre) @ self.weight + self.bias


class Adapter(nn.Module):
    """Teaches an encoder new classes or domains, while its `RidgeHead` keeps what it has learned.

    For each task, the encoder trains on the task's rows and on stored ones. An anchor holds every
    embedding near where it was as the task began. The move is then nearly linear, so the head's
    sums can be carried to the new embeddings. The encoder runs in eval mode throughout.

    Args:
        encoder: Maps a tensor of inputs to embeddings. Its weights that require gradients are
            trained, in place.
        head: A head for classes. It may have learned from this encoder already.
        capacity: The most samples to store for replay.
        epochs: Passes over each task.
        lr: The learning rate. By default it follows the size of the trained weights.
        lambda_anchor: The anchor's weight for stored rows. New rows get a quarter of it.
        padding: What fills rows of tokens up to one length, on the right.
        seed: Seeds the memory and the batches.

    Attributes:
        memory: The :class:`~camels_ext.memory.ReplayMemory`. It is part of the `state_dict`.

    Example:
        >>> adapter = Adapter(nn.Linear(4, 16), RidgeHead(16, random_features=64), capacity=40)
        >>> for first in (0, 2):
        ...     y = first + torch.arange(200) % 2
        ...     adapter.learn(torch.eye(4)[y] + 0.1 * torch.randn(200, 4), y)
        >>> adapter(torch.eye(4)).argmax(dim=1)
        tensor([0, 1, 2, 3])
    """

    def __init__(
        self,
        encoder: nn.Module,
        head: RidgeHead,
        capacity: int = 2000,
        *,
        epochs: int = 3,
        lr: float | None = None,
        lambda_anchor: float = 8.0,
        padding: float | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if not isinstance(encoder, nn.Module):
            raise TypeError(f"encoder must be a torch.nn.Module, got {type(encoder).__name__}")
        if not isinstance(head, RidgeHead) or head.target != "classes":
            raise TypeError(f"head must be a RidgeHead for classes, got {head!r}")
        self.encoder = encoder
        self.head = head
        self.memory = ReplayMemory(capacity, balance="class-task", padding=padding, seed=seed)
        self.epochs = _checks.check_integer("epochs", epochs, minimum=0)
        self.lr = None if lr is None else _checks.check_weight("lr", lr)
        self.lambda_anchor = _checks.check_weight("lambda_anchor", lambda_anchor)
        self.tasks_done = 0
        self._padding = padding
        self._seed = seed

    def forward(self, x: Tensor) -> Tensor:
        """The head's logits."""
        z = call_in_eval_mode(self.encoder, lambda: self._encode(x))
        logits: Tensor = self.head(z.to(self.head.device))
        return logits

    def learn(self, x: Tensor, y: Tensor) -> None:
        """Learns one task: calls `adapt` and `remember`, and teaches the head.

        Args:
            x: The task's inputs, one per row.
            y: Their classes, numbered from 0. New ones may come at any time.
        """
        _check_classes(x, y)
        before = self.embed(x)
        held_out = self.head.is_held_out(before.to(self.head.device)).cpu()
        stored = self.memory.contents()[:2] if len(self.memory) else None
        after = self.adapt(x, y, stored, before=before, held_out=held_out)
        self.remember(x, y, self.tasks_done)  # first, as the memory may refuse these rows
        self.head.update(after.to(self.head.device), y, held_out=held_out)
        self.head.solve()
        self.tasks_done += 1

    def remember(self, x: Tensor, y: Tensor, task: int) -> None:
        """Offers rows of a task to the memory, which keeps the classes even."""
        # References are taken anew as each task begins, so none is stored.
        self.memory.add(x.cpu(), y.cpu(), torch.zeros(len(y), 1), task)

    @torch.no_grad()
    def embed(self, x: _Inputs) -> Tensor:
        """The embeddings of any number of rows, on the CPU."""
        order = torch.arange(len(x))
        if self._padding is not None and isinstance(x, Tensor):  # so that little is padding
            order = (x != self._padding).flatten(1).sum(dim=1).cpu().argsort(stable=True)
        with evaluating(self.encoder):
            z = torch.cat([self._encode(x[rows]).float().cpu() for rows in order.split(_BATCH)])
        return z[order.argsort()]

    def adapt(
        self,
        x: _Inputs,
        y: Tensor,
        stored: tuple[_Inputs, Tensor] | None = None,
        *,
        before: Tensor | None = None,
        held_out: Tensor | None = None,
        generator: torch.Generator | None = None,
        on_step: Callable[[int, int], None] | None = None,
    ) -> Tensor:
        """Trains the encoder and carries the head. Returns the new embeddings of ``x``.

        This is the first step of `learn`, for a loop that keeps the results of frozen layers. If it
        fails, nothing changes. An encoder that diverges raises FloatingPointError.

        Args:
            x: The task's inputs: a tensor, or an object that gives one for ``x[rows]``.
            y: Their classes.
            stored: Inputs and classes of earlier tasks, to replay.
            before: The embeddings of ``x``, if you have them already.
            held_out: Marks the rows that are not to be trained on.
            generator: Orders the batches, in the place of the seed.
            on_step: Is called with the steps done, and the steps in all.
        """
        _check_classes(x, y)
        weights = [weight for weight in self.encoder.parameters() if weight.requires_grad]
        if not weights:
            raise ValueError("the encoder has no weight that requires a gradient")
        before = self.embed(x) if before is None else before.cpu()
        if not (is_finite := before.isfinite().all(dim=1)).all():
            raise ValueError(f"the embedding of row {int(is_finite.int().argmin())} is not finite")
        trained = torch.arange(len(y)) if held_out is None else (~held_out.cpu()).nonzero()[:, 0]
        if self.epochs == 0 or len(trained) == 0:
            return before
        groups = [_Rows(x, y.cpu().long(), before, trained, _NEW_ROWS_ANCHOR * self.lambda_anchor)]
        if stored is not None:
            old_x, old_y = stored[0], stored[1].cpu().long()
            every_row = torch.arange(len(old_y))
            groups.append(_Rows(old_x, old_y, self.embed(old_x), every_row, self.lambda_anchor))
        if generator is None:
            generator = torch.Generator().manual_seed(self._seed + self.tasks_done)

        originals = [weight.detach().clone() for weight in weights]
        try:
            with torch.enable_grad(), evaluating(self.encoder):
                self._train(groups, weights, generator, on_step)
            after = torch.cat([self.embed(group.x) for group in groups])
            if not after.isfinite().all():
                raise FloatingPointError("the encoder diverged: give a lower lr")
            if not self.head.is_empty:
                references = torch.cat([group.references for group in groups])
                self.head.carry(references.to(self.head.device), after.to(self.head.device))
        except BaseException:
            for weight, original in zip(weights, originals, strict=True):
                weight.detach().copy_(original)
            raise
        finally:
            self.encoder.zero_grad()
        return after[: len(y)]

    def _encode(self, x: Tensor) -> Tensor:
        weight = next(self.encoder.parameters(), x)
        z = self.encoder(x.to(weight.device))
        if not isinstance(z, Tensor):
            raise TypeError(f"the encoder must give a tensor, and gave a {type(z).__name__}")
        return z.flatten(1)

    def _train(
        self,
        groups: list[_Rows],
        weights: list[nn.Parameter],
        generator: torch.Generator,
        on_step: Callable[[int, int], None] | None,
    ) -> None:
        """``groups`` are the task's own rows, and then any stored ones."""
        device, own = weights[0].device, groups[0].trained
        classifier = _Classifier(
            torch.cat([group.references[group.trained] for group in groups]),
            torch.cat([group.y[group.trained] for group in groups]),
        ).to(device)
        rate = _RELATIVE_RATE * _typical_size(weights) if self.lr is None else self.lr
        optimizer = torch.optim.Adam(
            [
                {"params": weights, "lr": rate},
                {"params": classifier.parameters(), "lr": _CLASSIFIER_RATE},
            ],
            fused=True,
        )
        batches: list[Tensor] = []
        for _ in range(self.epochs):
            order = own[torch.randperm(len(own), generator=generator)]
            batches += order.tensor_split(math.ceil(len(own) / _BATCH))

        def warm_up_and_decay(step: int) -> float:
            decay = math.cos(math.pi / 2 * step / len(batches)) ** 2
            return min((step + 1) / _WARM_UP_STEPS, 1) * decay

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_and_decay)
        for step, batch in enumerate(batches, start=1):
            drawn = [torch.randperm(len(old.y), generator=generator)[:_BATCH] for old in groups[1:]]
            chosen = list(zip(groups, [batch, *drawn], strict=True))
            joined = self._encode(self._join([group.x[rows].to(device) for group, rows in chosen]))
            parts = joined.split([len(rows) for _, rows in chosen])
            loss = torch.zeros((), device=device)
            for (group, rows), z in zip(chosen, parts, strict=True):
                loss = loss + F.cross_entropy(classifier(z), group.y[rows].to(device))
                loss = loss + group.anchor_weight * anchor_loss(
                    z, group.references[rows].to(device)
                )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            if on_step:
                on_step(step, len(batches))

    def _join(self, batches: list[Tensor]) -> Tensor:
        if self._padding is not None:
            width = max(x.shape[-1] for x in batches)
            batches = [F.pad(x, (0, width - x.shape[-1]), value=self._padding) for x in batches]
        return torch.cat(batches)

    def get_extra_state(self) -> dict[str, Any]:
        return {"format_version": 1, "tasks": self.tasks_done, "memory": self.memory.state_dict()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if state["format_version"] > 1:
            raise ValueError(f"the state has version {state['format_version']}: upgrade camels-ext")
        self.memory.load_state_dict(state["memory"])
        self.tasks_done = state["tasks"]


def _check_classes(x: _Inputs, y: Tensor) -> None:
    if not isinstance(y, Tensor):
        raise TypeError(f"y must be a torch.Tensor, got {type(y).__name__}")
    if y.shape != (len(x),) or y.is_floating_point() or len(y) == 0 or y.min() < 0:
        raise ValueError(
            f"y must hold a class from 0 on for each of at least one row: got {y.dtype} of shape "
            f"{tuple(y.shape)} for {len(x)} rows"
        )


def _typical_size(weights: list[nn.Parameter]) -> float:
    """The root mean square of the matrices, or of all weights if none is a matrix."""
    chosen = [weight for weight in weights if weight.ndim > 1] or weights
    squares = sum(float(weight.detach().square().sum()) for weight in chosen)
    return math.sqrt(squares / sum(weight.numel() for weight in chosen))
