"""What stands between an encoder and its head."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from camels_ext.head import RidgeHead
from camels_train.data import InputFormat, Samples
from camels_train.data.inputs import Array


class Coder:
    """For embeddings, which the head takes as they are. A table has a `ColumnCoder`."""

    takes_directions = True  # whether the rows are embeddings, and not a table's columns
    _own_width = 0

    def __init__(self, own_width: int = 0) -> None:
        """``own_width`` is that of the encoder's own embedding, if earlier layers precede it."""
        self._own_width = own_width

    def parts(self, width: int) -> Sequence[int]:
        """For a `RidgeHead` of that width."""
        return ()

    def part_names(self) -> list[str]:
        return []

    def begin(self, samples: Samples) -> None:
        """Looks at the first data, before the head is made."""

    def read_as(self, inputs: InputFormat) -> None:
        """From now on, rows come in this format. That changes no answer."""

    def revise(self, head: RidgeHead, blocks: Iterable[Tensor], step: int) -> None:
        """Prepares itself and the head for learning these rows in that step."""

    def for_head(self, z: Tensor) -> Tensor:
        return z

    def as_learned(self, z: Tensor, steps: Array) -> Tensor:
        """What the head's sums hold of rows that were learned in those steps."""
        return z

    def count_blurred(self, steps: Array) -> int:
        """For how many of such rows that is only roughly known."""
        return 0

    def forget(
        self, inputs: InputFormat, z: Tensor, cells: Array | None, steps: Array, left: Array
    ) -> InputFormat:
        """Gives the format without those rows. ``left`` has the steps of all the others."""
        return inputs

    def difference(self, first: InputFormat, second: InputFormat) -> str | None:
        """Why runs with these formats cannot be merged, if they cannot."""
        if first.levels and second.levels and first.levels != second.levels:
            return "their images of over 8 bits have other levels for black and white"
        return None if first.shape == second.shape else "their inputs have different shapes"

    def merge(
        self,
        head: RidgeHead,
        inputs: InputFormat,
        others: Sequence[tuple["Coder", RidgeHead]],
        steps: Sequence[int],
    ) -> InputFormat:
        """Brings all the heads to one coding, and gives its format.

        ``steps`` has the last step of each run, when they are numbered on from one to the next.
        """
        return inputs

    def embedding(self, z: Tensor) -> Tensor:
        """What the user is given."""
        return z[:, -self._own_width :]

    def is_in_range(self, z: Tensor) -> Tensor:
        is_finite: Tensor = torch.isfinite(z.square()).all(dim=1)
        return is_finite

    def describe(self) -> str | None:
        """What it does, if the encoder does nothing."""
        return None

    def stored(self) -> tuple[Any, Any]:
        """What it needs in order to predict, and what else it needs in order to learn on."""
        return None, None

    def restore(self, model: Any, sums: Any) -> None:
        """From what `stored` gave."""
