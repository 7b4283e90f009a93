"""Bringing rows of different lengths to one shape."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from camels_ext import _checks
from camels_ext.memory._rows import Column, Columns

_IGNORED_LABEL = -100  # what torch's cross-entropy leaves out


class Padding:
    """Says which columns may be padded, with what, and on which side."""

    def __init__(self, values: float | Mapping[Any, float] | None, side: str) -> None:
        given = values.values() if isinstance(values, Mapping) else [values or 0]
        if not all(isinstance(value, numbers.Real) for value in given):
            raise TypeError(f"padding must be a number or a dict of numbers, got {values!r}")
        self._values = values
        self.is_left = _checks.check_choice("padding_side", side, ("right", "left")) == "left"
        self.token: int | None = None  # the model's own, where it names one
        self.arguments: dict[str, str] = {}  # the encoder's names for the items of a tuple

    def _key(self, name: str) -> str:
        return self.arguments.get(name, name.rpartition(".")[2])

    def _known_value(self, name: str, column: Tensor) -> float | None:
        part, key = name.partition(".")[0], self._key(name)
        if isinstance(self._values, Mapping):
            given = {str(own): value for own, value in self._values.items()}
            if (found := given.get(key, given.get(name.rpartition(".")[2]))) is not None:
                return found
        if part == "logits":
            return math.nan
        if "mask" in key:
            return "padding_mask" in key  # torch's masks are True where Hugging Face's are 0
        is_integer = column.dtype.is_signed and not column.is_floating_point()
        if is_integer and (part == "y" or key in ("label", "labels")):
            return _IGNORED_LABEL
        if part == "x" and self._values is not None and not isinstance(self._values, Mapping):
            return None if self._is_nameless(name) else self._values
        return self.token if is_integer and (key == "input_ids" or name in ("x", "x.0")) else None

    def _is_nameless(self, name: str) -> bool:
        """A later item of a tuple may be a mask, and only a name would tell."""
        return name.startswith("x.") and self._key(name).isdigit() and name != "x.0"

    def value(self, name: str, column: Tensor) -> float:
        return self._known_value(name, column) or 0

    def can_be_told_from_data(self, name: str, column: Tensor) -> bool:
        """A zero that nobody named as the padding may be a real token."""
        return self._known_value(name, column) is not None

    def _allows(self, name: str, column: Tensor, columns: Columns) -> bool:
        """Unasked, only sequences are padded. Any other change of shape is probably a mistake."""
        if name in ("z_ref", "logits"):
            return name == "logits"
        if self._is_nameless(name) and not self.can_be_told_from_data(name, column):
            is_one_number = bool(self._values) and not isinstance(self._values, Mapping)
            if column.dtype is torch.bool or is_one_number:
                raise ValueError(
                    f"{name} needs padding, and it may be a mask. Give a value for each item, as "
                    "in padding={0: 1, 1: 0}."
                )
        if self._values is not None or any("mask" in self._key(other) for other in columns):
            return True
        has_tokens = any(_is_tokens(part) for own, part in columns.items() if own[0] == "x")
        return has_tokens and _is_tokens(column)

    def shared_shape(
        self, name: str, new: Tensor, old: Tensor, columns: Columns
    ) -> tuple[int, ...]:
        """The shape of a row that has room for those of both."""
        ours, theirs = tuple(new.shape[1:]), tuple(old.shape[1:])
        is_alike = new.dtype == old.dtype and new.ndim == old.ndim
        if is_alike and (ours == theirs or self._allows(name, new, columns)):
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
            is_left = self.is_left and axis == 1 and (name != "logits" or padded.ndim > 2)
            padded = padded.narrow(axis, padded.shape[axis] - size if is_left else 0, size)
        return padded

    def lengths(self, name: str, column: Tensor) -> Tensor:
        """How far along its first axis each row holds more than padding, and at least 1."""
        is_used = (column != self.value(name, column)).reshape(*column.shape[:2], -1).any(dim=2)
        places = torch.arange(1, column.shape[1] + 1, dtype=torch.int32, device=column.device)
        return (is_used * (places.flip(0) if self.is_left else places)).amax(dim=1).clamp(min=1)

    def mask(self, columns: Columns) -> Tensor | None:
        """Where a batch of sequences holds no padding, of shape (n, length). None for any other."""
        inputs = {n: c for n, c in columns.items() if isinstance(c, Tensor) and c.ndim > 1}
        for name, column in inputs.items():
            key = self._key(name)
            if column.ndim == 2 and (key in ("mask", "attention_mask") or "padding_mask" in key):
                return column != self.value(name, column)
        for name, column in inputs.items():
            is_padded = column.ndim == 3 and self.can_be_told_from_data(name, column)
            if is_padded or _is_tokens(column):
                places = torch.arange(column.shape[1], device=column.device)
                lengths = self.lengths(name, column)[:, None]
                return (places.flip(0) if self.is_left else places) < lengths
        return None

    def join(self, name: str, new: Column, old: Column, columns: Columns) -> Column:
        if isinstance(new, list) and isinstance(old, list):
            return new + old
        new, old = both_tensors(name, new, old)
        if new.shape[1:] != old.shape[1:] or new.dtype != old.dtype:
            shape = self.shared_shape(name, new, old, columns)
            new, old = self.fit(name, new, shape), self.fit(name, old, shape)
        return torch.cat([new, old])


def _is_tokens(column: Column) -> bool:
    return isinstance(column, Tensor) and column.ndim == 2 and not column.is_floating_point()


def both_tensors(name: str, new: Column, old: Column) -> tuple[Tensor, Tensor]:
    if not isinstance(new, Tensor) or not isinstance(old, Tensor):
        kinds = type(new).__name__, type(old).__name__
        raise ValueError(f"{name} is a {kinds[0]}, but the memory holds a {kinds[1]}")
    return new, old


def check_names(new: Columns, old: Columns) -> None:
    if new.keys() != old.keys():
        raise ValueError(f"the samples have {sorted(new)}, but the memory holds {sorted(old)}")
