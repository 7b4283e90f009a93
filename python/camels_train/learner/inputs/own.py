"""Inputs that go through the user's own encoder. A run keeps its weights, and never its code."""

import copy
import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Real
from pathlib import Path
from types import FunctionType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from camels_ext.replay import evaluating
from camels_train.copying import copy_of
from camels_train.data import InMemory, InputFormat, formats
from camels_train.data.inputs import Array, as_array
from camels_train.errors import UserError, is_out_of_memory
from camels_train.learner.fingerprints import canonical
from camels_train.learner.inputs.base import Choice, Input
from camels_train.predictor import ExportEntry
from camels_train.store import files

_BATCH, _VERSION = 64, 1


class _Own(Input):
    is_own = True

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.name = getattr(encoder, "__name__", type(encoder).__name__)
        self.model = copy_of(encoder).eval() if isinstance(encoder, nn.Module) else encoder

    @classmethod
    def load(
        cls, folder: Path, state: Mapping[str, Any], inputs: InputFormat, choice: Choice
    ) -> Self:
        if not callable(choice.encoder):
            raise UserError(
                f"The run's encoder ({state['name']}) came from Python, and a run stores no code. "
                "Give it again: as encoder= to an estimator's load, or as model= to camels_train's "
                "functions."
            )
        own = cls(choice.encoder)
        own.load_state_dict(files.read_archive(folder / "weights.pt", _VERSION)["weights"])
        return own

    def save(self, folder: Path) -> None:
        folder.mkdir()
        content = {"format_version": _VERSION, "weights": self.state_dict()}
        files.write_archive(folder / "weights.pt", content)

    def state(self) -> dict[str, Any]:
        return {"name": self.name}

    def labelled(self, given: InMemory) -> InMemory:
        if not isinstance(given.data, tuple) or len(given.data) != 2 or given.test is not None:
            raise UserError(f"The encoder {self.name} takes data as one pair of inputs and labels.")
        x, y = given.data
        return replace(given, data=(self.readable(x), y), for_own_model=True)

    def _call(self, batch: Any, rows: int) -> Tensor:
        try:
            with evaluating(self):
                z = self.model(batch)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise UserError(f"The encoder {self.name} failed on a batch: {error}") from error
        if not isinstance(z, Tensor) and (isinstance(z, list) or hasattr(z, "__array__")):
            z = torch.tensor(np.asarray(z))
        if not isinstance(z, Tensor) or z.ndim < 2 or z.shape[0] != rows:
            found = f"the shape {tuple(z.shape)}" if isinstance(z, Tensor) else type(z).__name__
            raise UserError(
                f"The encoder {self.name} must give an array or a tensor with a row for each of "
                f"its {rows} inputs, and gave {found}."
            )
        return z.flatten(1).float()


class OwnModule(_Own):
    """A module that takes tensors. It can adapt, and be exported."""

    kind = "module"

    @classmethod
    def before_reading(cls, data: Any, choice: Choice) -> Self | None:
        if not isinstance(choice.encoder, nn.Module):
            return None
        x = data[0]
        is_numeric = isinstance(x, np.ndarray) and x.dtype.kind in "buif"
        return cls(choice.encoder) if is_numeric else None

    def forward(self, x: Tensor) -> Tensor:
        if x.is_floating_point():
            x = x.to(next(self.parameters(), x).dtype)
        return self._call(x.clone(), x.shape[0])  # the module may work in place

    @property
    def batch_size(self) -> int:
        return _BATCH

    def last_stage(self) -> list[str]:
        if names := [name for name, weight in self.named_parameters() if weight.requires_grad]:
            return names
        raise UserError(f"The encoder {self.name} cannot adapt: no weight requires a gradient.")


class OwnFunction(_Own):
    """Anything that can be called with a slice of the inputs, as the user gave them."""

    kind = "function"

    @classmethod
    def before_reading(cls, data: Any, choice: Choice) -> Self | None:
        return cls(choice.encoder) if callable(choice.encoder) else None

    @torch.no_grad()
    def readable(self, x: Any) -> Any:
        if isinstance(x, str | Path) or len(x) == 0:
            raise UserError(f"The encoder {self.name} takes inputs from Python: give at least one.")
        rows = getattr(x, "iloc", x)
        # Copies, since the function may work in place.
        batches = (_copy(rows[start : start + _BATCH]) for start in range(0, len(x), _BATCH))
        return np.concatenate([as_array(self._call(batch, len(batch))) for batch in batches])

    def labelled(self, given: InMemory) -> InMemory:
        return replace(super().labelled(given), texts=self.stand_ins(given.data[0]))

    def stand_ins(self, x: Any) -> list[str] | None:
        """A row's embedding may be rounded differently in each batch, so it cannot tell the row."""
        if formats.is_frame(x):
            return list(map(_spelled, x.to_numpy(object).tolist()))
        first = formats.first_of(x)
        if isinstance(first, str | Path):
            return list(map(_of_image if formats.are_images(x) else str, x))
        if isinstance(first, list | tuple) and all(isinstance(c, str | Real) for c in first):
            return list(map(_spelled, x))
        if not hasattr(first, "__array_interface__") and not isinstance(x, Tensor):
            return None
        return [_digest(np.atleast_1d(as_array(row))) for row in x]

    def difference_from(self, other: Input) -> str | None:
        """Callable objects are copied with their estimator, so only their names are compared."""
        assert isinstance(other, OwnFunction)
        if isinstance(self.model, FunctionType) and self.model is not other.model:
            return "their encoders are two functions. Give both the very same one"
        return super().difference_from(other)

    def forward(self, x: Tensor) -> Tensor:
        return x

    def last_stage(self) -> list[str]:
        raise UserError(f"The encoder {self.name} cannot adapt: that needs a module, and arrays.")

    def export_entry(self, inputs: InputFormat) -> ExportEntry:
        raise UserError(
            f"The encoder {self.name} cannot be exported: that needs a module of tensors."
        )


def _copy(batch: Any) -> Any:
    return batch.clone() if isinstance(batch, Tensor) else copy.copy(batch)


def _spelled(row: Iterable[Any]) -> str:
    """Alike for 1 and 1.0."""
    return repr([int(c) if isinstance(c, float) and c.is_integer() else c for c in row])


def _of_image(name: str | Path) -> str:
    """A path may come to hold another image."""
    path = Path(name)
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else str(name)


def _digest(row: Array) -> str:
    is_numeric = row.dtype.kind in "buif"
    content = canonical(row).tobytes() if is_numeric else repr(row.tolist()).encode()
    return hashlib.sha256(content).hexdigest()
