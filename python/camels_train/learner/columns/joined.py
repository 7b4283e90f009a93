"""Embeddings and a table's other columns, side by side as the parts of one head."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from camels_ext.head import RidgeHead
from camels_train.data import InputFormat
from camels_train.data.inputs import Array
from camels_train.learner.coder import Coder
from camels_train.learner.columns.coder import ColumnCoder

_OTHERS = "the other columns"


class JoinedCoder(Coder):
    """A row has a unit embedding for each column of text or images, and then any raw cells."""

    def __init__(self, inputs: InputFormat, widths: Mapping[str, int], fewest_rows: int) -> None:
        self._widths, self._start = dict(widths), sum(widths.values())
        self._has_columns = bool(inputs.plain.columns)
        self._columns = ColumnCoder(inputs.plain, fewest_rows) if self._has_columns else Coder()
        self.takes_directions = not self._has_columns

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _columns=copy.copy(self._columns))
        return twin

    def _cells(self, z: Tensor) -> Tensor:
        return z[:, self._start :]

    def _after_embeddings(self, z: Tensor, coded: Tensor) -> Tensor:
        embeddings = z[:, : self._start].float()
        return torch.cat([embeddings, coded], dim=1) if self._has_columns else embeddings

    def parts(self, width: int) -> Sequence[int]:
        return [*self._widths.values(), *([width - self._start] if self._has_columns else [])]

    def part_names(self) -> list[str]:
        return [*self._widths, *([_OTHERS] if self._has_columns else [])]

    def read_as(self, inputs: InputFormat) -> None:
        self._columns.read_as(inputs.plain)

    def revise(self, head: RidgeHead, blocks: Iterable[Tensor], step: int) -> None:
        self._columns.revise(head, map(self._cells, blocks), step)

    def for_head(self, z: Tensor) -> Tensor:
        return self._after_embeddings(z, self._columns.for_head(self._cells(z)))

    def as_learned(self, z: Tensor, steps: Array) -> Tensor:
        return self._after_embeddings(z, self._columns.as_learned(self._cells(z), steps))

    def embedding(self, z: Tensor) -> Tensor:
        return self._after_embeddings(z, self._columns.embedding(self._cells(z)))

    def count_blurred(self, steps: Array) -> int:
        return self._columns.count_blurred(steps)

    def forget(
        self, inputs: InputFormat, z: Tensor, cells: Array | None, steps: Array, left: Array
    ) -> InputFormat:
        assert cells is not None
        own = cells[:, len(self._widths) :]
        return inputs.with_plain(
            self._columns.forget(inputs.plain, self._cells(z), own, steps, left)
        )

    def difference(self, first: InputFormat, second: InputFormat) -> str | None:
        from camels_train.data.table import joining

        return joining.difference(first, second)

    def merge(
        self,
        head: RidgeHead,
        inputs: InputFormat,
        others: Sequence[tuple[Coder, RidgeHead]],
        steps: Sequence[int],
    ) -> InputFormat:
        pairs = [(each._columns, its) for each, its in others if isinstance(each, JoinedCoder)]
        return inputs.with_plain(self._columns.merge(head, inputs.plain, pairs, steps))

    def is_in_range(self, z: Tensor) -> Tensor:
        return super().is_in_range(z[:, : self._start])

    def stored(self) -> tuple[Any, Any]:
        return self._columns.stored()

    def restore(self, model: Any, sums: Any) -> None:
        self._columns.restore(model, sums)
