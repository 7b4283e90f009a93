"""The margin that offsets a classifier's bias toward new classes."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from camels_ext import _checks
from camels_ext._compiling import untraced
from camels_ext.memory import ReplayMemory
from camels_ext.transfer import to_device

__all__ = ["OldClassMargin"]

_FORMAT_VERSION = 1


class OldClassMargin:
    """An old class has few stored samples to speak for it, so training makes it win by a margin.

    A class's margin is a strength times log(its samples in past tasks / those in the memory).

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
        # Made on first use, since integer targets that are not classes can be of any size.
        self._margins: Tensor | None = None

    def lower(self, logits: Tensor, strength: float) -> Tensor:
        """Logits of shape (n, classes), less each class's margin. Never predict from these."""
        margins = self._margins_on(logits.device)
        if len(margins) != logits.shape[1]:
            margins = F.pad(margins, (0, logits.shape[1] - len(margins)))
        return logits - strength * margins

    def release(self, y: Tensor) -> None:
        """The current task has the classes in ``y``, so they have no margin until it ends."""
        margins = self._margins_on(y.device)
        classes = torch.arange(len(margins), device=y.device)
        self._margins = margins * (y[:, None] != classes).all(dim=0)

    def end_task(self, class_sizes: Mapping[int, int], memory: ReplayMemory) -> None:
        """Takes how many samples the task had of each class, and the memory that stored it."""
        self._class_sizes.update(class_sizes)
        self._stored, self._margins = memory._class_counts(), None

    def _margins_on(self, device: torch.device) -> Tensor:
        if self._margins is None:
            self._margins = untraced(self._log_shrinkage)()
        if self._margins.device != device:
            self._margins = untraced(to_device)(self._margins, device)
        return self._margins

    def _log_shrinkage(self) -> Tensor:
        classes = range(max([0, *self._class_sizes]) + 1)
        sizes, stored = (
            torch.tensor([counts[label] for label in classes], dtype=torch.float32)
            for counts in (self._class_sizes, self._stored)
        )
        return (sizes / stored.clamp(min=1)).clamp(min=1).log()

    def state_dict(self) -> dict[str, Any]:
        """Plain numbers. The memory is not included."""
        return {
            "format_version": _FORMAT_VERSION,
            "class_sizes": dict(self._class_sizes),
            "margins": [] if self._margins is None else self._margins.tolist(),
        }

    def load_state_dict(self, state: Mapping[str, Any], memory: ReplayMemory) -> None:
        """``memory`` must have loaded its own state already."""
        _checks.check_state(state, _FORMAT_VERSION, "margins", "OldClassMargin")
        self._class_sizes, self._stored = Counter(state["class_sizes"]), memory._class_counts()
        self._margins = torch.tensor(state["margins"]) if state["margins"] else None
