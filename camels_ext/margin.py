"""The margin that offsets a classifier's bias toward new classes."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from camels_ext import _checks
from camels_ext._compiling import untraced
from camels_ext.memory import ReplayMemory
from camels_ext.transfer import to_device

__all__ = ["OldClassMargin"]

_FORMAT_VERSION = 2
_COUNTLESS = 1e30
_NEGLIGIBLE = 12.0  # a logit this far below the others has a probability of 6e-6


class OldClassMargin:
    """An old class has few stored samples to speak for it, so training makes it win by a margin.

    A class's margin is ``strength * log((past + new) / (stored + new))``. Here ``past`` counts its
    samples in earlier tasks, ``stored`` those in the memory, and ``new`` those that the running
    task has trained on. With 8 past samples and 1 stored, that is ``strength * log(8)``, and it
    shrinks if the class returns.

    Example:
        >>> memory, margin = ReplayMemory(capacity=1), OldClassMargin()
        >>> memory.add(torch.ones(8, 3), torch.zeros(8).long(), torch.ones(8, 4), task=0)
        >>> margin.end_task({0: 8}, memory)
        >>> margin.lower(torch.zeros(1, 2), strength=1.0)
        tensor([[-2.0794,  0.0000]])
    """

    def __init__(self) -> None:
        self._class_sizes: Counter[int] = Counter()
        self._stored: Counter[int] = Counter()
        self._returned: list[float] = []  # as a state had them, until the table is made
        # For each class: its samples in past tasks, in the memory and in the running task, and
        # whether a past task had it. The table is made on first use, since integer targets that
        # are not classes can be of any size.
        self._counts: Tensor | None = None

    def lower(self, logits: Tensor, strength: float) -> Tensor:
        """Logits of shape (n, classes), less each class's margin. Never predict from these."""
        past, stored, returned, _ = self._table(logits.shape[1], logits.device)
        margins = ((past + returned) / (stored + returned)).log()
        return logits.sub(margins, alpha=strength)

    def lower_and_skip_unseen(self, logits: Tensor, y: Tensor, strength: float) -> Tensor:
        """As `lower`, and a softmax of the result leaves out the classes that have not come yet.

        Otherwise each step would push those classes down, which Adam does at its full rate however
        small the gradient. Their own task would then have to undo that, and would wreck the
        encoder in doing so. Such a class counts only in a row where it would be predicted, and
        there as a constant, so that the other classes learn to beat it.

        Example:
            >>> margin, y = OldClassMargin(), torch.tensor([0, 1])
            >>> margin.count(y, classes=3)
            >>> logits = torch.tensor([[1.0, 1.0, 0.5], [0.0, 0.0, 0.5]])
            >>> margin.lower_and_skip_unseen(logits, y, 1.0).softmax(dim=1).round(decimals=2)
            tensor([[0.5000, 0.5000, 0.0000],
                    [0.2700, 0.2700, 0.4500]])
        """
        classes = logits.shape[1]
        *_, running, is_old = self._table(classes, logits.device)
        is_target = (y[:, None] == torch.arange(classes, device=y.device)).any(dim=0)
        is_unseen = (is_old + running == 0) & ~to_device(is_target, logits.device)
        # A loop that has counted no labels has not told us which classes its task has.
        is_unseen = is_unseen & running.any()

        best_seen = logits.detach().masked_fill(is_unseen, -torch.inf).amax(dim=1, keepdim=True)
        lowered = self.lower(logits, strength)
        # This moves with the other logits, so that label smoothing finds nothing to pull on.
        skipped = lowered.masked_fill(is_unseen, -torch.inf).logsumexp(1, True) - _NEGLIGIBLE
        stand_ins = torch.where(logits >= best_seen, lowered.detach(), skipped)
        return torch.where(is_unseen, stand_ins, lowered)

    def count(self, y: Tensor, classes: int) -> None:
        """Takes the labels of a training step's new samples, and how many classes there are."""
        counts = self._table(classes, y.device)
        counts[2] += (y[:, None] == torch.arange(classes, device=y.device)).sum(dim=0)

    def end_task(self, class_sizes: Mapping[int, int], memory: ReplayMemory) -> None:
        """Takes how many samples the task had of each class, and the memory that stored it."""
        self._class_sizes.update(class_sizes)
        self._stored, self._returned, self._counts = memory.class_counts(), [], None

    def follow(self, memory: ReplayMemory) -> None:
        """Counts the stored samples again, after the memory has changed within a task."""
        self._stored, self._returned, self._counts = memory.class_counts(), self._running(), None

    def _running(self) -> list[float]:
        return self._returned if self._counts is None else self._counts[2].tolist()

    def _table(self, classes: int, device: torch.device) -> Tensor:
        if self._counts is None or self._counts.shape[1] < classes:
            self._counts = untraced(self._make_table)(classes)
        if self._counts.device != device:
            with torch.inference_mode(False):
                self._counts = untraced(to_device)(self._counts, device)
        return self._counts if self._counts.shape[1] == classes else self._counts[:, :classes]

    def _make_table(self, classes: int) -> Tensor:
        returned = self._running()
        labels = range(max(classes, len(returned)))
        stored = [max(self._stored[label], 1) for label in labels]
        past = [max(self._class_sizes[label], stored[label]) for label in labels]
        returned = returned + [0.0] * (len(labels) - len(returned))
        is_old = [self._class_sizes[label] + self._stored[label] > 0 for label in labels]
        with torch.inference_mode(False):
            return torch.tensor([past, stored, returned, is_old], dtype=torch.float32)

    def state_dict(self) -> dict[str, Any]:
        """Returns the counts as plain numbers. The memory is not included."""
        return {
            "format_version": _FORMAT_VERSION,
            "class_sizes": dict(self._class_sizes),
            "stored": dict(self._stored),
            "returned": list(self._running()),
        }

    def load_state_dict(self, state: Mapping[str, Any], memory: ReplayMemory) -> None:
        """``memory`` must have loaded its own state already."""
        _checks.check_state(state, _FORMAT_VERSION, "class_sizes", "OldClassMargin")
        if state["format_version"] == 1:
            state = _from_version_1(state, memory)
        self._class_sizes, self._stored = Counter(state["class_sizes"]), Counter(state["stored"])
        self._returned, self._counts = list(state["returned"]), None


def _from_version_1(state: Mapping[str, Any], memory: ReplayMemory) -> dict[str, Any]:
    """Version 1 held the margins themselves, and a class that returned had none."""
    sizes, margins, stored = Counter(state["class_sizes"]), state["margins"], memory.class_counts()
    for label, margin in enumerate(margins):
        if margin > 0:  # a memory that is filled in each step has changed since
            stored[label] = round(sizes[label] / math.exp(margin))
    return {**state, "stored": stored, "returned": [_COUNTLESS * (m == 0) for m in margins]}
