"""Inputs that need no encoder: a table's columns, and embeddings."""

from typing import Self

from torch import Tensor

from camels_train.config.settings import DataSettings
from camels_train.data import InputFormat
from camels_train.learner.coder import Coder
from camels_train.learner.columns import ColumnCoder
from camels_train.learner.inputs.base import Choice, Input


class Embeddings(Input):
    kind = "embeddings"

    @classmethod
    def after_reading(cls, inputs: InputFormat, choice: Choice) -> Self | None:
        return None if inputs.is_raw else cls()

    def describe(self) -> str:
        return "No encoder: the inputs are taken as embeddings of unit length"

    def forward(self, x: Tensor) -> Tensor:
        return x


class Columns(Input):
    """Its rows stay raw until they reach the head, since each stage may revise their coding."""

    kind = "columns"
    are_embeddings = False

    @classmethod
    def after_reading(cls, inputs: InputFormat, choice: Choice) -> Self:
        return cls()

    def coder(self, inputs: InputFormat, reading: DataSettings) -> Coder:
        return ColumnCoder(inputs, reading.min_category_rows)

    def forward(self, x: Tensor) -> Tensor:
        return x
