"""Inputs that need no encoder: a table's columns, and embeddings."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from camels_train.data import InputFormat
from camels_train.learner.inputs.base import Choice, Input

_CATEGORIES_AT_FULL_WEIGHT = 4


class Embeddings(Input):
    kind = "embeddings"

    @classmethod
    def after_reading(cls, inputs: InputFormat, choice: Choice) -> Self | None:
        return cls() if inputs.centre is None else None

    def describe(self) -> str:
        return "No encoder: the inputs are taken as embeddings, scaled to unit length"

    def forward(self, x: Tensor) -> Tensor:
        return x


class Columns(Input):
    """Standardised numbers, and each category one-hot."""

    kind = "columns"
    are_embeddings = False
    weights: Tensor

    def __init__(self, inputs: InputFormat) -> None:
        super().__init__()
        self._inputs = inputs
        counts = torch.tensor(inputs.input_counts)
        # Otherwise a column with many categories would set each row apart from all others.
        sizes = torch.ones(len(counts))
        for place, kind in enumerate((inputs.kinds or {}).values()):
            sizes[place] = kind.get("at_first", 1)
        weights = (_CATEGORIES_AT_FULL_WEIGHT / sizes).clamp(max=1).sqrt()
        weights = weights.repeat_interleave(counts) * math.sqrt(counts.sum() / len(counts))
        self.register_buffer("weights", weights, persistent=False)

    @classmethod
    def after_reading(cls, inputs: InputFormat, choice: Choice) -> Self:
        return cls(inputs)

    @classmethod
    def load(
        cls, folder: Path, state: Mapping[str, Any], inputs: InputFormat, choice: Choice
    ) -> Self:
        return cls(inputs)

    def describe(self) -> str:
        return "No encoder: the inputs are taken as standardised columns"

    def forward(self, x: Tensor) -> Tensor:
        return self._inputs.scaled(x) * self.weights
