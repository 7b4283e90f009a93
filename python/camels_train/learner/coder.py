"""What stands between an encoder and its head."""

from typing import Any

import torch
from torch import Tensor

from camels_ext.head import RidgeHead
from camels_train.data import InputFormat, Samples


class Coder:
    """For embeddings, which the head takes as they are. A table has a `ColumnCoder`."""

    takes_directions = True  # whether the rows are embeddings, and not a table's columns

    def begin(self, samples: Samples) -> None:
        """Looks at the first data, before the head is made."""

    def read_as(self, inputs: InputFormat) -> None:
        """From now on, rows come in this format. That changes no answer."""

    def revise(self, head: RidgeHead, z: Tensor) -> None:
        """Prepares itself and the head for learning these rows."""

    def for_head(self, z: Tensor) -> Tensor:
        return z

    def embedding(self, z: Tensor) -> Tensor:
        """What the user is given."""
        return z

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
