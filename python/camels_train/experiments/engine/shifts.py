"""Finding task boundaries in a stream of labelled batches.

Two statistics compare each batch with everything since the last boundary: how far each class's mean
input has moved, in units of its sampling noise, and how far the labels' frequencies have. Both are
about 1 while nothing changes. Neither involves the model, so training cannot cause an alarm.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from camels_train.data import Samples

_WARM_UP_BATCHES, _WARM_UP_SAMPLES = 4, 100
# A batch is odd when a statistic exceeds 1 by this many of its own deviations, and by this much.
_DEVIATIONS, _LEAST_EXCESS = 4.0, 0.6
_ODD_BATCHES_FOR_A_SHIFT = 3
# A detection this many steps after a true boundary, or fewer, counts as finding it.
TOLERANCE_STEPS = 20


def _summary(x: Tensor, y: Tensor, classes: int) -> dict[str, Tensor]:
    x = x.flatten(1).float()
    members = torch.nn.functional.one_hot(y, classes).T.float()
    return {
        "counts": members.sum(dim=1).double(),
        "sums": (members @ x).double(),
        "squares": torch.linalg.vecdot(x, x).double().sum(),
    }


def _statistics(batch: dict[str, Tensor], before: dict[str, Tensor]) -> Tensor:
    new, old = batch["counts"], before["counts"]
    means = before["sums"] / old.clamp(min=1)[:, None]
    noise = (before["squares"] - (means * before["sums"]).sum()) / (old - 1).clamp(min=0).sum()
    moves = (batch["sums"] / new.clamp(min=1)[:, None] - means).square().sum(dim=1)
    weights = new * old / (new + old).clamp(min=1)
    inputs = (weights * moves).sum() / ((weights > 0).sum() * noise).clamp(min=1e-12)

    # Pearson's two-sample statistic, over its degrees of freedom.
    expected = (new + old) * new.sum() / (new + old).sum()
    pearson = ((new - expected).square() / expected.clamp(min=1e-12)).sum() * (
        1 + new.sum() / old.sum()
    )
    return torch.stack([inputs, pearson / ((expected > 0).sum() - 1).clamp(min=1)])


class ShiftDetector:
    """Also stages the latest `staging` samples, for the snapshot when a shift is found.

    It takes batches on the CPU, since each step needs its verdict before it can start.
    """

    def __init__(
        self, classes: int, staging: int, features: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        """``features`` gives what to compare, where the stored inputs are not amounts."""
        self._features = features
        self.classes = classes
        self.staging = staging
        self._staged: list[Samples] = []
        self._odd: list[Samples] = []  # not yet known to belong to this task or to the next
        self._seen: dict[str, Tensor] = {}
        self._batches = 0
        self._squared_excess = [0.0, 0.0]

    def observe(self, batch: Samples) -> Samples | None:
        """At a shift, returns the staged samples of the task that has ended."""
        x = batch.x if self._features is None else self._features(batch.x)
        summary = _summary(x, batch.classes, self.classes)
        excess = (_statistics(summary, self._seen) - 1).tolist() if self._seen else [0.0, 0.0]
        if not self._is_odd(excess):
            self._odd.clear()
            self._absorb(batch, summary, excess)
            return None
        self._odd.append(batch)
        if len(self._odd) < _ODD_BATCHES_FOR_A_SHIFT:
            return None
        ended, first_batches = self.staged(), self._odd
        self._staged, self._odd, self._seen = [], [], {}
        self._batches, self._squared_excess = 0, [0.0, 0.0]
        for early in first_batches:
            self.observe(early)
        return ended

    def _is_odd(self, excess: list[float]) -> bool:
        if self._batches < _WARM_UP_BATCHES or self._seen["counts"].sum() < _WARM_UP_SAMPLES:
            return False
        deviations = (math.sqrt(total / (self._batches - 1)) for total in self._squared_excess)
        limits = (max(_DEVIATIONS * deviation, _LEAST_EXCESS) for deviation in deviations)
        return any(value > limit for value, limit in zip(excess, limits, strict=True))

    def _absorb(self, batch: Samples, summary: dict[str, Tensor], excess: list[float]) -> None:
        self._seen = {name: self._seen.get(name, 0) + part for name, part in summary.items()}
        self._batches += 1
        for index, value in enumerate(excess):
            # Capped, as the first few batches of small sizes can give any value at all.
            self._squared_excess[index] += min(value**2, 25.0) if math.isfinite(value) else 0.0
        self._staged.append(batch)
        held = sum(map(len, self._staged))
        while held - len(self._staged[0]) >= self.staging:
            held -= len(self._staged.pop(0))

    def staged(self) -> Samples:
        x, y = torch.cat([s.x for s in self._staged]), torch.cat([s.y for s in self._staged])
        return Samples(x[-self.staging :], y[-self.staging :])

    def state_dict(self) -> dict[str, Any]:
        return {
            "staged": [[batch.x, batch.y] for batch in self._staged],
            "odd": [[batch.x, batch.y] for batch in self._odd],
            "seen": self._seen,
            "batches": self._batches,
            "squared_excess": self._squared_excess,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._staged, self._odd = (
            [Samples(x, y) for x, y in state[name]] for name in ("staged", "odd")
        )
        self._seen = state["seen"]
        self._batches, self._squared_excess = state["batches"], state["squared_excess"]


def score_boundaries(true: list[int], detected: list[int]) -> dict[str, list[int]]:
    """Both are the numbers of steps, from the stream's start, at which a new task begins."""
    false, missed, delays = list(detected), [], []
    for boundary in true:
        found = next((step for step in false if 0 <= step - boundary <= TOLERANCE_STEPS), None)
        if found is None:
            missed.append(boundary)
        else:
            false.remove(found)
            delays.append(found - boundary)
    return {"true": true, "detected": detected, "delays": delays, "missed": missed, "false": false}
