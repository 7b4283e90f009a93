"""The preprocessing of `camels train` as a module, so that an export takes a table as it is.

It is the twin of `data.table.features.encode`, and a test holds the two together.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from camels_train.data import InputFormat
from camels_train.data.inputs import MOST_DEVIATIONS


class FromColumns(nn.Module):
    """Takes float64: numbers, dates as seconds, and categories by their place. Empty is NaN."""

    def __init__(self, inputs: InputFormat) -> None:
        super().__init__()
        assert inputs.columns is not None
        self._names = inputs.columns
        self._kinds = [(inputs.kinds or {}).get(name, {}) for name in self._names]
        self._centre = torch.tensor(inputs.centre, dtype=torch.float64)
        self._spread = torch.tensor(inputs.spread, dtype=torch.float64)

    def forward(self, columns: Tensor) -> Tensor:
        amounts = columns
        if any(kind.get("since") for kind in self._kinds):
            starts = [
                self._names.index(kind.get("since") or self._names[0]) for kind in self._kinds
            ]
            is_relative = torch.tensor([bool(kind.get("since")) for kind in self._kinds])
            amounts = torch.where(is_relative, columns - columns[:, starts], columns)
        scaled = ((amounts - self._centre) / self._spread).float()
        fillers = torch.tensor([-1.0 if "room" in kind else 0.0 for kind in self._kinds])
        bounds = torch.tensor([_bound(kind) for kind in self._kinds])
        parts = [torch.where(scaled.isnan(), fillers, scaled).clamp(-bounds, bounds)]
        for place, kind in enumerate(self._kinds):
            if kind.get("gaps"):
                parts.append(scaled[:, place, None].isnan().float())
            for cycle in kind.get("cycles", ()):
                turns = columns[:, place, None] / torch.tensor([cycle], dtype=torch.float64)
                angle = 2 * math.pi * (turns - turns.floor()).float()
                parts += [
                    torch.where(angle.isnan(), 0, wave) for wave in (angle.sin(), angle.cos())
                ]
        return torch.cat(parts, dim=1)


def _bound(kind: dict[str, Any]) -> float:
    if kind.get("kind") != "date":
        return math.inf
    return 0.0 if kind["is_time"] else float(MOST_DEVIATIONS)
