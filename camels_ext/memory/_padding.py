"""Bringing rows of different lengths to one shape."""

import math
import numbers
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from camels_ext import _checks
from camels_ext.memory._rows import Column, Columns

_IGNORED_LABEL = -100  # what torch's cross-entropy leaves out


class Padding:
    """Says which columns may be padded, with what, and on which side."""

    def __init__(self, values: float | Mapping[str, float] | None, side: str) -> None:
        given = values.values() if isinstance(values, Mapping) else [values or 0]
        if not all(isinstance(value, numbers.Real) for value in given):
            raise TypeError(f"padding must be a number or a dict of numbers, got {values!r}")
        self._values = values
        self.is_left = _checks.check_choice("padding_side", side, ("right", "left")) == "left"
        self.token: int | None = None  # the model's own, where it names one

    def value(self, name: str, column: Tensor) -> float:
        part, key = name.partition(".")[0], name.rpartition(".")[2]
        if isinstance(self._values, Mapping) and key in self._values:
            return self._values[key]
        if part == "logits":
            return math.nan
        is_label = column.dtype is torch.int64 and (part == "y" or key in ("label", "labels"))
        if is_label and "mask" not in key:
            return _IGNORED_LABEL
        if "mask" in key:
            return "padding_mask" in key  # torch's masks are True where Hugging Face's are 0
        if part == "x" and self._values is not None and not isinstance(self._values, Mapping):
            return self._values
        return (self.token or 0) if key == "input_ids" else 0

    def _allows(self, name: str, column: Tensor, names: Collection[str]) -> bool:
        """Unasked, only sequences are padded. Any other change of shape is probably a mistake."""
        if name == "z_ref":
            return False
        is_tokens = column.ndim == 2 and not column.is_floating_point()
        has_mask = any("mask" in other for other in names)
        return is_tokens or has_mask or self._values is not None or name == "logits"

    def shared_shape(
        self, name: str, new: Tensor, old: Tensor, names: Collection[str]
    ) -> tuple[int, ...]:
        """The shape of a row that has room for those of both."""
        ours, theirs = tuple(new.shape[1:]), tuple(old.shape[1:])
        is_alike = new.dtype == old.dtype and new.ndim == old.ndim
        if is_alike and (ours == theirs or self._allows(name, new, names)):
            return tuple(map(max, ours, theirs))
        advice = " To pad sequences of different lengths, give padding=0." if is_alike else ""
        if name == "z_ref":
            advice = " All embeddings need one width: pool those of a sequence."
        raise ValueError(
            f"{name} has {new.dtype} rows of shape {ours}, but the memory holds {old.dtype} rows "
            f"of shape {theirs}.{advice}"
        )

    def fit(self, name: str, column: Tensor, shape: Sequence[int]) -> Tensor:
        if column.shape[1:] == tuple(shape):
            return column
        padded = column.new_full((len(column), *shape), self.value(name, column))
        self.window(name, padded, column.shape[1:]).copy_(column)
        return padded

    def window(self, name: str, padded: Tensor, shape: Sequence[int]) -> Tensor:
        """The part of each padded row that a row of ``shape`` takes."""
        for axis, size in enumerate(shape, start=1):
            is_left = self.is_left and axis == 1 and name != "logits"
            padded = padded.narrow(axis, padded.shape[axis] - size if is_left else 0, size)
        return padded

    def lengths(self, name: str, column: Tensor) -> Tensor:
        """How far along its first axis each row holds more than padding, and at least 1."""
        is_used = (column != self.value(name, column)).reshape(*column.shape[:2], -1).any(dim=2)
        places = torch.arange(1, column.shape[1] + 1, dtype=torch.int32, device=column.device)
        return (is_used * (places.flip(0) if self.is_left else places)).amax(dim=1).clamp(min=1)

    def join(self, name: str, new: Column, old: Column, names: Collection[str]) -> Column:
        if isinstance(new, list) and isinstance(old, list):
            return new + old
        new, old = both_tensors(name, new, old)
        if new.shape[1:] != old.shape[1:] or new.dtype != old.dtype:
            shape = self.shared_shape(name, new, old, names)
            new, old = self.fit(name, new, shape), self.fit(name, old, shape)
        return torch.cat([new, old])


def both_tensors(name: str, new: Column, old: Column) -> tuple[Tensor, Tensor]:
    if not isinstance(new, Tensor) or not isinstance(old, Tensor):
        kinds = type(new).__name__, type(old).__name__
        raise ValueError(f"{name} is a {kinds[0]}, but the memory holds a {kinds[1]}")
    return new, old


def check_names(new: Columns, old: Columns) -> None:
    if new.keys() != old.keys():
        raise ValueError(f"the samples have {sorted(new)}, but the memory holds {sorted(old)}")
